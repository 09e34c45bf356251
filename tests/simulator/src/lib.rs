//! The shared library that stands in for `libcuda`, `libcublas` and `libnccl`. The README lists its checks.
//!
//! Tests use the crate `zero-simulator`, in `harness/`. The two are apart because candle links to CUDA's symbols,
//! and a test that held their definitions would run on a second simulated machine of its own.

mod counts;
mod cublas;
mod driver;
mod finding;
mod gpu;
mod nccl;
mod ptx;
#[allow(dead_code, reason = "only the harness exports the settings")]
mod settings;
mod simd;

pub use counts::Counts;
pub use finding::{EXIT_STATUS, Finding};
