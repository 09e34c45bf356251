//! What the user of an adapter says about the parameters that its layers ask for.

use std::fmt;

use crate::error::{Error, Result};
use crate::param::ParamSpec;

type Adjust = Box<dyn Fn(ParamSpec) -> ParamSpec + Send + Sync>;

/// The calls to an adapter's `declare`, each of which adjusts the parameters that are asked for after it.
///
/// Calls add up, in order. One that would do nothing, or whose meaning is in doubt, is an error.
///
/// ```
/// use zero_partition::{DType, Declarations, ParamSpec};
///
/// let mut declarations = Declarations::default();
/// declarations.push(0, ParamSpec::frozen);
/// declarations.push(0, ParamSpec::optional);
/// assert!(!declarations.apply(ParamSpec::new("w", [4], DType::F32))?.is_trainable());
/// declarations.check(1)?;
///
/// declarations.push(1, ParamSpec::frozen); // after the last parameter
/// assert!(declarations.check(1).is_err());
/// # Ok::<(), zero_partition::Error>(())
/// ```
#[derive(Default)]
pub struct Declarations {
    /// Each with the number of parameters that came before it.
    calls: Vec<(usize, Adjust)>,
}

impl Declarations {
    /// Notes a call that was made when the model had `params` parameters.
    pub fn push(&mut self, params: usize, adjust: impl Fn(ParamSpec) -> ParamSpec + Send + Sync + 'static) {
        self.calls.push((params, Box::new(adjust)));
    }

    /// Adjusts a new parameter.
    ///
    /// # Errors
    /// If calls were made on both sides of some earlier parameters, and it matters here whether the later ones add to
    /// the others or replace them.
    pub fn apply(&self, asked: ParamSpec) -> Result<ParamSpec> {
        let fold = |calls: &[(usize, Adjust)]| calls.iter().fold(asked.clone(), |spec, call| call.1(spec));
        let last = self.calls.last().map(|call| call.0);
        let latest = &self.calls[self.calls.partition_point(|call| Some(call.0) < last)..];
        let all = fold(&self.calls);
        if latest.len() < self.calls.len() && fold(latest) != all {
            return Err(asked.error(
                "is adjusted by an earlier `declare`, which the latest one would undo; \
                 make one call before the units, and tell the weights apart by name",
            ));
        }
        Ok(all)
    }

    /// Checks the calls of a finished model, which has `params` parameters.
    ///
    /// # Errors
    /// If a call came after all of them.
    pub fn check(&self, params: usize) -> Result<()> {
        if params > 0 && self.calls.last().is_some_and(|call| call.0 == params) {
            return Err(Error::Layout(format!(
                "`declare` came after all {params} weight(s), so it adjusts none; call it before adding the units"
            )));
        }
        Ok(())
    }
}

impl fmt::Debug for Declarations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Declarations").field("calls", &self.calls.len()).finish()
    }
}
