//! Moving memory between our buffers and candle's tensors, without a copy.
//!
//! A weight's tensor lives as long as the model, and tapes refer to it. Only its storage is swapped, which every
//! view and tape then sees. An evicted weight holds an empty storage of a dtype that no op accepts, so using it is
//! an error; an empty one of its own dtype would be read out of bounds.

#[cfg(feature = "candle-cuda")]
mod cuda;

use std::cell::RefCell;

use anyhow::ensure;
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, DType, Device, Error, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail,
};
use zero_partition::{self as zero, Buffer, Config, Shaped};

#[cfg(feature = "candle-cuda")]
pub(crate) use self::cuda::no_memory;

/// Calls a macro with the dtypes that we and candle both have.
macro_rules! for_dtypes {
    ($macro:ident) => {
        $macro!(F32 F16 BF16 F64 U8 I16 U32 I32 I64);
    };
}
#[cfg(feature = "candle-cuda")]
pub(crate) use for_dtypes;

macro_rules! conversions {
    ($($dtype:ident)*) => {
        pub(crate) fn our_dtype(dtype: DType) -> Result<zero::DType> {
            match dtype {
                $(DType::$dtype => Ok(zero::DType::$dtype),)*
                other => bail!("{other:?} tensors are not supported; pass their bytes as u8"),
            }
        }

        pub(crate) fn host_storage(buffer: Buffer) -> anyhow::Result<CpuStorage> {
            match buffer.dtype() {
                $(zero::DType::$dtype => Ok(CpuStorage::$dtype(buffer.into_vec()?)),)*
                other => anyhow::bail!("candle has no {other} tensors; use u8"),
            }
        }

        fn into_buffer(storage: CpuStorage) -> anyhow::Result<Buffer> {
            match storage {
                $(CpuStorage::$dtype(elements) => Ok(Buffer::from_vec(elements)),)*
                _ => anyhow::bail!("the tensor holds no values of a supported dtype"),
            }
        }
    };
}

for_dtypes!(conversions);

/// The candle device to build a model and its inputs on, for ranks whose buffers are on `device`.
///
/// For a GPU that is the same GPU, on the engine's own stream. Without the feature `candle-cuda` it is still the
/// CPU, and every weight and gradient is copied across: right, but slow. It may be called at any time, from any
/// thread, and always returns the same device.
///
/// ```
/// let comm = zero_partition::Job::new().join()?;
/// assert!(zero_candle::compute_device(comm.device())?.is_cpu());
/// # anyhow::Ok(())
/// ```
///
/// # Errors
/// If candle cannot start on the GPU.
pub fn compute_device(device: &zero::Device) -> Result<Device> {
    #[cfg(feature = "candle-cuda")]
    if let Some(gpu) = device.gpu() {
        return Ok(Device::Cuda(
            cuda::device(gpu).map_err(|error| Error::Msg(format!("{error:#}")))?.clone(),
        ));
    }
    let _ = device;
    Ok(Device::Cpu)
}

/// If `error` is the bare code with which candle reports that the GPU `device` is full, an error with sizes and remedies.
/// A [`Chain`](crate::Chain) applies it to its units' errors.
///
/// ```
/// let comm = zero_partition::Job::new().join()?;
/// assert!(zero_candle::out_of_memory(comm.device(), &candle_core::Error::msg("another fault")).is_none());
/// # anyhow::Ok(())
/// ```
pub fn out_of_memory(device: &zero::Device, error: &Error) -> Option<zero::device::Error> {
    #[cfg(feature = "cuda")]
    if let (Some(gpu), text) = (device.gpu(), error.to_string())
        && ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|code| text.contains(code))
    {
        return Some(gpu.out_of_memory(None));
    }
    let _ = (device, error);
    None
}

/// The dtype that `config` has weights follow: its half-precision type, else fp32.
pub fn compute_dtype(config: &Config) -> DType {
    match config.half_dtype() {
        Some(zero::DType::F16) => DType::F16,
        Some(_) => DType::BF16,
        None => DType::F32,
    }
}

/// Puts `advice` in place of candle's complaint about an evicted weight's dtype.
pub(crate) fn explain_absence(error: Error, advice: &str) -> Error {
    let text = error.to_string();
    let complaint = text.lines().next().unwrap_or_default();
    let evicted = complaint.split(|c: char| !c.is_alphanumeric()).any(|word| word == "F4");
    if evicted { Error::Msg(advice.to_owned()) } else { error }
}

struct Swap(RefCell<Storage>);

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "swap"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        let Storage::Cpu(other) = &mut *self.0.borrow_mut() else { bail!("the tensor is on the CPU") };
        std::mem::swap(storage, other);
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        let Storage::Cuda(other) = &mut *self.0.borrow_mut() else { bail!("the tensor is on a GPU") };
        std::mem::swap(storage, other);
        Ok(())
    }
}

fn swap(tensor: &Tensor, storage: Storage) -> Result<Storage> {
    let swap = Swap(storage.into());
    // Flat, because candle refuses in-place ops on the zero strides that an empty tensor can have.
    tensor.detach().flatten_all()?.inplace_op1(&swap)?;
    Ok(swap.0.into_inner())
}

/// Takes a tensor's storage, and leaves one that no op accepts.
fn evict(tensor: &Tensor) -> Result<Storage> {
    let evicted = match tensor.device() {
        #[cfg(feature = "candle-cuda")]
        Device::Cuda(device) => {
            Storage::Cuda(cuda::no_memory(device, candle_core::cuda::CudaStorageSlice::F4))
        }
        _ => Storage::Cpu(CpuStorage::F4(Vec::new())),
    };
    swap(tensor, evicted)
}

/// The framework's device and the engine's. Where they differ, buffers are copied across.
#[derive(Clone)]
pub(crate) struct Bridge {
    candle: Device,
    engine: zero::Device,
}

impl Bridge {
    pub fn new(candle: &Device) -> Self {
        Self { candle: candle.clone(), engine: zero::Device::host() }
    }

    pub fn candle(&self) -> &Device {
        &self.candle
    }

    pub fn attach(&mut self, engine: &zero::Device) -> anyhow::Result<()> {
        match &self.candle {
            Device::Cpu => {}
            #[cfg(feature = "candle-cuda")]
            Device::Cuda(candle) => cuda::shared(engine, candle).map(drop)?,
            other => anyhow::bail!(
                "{:?} is not supported; build the chain on the CPU, or on CUDA with the feature `candle-cuda`",
                other.location()
            ),
        }
        self.engine = engine.clone();
        Ok(())
    }

    fn storage(&self, buffer: Buffer, device: &Device) -> anyhow::Result<Storage> {
        match device {
            #[cfg(feature = "candle-cuda")]
            Device::Cuda(candle) => Ok(Storage::Cuda(cuda::into_storage(&self.engine, candle, buffer)?)),
            _ => Ok(Storage::Cpu(host_storage(self.engine.download(buffer)?)?)),
        }
    }

    /// Evicts a tensor, and returns all of its storage.
    fn remove(&self, tensor: &Tensor) -> anyhow::Result<Buffer> {
        match evict(tensor)? {
            Storage::Cpu(storage) => into_buffer(storage),
            #[cfg(feature = "candle-cuda")]
            Storage::Cuda(storage) => cuda::into_buffer(&self.engine, storage),
            other => anyhow::bail!("tensors on {:?} are not supported", other.device().location()),
        }
    }

    pub fn explain(&self, error: Error) -> anyhow::Error {
        out_of_memory(&self.engine, &error).map_or_else(|| error.into(), Into::into)
    }

    /// An evicted weight.
    pub fn slot(&self, shape: &[usize], dtype: DType, variable: bool) -> Result<Tensor> {
        let storage = evict(&Tensor::zeros(1, dtype, &self.candle)?)?;
        let slot = Tensor::from_storage(storage, Shape::from(shape), BackpropOp::none(), variable);
        evict(&slot)?;
        Ok(slot)
    }

    /// Gives a slot its values.
    pub fn fill(&self, slot: &Tensor, full: Buffer) -> anyhow::Result<()> {
        // candle trusts a tensor's storage to fit its shape and dtype.
        ensure!(
            (full.len(), full.dtype()) == (slot.elem_count(), our_dtype(slot.dtype())?),
            "{full:?} does not fit"
        );
        swap(slot, self.storage(full, &self.candle)?)?;
        Ok(())
    }

    /// Takes a slot's values, and returns their memory if it is the engine's.
    pub fn empty(&self, slot: &Tensor) -> anyhow::Result<Option<Buffer>> {
        self.remove(slot).map(Some)
    }

    /// Takes the values of a tensor whose storage nothing else needs.
    pub fn take(&self, tensor: &Tensor) -> anyhow::Result<Buffer> {
        let whole = tensor.is_contiguous() && tensor.layout().start_offset() == 0;
        let tensor = if whole { tensor.clone() } else { tensor.force_contiguous()? };
        let mut buffer = self.remove(&tensor)?;
        if buffer.len() != tensor.elem_count() {
            // The tensor was the start of a longer storage.
            swap(&tensor, self.storage(buffer, tensor.device())?)?;
            buffer = self.remove(&tensor.force_contiguous()?)?;
        }
        Ok(buffer)
    }

    pub fn adopt(&self, tensor: Shaped) -> anyhow::Result<Tensor> {
        let shape = Shape::from(tensor.shape);
        ensure!(
            tensor.buffer.len() == shape.elem_count(),
            "{:?} does not fit shape {shape:?}",
            tensor.buffer
        );
        let storage = self.storage(tensor.buffer, &self.candle)?;
        Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), tensor.differentiable))
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Var;

    use super::*;

    /// An evicted weight has a shape and no memory. If an update of candle fails or crashes this test, then using
    /// such a weight reads out of bounds: choose another storage in `evict` before taking the update.
    #[test]
    fn candle_refuses_every_use_of_an_evicted_weight() -> Result<()> {
        type Use = fn(&Tensor, &Tensor) -> Result<Tensor>;
        fn ids() -> Result<Tensor> {
            Tensor::new(&[0_u32, 1], &Device::Cpu)
        }
        let uses: [(_, Use); 19] = [
            ("a unary op", |w, _| w.exp()),
            ("affine", |w, _| w.affine(2.0, 1.0)),
            ("the left of a sum", |w, x| w + x),
            ("the right of a sum", |w, x| x + w),
            ("both sides of a sum", |w, _| w + w),
            ("a comparison", |w, x| x.lt(w)),
            ("a reduction", |w, _| w.sum_all()),
            ("a maximum", |w, _| w.max(0)),
            ("a cast", |w, _| w.to_dtype(DType::F64)),
            ("a product", |w, x| x.matmul(&w.t()?)),
            ("a product with itself", |w, _| w.matmul(w)),
            ("a strided copy", |w, _| w.t()?.contiguous()),
            ("a variable", |w, _| Var::from_tensor(w).map(Var::into_inner)),
            ("index_select", |w, _| w.index_select(&ids()?, 0)),
            ("index_add", |w, x| x.index_add(&ids()?, w, 0)),
            ("where_cond", |w, x| x.ge(0.0)?.where_cond(w, x)),
            ("a convolution", |w, x| x.reshape((1, 1, 2, 2))?.conv2d(&w.reshape((1, 1, 2, 2))?, 0, 1, 1, 1)),
            ("a read", |w, x| w.to_dtype(DType::F32)?.to_vec2::<f32>().map(|_| x.clone())),
            ("cat", |w, x| Tensor::cat(&[x, w], 0)),
        ];
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            let x = Tensor::ones((2, 2), dtype, &Device::Cpu)?;
            let weight = Bridge::new(&Device::Cpu).slot(&[2, 2], dtype, false)?;
            for (name, apply) in uses {
                assert!(apply(&weight, &x).is_err(), "candle accepts an evicted {dtype:?} weight in {name}");
            }
        }
        Ok(())
    }
}
