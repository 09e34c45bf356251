//! An interpreter for the PTX that NVRTC, nvcc and Triton emit for `compute_80`.
//!
//! A kernel is decoded once, in full, so an unknown instruction is an error even where no test reaches it.
//! Every operand becomes an index into the registers, constants included, and all arithmetic becomes calls of
//! [`Function`]s. A register is 64 bits wide, and only the bits of its PTX type mean anything: each reader cuts
//! it down to the type that it expects. An op runs for all the lanes of a warp that have reached it.

mod decode;
mod lanes;
mod module;
mod run;
mod syntax;

use std::ops::Range;

use lanes::Function;
pub(crate) use module::Module;
pub(crate) use run::Launch;
use syntax::Type;

use crate::gpu::Use;

type Register = u32;
/// What is wrong with a line of PTX.
type Parsed<T = ()> = Result<T, String>;

/// The registers that the launch fills in, in the order in which they lead the register file.
const SPECIAL: [&str; 15] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%laneid",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%warpid",
    DYNAMIC_SHARED,
];
/// The name under which the address of dynamic shared memory is kept as a register.
const DYNAMIC_SHARED: &str = "dynamic shared memory";
/// The register that takes unwanted results.
const SINK: Register = SPECIAL.len() as Register;
/// The register that holds zero.
const ZERO: Register = SINK + 1;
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

/// A memory operand: `count` elements of `width` bytes, at `offset` from the op's first source.
#[derive(Clone, Copy)]
struct Place {
    space: Space,
    offset: i32,
    width: u8,
    count: u8,
}

impl Place {
    fn length(self) -> usize {
        usize::from(self.width * self.count)
    }
}

/// What the lanes named by an op's first source do together with its second.
#[derive(Clone, Copy)]
enum Exchange {
    /// `bar.warp.sync`, the only one that orders memory.
    Sync,
    /// Two more sources give the lane and the bounds, and a second result says whether it was in them.
    Shuffle(Shuffle),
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

/// What all 32 lanes do at once, each with its fragments of some matrices.
#[derive(Clone, Copy)]
enum Matrix {
    /// `mma.m16n8k16`, of four sources for A, two for B and four for C. The type is that of A and B.
    Multiply(Type),
    /// `ldmatrix` of `count` matrices.
    Load { space: Space, offset: i32, count: u8 },
    /// `movmatrix`, on `count` matrices.
    Transpose { count: u8 },
}

#[derive(Clone, Copy)]
enum Action {
    Compute(Function),
    /// Jumps if the source is `when`.
    Branch {
        when: bool,
        target: u32,
    },
    Load {
        place: Place,
        kind: Use,
        signed: bool,
    },
    Store(Place),
    Atomic(Place, Function),
    /// `cp.async` to the place. Two more sources give the global address, and how many bytes to read there.
    CopyAsync(Place),
    CommitCopies,
    /// Waits for all but the latest `pending` groups of copies.
    AwaitCopies {
        pending: u32,
    },
    /// `bar.sync` and `bar.red`.
    Barrier(Function),
    Exchange(Exchange),
    Matrix(Matrix),
    ActiveMask,
    Fence,
    Trap,
    Exit,
}

/// Unused results are [`SINK`], and unused sources [`ZERO`].
#[derive(Clone, Copy)]
struct Op {
    action: Action,
    to: [Register; 4],
    from: [Register; 10],
}

/// A decoded `.entry`.
#[derive(Default)]
pub(crate) struct Kernel {
    pub name: String,
    /// Where each argument goes in the parameter space.
    pub parameters: Vec<Range<usize>>,
    /// From `.maxntid`.
    pub max_threads: Option<u64>,
    /// From `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    shared: Vec<Range<usize>>,
    /// What the declaration of dynamic shared memory asks for.
    dynamic_alignment: usize,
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
        self.shared.last().map_or(0, |last| (last.end + 256).next_multiple_of(alignment.max(16)))
    }

    fn dynamic_shared_start(&self) -> usize {
        self.shared_end(self.dynamic_alignment)
    }
}
