//! The reference: one burn module in one graph, with AdamW written from its formula.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Gradients, Tensor};

use crate::{Weights, numbers};

pub const LR: f32 = 0.01;
/// Large, so that a gradient which is only rounding, as that of attention's key bias, moves no weight.
pub const EPS: f32 = 1e-3;
pub const DECAY: f32 = 0.1;

#[derive(Default)]
pub struct AdamW {
    steps: i32,
    moments: HashMap<ParamId, (Tensor<1>, Tensor<1>)>,
    gradients: Option<Gradients>,
    squares: f32,
}

impl AdamW {
    /// The next model, and the norm of the gradient.
    pub fn step<M: Module>(&mut self, model: M, loss: &Tensor<1>) -> (M, f32) {
        (self.steps, self.gradients, self.squares) = (self.steps + 1, Some(loss.backward()), 0.0);
        (model.map(self), self.squares.sqrt())
    }
}

impl ModuleMapper for AdamW {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(gradient) = param.base().grad(self.gradients.as_ref().unwrap()) else { return param };
        let gradient: Tensor<1> = gradient.reshape([-1]);
        self.squares += numbers(gradient.clone().square().sum())[0];
        let zeros = || (gradient.zeros_like(), gradient.zeros_like());
        let (mean, variance) = self.moments.remove(&param.id).unwrap_or_else(zeros);
        let (mean, variance) =
            (mean * 0.9 + gradient.clone() * 0.1, variance * 0.999 + gradient.square() * 0.001);
        self.moments.insert(param.id, (mean.clone(), variance.clone()));
        let unbiased = |moment: Tensor<1>, beta: f64| moment / (1.0 - beta.powi(self.steps));
        let update = unbiased(mean, 0.9) / (unbiased(variance, 0.999).sqrt() + EPS);
        param.map(|weight| {
            let update = update.reshape(weight.shape());
            (weight.without_autodiff() * (1.0 - LR * DECAY) - update * LR).autodiff().require_grad()
        })
    }
}

/// A module's floating-point parameters, by their paths.
pub fn weights(module: &impl Module) -> Weights {
    #[derive(Default)]
    struct Collect(Vec<String>, Weights);

    impl ModuleVisitor for Collect {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.0.push(name.to_owned());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.pop();
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.insert(self.0.join("."), numbers(param.base()));
        }
    }

    let mut collect = Collect::default();
    module.visit(&mut collect);
    collect.1
}
