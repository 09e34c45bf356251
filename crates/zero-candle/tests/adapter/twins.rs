//! One description of a model, built twice: as a sharded chain, and over ordinary candle variables.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Init, VarBuilder};
use zero_candle::{Chain, Context};
use zero_partition::testing::on_ranks;
use zero_partition::{Config, Content, Loss, MicroBatch, ParamId, ParamSpec, Partition, Setup};
use zero_pipe::{Pipeline, Split, Stages};

pub const CPU: &Device = &Device::Cpu;
pub const RANDOM: Init = Init::Randn { mean: 0.0, stdev: 0.5 };

/// Forward code, given the inputs, the labels and whether this is training.
pub type Unit = Box<dyn Fn(&[Tensor], &[Tensor], bool) -> candle_core::Result<Vec<Tensor>>>;
pub type Named = HashMap<String, Tensor>;

/// Unit `index` is named `u{index}`.
#[derive(Clone, Copy)]
pub struct Blueprint {
    pub units: usize,
    pub build: fn(usize, VarBuilder) -> candle_core::Result<Unit>,
    pub declare: fn(ParamSpec) -> ParamSpec,
}

/// A micro-batch for either twin.
pub struct Sample {
    pub weight: usize,
    pub inputs: Vec<Tensor>,
    pub labels: Vec<Tensor>,
}

impl Sample {
    pub fn micro_batch(self) -> MicroBatch<Tensor> {
        let batch = self.labels.into_iter().fold(MicroBatch::new(self.weight as f64), MicroBatch::label);
        self.inputs.into_iter().fold(batch, |batch, input| batch.input("x", input))
    }
}

/// Weights are freed after each unit.
pub fn config() -> Config {
    r#"{"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4, "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}}"#
        .parse()
        .unwrap()
}

pub fn uniform(seed: usize, rows: usize, columns: usize) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    Tensor::from_vec((0..rows * columns).map(|_| rng.f32() - 0.5).collect(), (rows, columns), CPU).unwrap()
}

pub fn tokens(seed: usize, len: usize, vocabulary: usize) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    Tensor::from_vec((0..len).map(|_| rng.i64(0..vocabulary as i64)).collect(), len, CPU).unwrap()
}

/// Empty except on rank 0.
pub fn read(partition: &Partition, content: Content) -> Result<Named> {
    let mut all = Named::new();
    for (id, spec) in partition.params().iter().enumerate() {
        if (content != Content::Gradient || spec.is_trainable())
            && let Some(values) = partition.read(ParamId::new(id), content)?
        {
            all.insert(
                spec.name().to_owned(),
                Tensor::from_vec(values.into_vec::<f32>()?, spec.shape(), CPU)?,
            );
        }
    }
    Ok(all)
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// The twins differ only in the order of fp32 sums of a few terms near 1.
#[track_caller]
pub fn assert_close(name: &str, got: &Tensor, want: &Tensor) {
    let [got, want] = [got, want].map(values);
    let close = got.iter().zip(&want).all(|(a, b)| (a - b).abs() <= 2e-6);
    assert!(got.len() == want.len() && close, "{name}: {got:?} {want:?}");
}

impl Blueprint {
    pub fn chain(self) -> Result<Chain> {
        let mut chain = Chain::new(DType::F32, CPU);
        chain.declare(self.declare);
        for index in 0..self.units {
            chain.unit(&format!("u{index}"), |vb| {
                let unit = (self.build)(index, vb)?;
                Ok(move |x: &[Tensor], context: &Context| unit(x, context.labels(), context.is_training()))
            })?;
        }
        Ok(chain)
    }

    pub fn plain(self, weights: &Named) -> Result<Plain> {
        let var = |(name, value): (&String, &Tensor)| Ok((name.clone(), Var::from_tensor(value)?));
        let vars: HashMap<_, _> = weights.iter().map(var).collect::<Result<_>>()?;
        let tensors = vars.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect();
        let vb = VarBuilder::from_tensors(tensors, DType::F32, CPU);
        let units = (0..self.units).map(|index| (self.build)(index, vb.pp(format!("u{index}"))));
        Ok(Plain { units: units.collect::<Result<_, _>>()?, vars })
    }

    /// On several layouts, a step on four samples must have the plain model's loss and gradients. Returns the plain
    /// model and the loss.
    pub fn check_gradients(self, sample: fn(usize) -> Sample) -> Result<(Plain, Loss)> {
        let mut checked = None;
        for (ranks, stages, recompute) in
            [(1, 1, false), (3, 1, true), (4, 2, false), (self.units, self.units, true)]
        {
            let mut results = on_ranks(ranks, |comm| {
                let (config, stages) = (config(), Stages::new(stages).split(Split::Even));
                let mut pipeline =
                    Pipeline::new(Setup::new(&comm, &config).recompute(recompute), self.chain()?, stages)?;
                let (start, topology) =
                    (read(pipeline.partition(), Content::Weights)?, pipeline.partition().topology());
                let mine = (topology.data_rank()..4).step_by(topology.data_ranks());
                let (loss, _) = pipeline
                    .train_batch(&mine.map(|index| sample(index).micro_batch()).collect::<Vec<_>>())?;
                anyhow::Ok((start, loss, read(pipeline.partition(), Content::Gradient)?))
            })?;
            let (start, loss, gradients) = results.remove(0);
            let plain = self.plain(&start)?;
            let want = plain.mean_loss((0..4).map(sample))?;
            assert_close("the loss", &Tensor::new(loss.mean() as f32, CPU)?, &want);
            plain.assert_gradients(&gradients, &want.backward()?);
            checked = Some((plain, loss));
        }
        Ok(checked.unwrap())
    }
}

pub struct Plain {
    pub vars: HashMap<String, Var>,
    pub units: Vec<Unit>,
}

impl Plain {
    pub fn forward(&self, sample: &Sample, training: bool) -> candle_core::Result<Vec<Tensor>> {
        self.units.iter().try_fold(sample.inputs.clone(), |x, unit| unit(&x, &sample.labels, training))
    }

    pub fn mean_loss(&self, samples: impl Iterator<Item = Sample>) -> Result<Tensor> {
        let (mut sum, mut weight) = (Tensor::new(0f32, CPU)?, 0);
        for sample in samples {
            (sum, weight) = ((sum + &self.forward(&sample, true)?[0])?, weight + sample.weight);
        }
        Ok((sum / weight as f64)?)
    }

    #[track_caller]
    pub fn assert_gradients(&self, got: &Named, want: &GradStore) {
        for (name, got) in got {
            assert_close(
                name,
                got,
                &want.get(&self.vars[name]).cloned().unwrap_or(got.zeros_like().unwrap()),
            );
        }
        assert!(got.values().flat_map(values).any(|value| value.abs() > 1e-3));
    }
}
