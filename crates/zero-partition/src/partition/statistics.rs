//! Running statistics: each step, every rank's shards take the values that one rank's model holds.

use super::Partition;
use crate::{Buffer, Device, ParamId, ParamSpec, Result};

impl Partition {
    /// The statistics whose values `rank` supplies: it is the first rank of the first stage that holds them.
    pub(crate) fn statistics_of(&self, rank: usize) -> impl Iterator<Item = ParamId> {
        let supplies = move |id: &usize| self.homes[*id] * self.topology.data_ranks() == rank;
        (0..self.specs.len()).filter(|&id| self.specs[id].is_statistic()).filter(supplies).map(ParamId)
    }

    /// Collective over all stages, unless there are no statistics. `mine` are this rank's, in host memory.
    pub(crate) fn share_statistics(&mut self, mine: &[Buffer]) -> Result<()> {
        if !self.specs.iter().any(ParamSpec::is_statistic) {
            return Ok(());
        }
        let (world, mut bytes) = (self.topology.world.clone(), Vec::new());
        for (id, values) in self.statistics_of(world.rank()).zip(mine) {
            let spec = &self.specs[id.0];
            if (values.dtype(), values.len()) != (spec.dtype(), spec.numel()) {
                let error = spec.error(format!("has become {values:?}; update a statistic in place"));
                world.abort(&error);
                return Err(error);
            }
            bytes.extend(values.host()?.bytes());
        }
        for (rank, bytes) in world.exchange("share the running statistics", &bytes)?.iter().enumerate() {
            let mut rest = &bytes[..];
            for id in self.statistics_of(rank).collect::<Vec<_>>() {
                let mut values = Device::host().zeros(self.specs[id.0].dtype(), self.specs[id.0].numel())?;
                let sent = rest.split_off(..values.size()).expect("ranks agree on the declarations");
                values.host_mut()?.bytes().copy_from_slice(sent);
                if self.held[id.0].is_some() {
                    self.overwrite(id, values)?;
                }
            }
        }
        Ok(())
    }
}
