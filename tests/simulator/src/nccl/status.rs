//! `ncclResult_t`.

use std::ffi::CStr;

pub(super) const SUCCESS: i32 = 0;
pub(super) const CUDA_ERROR: i32 = 1;
pub(super) const INVALID_USAGE: i32 = 5;
pub(super) const REMOTE_ERROR: i32 = 6;
pub(super) const IN_PROGRESS: i32 = 7;

pub(super) fn describe(code: i32) -> &'static CStr {
    match code {
        SUCCESS => c"no error",
        CUDA_ERROR => c"unhandled cuda error",
        2 => c"unhandled system error",
        3 => c"internal error",
        4 => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        IN_PROGRESS => c"NCCL operation in progress",
        _ => c"unknown result code",
    }
}
