//! Taking whole gradients from the caller.

use zero_device::Buffer;

use super::Partition;
use crate::error::{Error, Result};
use crate::layout::Site;
use crate::param::ParamId;

impl Partition {
    /// Starts fetching the offloaded sums that the unit's gradients will soon be added to.
    pub(crate) fn expect_gradients(&self, unit: usize, ids: &[ParamId]) -> Result<()> {
        if self.offloads() { self.gradients.read_ahead(unit, ids) } else { Ok(()) }
    }

    /// Collective: starts adding whole gradients, from every rank, to this rank's fp32 shard of their sums.
    ///
    /// A gradient has its parameter's dtype, and `None` means that this rank did not use the parameter. Calls
    /// add up until the next [`step`](Self::step). Nothing is averaged: scale the loss by
    /// [`loss_scale`](Self::loss_scale) over the weight of the whole global batch.
    ///
    /// # Errors
    /// If a parameter is frozen or listed twice, or a gradient has another dtype or length. No sum changes then.
    pub fn reduce_scatter(&mut self, gradients: Vec<(ParamId, Option<Buffer>)>) -> Result<()> {
        gradients.iter().try_for_each(|gradient| self.check_trainable(gradient.0))?;
        self.reduce_unit(0, gradients)
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), into the sums of one unit's use of the parameters. It drops
    /// the gradients of those that were frozen after their declaration, which a model need not know.
    pub(crate) fn reduce_unit(
        &mut self,
        unit: usize,
        mut gradients: Vec<(ParamId, Option<Buffer>)>,
    ) -> Result<()> {
        let mut seen = std::collections::HashSet::new();
        for (id, gradient) in &gradients {
            let spec = self.spec(*id)?;
            let (param, numel, declared) = (|| spec.name().to_owned(), spec.numel(), spec.dtype());
            if !spec.is_trainable() {
                return Err(Error::Frozen { param: param() });
            }
            let here = |site: &Site| site.unit == unit && site.stage == self.topology.stage();
            if !seen.insert(id) || !self.sites[id.0].iter().any(here) {
                return Err(Error::StrayGradient { param: param() });
            }
            let (len, dtype) = gradient.as_ref().map_or((numel, declared), |full| (full.len(), full.dtype()));
            if (len, dtype) != (numel, declared) {
                return Err(Error::GradientMismatch { param: param(), len, dtype, numel, declared });
            }
        }
        gradients.retain(|gradient| self.is_trainable(gradient.0));
        let added = self.gradients.open(&self.specs).and_then(|sums| sums.add(&self.specs, unit, gradients));
        self.end_job_on_error(added)
    }
}
