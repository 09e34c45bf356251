//! Weights back into a plain module.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use burn::module::Module;
use burn::tensor::{Device, FloatDType};
use zero_partition::Source;

use crate::guard::alone;
use crate::storage::into_value;
use crate::walk::{Found, fill, survey};
use crate::{Error, Result, Value};

/// Fills a plain module, all of it in this process, from the weights that `source` has under the prefix `name`.
///
/// This is the way from [`Partition::save`](zero_partition::Partition::save) back to burn. Weights take the dtype
/// that the module gives them. The result is ready for inference; burn's `train` makes it trainable.
///
/// The source must hold each weight as the module computes with it: a `Linear`'s is `[inputs, outputs]` in either
/// layout. PyTorch's files, and burn's of a column-major layer, hold the transpose, which in a square weight
/// raises no error. Read those with burn's own loaders.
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
    let failed = |name: &str, cause| Error::Load { name: name.to_owned(), cause };
    let (found, blank) = alone(|| Ok(survey(module, name))).map_err(|cause| failed(name, cause))?;
    let mut values = HashMap::new();
    for param in found {
        let Entry::Vacant(entry) = values.entry(param.id) else { continue };
        entry.insert(read(&param, source, &device).map_err(|cause| failed(&param.name, cause))?);
    }
    fill(blank.valid(), &values).map_err(|cause| failed(name, cause))
}

fn read(param: &Found, source: &dyn Source, device: &Device) -> anyhow::Result<Value> {
    let spec = param.spec(if param.dtype.is_float() { param.dtype.into() } else { FloatDType::F32 })?;
    let mut whole = zero_partition::Device::host().zeros(spec.dtype(), spec.numel())?;
    source.fill(&spec, 0, whole.host_mut()?)?;
    into_value(whole, spec.shape(), device)
}
