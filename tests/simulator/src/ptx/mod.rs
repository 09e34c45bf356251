//! An interpreter for the PTX that NVRTC emits for `compute_80`.
//!
//! A module is decoded once, in full, so an unknown instruction is an error even where no test reaches it.
//! Every operand becomes an index into a thread's registers, constants included, and all arithmetic
//! becomes calls of [`Function`]s. A register is 64 bits wide, and only the bits of its PTX type mean
//! anything: each reader cuts it down to the type that it expects.

mod assembler;
mod block;
mod convert;
mod decode;
mod float;
mod hazards;
mod integer;
mod module;
mod syntax;
mod thread;

pub(crate) use block::Launch;
pub(crate) use module::parse;

use crate::gpu::Use;

type Register = u32;
type Function = fn(u64, u64, u64) -> u64;
/// What is wrong with a line of PTX.
type Parsed<T = ()> = Result<T, String>;

/// The registers that the launch fills in, in the order in which they lead the register file.
const SPECIAL: [&str; 14] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%laneid",
    "%warpid",
];
const WARP: usize = 32;

/// A state space. All but global memory have a window in the generic address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Param,
}

impl Space {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            // Constants live in global memory here.
            "global" | "const" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" => Self::Param,
            _ => return None,
        })
    }

    const fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            _ => (0xE0 + self as u64) << 56,
        }
    }

    #[inline]
    fn of_generic(address: u64) -> Self {
        let windowed = [Self::Shared, Self::Local, Self::Param];
        windowed.into_iter().find(|space| space.window() >> 32 == address >> 32).unwrap_or(Self::Global)
    }
}

/// A memory operand: `count` elements of `width` bytes.
#[derive(Clone, Copy)]
struct Place {
    space: Space,
    base: Register,
    offset: i64,
    width: u8,
    count: u8,
}

/// What the lanes of a warp do together.
#[derive(Clone, Copy)]
enum Exchange {
    /// `bar.warp.sync`, the only one that orders memory.
    Sync,
    Shuffle {
        mode: Shuffle,
        lane: Register,
        bounds: Register,
        in_range: Register,
    },
    Ballot,
    Reduce(Function),
}

#[derive(Clone, Copy)]
enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy)]
enum Op {
    Compute { function: Function, to: Register, from: [Register; 3] },
    Branch { predicate: Register, when: bool, target: u32 },
    Load { place: Place, kind: Use, signed: bool, to: [Register; 4] },
    Store { place: Place, from: [Register; 4] },
    Atomic { place: Place, function: Function, to: Register, from: [Register; 2] },
    Barrier { reduce: Function, to: Register, from: Register },
    Warp { exchange: Exchange, members: Register, to: Register, from: Register },
    Fence,
    Trap,
    Exit,
}

/// A decoded `.entry`.
#[derive(Default)]
pub(crate) struct Kernel {
    pub name: String,
    /// Where each argument goes in the parameter space.
    pub parameters: Vec<std::ops::Range<usize>>,
    /// From `.maxntid`.
    pub max_threads: Option<u64>,
    shared: Vec<std::ops::Range<usize>>,
    /// The register that holds the address of dynamic shared memory.
    dynamic_shared: Register,
    local_bytes: usize,
    /// A new thread's registers.
    registers: Vec<u64>,
    ops: Vec<Op>,
    /// The line of the module that each op comes from.
    lines: Vec<u32>,
}

impl Kernel {
    pub fn static_shared_bytes(&self) -> usize {
        self.shared.iter().map(ExactSizeIterator::len).sum()
    }

    /// Where the next shared variable goes: after a gap, which makes an overrun of the last one visible.
    fn shared_end(&self, alignment: usize) -> usize {
        self.shared.last().map_or(0, |last| (last.end + 256).next_multiple_of(alignment))
    }
}
