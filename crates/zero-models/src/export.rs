//! From a checkpoint to a Hugging Face model or a PEFT adapter, a few megabytes at a time and with no ranks.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use zero_partition::device::SliceMut;
use zero_partition::{Buffer, Checkpoint, DType, Device, ParamSpec, Safetensors, Source};

use crate::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Companions, WEIGHTS};
use crate::llama::PEFT_PREFIX;
use crate::lora::LoraConfig;
use crate::{Error, Llama, LlamaConfig, Result, json};

/// Keys that say who wrote a file, or how weights are stored, and not what the model computes.
const INCIDENTAL: &[&str] = &[
    "_name_or_path",
    "base_model_name_or_path",
    "dtype",
    "inference_mode",
    "peft_version",
    "revision",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// The settings of a model and of its adapter, which a checkpoint needs beside its weights. [`Llama::recipe`]
/// gives it, and [`Export`] shows it in use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    config: Map<String, Value>,
    adapter: Option<Adapter>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Adapter {
    config: Map<String, Value>,
    scale: f64,
}

impl Llama {
    /// Its settings, to be saved with each checkpoint.
    pub fn recipe(&self) -> Recipe {
        let adapter = self.adapter_config().map(|lora| Adapter { config: lora.entries, scale: lora.scale });
        Recipe { config: self.config().entries.clone(), adapter }
    }
}

impl Recipe {
    /// Whether an adapter trains, and not the model.
    pub fn has_adapter(&self) -> bool {
        self.adapter.is_some()
    }

    /// The model's recipe, without the adapter.
    #[doc(hidden)]
    #[must_use]
    pub fn base(&self) -> Self {
        Self { config: self.config.clone(), adapter: None }
    }

    /// The settings that decide what the weights mean, each under a name for `zero`'s messages.
    #[doc(hidden)]
    pub fn settings(&self) -> BTreeMap<String, String> {
        let mut settings = BTreeMap::new();
        let adapter = self.adapter.as_ref().map(|adapter| ("adapter", &adapter.config));
        for (owner, entries) in [("model", &self.config)].into_iter().chain(adapter) {
            for (key, value) in entries.iter().filter(|(key, _)| !INCIDENTAL.contains(&key.as_str())) {
                let mut value = value.clone();
                value.sort_all_objects();
                settings.extend(
                    (!value.is_null()).then(|| (format!("the {owner}'s `{key}`"), value.to_string())),
                );
            }
        }
        settings
    }
}

/// Writes what a checkpoint has trained: a PEFT adapter if its recipe has one, and else a whole model.
///
/// ```
/// use candle_core::{DType, Device};
/// use zero_models::{Export, Llama, Lora};
/// use zero_partition::{Checkpoint, Checkpoints, Config, Job, Setup};
///
/// # let base = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/tiny-llama/model");
/// # let (run, merged) = (tempfile::tempdir()?, tempfile::tempdir()?);
/// # let (run, merged, config) = (run.path(), merged.path(), Config::default());
/// let llama = Llama::open(base)?.with_lora(&Lora::new(2.try_into()?), 0);
/// Job::new().threads(2, |comm| {
///     let chain = llama.chain(DType::F32, &Device::Cpu)?;
///     let engine = Setup::new(&comm, &config).weights(&llama).frozen_source("base").engine(chain)?;
///     let mut checkpoints = Checkpoints::open(&comm, run)?;
///     checkpoints.save(engine.partition(), serde_json::to_value(llama.recipe())?)?;
///     checkpoints.wait()?;
///     anyhow::Ok(())
/// })?;
///
/// let checkpoint = Checkpoint::open(run.join("step-0"))?;
/// let recipe = serde_json::from_value(checkpoint.state().clone())?;
/// Export::new(&checkpoint, &recipe).merge_into(&Llama::open(base)?).write(merged, "base")?;
/// assert!(!Llama::open(merged)?.recipe().has_adapter());
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Export<'a> {
    checkpoint: &'a Checkpoint,
    recipe: &'a Recipe,
    dtype: Option<DType>,
    base: Option<&'a Llama>,
    tokenizer: Option<&'a Path>,
}

impl<'a> Export<'a> {
    /// The export of a checkpoint of the model that `recipe` describes.
    pub fn new(checkpoint: &'a Checkpoint, recipe: &'a Recipe) -> Self {
        Self { checkpoint, recipe, dtype: None, base: None, tokenizer: None }
    }

    /// Rounds the master weights to `dtype`, and not to the one that they trained in.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Adds the adapter to `base` in fp32, which gives a whole model.
    pub fn merge_into(self, base: &'a Llama) -> Self {
        Self { base: Some(base), ..self }
    }

    /// Copies the tokenizer, the chat template and generation settings from a model's folder.
    pub fn tokenizer_from(self, folder: &'a Path) -> Self {
        Self { tokenizer: Some(folder), ..self }
    }

    /// Writes the files into `folder`, which must exist. An adapter calls its base model `name`. The weights come
    /// last, and appear only when they are whole.
    ///
    /// # Errors
    /// If the checkpoint is damaged, the base's weights are not those that it trained on, or a write fails.
    pub fn write(&self, folder: &Path, name: &str) -> Result<()> {
        // All of it, not only the weights: a damaged checkpoint should be found while older ones are still kept.
        self.checkpoint.verify()?;
        self.base.iter().try_for_each(|base| self.checkpoint.verify_source(*base))?;
        self.tokenizer.iter().try_for_each(|model| Companions::open(model)?.copy_to(folder))?;
        let saved = self.checkpoint.params().iter();
        let written = |prefix: &str, spec: &ParamSpec| {
            ParamSpec::new(
                format!("{prefix}{}", spec.name()),
                spec.shape(),
                self.dtype.unwrap_or(spec.dtype()),
            )
        };
        match (&self.recipe.adapter, self.base) {
            (Some(adapter), None) => {
                json::write(&folder.join(ADAPTER_CONFIG), &adapter.config)?;
                LoraConfig::read(folder)?.write(folder, name)?;
                let specs: Vec<_> =
                    saved.filter(|spec| spec.is_trainable()).map(|spec| written(PEFT_PREFIX, spec)).collect();
                let source = |spec: &ParamSpec, start, out: SliceMut<'_>| {
                    let name = &spec.name()[PEFT_PREFIX.len()..];
                    self.checkpoint.fill(&ParamSpec::new(name, spec.shape(), spec.dtype()), start, out)
                };
                Ok(Safetensors::write(folder.join(ADAPTER_WEIGHTS), &specs, &source)?)
            }
            (Some(adapter), Some(base)) => {
                let (trained, frozen): (Vec<_>, Vec<_>) = saved.partition(|spec| spec.is_trainable());
                let adapters = trained.into_iter().map(|spec| (spec.name(), spec)).collect();
                let merged = Merged { checkpoint: self.checkpoint, base, adapters, scale: adapter.scale };
                self.write_model(folder, frozen.into_iter().map(|spec| written("", spec)).collect(), &merged)
            }
            (None, _) => {
                self.write_model(folder, saved.map(|spec| written("", spec)).collect(), self.checkpoint)
            }
        }
    }

    fn write_model(&self, folder: &Path, specs: Vec<ParamSpec>, source: &dyn Source) -> Result<()> {
        let first =
            specs.first().ok_or_else(|| Error::invalid(self.checkpoint.path(), "it has no weights"))?;
        json::write(&folder.join(CONFIG), &self.recipe.config)?;
        LlamaConfig::read(folder)?.write(folder, first.dtype())?;
        Ok(Safetensors::write(folder.join(WEIGHTS), &specs, source)?)
    }
}

/// Gives `W + scale * B A` for a weight that has an adapter, and the base's weight for any other.
struct Merged<'a> {
    checkpoint: &'a Checkpoint,
    base: &'a Llama,
    adapters: HashMap<&'a str, &'a ParamSpec>,
    scale: f64,
}

impl Source for Merged<'_> {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        let factor =
            |name| self.adapters.get(&*format!("{}.{name}.weight", spec.name().strip_suffix(".weight")?));
        let (Some(a), Some(b), &[_, columns]) = (factor("lora_A"), factor("lora_B"), spec.shape()) else {
            return self.base.fill(spec, start, out);
        };
        let read = |source: &dyn Source, spec: &ParamSpec, start: usize, shape: (usize, usize)| {
            let mut values = vec![0f32; shape.0 * shape.1];
            source.fill(spec, start, SliceMut::new(&mut values))?;
            anyhow::Ok(Tensor::from_vec(values, shape, &candle_core::Device::Cpu)?)
        };
        // The whole rows that the range touches.
        let (first, rank) = (start / columns, a.numel() / columns);
        let rows = (start + out.len()).div_ceil(columns) - first;
        let a = read(self.checkpoint, a, 0, (rank, columns))?;
        let b = read(self.checkpoint, b, first * rank, (rows, rank))?;
        let sum = (read(self.base, spec, first * columns, (rows, columns))? + (b.matmul(&a)? * self.scale)?)?;
        let wanted = sum.flatten_all()?.narrow(0, start - first * columns, out.len())?.to_vec1::<f32>()?;
        let rounded = Device::host().cast(&Buffer::from_vec(wanted), out.dtype())?;
        out.bytes().copy_from_slice(rounded.host()?.bytes());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use zero_partition::{Checkpoints, Config, Init, Job, Setup};

    use super::*;

    /// Large weights are written in pieces, which start and end inside rows.
    #[test]
    fn a_merge_in_pieces_is_the_merge_of_the_whole() -> anyhow::Result<()> {
        let base =
            Llama::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/tiny-llama/model"))?;
        let (name, rows, width) = ("model.layers.0.self_attn.o_proj", 35, 280);
        let folder = tempfile::tempdir()?;
        let factors = [("lora_A", [3, width]), ("lora_B", [rows, 3])].map(|(factor, shape)| {
            ParamSpec::new(format!("{name}.{factor}.weight"), shape, DType::F32)
                .init(Init::Uniform { low: -1.0, high: 1.0 })
        });
        let comm = Job::new().join()?;
        let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
        checkpoints.save(&Setup::new(&comm, &Config::default()).partition(factors.to_vec())?, Value::Null)?;
        let checkpoint = checkpoints.newest()?.unwrap();
        let adapters = factors.iter().map(|spec| (spec.name(), spec)).collect();
        let merged = Merged { checkpoint: &checkpoint, base: &base, adapters, scale: 2.0 };

        let spec = ParamSpec::new(format!("{name}.weight"), [rows, width], DType::F32);
        let read = |piece: usize| {
            let mut values = vec![0f32; spec.numel()];
            for (index, values) in values.chunks_mut(piece).enumerate() {
                merged.fill(&spec, index * piece, SliceMut::new(values)).unwrap();
            }
            values
        };
        for piece in [77, 2 * width + 5] {
            // The product of three terms below 1 may be summed in another order.
            assert!(read(piece).iter().zip(read(spec.numel())).all(|(got, want)| (got - want).abs() <= 2e-6));
        }
        Ok(())
    }
}
