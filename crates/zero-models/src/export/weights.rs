//! The weights that an export starts from: those that training saw, or the base's own.

use std::collections::HashMap;

use zero_partition::device::SliceMut;
use zero_partition::{Checkpoint, ParamSpec, Source};

use crate::base::Base;
use crate::files::ADAPTER_BASE;
use crate::{Error, Llama, Result};

/// Each parameter's source and, if it is to pass through an encoding, the declaration that has it.
pub(super) struct Weights<'a>(HashMap<String, (&'a dyn Source, Option<ParamSpec>)>);

impl<'a> Weights<'a> {
    /// With `original`, encoded weights are read from the base as they are.
    pub(super) fn of_checkpoint(checkpoint: &'a Checkpoint, base: &'a Base, original: bool) -> Result<Self> {
        check_original(base, original)?;
        let entry = |spec: &ParamSpec| {
            let is_replaced = original && spec.encoding().is_some();
            let source: &dyn Source =
                if checkpoint.holds(spec.name()) && !is_replaced { checkpoint } else { base };
            (spec.name().to_owned(), (source, (!original).then(|| spec.clone())))
        };
        Ok(Self(checkpoint.params().iter().map(entry).collect()))
    }

    /// An adapter that trained here says how its base was encoded. Weights that are stored quantised stay as they are,
    /// whatever it says.
    pub(super) fn of_folders(llama: &'a Llama, params: &[ParamSpec], original: bool) -> Result<Self> {
        let (base, recorded) =
            (llama.base(), llama.recorded_base()?.map(|base| base.encodings).unwrap_or_default());
        check_original(base, original)?;
        let entry = |spec: &ParamSpec| {
            let trained =
                recorded.declare(spec).map_err(|problem| Error::invalid(ADAPTER_BASE.as_ref(), problem))?;
            let seen = match base.stored.quantised.contains_key(spec.name()) {
                true => spec.clone().with_dtype(trained.dtype()),
                false => trained,
            };
            Ok((spec.name().to_owned(), (llama as &dyn Source, (!original).then_some(seen))))
        };
        params.iter().map(entry).collect::<Result<_>>().map(Self)
    }
}

fn check_original(base: &Base, original: bool) -> Result<()> {
    if !original || base.stored.quantised.is_empty() {
        return Ok(());
    }
    let problem = "it holds only quantised weights; merge into those, or merge the adapter's folder into the \
                   unquantised model";
    Err(Error::invalid(base.stored.folder(), problem))
}

impl Source for Weights<'_> {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        match self.0.get(spec.name()) {
            Some((source, Some(seen))) if seen.encoding().is_some() => {
                Ok(seen.fill_decoded(*source, start, out)?)
            }
            Some((source, _)) => source.fill(spec, start, out),
            None => anyhow::bail!("the model has no `{}`", spec.name()),
        }
    }
}
