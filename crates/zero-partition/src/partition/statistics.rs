//! Running statistics: each step, every rank's shards take the values that one rank's model holds.

use zero_device::{Buffer, Device};

use super::{Content, Partition};
use crate::error::Result;
use crate::finite::first_non_finite;
use crate::param::ParamId;

impl Partition {
    /// The statistics whose values `rank` supplies: it is the first rank of the first stage that holds them.
    pub(crate) fn statistics_of(&self, rank: usize) -> impl Iterator<Item = ParamId> {
        let supplies = move |id: &usize| self.homes[*id] * self.topology.stage_ranks() == rank;
        (0..self.specs.len()).filter(|&id| self.specs[id].is_statistic()).filter(supplies).map(ParamId)
    }

    /// Collective over all stages. `mine` are this rank's, in host memory.
    ///
    /// Values that are not finite come from a batch that overflowed, and would spoil every later one. Such a
    /// statistic keeps those of the step before.
    pub(crate) fn share_statistics(&mut self, mine: &[Buffer]) -> Result<()> {
        let (world, mut bytes) = (self.topology.world.clone(), Vec::new());
        for (id, values) in self.statistics_of(world.rank()).zip(mine) {
            let spec = &self.specs[id.0];
            if (values.dtype(), values.len()) != (spec.dtype(), spec.numel()) {
                return Err(spec.error(format!("has become {values:?}; update a statistic in place")));
            }
            bytes.extend(values.host()?.bytes());
        }
        for (rank, bytes) in world.exchange("share the running statistics", &bytes)?.iter().enumerate() {
            let mut rest = &bytes[..];
            for id in self.statistics_of(rank).collect::<Vec<_>>() {
                let mut values = Device::host().zeros(self.specs[id.0].dtype(), self.specs[id.0].numel())?;
                let sent = rest.split_off(..values.size()).expect("ranks agree on the declarations");
                values.host_mut()?.bytes().copy_from_slice(sent);
                if self.held[id.0].is_some() && first_non_finite(values.host()?, values.dtype()).is_none() {
                    // Statistics move under live tapes anyway, so this is not noted as an edit that outdates one.
                    self.store(id, Content::Weights, values.view().range(self.range(id)))?;
                }
            }
        }
        Ok(())
    }
}
