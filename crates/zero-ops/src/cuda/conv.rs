//! Two-dimensional convolution, as a linear layer over patches.

use bytemuck::{Pod, Zeroable};
use zero_kernels::DType;
use zero_kernels::cuda::THREADS;

use super::blas::{Matrix, Onto};
use super::check::Check;
use super::kernels::{Grid, launch};
use super::{Array, Kernels, Linear, Result, View};

/// PyTorch's `conv2d`.
#[derive(Clone, Copy, Debug)]
pub struct Conv<'a> {
    x: View<'a>,
    image: [usize; 4],
    weight: View<'a>,
    kernel: [usize; 3],
    bias: Option<View<'a>>,
    stride: usize,
    padding: usize,
}

/// `Geometry` in `conv.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Geometry {
    channels: u32,
    height: u32,
    width: u32,
    down: u32,
    across: u32,
    rows: u32,
    cols: u32,
    stride: u32,
    padding: u32,
}

impl Geometry {
    /// The patches in an image.
    fn patches(self) -> usize {
        self.rows as usize * self.cols as usize
    }

    /// The elements in a patch.
    fn taps(self) -> usize {
        self.channels as usize * self.down as usize * self.across as usize
    }
}

impl<'a> Conv<'a> {
    /// `image` is `x`'s shape, `[batch, channels, height, width]`. `kernel` is `[outputs, height, width]`, for a weight
    /// of `[outputs, channels, height, width]` in `x`'s dtype.
    pub fn new(x: View<'a>, image: [usize; 4], weight: View<'a>, kernel: [usize; 3]) -> Self {
        Self { x, image, weight, kernel, bias: None, stride: 1, padding: 0 }
    }

    /// With a bias of any float dtype.
    #[must_use]
    pub fn bias(self, bias: Option<View<'a>>) -> Self {
        Self { bias, ..self }
    }

    /// The pixels from one patch to the next. The default is 1.
    #[must_use]
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// The zeros added on every side. The default is none.
    #[must_use]
    pub fn padding(self, padding: usize) -> Self {
        Self { padding, ..self }
    }

    fn geometry(&self, check: Check<'_>) -> Result<Geometry> {
        let ([_, channels, height, width], [outputs, down, across]) = (self.image, self.kernel);
        check.shaped("x", self.x, &self.image)?;
        check.exactly("weight", self.weight, self.x.dtype(), &[outputs, channels, down, across])?;
        check.that(self.stride > 0, || "the stride must be at least 1".into())?;
        let (stride, padding) =
            (check.narrow("the stride", self.stride)?, check.narrow("the padding", self.padding)?);
        let steps = |size: usize, kernel: usize| {
            let padded = check.narrow("the padded image's side", size + 2 * self.padding)?;
            check.that(kernel <= padded as usize, || {
                format!("a kernel of {kernel} does not fit {padded} pixels")
            })?;
            Ok((padded - kernel as u32) / stride + 1)
        };
        let (rows, cols) = (steps(height, down)?, steps(width, across)?);
        let channels = check.narrow("the number of channels", channels)?;
        let [height, width, down, across] = [height, width, down, across].map(|size| size as u32);
        Ok(Geometry { channels, height, width, down, across, rows, cols, stride, padding })
    }
}

/// Each of these fails if lengths or dtypes do not fit, or the GPU does.
impl Kernels {
    /// The result, `[batch, outputs, rows, cols]`.
    pub fn conv2d(&self, op: &Conv<'_>) -> Result<Array> {
        let geometry = op.geometry(self.check("conv2d"))?;
        let patches = self.patches(op, geometry)?;
        let (y, _) = self.linear(&Linear::new(patches.view(), op.weight, geometry.taps()).bias(op.bias))?;
        self.transpose(y.view(), geometry.patches(), op.kernel[0])
    }

    /// The gradients of `x`, the weight and the bias, where they are `wanted`.
    pub fn conv2d_backward(
        &self,
        op: &Conv<'_>,
        dy: View<'_>,
        wanted: [bool; 3],
    ) -> Result<[Option<Array>; 3]> {
        let (check, batch, outputs) = (self.check("conv2d_backward"), op.image[0], op.kernel[0]);
        let geometry = op.geometry(check)?;
        check.exactly("dy", dy, op.x.dtype(), &[batch, outputs, geometry.patches()])?;
        let dy = self.transpose(dy, outputs, geometry.patches())?;
        let dx = wanted[0].then(|| self.pixel_gradients(op, geometry, dy.view())).transpose()?;
        if !wanted[1] && !wanted[2] {
            return Ok([dx, None, None]);
        }
        let patches = self.patches(op, geometry)?;
        let layer = Linear::new(patches.view(), op.weight, geometry.taps()).bias(op.bias);
        let [_, d_weight, d_bias, ..] =
            self.linear_backward(&layer, None, dy.view(), [false, wanted[1], wanted[2], false, false])?;
        Ok([dx, d_weight, d_bias])
    }

    fn patches(&self, op: &Conv<'_>, geometry: Geometry) -> Result<Array> {
        let patches = self.unwritten(op.x.dtype(), &[op.image[0], geometry.patches(), geometry.taps()])?;
        let grid = Grid::of(patches.len().div_ceil(THREADS as usize));
        // SAFETY: the geometry was checked against `x`, and the patches were made for it.
        unsafe {
            launch!(self, "conv_patches", grid, op.x.operand(), patches.operand(), patches.len(), geometry)
        }?;
        Ok(patches)
    }

    /// The patches' gradients stay fp32, since each pixel sums several.
    fn pixel_gradients(&self, op: &Conv<'_>, geometry: Geometry, dy: View<'_>) -> Result<Array> {
        let (dy, weight) = (Matrix::new(dy, op.kernel[0]), Matrix::new(op.weight, geometry.taps()));
        let d_patches = self.unwritten(DType::F32, &[dy.rows, weight.cols])?;
        let dx = self.unwritten(op.x.dtype(), &op.image)?;
        let grid = Grid::of(dx.len().div_ceil(THREADS as usize));
        // SAFETY: the geometry was checked against the views, and both arrays were made for it.
        unsafe {
            self.blas.product(1.0, dy, weight, Onto::Nothing, Matrix::new(d_patches.view(), weight.cols))?;
            launch!(self, "conv_pixels", grid, d_patches.address(), dx.operand(), dx.len(), geometry)?;
        }
        Ok(dx)
    }
}
