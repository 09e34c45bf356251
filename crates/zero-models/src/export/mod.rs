//! From a checkpoint to a Hugging Face model or a PEFT adapter, a few megabytes at a time and with no ranks.

mod merge;

use std::num::NonZeroU64;
use std::path::Path;

use zero_partition::device::SliceMut;
use zero_partition::{Checkpoint, DType, ParamSpec, Safetensors, Source};

use self::merge::Merged;
use crate::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Companions};
use crate::json::JsonFile;
use crate::lora::{self, LoraConfig};
use crate::names::is_factor;
use crate::{Error, Llama, LlamaConfig, Recipe, Result, shards};

/// Writes what a checkpoint has trained: a PEFT adapter if its recipe has one, and else a whole model. It also
/// [merges](Self::merged) an adapter's folder.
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
    origin: Origin<'a>,
    dtype: Option<DType>,
    base: Option<&'a Llama>,
    tokenizer: Option<&'a Path>,
    shard_size: NonZeroU64,
}

#[derive(Clone, Copy, Debug)]
enum Origin<'a> {
    Checkpoint(&'a Checkpoint, &'a Recipe),
    Folders(&'a Llama),
}

impl<'a> Export<'a> {
    /// The export of a checkpoint of the model that `recipe` describes.
    pub fn new(checkpoint: &'a Checkpoint, recipe: &'a Recipe) -> Self {
        Self::of(Origin::Checkpoint(checkpoint, recipe))
    }

    /// The export of `llama` as one model, with its [adapter](Llama::with_adapter) added in fp32.
    /// [`Llama::check_base`] tells whether the two belong together.
    ///
    /// ```
    /// use zero_models::{Export, Llama};
    ///
    /// # let tiny = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny-llama");
    /// # let (base, adapter, out) = (tiny.join("model"), tiny.join("adapter"), tempfile::tempdir()?);
    /// let llama = Llama::open(&base)?.with_adapter(adapter)?;
    /// llama.check_base()?;
    /// Export::merged(&llama).tokenizer_from(&base).write(out.path(), "")?;
    /// assert!(out.path().join("model.safetensors").exists());
    /// # Ok::<(), anyhow::Error>(())
    /// ```
    pub fn merged(llama: &'a Llama) -> Self {
        Self::of(Origin::Folders(llama))
    }

    fn of(origin: Origin<'a>) -> Self {
        Self { origin, dtype: None, base: None, tokenizer: None, shard_size: shards::USUAL_SIZE }
    }

    /// Rounds the master weights to `dtype`, and not to the one that they trained or were stored in.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Adds the checkpoint's adapter to `base` in fp32, which gives a whole model. Any frozen weight that the
    /// checkpoint does not hold comes from there too.
    pub fn merge_into(self, base: &'a Llama) -> Self {
        Self { base: Some(base), ..self }
    }

    /// Copies the tokenizer, the chat templates and generation settings from a model's folder.
    pub fn tokenizer_from(self, folder: &'a Path) -> Self {
        Self { tokenizer: Some(folder), ..self }
    }

    /// Splits a whole model of more than this many bytes, and not 5 GB, into files with an index.
    pub fn shard_size(self, bytes: NonZeroU64) -> Self {
        Self { shard_size: bytes, ..self }
    }

    /// Writes the files into `folder`, which must exist. An adapter calls its base model `name`. The weights come
    /// last, and appear only when they are whole.
    ///
    /// # Errors
    /// If the checkpoint is damaged, the base's weights are not those that it trained on, a weight is not finite,
    /// or a write fails.
    pub fn write(&self, folder: &Path, name: &str) -> Result<()> {
        self.tokenizer.iter().try_for_each(|model| Companions::open(model)?.copy_to(folder))?;
        match self.origin {
            Origin::Checkpoint(checkpoint, recipe) => self.write_checkpoint(checkpoint, recipe, folder, name),
            Origin::Folders(llama) => {
                self.write_model(folder, llama.config(), &llama.stored_params()?, llama.lora(), llama)
            }
        }
    }

    fn write_checkpoint(
        &self,
        checkpoint: &Checkpoint,
        recipe: &Recipe,
        folder: &Path,
        name: &str,
    ) -> Result<()> {
        // All of it, not only the weights: a damaged checkpoint should be found while older ones are still kept.
        checkpoint.verify()?;
        let settings = |file, entries| JsonFile::new(checkpoint.path().join(file), Clone::clone(entries));
        let config = LlamaConfig::parse(settings(CONFIG, &recipe.config))?;
        let adapter = recipe.adapter.as_ref();
        let lora = adapter
            .map(|adapter| LoraConfig::parse(settings(ADAPTER_CONFIG, &adapter.config)))
            .transpose()?;
        let params = checkpoint.params();
        if params.is_empty() {
            return Err(Error::invalid(checkpoint.path(), "it has no weights"));
        }

        if let (Some(adapter), Some(lora), None) = (adapter, &lora, self.base) {
            lora::write_settings(&adapter.config, folder, name)?;
            adapter.base.iter().try_for_each(|base| base.write(folder))?;
            let trained = params.iter().filter(|spec| spec.is_trainable());
            let trained: Vec<_> = trained.map(|spec| self.written(spec)).collect();
            return lora::write_weights(
                &folder.join(ADAPTER_WEIGHTS),
                &trained,
                lora.ties_head(&config),
                checkpoint,
            );
        }
        let Some(base) = self.base.map(Llama::base) else {
            return self.write_model(folder, &config, params, None, checkpoint);
        };
        checkpoint.verify_source(base)?;
        adapter.iter().flat_map(|adapter| &adapter.base).try_for_each(|trained| trained.check(base))?;
        let source = |spec: &ParamSpec, start, out: SliceMut<'_>| match checkpoint.holds(spec.name()) {
            true => checkpoint.fill(spec, start, out),
            false => base.fill(spec, start, out),
        };
        self.write_model(folder, &config, params, lora.as_ref(), &source)
    }

    /// Writes the model that has these `params`, with any factors of an adapter merged.
    fn write_model(
        &self,
        folder: &Path,
        config: &LlamaConfig,
        params: &[ParamSpec],
        lora: Option<&LoraConfig>,
        source: &dyn Source,
    ) -> Result<()> {
        let whole = params.iter().filter(|spec| !is_factor(spec.name()));
        let (whole, merged): (Vec<_>, _) =
            (whole.map(|spec| self.written(spec)).collect(), Merged { source, lora });
        config.write(folder, &whole)?;
        let shards = shards::plan(&whole, self.shard_size);
        for shard in &shards {
            Safetensors::write(folder.join(&shard.name), shard.params, &merged)?;
        }
        shards::write_index(folder, &shards)
    }

    fn written(&self, spec: &ParamSpec) -> ParamSpec {
        ParamSpec::new(spec.name(), spec.shape(), self.dtype.unwrap_or(spec.dtype()))
    }
}
