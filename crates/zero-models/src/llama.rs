//! A model on disk, with or without an adapter: checking it, loading it into shards, and saving it again.

use std::collections::{HashMap, HashSet};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use zero_candle::Chain;
use zero_partition::device::SliceMut;
use zero_partition::{Content, DType, Initialiser, Model, ParamSpec, Partition, Safetensors, Source};

use crate::base::{Base, Identity};
use crate::files::{ADAPTER_WEIGHTS, Companions};
use crate::lora::{self, Folder, LoraConfig};
use crate::names::{EMBEDDING, HEAD, PEFT_PREFIX, is_factor, is_table};
use crate::{Error, LlamaConfig, Lora, Quantize, Result, shards, units};

/// A Hugging Face Llama, Mistral, Qwen2 or Qwen3 model. Every weight trains, unless it is given an adapter: then
/// only the adapter and its `modules_to_save` do.
///
/// It is the [`Source`] of its own [`chain`](Self::chain). The [crate's example](crate) trains one.
#[derive(Debug)]
pub struct Llama {
    base: Base,
    companions: Companions,
    adapter: Option<(LoraConfig, Start)>,
    revision: Option<String>,
    frozen: HashSet<String>,
    /// The optimizer's group for each parameter that has one.
    groups: HashMap<String, String>,
    shard_size: NonZeroU64,
}

/// Where an adapter's first weights come from.
#[derive(Debug)]
enum Start {
    New(Initialiser),
    Stored(Folder),
}

impl Llama {
    /// Opens the model in `folder`. Only its settings and its files' headers are read. The files stay open, so
    /// the folder may then move.
    ///
    /// # Errors
    /// If a file is missing, unreadable, truncated or damaged, and as for [`LlamaConfig::read`].
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            base: Base::open(folder.as_ref())?,
            companions: Companions::open(folder.as_ref())?,
            adapter: None,
            revision: None,
            frozen: HashSet::new(),
            groups: HashMap::new(),
            shard_size: shards::USUAL_SIZE,
        })
    }

    /// Adds a new fp32 LoRA adapter with these settings. `seed` draws its first weights, alike on any number of ranks.
    #[must_use]
    pub fn with_lora(self, lora: &Lora, seed: u64) -> Self {
        Self { adapter: Some((lora.config(self.config()), Start::New(Initialiser::new(seed)))), ..self }
    }

    /// Adds the PEFT adapter in `folder`, to be trained in fp32. Its `modules_to_save` have the base's dtype.
    ///
    /// # Errors
    /// If a file is missing or damaged, or the adapter has a setting that is not implemented.
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let (config, folder) = Folder::open(folder.as_ref(), &self.base)?;
        Ok(Self { adapter: Some((config, Start::Stored(folder))), ..self })
    }

    /// Quantises the blocks' frozen linears as they load, as QLoRA does. The model needs an adapter. Files that are
    /// quantised in this way already load as they are, with or without this call.
    ///
    /// ```
    /// use zero_models::{Llama, Lora, Quantize};
    /// use zero_partition::{Encoding, Model};
    ///
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/tiny-llama/model");
    /// let llama = Llama::open(folder)?.with_lora(&Lora::new(8.try_into()?), 0).with_quantize(Quantize::Nf4);
    /// let chain = llama.chain(candle_core::DType::BF16, &candle_core::Device::Cpu)?;
    /// assert!(chain.params().iter().any(|spec| spec.encoding() == Some(Encoding::NF4)));
    /// # anyhow::Ok(())
    /// ```
    #[must_use]
    pub fn with_quantize(mut self, quantize: Quantize) -> Self {
        self.base.quantize = Some(quantize);
        self
    }

    /// Says which branch, tag or commit on the Hub the model is, for a saved adapter to record beside its name.
    #[must_use]
    pub fn with_revision(self, revision: &str) -> Self {
        Self { revision: Some(revision.to_owned()), ..self }
    }

    /// Freezes the base's weights with these names. They are still saved with a whole model.
    #[must_use]
    pub fn with_frozen(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.frozen.extend(names.into_iter().map(Into::into));
        self
    }

    /// Puts the parameters that train and that `is_member` picks in the optimizer's group `name`, whatever an
    /// earlier call said. Call it once any adapter has been added.
    #[must_use]
    pub fn with_group(mut self, name: &str, is_member: impl Fn(&ParamSpec) -> bool) -> Self {
        // `chain` reports a model that cannot be built.
        let params = self.params().unwrap_or_default();
        let members = params.iter().filter(|spec| spec.is_trainable() && is_member(spec));
        self.groups.extend(members.map(|spec| (spec.name().to_owned(), name.to_owned())));
        self
    }

    /// Makes [`save`](Self::save) split a whole model of more than this many bytes, and not 5 GB, into files with
    /// an index.
    #[must_use]
    pub fn with_shard_size(self, bytes: NonZeroU64) -> Self {
        Self { shard_size: bytes, ..self }
    }

    /// Runs each block's MLP on this many tokens at a time, and again in the backward pass. That costs one more forward
    /// pass of the MLP, and spares most of a block's activations.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/tiny-llama/model");
    /// let llama = zero_models::Llama::open(folder)?.with_mlp_tile(4096.try_into()?);
    /// # anyhow::Ok(())
    /// ```
    #[must_use]
    pub fn with_mlp_tile(mut self, tokens: NonZeroUsize) -> Self {
        self.base.config.mlp_tile = Some(tokens);
        self
    }

    /// The model's shape.
    pub fn config(&self) -> &LlamaConfig {
        &self.base.config
    }

    /// The dtype in which the files hold the embedding, which stands for the model's.
    pub fn stored_dtype(&self) -> Option<DType> {
        self.base.stored.tensors.dtype(self.base.stored_name(EMBEDDING))
    }

    /// Every file that the weights and their meaning are read from, for a program to compare between ranks.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/tiny-llama/model");
    /// assert!(zero_models::Llama::open(folder)?.paths().any(|path| path.ends_with("config.json")));
    /// # Ok::<(), zero_models::Error>(())
    /// ```
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let stored =
            [&self.base.stored].into_iter().chain(self.adapter_folder().map(|folder| &folder.stored));
        stored.flat_map(|stored| stored.paths.iter().chain([&stored.settings])).map(PathBuf::as_path)
    }

    /// The folder that it was opened in.
    pub fn folder(&self) -> &Path {
        self.base.stored.folder()
    }

    /// Checks that a [stored adapter](Self::with_adapter) trained on this very model, and returns whether that
    /// could be told. Adapters that this crate saves record their base; PEFT's do not.
    ///
    /// # Errors
    /// If it trained on a model with other settings or other weights.
    pub fn check_base(&self) -> Result<bool> {
        self.recorded_base()?.map_or(Ok(false), |trained| trained.check(&self.base).map(|()| true))
    }

    /// The model's units, with base weights of `dtype`. They take tokens of `[samples, length]`. With labels, as
    /// from [`micro_batch`](crate::micro_batch), they return the summed loss; without, the logits.
    /// Where ranks share each sequence, each returns those of its own positions.
    ///
    /// # Errors
    /// If the files lack a weight, hold it in another shape, or hold one that the settings do not account for. If
    /// weights would be quantised twice, or would train although they are quantised.
    pub fn chain(&self, dtype: candle_core::DType, device: &candle_core::Device) -> Result<Chain> {
        let chain = self.units(dtype, device)?;
        let params = chain.params();
        self.base.check_quantised(params, self.adapter.is_some())?;
        self.base.check(params.iter().filter(|spec| !is_factor(spec.name())))?;
        if let Some(name) = self.frozen.iter().find(|name| params.iter().all(|spec| spec.name() != *name)) {
            return Err(Error::invalid(self.folder(), format!("it has no `{name}` to freeze")));
        }
        match &self.adapter {
            Some((_, Start::Stored(folder))) => {
                folder.check(params)?;
                folder.check_frozen(params, &self.base)?;
            }
            Some((lora, Start::New(_))) => {
                if let Some(name) = lora.first_unmatched(params.iter().map(ParamSpec::name).chain([HEAD])) {
                    return Err(Error::Lora(format!(
                        "`modules_to_save` has {name:?}, which the model lacks; name a module such as embed_tokens, \
                         lm_head, norm or input_layernorm"
                    )));
                }
            }
            None => {}
        }
        Ok(chain)
    }

    /// Collective: writes what was trained into `folder`, which must exist on rank 0. That is a PEFT adapter for
    /// the model that the Hub or the file system calls `name`, or else a whole model. The tokenizer goes with it.
    ///
    /// # Errors
    /// If a weight is not finite, or a file cannot be written.
    pub fn save(&self, partition: &Partition, folder: &Path, name: &str) -> Result<()> {
        self.save_weights(partition, folder, name)?;
        if partition.topology().world().rank() == 0 { self.companions.copy_to(folder) } else { Ok(()) }
    }

    /// Collective: as [`save`](Self::save), with the settings but without the tokenizer.
    ///
    /// # Errors
    /// If a weight is not finite, or a file cannot be written.
    pub fn save_weights(&self, partition: &Partition, folder: &Path, name: &str) -> Result<()> {
        let (params, writes) = (partition.params(), partition.topology().world().rank() == 0);
        let Some((lora, entries)) = self.lora().zip(self.adapter_entries()) else {
            let shards = shards::plan(params, self.shard_size);
            for shard in &shards {
                let names: HashSet<_> = shard.params.iter().map(ParamSpec::name).collect();
                let named = |spec: &ParamSpec| names.contains(spec.name()).then(|| spec.name().to_owned());
                partition.save(folder.join(&shard.name), Content::Weights, named)?;
            }
            if writes {
                self.config().write(folder, params)?;
                shards::write_index(folder, &shards)?;
            }
            return Ok(());
        };

        let (path, stored_name) = (folder.join(ADAPTER_WEIGHTS), |name: &str| format!("{PEFT_PREFIX}{name}"));
        partition
            .save(&path, Content::Weights, |spec| spec.is_trainable().then(|| stored_name(spec.name())))?;
        if !writes {
            return Ok(());
        }
        if lora.ties_head(self.config()) && lora.saves_a_table() {
            // Written again, now with the table under both its names.
            let (saved, trained) =
                (Safetensors::open([&path])?, params.iter().filter(|spec| spec.is_trainable()));
            let source = |spec: &ParamSpec, start, out: SliceMut<'_>| {
                saved.fill_from(&stored_name(spec.name()), spec, start, out)
            };
            lora::write_weights(&path, &trained.cloned().collect::<Vec<_>>(), true, &source)?;
        }
        lora::write_settings(&entries, folder, name)?;
        self.base.identity().among(params).write(folder)
    }

    pub(crate) fn base(&self) -> &Base {
        &self.base
    }

    /// What a stored adapter records of the base that it trained on.
    pub(crate) fn recorded_base(&self) -> Result<Option<Identity>> {
        self.adapter_folder().map_or(Ok(None), |folder| Identity::read(folder.stored.folder()))
    }

    pub(crate) fn lora(&self) -> Option<&LoraConfig> {
        self.adapter.as_ref().map(|(config, _)| config)
    }

    /// The adapter's settings as they are saved: a stored adapter's `revision` was that of its earlier base.
    pub(crate) fn adapter_entries(&self) -> Option<Map<String, Value>> {
        let mut entries = self.lora()?.entries().clone();
        entries.insert("revision".to_owned(), self.revision.clone().into());
        Some(entries)
    }

    /// The parameters as the files have them, checked for a merge. That also takes an adapter that could not train
    /// on: one that replaces weights without training them, or that has grown the vocabulary.
    pub(crate) fn stored_params(&self) -> Result<Vec<ParamSpec>> {
        let mut params = self.params()?;
        self.base.check(params.iter().filter(|spec| !is_factor(spec.name())))?;
        if let Some(folder) = self.adapter_folder() {
            let shape = folder.stored_name(EMBEDDING).and_then(|name| folder.stored.tensors.shape(&name));
            let rows = shape.and_then(<[_]>::first).filter(|&&rows| rows != self.config().vocab_size);
            if let Some(&rows) = rows {
                for table in params.iter_mut().filter(|spec| is_table(spec.name())) {
                    // No longer frozen, so the adapter must hold it.
                    *table = ParamSpec::new(table.name(), [rows, self.config().hidden_size], table.dtype());
                }
            }
            folder.check(&params)?;
        }
        let dtype = self.stored_dtype().unwrap_or(DType::F32);
        Ok(params.into_iter().map(|spec| spec.with_dtype(dtype)).collect())
    }

    pub(crate) fn adapter_folder(&self) -> Option<&Folder> {
        if let Some((_, Start::Stored(folder))) = &self.adapter { Some(folder) } else { None }
    }

    fn params(&self) -> Result<Vec<ParamSpec>> {
        Ok(self.units(candle_core::DType::F32, &candle_core::Device::Cpu)?.params().to_vec())
    }

    fn units(&self, dtype: candle_core::DType, device: &candle_core::Device) -> Result<Chain> {
        let (frozen, groups, encode) = (self.frozen.clone(), self.groups.clone(), self.base.encoder());
        let declare = move |spec: ParamSpec| match groups.get(spec.name()) {
            _ if frozen.contains(spec.name()) => encode(spec.frozen()),
            Some(group) => spec.group(group),
            None => encode(spec),
        };
        units::chain(self.config(), self.lora(), declare, dtype, device)
    }
}

impl Source for Llama {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        match &self.adapter {
            Some((_, Start::New(initialiser))) if is_factor(spec.name()) => {
                initialiser.fill(spec, start, out)
            }
            Some((_, Start::Stored(folder))) if let Some(name) = folder.stored_name(spec.name()) => {
                folder.stored.tensors.fill_from(&name, spec, start, out)
            }
            _ => self.base.fill(spec, start, out),
        }
    }

    fn fill_encoded(&self, spec: &ParamSpec, first: usize, out: &mut [u8]) -> anyhow::Result<bool> {
        match self.adapter_folder().and_then(|folder| folder.stored_name(spec.name())) {
            Some(_) => Ok(false),
            None => self.base.fill_encoded(spec, first, out),
        }
    }
}
