//! A file that `torch.save` wrote: a zip archive with one pickle, and each tensor's storage uncompressed beside it.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use zero_device::{DType, Device, SliceMut};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Object, Pickle};
use super::refusal;
use crate::error::{Error, Result};
use crate::source::fill_converted;

/// The pickle holds no tensor's values, and takes about 200 bytes for each.
const MOST_PICKLE_BYTES: u64 = 64 << 20;
const MOST_DIMENSIONS: usize = 16;

const STORAGES: [(&str, DType); 10] = [
    ("torch.FloatStorage", DType::F32),
    ("torch.HalfStorage", DType::F16),
    ("torch.BFloat16Storage", DType::BF16),
    ("torch.DoubleStorage", DType::F64),
    ("torch.ByteStorage", DType::U8),
    ("torch.CharStorage", DType::I8),
    ("torch.ShortStorage", DType::I16),
    ("torch.IntStorage", DType::I32),
    ("torch.LongStorage", DType::I64),
    ("torch.BoolStorage", DType::Bool),
];

pub(super) struct Archive {
    path: Arc<Path>,
    pickle: Pickle,
    /// Each storage's bytes in the file, by its key.
    storages: HashMap<String, Range<u64>>,
}

/// A tensor's elements in a file. It is opened for each read, since a checkpoint may have thousands.
#[derive(Clone, Debug)]
pub(super) struct Span {
    path: Arc<Path>,
    position: u64,
    pub(super) len: usize,
    pub(super) dtype: DType,
}

fn damaged(path: &Path, how: impl Display) -> Error {
    refusal(path, format!("{how}; copy the file again, or import an earlier checkpoint"))
}

/// A failure of the system is no sign of damage.
fn unreadable(path: &Path, cause: impl Into<ZipError>) -> Error {
    match cause.into() {
        ZipError::Io(cause) if cause.raw_os_error().is_some() => refusal(path, cause),
        cause => damaged(path, format!("it is truncated, damaged, or not a file of `torch.save` ({cause})")),
    }
}

fn open_zip(path: &Path) -> Result<ZipArchive<BufReader<File>>> {
    let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
    ZipArchive::new(BufReader::new(file)).map_err(|cause| unreadable(path, cause))
}

/// Reads the whole file, and compares each part with its checksum.
pub(super) fn verify(path: &Path) -> Result<()> {
    let mut zip = open_zip(path)?;
    let entries = 0..zip.len();
    let check = |index| {
        let entry = zip.by_index(index)?;
        // PyTorch can be told to write none.
        if entry.crc32() != 0 {
            io::copy(&mut BufReader::with_capacity(1 << 20, entry), &mut io::sink())?;
        }
        Ok::<_, ZipError>(())
    };
    entries.into_iter().try_for_each(check).map_err(|cause| unreadable(path, cause))
}

impl Archive {
    /// Reads the pickle, and finds the storages.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let mut zip = open_zip(path)?;
        let file_len = path.metadata().map_err(|cause| unreadable(path, cause))?.len();
        let (mut storages, mut pickle) = (HashMap::new(), None);
        for index in 0..zip.len() {
            let entry = zip.by_index_raw(index).map_err(|cause| unreadable(path, cause))?;
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            let bytes = entry.data_start().and_then(|start| Some(start..start.checked_add(entry.size())?));
            let bytes = bytes
                .filter(|bytes| bytes.end <= file_len && entry.compression() == CompressionMethod::Stored);
            let bytes = bytes
                .ok_or_else(|| damaged(path, format!("its part {name:?} is compressed or cut short")))?;
            // All names start with one folder's.
            match name.split_once('/').map_or("", |parts| parts.1) {
                "data.pkl" if entry.size() > MOST_PICKLE_BYTES => {
                    return Err(damaged(path, "its pickle is over 64 MiB"));
                }
                "data.pkl" => pickle = Some(index),
                "byteorder" if entry.size() != "little".len() as u64 => {
                    return Err(refusal(
                        path,
                        "it is big-endian; load and save it again on a little-endian machine",
                    ));
                }
                name => storages.extend(name.strip_prefix("data/").map(|key| (key.to_owned(), bytes))),
            }
        }
        let mut bytes = Vec::new();
        let index = pickle.ok_or_else(|| damaged(path, "it holds no pickle"))?;
        let entry = zip.by_index_raw(index).map_err(|cause| unreadable(path, cause))?;
        entry.take(MOST_PICKLE_BYTES).read_to_end(&mut bytes).map_err(|cause| unreadable(path, cause))?;
        let pickle =
            Pickle::parse(&bytes).map_err(|problem| damaged(path, format!("its pickle {problem}")))?;
        Ok(Self { path: path.into(), pickle, storages })
    }

    pub(super) fn root(&self) -> Object<'_> {
        self.pickle.root()
    }

    /// `found`, or the error that the file has no usable `what`.
    pub(super) fn expect<T>(&self, found: Option<T>, what: impl Display) -> Result<T> {
        found.ok_or_else(|| {
            let advice = "import what DeepSpeed's `save_checkpoint` wrote, unchanged";
            refusal(&self.path, format!("its {what} is missing or malformed; {advice}"))
        })
    }

    /// The elements and the shape of a tensor, if `object` is a contiguous one that lies inside its storage.
    pub(super) fn tensor(&self, object: Object<'_>) -> Option<(Span, Vec<usize>)> {
        let (mut maker, mut arguments) = object.call()?;
        if maker.starts_with("torch._utils._rebuild_parameter") {
            (maker, arguments) = arguments.items().next()?.call()?;
        }
        // A tensor with attributes of its own, as ZeRO-3's are.
        if maker == "torch._tensor._rebuild_from_type_v2" {
            (maker, arguments) = (arguments.items().next()?.text()?, arguments.items().nth(2)?);
        }
        let mut arguments = Some(arguments.items()).filter(|_| maker == "torch._utils._rebuild_tensor_v2")?;
        let mut storage = arguments.next()?.persistent()?.items().skip(1);
        let (class, bytes) = (storage.next()?.text()?, self.storages.get(storage.next()?.text()?)?);
        let dtype = STORAGES.iter().find(|row| row.0 == class)?.1;
        let (offset, dimensions) = (arguments.next()?.count::<usize>()?, shape(arguments.next()?)?);

        let (mut len, strides) = (1usize, shape(arguments.next()?)?);
        for (&size, &stride) in dimensions.iter().zip(&strides).rev() {
            len = len.checked_mul(size).filter(|_| stride == len || size < 2 || dimensions.contains(&0))?;
        }
        let end = offset.checked_add(len)?.checked_mul(dtype.size())? as u64;
        let span = |start| Span { path: self.path.clone(), position: bytes.start + start as u64, len, dtype };
        (strides.len() == dimensions.len() && end <= bytes.end - bytes.start)
            .then(|| (span(offset * dtype.size()), dimensions))
    }

    /// A count that is saved as a number or, as PyTorch's optimizers do, as a tensor of one element.
    pub(super) fn count(&self, object: Object<'_>) -> Option<u64> {
        object.count().or_else(|| {
            let (span, mut value) = (self.tensor(object).filter(|(span, _)| span.len == 1)?.0, [0f32]);
            span.read(0, SliceMut::new(&mut value)).ok().map(|()| value[0] as u64)
        })
    }
}

/// A tuple of sizes, or a `torch.Size`.
pub(super) fn shape(object: Object<'_>) -> Option<Vec<usize>> {
    let sizes = Some(object.unwrapped().items()).filter(|sizes| sizes.len() <= MOST_DIMENSIONS)?;
    sizes.map(Object::count).collect()
}

impl Span {
    /// Reads elements from `start` on. Floating-point ones are rounded to the dtype of `out`.
    pub(super) fn read(&self, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        let file = File::open(&self.path).map_err(|cause| unreadable(&self.path, cause))?;
        let read = |offset: usize, out: SliceMut<'_>| {
            let at = self.position + ((start + offset) * self.dtype.size()) as u64;
            file.read_exact_at(out.bytes(), at).map_err(|cause| unreadable(&self.path, cause))
        };
        if self.dtype == out.dtype() {
            return Ok(read(0, out)?);
        }
        let (stored, wanted) = (self.dtype, out.dtype());
        if !(stored.is_trainable() && wanted.is_trainable()) {
            let problem =
                format!("a tensor is {stored} there but {wanted} in the model; declare it as {stored}");
            return Err(refusal(&self.path, problem).into());
        }
        fill_converted(out, |offset, len| {
            let mut piece = Device::host().zeros(stored, len)?;
            read(offset, piece.host_mut()?)?;
            Ok(piece)
        })
    }
}
