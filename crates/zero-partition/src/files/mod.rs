//! Weights in safetensors files, read and written a range at a time.

mod adapt;
mod read;
mod sync;
mod write;

pub use read::Safetensors;
use safetensors::Dtype;
pub use sync::{sync_folder, sync_tree};
pub(crate) use write::{Writer, widest_first};
use zero_device::DType;

const DTYPES: [(DType, Dtype); 11] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::U32, Dtype::U32),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::Bool, Dtype::BOOL),
];

const _: () = assert!(DTYPES.len() == DType::ALL.len() && cfg!(target_endian = "little"));
