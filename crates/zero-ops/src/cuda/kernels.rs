//! Loading the ops' kernels, and launching them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaStream, result};
use zero_kernels::DType;
use zero_kernels::cuda::{OPS, THREADS};

use super::blas::Blas;
use super::{Array, Error, Result, attention};

/// The ops, ready to run on one stream of one GPU.
pub struct Kernels {
    pub(super) blas: Blas,
    pub(super) multiprocessors: usize,
    modules: Vec<sys::CUmodule>,
    functions: HashMap<&'static str, sys::CUfunction>,
    stream: Arc<CudaStream>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// Loads cuBLAS and every kernel. A kernel loaded at its first use would wait for the GPU, where a collective may
    /// be waiting for a peer.
    ///
    /// # Errors
    /// If there is no cuBLAS, or the driver or the GPU is too old for the kernels.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let failed = |error| Error::driver("load the fused kernels", error);
        stream.context().bind_to_thread().map_err(failed)?;
        let multiprocessors = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let multiprocessors = stream.context().attribute(multiprocessors).map_err(failed)? as usize;
        let mut kernels = Self {
            blas: Blas::new(&stream)?,
            multiprocessors,
            modules: Vec::new(),
            functions: HashMap::new(),
            stream,
        };
        let terminated = |text: &str| CString::new(text).expect("PTX has no NUL");
        for ptx in OPS {
            let image = terminated(ptx);
            // SAFETY: the image is NUL-terminated PTX.
            let module = unsafe { result::module::load_data(image.as_ptr().cast()) }.map_err(failed)?;
            kernels.modules.push(module);
            for name in
                ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.strip_suffix('('))
            {
                // SAFETY: the module stays loaded until `kernels` is dropped.
                let function = unsafe { result::module::get_function(module, terminated(name)) };
                kernels.functions.insert(name, function.map_err(failed)?);
            }
        }
        for (name, bytes) in attention::shared_memory() {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function was just loaded.
            unsafe {
                result::function::set_function_attribute(kernels.functions[name], attribute, bytes as i32)
            }
            .map_err(failed)?;
        }
        Ok(kernels)
    }

    /// The stream that the ops run on, and that their arguments must belong to.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    pub(super) fn unwritten(&self, dtype: DType, dims: &[usize]) -> Result<Array> {
        Array::unwritten(&self.stream, dtype, dims)
    }

    /// Use [`launch!`].
    ///
    /// # Safety
    /// `arguments` must point at values of the kernel's parameter types, and the memory that those name must be this
    /// stream's and cover all that the kernel touches on this grid.
    pub(super) unsafe fn launch(&self, name: &str, grid: Grid, arguments: &mut [*mut c_void]) -> Result<()> {
        let action = || format!("launch the {name} kernel");
        let (Ok(across), Ok(down)) = (i32::try_from(grid.blocks[0]), u16::try_from(grid.blocks[1])) else {
            let cause = format!("{:?} blocks are too many; use a smaller micro-batch", grid.blocks);
            return Err(Error::Cuda { action: action(), cause });
        };
        let (blocks, threads) = ((across as u32, down.into(), 1), (grid.threads, 1, 1));
        let (function, stream) = (self.functions[name], self.stream.cu_stream());
        let launched = self.stream.context().bind_to_thread().and_then(|()| {
            // SAFETY: the caller answers for the arguments, and `self` keeps the function and the stream alive.
            unsafe { result::launch_kernel(function, blocks, threads, grid.shared, stream, arguments) }
        });
        launched.map_err(|error| Error::driver(action(), error))
    }
}

/// Launches a kernel with plain values as its arguments. It is as unsafe as [`Kernels::launch`].
macro_rules! launch {
    ($kernels:expr, $name:expr, $grid:expr, $($argument:expr),+ $(,)?) => {
        $kernels.launch($name, $grid, &mut [$(bytemuck::bytes_of(&$argument).as_ptr().cast_mut().cast()),+])
    };
}
pub(super) use launch;

/// The blocks of a launch.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub blocks: [usize; 2],
    pub threads: u32,
    /// Bytes of dynamic shared memory.
    pub shared: u32,
}

/// Threads in a warp.
pub(super) const WARP: usize = 32;
/// Warps in a block of the usual size.
pub(super) const WARPS: usize = THREADS as usize / WARP;
/// The columns that a warp covers when each thread takes four.
pub(super) const WARP_COLUMNS: usize = 4 * WARP;

impl Grid {
    pub fn of(blocks: usize) -> Self {
        Self::matrix(blocks, 1)
    }

    pub fn matrix(across: usize, down: usize) -> Self {
        Self { blocks: [across, down], threads: THREADS, shared: 0 }
    }

    /// A block for each row, with about eight elements to a thread.
    pub fn rows(rows: usize, width: usize) -> Self {
        const MOST_THREADS: usize = 512;
        Self { threads: width.div_ceil(8).next_multiple_of(WARP).min(MOST_THREADS) as u32, ..Self::of(rows) }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // A context that fails here is lost, and its modules with it.
        if self.stream.synchronize().is_ok() {
            for &module in &self.modules {
                // SAFETY: none of its kernels is running, and nobody is left to launch one.
                let _ = unsafe { result::module::unload(module) };
            }
        }
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernels(cuda:{})", self.stream.context().ordinal())
    }
}
