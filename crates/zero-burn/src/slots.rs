//! The weights that modules hold: a declaration for each, and its values while it is gathered.

use std::collections::HashMap;

use anyhow::{Context as _, Result, ensure};
use burn::module::ParamId as BurnId;
use burn::tensor::{DType, FloatDType};
use zero_partition::{self as zero, Declarations, Init, ParamId, ParamSpec};

use crate::Value;
use crate::storage::our_dtype;
use crate::walk::{Found, Role};

#[derive(Default)]
pub(crate) struct Slots {
    pub declarations: Declarations,
    specs: Vec<ParamSpec>,
    values: Vec<Option<Value>>,
    /// Each with what burn said of it, before `declare`.
    by_id: HashMap<BurnId, (ParamId, ParamSpec)>,
}

impl Found {
    /// The declaration of a parameter whose floating-point dtype, if it has one, is `float`.
    pub fn spec(&self, float: FloatDType) -> Result<ParamSpec> {
        let dtype = if self.dtype.is_float() { DType::from(float) } else { self.dtype };
        let dtype = our_dtype(dtype).with_context(|| format!("`{}`", self.name))?;
        let spec = ParamSpec::new(&self.name, &self.shape[..], dtype).init(Init::Custom);
        Ok(match self.role {
            Role::Trainable => spec,
            Role::Frozen => spec.frozen(),
            Role::Statistic => spec.statistic(),
        })
    }
}

impl Slots {
    pub fn specs(&self) -> &[ParamSpec] {
        &self.specs
    }

    pub fn spec(&self, id: ParamId) -> zero::Result<&ParamSpec> {
        self.specs.get(id.index()).ok_or(zero::Error::UnknownParam(id))
    }

    pub fn get(&self, id: ParamId) -> Result<&Value> {
        let name = self.spec(id)?.name();
        self.values[id.index()].as_ref().with_context(|| format!("`{name}` is not gathered"))
    }

    pub fn set(&mut self, id: ParamId, value: Option<Value>) -> zero::Result<()> {
        *self.values.get_mut(id.index()).ok_or(zero::Error::UnknownParam(id))? = value;
        Ok(())
    }

    pub fn set_trainable(&mut self, id: ParamId, trainable: bool) -> zero::Result<()> {
        self.specs[id.index()] = self.spec(id)?.clone().with_trainable(trainable);
        Ok(())
    }

    /// Declares a module's parameters, all or none, and returns each of them once.
    pub fn add(&mut self, found: &[Found], float: FloatDType) -> Result<Vec<(BurnId, ParamId)>> {
        let (mut specs, mut new) = (Vec::new(), HashMap::new());
        let mut held = Vec::new();
        for param in found {
            let asked = param.spec(float)?;
            let id = match self.by_id.get(&param.id).or(new.get(&param.id)) {
                Some((id, first)) => {
                    let declared = self.specs.iter().chain(&specs).nth(id.index()).map(ParamSpec::dtype);
                    // It may ask for the dtype that its first use asked for, or for the one `declare` gave that.
                    let first = first.clone().with_dtype(
                        declared.filter(|&dtype| dtype == asked.dtype()).unwrap_or(first.dtype()),
                    );
                    check_tie(&first, &asked).map(|()| *id)?
                }
                None => {
                    let id = ParamId::new(self.specs.len() + specs.len());
                    specs.push(self.adjusted(&asked)?);
                    new.insert(param.id, (id, asked));
                    id
                }
            };
            held.push((param.id, id));
        }
        held.sort_unstable_by_key(|held| held.1);
        held.dedup();
        self.specs.extend(specs);
        self.values.resize(self.specs.len(), None);
        self.by_id.extend(new);
        Ok(held)
    }

    fn adjusted(&self, asked: &ParamSpec) -> Result<ParamSpec> {
        let spec = self.declarations.apply(asked.clone())?;
        ensure!(
            (spec.name(), spec.shape(), spec.is_statistic())
                == (asked.name(), asked.shape(), asked.is_statistic()),
            "`declare` replaced `{}`; it may only adjust the declaration that it is given, and a statistic is a \
             `RunningState`",
            asked.name()
        );
        let (from, to) = (asked.dtype(), spec.dtype());
        ensure!(
            from == to || (from.is_float() && to.is_float()),
            "`declare` changed `{}` from {from} to {to}; it may only change one floating-point dtype to another",
            asked.name()
        );
        Ok(spec)
    }
}

fn check_tie(first: &ParamSpec, again: &ParamSpec) -> Result<()> {
    let describe = |spec: &ParamSpec| {
        let role = if spec.is_trainable() { "trainable" } else { "frozen" };
        format!("{:?} {}, {role}", spec.shape(), spec.dtype())
    };
    let (was, is) = (describe(first), describe(again));
    ensure!(
        was == is,
        "`{}` ({is}) is a clone of `{}` ({was}); tied weights must match, so change it only in the forward code",
        again.name(),
        first.name()
    );
    Ok(())
}
