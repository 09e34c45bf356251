//! What a partition puts in a checkpoint. Each element is saved by one rank: its first stage's, in the first replica.

use std::collections::BTreeMap;

use serde_json::Value;
use zero_device::{Buffer, CopyJob};

use super::{Held, Partition};
use crate::agreement::share;
use crate::checkpoint::manifest::{self, Checksum, MASTER, Manifest, WEIGHT};
use crate::checkpoint::{Item, Sink, fingerprint};
use crate::error::Result;
use crate::files::widest_first;
use crate::param::ParamId;
use crate::storage::{Access, Array, Row};

impl Held {
    /// The arrays that a checkpoint holds, in the order of [`Partition::fields`].
    fn saved(&self) -> impl Iterator<Item = &Array> {
        [self.master()].into_iter().chain(self.training.iter().flat_map(|training| &training.state))
    }
}

impl Partition {
    pub(crate) fn uses_files(&self) -> bool {
        self.storage.uses_files()
    }

    fn fields(&self, id: ParamId) -> Vec<&str> {
        match self.specs[id.0].is_trainable() {
            true => [&[MASTER], self.optimizer.state_of(&self.specs[id.0])].concat(),
            false if self.from_source[id.0] => Vec::new(),
            false => vec![WEIGHT],
        }
    }

    /// Collective: the fingerprints of the frozen parameters that `wanted` picks, and the update counts of the rest.
    pub(super) fn tallies(&self, wanted: impl Fn(ParamId) -> bool) -> Result<Vec<u64>> {
        let mut mine = vec![0; self.specs.len()];
        for (id, held) in self.first_copies() {
            mine[id.0] = match (&held.training, held.fingerprint.get()) {
                (Some(training), _) => training.updates * u64::from(self.topology.shards.rank() == 0),
                _ if !wanted(id) => 0,
                (None, Some(known)) => known,
                (None, None) => {
                    let (range, mut sum) = (self.range(id), 0u64);
                    let row = Row { tag: (), len: range.len(), arrays: vec![Access::Read(&held.weight)] };
                    self.storage.stream(&self.storage.host, vec![row], |pieces| {
                        for piece in pieces {
                            sum = sum.wrapping_add(fingerprint(
                                piece.inputs[0].host()?,
                                range.start + piece.start,
                            ));
                        }
                        Ok(())
                    })?;
                    held.fingerprint.set(Some(sum));
                    sum
                }
            };
        }
        let all = share(&self.topology.world, "fingerprint the weights", &mine)?;
        Ok((0..mine.len()).map(|id| all.iter().fold(0u64, |sum, rank| sum.wrapping_add(rank[id]))).collect())
    }

    /// Collective: the manifest, before any file or chunk is entered.
    pub(crate) fn manifest(&self, state: Value) -> Result<Manifest> {
        self.check_tied_edits()?;
        // Only the stages that hold a weight know that it was edited.
        let all = share(&self.topology.world, "list the weights to save", &self.from_source)?;
        let left_out: Vec<bool> =
            (0..self.specs.len()).map(|id| all[self.homes[id] * self.topology.stage_ranks()][id]).collect();
        let tallies = self.tallies(|id| left_out[id.0])?;
        let params = self.specs.iter().enumerate().map(|(id, spec)| {
            let fields = match (left_out[id], spec.is_trainable()) {
                (true, _) => Vec::new(),
                (false, true) => self.fields(ParamId(id)),
                (false, false) => vec![WEIGHT],
            };
            manifest::Param::new(spec, tallies[id], left_out[id].then_some(Checksum(tallies[id])), &fields)
        });
        Ok(Manifest {
            version: manifest::VERSION,
            steps: self.steps,
            updates: self.updates,
            seed: self.seed,
            global_batch: self.global_batch,
            loss_scaler: self.scaler.state(),
            trouble: self.health.trouble.clone(),
            overrides: self.overrides(),
            optimizer_state: self.optimizer.state().iter().map(|&name| name.to_owned()).collect(),
            config: self.config.entries().into_iter().collect(),
            frozen_source: self.frozen_source.clone(),
            state,
            files: BTreeMap::new(),
            params: params.collect(),
        })
    }

    /// The ranges that this rank saves, in the order of its file.
    pub(crate) fn items(&self) -> Vec<Item> {
        let mut items = Vec::new();
        for (id, held) in self.first_copies().filter(|(id, _)| !self.range(*id).is_empty()) {
            let item = |(field, array): (&str, &Array)| {
                Item::new(id.0, &self.specs[id.0], field, array.dtype(), self.range(id))
            };
            items.extend(self.fields(id).into_iter().zip(held.saved()).map(item));
        }
        items.sort_by_key(|item| widest_first(item.dtype));
        items
    }

    fn rows(&self, items: &[Item]) -> Result<Vec<Row<'_, usize>>> {
        let row = |(tag, item): (usize, &Item)| {
            let (id, held) = (ParamId(item.param), self.held(ParamId(item.param))?);
            let arrays =
                self.fields(id).into_iter().zip(held.saved()).filter(|(field, _)| *field == item.field);
            Ok(Row { tag, len: item.len, arrays: arrays.map(|(_, array)| Access::Read(array)).collect() })
        };
        items.iter().enumerate().map(row).collect()
    }

    pub(crate) fn stream_items(&self, items: &[Item], sink: Sink<'_>) -> Result<()> {
        self.storage.stream(&self.storage.host, self.rows(items)?, |pieces| {
            pieces.iter().try_for_each(|piece| sink(*piece.tag, piece.inputs[0].host()?))
        })
    }

    /// A host copy of each item, in the buffers of an earlier snapshot where they fit.
    pub(crate) fn snapshot(&self, items: &[Item], spare: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let (host, mut spare) = (&self.storage.host, spare.into_iter());
        let buffer = |item: &Item| {
            let fitting = spare.next().filter(|spare| (spare.dtype(), spare.len()) == (item.dtype, item.len));
            fitting.map_or_else(|| host.zeros(item.dtype, item.len), Ok)
        };
        let mut copies = items.iter().map(buffer).collect::<Result<Vec<_>, _>>()?;
        self.storage.stream(host, self.rows(items)?, |pieces| {
            // A batch is consecutive rows.
            let copies = copies.iter_mut().skip(pieces.first().map_or(0, |piece| *piece.tag));
            let jobs = pieces.iter().zip(copies).map(|(piece, copy)| {
                let from = piece.inputs[0];
                CopyJob { from, to: copy.view_mut().range(piece.start..piece.start + from.len()) }
            });
            Ok(host.copy(jobs.collect())?)
        })?;
        Ok(copies)
    }
}
