//! Finding, reading and replacing the parameters of any burn module, without running its lazy initialisers.
//!
//! Values go in and out as the module computes with them. burn's load and save mappers, which turn a column-major
//! `Linear`'s weight for its files, are left out: they need a whole tensor, and a rank reads only its shard.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use burn::module::{Module, ModuleMapper, Param, ParamId as BurnId, Parameter};
use burn::tensor::kind::{Autodiff, Basic};
use burn::tensor::{Bool, DType, Device, Int, Tensor};

use crate::Value;

/// What burn does with a parameter in training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Trainable,
    Frozen,
    /// A `RunningState`.
    Statistic,
}

/// One place where a module holds a parameter. A tied one is found at each of its places, with one id.
pub(crate) struct Found {
    pub id: BurnId,
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub role: Role,
    /// Runs its initialiser, unless the module already has.
    pub draw: Box<dyn FnOnce() -> Value>,
}

/// The parameters of `module`, named by their paths under `prefix`, and the module with their memory taken out.
pub(crate) fn survey<M: Module>(module: M, prefix: &str) -> (Vec<Found>, M) {
    let mut survey = Survey { statistics: statistics(module.clone()), found: Vec::new() };
    let blank = walk(module, prefix, &mut survey);
    (survey.found, blank)
}

/// Puts `values` into a module that [`survey`] returned.
pub(crate) fn fill<M: Module>(module: M, values: &HashMap<BurnId, Value>) -> Result<M> {
    let mut fill = Fill { values, outcome: Ok(()) };
    let module = walk(module, "", &mut fill);
    fill.outcome.map(|()| module)
}

/// The values in a module that [`fill`] returned.
pub(crate) fn read<M: Module>(module: &M) -> HashMap<BurnId, Value> {
    let mut read = Read(HashMap::new());
    // A `RunningState` shows its latest update only after this.
    walk(module.valid(), "", &mut read);
    read.0
}

/// burn shows a `RunningState` to a mapper as an ordinary parameter. But it alone ignores a new id.
fn statistics<M: Module>(module: M) -> HashSet<BurnId> {
    let (mut before, mut after) = (Rename(HashSet::new()), Rename(HashSet::new()));
    walk(walk(module, "", &mut before), "", &mut after);
    &before.0 & &after.0
}

/// A `ModuleMapper` with one method for all kinds of tensor, which is told each parameter's path.
trait Step {
    fn param<const D: usize, K>(
        &mut self,
        path: &[String],
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        K: Autodiff + 'static,
        Tensor<D, K>: Parameter,
        Param<Tensor<D, K>>: Module;
}

fn walk<M: Module>(module: M, prefix: &str, step: &mut impl Step) -> M {
    let path = if prefix.is_empty() { Vec::new() } else { vec![prefix.to_owned()] };
    module.map(&mut Walk { path, step })
}

struct Walk<'a, S> {
    path: Vec<String>,
    step: &'a mut S,
}

impl<S: Step> ModuleMapper for Walk<'_, S> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.step.param(&self.path, param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.step.param(&self.path, param)
    }

    fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        self.step.param(&self.path, param)
    }
}

/// Implements [`Step`], whose signature is longer than most of its bodies.
macro_rules! step {
    ($type:ty, |$self:ident, $path:pat_param, $param:ident| $body:block) => {
        impl Step for $type {
            fn param<const D: usize, K>(
                &mut $self,
                $path: &[String],
                $param: Param<Tensor<D, K>>,
            ) -> Param<Tensor<D, K>>
            where
                K: Autodiff + 'static,
                Tensor<D, K>: Parameter,
                Param<Tensor<D, K>>: Module,
            $body
        }
    };
}

/// Gives every parameter a new id, and keeps the old ones.
struct Rename(HashSet<BurnId>);

step!(Rename, |self, _, param| {
    let mut param = param;
    self.0.insert(std::mem::replace(&mut param.id, BurnId::new()));
    param
});

struct Survey {
    statistics: HashSet<BurnId>,
    found: Vec<Found>,
}

step!(Survey, |self, path, param| {
    let (id, settled) = (param.id, settled(&param));
    let tensor = settled.base();
    let role = match Parameter::is_require_grad(&settled.clone().train().base()) {
        _ if self.statistics.contains(&id) => Role::Statistic,
        true => Role::Trainable,
        false => Role::Frozen,
    };
    let (name, shape, dtype) = (path.join("."), tensor.dims().to_vec(), tensor.dtype());
    let draw = Box::new(move || param.base().without_autodiff().into());
    self.found.push(Found { id, name, shape, dtype, role, draw });
    // A `RunningState` shares its value with its clones, which must keep it.
    if role == Role::Statistic {
        settled
    } else {
        settled.map(|tensor| blank(tensor.dims(), &tensor.device()))
    }
});

/// A parameter with the shape and the settings of `param` that is no longer lazy. burn tells whether a lazy one
/// trains only through what loading makes of it, so this loads a blank.
fn settled<const D: usize, K: Basic>(param: &Param<Tensor<D, K>>) -> Param<Tensor<D, K>>
where
    Tensor<D, K>: Parameter,
{
    if param.is_initialized() {
        return param.clone();
    }
    let dims = param.lazy_shape().dims();
    let loaded = param.clone().transform_for_load(blank(dims, &param.lazy_device()), param.id);
    // A column-major `Linear` announces the shape that its files have. Only the real thing settles that.
    if loaded.base().dims() == dims { loaded } else { param.clone() }
}

/// A tensor of one element, seen in any shape.
fn blank<const D: usize, K: Basic>(dims: [usize; D], device: &Device) -> Tensor<D, K> {
    let device = &device.clone().without_autodiff();
    if dims.contains(&0) {
        Tensor::empty(dims, device)
    } else {
        Tensor::<D, K>::empty([1; D], device).expand(dims)
    }
}

struct Fill<'a> {
    values: &'a HashMap<BurnId, Value>,
    outcome: Result<()>,
}

step!(Fill<'_>, |self, _, param| {
    match self.values[&param.id].tensor() {
        Ok(tensor) => param.map(|_| tensor),
        Err(error) => {
            self.outcome = Err(error.into());
            param
        }
    }
});

struct Read(HashMap<BurnId, Value>);

step!(Read, |self, _, param| {
    self.0.insert(param.id, param.base().into());
    param
});
