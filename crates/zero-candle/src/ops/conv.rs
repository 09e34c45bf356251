//! Two-dimensional convolution. Without a kernel of its own, it is a linear layer over patches.

use candle_core::{DType, Result, Tensor, bail};

use super::check::Check;
use super::graph::{Argument, Gradients, Term, record, record_empty};
use super::linear::Linear;
use super::route::{Route, on};

/// PyTorch's `conv2d`: `x` is `[batch, in, height, width]`, `weight` is `[out, in, kernel height, kernel width]`,
/// and `padding` zeros are added on every side.
///
/// # Errors
/// If shapes, dtypes or devices do not match, the stride is zero, or the kernel is larger than the padded image.
pub fn conv2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    stride: usize,
    padding: usize,
) -> Result<Tensor> {
    let check = Check::new("conv2d", "x", x)?;
    check.alike("weight", weight)?;
    let (
        &[batch, channels, height @ (1..), width @ (1..)],
        &[out @ (1..), inputs @ (1..), down @ (1..), across @ (1..)],
    ) = (x.dims(), weight.dims())
    else {
        bail!(
            "conv2d: `x` has shape {:?} and `weight` {:?}, but they must be [batch, in, height, width] and \
             [out, in, height, width], with only the batch empty",
            x.dims(),
            weight.dims()
        );
    };
    if channels != inputs {
        bail!(
            "conv2d: `x` has {channels} channels, but `weight` of shape {:?} needs {inputs}",
            weight.dims()
        );
    }
    bias.map(|bias| check.shaped("bias", bias, &[out])).transpose()?;
    if stride == 0 || padding > usize::from(u16::MAX) {
        bail!(
            "conv2d: stride {stride} with padding {padding}; the stride must be at least 1, the padding below 65536"
        );
    }
    let steps =
        |size: usize, kernel| (size + 2 * padding).checked_sub(kernel).map(|room: usize| room / stride + 1);
    let (Some(rows), Some(cols)) = (steps(height, down), steps(width, across)) else {
        bail!(
            "conv2d: a {down} x {across} kernel does not fit a {height} x {width} image with padding {padding}"
        );
    };
    let (arguments, dims) = ([Some(x), Some(weight), bias], [batch, out, rows, cols]);
    if batch == 0 {
        return record_empty("conv2d", arguments, Tensor::zeros(&dims, x.dtype(), x.device())?);
    }

    let route = Route::of(x)?;
    let (x, weight, bias) = (Argument::new(x), Argument::new(weight), bias.map(Argument::new));
    let op = Convolution { x, weight, bias, stride, padding };
    #[cfg(feature = "candle-cuda")]
    if let Route::Cuda(gpu) = route {
        return record("conv2d", arguments, gpu.conv2d(&op, &dims)?, move |dy| gpu.conv2d_backward(&op, dy));
    }
    let pixel = |index: usize| {
        let (patch, tap) = (index / (down * across), index % (down * across));
        let row =
            (patch / cols * op.stride + tap / across).checked_sub(op.padding).filter(|&row| row < height);
        let col =
            (patch % cols * op.stride + tap % across).checked_sub(op.padding).filter(|&col| col < width);
        row.zip(col).map_or(height * width, |(row, col)| row * width + col) as i64
    };
    let pixels = Tensor::from_iter((0..rows * cols * down * across).map(pixel), op.x.device())?;
    let patches = Patches { route, op, pixels };
    let (y, _) = on!(patches.route, linear(&patches.as_linear(patches.op.x.dtype())?))?;
    let y = y.transpose(1, 2)?.contiguous()?.reshape(&dims)?;
    record("conv2d", arguments, y, move |dy| patches.backward(dy))
}

pub(super) struct Convolution {
    pub x: Argument,
    pub weight: Argument,
    pub bias: Option<Argument>,
    pub stride: usize,
    pub padding: usize,
}

#[cfg(feature = "candle-cuda")]
impl Convolution {
    /// Those of `x`, the weight and the bias that need a gradient.
    pub fn wanted(&self) -> [Option<&Tensor>; 3] {
        Argument::all_wanted([Some(&self.x), Some(&self.weight), self.bias.as_ref()])
    }
}

struct Patches {
    route: Route,
    op: Convolution,
    /// For each patch, the pixel under each tap of the kernel. One past the last pixel stands for padding.
    pixels: Tensor,
}

impl Patches {
    /// A layer in `dtype` whose input is `[batch, patches, taps * channels]`.
    fn as_linear(&self, dtype: DType) -> Result<Linear> {
        let channels_last =
            |tensor: &Tensor| tensor.flatten_from(2)?.transpose(1, 2)?.contiguous()?.to_dtype(dtype);
        let weight = channels_last(&self.op.weight)?.flatten_from(1)?;
        let patches = channels_last(&self.op.x)?
            .pad_with_zeros(1, 0, 1)?
            .contiguous()?
            .index_select(&self.pixels, 1)?;
        let patches = patches.reshape((self.op.x.dim(0)?, (), weight.dim(1)?))?;
        let (x, weight) = (self.op.x.with_value(patches), self.op.weight.with_value(weight));
        Ok(Linear { x, weight, bias: self.op.bias.clone(), adapter: None })
    }

    /// Works in fp32, since each pixel sums the gradients of all the patches that cover it.
    fn backward(&self, dy: &Tensor) -> Result<Gradients<3>> {
        let (batch, channels, height, width) = self.op.x.dims4()?;
        let dy = dy.flatten_from(2)?.transpose(1, 2)?.contiguous()?.to_dtype(DType::F32)?;
        let terms = self.as_linear(DType::F32)?.backward(&self.route, None, &dy)?;
        let [d_patches, d_weight, d_bias, ..] = terms.map(|term| term.map(Term::compute).transpose());
        let (d_patches, d_weight, d_bias) = (d_patches?, d_weight?, d_bias?);
        let like = |channels_last: Tensor, original: &Tensor| {
            channels_last.transpose(1, 2)?.contiguous()?.reshape(original.shape())?.to_dtype(original.dtype())
        };
        let dx = d_patches.map(|d_patches| {
            let padded = Tensor::zeros((batch, height * width + 1, channels), DType::F32, dy.device())?;
            let sums = padded.index_add(&self.pixels, &d_patches.reshape((batch, (), channels))?, 1)?;
            like(sums.narrow(1, 0, height * width)?, &self.op.x)
        });
        let d_weight =
            d_weight.map(|flat| like(flat.reshape((flat.dim(0)?, (), channels))?, &self.op.weight));
        Ok([dx.transpose()?, d_weight.transpose()?, d_bias])
    }
}
