//! A model on disk, with or without an adapter: checking it, loading it into shards, and saving it again.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use zero_candle::Chain;
use zero_partition::device::SliceMut;
use zero_partition::{Content, DType, Initialiser, Model, ParamSpec, Partition, Safetensors, Source};

use crate::files::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Companions, WEIGHTS};
use crate::lora::LoraConfig;
use crate::units::{self, EMBEDDING, HEAD, is_adapter};
use crate::{Error, LlamaConfig, Lora, Result};

/// What PEFT puts before a module's name.
pub(crate) const PEFT_PREFIX: &str = "base_model.model.";

/// A Hugging Face Llama, Mistral, Qwen2 or Qwen3 model. Every weight trains, unless it is given an adapter: then
/// only the adapter does.
///
/// It is the [`Source`] of its own [`chain`](Self::chain). The [crate's example](crate) trains one.
#[derive(Debug)]
pub struct Llama {
    config: LlamaConfig,
    base: Stored,
    companions: Companions,
    adapter: Option<(LoraConfig, Start)>,
    revision: Option<String>,
}

/// Where an adapter's first weights come from.
#[derive(Debug)]
enum Start {
    New(Initialiser),
    Stored(Stored),
}

/// Weights in a folder, and the name of the file there that describes them.
#[derive(Debug)]
struct Stored {
    settings: PathBuf,
    paths: Vec<PathBuf>,
    tensors: Safetensors,
}

impl Llama {
    /// Opens the model in `folder`. Only its settings and its files' headers are read.
    ///
    /// # Errors
    /// If a file is missing, truncated or damaged, and as for [`LlamaConfig::read`].
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let config = LlamaConfig::read(folder)?;
        let base = Stored::open(folder, CONFIG, &files::weight_names(folder)?)?;
        // Checked now, so that a wrong count of layers is not built first.
        base.expect(
            &format!("model.layers.{}.input_layernorm.weight", config.layers - 1),
            &[config.hidden_size],
        )?;
        Ok(Self { config, base, companions: Companions::open(folder)?, adapter: None, revision: None })
    }

    /// Adds a new fp32 LoRA adapter with these settings. `seed` draws its first weights, alike on any number of ranks.
    #[must_use]
    pub fn with_lora(self, lora: &Lora, seed: u64) -> Self {
        Self { adapter: Some((lora.config(), Start::New(Initialiser::new(seed)))), ..self }
    }

    /// Adds the PEFT adapter in `folder`, to be trained in fp32.
    ///
    /// # Errors
    /// If a file is missing or damaged, or the adapter has a setting that is not implemented.
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let config = LoraConfig::read(folder.as_ref())?;
        let stored = Stored::open(folder.as_ref(), ADAPTER_CONFIG, &[ADAPTER_WEIGHTS])?;
        Ok(Self { adapter: Some((config, Start::Stored(stored))), ..self })
    }

    /// Says which branch, tag or commit on the Hub the model is, for a saved adapter to record beside its name.
    #[must_use]
    pub fn with_revision(self, revision: &str) -> Self {
        Self { revision: Some(revision.to_owned()), ..self }
    }

    /// The model's shape.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// The dtype in which the files hold the embedding, which stands for the model's.
    pub fn stored_dtype(&self) -> Option<DType> {
        self.base.tensors.dtype(EMBEDDING)
    }

    /// Every file that the weights and their meaning are read from, for `zero train` to compare between ranks.
    #[doc(hidden)]
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let stored = [&self.base].into_iter().chain(self.stored_adapter());
        stored.flat_map(|stored| stored.paths.iter().chain([&stored.settings])).map(PathBuf::as_path)
    }

    /// The folder that it was opened in.
    pub fn folder(&self) -> &Path {
        self.base.settings.parent().unwrap_or(Path::new(""))
    }

    /// The adapter's settings as they are saved: a stored adapter's `revision` was that of its earlier base.
    pub(crate) fn adapter_config(&self) -> Option<LoraConfig> {
        let mut config = self.adapter.as_ref()?.0.clone();
        config.entries.insert("revision".to_owned(), self.revision.clone().into());
        Some(config)
    }

    fn stored_adapter(&self) -> Option<&Stored> {
        if let Some((_, Start::Stored(stored))) = &self.adapter { Some(stored) } else { None }
    }

    /// The model's units, with base weights of `dtype`. They take tokens of `[samples, length]`. With labels, as
    /// from [`micro_batch`](crate::micro_batch), they return the summed loss; without, the logits.
    ///
    /// # Errors
    /// If the files lack a weight, hold it in another shape, or hold one that the settings do not account for.
    pub fn chain(&self, dtype: candle_core::DType, device: &candle_core::Device) -> Result<Chain> {
        let chain =
            units::chain(&self.config, self.adapter.as_ref().map(|(config, _)| config), dtype, device)?;
        let (adapter, base): (Vec<_>, Vec<_>) =
            chain.params().iter().partition(|spec| is_adapter(spec.name()));
        // Older files hold rotary frequencies, which follow from the config, and a second copy of a tied weight.
        let is_derived = |name: &str| name.ends_with(".rotary_emb.inv_freq") || name == HEAD;
        self.base.holds_exactly(&base, "", is_derived)?;
        self.check_tie()?;
        if let Some(stored) = self.stored_adapter() {
            stored.holds_exactly(&adapter, PEFT_PREFIX, |_| false)?;
        }
        Ok(chain)
    }

    /// Refuses to drop a stored head that is not the embedding. One that trained apart differs in its first rows.
    fn check_tie(&self) -> Result<()> {
        const COMPARED: usize = 1 << 14;
        if !self.config.tied_head || self.base.tensors.shape(HEAD).is_none() {
            return Ok(());
        }
        let start = |name| {
            let spec = ParamSpec::new(name, [self.config.vocab_size, self.config.hidden_size], DType::F32);
            let mut values = vec![0f32; spec.numel().min(COMPARED)];
            self.base.tensors.fill(&spec, 0, SliceMut::new(&mut values)).ok().map(|()| values)
        };
        if start(HEAD) == start(EMBEDDING) {
            return Ok(());
        }
        let problem = format!(
            "`tie_word_embeddings` is true, but the files hold a different `{HEAD}`; set it to false"
        );
        Err(Error::invalid(&self.base.settings, problem))
    }

    /// Collective: writes what was trained into `folder`, which must exist on rank 0. That is a PEFT adapter for
    /// the model that the Hub or the file system calls `name`, or else a whole model. The tokenizer goes with it.
    ///
    /// # Errors
    /// If a file cannot be written.
    pub fn save(&self, partition: &Partition, folder: &Path, name: &str) -> Result<()> {
        let (file, prefix) =
            if self.adapter.is_some() { (ADAPTER_WEIGHTS, PEFT_PREFIX) } else { (WEIGHTS, "") };
        let trained = |spec: &ParamSpec| spec.is_trainable().then(|| format!("{prefix}{}", spec.name()));
        partition.save(folder.join(file), Content::Weights, trained)?;
        if partition.topology().world().rank() != 0 {
            return Ok(());
        }
        match self.adapter_config() {
            Some(adapter) => adapter.write(folder, name)?,
            None => {
                self.config.write(folder, partition.params().first().map_or(DType::F32, ParamSpec::dtype))?
            }
        }
        self.companions.copy_to(folder)
    }
}

impl Source for Llama {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        match self.adapter.as_ref().filter(|_| is_adapter(spec.name())) {
            None => self.base.tensors.fill(spec, start, out),
            Some((_, Start::New(initialiser))) => initialiser.fill(spec, start, out),
            Some((_, Start::Stored(stored))) => {
                stored.tensors.fill_from(&format!("{PEFT_PREFIX}{}", spec.name()), spec, start, out)
            }
        }
    }
}

impl Stored {
    fn open(folder: &Path, settings: &str, names: &[impl AsRef<Path>]) -> Result<Self> {
        let paths: Vec<_> = names.iter().map(|name| folder.join(name)).collect();
        Ok(Self { settings: folder.join(settings), tensors: Safetensors::open(&paths)?, paths })
    }

    fn mismatch(&self, problem: String) -> Error {
        Error::invalid(
            &self.settings,
            format!("{problem}; use the settings that the weights were saved with"),
        )
    }

    fn expect(&self, name: &str, shape: &[usize]) -> Result<()> {
        match self.tensors.shape(name) {
            Some(stored) if stored == shape => Ok(()),
            Some(stored) => {
                Err(self.mismatch(format!("it makes `{name}` {shape:?}, but the weights have {stored:?}")))
            }
            None => Err(self.mismatch(format!("it calls for `{name}`, which the weights lack"))),
        }
    }

    fn holds_exactly(
        &self,
        specs: &[&ParamSpec],
        prefix: &str,
        is_spare: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let mut wanted = HashSet::new();
        for spec in specs {
            let name = format!("{prefix}{}", spec.name());
            self.expect(&name, spec.shape())?;
            wanted.insert(name);
        }
        match self.tensors.names().find(|name| !wanted.contains(*name) && !is_spare(name)) {
            Some(name) => Err(self.mismatch(format!("it has no place for `{name}`, which the weights hold"))),
            None => Ok(()),
        }
    }
}
