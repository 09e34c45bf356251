//! ZeRO++'s secondary shards (hpZ): after a gather, each small group of ranks keeps a copy of the parameter between
//! them. Until it changes, later gathers stay inside that group.
//!
//! The copy is of the bytes that travelled, so a backward pass sees the very weights of its forward pass.

use std::sync::Arc;

use parking_lot::RwLock;
use zero_comm::{Comm, Pending, Shard, shard_range};
use zero_device::{Buffer, CopyJob};

use super::Transit;
use crate::agreement::{share, together};
use crate::error::{Error, Result};
use crate::param::ParamId;
use crate::partition::{Partition, describe};

/// The steps and edits that a copy of a parameter was made after.
type Version = (u64, u64);

pub(in crate::partition) struct Secondary {
    group: Comm,
    /// `None` for a parameter that stays gathered, or is another stage's.
    shards: Vec<Option<Arc<RwLock<Kept>>>>,
    /// How often each parameter has been edited.
    edits: Vec<u64>,
}

impl Secondary {
    /// Outdates the copy of a parameter, and any that a gather under way will leave.
    pub(in crate::partition) fn note_change(&mut self, id: ParamId) {
        self.edits[id.0] += 1;
    }
}

struct Kept {
    shard: Shard,
    version: Option<Version>,
}

impl Kept {
    /// Takes this rank's part of a gather's result.
    fn renew(&mut self, group: &Comm, whole: &Buffer, version: Version) -> zero_comm::Result<()> {
        if self.version != Some(version) {
            let range = shard_range(whole.len(), group.size(), group.rank());
            let to = group.edit(&mut self.shard)?.view_mut().range(0..range.len());
            group.device().copy(vec![CopyJob { from: whole.view().range(range), to }])?;
            self.version = Some(version);
        }
        Ok(())
    }
}

impl Partition {
    /// Collective: makes room for the secondary shards, if `zero_hpz_partition_size` asks for them.
    pub(in crate::partition) fn add_secondary_shards(&mut self) -> Result<()> {
        if self.config.zero().hpz_partition_size() < 2 {
            return Ok(());
        }
        let Some(group) = self.secondary_group()? else { return Ok(()) };
        let is_sharded = |id: &usize| self.held[*id].is_some() && !self.persistent.contains(&ParamId(*id));
        let (ids, ranks): (Vec<_>, _) =
            ((0..self.specs.len()).filter(is_sharded).collect(), self.topology.shards.size());
        let travelling = |&id: &usize| self.specs[id].travelling(&self.config, ranks);
        let allocated = group.alloc_shards(&ids.iter().map(travelling).collect::<Vec<_>>());
        let allocated =
            together(&self.topology.shards, "allocate secondary shards", allocated.map_err(Error::from))?;
        let mut shards: Vec<_> = self.specs.iter().map(|_| None).collect();
        for (id, shard) in ids.into_iter().zip(allocated) {
            shards[id] = Some(Arc::new(RwLock::new(Kept { shard, version: None })));
        }
        self.secondary = Some(Secondary { group, edits: vec![0; shards.len()], shards });
        Ok(())
    }

    /// Collective: the ranks that share this one's copy, unless they would be all that shard the model.
    fn secondary_group(&self) -> Result<Option<Comm>> {
        let (comm, size) = (&self.topology.shards, self.config.zero().hpz_partition_size());
        let leads = self.topology.world.rank() == 0;
        if let stage @ ..3 = self.config.zero().stage() {
            if leads {
                tracing::info!("`zero_hpz_partition_size` has no effect at ZeRO stage {stage}");
            }
            return Ok(None);
        }
        // Configs give the ranks of their authors' machines, which need not suit this job.
        let machine = comm.machine_of(comm.rank());
        let group = comm.split(
            "secondary groups",
            crate::layout::secondary_group(&self.config, comm.rank(), comm.size(), machine),
        )?;
        let smallest = share(comm, "compare secondary groups", &group.size())?.into_iter().min().unwrap_or(0);
        if leads && group.size() == comm.size() {
            tracing::info!("`zero_hpz_partition_size` has no effect: one machine's ranks shard the model");
        } else if leads && smallest < size {
            tracing::warn!(
                "`zero_hpz_partition_size` is {size}, which does not divide the ranks on a machine: some groups have \
                 {smallest} rank(s), and keep larger shards"
            );
        }
        Ok(Some(group).filter(|group| group.size() < comm.size()))
    }

    fn version_of(&self, id: ParamId) -> Version {
        let edits = self.secondary.as_ref().map_or(0, |secondary| secondary.edits[id.0]);
        (if self.specs[id.0].is_constant() { 0 } else { self.steps }, edits)
    }

    /// Whether the parameter has a secondary shard that is up to date.
    pub(super) fn is_nearby(&self, id: ParamId) -> bool {
        let kept = self.secondary.as_ref().and_then(|secondary| secondary.shards.get(id.0)?.as_ref());
        kept.is_some_and(|kept| kept.read().version == Some(self.version_of(id)))
    }

    /// Starts gathering `ids` as they travel. Those that are not nearby come from all ranks, and are then kept.
    pub(super) fn gather_nearby(
        &self,
        secondary: &Secondary,
        ids: &[ParamId],
    ) -> Result<Pending<Vec<Buffer>>> {
        let kept = |id: ParamId| secondary.shards[id.0].as_ref();
        let (near, far): (Vec<_>, Vec<_>) = ids.iter().copied().partition(|&id| self.is_nearby(id));
        let order: Vec<_> = ids.iter().map(|&id| self.is_nearby(id)).collect();

        let from_group = (!near.is_empty()).then(|| {
            let near_kept: Vec<_> = near.iter().filter_map(|&id| Some(kept(id)?.read_recursive())).collect();
            let shards: Vec<_> = near_kept.iter().map(|kept| &kept.shard).collect();
            secondary.group.all_gather(describe(&self.specs, &near), &shards)
        });
        let from_group = match from_group.transpose()? {
            Some(pending) if far.is_empty() => return Ok(pending),
            some => some,
        };
        let renewals: Vec<_> = far.iter().map(|&id| (kept(id).cloned(), self.version_of(id))).collect();
        let group = secondary.group.clone();
        Ok(self.gather_shards(&far, Transit::Configured)?.and_then(move |far| {
            for ((kept, version), whole) in renewals.into_iter().zip(&far) {
                kept.map_or(Ok(()), |kept| kept.write().renew(&group, whole, version))?;
            }
            let near = from_group.map_or(Ok(Vec::new()), Pending::wait)?;
            let (mut near, mut far) = (near.into_iter(), far.into_iter());
            Ok(order
                .into_iter()
                .filter_map(|is_near| if is_near { near.next() } else { far.next() })
                .collect())
        }))
    }
}
