//! Weights back into a plain module.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context as _, Result};
use burn::module::Module;
use burn::tensor::FloatDType;
use zero_partition::Source;

use crate::guard::alone;
use crate::storage::into_value;
use crate::walk::{fill, survey};

/// Fills a plain module, all of it in this process, from the weights that `source` has under the prefix `name`.
///
/// This is the way from [`Partition::save`](zero_partition::Partition::save) back to burn. Weights take the dtype
/// that the module gives them. The result is ready for inference; burn's `train` makes it trainable.
///
/// ```
/// use burn::nn::{Linear, LinearConfig};
/// use burn::{prelude::Device, tensor::FloatDType};
/// use zero_partition::{Config, Content, Job, Safetensors, Setup};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let (build, device) = (|device: &Device| LinearConfig::new(3, 2).init(device), Device::flex());
/// let mut chain = zero_burn::Chain::new(FloatDType::BF16, &device);
/// chain.layer("head", build, Linear::forward::<2>)?;
/// let engine = Setup::new(&Job::new().join()?, &Config::default()).engine(chain)?;
/// engine.partition().save(&path, Content::Master, |spec| Some(spec.name().to_owned()))?;
///
/// let head = zero_burn::load(build(&device), "head", &Safetensors::open([&path])?)?;
/// assert_eq!(head.weight.dims(), [3, 2]);
/// # anyhow::Ok(())
/// ```
///
/// # Errors
/// If the source lacks a weight or has it in another shape, or the module is quantised.
pub fn load<M: Module>(module: M, name: &str, source: &dyn Source) -> Result<M> {
    let Some(device) = module.devices().pop().map(|device| device.without_autodiff()) else {
        return Ok(module);
    };
    let (found, blank) = alone(|| Ok(survey(module, name)))?;
    let mut values = HashMap::new();
    for param in found {
        let Entry::Vacant(entry) = values.entry(param.id) else { continue };
        let spec = param.spec(if param.dtype.is_float() { param.dtype.into() } else { FloatDType::F32 })?;
        let mut whole = zero_partition::Device::host().zeros(spec.dtype(), spec.numel())?;
        source.fill(&spec, 0, whole.host_mut()?).with_context(|| format!("loading `{}`", spec.name()))?;
        entry.insert(into_value(whole, spec.shape(), &device)?);
    }
    fill(blank.valid(), &values)
}
