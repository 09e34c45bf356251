//! A plan's peak, against the most memory that the simulator's GPUs have held.

use std::rc::Rc;

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::comm::CudaOptions;
use zero_partition::plan::{Planner, UnitCost};
use zero_partition::{
    Buffer, Comm, Config, Context, DType, Device, Encoding, GradSink, MicroBatch, Model, ParamId, ParamSpec,
    Reduction, Setup, Shaped, Trainer, UnitSpec,
};
use zero_pipe::{Pipeline, ScheduleKind, Stages};
use zero_simulator::{Counts, Simulator};

use crate::job;

const UNITS: usize = 8;
/// The bytes of each unit's tape.
const TAPE: usize = 20_000;

/// Units that pass a scalar on, with tapes and gradients of zeros on the device. The ends are larger than the blocks.
struct Blank {
    params: Vec<ParamSpec>,
    units: Vec<UnitSpec>,
    weights: Vec<Option<Buffer>>,
    tape: usize,
    device: Device,
}

impl Blank {
    /// With every size divided by `shrink`. A `quantised` one trains only the blocks' last parameters.
    fn new(shrink: usize, quantised: bool, device: &Device) -> Self {
        let (mut params, mut units) = (Vec::new(), Vec::new());
        for unit in 0..UNITS {
            let (first, is_block) = (params.len(), (1..UNITS - 1).contains(&unit));
            for shape in if is_block { &[[60, 50], [20, 50], [69, 29], [8, 8]][..] } else { &[[240, 50]] } {
                let name = format!("w{}", params.len());
                let spec = ParamSpec::new(name, shape.map(|len| usize::div_ceil(len, shrink)), DType::BF16);
                params.push(match shape {
                    _ if !quantised => spec,
                    [8, 8] => spec,
                    _ if is_block => spec.frozen().encoded(Encoding::NF4),
                    _ => spec.frozen(),
                });
            }
            units.push(UnitSpec::new(format!("u{unit}"), (first..params.len()).map(ParamId::new)));
        }
        Self {
            weights: params.iter().map(|_| None).collect(),
            params,
            units,
            tape: TAPE / shrink,
            device: device.clone(),
        }
    }
}

impl Model for Blank {
    type Tensor = Rc<Buffer>;
    type Tape = (usize, Buffer);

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
        inputs: &[Rc<Buffer>],
        context: &Context<'_, Rc<Buffer>>,
    ) -> Result<(Vec<Rc<Buffer>>, Option<Self::Tape>)> {
        let tape = (unit, self.device.zeros(DType::U8, self.tape)?);
        Ok((inputs.to_vec(), context.records().then_some(tape)))
    }

    fn backward(
        &mut self,
        tape: Self::Tape,
        upstream: Vec<Option<Rc<Buffer>>>,
        sink: &mut GradSink,
    ) -> Result<Vec<Option<Rc<Buffer>>>> {
        for &id in self.units[tape.0].params().iter().filter(|id| self.params[id.index()].is_trainable()) {
            sink.put(id, self.device.zeros(DType::BF16, self.params[id.index()].numel())?);
        }
        Ok(upstream)
    }

    fn dtype(&self, tensor: &Rc<Buffer>) -> Result<DType> {
        Ok(tensor.dtype())
    }

    fn export(&self, tensor: &Rc<Buffer>) -> Result<Shaped> {
        Ok(Shaped::new(self.device.cast(tensor, tensor.dtype())?, [1], true))
    }

    fn import(&self, tensor: Shaped) -> Result<Rc<Buffer>> {
        Ok(Rc::new(self.device.upload(tensor.buffer)?))
    }
}

#[track_caller]
fn assert_within_a_tenth(planned: u64, measured: u64, case: &str) {
    assert!(planned.abs_diff(measured) * 10 <= measured, "{case}: planned {planned}, measured {measured}");
}

#[derive(Clone, Copy, Debug)]
struct Layout {
    ranks: usize,
    stages: usize,
    shard_ranks: usize,
    reduction: Reduction,
    recompute: bool,
    quantised: bool,
    schedule: ScheduleKind,
    optimizer: &'static str,
}

fn compare(layout: Layout, zero: Value) -> Result<()> {
    let Layout { ranks, stages, shard_ranks, reduction, recompute, quantised, schedule, optimizer } = layout;
    let mut section = json!({
        "stage": 3, "param_persistence_threshold": 100, "max_reuse_distance": 0, "prefetch_bucket_size": "auto",
        "reduce_bucket_size": 12_000, "allgather_bucket_size": 12_000,
    });
    section.as_object_mut().unwrap().extend(zero.as_object().unwrap().clone());
    let config = Config::from_json(json!({
        "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, "zero_optimization": section,
    }))?;
    let config = config.fill(&zero_partition::config::Fill::new().hidden_size(16).optimizer(optimizer))?;
    let stages = || Stages::new(stages).schedule(schedule);
    let train = |host: Comm, shrink| {
        let comm = host.on_cuda(&CudaOptions::new())?;
        let setup =
            Setup::new(&comm, &config).shard_ranks(shard_ranks).reduction(reduction).recompute(recompute);
        let mut pipeline = Pipeline::new(setup, Blank::new(shrink, quantised, comm.device()), stages())?;
        let loss = Rc::new(comm.device().upload(Buffer::from_vec(vec![0.25f32]))?);
        let batches = [(); 2].map(|()| MicroBatch::new(1.0).exact_input("loss", loss.clone()));
        (0..2).try_for_each(|_| Trainer::train_batch(&mut pipeline, &batches).map(drop))?;
        anyhow::Ok(())
    };
    let peak = |shrink| job().threads(ranks, |host| train(host, shrink)).map(|_| Counts::now().peak_bytes);
    // With next to no model there are only the streams' launch tables, which the plan's GiB for the context covers.
    let fixed = peak(TAPE)?;
    let measured = peak(1)? - fixed;

    let model = Blank::new(1, quantised, &Device::host());
    let planner = Planner::new(&config, &model.params, &model.units, ranks).on_gpus(true).overhead(0);
    let planner = planner.shard_ranks(shard_ranks).reduction(reduction).recompute(recompute);
    let planner = planner.costs(|_| vec![UnitCost::new(4.0).tape(TAPE as f64); UNITS]);
    let planned = stages().plan(planner)?.plan()?.peak_bytes();
    assert_within_a_tenth(planned, measured, &format!("{layout:?} {zero}"));
    Ok(())
}

#[test]
fn the_runtimes_peak_is_within_a_tenth_of_the_plans() {
    let two = Layout {
        ranks: 2,
        stages: 1,
        shard_ranks: 2,
        reduction: Reduction::Local,
        recompute: false,
        quantised: false,
        schedule: ScheduleKind::OneFOneB,
        optimizer: "AdamW",
    };
    let cpu = json!({"device": "cpu"});
    for (layout, zero) in [
        (two, json!({"stage": 0})),
        (two, json!({"stage": 1, "reduce_bucket_size": 1e9, "allgather_bucket_size": 1e9})),
        (two, json!({"stage": 2})),
        (two, json!({})),
        (Layout { ranks: 1, shard_ranks: 1, ..two }, json!({})),
        (Layout { ranks: 4, shard_ranks: 4, recompute: true, ..two }, json!({})),
        (
            Layout { reduction: Reduction::Ordered, ..two },
            json!({"max_reuse_distance": 1e9, "prefetch_bucket_size": 9000}),
        ),
        (Layout { ranks: 4, ..two }, json!({})),
        (Layout { ranks: 4, stages: 2, ..two }, json!({})),
        (Layout { stages: 2, shard_ranks: 1, schedule: ScheduleKind::ZeroBubbleV, ..two }, json!({})),
        (two, json!({"offload_optimizer": cpu, "offload_param": cpu})),
        (two, json!({"offload_optimizer": cpu, "stage": 1})),
        (two, json!({"offload_param": cpu})),
        (Layout { quantised: true, ..two }, json!({})),
        (Layout { quantised: true, recompute: true, ..two }, json!({"offload_param": cpu})),
        (
            Layout { ranks: 4, shard_ranks: 4, ..two },
            json!({"zero_quantized_weights": true, "zero_hpz_partition_size": 2}),
        ),
        (Layout { optimizer: "Muon", ..two }, json!({})),
    ] {
        Simulator::new().run(|| compare(layout, zero).unwrap());
    }
}

#[cfg(feature = "candle-cuda")]
#[test]
fn the_peak_of_zero_train_is_within_a_tenth_of_zero_plans() {
    use std::process::Command;

    use crate::support::*;

    const JOB: &str = "--ranks 2 --precision bf16 --seq-len 33";
    /// One for each of the streams that compute, gather and reduce. The plan's GiB for the context covers them.
    const LAUNCH_TABLES: u64 = 3 * (64 << 10);

    let scratch = Scratch::new();
    let data = scratch.data(&vec![json!({"input_ids": vec![7; 33]}); 16]);
    // Each needs more than the 1.1 MB that a run takes as it starts, whatever its model.
    let cases = [
        "",
        "--lora 4 --recompute",
        "--lora 4 --quantize nf4",
        "--sequence-ranks 2 --recompute --mlp-tile 8",
    ];
    let peaks = cases.map(|flags| {
        let peaks = scratch.fresh("peaks");
        let train = scratch.train().set("--data", &data).with(JOB).with(flags).with("--steps 2");
        let mut command = train.command();
        command.env("ZERO_SIM_PEAKS", &peaks);
        crate::train::on_gpus(Simulator::new(), &train, command).succeeded();
        let peaks = std::fs::read_to_string(peaks).unwrap();
        let measured: u64 = peaks.lines().map(|line| line.parse().unwrap()).max().unwrap();

        let mut plan = Command::new(env!("CARGO_BIN_EXE_zero"));
        plan.args(["plan", "--device", "cuda", "--json", "--model"])
            .arg(tiny("model"))
            .args(JOB.split(' ').chain(flags.split_whitespace()));
        let plan: Value =
            serde_json::from_slice(&Simulator::new().apply(&mut plan).output().unwrap().stdout).unwrap();
        // The simulator has no context to pay for.
        let [total, context] =
            ["total", "runtime"].map(|row| plan["stages"][0]["memory"][row].as_u64().unwrap());
        (total - context, measured - LAUNCH_TABLES)
    });
    for (flags, (planned, measured)) in cases.iter().zip(peaks) {
        assert_within_a_tenth(planned, measured, &format!("{flags}, of {peaks:?}"));
    }
}
