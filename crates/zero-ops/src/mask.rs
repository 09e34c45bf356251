//! Dropout's mask, which follows from a seed, so that a recomputed forward repeats it on any device.

/// Which elements dropout keeps.
///
/// The elements, in row-major order, form rows of [`Mask::WIDTH`]. Each row and each column has two random
/// keys, and an element draws the low bits of `(r₀ + c₀)(r₁ + c₁)`. A framework with no shifts or exclusive-or
/// can compute this in 64-bit integers without overflow.
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    p: f64,
    seed: u64,
}

impl Mask {
    /// The elements in a row.
    pub const WIDTH: usize = 1024;
    /// Keys and draws lie below this.
    pub const RANGE: u32 = 1 << 30;

    /// Drops each element with probability `p`. `None` if that is not from 0 to 1.
    pub fn new(p: f64, seed: u64) -> Option<Self> {
        (0.0..=1.0).contains(&p).then_some(Self { p, seed: mix(seed) })
    }

    /// The mixed seed, from which the keys follow.
    pub fn seed(self) -> u64 {
        self.seed
    }

    /// The smallest draw that is kept.
    pub fn threshold(self) -> u32 {
        (self.p * f64::from(Self::RANGE)) as u32
    }

    /// What kept elements are multiplied by.
    pub fn factor(self) -> f32 {
        if self.p < 1.0 { (1.0 - self.p).recip() as f32 } else { 0.0 }
    }

    /// A row's two keys.
    pub fn row_keys(self, row: usize) -> [u32; 2] {
        self.keys(Self::WIDTH + row)
    }

    /// Every column's first key, and every column's second.
    pub fn column_keys(self) -> [Vec<u32>; 2] {
        let keys: (Vec<_>, Vec<_>) =
            (0..Self::WIDTH).map(|column| <(u32, u32)>::from(self.keys(column))).unzip();
        keys.into()
    }

    #[inline(always)]
    pub(crate) fn draw(row: [u32; 2], column: [u32; 2]) -> u32 {
        row[0].wrapping_add(column[0]).wrapping_mul(row[1].wrapping_add(column[1])) % Self::RANGE
    }

    fn keys(self, index: usize) -> [u32; 2] {
        let bits = mix(self.seed.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        [bits as u32 % Self::RANGE, (bits >> 32) as u32 % Self::RANGE]
    }
}

/// SplitMix64's finaliser.
fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
