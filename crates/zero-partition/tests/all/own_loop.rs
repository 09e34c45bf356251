//! What a loop of the caller's own does between steps, against values worked out by hand.
//! `zero-pipe`'s tests repeat it on every layout.

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::tempdir;
use zero_partition::*;

use crate::job;
use crate::toy::{self, Toy, masters, micro_batch};

const A: ParamId = ParamId::new(0);
const B: ParamId = ParamId::new(1);

fn sgd(mut json: Value) -> Config {
    json["optimizer"] = json!({"type": "SGD", "params": {"lr": 1, "momentum": 0.5}});
    json["gradient_clipping"] = json!(0);
    Config::from_json(json).unwrap()
}

fn specs() -> Vec<ParamSpec> {
    let one = |name, len, dtype| ParamSpec::new(name, [len], dtype).init(Init::Constant(1.0));
    vec![one("a", 2, DType::F32), one("b", 1, DType::BF16)]
}

/// Rank 0 gives these gradients, under the loss scale, to the parameters that train.
fn give(partition: &mut Partition, a: [f32; 2], b: f32) -> Result<()> {
    let (scale, first) = (partition.loss_scale() as f32, partition.topology().world().rank() == 0);
    let mut gradients = vec![
        (A, first.then(|| Buffer::from_vec(a.map(|a| a * scale).to_vec()))),
        (B, first.then(|| Buffer::from_vec(vec![bf16::from_f32(b * scale)]))),
    ];
    gradients.retain(|gradient| partition.is_trainable(gradient.0));
    Ok(partition.reduce_scatter(gradients)?)
}

#[track_caller]
fn assert_masters(partition: &Partition, want: [f32; 3]) {
    let got = masters(partition).unwrap();
    assert!(partition.topology().world().rank() > 0 || got == want, "{got:?} is not {want:?}");
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: zero_partition::Result<T>, words: &str) {
    let text = result.unwrap_err().to_string();
    assert!(text.contains(words), "{text}");
}

#[test]
fn gradients_are_read_changed_and_added_to_on_any_layout() -> Result<()> {
    use Reduction::{Local, Ordered};
    let layouts =
        [(1, 1, Ordered, 3), (3, 3, Ordered, 3), (4, 2, Ordered, 3), (4, 2, Local, 3), (4, 2, Local, 1)];
    for (ranks, shards, reduction, stage) in layouts {
        let config =
            sgd(json!({"fp16": {"enabled": true, "loss_scale": 8}, "zero_optimization": {"stage": stage}}));
        job().threads(ranks, |comm| {
            let setup = Setup::new(&comm, &config).shard_ranks(shards).reduction(reduction);
            let mut partition = setup.partition(specs())?;
            give(&mut partition, [3.0, 4.0], 2.0)?;
            let whole = partition.read(A, Content::Gradient)?;
            assert_eq!(
                whole.map(|whole| whole.to_vec::<f32>().unwrap()),
                (comm.rank() == 0).then(|| vec![24.0, 32.0])
            );
            assert_eq!(partition.gradient_norms()?, [5.0, 2.0]);

            partition.scale_gradients(|id| if id == A { 2.0 } else { 0.5 })?;
            give(&mut partition, [1.0, 1.0], 1.0)?;
            let shard = partition.read_shard(A, Content::Gradient)?.to_vec::<f32>()?;
            assert_eq!(shard, [56.0, 72.0][partition.shard_range(A)?]);
            let lowered = shard.iter().map(|gradient| gradient - 40.0).collect();
            partition.write_shard(A, Content::Gradient, &Buffer::from_vec::<f32>(lowered))?;
            assert_eq!(partition.gradient_norms()?[1], 2.0);
            let last = (comm.rank() + 1 == ranks).then(|| Buffer::from_vec(vec![32f32]));
            partition.write(B, Content::Gradient, last.as_ref())?;

            assert_eq!(partition.step()?.grad_norm(), Some(6.0));
            assert_masters(&partition, [-1.0, -3.0, -3.0]);
            assert_refused(partition.scale_gradients(|_| 0.5), "already used these gradients");
            give(&mut partition, [0.0, 0.0], 1.0)?;
            assert_eq!(partition.step()?.grad_norm(), Some(1.0));
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_discarded_gradient_leaves_no_trace_but_an_overflow_lowers_the_scale() -> Result<()> {
    let config = sgd(json!({"fp16": {"enabled": true, "initial_scale_power": 3, "hysteresis": 1}}));
    job().threads(2, |comm| {
        let mut partition = Setup::new(&comm, &config).partition(specs())?;
        give(&mut partition, [9.0, 9.0], 9.0)?;
        partition.discard_gradients()?;
        assert_eq!((partition.gradient_norms()?, partition.loss_scale()), (vec![0.0; 2], 8.0));
        give(&mut partition, [f32::NAN, 9.0], 9.0)?;
        assert_eq!(partition.gradient_norms()?, [f64::INFINITY, 9.0]);
        partition.discard_gradients()?;
        assert!(partition.step()?.skipped());
        assert_eq!((partition.steps(), partition.updates(), partition.loss_scale()), (1, 0, 4.0));

        // Clipping an infinite norm must not hide the overflow.
        give(&mut partition, [f32::INFINITY, 9.0], 3.0)?;
        partition.scale_gradients(|id| if id == A { 0.0 } else { 1.0 })?;
        assert!(partition.step()?.skipped());
        assert_eq!((partition.gradient_norms()?[1], partition.loss_scale()), (3.0, 2.0));
        give(&mut partition, [1.0, 2.0], 0.5)?;
        partition.step()?;
        assert_masters(&partition, [0.0, -1.0, 0.5]);
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn discarding_gradients_that_are_not_finite_hides_no_divergence() -> Result<()> {
    let config = sgd(json!({}));
    for steps_too in [false, true] {
        let folder = tempdir()?;
        job().threads(2, |comm| {
            let mut partition = Setup::new(&comm, &config).partition(specs())?;
            give(&mut partition, [1.0, 1.0], 1.0)?;
            partition.step()?;
            for _ in 0..9 {
                give(&mut partition, [1.0, 1.0], f32::NAN)?;
                partition.discard_gradients()?;
                assert!(!steps_too || partition.step()?.skipped());
            }
            assert!(matches!(partition.check_progress(), Err(Error::Diverged { first: 2, .. })));

            let checkpoint = saved(&partition, folder.path())?;
            let mut partition = Setup::new(&comm, &config).resume(&checkpoint).partition(specs())?;
            give(&mut partition, [1.0, 1.0], f32::NAN)?;
            let Err(Error::Diverged { param, first, last, .. }) = partition.discard_gradients() else {
                panic!("the tenth must end the run");
            };
            assert_eq!((param.as_str(), first, last), ("b", 2, if steps_too { 11 } else { 2 }));
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

fn saved(partition: &Partition, folder: &std::path::Path) -> Result<Checkpoint> {
    let mut checkpoints = Checkpoints::open(partition.topology().world(), folder)?;
    checkpoints.save(partition, Value::Null)?;
    checkpoints.wait()?;
    Ok(checkpoints.newest()?.expect("one was just saved"))
}

#[test]
fn the_rates_that_are_set_are_used_reported_and_resumed() -> Result<()> {
    let (folder, config) = (
        tempdir()?,
        Config::from_json(
            json!({"optimizer": {"type": "SGD", "params": {"lr": 2}}, "gradient_clipping": 0}),
        )?,
    );
    job().threads(2, |comm| {
        let setup = || Setup::new(&comm, &config).group("slow", Group::new().lr(1.0));
        let specs = vec![specs().remove(0), specs().remove(1).group("slow")];
        let step = |partition: &mut Partition| {
            give(partition, [1.0, 0.0], 1.0)?;
            anyhow::Ok([partition.step()?.lr(), partition.last_lr(Some("slow"))?])
        };
        let mut partition = setup().partition(specs.clone())?;
        partition.set_lr(None, 0.5)?;
        assert_eq!(step(&mut partition)?, [0.5, 0.25]);
        partition.set_schedule(Some("slow"), |updates| 8.0 * updates as f64)?;
        assert_eq!(step(&mut partition)?, [0.5, 8.0]);
        assert_masters(&partition, [0.0, 1.0, -7.25]);

        let mut resumed = setup().resume(&saved(&partition, folder.path())?).partition(specs)?;
        assert_refused(resumed.step(), "gave group `slow` a schedule of its own");
        resumed.set_lr(Some("slow"), None)?;
        assert_eq!(step(&mut resumed)?, [0.5, 0.25]);

        assert_refused(resumed.set_lr(Some("fast"), 1.0), "no optimizer group `fast`");
        assert_refused(resumed.set_lr(None, f64::NAN), "the default group is NaN");
        give(&mut resumed, [1.0, 0.0], 0.0)?;
        resumed.set_lr(None, comm.rank() as f64)?;
        assert_refused(resumed.step(), "rate of the default group: rank 0 has 0, but rank 1 has 1");
        resumed.set_schedule(None, |_| -1.0)?;
        assert_refused(resumed.step(), "the default group is -1");
        resumed.set_lr(None, None)?;
        assert_eq!(resumed.step()?.lr(), 2.0, "the refused steps kept the gradient");
        assert_masters(&resumed, [-2.5, 1.0, -7.5]);
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn master_weights_and_state_keep_every_bit_and_the_next_step_uses_them() -> Result<()> {
    let config = sgd(json!({}));
    job().threads(2, |comm| {
        let mut partition = Setup::new(&comm, &config).partition(specs())?;
        give(&mut partition, [0.0, 0.0], 0.0)?;
        partition.step()?;
        let fine = 1.0 + f32::EPSILON;
        let on_last = |value: f32| (comm.rank() == 1).then(|| Buffer::from_vec(vec![value]));
        partition.write(B, Content::Master, on_last(2.0 * fine).as_ref())?;
        partition.write(B, Content::State("momentum_buffer"), on_last(2.0).as_ref())?;
        assert_eq!(partition.gathered(&[B])?.get(B).unwrap().as_slice::<bf16>()?, [bf16::from_f32(2.0)]);
        give(&mut partition, [0.0, 0.0], 0.0)?;
        partition.step()?;
        assert_masters(&partition, [1.0, 1.0, 2.0 * fine - 1.0]);
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn edits_that_cannot_apply_everywhere_apply_nowhere() -> Result<()> {
    let config = sgd(json!({}));
    job().threads(4, |comm| {
        let (rank, mut partition) =
            (comm.rank(), Setup::new(&comm, &config).shard_ranks(2).partition(specs())?);
        let mut edit = |value: &dyn Fn(usize) -> f32| {
            let mut gathered = partition.gathered(&[B, A])?;
            gathered.get_mut(B).unwrap().as_mut_slice()?[0] = bf16::from_f32(value(3));
            gathered.get_mut(A).unwrap().as_mut_slice()?[0] = value(rank);
            gathered.commit()
        };
        edit(&|rank| if rank == 3 { 5.0 } else { 1.0 })?;
        assert_refused(edit(&|rank| (rank / 2) as f32), "`a` was given different values by ranks 0 and 2");

        let values = |values: &[f32]| Buffer::from_vec(values.to_vec());
        let (own, only) = (values(&[rank as f32]), |given: &[f32]| (rank == 2).then(|| values(given)));
        assert_refused(partition.write_shard(A, Content::Master, &own), "by ranks 0 and 2");
        assert_refused(partition.write(B, Content::Master, Some(&own)), "by ranks 0 and 1");
        assert_refused(partition.write(A, Content::Master, None), "no values");
        assert_refused(partition.write(A, Content::Master, only(&[1.0]).as_ref()), "takes 2 × fp32");
        assert_refused(partition.write(B, Content::Weights, only(&[1.0]).as_ref()), "takes 1 × bf16");
        assert_refused(partition.write(B, Content::Master, only(&[f32::MAX]).as_ref()), "not finite in bf16");
        assert_refused(partition.read_shard(A, Content::State("exp_avg")), "momentum_buffer");
        assert_refused(partition.scale_gradients(|_| rank as f64), "factor of `a`'s gradient");
        assert_refused(partition.scale_gradients(|_| f64::NAN), "finite factor");
        assert_refused(partition.set_trainable(&[A], rank == 0), "the change to `a`");

        let whole = partition.gathered(&[A, B])?;
        assert_eq!(whole.get(A).unwrap().as_slice::<f32>()?, [5.0, 1.0]);
        assert_eq!(whole.get(B).unwrap().as_slice::<bf16>()?, [bf16::from_f32(5.0)]);
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn a_frozen_weight_leaves_the_norm_and_keeps_its_state_across_a_resume() -> Result<()> {
    let (folder, config) = (tempdir()?, sgd(json!({})));
    job().threads(2, |comm| {
        let setup = || Setup::new(&comm, &config).frozen_source("the initialiser");
        let declared =
            |a, b| specs().into_iter().zip([a, b]).map(|(spec, role)| spec.with_trainable(role)).collect();
        let mut partition = setup().partition(declared(false, true))?;
        give(&mut partition, [0.0, 0.0], 1.0 / 1024.0)?;
        assert_refused(partition.set_trainable(&[A], true), "step first");
        partition.step()?;
        let untouched = saved(&partition, &folder.path().join("declared"))?;

        partition.set_trainable(&[A], true)?;
        give(&mut partition, [3.0, 4.0], 12.0)?;
        partition.set_trainable(&[B], false)?;
        assert_refused(partition.reduce_scatter(vec![(B, None)]), "`b` is frozen");
        assert_refused(partition.read(B, Content::Gradient), "`b` is frozen");
        assert_eq!(partition.step()?.grad_norm(), Some(5.0));
        // Too fine for bf16, so only the master holds it.
        assert_masters(&partition, [-2.0, -3.0, 1.0 - 1.0 / 1024.0]);

        let checkpoint = saved(&partition, &folder.path().join("swapped"))?;
        for mut partition in [partition, setup().resume(&checkpoint).partition(declared(false, true))?] {
            assert!(partition.is_trainable(A) && !partition.is_trainable(B));
            partition.set_trainable(&[B], true)?;
            give(&mut partition, [0.0, 0.0], 0.0)?;
            partition.step()?;
            assert_masters(&partition, [-3.5, -5.0, 1.0 - 1.5 / 1024.0]);
        }

        let mut redeclared = setup().resume(&untouched).partition(declared(true, false))?;
        give(&mut redeclared, [3.0, 4.0], 12.0)?;
        assert_eq!(redeclared.step()?.grad_norm(), Some(5.0));
        assert_masters(&redeclared, [-2.0, -3.0, 1.0 - 1.0 / 1024.0]);
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn an_engine_names_every_parameter_that_no_gradient_reaches() -> Result<()> {
    let (comm, config) = (job().join()?, toy::config(json!({})));
    let mut params =
        ["used", "k", "v", "late", "base"].map(|name| ParamSpec::new(name, [2], DType::F32)).to_vec();
    params[4] = params[4].clone().frozen();
    let ids = [1, 2, 3, 4].map(ParamId::new);
    let mut engine = Setup::new(&comm, &config).engine(Toy::new(params, &[&[0]]))?;
    let batch = [micro_batch(0, 0)];
    engine.with_partition(|partition| partition.set_trainable(&ids[2..], false))?;
    let text = engine.train_batch(&batch).unwrap_err().to_string();
    assert!(
        text.starts_with("`k` is trainable, but got no gradient in its first step, nor did `v`."),
        "{text}"
    );
    assert!(text.contains("softmax_last_dim") && !text.contains("optional"), "{text}");

    engine.with_partition(|partition| partition.set_trainable(&ids, false))?;
    engine.train_batch(&batch)?;
    assert_refused(engine.with_partition(Partition::step), "call `step` on the engine");
    assert_refused(
        engine.with_partition(|partition| partition.set_trainable(&ids, true)),
        "`base` was declared frozen",
    );
    engine.with_partition(|partition| partition.set_trainable(&ids[2..3], true))?;
    assert_refused(engine.train_batch(&batch), "`late` is trainable, but got no gradient");
    Ok(())
}

#[test]
fn a_weight_that_never_trained_is_still_checked_after_a_resume() -> Result<()> {
    let (comm, config, batch) = (job().join()?, toy::config(json!({})), [micro_batch(0, 0)]);
    let model =
        || Toy::new(["used", "late"].map(|name| ParamSpec::new(name, [2], DType::F32)).into(), &[&[0]]);
    for unfreezes_before_the_save in [false, true] {
        let (folder, mut engine) = (tempdir()?, Setup::new(&comm, &config).engine(model())?);
        engine.with_partition(|partition| partition.set_trainable(&[B], false))?;
        engine.train_batch(&batch)?;
        engine.with_partition(|partition| partition.set_trainable(&[B], unfreezes_before_the_save))?;
        let checkpoint = saved(engine.partition(), folder.path())?;
        let mut engine = Setup::new(&comm, &config).resume(&checkpoint).engine(model())?;
        engine.with_partition(|partition| partition.set_trainable(&[B], true))?;
        assert_refused(engine.train_batch(&batch), "`late` is trainable, but got no gradient");
    }
    Ok(())
}

#[test]
fn an_engines_refused_step_keeps_its_gradients_from_the_next_batch() -> Result<()> {
    let (comm, config, batch) = (job().join()?, toy::config(json!({})), [micro_batch(0, 0)]);
    let [mut engine, mut plain] =
        [(); 2].map(|()| Setup::new(&comm, &config).engine(Toy::tangled()).unwrap());
    engine.with_partition(|partition| partition.set_schedule(None, |_| f64::NAN))?;
    assert_refused(engine.train_batch(&batch), "learning rate");
    assert_refused(engine.train_batch(&batch), "call `step` first");
    engine.with_partition(|partition| partition.set_lr(None, None))?;
    assert_eq!(engine.step()?, plain.train_batch(&batch)?.1);

    engine.backward_batch(&[micro_batch(7, 7)])?;
    engine.with_partition(Partition::discard_gradients)?;
    assert_eq!(engine.train_batch(&batch)?, plain.train_batch(&batch)?);
    assert_eq!(masters(engine.partition())?, masters(plain.partition())?);
    Ok(())
}

#[test]
fn quantised_weights_read_decoded_and_are_neither_edited_nor_unfrozen() -> Result<()> {
    let config = sgd(json!({}));
    job().threads(2, |comm| {
        let spec = ParamSpec::new("q", [3, 64], DType::F32).init(Init::Constant(-3.0));
        let mut partition =
            Setup::new(&comm, &config).partition(vec![spec.frozen().encoded(Encoding::NF4)])?;
        assert_eq!(partition.shard_range(A)?, [0..128, 128..192][comm.rank()]);
        let shard = partition.read_shard(A, Content::Weights)?;
        assert_eq!(shard.to_vec::<f32>()?, vec![-3.0; 128 >> comm.rank()]);
        assert_refused(partition.write_shard(A, Content::Weights, &shard), "quantise it twice");
        let mut gathered = partition.gathered(&[A])?;
        if comm.rank() == 1 {
            gathered.get_mut(A);
        }
        assert_refused(gathered.commit(), "quantise it twice");
        assert!(partition.set_trainable(&[A], true).is_err() && !partition.is_trainable(A));
        anyhow::Ok(())
    })?;
    Ok(())
}
