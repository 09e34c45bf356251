//! candle on a GPU. Its stream is the engine's compute stream, so memory changes hands with no copy and no event.

#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::backend::BackendDevice;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::CudaSlice;
use candle_core::{CudaDevice, CudaStorage};
use zero_partition::device::cuda::Gpu;
use zero_partition::{self as zero, Buffer};

/// candle's one device for `gpu`.
pub(super) fn device(gpu: &Gpu) -> Result<&CudaDevice> {
    let open = || {
        // candle's default stream differs from thread to thread.
        let device = CudaDevice::new_with_stream(gpu.ordinal()).context("cannot start candle on the GPU")?;
        // SAFETY: the device has no tensors yet, and all that it will have are used on its one stream.
        unsafe { device.disable_event_tracking() };
        // Dropping the device panics if the GPU has failed, and would turn that error into an abort.
        std::mem::forget(device.clone());
        let stream = device.cuda_stream();
        anyhow::Ok((device, stream))
    };
    // SAFETY: a candle device does all its work on its one stream.
    unsafe { gpu.framework(open) }
}

/// The engine's GPU, if `candle` is its [`device`].
pub(super) fn shared<'a>(engine: &'a zero::Device, candle: &CudaDevice) -> Result<&'a Arc<Gpu>> {
    let advice = "build the model and its inputs on `zero_candle::compute_device(comm.device())`";
    let gpu = engine.gpu().with_context(|| format!("candle is on a GPU, but the ranks are not; {advice}"))?;
    ensure!(device(gpu)?.same_device(candle), "candle is not on the stream of {gpu:?}; {advice}");
    Ok(gpu)
}

/// A storage of no elements, made without a call to the driver.
pub(crate) fn no_memory<T>(device: &CudaDevice, dtype: fn(CudaSlice<T>) -> CudaStorageSlice) -> CudaStorage {
    // SAFETY: the slice is empty, and the null address is what the driver gives for nothing and frees as nothing.
    let slice = unsafe { device.cuda_stream().upgrade_device_ptr(0, 0) };
    CudaStorage { slice: dtype(slice), device: device.clone() }
}

macro_rules! conversions {
    ($($dtype:ident)*) => {
        pub(super) fn into_storage(engine: &zero::Device, candle: &CudaDevice, buffer: Buffer) -> Result<CudaStorage> {
            let (gpu, buffer) = (shared(engine, candle)?, engine.upload(buffer)?);
            let slice = match buffer.dtype() {
                $(zero::DType::$dtype => CudaStorageSlice::$dtype(gpu.release(buffer)?),)*
                other => bail!("candle has no {other} tensors; use u8"),
            };
            Ok(CudaStorage { slice, device: candle.clone() })
        }

        pub(super) fn into_buffer(engine: &zero::Device, storage: CudaStorage) -> Result<Buffer> {
            let gpu = shared(engine, &storage.device)?;
            match storage.slice {
                $(CudaStorageSlice::$dtype(slice) => Ok(gpu.adopt(slice)?),)*
                _ => bail!("the tensor holds no values of a supported dtype"),
            }
        }
    };
}

super::for_dtypes!(conversions);
