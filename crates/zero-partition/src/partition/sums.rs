//! The fp32 sums of gradients, from the first reduction of a step to each parameter's total.
//!
//! A parameter has one sum for each unit that uses it. Every sum receives its micro-batches in global order,
//! whatever the schedule interleaves between them, and the sums are added in unit order at the step. That is why
//! a tied weight gets the same bits on any number of ranks and stages.

use std::collections::BTreeMap;

use zero_comm::{Call, Gradient, Message, Pending, Reduce, Reduction, shard_len};
use zero_device::{Buffer, DType, Device, SumJob};

use super::describe;
use super::replicas::{self, Resharding};
use crate::buckets::buckets;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::layout::{self, Site};
use crate::param::{ParamId, ParamSpec};
use crate::storage::{Access, Array, Row, Storage};
use crate::topology::Topology;

struct Sum {
    site: Site,
    /// The sum of another stage is filled only at the step.
    array: Array,
    /// Whether the array's contents are from an earlier step, and count as zero.
    stale: bool,
}

/// A parameter and the position of one of its sums.
type Slot = (ParamId, usize);

pub(super) struct Sums {
    topology: Topology,
    storage: Storage,
    order: Reduction,
    /// The most elements in a collective of the step, unless one parameter has more.
    bucket: usize,
    /// By parameter: empty for one that is frozen or not held.
    sums: Vec<Vec<Sum>>,
    /// By parameter, where the sums are sharded over more ranks than the weights. Elsewhere the first sum is the total.
    totals: Vec<Option<Array>>,
    /// Which parameters this rank gave a gradient to since the last step.
    pub used: Vec<bool>,
    /// At most one reduction runs behind the caller, which bounds the whole gradients alive.
    in_flight: Option<(Vec<Slot>, Pending<Vec<Buffer>>)>,
    /// Whole fp32 gradients that wait for the step, where reduction is deferred.
    deferred: Option<BTreeMap<Slot, Option<Buffer>>>,
}

impl Sums {
    pub fn new(
        topology: &Topology,
        storage: &Storage,
        config: &Config,
        chosen: Reduction,
        specs: &[ParamSpec],
        sites: &[Vec<Site>],
    ) -> Result<Self> {
        let order = layout::reduction(config, chosen);
        if config.zero().quantized_gradients() && topology.world.rank() == 0 {
            announce_quantization(order);
        }
        let mut sums = Self {
            topology: topology.clone(),
            storage: storage.clone(),
            order,
            bucket: config.zero().reduce_bucket_size(),
            sums: specs.iter().map(|_| Vec::new()).collect(),
            totals: specs.iter().map(|_| None).collect(),
            used: vec![false; specs.len()],
            in_flight: None,
            deferred: layout::defers(config, order, topology.shards.size()).then(BTreeMap::new),
        };
        for (id, spec) in specs.iter().enumerate().filter(|(_, spec)| spec.is_trainable()) {
            sums.insert(ParamId(id), spec.numel(), &sites[id])?;
        }
        Ok(sums)
    }

    /// Allocates the sums of a trainable parameter, if this stage holds it.
    pub fn insert(&mut self, id: ParamId, numel: usize, sites: &[Site]) -> Result<()> {
        let Self { topology, storage, .. } = self;
        if sites.iter().any(|site| site.stage == topology.stage()) {
            let (reducers, shards) = (topology.reducers.size(), topology.shards.size());
            let sum = |&site: &Site| {
                Ok(Sum { site, array: storage.state(shard_len(numel, reducers))?, stale: true })
            };
            self.sums[id.0] = sites.iter().map(sum).collect::<Result<_>>()?;
            self.totals[id.0] =
                (reducers > shards).then(|| storage.state(shard_len(numel, shards))).transpose()?;
        }
        Ok(())
    }

    /// Frees the sums of a parameter, and forgets what was added to them.
    pub fn remove(&mut self, id: ParamId) -> Result<()> {
        self.land()?;
        (self.sums[id.0], self.totals[id.0], self.used[id.0]) = (Vec::new(), None, false);
        if let Some(deferred) = &mut self.deferred {
            deferred.retain(|slot, _| slot.0 != id);
        }
        Ok(())
    }

    /// Starts every sum again from zero.
    pub fn clear(&mut self) -> Result<()> {
        self.land()?;
        self.deferred.iter_mut().for_each(BTreeMap::clear);
        self.sums.iter_mut().flatten().for_each(|sum| sum.stale = true);
        self.used.fill(false);
        Ok(())
    }

    fn device(&self) -> &Device {
        self.topology.world.device()
    }

    fn slot(&self, id: ParamId, unit: usize) -> Option<Slot> {
        let site = |sum: &Sum| sum.site.unit == unit && sum.site.stage == self.topology.stage();
        Some((id, self.sums[id.0].iter().position(site)?))
    }

    /// The parameter's whole gradient shard, once the sums have [settled](Self::settle).
    pub fn total(&self, id: ParamId) -> Option<&Array> {
        self.totals[id.0].as_ref().or_else(|| Some(&self.sums[id.0].first()?.array))
    }

    /// Every parameter's [`total`](Self::total), by id.
    pub fn totals_mut(&mut self) -> impl Iterator<Item = Option<&mut Array>> {
        (self.totals.iter_mut().zip(&mut self.sums))
            .map(|(total, sums)| total.as_mut().or(sums.first_mut().map(|sum| &mut sum.array)))
    }

    /// Starts fetching the offloaded sums that the unit's next reduction will add to.
    pub fn read_ahead(&self, unit: usize, ids: &[ParamId]) -> Result<()> {
        let away = |slot: &Slot| self.in_flight.as_ref().is_some_and(|(slots, _)| slots.contains(slot));
        let slots = ids.iter().filter_map(|&id| self.slot(id, unit)).filter(|slot| !away(slot));
        let mut needed = slots.map(|(id, index)| &self.sums[id.0][index]).filter(|sum| !sum.stale);
        needed.try_for_each(|sum| sum.array.read_ahead(&self.storage))
    }

    /// Adds gradients that the caller has checked.
    pub fn add(
        &mut self,
        specs: &[ParamSpec],
        unit: usize,
        gradients: Vec<(ParamId, Option<Buffer>)>,
    ) -> Result<()> {
        let mut terms = Vec::with_capacity(gradients.len());
        for (id, gradient) in gradients {
            self.used[id.0] |= gradient.is_some();
            let gradient = gradient.map(|full| self.device().upload(full)).transpose()?;
            terms.push((self.slot(id, unit).ok_or(Error::UnknownParam(id))?, gradient));
        }
        let Some(deferred) = &mut self.deferred else {
            return self.reduce(specs, terms, |spec| spec.dtype());
        };
        let device = self.topology.world.device();
        let mut wholes = Vec::with_capacity(terms.len());
        for (slot, term) in terms {
            let earlier = deferred.entry(slot).or_default();
            if let Some(term) = term {
                let fresh = earlier.is_none();
                let whole = earlier.take().map_or_else(|| device.scratch(DType::F32, term.len()), Ok)?;
                wholes.push((slot, whole, fresh, term));
            }
        }
        let jobs = wholes.iter_mut().map(|(_, whole, fresh, term)| SumJob {
            sum: whole.view_mut(),
            fresh: *fresh,
            terms: vec![term.view()],
        });
        device.accumulate(jobs.collect())?;
        deferred.extend(wholes.into_iter().map(|(slot, whole, ..)| (slot, Some(whole))));
        Ok(())
    }

    fn reduce(
        &mut self,
        specs: &[ParamSpec],
        terms: Vec<(Slot, Option<Buffer>)>,
        dtype: impl Fn(&ParamSpec) -> DType,
    ) -> Result<()> {
        if terms.is_empty() {
            return Ok(());
        }
        self.land()?;
        let slots: Vec<Slot> = terms.iter().map(|term| term.0).collect();
        let parts = terms.into_iter().map(|((id, index), gradient)| {
            let (spec, sum) = (&specs[id.0], &mut self.sums[id.0][index]);
            let gradient = gradient.map_or(Gradient::Zeros(dtype(spec)), Gradient::Full);
            let fresh = std::mem::take(&mut sum.stale);
            Ok(Reduce { gradient, numel: spec.numel(), sum: sum.array.take(&self.storage, fresh)?, fresh })
        });
        let parts = parts.collect::<Result<_>>()?;
        let call = describe(specs, &slots.iter().map(|slot| slot.0).collect::<Vec<_>>());
        self.in_flight = Some((slots, self.topology.reducers.reduce_scatter(call, parts, self.order)?));
        // With nobody to wait for, the best time to add is while the gradients are in cache.
        if self.topology.reducers.size() == 1 { self.land() } else { Ok(()) }
    }

    fn land(&mut self) -> Result<()> {
        if let Some((slots, pending)) = self.in_flight.take() {
            for ((id, index), buffer) in slots.into_iter().zip(pending.wait()?) {
                self.sums[id.0][index].array.put(&self.storage, buffer)?;
            }
        }
        Ok(())
    }

    /// Collective: completes every parameter's total.
    pub fn settle(&mut self, specs: &[ParamSpec]) -> Result<()> {
        if let Some(deferred) = self.deferred.as_mut().map(std::mem::take) {
            for terms in buckets(deferred, self.bucket, |((id, _), _)| specs[id.0].numel()) {
                self.reduce(specs, terms, |_| DType::F32)?;
            }
        }
        self.land()?;
        self.clear_untouched()?;
        self.fetch_from_other_stages(specs)?;
        self.add_uses()?;
        if self.topology.replicas.size() > 1 { self.join_replicas(specs) } else { Ok(()) }
    }

    /// Collective: lets more be added after [`settle`](Self::settle). Each total becomes its parameter's first sum,
    /// once in the job, and the other sums start from zero.
    pub fn reopen(&mut self, specs: &[ParamSpec]) -> Result<()> {
        let Self { topology, storage, sums, totals, bucket, .. } = self;
        let (reducers, shards) = (topology.reducers.size(), topology.shards.size());
        let carries = reducers > shards || topology.replicas.rank() == 0;
        for (index, sum) in sums.iter_mut().flat_map(|sums| sums.iter_mut().enumerate()) {
            sum.stale = index > 0 || !carries;
        }
        let gradients =
            firsts(sums).zip(totals.iter().flatten()).map(|((id, to), from)| Resharding { id, from, to });
        replicas::redistribute(topology, storage, specs, gradients, (shards, reducers), *bucket)
    }

    fn clear_untouched(&mut self) -> Result<()> {
        let stage = self.topology.stage();
        let untouched = self.sums.iter_mut().flatten().filter(|sum| sum.stale && sum.site.stage == stage);
        let rows = untouched.map(|sum| Row {
            tag: (),
            len: sum.array.len(),
            arrays: vec![Access::Write(&mut sum.array)],
        });
        add_rows(&self.storage, rows.collect(), true)
    }

    /// Every stage that holds a tied weight gets all its sums, and so makes the same update.
    fn fetch_from_other_stages(&mut self, specs: &[ParamSpec]) -> Result<()> {
        let (mut sends, mut receives, mut slots) = (Vec::new(), Vec::new(), Vec::new());
        let stage = self.topology.stage();
        for (id, sums) in self.sums.iter().enumerate() {
            let mut others: Vec<_> =
                sums.iter().map(|sum| sum.site.stage).filter(|&other| other != stage).collect();
            if others.is_empty() {
                continue;
            }
            others.sort_unstable();
            others.dedup();
            for (index, sum) in sums.iter().enumerate() {
                let call =
                    Call::new(format!("the gradient of `{}` in unit {}", specs[id].name(), sum.site.unit));
                if sum.site.stage != stage {
                    receives.push((self.topology.rank_at(sum.site.stage), call));
                    slots.push((id, index));
                    continue;
                }
                for &other in &others {
                    let buffers = vec![sum.array.copy(&self.storage)?];
                    sends.push((
                        self.topology.rank_at(other),
                        call.clone(),
                        Message { header: Vec::new(), buffers },
                    ));
                }
            }
        }
        if !slots.is_empty() {
            for ((id, index), mut message) in
                slots.into_iter().zip(self.topology.world.send_receive(sends, receives)?.wait()?)
            {
                self.sums[id][index].array.put(&self.storage, message.buffers.remove(0))?;
            }
        }
        Ok(())
    }

    fn add_uses(&mut self) -> Result<()> {
        let tied =
            self.sums.iter_mut().filter(|sums| sums.len() > 1).filter_map(|sums| sums.split_first_mut());
        let rows = tied.map(|(first, rest)| {
            let (len, terms) = (first.array.len(), rest.iter().map(|sum| Access::Read(&sum.array)));
            Row { tag: (), len, arrays: terms.chain([Access::Update(&mut first.array)]).collect() }
        });
        add_rows(&self.storage, rows.collect(), false)
    }

    /// Makes the totals those of all the stage's copies.
    fn join_replicas(&mut self, specs: &[ParamSpec]) -> Result<()> {
        let Self { topology, storage, order, sums, totals, bucket, .. } = self;
        let (reducers, shards) = (topology.reducers.size(), topology.shards.size());
        if reducers == shards {
            return replicas::add(topology, storage, specs, firsts(sums), *order, *bucket);
        }
        let gradients =
            firsts(sums).zip(totals.iter_mut().flatten()).map(|((id, from), to)| Resharding { id, from, to });
        replicas::redistribute(topology, storage, specs, gradients, (reducers, shards), *bucket)
    }
}

fn announce_quantization(order: Reduction) {
    const KEY: &str = "zero_quantized_gradients";
    if order == Reduction::Quantized {
        crate::error::warn(&format!(
            "`{KEY}` is lossy: any gradients that cross between machines travel as int4"
        ));
    } else {
        tracing::warn!(
            "`{KEY}` has no effect under ordered reduction, which is the default on one machine's CPUs"
        );
    }
}

/// The first sum of each parameter that has any.
fn firsts(sums: &mut [Vec<Sum>]) -> impl Iterator<Item = (ParamId, &mut Array)> {
    sums.iter_mut().enumerate().filter_map(|(id, sums)| Some((ParamId(id), &mut sums.first_mut()?.array)))
}

/// Adds the arrays that each row reads to the one that it writes.
fn add_rows(storage: &Storage, rows: Vec<Row<'_, ()>>, fresh: bool) -> Result<()> {
    storage.stream(storage.worker(), rows, |pieces| {
        let jobs = pieces.into_iter().map(|mut piece| SumJob {
            sum: piece.outputs.remove(0),
            fresh,
            terms: piece.inputs,
        });
        Ok(storage.worker().accumulate(jobs.collect())?)
    })
}
