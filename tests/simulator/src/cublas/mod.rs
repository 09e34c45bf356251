//! The exported cuBLAS API. Its callers are bound by the contracts in `cublas_api.h`.
//!
//! A call that the manual says fails is a [`Misuse`](crate::Finding::Misuse), since no correct program makes it.
#![allow(unsafe_code, non_snake_case)]

mod gemm;
mod product;

use std::ffi::{CStr, c_char};
use std::ops::Range;

pub(crate) use gemm::Gemm;

use self::gemm::{Element, Matrix};
use crate::driver::{Handle, Out, put, stale};
use crate::finding::{self, Fault, Finding, Result, found};
use crate::gpu::{self, Machine, Memory, Work};
use crate::settings::SETTINGS;

const SUCCESS: i32 = 0;
const NOT_INITIALIZED: i32 = 1;
const INVALID_VALUE: i32 = 7;
const EXECUTION_FAILED: i32 = 13;
const STATUSES: [(i32, [&CStr; 2]); 4] = [
    (SUCCESS, [c"CUBLAS_STATUS_SUCCESS", c"success"]),
    (NOT_INITIALIZED, [c"CUBLAS_STATUS_NOT_INITIALIZED", c"the library was not initialized"]),
    (INVALID_VALUE, [c"CUBLAS_STATUS_INVALID_VALUE", c"an unsupported value or parameter was passed"]),
    (EXECUTION_FAILED, [c"CUBLAS_STATUS_EXECUTION_FAILED", c"the function failed to launch on the GPU"]),
];

const TF32_TENSOR_OP_MATH: u32 = 3;
const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

/// What a `cublasHandle_t` stands for.
pub(crate) struct Blas {
    pub gpu: usize,
    stream: Handle,
    math_mode: u32,
    /// Empty unless the program has given one.
    workspace: Range<u64>,
}

fn entry(name: &str, body: impl FnOnce() -> Result) -> i32 {
    let result = finding::none_so_far().and_then(|()| body());
    match result.map_err(|fault| fault.within(name)).inspect_err(Fault::publish) {
        Ok(()) => SUCCESS,
        Err(Fault::Refused(_)) => NOT_INITIALIZED,
        Err(Fault::Found(Finding::Misuse | Finding::Misaligned, _)) => INVALID_VALUE,
        Err(Fault::Found(..)) => EXECUTION_FAILED,
    }
}

fn call(name: &str, body: impl FnOnce(&mut Machine) -> Result) -> i32 {
    entry(name, || body(&mut gpu::machine()))
}

impl Machine {
    fn blas(&mut self, handle: Handle) -> Result<&mut Blas> {
        self.objects.blas.get_mut(&handle).ok_or_else(|| stale("cuBLAS handle", handle))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(out: Out<'_, Handle>) -> i32 {
    call("cublasCreate", |machine| {
        let blas = Blas { gpu: machine.current()?, stream: 0, math_mode: 0, workspace: 0..0 };
        let handle = machine.objects.new_handle();
        machine.objects.blas.insert(handle, blas);
        put(out, handle)
    })
}

/// Waits for the GPU, as the manual says that it does.
#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> i32 {
    entry("cublasDestroy", || {
        let mut machine = gpu::machine();
        let blas = machine.objects.blas.remove(&handle).ok_or_else(|| stale("cuBLAS handle", handle))?;
        let issued = machine.streams.issued(blas.gpu);
        drop(machine);
        gpu::wait_for(&issued)
    })
}

/// Also goes back to the default workspace.
#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> i32 {
    call("cublasSetStream", |machine| {
        machine.stream(stream)?;
        let blas = machine.blas(handle)?;
        (blas.stream, blas.workspace) = (stream, 0..0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, mode: u32) -> i32 {
    call("cublasSetMathMode", |machine| {
        if mode & !DISALLOW_REDUCED_PRECISION_REDUCTION > TF32_TENSOR_OP_MATH {
            return Err(found!(Misuse, "math mode {mode} is not simulated"));
        }
        machine.blas(handle).map(|blas| blas.math_mode = mode)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetWorkspace_v2(handle: Handle, address: u64, length: usize) -> i32 {
    call("cublasSetWorkspace", |machine| {
        if !address.is_multiple_of(256) {
            return Err(found!(Misaligned, "the workspace, at {address:#x}, is not aligned to 256 bytes"));
        }
        machine.memory.check(address, length)?;
        machine.blas(handle).map(|blas| blas.workspace = address..address + length as u64)
    })
}

/// The first cuBLAS of the driver's CUDA version: 130000 is 13.0.0.
#[unsafe(no_mangle)]
extern "C" fn cublasGetVersion_v2(_: Handle, version: Out<'_, i32>) -> i32 {
    entry("cublasGetVersion", || {
        let (major, minor) = (SETTINGS.driver_version / 1000, SETTINGS.driver_version % 1000 / 10);
        put(version, (major * 10000 + minor * 100) as i32)
    })
}

fn describe(status: i32, column: usize) -> *const c_char {
    STATUSES
        .iter()
        .find(|(known, _)| *known == status)
        .map_or(c"unknown status", |row| row.1[column])
        .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusName(status: i32) -> *const c_char {
    describe(status, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusString(status: i32) -> *const c_char {
    describe(status, 1)
}

/// A matrix as the caller names it: its address, `cudaDataType`, leading dimension and stride between batches.
type Operand = (u64, u32, i32, i64);

/// The arguments of a product, unchecked.
struct Request {
    transposes: [u32; 2],
    /// `m`, `n`, `k` and the number of batches.
    sizes: [i32; 4],
    /// `alpha` and `beta`.
    scalars: [*const f32; 2],
    operands: [Operand; 3],
    compute_type: u32,
    algorithm: i32,
}

fn matrix(name: char, operand: Operand, transpose: u32, [rows, columns]: [usize; 2]) -> Result<Matrix> {
    let (address, data_type, leading, stride) = operand;
    let element = match data_type {
        0 => Element::F32,
        2 => Element::F16,
        14 => Element::Bf16,
        _ => return Err(found!(Misuse, "{name} has data type {data_type}, which is not simulated")),
    };
    let (transposed, [rows, columns]) = match transpose {
        0 => (false, [rows, columns]),
        1 | 2 => (true, [columns, rows]),
        _ => return Err(found!(Misuse, "{transpose} is not an operation on {name}")),
    };
    let Some(leading) = usize::try_from(leading).ok().filter(|&leading| leading >= rows.max(1)) else {
        return Err(found!(
            Misuse,
            "the leading dimension of {name} is {leading}, and must be at least {}",
            rows.max(1)
        ));
    };
    if !address.is_multiple_of(element.size() as u64) {
        return Err(found!(Misaligned, "{name}, at {address:#x}, is not aligned to its elements"));
    }
    Ok(Matrix { address, element, rows, columns, leading, stride, transposed })
}

/// The bits of the significand that a product may round fp32 operands to.
fn precision(compute_type: u32, math_mode: u32) -> Result<u32> {
    Ok(match compute_type {
        68 if math_mode & !DISALLOW_REDUCED_PRECISION_REDUCTION == TF32_TENSOR_OP_MATH => 10,
        68 | 69 => 23, // 32F and 32F_PEDANTIC
        74 | 77 => 10, // 32F_FAST_16F and 32F_FAST_TF32
        75 => 7,       // 32F_FAST_16BF
        _ => return Err(found!(Misuse, "compute type {compute_type} is not simulated; those of fp32 are")),
    })
}

/// # Safety
/// Each of the request's scalars is null, on the device, or readable.
unsafe fn issue(machine: &mut Machine, name: &str, handle: Handle, request: Request) -> Result {
    let Request { transposes, sizes, scalars, operands: [a, b, c], compute_type, algorithm } = request;
    let Blas { gpu, stream, math_mode, ref workspace } = *machine.blas(handle)?;
    let (workspace, stream) = (workspace.clone(), machine.stream(stream)?);
    if gpu != machine.current()? || gpu != machine.streams.gpu(stream) {
        return Err(found!(Misuse, "the handle, its stream and this thread are not all in one context"));
    }
    if sizes.iter().any(|&size| size < 0) {
        return Err(found!(Misuse, "one of m, n, k and the batch count is negative: {sizes:?}"));
    }
    if !matches!(algorithm, -1..=23 | 99..=115) {
        return Err(found!(Misuse, "{algorithm} is not an algorithm"));
    }
    let [m, n, k, batches] = sizes.map(|size| size as usize);
    let (a, b) = (matrix('A', a, transposes[0], [m, k])?, matrix('B', b, transposes[1], [k, n])?);
    let (c, precision) = (matrix('C', c, 0, [m, n])?, precision(compute_type, math_mode)?);
    let types @ [input, _, output] = [a.element, b.element, c.element];
    let fast = compute_type > 69;
    if input != b.element || (output != input && output != Element::F32) || (fast && input != Element::F32) {
        return Err(found!(Misuse, "compute type {compute_type} does not support A, B and C of {types:?}"));
    }
    if scalars.iter().any(|scalar| scalar.is_null() || Memory::is_device(*scalar as u64)) {
        return Err(found!(Misuse, "alpha and beta must be in host memory"));
    }
    // SAFETY: the caller's promise, and the check above.
    let [alpha, beta] = scalars.map(|scalar| unsafe { scalar.read_unaligned() });
    if m * n * batches > 0 {
        machine.counts.launches += 1;
        let gemm = Gemm { a, b, c, alpha, beta, batches, precision, workspace };
        machine.streams.push(stream, name, Work::Gemm(gemm));
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasGemmEx(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const f32,
    a: u64,
    a_type: u32,
    lda: i32,
    b: u64,
    b_type: u32,
    ldb: i32,
    beta: *const f32,
    c: u64,
    c_type: u32,
    ldc: i32,
    compute_type: u32,
    algorithm: i32,
) -> i32 {
    let request = Request {
        transposes: [transpose_a, transpose_b],
        sizes: [m, n, k, 1],
        scalars: [alpha, beta],
        operands: [(a, a_type, lda, 0), (b, b_type, ldb, 0), (c, c_type, ldc, 0)],
        compute_type,
        algorithm,
    };
    // SAFETY: the caller passes scalars of the compute type.
    call("cublasGemmEx", |machine| unsafe { issue(machine, "cublasGemmEx", handle, request) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasGemmStridedBatchedEx(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const f32,
    a: u64,
    a_type: u32,
    lda: i32,
    a_stride: i64,
    b: u64,
    b_type: u32,
    ldb: i32,
    b_stride: i64,
    beta: *const f32,
    c: u64,
    c_type: u32,
    ldc: i32,
    c_stride: i64,
    batches: i32,
    compute_type: u32,
    algorithm: i32,
) -> i32 {
    let request = Request {
        transposes: [transpose_a, transpose_b],
        sizes: [m, n, k, batches],
        scalars: [alpha, beta],
        operands: [(a, a_type, lda, a_stride), (b, b_type, ldb, b_stride), (c, c_type, ldc, c_stride)],
        compute_type,
        algorithm,
    };
    let name = "cublasGemmStridedBatchedEx";
    // SAFETY: the caller passes scalars of the compute type.
    call(name, |machine| unsafe { issue(machine, name, handle, request) })
}
