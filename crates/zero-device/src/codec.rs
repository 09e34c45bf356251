//! Quantising and dequantising on a device: the jobs, and their checks.

use crate::jobs::{fp32, same_length, trainable};
use crate::{Codec, DType, Error, Result, View, ViewMut};

/// Values to quantise, for [`Device::encode`](crate::Device::encode).
///
/// ```
/// use zero_device::{Buffer, Code, Codec, DType, DecodeJob, Device, EncodeJob};
///
/// let (device, codec) = (Device::host(), Codec::new(Code::Int4, 128));
/// let values = Buffer::from_vec(vec![7.0f32, -3.2, 0.4]);
/// let (mut bytes, mut sum) = (device.zeros(DType::U8, codec.bytes(3))?, device.zeros(DType::F32, 3)?);
/// device.encode(vec![EncodeJob::new(codec, values.view(), bytes.view_mut())])?;
/// device.decode(vec![DecodeJob::sum(codec, vec![bytes.view(); 2], sum.view_mut(), true)])?;
/// assert_eq!(sum.to_vec::<f32>()?, [14.0, -6.0, 0.0]);
/// # Ok::<(), zero_device::Error>(())
/// ```
#[derive(Debug)]
pub struct EncodeJob<'a> {
    pub(crate) codec: Codec,
    pub(crate) from: View<'a>,
    pub(crate) magnitudes: Option<View<'a>>,
    pub(crate) to: ViewMut<'a>,
}

impl<'a> EncodeJob<'a> {
    /// Encodes `from`, of any trainable dtype, into [`Codec::bytes`] of u8 that start on a multiple of four. Each
    /// block is scaled by its largest magnitude. One that holds an infinity or a NaN decodes as not finite.
    pub fn new(codec: Codec, from: View<'a>, to: ViewMut<'a>) -> Self {
        Self { codec, from, magnitudes: None, to }
    }

    /// Gives the fp32 magnitude to scale each block by, where several blocks share a scale.
    #[must_use]
    pub fn with_magnitudes(self, magnitudes: View<'a>) -> Self {
        Self { magnitudes: Some(magnitudes), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        trainable(self.from.dtype())?;
        if let Some(magnitudes) = self.magnitudes {
            fp32(magnitudes.dtype())
                .and(same_length(self.codec.blocks(self.from.len()), magnitudes.len()))?;
        }
        encoded(self.codec, self.from.len(), self.to.as_view())
    }
}

/// Blocks to dequantise, for [`Device::decode`](crate::Device::decode). [`EncodeJob`] has an example.
#[derive(Debug)]
pub struct DecodeJob<'a> {
    pub(crate) codec: Codec,
    pub(crate) terms: Vec<View<'a>>,
    pub(crate) to: ViewMut<'a>,
    pub(crate) fresh: bool,
}

impl<'a> DecodeJob<'a> {
    /// Decodes `from` in fp32, and rounds it to `to`, of any trainable dtype.
    pub fn new(codec: Codec, from: View<'a>, to: ViewMut<'a>) -> Self {
        Self::sum(codec, vec![from], to, true)
    }

    /// Decodes each of `terms`, and adds them to `sum` in order and in fp32. With `fresh`, what it held is left out.
    pub fn sum(codec: Codec, terms: Vec<View<'a>>, sum: ViewMut<'a>, fresh: bool) -> Self {
        Self { codec, terms, to: sum, fresh }
    }

    pub(crate) fn check(&self) -> Result<()> {
        trainable(self.to.dtype())?;
        self.terms.iter().try_for_each(|&term| encoded(self.codec, self.to.len(), term))
    }
}

/// Checks that `bytes` can be the blocks of `len` elements.
fn encoded(codec: Codec, len: usize, bytes: View<'_>) -> Result<()> {
    match bytes.dtype() {
        DType::U8 if bytes.start.is_multiple_of(4) => same_length(codec.bytes(len), bytes.len()),
        DType::U8 => Err(Error::MisalignedBlocks { start: bytes.start }),
        found => Err(Error::WrongDType { wanted: DType::U8, found }),
    }
}
