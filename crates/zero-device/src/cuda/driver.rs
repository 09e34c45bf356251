//! Finding a driver that will do, and loading the kernels into it.

use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use zero_kernels::cuda::{Kernel, OLDEST_DRIVER};

use crate::{Error, Result};

/// Says what a driver call was meant to do.
pub(super) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
}

impl<T> Doing<T> for Result<T, DriverError> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|error| Error::Cuda { action, cause: describe(error) })
    }
}

fn describe(error: DriverError) -> String {
    let text = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    format!("{text} (CUDA error {})", error.0 as u32)
}

/// cudarc panics if the library is missing, so it is opened here first, by the same names.
fn load_driver() -> Result<()> {
    static DRIVER: OnceLock<Result<libloading::Library, String>> = OnceLock::new();
    // SAFETY: opening NVIDIA's driver runs only its own initialisers.
    let open = |name: &str| unsafe { libloading::Library::new(name) };
    let driver = DRIVER.get_or_init(|| {
        open("libcuda.so")
            .or_else(|_| open("libcuda.so.1"))
            .map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())
    });
    driver.as_ref().map(drop).map_err(|cause| Error::NoDriver(cause.clone()))
}

/// The number of GPUs that this process can see: at least one.
///
/// # Errors
/// If there is no driver, if it is too old for the kernels, or if it shows no GPU.
pub fn gpu_count() -> Result<usize> {
    load_driver()?;
    let mut version = 0;
    // SAFETY: the call writes one integer, and needs no initialisation.
    unsafe { sys::cuDriverGetVersion(&mut version) }
        .result()
        .map_err(|error| Error::NoDriver(describe(error)))?;
    if version < OLDEST_DRIVER {
        let name = |version: i32| format!("{}.{}", version / 1000, version % 1000 / 10);
        return Err(Error::OldDriver { found: name(version), needed: name(OLDEST_DRIVER) });
    }
    match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Err(Error::NoGpu),
        Ok(count) => Ok(count as usize),
        Err(error) => Err(Error::NoDriver(describe(error))),
    }
}

/// The kernels, compiled for one GPU.
pub(super) struct Kernels {
    context: Arc<CudaContext>,
    modules: Vec<sys::CUmodule>,
    functions: Vec<sys::CUfunction>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// All are loaded now: a first use would wait for the GPU, where an NCCL call may be waiting for a peer.
    pub fn load(context: &Arc<CudaContext>) -> Result<Self> {
        let mut kernels = Self { context: context.clone(), modules: Vec::new(), functions: Vec::new() };
        for kernel in Kernel::ALL {
            let (name, ptx) = kernel.code();
            let [name, ptx] = [name, ptx].map(|text| CString::new(text).expect("PTX has no NUL"));
            // SAFETY: the image is NUL-terminated PTX.
            let module =
                unsafe { result::module::load_data(ptx.as_ptr().cast()) }.doing("load the kernels")?;
            kernels.modules.push(module);
            // SAFETY: the module stays loaded until `self` is dropped.
            let function = unsafe { result::module::get_function(module, name) };
            kernels.functions.push(function.doing("load the kernels")?);
        }
        Ok(kernels)
    }

    pub fn get(&self, kernel: Kernel) -> sys::CUfunction {
        self.functions[kernel as usize]
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // A context that fails here is lost, and its modules with it.
        if self.context.synchronize().is_ok() {
            for &module in &self.modules {
                // SAFETY: no kernel is running, and nobody is left to launch one.
                let _ = unsafe { result::module::unload(module) };
            }
        }
    }
}
