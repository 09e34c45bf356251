//! Matrix products and training ops on plain views, for the host and CUDA.

#[cfg(feature = "cuda")]
pub mod cuda;
