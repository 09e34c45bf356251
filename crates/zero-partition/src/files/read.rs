//! Reading ranges of tensors straight into shards.
//!
//! Files are read and not mapped: a rank's memory then never counts pages of the whole model, and a file that
//! shrinks is an error and not a signal.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use zero_device::{DType, Device, SliceMut};

use super::DTYPES;
use crate::error::{Error, Result};
use crate::param::ParamSpec;
use crate::source::{Source, fill_converted};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of one or more safetensors files, as a [`Source`] that finds parameters by name.
///
/// Floating-point tensors are rounded to the parameter's dtype.
#[derive(Debug)]
pub struct Safetensors {
    files: Vec<Opened>,
    /// Each tensor's file and place in it.
    tensors: BTreeMap<String, (usize, TensorInfo)>,
}

#[derive(Debug)]
struct Opened {
    path: PathBuf,
    file: File,
    data_start: u64,
}

fn error(path: &Path, problem: impl Display) -> Error {
    Error::Load { path: path.to_owned(), problem: problem.to_string() }
}

fn open(path: &Path) -> Result<(Opened, Metadata)> {
    let damaged = |how: String| error(path, format!("{how}; download or copy the file again"));
    let file = File::open(path).map_err(|cause| error(path, cause))?;
    let size = file.metadata().map_err(|cause| error(path, cause))?.len();
    let mut prefix = [0; 8];
    if size >= 8 {
        file.read_exact_at(&mut prefix, 0).map_err(|cause| error(path, cause))?;
    }
    let header_len = u64::from_le_bytes(prefix);
    if header_len > MOST_HEADER_BYTES {
        return Err(damaged("it is not a safetensors file (a Git LFS pointer, perhaps)".into()));
    }
    let data_start = 8 + header_len;
    if data_start > size {
        return Err(damaged(format!("it is truncated inside its header, at {size} bytes")));
    }
    let mut header = vec![0; header_len as usize];
    file.read_exact_at(&mut header, 8).map_err(|cause| error(path, cause))?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| damaged(format!("its header is damaged ({cause})")))?;
    let expected = data_start.saturating_add(metadata.data_len() as u64);
    if size != expected {
        let how = if size < expected { "truncated" } else { "too long" };
        return Err(damaged(format!("it is {how}: {size} bytes where its header says {expected}")));
    }
    Ok((Opened { path: path.to_owned(), file, data_start }, metadata))
}

impl Safetensors {
    /// Opens files and checks their headers. No tensor is read yet.
    ///
    /// # Errors
    /// If a file is missing, truncated or damaged, or two hold the same name.
    pub fn open<P: AsRef<Path>>(paths: impl IntoIterator<Item = P>) -> Result<Self> {
        let mut all = Self { files: Vec::new(), tensors: BTreeMap::new() };
        for path in paths {
            let (opened, metadata) = open(path.as_ref())?;
            for (name, info) in metadata.tensors() {
                if let Some((other, _)) = all.tensors.insert(name.clone(), (all.files.len(), info.clone())) {
                    let other = all.files[other].path.display();
                    return Err(error(&opened.path, format!("`{name}` is in {other} too; keep one of them")));
                }
            }
            all.files.push(opened);
        }
        Ok(all)
    }

    /// The tensors' names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// A tensor's dtype, if it exists and has one of ours.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        let stored = self.tensors.get(name)?.1.dtype;
        DTYPES.iter().find(|pair| pair.1 == stored).map(|pair| pair.0)
    }

    /// A tensor's shape, if it exists.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.1.shape)
    }

    /// Like [`Source::fill`], for a parameter that the files hold under another name.
    ///
    /// # Errors
    /// If the tensor is missing, has another shape, cannot be converted, or cannot be read.
    pub fn fill_from(
        &self,
        name: &str,
        spec: &ParamSpec,
        start: usize,
        out: SliceMut<'_>,
    ) -> anyhow::Result<()> {
        let Some((file, info)) = self.tensors.get(name) else {
            let path = self.files.first().map_or(Path::new("no file"), |first| &first.path);
            let elsewhere = if self.files.len() > 1 { " or in the files beside it" } else { "" };
            return Err(error(
                path,
                format!("`{name}` is not in it{elsewhere}; use the model's own weights"),
            )
            .into());
        };
        let Opened { path, file, data_start } = &self.files[*file];
        let differs = |stored: String, wanted: String| {
            error(
                path,
                format!("`{name}` is {stored} there but {wanted} in the model; use the model's own weights"),
            )
        };
        if info.shape != spec.shape() {
            return Err(differs(format!("{:?}", info.shape), format!("{:?}", spec.shape())).into());
        }
        anyhow::ensure!(start + out.len() <= spec.numel(), "the range asked for is outside `{name}`");
        let read = |offset: usize, out: SliceMut<'_>| {
            let at = data_start + (info.data_offsets.0 + (start + offset) * out.dtype().size()) as u64;
            file.read_exact_at(out.bytes(), at).map_err(|cause| error(path, cause))
        };
        match self.dtype(name) {
            Some(stored) if stored == out.dtype() => Ok(read(0, out)?),
            Some(stored) if stored.is_trainable() && out.dtype().is_trainable() => {
                fill_converted(out, |offset, len| {
                    let mut piece = Device::host().zeros(stored, len)?;
                    read(offset, piece.host_mut()?)?;
                    Ok(piece)
                })
            }
            _ => Err(differs(info.dtype.to_string(), out.dtype().to_string()).into()),
        }
    }
}

#[allow(dead_code)]
impl Safetensors {
    pub(crate) fn info(&self, name: &str) -> Option<&TensorInfo> {
        Some(&self.tensors.get(name)?.1)
    }

    /// The tensor's bytes from `at` on, as they are stored.
    pub(crate) fn read_bytes(&self, name: &str, at: usize, out: &mut [u8]) -> Result<()> {
        let missing = || self.refuse(name, format!("`{name}` is not in it; use the model's own weights"));
        let (file, info) = self.tensors.get(name).ok_or_else(missing)?;
        let (Opened { path, file, data_start }, (first, end)) = (&self.files[*file], info.data_offsets);
        if at.saturating_add(out.len()) > end - first {
            return Err(error(path, format!("the range asked for is outside `{name}`")));
        }
        file.read_exact_at(out, data_start + (first + at) as u64).map_err(|cause| error(path, cause))
    }

    /// An error about the file that holds `name`, or else about the first.
    pub(crate) fn refuse(&self, name: &str, problem: impl Display) -> Error {
        let file = self.files.get(self.tensors.get(name).map_or(0, |tensor| tensor.0));
        error(file.map_or(Path::new("no file"), |file| &file.path), problem)
    }
}

impl Source for Safetensors {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        self.fill_from(spec.name(), spec, start, out)
    }
}
