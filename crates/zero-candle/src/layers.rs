//! Layers over [`crate::ops`], with PyTorch's weight names, shapes and initial values.
//!
//! A constructor only asks its `VarBuilder` for the weights, so they may be sharded and absent until a unit runs.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//! use zero_candle::layers::Linear;
//!
//! let weights = VarMap::new();
//! let vb = VarBuilder::from_varmap(&weights, DType::BF16, &Device::Cpu);
//! let layer = Linear::new(16, 4, vb.pp("fc"))?;
//! assert_eq!(layer.forward(&Tensor::ones((3, 16), DType::BF16, &Device::Cpu)?)?.dims(), [3, 4]);
//! # Ok::<(), candle_core::Error>(())
//! ```

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use crate::ops;

/// A weight whose first dimension is the outputs and, if asked for, a bias, both uniform in `±1/sqrt(fan-in)`.
fn affine(dims: &[usize], bias: bool, vb: &VarBuilder<'_>) -> Result<(Tensor, Option<Tensor>)> {
    if dims.contains(&0) {
        bail!("layer `{}`: its weight would have shape {dims:?}; every size must be at least 1", vb.prefix());
    }
    let bound = (dims[1..].iter().product::<usize>() as f64).sqrt().recip();
    let init = Init::Uniform { lo: -bound, up: bound };
    let weight = vb.get_with_hints(dims, "weight", init)?;
    Ok((weight, bias.then(|| vb.get_with_hints(dims[0], "bias", init)).transpose()?))
}

/// `torch.nn.Linear`, by [`ops::linear`].
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    /// With a bias.
    ///
    /// # Errors
    /// If a size is zero, or `vb` cannot supply the weights.
    pub fn new(in_features: usize, out_features: usize, vb: VarBuilder<'_>) -> Result<Self> {
        affine(&[out_features, in_features], true, &vb).map(|(weight, bias)| Self { weight, bias })
    }

    /// Without a bias.
    ///
    /// # Errors
    /// If a size is zero, or `vb` cannot supply the weight.
    pub fn no_bias(in_features: usize, out_features: usize, vb: VarBuilder<'_>) -> Result<Self> {
        affine(&[out_features, in_features], false, &vb).map(|(weight, bias)| Self { weight, bias })
    }

    /// The weight, `[out_features, in_features]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::linear(x, &self.weight, self.bias(), None)
    }
}

/// `torch.nn.Conv2d` with a square kernel, by [`ops::conv2d`].
#[derive(Clone, Debug)]
pub struct Conv2d {
    weight: Tensor,
    bias: Option<Tensor>,
    stride: usize,
    padding: usize,
}

impl Conv2d {
    /// With a bias, a stride of 1 and no padding.
    ///
    /// # Errors
    /// If a size is zero, or `vb` cannot supply the weights.
    pub fn new(in_channels: usize, out_channels: usize, kernel: usize, vb: VarBuilder<'_>) -> Result<Self> {
        Self::build([out_channels, in_channels, kernel, kernel], true, &vb)
    }

    /// Like [`Conv2d::new`], without a bias.
    ///
    /// # Errors
    /// If a size is zero, or `vb` cannot supply the weight.
    pub fn no_bias(
        in_channels: usize,
        out_channels: usize,
        kernel: usize,
        vb: VarBuilder<'_>,
    ) -> Result<Self> {
        Self::build([out_channels, in_channels, kernel, kernel], false, &vb)
    }

    fn build(dims: [usize; 4], bias: bool, vb: &VarBuilder<'_>) -> Result<Self> {
        affine(&dims, bias, vb).map(|(weight, bias)| Self { weight, bias, stride: 1, padding: 0 })
    }

    /// Sets the distance between patches.
    #[must_use]
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Sets the zeros added on every side.
    #[must_use]
    pub fn padding(self, padding: usize) -> Self {
        Self { padding, ..self }
    }
}

impl Module for Conv2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::conv2d(x, &self.weight, self.bias.as_ref(), self.stride, self.padding)
    }
}

/// `torch.nn.LayerNorm` over the last dimension, by [`ops::layer_norm`].
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    eps: f64,
}

impl LayerNorm {
    /// The weight starts as ones, and the bias as zeros. PyTorch's `eps` is 1e-5.
    ///
    /// # Errors
    /// If `vb` cannot supply the weights.
    pub fn new(width: usize, eps: f64, vb: VarBuilder<'_>) -> Result<Self> {
        let weight = vb.get_with_hints(width, "weight", Init::Const(1.0))?;
        Ok(Self { weight, bias: vb.get_with_hints(width, "bias", Init::Const(0.0))?, eps })
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::layer_norm(x, &self.weight, Some(&self.bias), self.eps)
    }
}

/// `torch.nn.RMSNorm` over the last dimension, by [`ops::rms_norm`].
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Tensor,
    eps: f64,
}

impl RmsNorm {
    /// The weight starts as ones.
    ///
    /// # Errors
    /// If `vb` cannot supply the weight.
    pub fn new(width: usize, eps: f64, vb: VarBuilder<'_>) -> Result<Self> {
        Ok(Self { weight: vb.get_with_hints(width, "weight", Init::Const(1.0))?, eps })
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::rms_norm(x, &self.weight, self.eps)
    }
}

/// `torch.nn.Embedding`, by [`ops::embedding`].
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Tensor,
}

impl Embedding {
    /// The table starts as standard normal.
    ///
    /// # Errors
    /// If `vb` cannot supply the table.
    pub fn new(count: usize, width: usize, vb: VarBuilder<'_>) -> Result<Self> {
        Ok(Self {
            weight: vb.get_with_hints((count, width), "weight", Init::Randn { mean: 0.0, stdev: 1.0 })?,
        })
    }

    /// The table, `[count, width]`, which a tied head passes to [`ops::cross_entropy`].
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        ops::embedding(&self.weight, ids)
    }
}
