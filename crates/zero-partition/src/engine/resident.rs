//! A scope in which every rank has the whole model, and needs no other rank to run it.

use std::fmt;

use zero_comm::{Call, Message};

use super::residency::{evict, install};
use super::{Engine, MicroBatch, Model};
use crate::buckets::buckets;
use crate::error::Result;
use crate::param::ParamId;

/// A model with all its weights gathered on this rank, from [`Engine::keep_gathered`] until this is dropped.
///
/// Nothing here is collective, dropping included. So ranks may run different numbers of passes, as they do in
/// generation. One that finishes early waits in its next collective, for at most the job's timeout.
///
/// A cache is data like any other. It enters as an [exact input](MicroBatch::exact_input), and each unit passes
/// on the entries of the others with its own.
///
/// ```
/// use zero_partition::{Engine, MicroBatch, Model, Result};
///
/// /// The model takes a token and its cache, and returns the next token and the longer cache.
/// fn generate<M: Model>(engine: &mut Engine<M>, prompt: M::Tensor, is_last: fn(&M::Tensor) -> bool) -> Result<Vec<M::Tensor>> {
///     let mut model = engine.keep_gathered()?;
///     let (mut state, mut tokens) = (vec![prompt], Vec::new());
///     while !tokens.last().is_some_and(is_last) {
///         let batch = state.into_iter().fold(MicroBatch::new(0.0), |batch, tensor| batch.exact_input("state", tensor));
///         state = model.forward(&batch)?;
///         tokens.push(state[0].clone());
///     }
///     Ok(tokens)
/// }
/// ```
///
/// No step can come while it lives:
///
/// ```compile_fail,E0499
/// # fn step<M: zero_partition::Model>(engine: &mut zero_partition::Engine<M>) -> zero_partition::Result<()> {
/// let model = engine.keep_gathered()?;
/// engine.step()?;
/// # Ok(())
/// # }
/// ```
#[must_use = "the weights are released when this is dropped"]
pub struct Resident<'a, M: Model> {
    engine: &'a mut Engine<M>,
    /// This stage's parameters that were gathered for the scope, in order.
    gathered: Vec<ParamId>,
    /// Other stages' parameters.
    received: Vec<ParamId>,
}

impl<M: Model> Engine<M> {
    /// Collective over all stages: gives every rank the whole model, whatever the config's budgets, for forward
    /// passes that need no collective. A pipeline's stage receives the other stages' weights too.
    ///
    /// Every rank needs room for all the weights, in the dtypes that they are computed in.
    ///
    /// # Errors
    /// If the weights do not fit, or the model or a collective fails. That ends the job.
    pub fn keep_gathered(&mut self) -> Result<Resident<'_, M>> {
        self.catch_up(false)?;
        let gathered = self.residency.install_all(&self.partition, &mut self.model);
        let gathered = self.end_job_on_error(gathered)?;
        let mut resident = Resident { engine: self, gathered, received: Vec::new() };
        let stages = resident.engine.partition.topology().stages();
        for (to, from) in (0..stages).flat_map(|to| (0..stages).map(move |from| (to, from))) {
            let sent = resident.send(from, to);
            resident.engine.end_job_on_error(sent)?;
        }
        Ok(resident)
    }
}

impl<M: Model> Resident<'_, M> {
    /// The last unit's outputs, without dropout and without tapes. The micro-batch's weight is not used.
    ///
    /// # Errors
    /// If an input is unusable, or the model fails. That ends the job.
    pub fn forward(&mut self, batch: &MicroBatch<M::Tensor>) -> Result<Vec<M::Tensor>> {
        let outputs = self.engine.infer(batch);
        self.engine.end_job_on_error(outputs)
    }

    /// The model, with every parameter installed.
    pub fn model(&self) -> &M {
        &self.engine.model
    }

    /// Gives stage `to` the parameters that it lacks, and that stage `from` is the first to hold.
    fn send(&mut self, from: usize, to: usize) -> Result<()> {
        let Engine { residency, partition, model, .. } = &mut *self.engine;
        let (topology, specs) = (partition.topology(), partition.params());
        if ![from, to].contains(&residency.layout.stage) {
            return Ok(());
        }
        let travels = |id: &ParamId| {
            let sites = &residency.layout.sites[id.0];
            sites[0].stage == from && sites.iter().all(|site| site.stage != to)
        };
        let ids = (0..specs.len()).map(ParamId).filter(travels);
        for ids in buckets(ids, residency.bucket, |id| specs[id.0].numel()) {
            let call = Call::new(format!("the weights from `{}` on", specs[ids[0].0].name())).about(&ids);
            let world = topology.world();
            if topology.stage() == from {
                let buffers = partition.allgather_params_coalesced(&ids)?.wait()?;
                let message = Message { header: Vec::new(), buffers };
                world.send_receive(vec![(topology.rank_at(to), call, message)], Vec::new())?.wait()?;
            } else {
                let receive = world.send_receive(Vec::new(), vec![(topology.rank_at(from), call)])?;
                install(&ids, receive.wait()?.remove(0).buffers, partition, model)?;
                self.received.extend(ids);
            }
        }
        Ok(())
    }

    fn release(&mut self) -> Result<()> {
        let Engine { residency, partition, model, .. } = &mut *self.engine;
        residency.forget(|id| self.gathered.binary_search(&id).is_ok(), partition, model)?;
        self.received.iter().try_for_each(|&id| evict(id, partition, model))?;
        partition.device().trim();
        Ok(())
    }
}

impl<M: Model> Drop for Resident<'_, M> {
    fn drop(&mut self) {
        let released = self.release();
        _ = self.engine.end_job_on_error(released);
    }
}

impl<M: Model> fmt::Debug for Resident<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resident({:?})", self.engine)
    }
}
