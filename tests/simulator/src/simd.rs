//! Lets the compiler vectorise the simulator's hot loops for the CPU that runs them.
#![allow(unsafe_code)]

/// Runs `body`, with AVX2 if the CPU has it. That reaches only the code that is inlined into `body`.
#[inline(always)]
pub(crate) fn vectorised<T>(body: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: the CPU has both features.
        return unsafe { with_avx2(body) };
    }
    body()
}
