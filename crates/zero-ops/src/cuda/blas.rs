//! Matrix products by cuBLAS, which is loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::{CudaStream, sys};
use libloading::Library;
use zero_kernels::DType;

use super::{Error, Result, View};

type Handle = *mut c_void;
type Status = c_int;

/// `CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION`. Without it, a product that is split along its depth may add the
/// parts in half precision.
const FP32_REDUCTIONS: c_int = 16;
/// `CUBLAS_COMPUTE_32F`: fp32 sums, and no TF32.
const COMPUTE_FP32: c_int = 68;
/// `CUBLAS_GEMM_DEFAULT`.
const ANY_ALGORITHM: c_int = -1;

/// `cublasGemmEx`. Each matrix is an address, a type and a leading dimension.
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const f32, u64, c_int, c_int, u64, c_int, c_int,
    *const f32, u64, c_int, c_int,
    c_int, c_int,
) -> Status;

struct Functions {
    create: unsafe extern "C" fn(*mut Handle) -> Status,
    destroy: unsafe extern "C" fn(Handle) -> Status,
    set_stream: unsafe extern "C" fn(Handle, sys::CUstream) -> Status,
    set_math_mode: unsafe extern "C" fn(Handle, c_int) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    gemm: Gemm,
    _library: Library,
}

impl Functions {
    /// The newest cuBLAS that the driver can run. Its major version is that of CUDA.
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Functions, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| {
            let mut driver = 0;
            // SAFETY: the call writes one integer. If it fails, only the oldest version is tried.
            unsafe { sys::cuDriverGetVersion(&mut driver) };
            let newer = (13..=driver / 1000).rev().find_map(|major| Self::load(major).ok());
            newer
                .map_or_else(|| Self::load(12), Ok)
                .map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())
        });
        loaded.as_ref().map_err(|cause| Error::NoCublas { cause: cause.clone() })
    }

    fn load(major: c_int) -> Result<Self, libloading::Error> {
        // SAFETY: opening cuBLAS runs only its own initialisers, and the types are those of `cublas_api.h`.
        unsafe {
            let library = Library::new(format!("libcublas.so.{major}"))?;
            Ok(Self {
                create: *library.get("cublasCreate_v2")?,
                destroy: *library.get("cublasDestroy_v2")?,
                set_stream: *library.get("cublasSetStream_v2")?,
                set_math_mode: *library.get("cublasSetMathMode")?,
                describe: *library.get("cublasGetStatusString")?,
                gemm: *library.get("cublasGemmEx")?,
                _library: library,
            })
        }
    }

    fn check(&self, action: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: cuBLAS answers any status with a static, NUL-terminated text.
        let text = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::Cuda { action: action.into(), cause: format!("{text} (cuBLAS status {status})") })
    }
}

/// A row-major matrix, or its transpose.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub address: u64,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// Elements from one stored row to the next.
    pub stride: usize,
    pub transposed: bool,
}

impl Matrix {
    pub fn new(view: View<'_>, cols: usize) -> Self {
        let (address, dtype, rows) = (view.address, view.dtype(), view.len() / cols);
        Self { address, dtype, rows, cols, stride: cols, transposed: false }
    }

    pub fn t(self) -> Self {
        Self { rows: self.cols, cols: self.rows, transposed: !self.transposed, ..self }
    }

    /// Its `cudaDataType`.
    fn data_type(self) -> c_int {
        match self.dtype {
            DType::F32 => 0,
            DType::F16 => 2,
            DType::BF16 => 14,
            other => unreachable!("{other} passed for a float"),
        }
    }
}

/// What a product does with the values that its output holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Onto {
    Nothing,
    Output,
    /// Adds this multiple of them.
    Scaled(f32),
}

/// A cuBLAS handle on one stream.
pub(crate) struct Blas {
    functions: &'static Functions,
    /// Its workspace serves one product at a time.
    handle: Mutex<Handle>,
    stream: Arc<CudaStream>,
}

impl Blas {
    /// The stream's context must be current.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        const ACTION: &str = "start cuBLAS";
        let (functions, mut handle) = (Functions::get()?, std::ptr::null_mut());
        // SAFETY: the call writes one handle.
        functions.check(ACTION, unsafe { (functions.create)(&mut handle) })?;
        let blas = Self { functions, handle: Mutex::new(handle), stream: stream.clone() };
        // SAFETY: the handle is live, and `blas` keeps the stream as long as it.
        unsafe {
            functions.check(ACTION, (functions.set_stream)(handle, stream.cu_stream()))?;
            functions.check(ACTION, (functions.set_math_mode)(handle, FP32_REDUCTIONS))?;
        }
        Ok(blas)
    }

    /// `c = scale · a·b`, or that plus `c`. `a` and `b` share a dtype, and `c` has that one or fp32.
    ///
    /// # Safety
    /// The matrices must lie in this stream's memory, and `c` apart from the others.
    pub unsafe fn product(&self, scale: f32, a: Matrix, b: Matrix, onto: Onto, c: Matrix) -> Result<()> {
        const ACTION: &str = "multiply matrices";
        assert!(
            (a.rows, a.cols, b.cols) == (c.rows, b.rows, c.cols) && !c.transposed,
            "the op checks its shapes"
        );
        let sizes = [c.rows, c.cols, a.cols, a.stride, b.stride, c.stride].map(c_int::try_from);
        let [Ok(rows), Ok(cols), Ok(depth), Ok(a_stride), Ok(b_stride), Ok(c_stride)] = sizes else {
            let cause = "a matrix has 2^31 rows or columns; use a smaller micro-batch".into();
            return Err(Error::Cuda { action: ACTION.into(), cause });
        };
        self.stream.context().bind_to_thread().map_err(|error| Error::driver(ACTION, error))?;
        let kept = match onto {
            Onto::Nothing => 0_f32,
            Onto::Output => 1.0,
            Onto::Scaled(share) => share,
        };
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        // cuBLAS is column-major, so it is asked for cᵀ = bᵀ·aᵀ.
        // SAFETY: the caller answers for the memory, and the scalars are read before the call returns.
        #[rustfmt::skip]
        let status = unsafe {
            (self.functions.gemm)(
                *handle, b.transposed.into(), a.transposed.into(), cols, rows, depth,
                &scale, b.address, b.data_type(), b_stride, a.address, a.data_type(), a_stride,
                &kept, c.address, c.data_type(), c_stride,
                COMPUTE_FP32, ANY_ALGORITHM,
            )
        };
        self.functions.check(ACTION, status)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if self.stream.context().bind_to_thread().is_ok() {
            let handle = *self.handle.get_mut().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: nobody else has the handle, and cuBLAS waits for its work.
            unsafe { (self.functions.destroy)(handle) };
        }
    }
}
