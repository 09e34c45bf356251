//! Dtypes and the arithmetic of the zero-partition runtime.
//!
//! Every kernel has a scalar twin, written like its formula, and vector versions chosen at run time by
//! [`Isa`]. All of them round alike, in a vector's body and in its tail, so a result never depends on
//! the instruction set or on where a shard is cut.
//!
//! ```
//! use zero_kernels::{Isa, Slice, accumulate, bf16};
//!
//! let gradient = [bf16::from_f32(0.5); 3];
//! let mut sum = [1.0; 3];
//! accumulate(Isa::detect(), &mut sum, false, &[Slice::new(&gradient), Slice::new(&gradient)]);
//! assert_eq!(sum, [2.0; 3]);
//! ```

mod accumulate;
mod adam;
mod blocks;
mod cast;
mod codec;
#[cfg(feature = "cuda")]
pub mod cuda;
mod dtype;
mod isa;
mod momentum;
mod norm;
mod slice;
pub mod twin;

pub use accumulate::accumulate;
pub use cast::cast;
pub use codec::{Code, Codec, decode, encode};
pub use dtype::{Bool, DType, Element};
pub use half::{bf16, f16};
pub use isa::Isa;
pub use slice::{Slice, SliceMut};
// The step's own kernels and their tools.
pub use {
    adam::{AdamShard, AdamStep, adam},
    blocks::blocks,
    isa::prefetch,
    momentum::{MomentumShard, MomentumStep, momentum},
    norm::{SquareSum, square_sum},
};
