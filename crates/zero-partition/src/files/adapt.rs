//! Fitting files to a model whose names or layouts differ from theirs. [`Safetensors`] has the example.

use zero_device::{Device, SliceMut};

use super::Safetensors;
use crate::error::Result;
use crate::param::ParamSpec;
use crate::source::{Initialiser, Source};

impl Safetensors {
    /// Gives each tensor the name that `rename` makes of its present one.
    ///
    /// # Errors
    /// If two tensors get one name.
    pub fn rename(mut self, mut rename: impl FnMut(&str) -> String) -> Result<Self> {
        for (old, stored) in std::mem::take(&mut self.tensors) {
            let new = rename(&old);
            if self.tensors.contains_key(&new) {
                let problem = format!(
                    "`{old}` and another tensor would both be named `{new}`; `ignore` one of them first"
                );
                return Err(self.refuse(&new, problem));
            }
            self.tensors.insert(new, stored);
        }
        Ok(self)
    }

    /// Takes `prefix` off the names that start with it.
    ///
    /// # Errors
    /// If two tensors get one name.
    pub fn strip_prefix(self, prefix: &str) -> Result<Self> {
        self.rename(|name| name.strip_prefix(prefix).unwrap_or(name).to_owned())
    }

    /// Supplies the transposes of the `chosen` matrices, such as those of transformers' `Conv1D`. Whatever is saved
    /// later has the model's layout.
    ///
    /// # Errors
    /// If a chosen tensor is quantised or not a matrix, or none is chosen: a square one would load as it is, with no other sign.
    pub fn transpose(mut self, mut chosen: impl FnMut(&str) -> bool) -> Result<Self> {
        let names: Vec<_> = self.names().filter(|name| chosen(name)).map(str::to_owned).collect();
        if names.is_empty() {
            let example = self.names().next().map(|name| format!(", such as `{name}`")).unwrap_or_default();
            return Err(
                self.refuse("", format!("`transpose` chose no tensor; match their present names{example}"))
            );
        }
        for name in &names {
            if self.quantised(name)?.is_some() {
                return Err(self.refuse(
                    name,
                    format!("`{name}` is quantised, so it cannot be transposed; use unquantised weights"),
                ));
            }
            let stored = self.tensors.get_mut(name).expect("it was just listed");
            if stored.info.shape.len() != 2 {
                let problem = format!(
                    "`{name}` is {:?}, so it has no transpose; choose only matrices",
                    stored.info.shape
                );
                return Err(self.refuse(name, problem));
            }
            stored.info.shape.reverse();
            stored.transposed ^= true;
        }
        Ok(self)
    }

    /// Forgets the `chosen` tensors, so that they are not reported as [unused](Source::tensor_names).
    #[must_use]
    pub fn ignore(mut self, mut chosen: impl FnMut(&str) -> bool) -> Self {
        self.tensors.retain(|name, _| !chosen(name));
        self
    }

    /// Lets the files lack the `chosen` parameters, such as adapters or a new head, which then come from an
    /// [`Initialiser`] with this seed. Any other that is missing is still an error.
    pub fn fresh(self, seed: u64, chosen: impl Fn(&str) -> bool) -> impl Source {
        Fresh { files: self, initialiser: Initialiser::new(seed), chosen }
    }
}

struct Fresh<F> {
    files: Safetensors,
    initialiser: Initialiser,
    chosen: F,
}

impl<F: Fn(&str) -> bool> Fresh<F> {
    fn source_of(&self, spec: &ParamSpec) -> &dyn Source {
        let fresh = self.files.info(spec.name()).is_none() && (self.chosen)(spec.name());
        if fresh { &self.initialiser } else { &self.files }
    }
}

impl<F: Fn(&str) -> bool> Source for Fresh<F> {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        self.source_of(spec).fill(spec, start, out)
    }

    fn fill_encoded(&self, spec: &ParamSpec, first: usize, out: &mut [u8]) -> anyhow::Result<bool> {
        self.source_of(spec).fill_encoded(spec, first, out)
    }

    fn tensor_names(&self) -> Vec<String> {
        self.files.tensor_names()
    }
}

/// Fills `out` with the elements from `start` on of a matrix whose transpose `read(first, out)` supplies.
///
/// Each column is one read, of only the rows that `out` covers.
pub(super) fn fill_transposed(
    [rows, columns]: [usize; 2],
    start: usize,
    out: SliceMut<'_>,
    read: impl Fn(usize, SliceMut<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let (end, dtype, size) = (start + out.len(), out.dtype(), out.dtype().size());
    let (mut line, out) = (Device::host().zeros(dtype, out.len().div_ceil(columns))?, out.bytes());
    for first in start..end.min(start + columns) {
        let count = (end - first).div_ceil(columns);
        read(first % columns * rows + first / columns, line.host_mut()?.range(0..count))?;
        let places = out[(first - start) * size..].chunks_mut(columns * size);
        for (place, element) in places.zip(line.host()?.bytes().chunks_exact(size)) {
            place[..size].copy_from_slice(element);
        }
    }
    Ok(())
}
