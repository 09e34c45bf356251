//! Moving memory between our buffers and burn's tensors.
//!
//! A buffer is lent to burn as shared bytes. A CPU backend computes on it in place, and it goes back to its pool
//! with the last tensor that views it. Any other backend uploads it and lets it go.

use anyhow::{Result, bail, ensure};
use burn::tensor::{
    AllocationProperty, Bool, BoolStore, Bytes, DType, Device, FloatDType, Int, Tensor, TensorData,
};
use zero_partition::{self as zero, Buffer, Config, bf16, f16};

use crate::value::{Flat, Value, any_kind};

macro_rules! conversions {
    ($($dtype:ident)*) => {
        pub(crate) fn our_dtype(dtype: DType) -> Result<zero::DType> {
            match dtype {
                $(DType::$dtype => Ok(zero::DType::$dtype),)*
                DType::Bool(_) => Ok(zero::DType::Bool),
                DType::QFloat(_) => bail!("quantised tensors are not supported; dequantise it"),
                other => bail!("{other:?} tensors are not supported; cast it to another dtype"),
            }
        }

        fn burn_dtype(dtype: zero::DType) -> Result<DType> {
            match dtype {
                $(zero::DType::$dtype => Ok(DType::$dtype),)*
                zero::DType::Bool => Ok(DType::Bool(BoolStore::U8)),
                other => bail!("burn has no {other} tensors"),
            }
        }
    };
}

conversions!(F32 F16 BF16 F64 U8 I8 I16 U32 I32 I64);

/// The dtype that `config` has weights follow: its half-precision type, else fp32.
pub fn compute_dtype(config: &Config) -> FloatDType {
    match config.half_dtype() {
        Some(zero::DType::F16) => FloatDType::F16,
        Some(_) => FloatDType::BF16,
        None => FloatDType::F32,
    }
}

struct Lent(Buffer);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0.host().expect("only host buffers are lent").bytes()
    }
}

/// A host buffer as a tensor on `device`.
pub(crate) fn into_value(buffer: Buffer, shape: &[usize], device: &Device) -> Result<Value> {
    let len = buffer.host()?.len();
    ensure!(len == shape.iter().product::<usize>(), "{buffer:?} does not fit shape {shape:?}");
    let dtype = burn_dtype(buffer.dtype())?;
    let bytes = Bytes::from_shared(bytes::Bytes::from_owner(Lent(buffer)), AllocationProperty::Native);
    let data = TensorData::from_bytes(bytes, [len], dtype);
    let flat = match dtype {
        DType::Bool(_) => Flat::Bool(Tensor::<1, Bool>::from_data(data, device)),
        _ if dtype.is_float() => Flat::Float(Tensor::from_data(data, (device, dtype))),
        _ => Flat::Int(Tensor::<1, Int>::from_data(data, (device, dtype))),
    };
    Ok(Value { flat, shape: shape.to_vec(), differentiable: Some(false) })
}

/// A tensor's elements in host memory, converted to `dtype`. A gradient's memory is adopted if burn can give it up.
pub(crate) fn into_buffer(value: Value, dtype: zero::DType) -> Result<Buffer> {
    let data = any_kind!(value.flat, tensor => tensor.try_into_data())?.try_cast(burn_dtype(dtype)?)?;
    Ok(match dtype {
        zero::DType::F32 => Buffer::from_vec(data.try_into_vec::<f32>()?),
        zero::DType::F16 => Buffer::from_vec(data.try_into_vec::<f16>()?),
        zero::DType::BF16 => Buffer::from_vec(data.try_into_vec::<bf16>()?),
        _ => {
            let mut buffer = zero::Device::host().zeros(dtype, data.num_elements())?;
            buffer.host_mut()?.bytes().copy_from_slice(data.as_bytes());
            buffer
        }
    })
}
