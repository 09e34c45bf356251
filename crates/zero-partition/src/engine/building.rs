//! From a [`Setup`] and a model to an engine.

use std::sync::Arc;

use super::residency::Residency;
use super::run::Passes;
use super::{Engine, Model};
use crate::error::{Error, Result, warn};
use crate::layout::{self, Layout};
use crate::param::ParamId;
use crate::partition::Partition;
use crate::setup::Setup;
use crate::topology::Placement;

impl Setup<'_> {
    /// Collective: shards and loads a model, to be driven unit by unit.
    ///
    /// # Errors
    /// As for [`partition`](Self::partition), if the config's batch sizes do not fit the ranks, and if it asks
    /// for pipeline stages.
    pub fn engine<M: Model>(self, model: M) -> Result<Engine<M>> {
        let units = model.units().len();
        if units == 0 {
            return Err(Error::Layout("the model has no units; add at least one".into()));
        }
        let ranks = self.comm.size();
        match self.config.pipeline_stages() {
            None | Some(1) => {}
            Some(stages) if ranks.is_multiple_of(stages) => {
                return Err(Error::Layout(format!(
                    "`pipeline.stages` is {stages}, but an engine runs the whole model on every rank; \
                     build it with `zero_pipe::Pipeline::new`, or remove the key"
                )));
            }
            // DeepSpeed never reads the key, so real files carry stale values.
            Some(stages) if self.comm.rank() == 0 => {
                warn(&format!(
                    "`pipeline.stages` has no effect: {stages} stages cannot share {ranks} rank(s)"
                ));
            }
            Some(_) => {}
        }
        self.stage(model, Placement::new(vec![0, units], 1)?)
    }

    /// Collective: the engine of this rank's pipeline stage, which loads only that stage's parameters.
    /// `zero-pipe` calls this, and drives the result through [`Engine::begin`].
    ///
    /// # Errors
    /// As for [`engine`](Self::engine), and if the placement does not fit the model or the ranks.
    pub fn stage<M: Model>(self, model: M, placement: Placement) -> Result<Engine<M>> {
        Engine::new(self, model, placement)
    }
}

impl<M: Model> Engine<M> {
    fn new(setup: Setup<'_>, mut model: M, placement: Placement) -> Result<Self> {
        let (config, recompute) = (setup.config, setup.recompute || !model.evicts_under_tape());
        let passes = Passes::new(&setup);
        let (units, bounds) = (model.units().len(), placement.bounds());
        if bounds.last() != Some(&units) {
            return Err(Error::Layout(format!(
                "stage bounds {bounds:?} must end at the number of units, {units}"
            )));
        }
        let topology = setup.agree(model.params(), model.units(), &placement)?;
        let batch = setup.batch(topology.data_ranks())?;
        model
            .attach(setup.comm.device())
            .map_err(Error::callback(|| "attaching the model to the device".into()))?;
        let initialiser = model.initialiser(setup.job_seed());
        let setup = Setup { source: setup.source.or(Some(&*initialiser)), ..setup };
        let mut partition =
            Partition::new(setup, topology, model.params().to_vec(), model.units(), &placement)?;
        partition.global_batch = Some(batch.global());
        let mut declared = model.params().iter().enumerate();
        if let Some((_, spec)) =
            declared.find(|(id, spec)| !spec.is_trainable() && partition.is_trainable(ParamId(*id)))
        {
            return Err(spec.error(
                "was unfrozen in the checkpoint's run, but this model computes no gradient for it; declare it trainable",
            ));
        }

        let (specs, stage) = (partition.params(), partition.topology().stage());
        let layout = Layout::new(config, specs, model.units(), &placement, stage)?;
        let mut residency = Residency::new(config, specs, model.units(), layout);
        residency.restore_persistent(&partition, &mut model)?;
        Ok(Self {
            first_trainable: layout::first_trainable(model.units(), |id| {
                partition.params()[id.0].is_trainable()
            }),
            batch,
            half: config.half_dtype(),
            replay_checked: vec![false; units],
            gradients_checked: false,
            loss_shape: Vec::new(),
            forwards: 0,
            backward_ran: false,
            batches: 0,
            identity: Arc::default(),
            model,
            partition,
            residency,
            placement,
            passes,
            recompute,
        })
    }
}
