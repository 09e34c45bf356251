//! The loss on `--eval-data`, and its record in `eval.jsonl`.
//!
//! A request to stop does not wait for an evaluation. The resumed run makes up for the one that was dropped.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::Device;
use serde::{Deserialize, Serialize};
use zero_candle::Chain;
use zero_pipe::Pipeline;

use super::feed::{Fed, feed};
use super::start::gather;
use super::{Args, Inputs};
use crate::data::{Dataset, Dealer};
use crate::stop::{self, Reason, Stopped};

pub const EVALUATIONS: &str = "eval.jsonl";

/// A line of `eval.jsonl`.
#[derive(Serialize, Deserialize)]
pub struct Evaluation {
    pub step: u64,
    /// None if it is not finite.
    pub loss: Option<f64>,
    tokens: u64,
    seconds: f64,
}

pub struct Evaluator {
    data: Dataset,
    dealer: Dealer,
    device: Device,
    every: u64,
    last_step: u64,
    /// On rank 0.
    record: Option<PathBuf>,
    /// The sequence length, until the samples that it cuts have been reported.
    unreported: Option<usize>,
    /// The step of the last evaluation, and its loss.
    latest: Option<(u64, f64)>,
}

impl Evaluator {
    /// Collective, once `--out` is claimed: takes the evaluation data, if there is any, and brings `eval.jsonl` to
    /// the step that the run starts from.
    pub fn start(
        args: &Args,
        inputs: &mut Inputs,
        pipeline: &mut Pipeline<Chain>,
        device: &Device,
    ) -> Result<Option<Self>> {
        let (world, done) = (pipeline.partition().topology().world().clone(), pipeline.partition().steps());
        let record = (world.rank() == 0).then(|| args.out.join(EVALUATIONS));
        let recorded = record.as_deref().map(|path| cut_back(path, done).with_context(|| unwritable(path)));
        let recorded = recorded.transpose()?;
        let Some(data) = inputs.eval_data.take() else { return Ok(None) };
        let mut evaluator = Self {
            dealer: Dealer::new(data.len(), inputs.batch, None),
            data,
            device: device.clone(),
            every: args.eval_every.unwrap_or(inputs.dealer.steps_per_epoch()),
            last_step: inputs.steps,
            unreported: record.is_some().then_some(inputs.seq_len),
            record,
            latest: None,
        };
        if gather(&world, "finding the last evaluation", &recorded)?[0] < Some(done) {
            // Not --max-time, which would stop every job here if it is shorter than an evaluation.
            if evaluator.after(done, pipeline, || stop::is_asked().then_some(Reason::Signal))?.is_some() {
                return Err(Stopped::BeforeTraining.into());
            }
        }
        Ok(Some(evaluator))
    }

    /// Collective: evaluates if that is due after `step`. It gives up, and says why, once a rank has a `reason` to.
    pub fn after(
        &mut self,
        step: u64,
        pipeline: &mut Pipeline<Chain>,
        reason: impl Fn() -> Option<Reason>,
    ) -> Result<Option<Reason>> {
        if !step.is_multiple_of(self.every) && step != self.last_step {
            return Ok(None);
        }
        let _span = tracing::debug_span!("evaluation").entered();
        let (began, topology) = (Instant::now(), pipeline.partition().topology().clone());
        let (mut sum, mut weight, mut total) = (0.0, 0.0, Fed::default());
        // In batches like those of training, so that the sum has the same bits on any number of ranks.
        let count = self.dealer.steps_per_epoch();
        for batch in 1..=count {
            let (batches, fed) =
                feed(&self.data, self.dealer.deal(batch, topology.data_rank()), &self.device)?;
            let loss = pipeline.eval_batch(&batches)?;
            if loss.weight() > 0.0 {
                sum += loss.mean() * loss.weight();
                weight += loss.weight();
            }
            match fed.share(&topology, reason().filter(|_| batch < count))? {
                (fed, None) => total = total + fed,
                (_, reason) => return Ok(reason),
            }
        }
        self.latest = Some((step, sum / weight));
        if let Some(path) = &self.record {
            let (loss, seconds) = (sum / weight, began.elapsed().as_secs_f64());
            let line =
                Evaluation { step, loss: loss.is_finite().then_some(loss), tokens: total.tokens, seconds };
            append(path, &line).with_context(|| unwritable(path))?;
            tracing::info!("step {step}: evaluation loss {loss:.4}, perplexity {:.2}", loss.exp());
        }
        self.unreported.take().inspect(|&seq_len| total.warn_of_cuts("evaluation samples", seq_len));
        Ok(None)
    }

    /// The loss after `step`, if it has just been evaluated.
    pub fn loss_at(&self, step: u64) -> Option<f64> {
        self.latest.filter(|latest| latest.0 == step).map(|latest| latest.1)
    }
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Waits for the disk, because a checkpoint may follow, and must not outlast this line in a power cut.
fn append(path: &Path, line: &Evaluation) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all((serde_json::to_string(line)? + "\n").as_bytes())?;
    file.sync_data()
}

/// Drops what a killed or replaced run recorded past step `done`, and returns the last step left, or 0.
fn cut_back(path: &Path, done: u64) -> io::Result<u64> {
    if !path.exists() {
        return Ok(0);
    }
    let (mut last, mut len) = (0, 0);
    for line in fs::read(path)?.split_inclusive(|&byte| byte == b'\n') {
        match serde_json::from_slice(line) {
            Ok(Evaluation { step, .. }) if step <= done && line.ends_with(b"\n") => last = step,
            _ => break,
        }
        len += line.len() as u64;
    }
    if len == 0 {
        fs::remove_file(path)?
    } else {
        File::options().write(true).open(path)?.set_len(len)?
    }
    Ok(last)
}
