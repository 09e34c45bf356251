//! Moving memory between our buffers and candle's tensors, without a copy.
//!
//! A weight's tensor lives as long as the model, and tapes refer to it. Only its storage is swapped, which every
//! view and tape then sees. An evicted weight holds an empty storage of a dtype that no op accepts, so using it is
//! an error; an empty one of its own dtype would be read out of bounds.

use std::cell::RefCell;

use anyhow::ensure;
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, DType, Device, Error, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail,
};
use zero_partition::{self as zero, Buffer, Config, Shaped};

const EVICTED: CpuStorage = CpuStorage::F4(Vec::new());

macro_rules! conversions {
    ($($dtype:ident)*) => {
        pub(super) fn our_dtype(dtype: DType) -> Result<zero::DType> {
            match dtype {
                $(DType::$dtype => Ok(zero::DType::$dtype),)*
                other => bail!("{other:?} tensors are not supported; pass their bytes as u8"),
            }
        }

        fn into_storage(buffer: Buffer) -> anyhow::Result<CpuStorage> {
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

conversions!(F32 F16 BF16 F64 U8 I16 U32 I32 I64);

/// The dtype that `config` has weights follow: its half-precision type, else fp32.
pub fn compute_dtype(config: &Config) -> DType {
    match config.half_dtype() {
        Some(zero::DType::F16) => DType::F16,
        Some(_) => DType::BF16,
        None => DType::F32,
    }
}

/// Puts `advice` in place of candle's complaint about an evicted weight's dtype.
pub(super) fn explain_absence(error: Error, advice: &str) -> Error {
    let text = error.to_string();
    let complaint = text.lines().next().unwrap_or_default();
    let evicted = complaint.split(|c: char| !c.is_alphanumeric()).any(|word| word == "F4");
    if evicted { Error::Msg(advice.to_owned()) } else { error }
}

struct Swap(RefCell<CpuStorage>);

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "swap"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        std::mem::swap(storage, &mut self.0.borrow_mut());
        Ok(())
    }
}

fn swap(tensor: &Tensor, storage: CpuStorage) -> Result<CpuStorage> {
    let swap = Swap(storage.into());
    // Flat, because candle refuses in-place ops on the zero strides that an empty tensor can have.
    tensor.detach().flatten_all()?.inplace_op1(&swap)?;
    Ok(swap.0.into_inner())
}

/// The framework's device and the engine's. Where they differ, buffers are copied across.
pub(super) struct Bridge {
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
        ensure!(
            self.candle.is_cpu(),
            "{:?} is not supported; build the chain on the CPU",
            self.candle.location()
        );
        self.engine = engine.clone();
        Ok(())
    }

    /// An evicted weight.
    pub fn slot(&self, shape: &[usize], dtype: DType, variable: bool) -> Result<Tensor> {
        let nothing = Tensor::zeros(0, dtype, &Device::Cpu)?;
        let storage = Storage::Cpu(swap(&nothing, EVICTED)?);
        let slot = Tensor::from_storage(storage, Shape::from(shape), BackpropOp::none(), variable);
        swap(&slot, EVICTED)?;
        Ok(slot)
    }

    /// Gives a slot its values.
    pub fn fill(&self, slot: &Tensor, full: Buffer) -> anyhow::Result<()> {
        // candle trusts a tensor's storage to fit its shape and dtype.
        ensure!(
            (full.len(), full.dtype()) == (slot.elem_count(), our_dtype(slot.dtype())?),
            "{full:?} does not fit"
        );
        swap(slot, into_storage(self.engine.download(full)?)?)?;
        Ok(())
    }

    /// Takes a slot's values, and returns their memory if it is the engine's.
    pub fn empty(&self, slot: &Tensor) -> anyhow::Result<Option<Buffer>> {
        Ok(Some(into_buffer(swap(slot, EVICTED)?)?))
    }

    /// Takes the values of a tensor whose storage nothing else needs.
    pub fn take(&self, tensor: &Tensor) -> anyhow::Result<Buffer> {
        let whole = tensor.is_contiguous() && tensor.layout().start_offset() == 0;
        let tensor = if whole { tensor.clone() } else { tensor.force_contiguous()? };
        let mut buffer = into_buffer(swap(&tensor, EVICTED)?)?;
        if buffer.len() != tensor.elem_count() {
            // The tensor was the start of a longer storage.
            swap(&tensor, into_storage(buffer)?)?;
            buffer = into_buffer(swap(&tensor.force_contiguous()?, EVICTED)?)?;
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
        let storage = Storage::Cpu(into_storage(self.engine.download(tensor.buffer)?)?);
        Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), tensor.differentiable))
    }
}
