//! A unit's own graph, and the backward pass through it.

use anyhow::{Result, ensure};
use burn::tensor::{FloatDType, Tensor};
use zero_partition::{GradSink, ParamId};

use crate::storage::{into_buffer, our_dtype};
use crate::value::{Flat, Value};

/// One unit's part of burn's graph.
#[derive(Debug)]
pub struct Tape {
    pub(crate) weights: Vec<(ParamId, Value)>,
    pub(crate) inputs: Vec<Value>,
    pub(crate) outputs: Vec<Value>,
}

/// A value as a training pass takes it: the start of a new graph if its gradient is `wanted`, else a constant.
pub(crate) fn leaf(value: &Value, wanted: bool) -> Value {
    let value = value.training();
    match &value.flat {
        Flat::Float(tensor) if wanted => value.with(Flat::Float(tensor.clone().require_grad())),
        _ => value,
    }
}

impl Tape {
    pub(crate) fn backward(
        self,
        gradients: Vec<Option<Value>>,
        sink: &mut GradSink,
    ) -> Result<Vec<Option<Value>>> {
        // burn starts a backward pass only from ones. Under this sum, each output gets exactly its gradient.
        let mut root: Option<Tensor<1>> = None;
        for (index, (output, gradient)) in self.outputs.into_iter().zip(gradients).enumerate() {
            let (Some(tracked), Some(gradient)) = (output.tracked(), gradient) else { continue };
            let (fits, gradient) = (
                (gradient.shape(), gradient.dtype()) == (output.shape(), output.dtype()),
                gradient.training(),
            );
            ensure!(fits, "output {index} is {output:?}, but its gradient is {gradient:?}; make them match");
            let Flat::Float(gradient) = gradient.flat else { continue };
            let term = (tracked.clone() * gradient).sum().cast(FloatDType::F32);
            root = Some(root.into_iter().fold(term, Tensor::add));
        }
        let Some(root) = root else { return Ok(Vec::new()) };
        let mut store = root.backward();
        let mut gradient_of = |leaf: &Value| {
            let gradient = Flat::Float(leaf.tracked()?.grad_remove(&mut store)?);
            Some(Value { differentiable: Some(false), ..leaf.with(gradient) })
        };
        for (id, weight) in &self.weights {
            if let Some(gradient) = gradient_of(weight) {
                sink.put(*id, into_buffer(gradient, our_dtype(weight.dtype())?)?);
            }
        }
        Ok(self.inputs.iter().map(gradient_of).collect())
    }
}
