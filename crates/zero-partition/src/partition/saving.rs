//! What a partition puts in a checkpoint. Each element is saved by one rank: its first stage's, in the first replica.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use zero_device::{Buffer, CopyJob};

use super::Partition;
use crate::agreement::conclude;
use crate::checkpoint::manifest::{self, Checksum, MASTER, Manifest, Shards, WEIGHT};
use crate::checkpoint::{Item, Sink, fingerprint};
use crate::error::Result;
use crate::param::ParamId;
use crate::storage::{Access, Row};

impl Partition {
    pub(crate) fn uses_files(&self) -> bool {
        self.storage.uses_files()
    }

    /// Collective: the fingerprints of the frozen parameters that `wanted` picks, and the update counts of the rest.
    pub(super) fn tallies(&self, wanted: impl Fn(ParamId) -> bool) -> Result<Vec<u64>> {
        let mut mine = Vec::new();
        for (id, held) in self.first_copies() {
            let tally = match (&held.training, held.fingerprint.get()) {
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
            mine.extend((tally != 0).then_some((id.0, tally)));
        }
        conclude(&self.topology.world, "fingerprint the weights", &mine, |all| {
            let mut sums = vec![0u64; self.specs.len()];
            all.concat().into_iter().for_each(|(id, tally)| sums[id] = sums[id].wrapping_add(tally));
            sums
        })
    }

    /// Collective: the manifest, before any file is entered.
    pub(crate) fn manifest(&self, state: Value) -> Result<Manifest> {
        self.check_tied_edits()?;
        let could_leave = |id: usize| self.frozen_source.is_some() && self.specs[id].is_constant();
        // Only the stages that hold a weight may know that it was edited.
        let edited: Vec<_> =
            (0..self.specs.len()).filter(|&id| could_leave(id) && !self.from_source[id]).collect();
        let edited: BTreeSet<_> =
            conclude(&self.topology.world, "list the weights to save", &edited, |all| {
                all.into_iter().flatten().collect()
            })?;
        let left_out: Vec<_> =
            (0..self.specs.len()).map(|id| could_leave(id) && !edited.contains(&id)).collect();
        Ok(self.outline(state, &left_out, &self.tallies(|id| left_out[id.0])?))
    }

    /// The ranges that this rank would save now, as far as it can tell alone.
    pub(crate) fn expected_items(&self) -> Vec<Item> {
        self.items(&self.outline(Value::Null, &self.from_source, &vec![0; self.specs.len()]))
    }

    fn outline(&self, state: Value, left_out: &[bool], tallies: &[u64]) -> Manifest {
        let params = self.specs.iter().enumerate().map(|(id, spec)| {
            let fields = match (left_out[id], spec.is_trainable()) {
                (true, _) => Vec::new(),
                (false, true) => [&[MASTER], self.optimizer.state_of(spec)].concat(),
                (false, false) => vec![WEIGHT],
            };
            let shards = Shards {
                first_rank: self.homes[id] * self.topology.stage_ranks(),
                shard_len: spec.stored_range(self.topology.shards.size(), 0).len(),
            };
            manifest::Param::new(
                spec,
                tallies[id],
                left_out[id].then_some(Checksum(tallies[id])),
                &fields,
                shards,
            )
        });
        Manifest {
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
        }
    }

    /// The ranges that this rank saves, in the order of its file.
    pub(crate) fn items(&self, manifest: &Manifest) -> Vec<Item> {
        manifest.items(&self.specs, self.topology.world.rank())
    }

    fn rows(&self, items: &[Item]) -> Result<Vec<Row<'_, usize>>> {
        let row = |(tag, item): (usize, &Item)| {
            let (id, held) = (ParamId(item.param), self.held(ParamId(item.param))?);
            let array = match &held.training {
                Some(training) if item.field != MASTER => {
                    &training.state[self.state_index(id, &item.field)?]
                }
                _ => held.master(),
            };
            Ok(Row { tag, len: item.len, arrays: vec![Access::Read(array)] })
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
