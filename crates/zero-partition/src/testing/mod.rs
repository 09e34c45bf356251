//! For the tests of frameworks and adapters: ranks in one process, and a check of the [`Model`] contract.

mod by_hand;
mod differences;
mod first_step;
mod slopes;

use std::fmt::Display;
use std::time::Duration;

use by_hand::{Drive, Rig};
use serde_json::json;
use zero_comm::{Comm, Job};

use crate::config::Config;
use crate::engine::{MicroBatch, Model};
use crate::error::{Error, Result};
use crate::param::ParamId;
use crate::partition::Content;
use crate::setup::Setup;

/// Runs `rank` on `ranks` threads, and returns their results in rank order. A rank that waits two minutes for the
/// others fails, so a deadlock ends the test.
///
/// ```
/// let ranks = zero_partition::testing::on_ranks(3, |comm| anyhow::Ok(comm.rank()))?;
/// assert_eq!(ranks, [0, 1, 2]);
/// # anyhow::Ok(())
/// ```
///
/// # Errors
/// The error of the rank that failed first. Its panic is resumed here.
pub fn on_ranks<T, E>(ranks: usize, rank: impl Fn(Comm) -> Result<T, E> + Sync) -> Result<Vec<T>, E>
where
    T: Send,
    E: Send + Display + From<zero_comm::Error>,
{
    Job::new().timeout(Duration::from_secs(120)).threads(ranks, rank)
}

/// Checks an adapter against the contract of [`Model`], whose page has an example.
///
/// `build` makes a small model on the CPU, with random initial weights, whose last unit returns a loss. `batch`
/// makes micro-batch number 0 to 5 for it, the same each time. The loss and every gradient must keep their bits
///
/// - when the pass is repeated, in evaluation too, and when no tape is asked for;
/// - when other weights were installed before;
/// - when a unit has only its own weights, and loses them between its forward and its backward pass;
/// - when each unit is recomputed;
/// - when the backward pass is split, and its deferred work runs last, with all weights evicted;
/// - when every tensor between units is exported and imported, as between pipeline stages;
/// - through two steps of an engine, on one, two or three ranks.
///
/// Gradients must be finite, and scale with the gradient that the loss is given. Each must also match finite
/// differences of the loss: to a few percent of its norm, with no element dropped, if all floating-point parameters
/// are fp32, and otherwise as far as half precision can show. [`Setup::check_backward`] is the check for a model
/// of real size, and is sharper in half precision.
///
/// # Errors
/// [`Error::Contract`], which names the rule that was broken, or the adapter's own error.
pub fn check_model<M: Model>(
    build: impl Fn() -> anyhow::Result<M> + Sync,
    batch: impl Fn(usize) -> anyhow::Result<MicroBatch<M::Tensor>> + Sync,
) -> Result<()> {
    let build = || build().map_err(Error::callback(|| "building the model".into()));
    let batch = |index| batch(index).map_err(Error::callback(|| "making a micro-batch".into()));

    let mut rig = Rig::new(build()?, batch(0)?)?;
    let weights = rig.weights(0)?;
    let want = rig.run(&weights, Drive::Whole)?;
    if !want.loss.is_finite() || !want.dot(&want).is_normal() {
        return Err(broken(
            "the loss or the gradients are not finite, or there are none; check a model that can train",
        ));
    }
    let mut used = Rig::new(build()?, batch(0)?)?;
    used.run(&used.weights(1)?, Drive::Whole)?;
    want.expect(
        &rig.run(&weights, Drive::Whole)?,
        "when the pass is repeated; take randomness from the context's seed",
    )?;
    want.expect(
        &used.run(&weights, Drive::Whole)?,
        "after other weights were installed; keep no copy of a weight",
    )?;
    if rig.run(&weights, Drive::Untaped)?.loss.to_bits() != want.loss.to_bits() {
        return Err(broken("the loss changes when no tape is asked for; compute the same either way"));
    }
    if rig.model().evicts_under_tape() {
        let rule = "when weights are evicted under a tape; return false from `evicts_under_tape`";
        want.expect(&rig.run(&weights, Drive::Evicting)?, rule)?;
    }
    if rig.model().splits_backward() {
        let rule = "when the backward pass is split; add the same terms in the same order, and defer no read of a weight";
        want.expect(&rig.run(&weights, Drive::Split)?, rule)?;
    }
    want.expect(
        &rig.run(&weights, Drive::Replaying)?,
        "when units are recomputed; change no state in a replay",
    )?;
    let rule =
        "when tensors are exported and imported; keep their bits, shape and whether they are differentiable";
    want.expect(&rig.run(&weights, Drive::Crossing)?, rule)?;
    let evaluated = rig.run(&weights, Drive::Evaluating)?;
    evaluated.expect(
        &used.run(&weights, Drive::Evaluating)?,
        "between evaluations; keep no state from pass to pass",
    )?;
    // Doubling is exact, except among fp16's smallest numbers. An adapter that ignores it gives 1.
    if !(1.5..2.5).contains(&(rig.run(&weights, Drive::Doubled)?.dot(&want) / want.dot(&want))) {
        return Err(broken(
            "gradients do not double with that of the loss; start `backward` from the gradients given",
        ));
    }
    slopes::check(&mut rig, weights, &want)?;

    let alone = train(1, &build, &batch)?;
    for ranks in [2, 3] {
        if train(ranks, &build, &batch)? != alone {
            return Err(broken(format!(
                "{ranks} ranks train other weights than one; share no state between models"
            )));
        }
    }
    Ok(())
}

fn broken(problem: impl Into<String>) -> Error {
    Error::Contract { problem: problem.into() }
}

/// The bytes of the trainable parameters after two steps, with weights freed after each unit.
fn train<M: Model>(
    ranks: usize,
    build: &(impl Fn() -> Result<M> + Sync),
    batch: &(impl Fn(usize) -> Result<MicroBatch<M::Tensor>> + Sync),
) -> Result<Vec<u8>> {
    const MICRO_BATCHES: usize = 6;
    let config = Config::from_json(json!({
        "train_batch_size": MICRO_BATCHES,
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.001}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
    }))?;
    let mut results = on_ranks(ranks, |comm| {
        let mut engine = Setup::new(&comm, &config).engine(build()?)?;
        for _ in 0..2 {
            let mine = (comm.rank()..MICRO_BATCHES).step_by(ranks);
            engine.train_batch(&mine.map(batch).collect::<Result<Vec<_>>>()?)?;
        }
        let (partition, mut bytes) = (engine.partition(), Vec::new());
        for id in (0..partition.params().len()).filter(|&id| partition.params()[id].is_trainable()) {
            if let Some(values) = partition.read(ParamId(id), Content::Master)? {
                bytes.extend(values.host()?.bytes());
            }
        }
        Ok::<_, Error>(bytes)
    })?;
    Ok(results.swap_remove(0))
}
