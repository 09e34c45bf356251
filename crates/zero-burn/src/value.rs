//! Tensors of any rank and kind under one type.

use std::any::Any;
use std::fmt;

use burn::tensor::kind::{Autodiff, Basic};
use burn::tensor::{Bool, DType, Int, Shape, Tensor};

use crate::{Error, Result};

/// A burn tensor of any rank and kind, as it goes into a micro-batch and from one unit to the next.
///
/// Make one with `into`, and take the tensor back with [`float`](Self::float), [`int`](Self::int) or
/// [`bool`](Self::bool). It is cheap to clone, and gradients flow through both conversions.
///
/// ```
/// use burn::prelude::{Device, Int, Tensor};
///
/// let tokens = zero_burn::Value::from(Tensor::<2, Int>::zeros([4, 16], &Device::flex()));
/// assert_eq!(tokens.int::<2>()?.dims(), [4, 16]);
/// assert!(tokens.float::<2>().is_err() && tokens.int::<3>().is_err());
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Value {
    pub(crate) flat: Flat,
    pub(crate) shape: Vec<usize>,
    /// Whether a backward pass wants its gradient. `None` in one that the user's code has just made.
    pub(crate) differentiable: Option<bool>,
}

/// The elements in row-major order. That is how they arrive from another stage, so a unit sees the same strides,
/// and rounds alike, wherever the model is cut.
#[derive(Clone)]
pub(crate) enum Flat {
    Float(Tensor<1>),
    Int(Tensor<1, Int>),
    Bool(Tensor<1, Bool>),
}

/// Evaluates an expression on the tensor of whichever kind.
macro_rules! any_kind {
    ($flat:expr, $tensor:ident => $body:expr) => {
        match $flat {
            $crate::value::Flat::Float($tensor) => $body,
            $crate::value::Flat::Int($tensor) => $body,
            $crate::value::Flat::Bool($tensor) => $body,
        }
    };
}
pub(crate) use any_kind;

impl<K: Basic + 'static> From<Tensor<1, K>> for Flat {
    fn from(tensor: Tensor<1, K>) -> Self {
        let any: &dyn Any = &tensor;
        let float = any.downcast_ref().cloned().map(Self::Float);
        let int = || any.downcast_ref().cloned().map(Self::Int);
        let bool = || any.downcast_ref().cloned().map(Self::Bool);
        float.or_else(int).or_else(bool).expect("burn seals its kinds at three")
    }
}

impl<const D: usize, K: Autodiff + 'static> From<Tensor<D, K>> for Value {
    fn from(tensor: Tensor<D, K>) -> Self {
        let shape = tensor.dims().to_vec();
        let flat: Tensor<1, K> = reshape(tensor, &[shape.iter().product()]);
        Self { flat: flat.into(), shape, differentiable: None }
    }
}

/// burn's own reads a zero as "keep this dimension".
fn reshape<const FROM: usize, const TO: usize, K: Basic>(
    tensor: Tensor<FROM, K>,
    shape: &[usize],
) -> Tensor<TO, K> {
    if shape.contains(&0) {
        Tensor::empty(Shape::from(shape), (&tensor.device(), tensor.dtype()))
    } else {
        tensor.reshape(Shape::from(shape))
    }
}

impl Value {
    /// The floating-point tensor.
    ///
    /// # Errors
    /// If it has another rank or kind.
    pub fn float<const D: usize>(&self) -> Result<Tensor<D>> {
        self.tensor()
    }

    /// The integer tensor.
    ///
    /// # Errors
    /// If it has another rank or kind.
    pub fn int<const D: usize>(&self) -> Result<Tensor<D, Int>> {
        self.tensor()
    }

    /// The boolean tensor.
    ///
    /// # Errors
    /// If it has another rank or kind.
    pub fn bool<const D: usize>(&self) -> Result<Tensor<D, Bool>> {
        self.tensor()
    }

    /// The dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        any_kind!(&self.flat, tensor => tensor.dtype())
    }

    pub(crate) fn tensor<const D: usize, K: Basic + 'static>(&self) -> Result<Tensor<D, K>> {
        let any: &dyn Any = any_kind!(&self.flat, tensor => tensor);
        match any.downcast_ref::<Tensor<1, K>>() {
            Some(flat) if self.shape.len() == D => Ok(reshape(flat.clone(), &self.shape)),
            _ => Err(Error::Mismatch {
                rank: D,
                kind: K::name(),
                dtype: self.dtype(),
                shape: self.shape.clone(),
            }),
        }
    }

    /// The same elements outside autodiff, where they keep no graph alive.
    pub(crate) fn plain(&self) -> Self {
        self.with(any_kind!(&self.flat, tensor => tensor.clone().without_autodiff().into()))
    }

    /// The same elements under autodiff, which is how burn's layers recognise training, but in no graph.
    pub(crate) fn training(&self) -> Self {
        self.with(any_kind!(&self.flat, tensor => tensor.clone().without_autodiff().autodiff().into()))
    }

    /// Other elements in this one's shape.
    pub(crate) fn with(&self, flat: Flat) -> Self {
        Self { flat, shape: self.shape.clone(), differentiable: self.differentiable }
    }

    /// The elements, if they are in a graph.
    pub(crate) fn tracked(&self) -> Option<&Tensor<1>> {
        match &self.flat {
            Flat::Float(tensor) if tensor.is_tracked() => Some(tensor),
            _ => None,
        }
    }

    pub(crate) fn is_differentiable(&self) -> bool {
        self.differentiable == Some(true)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of shape {:?}", self.dtype(), self.shape)
    }
}
