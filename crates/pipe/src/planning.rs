//! A pipeline's part in a plan.

use zero_partition::Result;
use zero_partition::plan::Planner;

use crate::{Schedule, Stages};

impl Stages {
    /// `planner`'s job as this pipeline, with the placement and the schedule that a [`Pipeline`](crate::Pipeline) gets.
    ///
    /// ```
    /// use zero_partition::plan::{Planner, UnitCost};
    /// use zero_partition::{Config, DType, ParamId, ParamSpec, UnitSpec};
    /// use zero_pipe::{ScheduleKind, Stages};
    ///
    /// let params: Vec<_> = (0..4).map(|id| ParamSpec::new(format!("w{id}"), [8], DType::F32)).collect();
    /// let units: Vec<_> = (0..4).map(|id| UnitSpec::new(format!("u{id}"), [ParamId::new(id)])).collect();
    /// let config: Config = "{train_batch_size: 4, train_micro_batch_size_per_gpu: 1}".parse()?;
    /// let planner = Planner::new(&config, &params, &units, 2).costs(|_| vec![UnitCost::new(0.0).flops(1e15, 1e15, 1e15); 4]);
    ///
    /// let seconds = |kind| Stages::new(2).schedule(kind).plan(planner.clone())?.plan().map(|plan| plan.step_seconds());
    /// // 1F1B takes 5 micro-batches' time for 4.
    /// assert_eq!(seconds(ScheduleKind::OneFOneB)?.round(), 75.0);
    /// assert!(seconds(ScheduleKind::ZeroBubbleV)? < 65.0);
    /// # Ok::<(), zero_partition::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`placement`](Self::placement).
    pub fn plan<'a>(&self, planner: Planner<'a>) -> Result<Planner<'a>> {
        let (kind, stages) = (self.kind, self.count);
        planner.pipeline(
            |elements| self.placement(elements),
            move |micro_batches| {
                let schedule = Schedule::training(kind, stages, micro_batches)?;
                Ok((0..stages).map(|stage| schedule.passes(stage).collect()).collect())
            },
        )
    }
}
