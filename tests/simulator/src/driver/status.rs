//! The `CUresult` codes that the simulator returns.

use std::ffi::{CStr, c_char};

use super::{Out, entry, put};
use crate::Finding;
use crate::finding::Fault;

macro_rules! codes {
    ($($constant:ident = $code:literal, $name:literal, $text:literal;)*) => {
        $(pub(super) const $constant: i32 = $code;)*
        const DESCRIPTIONS: &[(i32, [&CStr; 2])] = &[$(($constant, [$name, $text])),*];
    };
}

codes! {
    SUCCESS = 0, c"CUDA_SUCCESS", c"no error";
    INVALID_VALUE = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OUT_OF_MEMORY = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NOT_INITIALIZED = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"cuInit has not succeeded";
    NO_DEVICE = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    INVALID_PTX = 218, c"CUDA_ERROR_INVALID_PTX", c"the PTX could not be compiled";
    UNSUPPORTED_PTX_VERSION = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the PTX is newer than the driver";
    NOT_FOUND = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    NOT_READY = 600, c"CUDA_ERROR_NOT_READY", c"device not ready";
    ILLEGAL_ADDRESS = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered";
    MISALIGNED_ADDRESS = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address";
    LAUNCH_FAILED = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"unspecified launch failure";
}

pub(super) fn of(finding: Finding) -> i32 {
    match finding {
        Finding::UseAfterFree | Finding::Overrun => ILLEGAL_ADDRESS,
        Finding::Misaligned => MISALIGNED_ADDRESS,
        Finding::InvalidPtx => INVALID_PTX,
        Finding::Misuse => INVALID_VALUE,
        _ => LAUNCH_FAILED,
    }
}

fn describe(code: i32, column: usize, out: Out<'_, *const c_char>) -> i32 {
    entry("cuGetErrorName", || {
        let row = DESCRIPTIONS.iter().find(|(known, _)| *known == code);
        put(out, row.map_or(std::ptr::null(), |(_, texts)| texts[column].as_ptr()))?;
        row.map(drop).ok_or(Fault::Refused(INVALID_VALUE))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: i32, name: Out<'_, *const c_char>) -> i32 {
    describe(code, 0, name)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: i32, text: Out<'_, *const c_char>) -> i32 {
    describe(code, 1, text)
}
