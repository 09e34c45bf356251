//! Copies of running statistics, which let a recomputed unit start where the first pass did.

use zero_device::Buffer;

use super::Model;
use crate::error::{Error, Result};
use crate::param::ParamId;

/// The values that some installed statistics had.
pub(crate) struct Snapshot(Vec<(ParamId, Buffer)>);

impl Snapshot {
    /// Of those among `ids` that are statistics.
    pub fn take(model: &impl Model, ids: impl Iterator<Item = ParamId>) -> Result<Self> {
        let read = |id: ParamId| {
            let during = || format!("reading `{}`", model.params()[id.0].name());
            Ok((id, model.statistic(id).map_err(Error::callback(during))?))
        };
        ids.filter(|id| model.params()[id.0].is_statistic()).map(read).collect::<Result<_>>().map(Self)
    }

    /// Of the statistics of `unit`.
    pub fn of_unit(model: &impl Model, unit: usize) -> Result<Self> {
        Self::take(model, model.units()[unit].params().iter().copied())
    }

    /// Gives the model these values.
    pub fn restore(self, model: &mut impl Model) -> Result<()> {
        self.0.into_iter().try_for_each(|(id, values)| {
            let restored = model.evict(id).and_then(|_| model.install(id, values));
            restored.map_err(Error::callback(|| format!("restoring `{}`", model.params()[id.0].name())))
        })
    }

    pub fn into_values(self) -> impl Iterator<Item = Buffer> {
        self.0.into_iter().map(|(_, values)| values)
    }
}
