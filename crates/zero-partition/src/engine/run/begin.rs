//! The start of a global batch: one exchange, in which ranks compare what they were given.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Mode, Run, in_global_order};
use crate::agreement::share;
use crate::engine::{Engine, MicroBatch, Model};
use crate::error::{Error, Result};
use crate::topology::Topology;

/// The bytes that a rank hashes for each batch, on average. Most batches of tokens are below it, so each is compared.
const COMPARED_BYTES: u64 = 512 << 10;

/// What a rank tells the others of its micro-batches.
#[derive(Serialize, Deserialize)]
struct Summary {
    weights: Vec<f64>,
    /// Of the tensors of each name, over all micro-batches.
    hashes: BTreeMap<String, u64>,
    hashed_bytes: u64,
}

impl<M: Model> Engine<M> {
    /// Collective: starts a global batch, for an executor that [orders the passes itself](crate::stage). Plain
    /// training has [`train_batch`](Self::train_batch) instead.
    ///
    /// # Errors
    /// On every rank, if any rank's micro-batches are unusable, or differ from those of another rank with its
    /// [data rank](Topology::data_rank). The engine can go on with another batch.
    pub fn begin<'a>(&'a mut self, mode: Mode, batches: &'a [MicroBatch<M::Tensor>]) -> Result<Run<'a, M>> {
        let live_handles = self.forwards > 0 && Arc::strong_count(&self.identity) > 1;
        if mode.trains() && (self.backward_ran || live_handles) {
            return Err(Error::Misuse(
                "`train_batch` cannot follow `forward` or `backward_batch`, nor can `backward_batch`; call `step` first",
            ));
        }
        self.catch_up(mode.trains())?;
        let inputs = self.admit(mode, batches).map_err(|problem| format!("{problem:#}"));
        let mine = inputs.as_ref().map(|_| self.summarise(batches)).map_err(String::clone);
        let topology = self.partition.topology();
        let all = share(topology.world(), format!("begin a batch: {mode:?}"), &mine)?
            .into_iter()
            .enumerate()
            .map(|(rank, summary)| summary.map_err(|problem| Error::Batch { rank, problem }));
        let all = all.collect::<Result<Vec<_>>>()?;
        compare(topology, &all)?;

        let (data_ranks, sequence_ranks) = (topology.data_ranks(), topology.sequence_ranks());
        let stage = &all[..topology.stage_ranks()];
        let weights: Vec<_> = stage.iter().step_by(sequence_ranks).map(|rank| rank.weights.clone()).collect();
        let (given, most) = (weights.iter().map(Vec::len).sum::<usize>(), self.batch.micro_batches());
        if mode.trains() && given > most && !self.passes.uneven_batches {
            let problem = format!(
                "the ranks have {given} micro-batches in all, but the global batch has {most}; \
                 deal micro-batch i to data rank i % {data_ranks}, and leave the other ranks idle"
            );
            return Err(Error::Batch { rank: most % data_ranks * sequence_ranks, problem });
        }
        self.batches += 1;
        if let Some(bytes) = all.iter().map(|rank| rank.hashed_bytes).max().filter(|&bytes| bytes > 0) {
            self.passes.next_comparison = self.batches + bytes / COMPARED_BYTES;
        }
        let weight: f64 = in_global_order(&weights, 1).flatten().sum();
        // A batch with no labels has no gradient, and must not decay the weights either.
        let empty = mode.trains() && weight == 0.0;
        let counts = stage.iter().map(|rank| if empty { 0 } else { rank.weights.len() }).collect();
        Ok(Run::new(
            self,
            mode,
            if empty { &[] } else { batches },
            inputs.unwrap_or_default(),
            counts,
            weight,
        ))
    }

    /// The inputs of each micro-batch as the first unit gets them, on the stage that has it.
    fn admit(&self, mode: Mode, batches: &[MicroBatch<M::Tensor>]) -> anyhow::Result<Vec<Vec<M::Tensor>>> {
        let (given, most) = (batches.len(), self.batch.accumulation());
        anyhow::ensure!(
            !mode.trains() || given <= most || self.passes.uneven_batches,
            "it has {given} micro-batches, but gradient_accumulation_steps is {most}; pass at most that many"
        );
        if let Some(batch) = batches.iter().find(|batch| !(batch.weight.is_finite() && batch.weight >= 0.0)) {
            anyhow::bail!(
                "a micro-batch has weight {}; give its number of labelled tokens or rows",
                batch.weight
            );
        }
        let is_first = self.partition.topology().stage() == self.placement.stage_of_chunk(0);
        let entering = batches.iter().filter(|_| is_first);
        entering.map(|batch| batch.admit(&self.model, self.partition.device(), self.half)).collect()
    }

    fn summarise(&self, batches: &[MicroBatch<M::Tensor>]) -> Summary {
        let topology = self.partition.topology();
        let is_shared = topology.data_ranks() < topology.world().size();
        // A loop that deals wrongly most often does so from the start, so large batches are compared there too.
        let is_due = self.batches >= self.passes.next_comparison || (self.batches + 1).is_power_of_two();
        let (mut hashes, mut hashed_bytes) = (BTreeMap::new(), 0);
        for (name, tensor) in batches.iter().filter(|_| is_shared && is_due).flat_map(MicroBatch::tensors) {
            // Side data need not be of a kind that the adapter can export.
            if let Ok(copy) = self.download(tensor)
                && let Ok(values) = copy.buffer.host()
            {
                let hash = hashes.entry(name).or_default();
                *hash = xxh3_64_with_seed(values.bytes(), *hash);
                hashed_bytes += values.bytes().len() as u64;
            }
        }
        Summary { weights: batches.iter().map(|batch| batch.weight).collect(), hashes, hashed_bytes }
    }
}

/// Checks that all ranks with one data rank have the same weights, and the same contents under any name that two of
/// them have: a stage may be given only what it reads.
fn compare(topology: &Topology, all: &[Summary]) -> Result<()> {
    const REMEDY: &str = "give all stages of a pipeline the same micro-batches, and all ranks that share a sequence: \
                          choose them by `Topology::data_rank` and `data_ranks`, not by the job's rank and size";
    let mut firsts = HashMap::new();
    for (rank, summary) in all.iter().enumerate() {
        let data_rank = topology.data_rank_of(rank);
        let first = data_rank * topology.sequence_ranks();
        if summary.weights != all[first].weights {
            return Err(Error::Batch { rank, problem: format!("it differs from rank {first}'s; {REMEDY}") });
        }
        for (name, &hash) in &summary.hashes {
            let (first, wanted) = *firsts.entry((data_rank, name)).or_insert((rank, hash));
            if hash != wanted {
                let problem = format!("its {name} differ from rank {first}'s; {REMEDY}");
                return Err(Error::Batch { rank, problem });
            }
        }
    }
    Ok(())
}
