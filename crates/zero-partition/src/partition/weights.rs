//! Reading shards, and gathering them into whole parameters.

use zero_comm::{Pending, Shard};
use zero_device::Buffer;

use super::{Partition, describe};
use crate::error::{Error, Result};
use crate::param::ParamId;

impl Partition {
    /// This rank's slice of the flattened parameter: `ceil(numel / ranks)` elements, padded with zeros.
    ///
    /// # Errors
    /// If the id is unknown, another pipeline stage holds the parameter, or the shard is offloaded.
    pub fn ds_tensor(&self, id: ParamId) -> Result<&Buffer> {
        let offloaded = || Error::Offloaded { param: self.specs[id.0].name().to_owned() };
        Ok(self.held(id)?.weight.shard().ok_or_else(offloaded)?.buffer())
    }

    /// Collective: starts gathering `ids` in one collective, whatever their dtypes.
    ///
    /// The result has one flat buffer for each parameter, in that parameter's own dtype. Dropping a buffer
    /// releases it to the pool. Wait for the handle, or drop it, before the next step.
    ///
    /// # Errors
    /// If an id is unknown, another pipeline stage holds the parameter, or the job has failed.
    #[doc(alias = "_allgather_params_coalesced")]
    pub fn allgather_params_coalesced(&self, ids: &[ParamId]) -> Result<Pending<Vec<Buffer>>> {
        let weights = ids.iter().map(|&id| Ok(&self.held(id)?.weight)).collect::<Result<Vec<_>>>()?;
        let mut fetched = Vec::new();
        if self.storage.offloads() {
            self.read_ahead(ids.iter().copied())?;
            for (weight, id) in weights.iter().zip(ids).filter(|(weight, _)| weight.shard().is_none()) {
                fetched.push(Shard::new(weight.copy(&self.storage)?, self.specs[id.0].numel()));
            }
        }
        let mut fetched = fetched.iter();
        let shards: Vec<_> =
            weights.iter().filter_map(|weight| weight.shard().or_else(|| fetched.next())).collect();
        Ok(self.topology.shards.all_gather(describe(&self.specs, ids), &shards)?)
    }

    pub(crate) fn offloads(&self) -> bool {
        self.storage.offloads()
    }

    /// Starts fetching offloaded shards that will soon be gathered.
    pub(crate) fn read_ahead(&self, mut ids: impl Iterator<Item = ParamId>) -> Result<()> {
        ids.try_for_each(|id| self.held(id)?.weight.read_ahead(&self.storage))
    }
}
