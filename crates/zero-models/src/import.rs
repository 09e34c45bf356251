//! DeepSpeed's checkpoints of Hugging Face models, with or without a PEFT adapter.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::Path;

use candle_core::{Device, Tensor};
use zero_partition::deepspeed::ZeroCheckpoint;
use zero_partition::device::SliceMut;
use zero_partition::{DType, ParamSpec, Source};

use crate::error::{Error, Result};
use crate::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::names::{LORA_A, PEFT_PREFIX};

/// A DeepSpeed checkpoint, with its parameters named as a [`Llama`](crate::Llama) names them.
#[derive(Debug)]
pub struct Import(ZeroCheckpoint);

impl Import {
    /// Opens `folder`, and takes from each name what PEFT and `torch.compile` added.
    ///
    /// # Errors
    /// As [`ZeroCheckpoint::open`].
    pub fn open(folder: impl AsRef<Path>) -> zero_partition::Result<Self> {
        Ok(Self(ZeroCheckpoint::open(folder)?.rename(our_name)?))
    }

    /// The checkpoint, to read or [convert](ZeroCheckpoint::convert).
    pub fn checkpoint(&self) -> &ZeroCheckpoint {
        &self.0
    }

    /// Whether the run trained a LoRA adapter.
    pub fn has_adapter(&self) -> bool {
        self.adapted().next().is_some()
    }

    /// The adapter's rank and the names of the linears that it covers. DeepSpeed saves none of its other settings.
    pub fn adapter_shape(&self) -> (usize, Vec<&str>) {
        let targets: BTreeSet<_> =
            self.adapted().filter_map(|(module, _)| module.rsplit('.').next()).collect();
        (self.adapted().next().map_or(0, |(_, rank)| rank), targets.into_iter().collect())
    }

    /// The parameters of a `model` without an adapter, with only those trainable that were, and the adapter's added.
    pub fn as_trained(&self, model: Vec<ParamSpec>) -> Vec<ParamSpec> {
        let (trained, adapts) =
            (HashSet::<&str>::from_iter(self.trained().map(ParamSpec::name)), self.has_adapter());
        let kept = model.into_iter().filter_map(|spec| match trained.contains(spec.name()) {
            true => (!adapts).then_some(spec),
            false => Some(spec.frozen()),
        });
        kept.chain(self.trained().filter(|_| adapts).map(|spec| spec.clone().with_dtype(DType::F32)))
            .collect()
    }

    /// Makes a new `folder` a PEFT adapter, with `settings` as its `adapter_config.json`. The weights are the
    /// checkpoint's, since ZeRO-3 may have left empty ones beside it.
    ///
    /// # Errors
    /// If the checkpoint cannot be read, or the folder written.
    pub fn save_adapter(&self, settings: &[u8], folder: &Path) -> Result<()> {
        fs::create_dir(folder).map_err(Error::io("create", folder))?;
        let path = folder.join(ADAPTER_CONFIG);
        fs::write(&path, settings).map_err(Error::io("write", &path))?;
        let mut tensors = HashMap::new();
        for spec in self.trained() {
            let mut values = vec![0f32; spec.numel()];
            self.0.fill(spec, 0, SliceMut::new(&mut values)).map_err(|error| {
                error.downcast().map_or_else(
                    |error| Error::invalid(self.0.path(), format!("{error:#}")),
                    Error::Partition,
                )
            })?;
            let tensor = Tensor::from_vec(values, spec.shape(), &Device::Cpu)?;
            tensors.insert(format!("{PEFT_PREFIX}{}", spec.name()), tensor);
        }
        let path = folder.join(ADAPTER_WEIGHTS);
        candle_core::safetensors::save(&tensors, &path)
            .map_err(std::io::Error::other)
            .map_err(Error::io("write", &path))
    }

    fn trained(&self) -> impl Iterator<Item = &ParamSpec> {
        self.0.params().filter(|spec| spec.is_trainable())
    }

    /// Each linear that has an adapter, with that adapter's rank.
    fn adapted(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.params().filter_map(|spec| {
            Some((spec.name().strip_suffix(LORA_A)?.strip_suffix('.')?, *spec.shape().first()?))
        })
    }
}

/// A parameter's name without what `torch.compile` and PEFT add. PEFT's unused copies of modules have none.
fn our_name(name: &str) -> Option<String> {
    let name = name.replace("_orig_mod.", "");
    let mut parts: Vec<_> = name.strip_prefix(PEFT_PREFIX).unwrap_or(&name).split('.').collect();
    // Each of these is followed by the adapter's own name.
    let holder = parts.iter().position(|part| ["lora_A", "lora_B", "modules_to_save"].contains(part));
    if let Some(at) = holder.filter(|at| at + 2 < parts.len()) {
        parts.remove(at + 1);
    }
    parts.retain(|part| !["base_layer", "modules_to_save"].contains(part));
    (!parts.contains(&"original_module")).then(|| parts.join("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_what_wrappers_add() {
        for (theirs, ours) in [
            ("_orig_mod.model.norm.weight", Some("model.norm.weight")),
            ("base_model.model.a.q_proj.base_layer.bias", Some("a.q_proj.bias")),
            ("base_model.model.a.q_proj.lora_B.mine.weight", Some("a.q_proj.lora_B.weight")),
            ("base_model.model.lm_head.modules_to_save.default.weight", Some("lm_head.weight")),
            ("base_model.model.lm_head.original_module.weight", None),
        ] {
            assert_eq!(our_name(theirs).as_deref(), ours);
        }
    }
}
