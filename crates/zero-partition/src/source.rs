//! Where shards get their first values.

use std::collections::HashSet;
use std::f64::consts::TAU;

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zero_device::{Buffer, Device, Slice, SliceMut};

use crate::error::{Error, Result, warn};
use crate::finite::first_in_bytes;
use crate::param::{Init, ParamSpec};
use crate::storage::PIECE;

/// Supplies any range of any parameter, so that each rank reads only its own shard.
///
/// A closure with the signature of [`fill`](Self::fill) is a source. [`Safetensors`](crate::Safetensors) is one that
/// can rename, transpose, and leave some parameters to their initialiser.
///
/// ```
/// use zero_partition::device::SliceMut;
/// use zero_partition::{Initialiser, ParamSpec, Source};
///
/// /// A head from another seed than the rest.
/// fn weights() -> impl Source {
///     |spec: &ParamSpec, start: usize, out: SliceMut<'_>| {
///         Initialiser::new(spec.name().starts_with("head.").into()).fill(spec, start, out)
///     }
/// }
/// ```
pub trait Source {
    /// Writes the elements of the flattened parameter from `start` on into `out`, which has its dtype.
    ///
    /// Every rank is asked for every parameter that its stage holds, even if `out` is empty. Values that are not
    /// finite are refused.
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()>;

    /// For a parameter with an encoding: if the source holds it quantised already, writes its encoded blocks from
    /// number `first` on into `out`, and returns true. By default it does not, and the values of
    /// [`fill`](Self::fill) are quantised. A source that wraps another passes this call on.
    fn fill_encoded(&self, spec: &ParamSpec, first: usize, out: &mut [u8]) -> anyhow::Result<bool> {
        let _ = (spec, first, out);
        Ok(false)
    }

    /// The tensors that it holds, if it can list them. When a job starts, its first rank warns of those that no
    /// parameter takes: through `tracing` or, if nothing listens there, on standard error.
    fn tensor_names(&self) -> Vec<String> {
        Vec::new()
    }
}

impl<F: Fn(&ParamSpec, usize, SliceMut<'_>) -> anyhow::Result<()>> Source for F {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        self(spec, start, out)
    }
}

/// Fills parameters as their [`Init`] says. An element depends only on the seed, the parameter's name and its
/// index, so the model is the same on any number of ranks.
#[derive(Clone, Copy, Debug)]
pub struct Initialiser {
    seed: u64,
}

impl Initialiser {
    /// The initialiser with this seed.
    pub fn new(seed: u64) -> Self {
        Self { seed }
    }
}

impl Source for Initialiser {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        if spec.init == Init::Constant(0.0) {
            out.bytes().fill(0);
            return Ok(());
        }
        // Of two independent draws from the open unit interval.
        let value: &dyn Fn(f64, f64) -> f64 = match spec.init {
            Init::Constant(value) => &move |_, _| value,
            Init::Uniform { low, high } => &move |u, _| low + (high - low) * u,
            Init::Normal { mean, std } => &move |u, v| mean + std * (-2.0 * u.ln()).sqrt() * (TAU * v).cos(),
            Init::Custom => {
                return Err(spec.error("is made by its model's code; use the model's `initialiser`").into());
            }
        };
        if !spec.dtype().is_trainable() {
            return Err(spec
                .error(format!("is {}, which starts only from zeros or a file", spec.dtype()))
                .into());
        }
        let stream = xxh3_64_with_seed(spec.name().as_bytes(), self.seed);
        let element = |index: usize| {
            let bits = xxh3_64_with_seed(&(index as u64).to_le_bytes(), stream);
            let [u, v] = [bits >> 32, bits & 0xffff_ffff].map(|half| (half as f64 + 0.5) / 2f64.powi(32));
            value(u, v)
        };
        fill_converted(out, |offset, len| {
            Ok(Buffer::from_vec(
                (start + offset..start + offset + len).map(|index| element(index) as f32).collect(),
            ))
        })
    }
}

/// Warns of the source's tensors that none of `params` takes.
pub(crate) fn report_unused(source: &dyn Source, params: &[ParamSpec]) {
    if let Some(warning) = unused(source, params) {
        warn(&warning);
    }
}

fn unused(source: &dyn Source, params: &[ParamSpec]) -> Option<String> {
    const LISTED: usize = 8;
    let taken: HashSet<_> = params.iter().map(ParamSpec::name).collect();
    let names = source.tensor_names().into_iter().filter(|name| !taken.contains(name.as_str()));
    let names: Vec<_> = names.map(|name| format!("`{name}`")).collect();
    let more =
        if names.len() > LISTED { format!(" and {} more", names.len() - LISTED) } else { String::new() };
    (!names.is_empty()).then(|| {
        format!(
            "no parameter takes the stored {}{more}; add them to the model, or leave them out with `Safetensors::ignore`",
            names[..names.len().min(LISTED)].join(", ")
        )
    })
}

/// Fills `out` from floating-point values of another dtype, which `piece(offset, len)` makes a little at a time.
pub(crate) fn fill_converted(
    mut out: SliceMut<'_>,
    mut piece: impl FnMut(usize, usize) -> anyhow::Result<Buffer>,
) -> anyhow::Result<()> {
    const STEP: usize = 1 << 18;
    let host = Device::host();
    for offset in (0..out.len()).step_by(STEP) {
        let end = out.len().min(offset + STEP);
        let converted = host.cast(&piece(offset, end - offset)?, out.dtype())?;
        out.reborrow().range(offset..end).bytes().copy_from_slice(converted.host()?.bytes());
    }
    Ok(())
}

/// Shows `look` all of a parameter, a piece at a time, each with the index of its first element.
pub(crate) fn for_each_piece(
    source: &dyn Source,
    spec: &ParamSpec,
    mut look: impl FnMut(usize, Slice<'_>) -> Result<()>,
) -> Result<()> {
    let mut buffer = Device::host().zeros(spec.dtype(), spec.numel().min(PIECE))?;
    for start in (0..spec.numel()).step_by(PIECE) {
        let piece = 0..PIECE.min(spec.numel() - start);
        fill(source, spec, start, buffer.host_mut()?.range(piece.clone()))?;
        look(start, buffer.host()?.range(piece))?;
    }
    Ok(())
}

/// [`Source::fill`], with a failure or a value that is not finite as one of our errors.
pub(crate) fn fill(source: &dyn Source, spec: &ParamSpec, start: usize, mut out: SliceMut<'_>) -> Result<()> {
    source
        .fill(spec, start, out.reborrow())
        .map_err(Error::callback(|| format!("loading `{}`", spec.name())))?;
    check_finite(spec, start, out.bytes())
}

/// Refuses weights on their way in, which are the bytes of the elements of `spec` from `start` on, unless all are finite.
pub(crate) fn check_finite(spec: &ParamSpec, start: usize, bytes: &[u8]) -> Result<()> {
    first_in_bytes(bytes, spec.dtype(), spec.dtype()).map_or(Ok(()), |at| {
        Err(Error::NonFiniteSource { param: spec.name().to_owned(), index: start + at, dtype: spec.dtype() })
    })
}

#[cfg(test)]
mod tests {
    use zero_device::DType;

    use super::*;
    use crate::files::Safetensors;

    #[test]
    fn stored_tensors_that_no_parameter_takes_are_named() -> anyhow::Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("weights.safetensors");
        let spec = |name: &str| ParamSpec::new(name, [2], DType::F32);
        Safetensors::write(
            &path,
            &["m.a.weight", "m.a.bias", "m.head", "mask"].map(spec),
            &Initialiser::new(0),
        )?;
        let open = || Safetensors::open([&path])?.strip_prefix("m.");
        let model = ["a.weight", "lora"].map(spec);

        let warning = unused(&open()?.fresh(0, |name| name == "lora"), &model).unwrap();
        assert!(warning.contains("the stored `a.bias`, `head`, `mask`;"), "{warning}");
        assert_eq!(unused(&open()?.ignore(|name| name != "a.weight"), &model), None);
        Ok(())
    }
}
