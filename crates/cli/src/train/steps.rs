//! The loop: each step, and the evaluation and the checkpoint that may follow it.

use std::mem;
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::Result;
use candle_core::Device;
use zero_candle::Chain;
use zero_partition::comm::Call;
use zero_partition::{DType, Loss, StepReport};
use zero_pipe::Pipeline;
use zero_run::{Error, Fed, Feed, Metrics, Reporter, RunFolder, Saver, StopReason, stop};

use super::args::{Args, Interval};
use super::inputs::Inputs;
use crate::state::State;

/// A cross-entropy above this has a gradient that does not round to zero.
const LOSS_WITH_A_GRADIENT: f64 = 0.01;

pub struct Steps<'a> {
    pub args: &'a Args,
    pub inputs: &'a Inputs,
    pub pipeline: &'a mut Pipeline<Chain>,
    pub device: &'a Device,
    pub state: &'a mut State,
    pub saver: Saver,
    pub reporter: Reporter<'a>,
    /// On rank 0, which reports.
    pub folder: Option<&'a RunFolder>,
    /// The operations a second that all ranks' devices can do, if that is known.
    pub peak: Option<f64>,
    pub has_evaluated: bool,
}

impl Steps<'_> {
    /// Collective: runs the steps that are left, unless the run is [stopped](Error::is_stop).
    pub fn run(mut self) -> Result<()> {
        let outcome = self.catch_up().and_then(|()| self.train());
        if self.folder.is_some_and(|folder| !folder.is_ours()) {
            self.reporter.abandon();
        }
        outcome
    }

    /// Collective: evaluates before the first step if that is due, as it is after a stop that dropped an evaluation.
    fn catch_up(&mut self) -> Result<()> {
        let partition = self.pipeline.partition();
        let done = partition.steps();
        if self.saver.begin(partition, self.folder, self.inputs.steps)? != Some(done) {
            // Not --max-time, which would stop every job here if it is shorter than an evaluation.
            if self.evaluate(done, |_| stop::is_asked().then_some(StopReason::Signal))?.is_some() {
                return Err(Error::StoppedBeforeTraining.into());
            }
            self.saver.link_best(self.folder);
        }
        Ok(())
    }

    fn train(&mut self) -> Result<()> {
        let Inputs { llama, data, dealer, steps: last, seq_len, .. } = self.inputs;
        let (partition, leads) = (self.pipeline.partition(), self.folder.is_some());
        let (steps, flops) = (partition.steps() + 1..=*last, llama.config().flops(partition.params()));
        let mut feed =
            Feed::start(&data.train, dealer, partition.topology(), steps.clone())?.counting(&flops);
        let (mut had_a_rate, mut operations, mut seconds) = (*steps.start() > 1, 0.0, 0.0);
        // A step begins where the last one's line was written, so that a wait for a save is counted too. An
        // evaluation is not.
        let mut began = Instant::now();
        for step in steps {
            let span = tracing::debug_span!("step", step).entered();
            let (loss, report) = self.pipeline.train_batch(&feed.next_step(self.device)?)?;
            let end = feed.end_step(self.saver.reason_to_stop())?;
            if leads && self.state.fed.cut() == 0 && end.fed().cut() > 0 && step < *last {
                tracing::warn!("step {step} is the first to cut a sample to {seq_len} tokens (--seq-len)");
            }
            (self.state.step, self.state.fed) = (step, self.state.fed + end.fed());
            self.state.skipped += u64::from(report.skipped());
            self.state.is_suspect = self.is_suspect(&loss, &report);
            had_a_rate |= !report.skipped() && report.lr() > 0.0;

            let took = mem::replace(&mut began, Instant::now()).elapsed().as_secs_f64();
            let metrics = Metrics::new(loss.mean(), &report, end.fed().tokens(), took)
                .with_peak_share(self.peak.map(|peak| end.operations() / took / peak));
            (operations, seconds) = (operations + end.operations(), seconds + took);
            self.folder.iter().try_for_each(|folder| folder.record(&metrics))?;
            self.reporter.step(&metrics, &report)?;

            let paused = Instant::now();
            let reason = match end.stop().filter(|_| step < *last) {
                None => self.evaluate(step, Saver::reason_to_stop)?,
                reason => reason,
            };
            began += paused.elapsed();
            let (partition, state) = (self.pipeline.partition(), || serde_json::json!(self.state));
            if self.saver.after_step(partition, self.folder, !self.state.is_suspect, reason, state)? && leads
            {
                data.warn_if_changed();
            }
            drop(span);
            self.reporter.flush()?;
            if let Some(reason) = reason {
                return Err(Error::stopped(step, reason).into());
            }
        }
        if let Some(peak) = self.peak.filter(|_| leads && seconds > 0.0) {
            let (percent, tflops) = (100.0 * operations / seconds / peak, (peak / 1e9).round() / 1e3);
            tracing::info!("the steps reached {percent:.1}% of the devices' peak of {tflops} TFLOP/s");
        }
        if leads && !had_a_rate && self.pipeline.partition().updates() > 0 {
            tracing::warn!(
                "the learning rate was 0 in every step, so nothing was learned; see --lr and the warm-up"
            );
        }
        Ok(())
    }

    /// Whether a step shows signs of divergence.
    fn is_suspect(&self, loss: &Loss, report: &StepReport) -> bool {
        // An overflow of the gradients alone is how fp16 finds its loss scale.
        let may_overflow = self.inputs.config.half_dtype() == Some(DType::F16);
        let is_finite = (loss.mean().is_finite() || loss.weight() == 0.0)
            && (report.grad_norm().is_some() || may_overflow);
        // Weights that have blown up can saturate a norm, and then give a finite loss with no gradient at all.
        !is_finite || report.grad_norm() == Some(0.0) && loss.mean() > LOSS_WITH_A_GRADIENT
    }

    /// Collective: evaluates if that is due after `step`. It gives up, and says why, once a rank has a `reason` to.
    fn evaluate(
        &mut self,
        step: u64,
        reason: impl Fn(&Saver) -> Option<StopReason>,
    ) -> Result<Option<StopReason>> {
        let Inputs { data, dealer, eval_dealer, steps: last, seq_len, .. } = self.inputs;
        let every = self.args.eval_every.unwrap_or(Interval::Epoch).steps(dealer.steps_per_epoch());
        let is_due =
            if step == 0 { self.args.eval_on_start } else { step.is_multiple_of(every) || step == *last };
        let (Some(data), Some(dealer), true) = (&data.eval, eval_dealer, is_due) else { return Ok(None) };
        let (evaluation, fed) =
            match zero_run::evaluate(self.pipeline, data, dealer, self.device, || reason(&self.saver))? {
                ControlFlow::Break(reason) => return Ok(Some(reason)),
                ControlFlow::Continue(evaluated) => evaluated,
            };
        if let Some(folder) = self.folder {
            if !mem::replace(&mut self.has_evaluated, true) {
                warn_of_cuts(fed, "evaluation samples", *seq_len);
            }
            folder.record_evaluation(&evaluation)?;
        }
        self.reporter.evaluation(&evaluation);
        match evaluation.loss() {
            Some(loss) if !loss.is_finite() => self.state.is_suspect = true,
            Some(loss) if step > 0 && !self.state.is_suspect => self.saver.consider(step, loss),
            _ => {}
        }
        // Rank 0's disk may take longer than an ordinary call waits.
        self.pipeline
            .partition()
            .topology()
            .world()
            .barrier(Call::new("recording an evaluation").patient())?;
        Ok(None)
    }
}

/// Warns if any of the samples that were `fed`, called `what`, were cut.
pub fn warn_of_cuts(fed: Fed, what: &str, seq_len: usize) {
    let (samples, cut, emptied) = (fed.samples(), fed.cut(), fed.emptied());
    let loss =
        if emptied > 0 { format!(", which left {emptied} with nothing to predict") } else { String::new() };
    if cut > 0 {
        tracing::warn!(
            "{cut} of {samples} {what} were cut to {seq_len} tokens{loss}; raise --seq-len to keep more"
        );
    }
}
