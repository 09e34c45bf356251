//! From a checkpoint to a Hugging Face model or a PEFT adapter, a few megabytes at a time and with no ranks.

mod merge;
mod staging;
mod weights;

use std::fs;
use std::num::NonZeroU64;
use std::path::Path;

use zero_partition::{Checkpoint, DType, ParamSpec, Safetensors, Source};

use self::merge::Merged;
pub use self::staging::Staging;
use self::weights::Weights;
use crate::files::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Companions, GENERATION_CONFIG, TOKENIZER, exists,
};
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
    original_base: bool,
    tokenizer: Option<Tokenizer<'a>>,
    shard_size: NonZeroU64,
}

#[derive(Clone, Copy, Debug)]
enum Origin<'a> {
    Checkpoint(&'a Checkpoint, &'a Recipe),
    Folders(&'a Llama),
}

/// Where the tokenizer and its companions are copied from.
#[derive(Clone, Copy, Debug)]
enum Tokenizer<'a> {
    Folder(&'a Path),
    Model(&'a Llama),
}

impl Tokenizer<'_> {
    fn copy_to(self, folder: &Path) -> Result<()> {
        let llama = match self {
            Self::Folder(from) => return Companions::open(from)?.copy_to(folder),
            Self::Model(llama) => llama,
        };
        let from = match llama.adapter_folder().map(|adapter| adapter.stored.folder()) {
            Some(adapter) if exists(&adapter.join(TOKENIZER))? => adapter,
            _ => llama.folder(),
        };
        Companions::open(from)?.copy_to(folder)?;
        // PEFT saves no generation settings.
        let [from, to] = [llama.folder(), folder].map(|folder| folder.join(GENERATION_CONFIG));
        if exists(&from)? && !exists(&to)? {
            let settings = fs::read(&from).map_err(Error::io("read", &from))?;
            fs::write(&to, settings).map_err(Error::io("write", &to))?;
        }
        Ok(())
    }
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
    /// Export::merged(&llama).tokenizer_of(&llama).write(out.path(), "")?;
    /// assert!(out.path().join("model.safetensors").exists());
    /// # Ok::<(), anyhow::Error>(())
    /// ```
    pub fn merged(llama: &'a Llama) -> Self {
        Self::of(Origin::Folders(llama))
    }

    fn of(origin: Origin<'a>) -> Self {
        Self {
            origin,
            dtype: None,
            base: None,
            original_base: false,
            tokenizer: None,
            shard_size: shards::USUAL_SIZE,
        }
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

    /// Merges into the base's weights as its files have them. Without this, a weight that was
    /// [quantised](Llama::with_quantize) during training has the values that training saw, so that the merged model
    /// has the loss that training measured.
    pub fn original_base(self) -> Self {
        Self { original_base: true, ..self }
    }

    /// Copies the tokenizer, the chat templates and generation settings from a model's folder.
    pub fn tokenizer_from(self, folder: &'a Path) -> Self {
        Self { tokenizer: Some(Tokenizer::Folder(folder)), ..self }
    }

    /// Copies them from `llama`'s adapter if that has a tokenizer, which holds what training added: a chat template,
    /// an end token, new tokens. Otherwise they are its base's.
    pub fn tokenizer_of(self, llama: &'a Llama) -> Self {
        Self { tokenizer: Some(Tokenizer::Model(llama)), ..self }
    }

    /// Splits a whole model of more than this many bytes, and not 5 GB, into files with an index.
    pub fn shard_size(self, bytes: NonZeroU64) -> Self {
        Self { shard_size: bytes, ..self }
    }

    /// Writes the files into `folder`, which must exist. An adapter calls its base model `name`. The weights come
    /// last, and appear only when they are whole. With a [`Staging`] folder, all the files appear together.
    ///
    /// # Errors
    /// If the checkpoint is damaged, the base's weights are not those that it trained on, a weight is not finite,
    /// the [original base](Self::original_base) is itself quantised, or a write fails.
    pub fn write(&self, folder: &Path, name: &str) -> Result<()> {
        self.tokenizer.iter().try_for_each(|tokenizer| tokenizer.copy_to(folder))?;
        match self.origin {
            Origin::Checkpoint(checkpoint, recipe) => self.write_checkpoint(checkpoint, recipe, folder, name),
            Origin::Folders(llama) => {
                let params = llama.stored_params()?;
                let weights = Weights::of_folders(llama, &params, self.original_base)?;
                self.write_model(folder, llama.config(), &params, llama.lora(), &weights)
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
            adapter.base.iter().try_for_each(|base| base.among(params).write(folder))?;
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
        let weights = Weights::of_checkpoint(checkpoint, base, self.original_base)?;
        self.write_model(folder, &config, params, lora.as_ref(), &weights)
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
