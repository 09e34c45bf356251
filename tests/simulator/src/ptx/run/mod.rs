//! Runs a decoded kernel, and checks each of its accesses to memory.
//!
//! Blocks run one after another. Within a block, each warp in turn runs until all of its lanes have exited or
//! wait at a barrier. Races are found from the order that the program promises, not the one in which it ran.

mod access;
mod block;
mod copies;
mod exchange;
mod hazards;
mod matrix;
mod shared;
mod warp;

pub(crate) use block::Launch;

use self::hazards::Hazards;
use self::shared::Shared;
use super::Kernel;
use crate::gpu::Memory;

/// Logical time within a launch. It moves on at each event below, so that the time of an access tells which
/// of them have come since.
#[derive(Clone, Copy, Default)]
struct Times {
    /// The start of this block.
    block: u32,
    /// The last barrier.
    barrier: u32,
    /// When this warp last resumed.
    resumed: u32,
    /// This warp's last `bar.warp.sync`.
    now: u32,
}

/// What the warps of a block have in common.
struct Surroundings<'a> {
    kernel: &'a Kernel,
    parameters: &'a [u8],
    global: &'a mut Memory,
    hazards: Hazards<'a>,
    shared: Shared<'a>,
    times: Times,
}
