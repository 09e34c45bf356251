//! A linear layer with its bias and its LoRA adapter.
//!
//! The bias and the adapter's term are written first, and cuBLAS adds the base product to them. So a small update is
//! rounded against its own size, or the bias's, and the sum only once. The adapter's products are `lora.cu`'s: they read and write
//! activations in their own dtype, and compute in fp32.

use zero_kernels::DType;
use zero_kernels::cuda::Operand;

use super::blas::{Matrix, Onto};
use super::check::Check;
use super::elementwise::Hash;
use super::kernels::{Grid, WARP_COLUMNS, WARPS, launch};
use super::matrix::SHORT;
use super::{Array, Kernels, Result, View};
use crate::Mask;

/// The ranks that a thread of `lora.cu` takes. Inner activations are padded to a multiple of it.
const RANKS: usize = 8;
/// The fewest rows in a band of an adapter's gradient. Shorter bands would write more than they read.
const BAND: usize = 128;

/// `x · weightᵀ + bias + scale * dropout(x) · aᵀ · bᵀ`.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    x: View<'a>,
    weight: View<'a>,
    inputs: usize,
    bias: Option<View<'a>>,
    adapter: Option<Adapter<'a>>,
}

#[derive(Clone, Copy, Debug)]
struct Adapter<'a> {
    a: View<'a>,
    b: View<'a>,
    scale: f32,
    mask: Option<Mask>,
}

struct Shape {
    rows: usize,
    outputs: usize,
    /// Zero without an adapter.
    rank: usize,
}

impl<'a> Linear<'a> {
    /// `x` is `[rows, inputs]` and `weight` is `[outputs, inputs]`. They share a dtype, which the result has.
    pub fn new(x: View<'a>, weight: View<'a>, inputs: usize) -> Self {
        Self { x, weight, inputs, bias: None, adapter: None }
    }

    /// With a bias of any float dtype.
    #[must_use]
    pub fn bias(self, bias: Option<View<'a>>) -> Self {
        Self { bias, ..self }
    }

    /// With an adapter of any float dtype: `a` is `[rank, inputs]` and `b` is `[outputs, rank]`.
    #[must_use]
    pub fn lora(self, a: View<'a>, b: View<'a>, scale: f32, mask: Option<Mask>) -> Self {
        Self { adapter: Some(Adapter { a, b, scale, mask }), ..self }
    }

    fn shape(&self, check: Check<'_>) -> Result<Shape> {
        let rows = check.rows("x", self.x, &[self.inputs])?;
        let outputs = check.rows("weight", self.weight, &[self.inputs])?;
        check.exactly("weight", self.weight, self.x.dtype(), &[outputs, self.inputs])?;
        self.bias.map(|bias| check.shaped("bias", bias, &[outputs])).transpose()?;
        let Some(Adapter { a, b, .. }) = self.adapter else { return Ok(Shape { rows, outputs, rank: 0 }) };
        let rank = check.rows("a", a, &[self.inputs])?;
        check.narrow("the rank", rank)?;
        check.shaped("b", b, &[outputs, rank])?;
        Ok(Shape { rows, outputs, rank })
    }
}

/// One of an adapter's matrices as `[rank, width]` in fp32.
#[derive(Clone, Copy)]
struct Factor<'a> {
    values: View<'a>,
    rank: usize,
}

impl Factor<'_> {
    fn width(self) -> usize {
        self.values.len() / self.rank
    }

    /// The last arguments that `lora.cu`'s kernels share: the rank, the padded rank, and whether quads are aligned.
    fn layout(self, wide: View<'_>) -> (u32, u32, u64) {
        let aligned = wide.has_whole_quads(self.width()) && self.values.has_whole_quads(self.width());
        (self.rank as u32, self.rank.next_multiple_of(RANKS) as u32, aligned.into())
    }
}

/// Both of an adapter's factors. `a` is used where it lies unless it needs widening.
struct Factors<'a> {
    adapter: Adapter<'a>,
    wide_a: Option<Array>,
    transposed_b: Array,
    rank: usize,
}

impl Factors<'_> {
    fn a(&self) -> Factor<'_> {
        Factor { values: self.wide_a.as_ref().map_or(self.adapter.a, Array::view), rank: self.rank }
    }

    fn b(&self) -> Factor<'_> {
        Factor { values: self.transposed_b.view(), rank: self.rank }
    }
}

impl Kernels {
    /// The output and, with an adapter, the inner activations that [`linear_backward`](Self::linear_backward) needs.
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, or the GPU fails.
    pub fn linear(&self, op: &Linear<'_>) -> Result<(Array, Option<Array>)> {
        let shape = op.shape(self.check("linear"))?;
        let factors = self.factors(op, &shape)?;
        let inner = factors
            .as_ref()
            .map(|f| self.project(op.x, f.a(), f.adapter.scale, f.adapter.mask))
            .transpose()?;
        let y = self.unwritten(op.x.dtype(), &[shape.rows, shape.outputs])?;
        let low_rank = inner.as_ref().map(Array::view).zip(factors.as_ref().map(Factors::b));
        let onto = self.expand(low_rank, None, op.bias, &y, shape.outputs)?;
        let (x, weight) = (Matrix::new(op.x, op.inputs), Matrix::new(op.weight, op.inputs));
        // SAFETY: the matrices are checked views, and `y` is new.
        unsafe { self.blas.product(1.0, x, weight.t(), onto, Matrix::new(y.view(), shape.outputs)) }?;
        Ok((y, inner))
    }

    /// The gradients of `x`, the weight, the bias, `a` and `b`, where they are `wanted`, each in its own dtype.
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, `b`'s gradient is wanted without `inner`, or the GPU fails.
    pub fn linear_backward(
        &self,
        op: &Linear<'_>,
        inner: Option<View<'_>>,
        dy: View<'_>,
        wanted: [bool; 5],
    ) -> Result<[Option<Array>; 5]> {
        let (check, inputs) = (self.check("linear_backward"), op.inputs);
        let Shape { outputs, rank, .. } = op.shape(check)?;
        let [dx, d_bias, d_inner] = self.linear_backward_inputs(op, dy, [wanted[0], wanted[2], wanted[3]])?;
        let d_weight = wanted[1].then(|| self.weight_gradient(op.x, dy, [outputs, inputs])).transpose()?;
        let (mut d_a, mut d_b) = (None, None);
        if let Some(Adapter { a, b, mask, .. }) = op.adapter {
            if let Some(d_inner) = d_inner {
                d_a = Some(self.lora_a_gradient(op.x, mask, d_inner.view(), [rank, inputs], a.dtype())?);
            }
            check.that(inner.is_some() || !wanted[4], || {
                "the gradient of `b` needs the `inner` that `linear` returned".into()
            })?;
            if let Some(inner) = inner.filter(|_| wanted[4]) {
                d_b = Some(self.lora_b_gradient(inner, dy, [outputs, rank], b.dtype())?);
            }
        }
        Ok([dx, d_weight, d_bias, d_a, d_b])
    }

    /// The part of [`linear_backward`](Self::linear_backward) that reads the layer's parameters: the gradients of `x`,
    /// the bias and the adapter's inner activations, where they are `wanted`.
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, or the GPU fails.
    pub fn linear_backward_inputs(
        &self,
        op: &Linear<'_>,
        dy: View<'_>,
        [x_wanted, bias_wanted, inner_wanted]: [bool; 3],
    ) -> Result<[Option<Array>; 3]> {
        let check = self.check("linear_backward");
        let shape @ Shape { rows, outputs, .. } = &op.shape(check)?;
        let (rows, outputs, dtype) = (*rows, *outputs, op.x.dtype());
        check.exactly("dy", dy, dtype, &[rows, outputs])?;
        let factors = if x_wanted || inner_wanted { self.factors(op, shape)? } else { None };
        let d_inner = factors.as_ref().map(|f| self.project(dy, f.b(), f.adapter.scale, None)).transpose()?;
        let dx = x_wanted.then(|| -> Result<Array> {
            let dx = self.unwritten(dtype, &[rows, op.inputs])?;
            let low_rank = d_inner.as_ref().map(Array::view).zip(factors.as_ref().map(Factors::a));
            let mask = op.adapter.and_then(|adapter| adapter.mask);
            let onto = self.expand(low_rank, mask, None, &dx, op.inputs)?;
            let (dy, weight) = (Matrix::new(dy, outputs), Matrix::new(op.weight, op.inputs));
            // SAFETY: the matrices are checked views, and `dx` is new.
            unsafe { self.blas.product(1.0, dy, weight, onto, Matrix::new(dx.view(), op.inputs)) }?;
            Ok(dx)
        });
        let d_bias =
            op.bias.filter(|_| bias_wanted).map(|bias| self.column_sums(dy, outputs, None, bias.dtype()));
        Ok([dx.transpose()?, d_bias.transpose()?, d_inner.filter(|_| inner_wanted)])
    }

    /// The gradient of a linear layer's weight, which is `[outputs, inputs]` in `x`'s dtype. Like the two that follow,
    /// it reads no parameter, so it can wait.
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, or the GPU fails.
    pub fn weight_gradient(&self, x: View<'_>, dy: View<'_>, [outputs, inputs]: [usize; 2]) -> Result<Array> {
        let check = self.check("weight_gradient");
        check.exactly("dy", dy, x.dtype(), &[check.rows("x", x, &[inputs])?, outputs])?;
        let gradient = self.unwritten(x.dtype(), &[outputs, inputs])?;
        let (dy, x) = (Matrix::new(dy, outputs), Matrix::new(x, inputs));
        // SAFETY: the matrices are checked views, and `gradient` is new.
        unsafe { self.blas.product(1.0, dy.t(), x, Onto::Nothing, Matrix::new(gradient.view(), inputs)) }?;
        Ok(gradient)
    }

    /// The gradient of an adapter's `a`, from that of its inner activations.
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, or the GPU fails.
    pub fn lora_a_gradient(
        &self,
        x: View<'_>,
        mask: Option<Mask>,
        d_inner: View<'_>,
        [rank, inputs]: [usize; 2],
        dtype: DType,
    ) -> Result<Array> {
        self.factor_gradient(d_inner, x, [rank, inputs], mask, false, dtype)
    }

    /// The gradient of an adapter's `b`, from the inner activations that [`linear`](Self::linear) returned.
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, or the GPU fails.
    pub fn lora_b_gradient(
        &self,
        inner: View<'_>,
        dy: View<'_>,
        [outputs, rank]: [usize; 2],
        dtype: DType,
    ) -> Result<Array> {
        self.factor_gradient(inner, dy, [rank, outputs], None, true, dtype)
    }

    fn factors<'a>(&self, op: &Linear<'a>, shape: &Shape) -> Result<Option<Factors<'a>>> {
        let Some(adapter @ Adapter { a, b, .. }) = op.adapter else { return Ok(None) };
        let wide_a = (a.dtype() != DType::F32).then(|| self.cast(a, DType::F32)).transpose()?;
        let transposed_b = self.transpose_to(b, shape.outputs, shape.rank, DType::F32)?;
        Ok(Some(Factors { adapter, wide_a, transposed_b, rank: shape.rank }))
    }

    /// `scale * dropout(wide) · factorᵀ`, padded.
    fn project(&self, wide: View<'_>, factor: Factor<'_>, scale: f32, mask: Option<Mask>) -> Result<Array> {
        const WARP_ROWS: usize = 8;
        let (width, (rank, padded, aligned)) = (factor.width(), factor.layout(wide));
        let rows = wide.len() / width;
        let inner = self.unwritten(DType::F32, &[rows, padded as usize])?;
        let grid = Grid::of(rows.div_ceil(WARPS * WARP_ROWS) * factor.rank.div_ceil(RANKS));
        let (x, factor, to, mask) = (wide.operand(), factor.values.address, inner.address(), Hash::of(mask));
        // SAFETY: `Linear::shape` checked the rows against the factor's width, and `inner` has as many.
        unsafe {
            launch!(
                self,
                "lora_project",
                grid,
                x,
                factor,
                to,
                rows,
                width,
                rank,
                padded,
                aligned,
                scale,
                mask
            )
        }?;
        Ok(inner)
    }

    /// Writes `dropout(inner · factor) + bias` to `y` if there is either, and says whether it did.
    fn expand(
        &self,
        low_rank: Option<(View<'_>, Factor<'_>)>,
        mask: Option<Mask>,
        bias: Option<View<'_>>,
        y: &Array,
        width: usize,
    ) -> Result<Onto> {
        const WARP_ROWS: usize = 16;
        let (inner, factor, (rank, padded, aligned)) = match low_rank {
            Some((inner, factor)) => (inner.address, factor.values.address, factor.layout(y.view())),
            None if bias.is_some() => (0, 0, (0, 0, y.view().has_whole_quads(width).into())),
            None => return Ok(Onto::Nothing),
        };
        let rows = y.len() / width;
        let grid = Grid::of(rows.div_ceil(WARPS * WARP_ROWS) * width.div_ceil(WARP_COLUMNS));
        let (bias, y, mask) = (bias.map_or(Operand::NONE, View::operand), y.operand(), Hash::of(mask));
        // SAFETY: `inner` is what `project` made for these rows, and `Linear::shape` checked the widths.
        unsafe {
            launch!(
                self,
                "lora_expand",
                grid,
                inner,
                factor,
                bias,
                y,
                rows,
                width,
                rank,
                padded,
                aligned,
                mask
            )
        }?;
        Ok(Onto::Output)
    }

    /// `innerᵀ · dropout(wide)` as `[rank, width]`, or its transpose.
    fn factor_gradient(
        &self,
        inner: View<'_>,
        wide: View<'_>,
        [rank, width]: [usize; 2],
        mask: Option<Mask>,
        transposed: bool,
        dtype: DType,
    ) -> Result<Array> {
        let check = self.check("lora_gradient");
        check.float_dtype(dtype)?;
        check.narrow("the rank", rank)?;
        let (rows, padded) = (check.rows("the activations", wide, &[width])?, rank.next_multiple_of(RANKS));
        check.exactly("inner", inner, DType::F32, &[rows, padded])?;
        check.that(inner.has_whole_quads(RANKS), || "`inner` does not start on 16 bytes".into())?;
        let (len, band) = (rank * width, rows.div_ceil(SHORT).max(BAND));
        let bands = self.unwritten(DType::F32, &[rows.div_ceil(band), len])?;
        let across = width.div_ceil(WARPS * WARP_COLUMNS) * rank.div_ceil(RANKS);
        let (rank, padded, aligned) = (rank as u32, padded as u32, u64::from(wide.has_whole_quads(width)));
        let (grid, transposed, mask) =
            (Grid::matrix(across, rows.div_ceil(band)), u64::from(transposed), Hash::of(mask));
        let (inner, x, to) = (inner.address, wide.operand(), bands.address());
        // SAFETY: `inner` is padded and has `wide`'s rows, and `bands` has a factor for each row of the grid.
        unsafe {
            launch!(
                self,
                "lora_gradient",
                grid,
                inner,
                x,
                to,
                rows,
                width,
                rank,
                padded,
                aligned,
                band,
                transposed,
                mask
            )
        }?;
        if rows <= band && dtype == DType::F32 {
            return Ok(bands);
        }
        self.column_sums(bands.view(), len, None, dtype)
    }
}
