//! One loop that changes gradients, rates, weights, state and what trains, and gives the same bits on every layout.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::*;
use zero_pipe::{Pipeline, ScheduleKind, Split, Stages};

use crate::toy::{Toy, config, masters, micro_batch, share};

/// In the first, a middle and the last unit.
const TIED: ParamId = ParamId::new(0);
const HALF: ParamId = ParamId::new(2);
const FROZEN: ParamId = ParamId::new(6);

#[derive(Clone, Debug)]
struct Layout {
    /// The ranks, the stages, and the ranks that shard one copy.
    ranks: [usize; 3],
    zero: Value,
    schedule: ScheduleKind,
    place: fn(Comm) -> Result<Comm>,
}

fn on_host(ranks: [usize; 3], zero: Value) -> Layout {
    Layout { ranks, zero, schedule: ScheduleKind::OneFOneB, place: Ok }
}

/// Everything that a run reports, on rank 0.
type Trace = Vec<String>;

fn pipeline(comm: &Comm, layout: &Layout, checkpoint: Option<&Checkpoint>) -> Result<Pipeline<Toy>> {
    let fp16 = json!({"enabled": true, "initial_scale_power": 8});
    let config = config(json!({"fp16": fp16, "gradient_clipping": 0, "zero_optimization": layout.zero}));
    let setup = Setup::new(comm, &config).reduction(Reduction::Ordered).shard_ranks(layout.ranks[2]);
    let setup = checkpoint.into_iter().fold(setup.frozen_source("its initialiser"), Setup::resume);
    let stages = Stages::new(layout.ranks[1]).split(Split::Even).schedule(layout.schedule);
    Ok(Pipeline::new(setup, Toy::tangled(), stages)?)
}

fn map_shard(
    partition: &mut Partition,
    id: ParamId,
    content: Content,
    map: fn(f32) -> f32,
) -> zero_partition::Result<()> {
    let shard = partition.read_shard(id, content)?.to_vec::<f32>()?;
    let shard = partition.device().upload(Buffer::from_vec::<f32>(shard.into_iter().map(map).collect()))?;
    partition.write_shard(id, content, &shard)
}

/// The outputs of the whole model, which each rank runs another number of times with no collective.
fn generate(pipeline: &mut Pipeline<Toy>) -> Result<Vec<f32>> {
    let world = pipeline.partition().topology().world().clone();
    let mut model = pipeline.engine_mut().keep_gathered()?;
    let mut run = || anyhow::Ok(model.forward(&micro_batch(9, 0))?[0].buffer.to_vec::<f32>()?);
    let outputs = run()?;
    for _ in 0..world.rank() {
        assert_eq!(run()?, outputs);
    }
    drop(model);
    assert_eq!(zero_partition::share(&world, "the outputs", &outputs)?, vec![outputs.clone(); world.size()]);
    Ok(outputs)
}

fn step(pipeline: &mut Pipeline<Toy>, trace: &mut Trace) -> Result<()> {
    let topology = pipeline.partition().topology().clone();
    let (step, last) = (pipeline.partition().steps(), topology.world().rank() + 1 == topology.world().size());
    let batches = share(&topology, step as usize, 4);
    let before = pipeline.eval_batch(&batches)?;
    let loss = pipeline.backward_batch(&batches)?;
    let norms = pipeline.partition().gradient_norms()?;
    pipeline.engine_mut().with_partition(|partition| match step {
        0 => {
            partition.scale_gradients(|id| (0.01 / norms[id.index()]).min(1.0))?;
            map_shard(partition, TIED, Content::Gradient, |gradient| gradient + 1.0)?;
            partition.write(
                HALF,
                Content::Gradient,
                last.then(|| Buffer::from_vec(vec![3f32; 13])).as_ref(),
            )?;
            partition.set_lr(None, 0.03)
        }
        1 => partition.discard_gradients(),
        _ => Ok(()),
    })?;
    let report = pipeline.step()?;
    assert_eq!((report.skipped(), report.lr()), (step == 1, 0.03));
    assert_eq!(norms[TIED.index()] == 0.0, step == 3 || step == 4);

    // With these, the first two units, and so a whole stage of three, have nothing to train.
    let early = [TIED, ParamId::new(1), HALF];
    pipeline.engine_mut().with_partition(|partition| match step {
        0 => {
            map_shard(partition, HALF, Content::Master, |weight| weight * 1.001)?;
            map_shard(partition, TIED, Content::State("exp_avg"), |mean| -mean)?;
            let ones = last.then(|| Buffer::from_vec(vec![bf16::ONE; 9]));
            partition.write(FROZEN, Content::Weights, ones.as_ref())
        }
        2 => partition.set_trainable(&early, false),
        4 => partition.set_trainable(&early, true),
        _ => Ok(()),
    })?;
    if step == 1 && topology.stage() + 1 == topology.stages() {
        let mut gathered = pipeline.gathered(&[TIED])?;
        if last {
            gathered.get_mut(TIED).unwrap().as_mut_slice::<f32>()?[0] = -1.0;
        }
        gathered.commit()?;
    }
    let after = pipeline.eval_batch(&batches)?;
    assert_ne!(before, after, "the model must see each step's update or edit");
    trace.push(format!(
        "{before:?} {loss:?} {norms:?} {report:?} {after:?} {:?} {:?}",
        generate(pipeline)?,
        masters(pipeline.partition())?
    ));
    Ok(())
}

/// Trains up to step `last` from the newest checkpoint in `folder`, and saves there.
fn continued(folder: &Path, layout: &Layout, last: u64) -> Result<Trace> {
    let traces = Job::new().timeout(Duration::from_secs(20)).threads(layout.ranks[0], |comm| {
        let (comm, mut trace) = ((layout.place)(comm)?, Trace::new());
        let mut checkpoints = Checkpoints::open(&comm, folder)?;
        let mut pipeline = pipeline(&comm, layout, checkpoints.newest()?.as_ref())?;
        while pipeline.partition().steps() < last {
            step(&mut pipeline, &mut trace)?;
        }
        let own = vec![comm.rank() as u8; comm.rank()];
        checkpoints.save_with(pipeline.partition(), Value::Null, own.clone())?;
        assert_eq!(checkpoints.newest()?.unwrap().rank_state(comm.rank(), comm.size())?, own);
        anyhow::Ok(trace)
    });
    Ok(traces?.remove(0))
}

/// Each layout runs the loop to a step in which weights are frozen, and the next one resumes it.
fn check(folder: &Path, layouts: &[Layout]) -> Result<()> {
    let want = continued(&folder.join("unbroken"), &on_host([1; 3], json!({})), 6)?;
    for (index, layout) in layouts.iter().enumerate() {
        let (folder, next) = (folder.join(index.to_string()), &layouts[(index + 1) % layouts.len()]);
        assert_eq!(continued(&folder, layout, 4)?, want[..4], "{layout:?}");
        assert_eq!(continued(&folder, next, 6)?, want[4..], "{next:?}");
    }
    Ok(())
}

#[test]
fn the_loop_gives_the_same_bits_on_any_layout_and_across_a_resume() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let nvme = json!({"device": "nvme", "nvme_path": folder.path()});
    let layouts = [
        on_host([3, 1, 3], json!({"max_reuse_distance": 1e9})),
        on_host([4, 1, 2], json!({"stage": 1})),
        on_host([3, 3, 1], json!({"stage": 2})),
        on_host([8, 2, 2], json!({})),
        Layout { schedule: ScheduleKind::ZeroBubble, ..on_host([4, 2, 2], json!({})) },
        on_host([4, 2, 2], json!({"offload_param": nvme, "offload_optimizer": nvme})),
    ];
    check(folder.path(), &layouts)
}

#[cfg(feature = "cuda")]
#[test]
fn the_loop_gives_the_hosts_bits_on_simulated_gpus() {
    zero_simulator::Simulator::new().gpus(4).run(|| {
        let (folder, cpu) = (tempfile::tempdir().unwrap(), json!({"device": "cpu"}));
        let nvme = json!({"device": "nvme", "nvme_path": folder.path()});
        let layouts = [
            ([4, 1, 2], json!({})),
            ([4, 2, 2], json!({"offload_param": cpu, "offload_optimizer": cpu})),
            ([2, 2, 1], json!({"offload_optimizer": nvme})),
        ];
        let place = |host: Comm| Ok(host.on_cuda(&comm::CudaOptions::new())?);
        check(folder.path(), &layouts.map(|(ranks, zero)| Layout { place, ..on_host(ranks, zero) })).unwrap();
    });
}

#[test]
fn stages_cannot_keep_different_edits_of_a_tied_weight() -> Result<()> {
    Job::new().timeout(Duration::from_secs(20)).threads(2, |comm| {
        let mut pipeline = pipeline(&comm, &on_host([2, 2, 1], json!({})), None)?;
        let batches = share(pipeline.partition().topology(), 0, 2);
        let edit = |pipeline: &mut Pipeline<Toy>, value: Option<f32>| {
            let mut gathered = pipeline.gathered(&[TIED])?;
            // As under `modifier_rank`, a rank that changes nothing takes the weight too.
            let weight = &mut gathered.get_mut(TIED).unwrap().as_mut_slice::<f32>()?[0];
            *weight = value.unwrap_or(*weight);
            gathered.commit()
        };
        edit(&mut pipeline, (comm.rank() == 1).then_some(2.0))?;
        let text = pipeline.partition().read(TIED, Content::Weights).unwrap_err().to_string();
        assert!(text.contains("`w0` was edited on stage 1"), "{text}");

        edit(&mut pipeline, Some(3.0 + comm.rank() as f32))?;
        let text = pipeline.eval_batch(&batches).unwrap_err().to_string();
        assert!(text.contains("`w0` was given different values by ranks 0 and 1"), "{text}");

        edit(&mut pipeline, Some(5.0))?;
        pipeline.backward_batch(&batches)?;
        edit(&mut pipeline, (comm.rank() == 0).then_some(6.0))?;
        edit(&mut pipeline, None)?;
        pipeline.step()?;
        let weight = pipeline.partition().read_shard(TIED, Content::Weights)?.to_vec::<f32>()?[0];
        assert!(
            (weight - 6.0).abs() < 0.1,
            "the step starts from the edit on both stages, and gave {weight}"
        );
        anyhow::Ok(())
    })?;
    Ok(())
}
