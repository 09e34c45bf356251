//! The CUDA ops on the simulator, forward and backward, against formulas in fp64.
//!
//! Each expected value carries the error that rounding can explain, so no tolerance here was fitted to a kernel.

#![cfg(feature = "cuda")]

mod attention;
mod elementwise;
mod errors;
mod exact;
mod gpu;
mod products;
mod rows;
