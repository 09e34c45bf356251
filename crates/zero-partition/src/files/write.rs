//! Writing a file whose tensors arrive in pieces, so that it never has to be in memory.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;
use zero_device::DType;

use super::{DTYPES, Safetensors};
use crate::error::{Result, unwritable};
use crate::param::{self, ParamSpec};
use crate::source::{Source, for_each_piece};

/// A safetensors file being written beside its path. It replaces what is there only once it is whole.
pub(crate) struct Writer {
    path: PathBuf,
    file: NamedTempFile,
    header: Vec<u8>,
}

fn header(tensors: &[(&str, DType, &[usize])]) -> io::Result<Vec<u8>> {
    let mut end = 0;
    let infos = tensors.iter().map(|&(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.size();
        let dtype = DTYPES.iter().find(|pair| pair.0 == dtype).expect("the table has every dtype").1;
        (name.to_owned(), TensorInfo { dtype, shape: shape.to_vec(), data_offsets: (start, end) })
    });
    // transformers looks for this mark.
    let marks = [("format".to_owned(), "pt".to_owned())].into();
    let mut json =
        serde_json::to_vec(&Metadata::new(Some(marks), infos.collect()).map_err(io::Error::other)?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

impl Writer {
    /// Starts a file of `tensors`, whose bytes must then be appended in that order.
    pub(crate) fn create(path: &Path, tensors: &[(&str, DType, &[usize])]) -> Result<Self> {
        let folder = path.parent().unwrap_or(Path::new(""));
        let file = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder);
        let (file, header) = (file.map_err(unwritable(path))?, header(tensors).map_err(unwritable(path))?);
        file.as_file().write_all(&header).map_err(unwritable(path))?;
        Ok(Self { path: path.to_owned(), file, header })
    }

    /// All that comes before the first tensor.
    pub(crate) fn header(&self) -> &[u8] {
        &self.header
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.as_file().write_all(bytes).map_err(unwritable(&self.path))
    }

    pub(crate) fn commit(self) -> Result<()> {
        self.file.as_file().sync_all().map_err(unwritable(&self.path))?;
        self.file.persist(&self.path).map(drop).map_err(|error| unwritable(&self.path)(error.error))
    }
}

impl Safetensors {
    /// Writes a file of `params` with the values that `source` gives, in one process and a few megabytes of memory.
    ///
    /// # Errors
    /// If two have one name, the source fails, a value is not finite, or the file cannot be written. What was at `path`
    /// then stays.
    pub fn write(path: impl AsRef<Path>, params: &[ParamSpec], source: &dyn Source) -> Result<()> {
        param::check(params)?;
        let mut params: Vec<_> = params.iter().collect();
        params.sort_by_key(|spec| widest_first(spec.dtype()));
        let tensors: Vec<_> = params.iter().map(|spec| (spec.name(), spec.dtype(), spec.shape())).collect();
        let mut writer = Writer::create(path.as_ref(), &tensors)?;
        for spec in params {
            for_each_piece(source, spec, |_, piece| writer.append(piece.bytes()))?;
        }
        writer.commit()
    }
}

/// The sort key that keeps every tensor of a file aligned, which readers that map it need.
pub(crate) fn widest_first(dtype: DType) -> impl Ord {
    std::cmp::Reverse(dtype.size())
}
