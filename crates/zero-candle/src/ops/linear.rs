//! Linear layers, with LoRA.

use candle_core::{Result, Tensor, bail};
use zero_ops::Mask;

use super::check::Check;
use super::dropout::mask;
use super::graph::{Argument, Term, record_empty, record_terms};
use super::route::{Route, on};

/// A low-rank adapter: it adds `scale * b(a(x))` to a [`linear`] layer's output.
#[derive(Clone, Copy, Debug)]
pub struct Lora<'a> {
    a: &'a Tensor,
    b: &'a Tensor,
    scale: f64,
    dropout: (f64, u64),
}

impl<'a> Lora<'a> {
    /// `a` is `[rank, in]` and `b` is `[out, rank]`, in any float dtype. PEFT's `scale` is `alpha / rank`.
    pub fn new(a: &'a Tensor, b: &'a Tensor, scale: impl Into<f64>) -> Self {
        Self { a, b, scale: scale.into(), dropout: (0.0, 0) }
    }

    /// Applies [`dropout`](super::dropout()) to the adapter's input, and not to the base layer's.
    #[must_use]
    pub fn dropout(self, p: impl Into<f64>, seed: u64) -> Self {
        Self { dropout: (p.into(), seed), ..self }
    }
}

pub(super) struct Linear {
    pub x: Argument,
    pub weight: Argument,
    pub bias: Option<Argument>,
    pub adapter: Option<Adapter>,
}

pub(super) struct Adapter {
    pub a: Argument,
    pub b: Argument,
    pub scale: f32,
    pub mask: Option<Mask>,
}

/// Which of a layer's three matrices one is.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Weight,
    LoraA(Option<Mask>),
    LoraB,
}

impl Linear {
    /// Whether `x`, the bias and the adapter's inner activations need a gradient.
    pub fn wanted(&self) -> [bool; 3] {
        let a = self.adapter.as_ref().map(|adapter| &adapter.a);
        [Some(&self.x), self.bias.as_ref(), a].map(|argument| argument.is_some_and(Argument::wanted))
    }

    /// The gradients of `x`, the weight, the bias, `a` and `b`. Those of the three matrices can wait.
    pub fn backward(&self, route: &Route, inner: Option<&Tensor>, dy: &Tensor) -> Result<[Option<Term>; 5]> {
        let [dx, d_bias, d_inner] = on!(*route, linear_backward_inputs(self, dy))?;
        let product = |role, matrix: &Argument, x: &Tensor, dy: &Tensor| {
            let (route, matrix) = (route.clone(), matrix.clone());
            matrix.wanted().then(|| {
                Term::later([x, dy], move |[x, dy]| on!(route, matrix_gradient(role, &matrix, x, dy)))
            })
        };
        let (mut d_a, mut d_b) = (None, None);
        if let Some(Adapter { a, b, mask, .. }) = &self.adapter {
            d_a = d_inner.and_then(|d_inner| product(Role::LoraA(*mask), a, &self.x, &d_inner));
            d_b = inner.and_then(|inner| product(Role::LoraB, b, inner, dy));
        }
        let d_weight = product(Role::Weight, &self.weight, &self.x, dy);
        Ok([dx.map(Term::Ready), d_weight, d_bias.map(Term::Ready), d_a, d_b])
    }

    pub fn output_dims(&self) -> Vec<usize> {
        [&self.x.dims()[..self.x.rank() - 1], &self.weight.dims()[..1]].concat()
    }
}

/// `x · weightᵀ + bias`, plus the adapter's output, for `x` of `[.., in]` and `weight` of `[out, in]`.
///
/// `x` and `weight` share a dtype, which the result has. The bias and the adapter may have others: the adapter
/// computes in fp32 from `x` widened, and the fp32 sum is rounded to `x`'s dtype.
///
/// # Errors
/// If shapes, dtypes or devices do not match, or the adapter's scale or dropout is out of range.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, lora: Option<Lora<'_>>) -> Result<Tensor> {
    let check = Check::new("linear", "x", x)?;
    let out = check.rows("weight", weight)?;
    check.alike("weight", weight)?;
    bias.map(|bias| check.shaped("bias", bias, &[out])).transpose()?;
    let adapter = lora.map(|Lora { a, b, scale, dropout: (p, seed) }| {
        check.shaped("lora b", b, &[out, check.rows("lora a", a)?])?;
        if !(scale as f32).is_finite() {
            bail!("linear: the LoRA scale is {scale}, but must be finite");
        }
        Ok(Adapter { a: Argument::new(a), b: Argument::new(b), scale: scale as f32, mask: mask(p, seed)? })
    });
    let op = Linear {
        x: Argument::new(x),
        weight: Argument::new(weight),
        bias: bias.map(Argument::new),
        adapter: adapter.transpose()?,
    };
    let arguments = [Some(x), Some(weight), bias, lora.map(|lora| lora.a), lora.map(|lora| lora.b)];
    if x.elem_count() == 0 {
        return record_empty("linear", arguments, Tensor::zeros(op.output_dims(), x.dtype(), x.device())?);
    }
    let route = Route::of(x)?;
    let (y, inner) = on!(route, linear(&op))?;
    record_terms("linear", &arguments, y, move |dy| op.backward(&route, inner.as_ref(), dy).map(Vec::from))
}
