//! The CUDA kernels: their PTX, and the tables of jobs that they read.
//!
//! The sources are in `cuda/`, where `tile.cuh` explains how a launch is cut up. Every [`Kernel`] gives the same
//! bits as its [twin](crate::twin), apart from a NaN's payload. Addresses here are the GPU's.

use bytemuck::{Pod, Zeroable};

use crate::{AdamStep, Codec, DType, MomentumStep, SquareSum};

/// Threads in a block.
pub const THREADS: u32 = 128;
/// Blocks of [`Kernel::SquareSum`] that one multiprocessor holds.
pub const SUMS_PER_MULTIPROCESSOR: usize = 8;
/// The oldest driver that compiles the PTX, as `cuDriverGetVersion` counts.
pub const OLDEST_DRIVER: i32 = 12_010;
/// The lowest compute capability that the PTX runs on.
pub const OLDEST_GPU: (i32, i32) = (8, 0);

/// The PTX of the training ops in `cuda/ops/`, which `zero-ops` launches.
pub const OPS: [&str; 10] = [
    include_str!("../cuda/ptx/attention.ptx"),
    include_str!("../cuda/ptx/conv.ptx"),
    include_str!("../cuda/ptx/elementwise.ptx"),
    include_str!("../cuda/ptx/embedding.ptx"),
    include_str!("../cuda/ptx/flash.ptx"),
    include_str!("../cuda/ptx/layer_norm.ptx"),
    include_str!("../cuda/ptx/lora.ptx"),
    include_str!("../cuda/ptx/matrix.ptx"),
    include_str!("../cuda/ptx/rope.ptx"),
    include_str!("../cuda/ptx/softmax.ptx"),
];

/// Elements in a tile. A tile of [`Pack`] has four times as many bytes.
pub const TILE: usize = 4096;

/// One of the kernels. Its arguments are a [`Table`]'s address, rows and tiles, each of 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// Runs [`Pack`] rows.
    Pack,
    /// Runs [`Cast`] rows.
    Cast,
    /// Runs [`Accumulate`] rows.
    Accumulate,
    /// Runs [`Squares`] rows. A fourth argument is the address of one [`BlockSum`] for each block.
    SquareSum,
    /// Runs [`Adam`] rows.
    Adam,
    /// Runs [`Momentum`] rows.
    Momentum,
    /// Runs [`Encode`] rows.
    Encode,
    /// Runs [`Decode`] rows.
    Decode,
}

impl Kernel {
    /// Every kernel, each at the index of its discriminant.
    pub const ALL: [Self; 8] = [
        Self::Pack,
        Self::Cast,
        Self::Accumulate,
        Self::SquareSum,
        Self::Adam,
        Self::Momentum,
        Self::Encode,
        Self::Decode,
    ];

    /// The name of its entry point, and the PTX that has it.
    pub fn code(self) -> (&'static str, &'static str) {
        match self {
            Self::Pack => ("pack", include_str!("../cuda/ptx/pack.ptx")),
            Self::Cast => ("cast", include_str!("../cuda/ptx/cast.ptx")),
            Self::Accumulate => ("accumulate", include_str!("../cuda/ptx/accumulate.ptx")),
            Self::SquareSum => ("square_sum", include_str!("../cuda/ptx/norm.ptx")),
            Self::Adam => ("adam", include_str!("../cuda/ptx/adam.ptx")),
            Self::Momentum => ("momentum", include_str!("../cuda/ptx/momentum.ptx")),
            Self::Encode => ("encode", include_str!("../cuda/ptx/codec.ptx")),
            Self::Decode => ("decode", include_str!("../cuda/ptx/codec.ptx")),
        }
    }
}

/// Where elements of a trainable dtype start.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Operand {
    address: u64,
    dtype: u64,
}

impl Operand {
    /// No operand.
    pub const NONE: Self = Self { address: 0, dtype: 0 };

    /// Elements of `dtype` from `address`.
    ///
    /// # Panics
    /// If the dtype is not [trainable](DType::is_trainable).
    pub fn new(address: u64, dtype: DType) -> Self {
        Self { address, dtype: Self::code(dtype) }
    }

    /// Encoded blocks from `address`.
    pub fn bytes(address: u64) -> Self {
        Self { address, ..Self::NONE }
    }

    /// The number by which kernels know a dtype.
    ///
    /// # Panics
    /// If the dtype is not [trainable](DType::is_trainable).
    pub fn code(dtype: DType) -> u64 {
        match dtype {
            DType::F32 => 0,
            DType::F16 => 1,
            DType::BF16 => 2,
            other => panic!("kernels do not compute on {other}"),
        }
    }
}

/// A [`Codec`] as the kernels read it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Blocks([usize; 6]);

impl From<Codec> for Blocks {
    fn from(codec: Codec) -> Self {
        let Codec { code, block, row, skipped } = codec;
        Self([code as usize, block, row, codec.blocks_per_row(), skipped, codec.block_bytes()])
    }
}

/// One job of a kernel, laid out as the kernel reads it after the number of its first tile.
pub trait Row: Pod {
    /// The kernel that reads such rows.
    const KERNEL: Kernel;
    /// How much of [`extent`](Self::extent) a tile covers.
    const TILE: usize = TILE;

    /// The job's size: bytes for [`Pack`], blocks for [`Encode`], else elements.
    fn extent(&self) -> usize;
}

macro_rules! rows {
    ($($(#[$doc:meta])* $row:ident for $kernel:ident $(in tiles of ($tile:expr))? { $($fields:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        #[repr(C)]
        #[allow(missing_docs, reason = "the fields are those of the host kernel")]
        pub struct $row { $($fields)* }

        impl Row for $row {
            const KERNEL: Kernel = Kernel::$kernel;
            $(const TILE: usize = $tile;)?

            fn extent(&self) -> usize {
                self.len
            }
        }
    )*};
}

rows! {
    /// Copies `len` bytes, or clears them if `from` is zero.
    Pack for Pack in tiles of (4 * TILE) { pub from: u64, pub to: u64, pub len: usize }
    /// As [`cast`](crate::cast()).
    Cast for Cast { pub from: Operand, pub to: Operand, pub len: usize }
    /// As [`accumulate`](crate::accumulate()). `terms` comes from [`Table::terms`], and `fresh` is 0 or 1.
    Accumulate for Accumulate { pub sum: u64, pub len: usize, pub fresh: u64, pub terms: [usize; 2] }
    /// As [`square_sum`](crate::square_sum).
    Squares for SquareSum { pub values: u64, pub len: usize }
    /// As [`adam`](crate::adam()). The weight may be [`Operand::NONE`].
    Adam for Adam {
        pub gradient: u64,
        pub master: u64,
        pub mean: u64,
        pub variance: u64,
        pub weight: Operand,
        pub len: usize,
        pub step: AdamStep,
    }
    /// As [`momentum`](crate::momentum()). The moment may be zero, and the weight [`Operand::NONE`].
    Momentum for Momentum {
        pub gradient: u64,
        pub master: u64,
        pub moment: u64,
        pub weight: Operand,
        pub len: usize,
        pub step: MomentumStep,
    }
    /// As [`encode`](crate::encode()), of `elements` in `len` blocks. The magnitudes may be zero.
    Encode for Encode in tiles of (32) {
        pub codec: Blocks,
        pub from: Operand,
        pub elements: usize,
        pub magnitudes: u64,
        pub to: u64,
        pub len: usize,
    }
    /// As [`decode`](crate::decode()). `terms` and `fresh` are as for [`Accumulate`].
    Decode for Decode { pub codec: Blocks, pub to: Operand, pub len: usize, pub fresh: u64, pub terms: [usize; 2] }
}

/// The jobs of one launch.
///
/// ```
/// use zero_kernels::cuda::{Pack, Table};
///
/// let mut table = Table::default();
/// table.push(Pack { from: 0x1000, to: 0x9000, len: 100 });
/// table.push(Pack { from: 0, to: 0xa000, len: 20_000 });
/// assert_eq!((table.rows(), table.tiles()), (2, 3));
/// ```
#[derive(Clone, Debug)]
pub struct Table<R> {
    rows: Vec<(u64, R)>,
    terms: Vec<Operand>,
    tiles: u64,
}

impl<R> Default for Table<R> {
    fn default() -> Self {
        Self { rows: Vec::new(), terms: Vec::new(), tiles: 0 }
    }
}

impl<R: Row> Table<R> {
    /// Adds a job, unless it is empty.
    pub fn push(&mut self, row: R) {
        if row.extent() > 0 {
            self.rows.push((self.tiles, row));
            // A row that starts inside a quad ends up to three elements further on.
            self.tiles += (row.extent() + 3).div_ceil(R::TILE) as u64;
        }
    }

    /// The number of jobs.
    pub fn rows(&self) -> u64 {
        self.rows.len() as u64
    }

    /// The number of tiles, which is the most blocks that can share the work.
    pub fn tiles(&self) -> u64 {
        self.tiles
    }

    /// What the kernel reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let terms = bytemuck::cast_slice(&self.terms);
        let mut bytes = Vec::with_capacity(size_of_val(&self.rows[..]) + terms.len());
        for (first_tile, row) in &self.rows {
            bytes.extend_from_slice(&first_tile.to_ne_bytes());
            bytes.extend_from_slice(bytemuck::bytes_of(row));
        }
        bytes.extend_from_slice(terms);
        bytes
    }

    /// Lists the terms of one sum, and returns where the list starts and ends.
    pub fn terms(&mut self, terms: impl IntoIterator<Item = Operand>) -> [usize; 2] {
        let start = self.terms.len();
        self.terms.extend(terms);
        [start, self.terms.len()]
    }
}

impl<R: Row> FromIterator<R> for Table<R> {
    fn from_iter<I: IntoIterator<Item = R>>(rows: I) -> Self {
        let mut table = Self::default();
        rows.into_iter().for_each(|row| table.push(row));
        table
    }
}

/// What one block of [`Kernel::SquareSum`] writes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockSum {
    place: i64,
    digits: [[u64; 2]; 2],
}

impl From<BlockSum> for SquareSum {
    fn from(BlockSum { place, digits }: BlockSum) -> Self {
        Self {
            place: place as i32,
            digits: digits.map(|[low, high]| i128::from(high) << 64 | i128::from(low)),
        }
    }
}
