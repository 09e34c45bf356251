//! Quantised storage of frozen parameters.
//!
//! An encoded parameter is stored as one flat run of bytes: the blocks of its [`Codec`], each with its scale. A scale
//! that several blocks share is repeated in each. So the bytes are the same on any layout, a shard is any run of whole
//! blocks, and storage, gathers and checkpoints treat the parameter as a u8 tensor.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use zero_device::{Code, Codec};

/// Elements in a block under one scale for the tensor: repeating it then costs 0.4% of 8-bit codes.
const TENSOR_BLOCK: usize = 1024;

/// Which elements share a scale. [`Encoding`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scales {
    /// Each run of this many elements of the flattened parameter.
    Blocks(usize),
    /// All of them.
    Tensor,
    /// Those with the same first index, or all of a vector.
    Rows,
    /// Each tile of this many rows and columns of a matrix. Those at its edges may be smaller.
    Tiles(usize, usize),
}

/// How a frozen parameter is quantised while it is stored, offloaded and gathered. A gather decodes it to the
/// parameter's own dtype.
///
/// ```
/// use zero_partition::{Code, DType, Encoding, ParamSpec, Scales};
///
/// let base = ParamSpec::new("q.weight", [4096, 4096], DType::BF16).frozen();
/// assert_eq!(base.shard_bytes(4), 8 << 20);
/// assert_eq!(base.encoded(Encoding::NF4).shard_bytes(4), 2304 << 10);
/// assert_eq!("fp8/rows".parse(), Ok(Encoding::new(Code::Fp8, Scales::Rows)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    code: Code,
    scales: Scales,
}

impl Encoding {
    /// bitsandbytes' NF4, in blocks of 64: 4.5 bits an element.
    pub const NF4: Self = Self::new(Code::Nf4, Scales::Blocks(64));
    /// E4M3 in tiles of 128 × 128, as transformers' fine-grained FP8: 8.25 bits an element.
    pub const FP8: Self = Self::new(Code::Fp8, Scales::Tiles(128, 128));
    /// Symmetric int8 in blocks of 256: 8.125 bits an element.
    pub const INT8: Self = Self::new(Code::Int8, Scales::Blocks(256));

    /// Codes of this format, each times the fp32 scale of its group of elements.
    pub const fn new(code: Code, scales: Scales) -> Self {
        Self { code, scales }
    }

    /// The format of a code.
    pub fn code(self) -> Code {
        self.code
    }

    /// Which elements share a scale.
    pub fn scales(self) -> Scales {
        self.scales
    }

    /// Why a parameter of this shape cannot have it.
    pub(crate) fn problem(self, shape: &[usize]) -> Option<&'static str> {
        match self.scales {
            Scales::Blocks(0) | Scales::Tiles(0, _) | Scales::Tiles(_, 0) => {
                Some("whose blocks are empty; give them a size")
            }
            Scales::Tiles(..) if shape.len() != 2 => {
                Some("whose tiles need a matrix; scale it by blocks or rows")
            }
            _ => None,
        }
    }

    pub(crate) fn layout(self, shape: &[usize]) -> Layout {
        let product = |dims: &[usize]| dims.iter().fold(1, |len: usize, &dim| len.saturating_mul(dim));
        let (numel, columns) = (product(shape), product(&shape[usize::from(shape.len() > 1)..]).max(1));
        let flat = |block: usize| Codec::new(self.code, block.min(numel).max(1));
        let (codec, across, down) = match self.scales {
            Scales::Blocks(block) => (flat(block), 1, 1),
            Scales::Rows => (flat(columns), 1, 1),
            Scales::Tensor => (flat(TENSOR_BLOCK), 1, numel.div_ceil(TENSOR_BLOCK).max(1)),
            Scales::Tiles(rows, width) => {
                (flat(width).in_rows(columns), columns.div_ceil(width.max(1)), rows.clamp(1, numel.max(1)))
            }
        };
        Layout { codec, numel, across, down }
    }
}

/// An encoding applied to a shape. Its blocks form a grid, `across` to a line, in which each `down` lines are a *band*
/// whose columns share a scale.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub codec: Codec,
    numel: usize,
    pub across: usize,
    pub down: usize,
}

impl Layout {
    pub fn blocks(self) -> usize {
        self.codec.blocks(self.numel)
    }

    /// Whether blocks share scales, so that ranks may too.
    pub fn shares_scales(self) -> bool {
        self.down > 1
    }

    pub fn elements(self, blocks: &Range<usize>) -> Range<usize> {
        self.codec.start(blocks.start).min(self.numel)..self.codec.start(blocks.end).min(self.numel)
    }

    /// The place of a block's scale among those that a file lists.
    pub fn scale_of(self, block: usize) -> usize {
        block / self.across / self.down * self.across + block % self.across
    }

    /// The bands that hold some of `blocks`.
    pub fn bands(self, blocks: &Range<usize>) -> Range<usize> {
        let band = self.across * self.down;
        blocks.start / band..if blocks.is_empty() { blocks.start / band } else { blocks.end.div_ceil(band) }
    }

    /// The scales of those bands.
    pub fn scales(self, blocks: &Range<usize>) -> Range<usize> {
        let bands = self.bands(blocks);
        bands.start * self.across..bands.end * self.across
    }
}

/// Such as `nf4/64`, `fp8/tensor`, `fp8/rows` or `fp8/128x128`. Checkpoints hold this text.
impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/", self.code.name())?;
        match self.scales {
            Scales::Blocks(block) => write!(f, "{block}"),
            Scales::Tensor => f.write_str("tensor"),
            Scales::Rows => f.write_str("rows"),
            Scales::Tiles(rows, columns) => write!(f, "{rows}x{columns}"),
        }
    }
}

impl FromStr for Encoding {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (code, scales) = text.split_once('/')?;
            let scales = match (scales, scales.split_once('x')) {
                ("tensor", _) => Scales::Tensor,
                ("rows", _) => Scales::Rows,
                (_, Some((rows, columns))) => Scales::Tiles(rows.parse().ok()?, columns.parse().ok()?),
                (block, None) => Scales::Blocks(block.parse().ok()?),
            };
            Some(Self::new(*Code::ALL.iter().find(|known| known.name() == code)?, scales))
        };
        parse().ok_or_else(|| format!("`{text}` is not an encoding such as nf4/64, fp8/rows or fp8/128x128"))
    }
}
