//! Sequence ranks, on a model in which every position depends on the whole sample.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context as _, Result};
use serde_json::{Value, json};
use zero_partition::testing::on_ranks;
use zero_partition::*;
use zero_pipe::ScheduleKind::{Interleaved, OneFOneB, ZeroBubbleV};
use zero_pipe::{Pipeline, ScheduleKind, Stages};

use crate::toy::{Tensor, Toy, config, masters, share, tensor};

const UNITS: usize = 4;

/// Each unit maps `x[i]` to `tanh(w[0] × x[i] + w[1] × Σx + noise[i])`. The loss is the squared distance to `target`.
struct Mixer {
    params: Vec<ParamSpec>,
    units: Vec<UnitSpec>,
    weights: Vec<Option<Buffer>>,
    /// The inputs of units, to see which of them the engine keeps alive.
    inputs: Vec<std::rc::Weak<Shaped>>,
    most_inputs: usize,
}

struct Tape {
    unit: usize,
    group: Option<Comm>,
    x: Vec<f32>,
    sum: f32,
    y: Vec<f32>,
    /// In the last unit.
    errors: Option<Vec<f32>>,
}

impl Mixer {
    fn new() -> Self {
        let init = Init::Uniform { low: 0.1, high: 0.6 };
        Self {
            params: (0..UNITS)
                .map(|id| ParamSpec::new(format!("w{id}"), [2], DType::F32).init(init))
                .collect(),
            units: (0..UNITS).map(|id| UnitSpec::new(format!("u{id}"), [ParamId::new(id)])).collect(),
            weights: (0..UNITS).map(|_| None).collect(),
            inputs: Vec::new(),
            most_inputs: 0,
        }
    }

    fn weight(&self, unit: usize) -> Result<&[f32]> {
        Ok(self.weights[unit].as_ref().context("the weight is not installed")?.as_slice()?)
    }
}

fn total(group: Option<&Comm>, values: &[f32]) -> Result<f32> {
    let mine: f32 = values.iter().sum();
    let Some(group) = group else { return Ok(mine) };
    let all = group.exchange("a sum over the sample", &mine.to_le_bytes())?;
    all.iter().map(|bytes| Ok(f32::from_le_bytes(bytes[..].try_into()?))).sum()
}

impl Model for Mixer {
    type Tensor = Tensor;
    type Tape = Tape;

    fn params(&self) -> &[ParamSpec] {
        &self.params
    }

    fn units(&self) -> &[UnitSpec] {
        &self.units
    }

    fn install(&mut self, id: ParamId, full: Buffer) -> Result<()> {
        self.weights[id.index()] = Some(full);
        Ok(())
    }

    fn evict(&mut self, id: ParamId) -> Result<Option<Buffer>> {
        Ok(self.weights[id.index()].take())
    }

    fn forward(
        &mut self,
        unit: usize,
        inputs: &[Tensor],
        context: &Context<'_, Tensor>,
    ) -> Result<(Vec<Tensor>, Option<Tape>)> {
        self.inputs.retain(|input| input.strong_count() > 0);
        self.inputs.extend((unit > 0).then(|| Rc::downgrade(&inputs[0])));
        self.most_inputs = self.most_inputs.max(self.inputs.len());

        assert!(context.side("mask").is_none());
        let target = context.side("target").context("no target")?.buffer.as_slice::<f32>()?;
        let group = context.group(Axis::Sequence);
        let (rank, ranks) = group.map_or((0, 1), |group| (group.rank(), group.size()));
        let own = target.len() * rank / ranks..target.len() * (rank + 1) / ranks;
        let x = inputs[0].buffer.as_slice::<f32>()?;
        let x = if unit == 0 { &x[own.clone()] } else { x }.to_vec();
        let (w, sum) = (self.weight(unit)?, total(group, &x)?);
        let noise = |at: usize| fastrand::Rng::with_seed(context.seed() ^ at as u64).f32() / 10.0;
        let y: Vec<_> =
            x.iter().zip(own.clone()).map(|(x, at)| (w[0] * x + w[1] * sum + noise(at)).tanh()).collect();
        let errors: Option<Vec<_>> =
            (unit + 1 == UNITS).then(|| y.iter().zip(&target[own]).map(|(y, target)| y - target).collect());
        let output = errors.as_ref().map_or(y.clone(), |errors| vec![errors.iter().map(|it| it * it).sum()]);
        let tape = context.records().then(|| Tape { unit, group: group.cloned(), x, sum, y, errors });
        Ok((vec![tensor(output)], tape))
    }

    fn backward(
        &mut self,
        Tape { unit, group, x, sum, y, errors }: Tape,
        gradients: Vec<Option<Tensor>>,
        sink: &mut GradSink,
    ) -> Result<Vec<Option<Tensor>>> {
        let given = gradients[0].as_ref().context("no gradient")?.buffer.as_slice::<f32>()?;
        let dy =
            errors.map_or(given.to_vec(), |errors| errors.iter().map(|it| 2.0 * it * given[0]).collect());
        let inner: Vec<_> = dy.iter().zip(y).map(|(dy, y)| dy * (1.0 - y * y)).collect();
        let dw = vec![inner.iter().zip(x).map(|(d, x)| d * x).sum(), inner.iter().sum::<f32>() * sum];
        sink.put(ParamId::new(unit), Buffer::from_vec(dw));
        let (w, all) = (self.weight(unit)?, total(group.as_ref(), &inner)?);
        Ok(vec![Some(tensor(inner.iter().map(|d| w[0] * d + w[1] * all).collect()))])
    }

    fn dtype(&self, _: &Tensor) -> Result<DType> {
        Ok(DType::F32)
    }

    fn export(&self, tensor: &Tensor) -> Result<Shaped> {
        Ok(Shaped::new(Buffer::from_vec(tensor.buffer.to_vec::<f32>()?), tensor.shape.clone(), true))
    }

    fn import(&self, tensor: Shaped) -> Result<Tensor> {
        Ok(Rc::new(tensor))
    }
}

/// Samples of 2 to 6 positions, so that some ranks get none.
fn batches(topology: &Topology, step: usize, count: usize) -> Vec<MicroBatch<Tensor>> {
    let batch = |index: usize| {
        let (mut rng, len) = (fastrand::Rng::with_seed((10 * step + index) as u64), 2 + (step + index) % 5);
        let mut random = || tensor((0..len).map(|_| rng.f32() - 0.5).collect());
        MicroBatch::new(len as f64).input("x", random()).side("target", random())
    };
    (topology.data_rank()..count).step_by(topology.data_ranks()).map(batch).collect()
}

#[derive(Clone, Copy, Debug)]
struct Layout {
    ranks: usize,
    sequence_ranks: usize,
    stages: (usize, ScheduleKind),
    adjust: fn(Setup<'_>) -> Setup<'_>,
}

fn layout(ranks: usize, sequence_ranks: usize) -> Layout {
    Layout { ranks, sequence_ranks, stages: (1, OneFOneB), adjust: |setup| setup }
}

/// One step from the newest checkpoint in `folder`: its losses and norm, and the weights after it.
fn step(folder: &Path, layout: Layout) -> Result<Vec<f64>> {
    let config = config(json!({"train_batch_size": 4, "sequence_parallel_size": layout.sequence_ranks}));
    let all = on_ranks(layout.ranks, |comm| {
        let mut checkpoints = Checkpoints::open(&comm, folder)?;
        let newest = checkpoints.newest()?;
        let setup = newest.iter().fold((layout.adjust)(Setup::new(&comm, &config)), Setup::resume);
        let mut pipeline =
            Pipeline::new(setup, Mixer::new(), Stages::new(layout.stages.0).schedule(layout.stages.1))?;
        let (topology, step) =
            (pipeline.partition().topology().clone(), pipeline.partition().steps() as usize);
        assert_eq!(pipeline.engine().batch().ranks(), layout.ranks / layout.stages.0 / layout.sequence_ranks);
        let evaluated = pipeline.eval_batch(&batches(&topology, 9, 5))?;
        // Later steps leave data ranks idle.
        let (loss, report) = pipeline.train_batch(&batches(&topology, step, 4 - step))?;
        checkpoints.save(pipeline.partition(), Value::Null)?;
        checkpoints.wait()?;
        let figures = [evaluated.mean(), loss.mean(), loss.weight(), report.grad_norm().context("no norm")?];
        anyhow::Ok(
            figures.into_iter().chain(masters(pipeline.partition())?.into_iter().map(f64::from)).collect(),
        )
    });
    Ok(all?.remove(0))
}

fn steps(layouts: [Layout; 4]) -> Result<Vec<f64>> {
    let folder = tempfile::tempdir()?;
    Ok(layouts.iter().map(|&layout| step(folder.path(), layout)).collect::<Result<Vec<_>>>()?.concat())
}

#[test]
fn sequence_ranks_give_one_ranks_steps_and_checkpoints_move_between_them() -> Result<()> {
    let want = steps([layout(1, 1); 4])?;
    let piped = Layout { stages: (2, OneFOneB), ..layout(6, 3) };
    let got = steps([layout(4, 4), piped, layout(2, 1), layout(4, 2)])?;
    assert_eq!(got.len(), 4 * (4 + 2 * UNITS));
    for (got, want) in got.iter().zip(want) {
        // Sums over a sample are taken in another order, in fp32.
        assert!((got - want).abs() <= 1e-5 * want.abs(), "{got} for {want}");
    }
    Ok(())
}

#[test]
fn with_the_same_sequence_ranks_no_other_choice_changes_a_bit() -> Result<()> {
    let varied = [
        Layout { stages: (2, ZeroBubbleV), ..layout(8, 2) },
        Layout { adjust: |setup| setup.recompute(true).shard_ranks(1), ..layout(4, 2) },
        Layout { stages: (2, Interleaved(2)), adjust: |setup| setup.offload_inputs(true), ..layout(4, 2) },
        Layout { adjust: |setup| setup.shard_ranks(4), ..layout(8, 2) },
    ];
    assert_eq!(steps(varied)?, steps([layout(2, 2); 4])?);
    Ok(())
}

#[test]
fn offloaded_inputs_leave_the_framework() -> Result<()> {
    let (comm, config) = (Job::new().join()?, config(json!({})));
    let most_inputs = |setup: Setup<'_>| {
        let mut engine = setup.engine(Mixer::new())?;
        engine.train_batch(&batches(engine.partition().topology(), 0, 2))?;
        anyhow::Ok(engine.model().most_inputs)
    };
    assert_eq!(most_inputs(Setup::new(&comm, &config).recompute(true))?, UNITS - 1);
    assert_eq!(most_inputs(Setup::new(&comm, &config).offload_inputs(true))?, 1);
    Ok(())
}

#[test]
fn what_would_train_the_wrong_thing_is_refused() {
    let config = config(json!({}));
    let refusal = |ranks, sequence_ranks, by_job_rank: bool| {
        let outcome = on_ranks(ranks, |comm| {
            let mut engine =
                Setup::new(&comm, &config).sequence_ranks(sequence_ranks).engine(Toy::tangled())?;
            let step = if by_job_rank { 11 * comm.rank() } else { 0 };
            engine.train_batch(&share(engine.partition().topology(), step, 2))
        });
        outcome.unwrap_err().to_string()
    };
    for (error, fault) in [
        (refusal(3, 2, false), "3 rank(s) cannot be divided into groups of 2"),
        (refusal(2, 0, false), "cannot be divided into groups of 0"),
        (refusal(2, 2, false), "no unit asked for `Context::group(Axis::Sequence)`"),
        (refusal(2, 2, true), "inputs `flags` differ from rank 0's"),
    ] {
        assert!(error.contains(fault), "{error}");
    }
}
