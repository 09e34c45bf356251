//! NCCL's data types and reductions.

use half::{bf16, f16};

use crate::finding::{Result, found};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dtype {
    Int8,
    Uint8,
    Int32,
    Uint32,
    Int64,
    Uint64,
    Float16,
    Float32,
    Float64,
    Bfloat16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

impl Dtype {
    pub fn from_code(code: u32) -> Result<Self> {
        use Dtype::*;
        let all = [Int8, Uint8, Int32, Uint32, Int64, Uint64, Float16, Float32, Float64, Bfloat16];
        all.get(code as usize).copied().ok_or_else(|| found!(Misuse, "data type {code} is not simulated"))
    }

    pub fn size(self) -> usize {
        match self {
            Self::Int8 | Self::Uint8 => 1,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Uint64 | Self::Float64 => 8,
        }
    }
}

impl Reduction {
    pub fn from_code(code: u32) -> Result<Self> {
        let all = [Self::Sum, Self::Prod, Self::Max, Self::Min];
        all.get(code as usize).copied().ok_or_else(|| found!(Misuse, "reduction {code} is not simulated"))
    }

    /// Combines `part` into `total`, rounding to `dtype` each time, as NCCL does.
    pub fn fold(self, dtype: Dtype, total: &mut [u8], part: &[u8]) {
        macro_rules! each {
            ($type:ty, $add:path, $multiply:path) => {
                for (total, part) in total.as_chunks_mut().0.iter_mut().zip(part.as_chunks().0) {
                    let (a, b) = (<$type>::from_le_bytes(*total), <$type>::from_le_bytes(*part));
                    let result = match self {
                        Self::Sum => $add(a, b),
                        Self::Prod => $multiply(a, b),
                        Self::Max => a.max(b),
                        Self::Min => a.min(b),
                    };
                    *total = result.to_le_bytes();
                }
            };
            (float $type:ty) => {
                each!($type, std::ops::Add::add, std::ops::Mul::mul)
            };
            (integer $type:ident) => {
                each!($type, $type::wrapping_add, $type::wrapping_mul)
            };
        }
        match dtype {
            Dtype::Int8 => each!(integer i8),
            Dtype::Uint8 => each!(integer u8),
            Dtype::Int32 => each!(integer i32),
            Dtype::Uint32 => each!(integer u32),
            Dtype::Int64 => each!(integer i64),
            Dtype::Uint64 => each!(integer u64),
            Dtype::Float16 => each!(float f16),
            Dtype::Float32 => each!(float f32),
            Dtype::Float64 => each!(float f64),
            Dtype::Bfloat16 => each!(float bf16),
        }
    }
}
