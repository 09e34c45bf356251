//! What a training step costs a GPU, with a model that never leaves the device, and what a full one says.

use std::rc::Rc;

use anyhow::Result;
use candle_core::Tensor;
use serde_json::json;
use zero_candle::Chain;
use zero_partition::comm::CudaOptions;
use zero_partition::device::CopyJob;
use zero_partition::{
    Buffer, Comm, Config, Context, DType, Device, GradSink, Init, MicroBatch, Model, ParamId, ParamSpec,
    Reduction, Setup, Shaped, UnitSpec,
};
use zero_simulator::{Counts, Simulator};

use crate::job;

/// Units that pass a scalar on, and whose weights are their own gradients.
pub struct Decay {
    params: Vec<ParamSpec>,
    units: Vec<UnitSpec>,
    weights: Vec<Option<Buffer>>,
    device: Device,
}

impl Decay {
    pub fn new(units: usize, per_unit: usize, device: &Device) -> Self {
        let param = |id: usize| {
            let dtype = [DType::BF16, DType::F32][id % 2];
            ParamSpec::new(id.to_string(), [3 + id], dtype).init(Init::Constant(1.0 + id as f64))
        };
        let unit = |unit| {
            UnitSpec::new(format!("{unit}"), (0..per_unit).map(|id| ParamId::new(unit * per_unit + id)))
        };
        let params: Vec<_> = (0..units * per_unit).map(param).collect();
        let weights = params.iter().map(|_| None).collect();
        Self { params, units: (0..units).map(unit).collect(), weights, device: device.clone() }
    }
}

impl Model for Decay {
    type Tensor = Rc<Buffer>;
    type Tape = usize;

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
        _: &Context<'_, Rc<Buffer>>,
    ) -> Result<(Vec<Rc<Buffer>>, Option<usize>)> {
        Ok((inputs.to_vec(), Some(unit)))
    }

    fn backward(
        &mut self,
        unit: usize,
        upstream: Vec<Option<Rc<Buffer>>>,
        sink: &mut GradSink,
    ) -> Result<Vec<Option<Rc<Buffer>>>> {
        let ids = self.units[unit].params();
        let weights = ids.iter().map(|id| self.weights[id.index()].as_ref().unwrap());
        let gradients = weights.clone().map(|weight| self.device.scratch(weight.dtype(), weight.len()));
        let mut gradients = gradients.collect::<Result<Vec<_>, _>>()?;
        let jobs =
            weights.zip(&mut gradients).map(|(from, to)| CopyJob { from: from.view(), to: to.view_mut() });
        self.device.copy(jobs.collect())?;
        ids.iter().zip(gradients).for_each(|(&id, gradient)| sink.put(id, gradient));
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

/// The third step's gradient norm, and its launches and host waits over all ranks.
fn third_step(comm: &Comm, stage: u8, order: Reduction, per_unit: usize) -> Result<(f64, u64, u64)> {
    let config = Config::from_json(json!({
        "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0,
        "bf16": {"enabled": true}, "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
    }))?;
    let mut engine =
        Setup::new(comm, &config).reduction(order).engine(Decay::new(3, per_unit, comm.device()))?;
    let loss = Rc::new(comm.device().upload(Buffer::from_vec(vec![0.25f32]))?);
    let batches = [(); 2].map(|()| MicroBatch::new(1.0).exact_input("loss", loss.clone()));
    for _ in 0..2 {
        engine.train_batch(&batches)?;
    }
    // The counts are the process's, so all ranks stand still while they are read.
    let counts = || {
        let now = comm.barrier("count").map(|()| Counts::now());
        comm.barrier("go on").and(now)
    };
    let before = counts()?;
    let (loss, report) = engine.train_batch(&batches)?;
    let after = counts()?;
    assert_eq!(loss.mean(), 0.25);
    Ok((report.grad_norm().unwrap(), after.launches - before.launches, after.host_waits - before.host_waits))
}

#[test]
fn a_step_reads_once_and_launches_as_often_for_any_number_of_parameters() {
    let rank = |host: Comm| {
        let comm = host.on_cuda(&CudaOptions::new())?;
        for (stage, order) in
            (0..4).flat_map(|stage| [(stage, Reduction::Ordered), (stage, Reduction::Local)])
        {
            let (few, many) = (third_step(&comm, stage, order, 2)?, third_step(&comm, stage, order, 25)?);
            let ranks = comm.size() as u64;
            assert_eq!((few.1, few.2, many.2), (many.1, ranks, ranks), "stage {stage}, {order:?}");
            // Every rank's gradient is the same, so their sum is exact in any order.
            assert_eq!(many.0, third_step(&host, stage, order, 25)?.0, "stage {stage}, {order:?}");
        }
        anyhow::Ok(())
    };
    for ranks in [1, 2] {
        Simulator::new().seed(ranks as u64).run(|| drop(job().threads(ranks, rank).unwrap()));
    }
}

#[test]
fn candle_running_out_of_memory_gives_sizes_and_remedies() {
    let rank = |host: Comm| {
        let (comm, cpu) = (host.on_cuda(&CudaOptions::new())?, candle_core::Device::Cpu);
        let mut chain = Chain::new(candle_core::DType::F32, &cpu);
        chain.unit("greedy", |vb| {
            vb.get(1, "weight")?;
            Ok(|_: &[Tensor], _: &zero_candle::Context<'_>| {
                candle_core::bail!(r#"DriverError(CUDA_ERROR_OUT_OF_MEMORY, "out of memory")"#)
            })
        })?;
        let batch = MicroBatch::new(1.0).input("x", Tensor::new(1f32, &cpu)?);
        anyhow::Ok(Setup::new(&comm, &Config::default()).engine(chain)?.train_batch(&[batch])?)
    };
    Simulator::new().memory(8 << 20).run(|| {
        let text = format!("{:#}", job().threads(1, rank).unwrap_err());
        assert!(text.contains("GPU 0 is out of memory") && text.contains("of 8.0 MiB is free"), "{text}");
    });
}
