//! Weights in a folder, checked against the settings beside them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use zero_partition::device::SliceMut;
use zero_partition::{DType, ParamSpec, Safetensors};

use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Stored {
    /// The file that describes the weights.
    pub(crate) settings: PathBuf,
    pub(crate) paths: Vec<PathBuf>,
    pub(crate) tensors: Safetensors,
    /// The declarations of the weights that are stored quantised.
    pub(crate) quantised: BTreeMap<String, ParamSpec>,
}

impl Stored {
    pub(crate) fn open(folder: &Path, settings: &str, names: &[impl AsRef<Path>]) -> Result<Self> {
        let paths: Vec<_> = names.iter().map(|name| folder.join(name)).collect();
        let (tensors, mut quantised) = (Safetensors::open(&paths)?, BTreeMap::new());
        for name in tensors.names() {
            quantised.extend(tensors.quantised(name)?.map(|spec| (name.to_owned(), spec)));
        }
        Ok(Self { settings: folder.join(settings), tensors, quantised, paths })
    }

    pub(crate) fn folder(&self) -> &Path {
        self.settings.parent().unwrap_or(Path::new(""))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.tensors.shape(name).is_some()
    }

    /// The shape of a tensor's values, however they are stored.
    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.quantised.get(name).map(ParamSpec::shape).or(self.tensors.shape(name))
    }

    /// The tensors' names, less those that only describe a quantised one.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.names().filter(|name| !self.is_scale(name))
    }

    pub(crate) fn mismatch(&self, problem: String) -> Error {
        Error::invalid(
            &self.settings,
            format!("{problem}; use the settings that the weights were saved with"),
        )
    }

    pub(crate) fn expect(&self, name: &str, shape: &[usize]) -> Result<()> {
        match self.shape(name) {
            Some(stored) if stored == shape => Ok(()),
            Some(stored) => {
                Err(self.mismatch(format!("it makes `{name}` {shape:?}, but the weights have {stored:?}")))
            }
            None => Err(self.mismatch(format!("it calls for `{name}`, which the weights lack"))),
        }
    }

    /// Refuses a tensor that `has_place` rejects.
    pub(crate) fn holds_only(&self, has_place: impl Fn(&str) -> bool) -> Result<()> {
        match self.names().find(|name| !has_place(name)) {
            Some(name) => Err(self.mismatch(format!("it has no place for `{name}`, which the weights hold"))),
            None => Ok(()),
        }
    }

    /// [`Source::fill`](zero_partition::Source::fill) from the tensor `name`. A quantised one is decoded as the
    /// settings describe it, since the files do not say how large FP8's tiles are.
    pub(crate) fn fill(
        &self,
        name: &str,
        spec: &ParamSpec,
        start: usize,
        out: SliceMut<'_>,
    ) -> anyhow::Result<()> {
        match self
            .quantised
            .get(name)
            .filter(|stored| stored.shape() == spec.shape() && spec.encoding().is_none())
        {
            Some(stored) => {
                Ok(stored.clone().with_dtype(out.dtype()).fill_decoded(&self.tensors, start, out)?)
            }
            None => self.tensors.fill_from(name, spec, start, out),
        }
    }

    /// Up to `most` elements of a tensor from `start` on, widened to fp32.
    pub(crate) fn read(&self, name: &str, start: usize, most: usize) -> Result<Vec<f32>> {
        let spec = ParamSpec::new(name, self.shape(name).unwrap_or_default(), DType::F32);
        let mut values = vec![0f32; spec.numel().saturating_sub(start).min(most)];
        let read = self.fill(name, &spec, start, SliceMut::new(&mut values));
        read.map_err(|error| Error::invalid(self.folder(), format!("{error:#}")))?;
        Ok(values)
    }

    /// Whether the tensor `name` has the shape and every value of `other`'s tensor `other_name`.
    pub(crate) fn equals(&self, name: &str, other: &Self, other_name: &str) -> Result<bool> {
        const PIECE: usize = 1 << 18;
        let Some(shape) = self.shape(name).filter(|&shape| other.shape(other_name) == Some(shape)) else {
            return Ok(false);
        };
        for start in (0..shape.iter().product()).step_by(PIECE) {
            let (ours, theirs) = (self.read(name, start, PIECE)?, other.read(other_name, start, PIECE)?);
            // Loading refuses a NaN, with a better message.
            if !ours
                .iter()
                .zip(&theirs)
                .all(|(ours, theirs)| ours == theirs || ours.is_nan() && theirs.is_nan())
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
