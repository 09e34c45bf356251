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
use super::adapt::fill_transposed;
use crate::error::{Error, Result};
use crate::param::ParamSpec;
use crate::source::{Source, fill_converted};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;
const OWN_WEIGHTS: &str = "use the model's own weights";

/// The tensors of one or more safetensors files, as a [`Source`] that finds parameters by name.
///
/// Floating-point tensors are rounded to the parameter's dtype. Where the files and the model differ, adapt the files:
/// each method sees the names that those before it left.
///
/// ```
/// use zero_partition::{DType, Initialiser, ParamSpec, Safetensors};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// # let stored = ["transformer.c_fc.weight", "transformer.mask"].map(|name| ParamSpec::new(name, [4, 16], DType::F32));
/// # Safetensors::write(&path, &stored, &Initialiser::new(0))?;
/// let files = Safetensors::open([&path])?
///     .strip_prefix("transformer.")?
///     .rename(|name| name.replace("c_fc", "up"))?
///     .transpose(|name| name == "up.weight")?
///     .ignore(|name| name == "mask");
/// assert!(files.names().eq(["up.weight"]));
/// assert_eq!(files.shape("up.weight"), Some(&[16, 4][..]));
/// let weights = files.fresh(0, |name| name.contains("lora_"));
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct Safetensors {
    files: Vec<Opened>,
    pub(super) tensors: BTreeMap<String, Stored>,
}

#[derive(Debug)]
pub(super) struct Stored {
    file: usize,
    /// Its place in the file, and the shape in which it is supplied.
    pub info: TensorInfo,
    /// Whether the file holds the transpose of that.
    pub transposed: bool,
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
                let stored = Stored { file: all.files.len(), info: info.clone(), transposed: false };
                if let Some(other) = all.tensors.insert(name.clone(), stored) {
                    let other = all.files[other.file].path.display();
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
        let stored = self.info(name)?.dtype;
        DTYPES.iter().find(|pair| pair.1 == stored).map(|pair| pair.0)
    }

    /// A tensor's shape, if it exists.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.info(name)?.shape)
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
        mut out: SliceMut<'_>,
    ) -> anyhow::Result<()> {
        if self.dequantise(name, spec, start, out.reborrow())? {
            return Ok(());
        }
        let Stored { info, transposed, .. } = self.stored(name)?;
        let differs = |stored: String, wanted: String, remedy: &str| {
            self.refuse(name, format!("`{name}` is {stored} there but {wanted} in the model; {remedy}"))
                .into()
        };
        if info.shape != spec.shape() {
            let turned = info.shape.len() == 2 && info.shape.iter().rev().eq(spec.shape());
            let remedy =
                if turned { "if it is stored transposed, use `Safetensors::transpose`" } else { OWN_WEIGHTS };
            return Err(differs(format!("{:?}", info.shape), format!("{:?}", spec.shape()), remedy));
        }
        anyhow::ensure!(start + out.len() <= spec.numel(), "the range asked for is outside `{name}`");
        let converts =
            |stored: &DType| *stored == out.dtype() || (stored.is_trainable() && out.dtype().is_trainable());
        let Some(stored) = self.dtype(name).filter(converts) else {
            return Err(differs(info.dtype.to_string(), out.dtype().to_string(), OWN_WEIGHTS));
        };
        let read = |first: usize, out: SliceMut<'_>| {
            if stored == out.dtype() {
                return Ok(self.read_bytes(name, first * stored.size(), out.bytes())?);
            }
            fill_converted(out, |offset, len| {
                let mut piece = Device::host().zeros(stored, len)?;
                self.read_bytes(name, (first + offset) * stored.size(), piece.host_mut()?.bytes())?;
                Ok(piece)
            })
        };
        match (transposed, spec.shape()) {
            (true, &[rows, columns]) => fill_transposed([rows, columns], start, out, read),
            _ => read(start, out),
        }
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        self.tensors.get(name).ok_or_else(|| {
            let elsewhere = if self.files.len() > 1 { " or in the files beside it" } else { "" };
            // A name that differs only by a prefix is nearer than any other.
            let distance = |other: &&str| {
                let extends = |long: &str, short: &str| long.strip_suffix(short).is_some_and(|rest| rest.ends_with('.'));
                (!extends(other, name) && !extends(name, other), strsim::levenshtein(other, name))
            };
            let nearest = self.names().min_by_key(distance).map(|other| format!(" (the nearest is `{other}`)"));
            let remedy = "use the model's own weights, or adapt them with `Safetensors::rename`, `strip_prefix` or `fresh`";
            self.refuse(name, format!("`{name}` is not in it{elsewhere}{}; {remedy}", nearest.unwrap_or_default()))
        })
    }

    pub(crate) fn info(&self, name: &str) -> Option<&TensorInfo> {
        Some(&self.tensors.get(name)?.info)
    }

    /// The tensor's bytes from `at` on, as they are stored.
    pub(crate) fn read_bytes(&self, name: &str, at: usize, out: &mut [u8]) -> Result<()> {
        let stored = self.stored(name)?;
        let (Opened { path, file, data_start }, (first, end)) =
            (&self.files[stored.file], stored.info.data_offsets);
        if at.saturating_add(out.len()) > end - first {
            return Err(error(path, format!("the range asked for is outside `{name}`")));
        }
        file.read_exact_at(out, data_start + (first + at) as u64).map_err(|cause| error(path, cause))
    }

    /// An error about the file that holds `name`, or else about the first.
    pub(crate) fn refuse(&self, name: &str, problem: impl Display) -> Error {
        let file = self.files.get(self.tensors.get(name).map_or(0, |stored| stored.file));
        error(file.map_or(Path::new("no file"), |file| &file.path), problem)
    }
}

impl Source for Safetensors {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        self.fill_from(spec.name(), spec, start, out)
    }

    fn fill_encoded(&self, spec: &ParamSpec, first: usize, out: &mut [u8]) -> anyhow::Result<bool> {
        self.blocks_from(spec.name(), spec, first, out)
    }

    /// Without the scales and settings of quantised weights.
    fn tensor_names(&self) -> Vec<String> {
        self.names().filter(|name| self.described_by(name).is_none()).map(str::to_owned).collect()
    }
}
