//! Block quantisation: values of four or eight bits that share an fp32 scale.
//!
//! An encoded block is its codes, padded with the code of zero to a multiple of four bytes, and then its scale. All
//! blocks of a [`Codec`] have the same size, so a run of them can be cut, stored and sent as plain bytes. A value is
//! its code's level times the scale, in fp32.

mod code;
mod decode;
mod encode;

use std::ops::Range;

pub use code::Code;
pub use decode::decode;
pub use encode::encode;

/// How elements are cut into blocks, and how each is coded.
///
/// ```
/// use zero_kernels::{Code, Codec, Isa, Slice, SliceMut, decode, encode};
///
/// let (codec, values) = (Codec::new(Code::Nf4, 64), [-2.0f32, 0.0, 2.0]);
/// let mut bytes = vec![0; codec.bytes(values.len())];
/// encode(Isa::detect(), codec, Slice::new(&values), None, &mut bytes);
/// assert_eq!((codec.scale(&bytes, 0), codec.code_at(&bytes, 2), bytes.len()), (2.0, 15, 36));
///
/// let mut again = [0f32; 3];
/// decode(Isa::detect(), codec, &[&bytes], SliceMut::new(&mut again), true);
/// assert_eq!(again, values);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codec {
    pub(crate) code: Code,
    pub(crate) block: usize,
    pub(crate) row: usize,
    /// The blocks of the first row that come before element 0.
    pub(crate) skipped: usize,
}

impl Codec {
    /// Blocks of `block` consecutive elements.
    ///
    /// # Panics
    /// If `block` is 0.
    pub const fn new(code: Code, block: usize) -> Self {
        assert!(block > 0, "a block has elements");
        Self { code, block, row: block, skipped: 0 }
    }

    /// Starts a new block every `row` elements too, so that none lies in two rows of a matrix.
    ///
    /// ```
    /// use zero_kernels::{Code, Codec};
    ///
    /// let codec = Codec::new(Code::Fp8, 128).in_rows(200);
    /// assert_eq!((codec.blocks(400), codec.start(1), codec.start(2)), (4, 128, 200));
    /// assert_eq!(codec.skip(1).start(1), 72);
    /// ```
    #[must_use]
    pub fn in_rows(self, row: usize) -> Self {
        Self { block: self.block.min(row.max(1)), row: row.max(1), skipped: 0, ..self }
    }

    /// The codec of the elements that follow the first `blocks` blocks.
    #[must_use]
    pub fn skip(self, blocks: usize) -> Self {
        Self { skipped: (self.skipped + blocks) % self.blocks_per_row(), ..self }
    }

    /// What a code stands for.
    pub fn code(self) -> Code {
        self.code
    }

    /// Elements in a full block.
    pub fn block_len(self) -> usize {
        self.block
    }

    /// Bytes in each encoded block, its scale included: a multiple of four.
    #[inline(always)]
    pub fn block_bytes(self) -> usize {
        (self.block * self.code.bits()).div_ceil(32) * 4 + size_of::<f32>()
    }

    /// The blocks that `len` elements take.
    pub fn blocks(self, len: usize) -> usize {
        len.checked_sub(1).map_or(0, |last| self.block_of(last) + 1)
    }

    /// The bytes that `len` elements take.
    pub fn bytes(self, len: usize) -> usize {
        self.blocks(len) * self.block_bytes()
    }

    /// The block that holds an element.
    pub fn block_of(self, element: usize) -> usize {
        let at = element + self.skipped * self.block;
        at / self.row * self.blocks_per_row() + at % self.row / self.block - self.skipped
    }

    /// The first element of a block.
    pub fn start(self, block: usize) -> usize {
        let (at, per_row) = (block + self.skipped, self.blocks_per_row());
        at / per_row * self.row + at % per_row * self.block - self.skipped * self.block
    }

    /// The scale of one of the blocks in `encoded`.
    ///
    /// # Panics
    /// If there is no such block.
    pub fn scale(self, encoded: &[u8], block: usize) -> f32 {
        split(&encoded[block * self.block_bytes()..][..self.block_bytes()]).1
    }

    /// The code of one of the elements in `encoded`.
    ///
    /// # Panics
    /// If there is no such element.
    pub fn code_at(self, encoded: &[u8], element: usize) -> u8 {
        let block = self.block_of(element);
        self.code.unpack(&encoded[block * self.block_bytes()..], element - self.start(block))
    }

    pub(crate) fn blocks_per_row(self) -> usize {
        self.row.div_ceil(self.block)
    }

    /// The elements of each block, of `len` in all. It needs no division.
    #[inline(always)]
    pub(crate) fn ranges(self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let (mut start, mut row_end) = (0, self.row - self.skipped * self.block);
        std::iter::from_fn(move || {
            row_end += if start == row_end { self.row } else { 0 };
            let range = start..(start + self.block).min(row_end).min(len);
            start = range.end;
            (!range.is_empty()).then_some(range)
        })
    }
}

/// An encoded block's codes and scale.
#[inline(always)]
fn split(block: &[u8]) -> (&[u8], f32) {
    let (codes, scale) = block.split_last_chunk().expect("a block ends with its scale");
    (codes, f32::from_le_bytes(*scale))
}
