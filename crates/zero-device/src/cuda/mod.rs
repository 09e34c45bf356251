//! The CUDA device, and what a framework's adapter needs of it. Other code needs only
//! [`Device`](crate::Device).
//!
//! # Ordering
//!
//! One rule keeps the streams apart: **a [`Buffer`](crate::Buffer) is allocated, used and freed in the order of
//! the compute stream**. So the pool may lend a buffer again at once, and a framework on that stream may take
//! one without waiting. Work on another stream starts behind an event of the compute stream, and
//! owns every buffer that it touches until the compute stream has been made to wait for its end.
//!
//! The host waits for none of this. Uploads and the kernels' tables go through pinned blocks that are reused
//! once an event says that their copy is over. Only a read waits.

#![allow(unsafe_code)]

pub(crate) mod codec;
mod driver;
mod gpu;
pub(crate) mod jobs;
mod memory;
mod offload;
mod pinned;
mod stream;
mod transfer;

pub use cudarc;
pub use driver::gpu_count;
pub use gpu::Gpu;
pub(crate) use memory::Allocation;
pub(crate) use offload::Copies;
// For work beside the compute stream, such as `zero-comm`'s.
pub use {
    memory::Span,
    stream::{Flight, Lane, Stream},
};
