//! The gradients between a backward pass and the step: completing, measuring, scaling and discarding them.

use std::cell::{OnceCell, RefCell};

use zero_device::{DType, MomentumJob, MomentumStep, SquareSum};

use super::Partition;
use super::sums::Sums;
use crate::agreement::agree;
use crate::error::{Error, Result};
use crate::param::{ParamId, ParamSpec};
use crate::storage::{Access, Array, Row};

/// The sums, in one of two cells. Reading a gradient completes it, which moves them through a shared reference.
pub(super) struct Gradients {
    /// While terms are added.
    open: RefCell<Option<Sums>>,
    /// While each parameter's total is complete.
    settled: OnceCell<Sums>,
    /// The loss scale of the settled totals, once they have been used or discarded. The next term starts from zero.
    spent: Option<f64>,
}

const IN_ONE_CELL: &str = "the sums are open or settled";

impl Gradients {
    pub fn new(sums: Sums) -> Self {
        Self { open: RefCell::new(Some(sums)), settled: OnceCell::new(), spent: None }
    }

    /// The sums, open or settled.
    pub fn sums(&mut self) -> &mut Sums {
        self.settled.get_mut().or(self.open.get_mut().as_mut()).expect(IN_ONE_CELL)
    }

    /// The parameter's whole gradient shard, from [`settle`](Self::settle) until the next [`open`](Self::open).
    pub fn total(&self, id: ParamId) -> Option<&Array> {
        self.settled.get()?.total(id)
    }

    /// Starts fetching the offloaded sums that the unit's next reduction will add to.
    pub fn read_ahead(&self, unit: usize, ids: &[ParamId]) -> Result<()> {
        self.open.borrow().as_ref().map_or(Ok(()), |sums| sums.read_ahead(unit, ids))
    }

    /// Collective: the sums, to add to.
    pub fn open(&mut self, specs: &[ParamSpec]) -> Result<&mut Sums> {
        if let Some(sums) = self.settled.take() {
            let sums = self.open.get_mut().insert(sums);
            if self.spent.take().is_some() { sums.clear() } else { sums.reopen(specs) }?;
        }
        Ok(self.sums())
    }

    /// Collective: the sums, with their totals complete.
    fn settle(&self, specs: &[ParamSpec]) -> Result<&Sums> {
        let mut open = self.open.borrow_mut();
        open.as_mut().map(|sums| sums.settle(specs)).transpose()?;
        Ok(self.settled.get_or_init(|| open.take().expect(IN_ONE_CELL)))
    }

    /// Follows a step under this loss scale.
    pub fn spend(&mut self, scale: f64) {
        self.spent = self.settled.get().map(|_| scale);
    }

    pub fn is_spent(&self) -> bool {
        self.spent.is_some()
    }

    /// Whether this rank has given a gradient that no step has used.
    pub fn is_pending(&mut self) -> bool {
        !self.is_spent() && self.sums().used.contains(&true)
    }
}

impl Partition {
    /// Collective: the L2 norm of each parameter's gradient, by id, without the loss scale.
    ///
    /// Every rank and stage gets the same, with the same bits on any layout. A gradient that is not finite has an
    /// infinite norm, and a frozen or unused parameter 0. After a step they are that step's, before its clipping.
    ///
    /// ```
    /// # use zero_partition::{Buffer, Config, DType, Job, ParamId, ParamSpec, Setup};
    /// # let (comm, config) = (Job::new().join()?, Config::default());
    /// let specs = vec![ParamSpec::new("w", [2], DType::F32), ParamSpec::new("base", [2], DType::F32).frozen()];
    /// let mut partition = Setup::new(&comm, &config).partition(specs)?;
    /// partition.reduce_scatter(vec![(ParamId::new(0), Some(Buffer::from_vec(vec![3f32, 4.0])))])?;
    /// assert_eq!(partition.gradient_norms()?, [5.0, 0.0]);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If the job has failed.
    pub fn gradient_norms(&self) -> Result<Vec<f64>> {
        self.settled()?;
        let mut squares = vec![SquareSum::default(); self.specs.len()];
        for (id, _) in self.first_copies().filter(|(id, _)| self.is_trainable(*id)) {
            squares[id.0] = self.end_job_on_error(self.survey([id].into_iter(), &[]))?.0;
        }
        let mine: Vec<u8> = squares.iter().flat_map(|sum| sum.to_bytes()).collect();
        // Only one rank receives a sum for each parameter from each rank, and the others just the norms.
        let (world, mut norms) = (&self.topology.world, Vec::new());
        if let Some(all) = world.gather_bytes("the gradients' squares", 0, &mine)? {
            let scale = self.gradients.spent.unwrap_or(self.scaler.scale());
            norms.extend((0..squares.len()).map(|id| {
                let sums = all.iter().map(|rank| SquareSum::from_bytes(rank.as_chunks().0[id]));
                sums.fold(SquareSum::default(), SquareSum::merge)
                    .norm()
                    .map_or(f64::INFINITY, |norm| norm / scale)
            }));
        }
        let all = world.exchange("the gradients' norms", bytemuck::cast_slice(&norms))?;
        Ok(bytemuck::pod_collect_to_vec(&all[0]))
    }

    /// Collective: multiplies each trainable parameter's gradient by its `factor`, in fp32 and where it lies.
    ///
    /// With [`gradient_norms`](Self::gradient_norms), this is your own clipping. The config's, if any, follows at the
    /// step. A gradient that is not finite stays so, and the step is skipped.
    ///
    /// ```
    /// # use zero_partition::{Buffer, Config, DType, Job, ParamId, ParamSpec, Setup};
    /// # let (comm, config) = (Job::new().join()?, Config::default());
    /// # let mut partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [2], DType::F32)])?;
    /// partition.reduce_scatter(vec![(ParamId::new(0), Some(Buffer::from_vec(vec![3f32, 4.0])))])?;
    /// let norms = partition.gradient_norms()?;
    /// partition.scale_gradients(|id| (2.5 / norms[id.index()]).min(1.0))?; // each parameter on its own
    /// assert_eq!(partition.step()?.grad_norm(), Some(2.5));
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// On every rank, with nothing changed: if the step has already been taken, or a factor is not finite or differs
    /// between ranks.
    #[doc(alias = "clip_grad_norm_")]
    pub fn scale_gradients(&mut self, mut factor: impl FnMut(ParamId) -> f64) -> Result<()> {
        let trainable = (0..self.specs.len()).map(ParamId).filter(|&id| self.is_trainable(id));
        let factors: Vec<_> = trainable.map(|id| (id, factor(id) as f32)).collect();
        let fact = |(id, factor): &(ParamId, f32)| {
            (format!("the factor of `{}`'s gradient", self.specs[id.0].name()), factor.to_string())
        };
        agree(&self.topology.world, factors.iter().map(fact).collect())?;
        let mut by_id = vec![1.0; self.specs.len()];
        for (id, factor) in factors {
            if !factor.is_finite() {
                return Err(self.specs[id.0]
                    .error(format!("cannot have its gradient scaled by {factor}; use a finite factor")));
            }
            by_id[id.0] = factor;
        }
        self.settle_to_change()?;
        let scaled = self.scale(by_id);
        self.end_job_on_error(scaled)
    }

    /// SGD's kernel does it: with a zero gradient, all that is left of an update is the decay.
    fn scale(&mut self, factors: Vec<f32>) -> Result<()> {
        let totals = self.gradients.sums().totals_mut().zip(factors).filter(|(_, factor)| *factor != 1.0);
        let rows = totals.filter_map(|(total, tag)| {
            total.map(|total| Row { tag, len: total.len(), arrays: vec![Access::Update(total)] })
        });
        let worker = self.storage.worker();
        self.storage.stream(worker, rows.collect(), |pieces| {
            let longest = pieces.iter().map(|piece| piece.outputs[0].len()).max().unwrap_or(0);
            let zeros = worker.zeros(DType::F32, longest)?;
            let jobs = pieces.into_iter().map(|mut piece| {
                let step = MomentumStep { shrink: *piece.tag, ..bytemuck::Zeroable::zeroed() };
                let master = piece.outputs.remove(0);
                MomentumJob {
                    step,
                    gradient: zeros.view().range(0..master.len()),
                    master,
                    moment: None,
                    weight: None,
                }
            });
            Ok(worker.momentum(jobs.collect())?)
        })
    }

    /// Collective: forgets the gradients since the last step.
    ///
    /// Go on with another batch, or call `step` to count this one as skipped. Either way the weights, the optimizer's
    /// state and the schedule stay; running statistics keep what the forward passes gave them. Gradients that are not
    /// finite count as they would in a step: a dynamic loss scale falls, and ten in a row are a divergence.
    ///
    /// ```
    /// # use zero_partition::{Buffer, Config, DType, Job, ParamId, ParamSpec, Setup};
    /// # let (comm, config) = (Job::new().join()?, Config::default());
    /// # let mut partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [1], DType::F32)])?;
    /// partition.reduce_scatter(vec![(ParamId::new(0), Some(Buffer::from_vec(vec![1e6f32])))])?;
    /// if partition.gradient_norms()?[0] > 100.0 {
    ///     partition.discard_gradients()?;
    /// }
    /// assert!(partition.step()?.skipped());
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If the run has diverged, as for [`step`](Self::step), or only some ranks call it.
    #[doc(alias = "zero_grad")]
    pub fn discard_gradients(&mut self) -> Result<()> {
        const CALL: &str = "discard the gradients";
        let mut judged = Ok(());
        if self.gradients.is_spent() {
            self.topology.world.barrier(CALL)?;
        } else if self.verdict(CALL, 0, &[])?.norm.is_none() {
            let explained = self.scaler.is_dynamic();
            judged = self.move_scale(true).and_then(|()| self.note_overflow(self.steps + 1, explained));
        }
        self.gradients.spend(self.scaler.scale());
        let cleared = self.gradients.open(&self.specs).and_then(Sums::clear);
        self.changes.discarded = true;
        self.end_job_on_error(cleared).and(judged)
    }

    /// Whether the gradients are still to be used by a step.
    pub(crate) fn awaits_step(&self) -> bool {
        !self.gradients.is_spent()
    }

    /// Collective: starts a step's gradients, on the stages that will add nothing to them too.
    pub(crate) fn open_gradients(&mut self) -> Result<()> {
        let opened = self.gradients.open(&self.specs).map(drop);
        self.end_job_on_error(opened)
    }

    /// Collective: the sums, with their totals complete.
    pub(super) fn settled(&self) -> Result<&Sums> {
        self.end_job_on_error(self.gradients.settle(&self.specs))
    }

    /// Collective: completes the totals, unless a step has used them.
    pub(super) fn settle_to_change(&self) -> Result<()> {
        if self.gradients.is_spent() {
            return Err(Error::Misuse(
                "the step has already used these gradients; change them between the backward pass and `step`, \
                 with `backward_batch` in place of `train_batch`",
            ));
        }
        self.settled().map(drop)
    }
}
