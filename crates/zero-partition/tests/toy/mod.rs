//! A model with no framework, for the tests of the engine and of pipelines.
//!
//! Each parameter `w` of a unit maps `x[i]` to `tanh(x[i] × w[i % len] + 0.1)`, and the last unit sums the
//! squares. Tensors after the first pass through. Like burn's, the adapter copies buffers.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};
use zero_partition::device::Bool;
use zero_partition::*;

pub type Tensor = Rc<Shaped>;

pub fn tensor<T: device::Element>(values: Vec<T>) -> Tensor {
    let shape = [values.len()];
    Rc::new(Shaped::new(Buffer::from_vec(values), shape, false))
}

fn floats(buffer: &Buffer) -> Result<Vec<f32>> {
    Ok(Device::host().cast(buffer, DType::F32)?.into_vec()?)
}

fn rounded(values: Vec<f32>, dtype: DType) -> Result<Buffer> {
    Ok(Device::host().cast(&Buffer::from_vec(values), dtype)?)
}

pub struct Toy {
    pub params: Vec<ParamSpec>,
    pub units: Vec<UnitSpec>,
    pub evicts_under_tape: bool,
    pub splits_backward: bool,
    /// Held by each deferred half of a backward pass.
    deferred: Rc<()>,
    pub most_deferred: usize,
    /// The gradient of this parameter is infinite in micro-batches that have a second label. Setting it also
    /// stops the seeded noise of training, so that a step's number does not matter.
    pub poisoned: Option<ParamId>,
    /// Called with the unit's number.
    pub on_forward: fn(usize),
    /// Called with each gradient before it is handed over.
    pub on_gradient: fn(ParamId, &mut [f32]),
    weights: Vec<Option<Vec<f32>>>,
    /// Held by each live tape of a unit.
    pins: Vec<Rc<()>>,
    pub installs: usize,
    pub most_live: usize,
    /// The dtypes of each unit's latest inputs.
    pub seen: Vec<Vec<DType>>,
}

pub struct Tape {
    unit: usize,
    /// The values before each parameter, and after the last.
    values: Vec<Vec<f32>>,
    dtype: DType,
    poison: bool,
    _pin: Rc<()>,
}

impl Toy {
    pub fn new(params: Vec<ParamSpec>, units: &[&[usize]]) -> Self {
        let unit = |(index, ids): (usize, &&[usize])| {
            UnitSpec::new(format!("u{index}"), ids.iter().map(|&id| ParamId::new(id)))
        };
        Self {
            weights: vec![None; params.len()],
            params: params.into_iter().map(|spec| spec.init(Init::Uniform { low: 0.5, high: 1.5 })).collect(),
            pins: units.iter().map(|_| Rc::default()).collect(),
            seen: vec![Vec::new(); units.len()],
            units: units.iter().enumerate().map(unit).collect(),
            evicts_under_tape: true,
            splits_backward: true,
            deferred: Rc::default(),
            most_deferred: 0,
            poisoned: None,
            on_forward: |_| {},
            on_gradient: |_, _| {},
            installs: 0,
            most_live: 0,
        }
    }

    /// Six units with weights of three dtypes. One trainable weight is in three of them, and a frozen one in two.
    pub fn tangled() -> Self {
        let sizes = [
            (7, DType::F32),
            (1, DType::BF16),
            (13, DType::F16),
            (5, DType::BF16),
            (3, DType::F32),
            (11, DType::BF16),
        ];
        let mut params: Vec<_> = sizes
            .iter()
            .enumerate()
            .map(|(id, &(len, dtype))| ParamSpec::new(format!("w{id}"), [len], dtype))
            .collect();
        params.push(ParamSpec::new("frozen", [9], DType::BF16).frozen());
        Self::new(params, &[&[0, 1], &[2, 6], &[0, 3], &[], &[4, 6], &[0, 5]])
    }

    pub fn live(&self) -> usize {
        self.weights.iter().flatten().map(Vec::len).sum()
    }

    fn weight(&self, id: ParamId) -> Result<&[f32]> {
        self.weights[id.index()].as_deref().context("the weight is not installed")
    }
}

/// Micro-batch `index` of a step. Its length differs from its neighbours', and integers and flags pass through.
pub fn micro_batch(step: usize, index: usize) -> MicroBatch<Tensor> {
    let mut rng = fastrand::Rng::with_seed((step * 1000 + index) as u64);
    let len = 14 + (step + 3 * index) % 11;
    let ids: Vec<i64> = (0..len).map(|_| rng.i64(..)).collect();
    MicroBatch::new(len as f64)
        .input("x", tensor((0..len).map(|_| rng.f32() - 0.5).collect()))
        .input("ids", tensor(ids.clone()))
        .input("flags", tensor(ids.iter().map(|id| Bool((id & 1) as u8)).collect()))
        .label(tensor(ids))
}

/// This rank's share of a global batch of `count` micro-batches.
pub fn share(topology: &Topology, step: usize, count: usize) -> Vec<MicroBatch<Tensor>> {
    (topology.data_rank()..count)
        .step_by(topology.data_ranks())
        .map(|index| micro_batch(step, index))
        .collect()
}

/// A stage-3 config for 12 micro-batches a step that frees weights after use, with `changes` merged in.
pub fn config(changes: serde_json::Value) -> Config {
    let mut json = serde_json::json!({
        "train_batch_size": 12, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.02,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": {"stage": 3, "param_persistence_threshold": 1, "max_reuse_distance": 0, "prefetch_bucket_size": 15},
    });
    for (key, value) in changes.as_object().unwrap() {
        match (json[key].as_object_mut(), value.as_object()) {
            (Some(section), Some(changes)) => section.extend(changes.clone()),
            _ => json[key] = value.clone(),
        }
    }
    Config::from_json(json).unwrap()
}

/// All master weights on rank 0, and nothing elsewhere.
pub fn masters(partition: &Partition) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    for id in 0..partition.params().len() {
        if let Some(values) = partition.read(ParamId::new(id), Content::Master)? {
            all.extend(floats(&values)?);
        }
    }
    Ok(all)
}

impl Model for Toy {
    type Tensor = Tensor;
    type Tape = Tape;

    fn params(&self) -> &[ParamSpec] {
        &self.params
    }

    fn units(&self) -> &[UnitSpec] {
        &self.units
    }

    fn install(&mut self, id: ParamId, full: Buffer) -> Result<()> {
        assert_eq!(full.dtype(), self.params[id.index()].dtype());
        assert!(self.weights[id.index()].replace(floats(&Device::host().download(full)?)?).is_none());
        self.installs += 1;
        self.most_live = self.most_live.max(self.live());
        Ok(())
    }

    fn evict(&mut self, id: ParamId) -> Result<Option<Buffer>> {
        let pinned =
            |(unit, pin): (&UnitSpec, &Rc<()>)| unit.params().contains(&id) && Rc::strong_count(pin) > 1;
        assert!(self.evicts_under_tape || !self.units.iter().zip(&self.pins).any(pinned));
        assert!(self.weights[id.index()].take().is_some());
        Ok(None)
    }

    fn evicts_under_tape(&self) -> bool {
        self.evicts_under_tape
    }

    fn forward(
        &mut self,
        unit: usize,
        inputs: &[Tensor],
        context: &Context<'_, Tensor>,
    ) -> Result<(Vec<Tensor>, Option<Tape>)> {
        (self.on_forward)(unit);
        self.seen[unit] = inputs.iter().map(|input| input.buffer.dtype()).collect();
        if let [_, ids, flags] = inputs {
            let ids = ids.buffer.as_slice::<i64>()?;
            assert_eq!(ids, context.labels()[0].buffer.as_slice::<i64>()?);
            assert!(
                flags
                    .buffer
                    .as_slice::<Bool>()?
                    .iter()
                    .map(|flag| i64::from(flag.0))
                    .eq(ids.iter().map(|id| id & 1))
            );
        }
        let dtype = inputs[0].buffer.dtype();
        let noise = if context.is_training() && self.poisoned.is_none() {
            (context.seed() % 100) as f32 / 1e4
        } else {
            0.0
        };
        let mut values = vec![floats(&inputs[0].buffer)?.iter().map(|x| x + noise).collect::<Vec<_>>()];
        for &id in self.units[unit].params() {
            let pairs = values[values.len() - 1].iter().zip(self.weight(id)?.iter().cycle());
            values.push(pairs.map(|(x, w)| (x * w + 0.1).tanh()).collect());
        }
        let y = values[values.len() - 1].clone();
        let outputs = if unit + 1 == self.units.len() {
            vec![tensor(vec![y.iter().map(|y| y * y).sum::<f32>()]), tensor(vec![y.len() as f32])]
        } else {
            [&[Rc::new(Shaped::new(rounded(y, dtype)?, inputs[0].shape.clone(), true))], &inputs[1..]]
                .concat()
        };
        let poison = context.labels().len() > 1;
        Ok((
            outputs,
            context.records().then(|| Tape { unit, values, dtype, poison, _pin: self.pins[unit].clone() }),
        ))
    }

    fn backward(
        &mut self,
        tape: Tape,
        gradients: Vec<Option<Tensor>>,
        sink: &mut GradSink,
    ) -> Result<Vec<Option<Tensor>>> {
        let (of_inputs, deferred) = self.backward_inputs(tape, gradients, sink)?;
        deferred.map_or(Ok(()), |deferred| deferred.run(sink))?;
        Ok(of_inputs)
    }

    fn splits_backward(&self) -> bool {
        self.splits_backward
    }

    /// It defers the gradients of the parameters with even ids.
    fn backward_inputs(
        &mut self,
        tape: Tape,
        gradients: Vec<Option<Tensor>>,
        sink: &mut GradSink,
    ) -> Result<(Vec<Option<Tensor>>, Option<Deferred>)> {
        let mut later = Vec::new();
        let mut dy = floats(&gradients[0].as_ref().context("no gradient")?.buffer)?;
        if tape.unit + 1 == self.units.len() {
            dy = tape.values[tape.values.len() - 1].iter().map(|y| 2.0 * y * dy[0]).collect();
        }
        ensure!(dy.len() == tape.values[0].len(), "the gradient is another micro-batch's");
        for (&id, pair) in self.units[tape.unit].params().iter().zip(tape.values.windows(2)).rev() {
            let (w, spec) = (self.weight(id)?, &self.params[id.index()]);
            let mut dw =
                vec![if tape.poison && self.poisoned == Some(id) { f32::INFINITY } else { 0.0 }; w.len()];
            for (i, dy) in dy.iter_mut().enumerate() {
                let inner = *dy * (1.0 - pair[1][i] * pair[1][i]);
                dw[i % w.len()] += inner * pair[0][i];
                *dy = inner * w[i % w.len()];
            }
            if spec.is_trainable() {
                (self.on_gradient)(id, &mut dw);
                match id.index() % 2 {
                    0 => later.push((id, rounded(dw, spec.dtype())?)),
                    _ => sink.put(id, rounded(dw, spec.dtype())?),
                }
            }
        }
        let shape = [dy.len()];
        self.most_deferred = self.most_deferred.max(Rc::strong_count(&self.deferred));
        let pin = self.deferred.clone();
        let deferred = Deferred::new(move |sink| {
            later.into_iter().for_each(|(id, gradient)| sink.put(id, gradient));
            drop(pin);
            Ok(())
        });
        Ok((vec![Some(Rc::new(Shaped::new(rounded(dy, tape.dtype)?, shape, false))), None], Some(deferred)))
    }

    fn dtype(&self, tensor: &Tensor) -> Result<DType> {
        Ok(tensor.buffer.dtype())
    }

    fn export(&self, tensor: &Tensor) -> Result<Shaped> {
        let copy = Device::host().cast(&tensor.buffer, tensor.buffer.dtype())?;
        Ok(Shaped::new(copy, tensor.shape.clone(), tensor.differentiable))
    }

    fn import(&self, tensor: Shaped) -> Result<Tensor> {
        Ok(Rc::new(Shaped::new(Device::host().download(tensor.buffer)?, tensor.shape, tensor.differentiable)))
    }
}
