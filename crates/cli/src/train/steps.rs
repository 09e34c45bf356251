//! The loop: each step, and the evaluation and the checkpoint that may follow it.

use std::mem;
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::Result;
use candle_core::Device;
use zero_candle::Chain;
use zero_partition::DType;
use zero_partition::comm::Call;
use zero_pipe::Pipeline;

use super::evaluate::{Evaluated, Evaluator};
use super::feed::Feed;
use super::output::Output;
use super::saving::Saver;
use super::start::gather;
use super::{Inputs, State};
use crate::metrics::{Evaluation, Metrics};
use crate::monitor::Monitor;
use crate::stop::{self, Reason, Stopped};

/// A cross-entropy above this has a gradient that does not round to zero.
const LOSS_WITH_A_GRADIENT: f64 = 0.01;

pub struct Steps<'a> {
    pub inputs: &'a Inputs,
    pub pipeline: &'a mut Pipeline<Chain>,
    pub device: &'a Device,
    pub state: &'a mut State,
    pub saver: Saver,
    pub evaluator: Option<Evaluator>,
    pub monitor: Monitor,
    /// On rank 0, which reports.
    pub output: Option<&'a Output>,
}

impl Steps<'_> {
    /// Collective: runs the steps that are left, or fails with [`Stopped`].
    pub fn run(mut self) -> Result<()> {
        let outcome = self.catch_up().and_then(|()| self.train());
        if self.output.is_some_and(|output| !output.is_ours()) {
            self.monitor.abandon();
        }
        outcome
    }

    /// Collective: finds the best checkpoint so far, and evaluates if that is due before the first step.
    fn catch_up(&mut self) -> Result<()> {
        let partition = self.pipeline.partition();
        let (world, done) = (partition.topology().world().clone(), partition.steps());
        let found = match self.output {
            Some(output) => (output.evaluations.last().map(|line| line.step), output.best()?),
            None => (None, None),
        };
        let (evaluated, best) = gather(&world, "finding the last evaluation", &found)?[0];
        if let Some((step, loss)) = best {
            self.saver.consider(step, loss);
        }
        if evaluated != Some(done) {
            // Not --max-time, which would stop every job here if it is shorter than an evaluation.
            if self.evaluate(done, |_| stop::is_asked().then_some(Reason::Signal))?.is_some() {
                return Err(Stopped::BeforeTraining.into());
            }
        }
        self.output.inspect(|output| output.link_best(self.saver.best()));
        Ok(())
    }

    fn train(&mut self) -> Result<()> {
        let Inputs { data, dealer, steps: last, seq_len, config, .. } = self.inputs;
        let topology = self.pipeline.partition().topology().clone();
        let steps = self.pipeline.partition().steps() + 1..=*last;
        let mut feed = Feed::start(&data.train, dealer, &topology, steps.clone())?;
        // An overflow of the gradients alone is how fp16 finds its loss scale.
        let may_overflow = config.half_dtype() == Some(DType::F16);
        let mut had_a_rate = *steps.start() > 1;
        // A step begins where the last one's line was written, so that a wait for a save is counted too. An
        // evaluation is not.
        let mut began = Instant::now();
        for step in steps {
            let span = tracing::debug_span!("step", step).entered();
            let (batches, fed) = feed.next(self.device)?;
            let (loss, report) = self.pipeline.train_batch(&batches)?;
            let (fed, reason) = fed.share(&topology, self.saver.reason_to_stop())?;
            if self.output.is_some() && self.state.fed.cut == 0 && fed.cut > 0 && step < *last {
                tracing::warn!("step {step} is the first to cut a sample to {seq_len} tokens (--seq-len)");
            }
            (self.state.step, self.state.fed) = (step, self.state.fed + fed);
            self.state.skipped += u64::from(report.skipped());
            had_a_rate |= !report.skipped() && report.lr() > 0.0;
            let is_finite = (loss.mean().is_finite() || loss.weight() == 0.0)
                && (report.grad_norm().is_some() || may_overflow);
            // Weights that have blown up can saturate a norm, and then give a finite loss with no gradient at all.
            let has_vanished = report.grad_norm() == Some(0.0) && loss.mean() > LOSS_WITH_A_GRADIENT;
            self.state.is_suspect = !is_finite || has_vanished;

            let metrics = Metrics {
                step,
                loss: Some(loss.mean()).filter(|loss| loss.is_finite()),
                grad_norm: report.grad_norm(),
                lr: report.lr(),
                loss_scale: report.loss_scale(),
                skipped: report.skipped(),
                tokens: fed.tokens,
                seconds: mem::replace(&mut began, Instant::now()).elapsed().as_secs_f64(),
            };
            self.output.iter().try_for_each(|output| output.record(&metrics))?;
            self.monitor.step(&metrics)?;

            let paused = Instant::now();
            let reason = match reason.filter(|_| step < *last) {
                None => self.evaluate(step, Saver::reason_to_stop)?,
                reason => reason,
            };
            began += paused.elapsed();
            self.save(step, reason.is_some())?;
            drop(span);
            self.monitor.flush()?;
            if let Some(reason) = reason {
                return Err(Stopped::Saved { step, reason }.into());
            }
        }
        if !had_a_rate && self.output.is_some() && self.pipeline.partition().updates() > 0 {
            tracing::warn!(
                "the learning rate was 0 in every step, so nothing was learned; see --lr and the warm-up"
            );
        }
        Ok(())
    }

    /// Collective: evaluates if that is due after `step`. It gives up, and says why, once a rank has a `reason` to.
    fn evaluate(&mut self, step: u64, reason: impl Fn(&Saver) -> Option<Reason>) -> Result<Option<Reason>> {
        let Some(evaluator) = self.evaluator.as_mut().filter(|evaluator| evaluator.is_due(step)) else {
            return Ok(None);
        };
        let Evaluated { loss, tokens, seconds } =
            match evaluator.run(self.pipeline, self.device, || reason(&self.saver))? {
                ControlFlow::Break(reason) => return Ok(Some(reason)),
                ControlFlow::Continue(evaluated) => evaluated,
            };
        let (shown, finite) = (loss.unwrap_or(f64::NAN), loss.filter(|loss| loss.is_finite()));
        if let Some(output) = self.output {
            output.record_evaluation(&Evaluation { step, loss: finite, tokens, seconds })?;
            tracing::info!("step {step}: evaluation loss {shown:.4}, perplexity {:.2}", shown.exp());
        }
        self.monitor.evaluation(step, shown);
        match finite {
            Some(loss) if step > 0 && !self.state.is_suspect => self.saver.consider(step, loss),
            None if loss.is_some() => self.state.is_suspect = true,
            _ => {}
        }
        self.wait_for_disk("recording an evaluation")?;
        Ok(None)
    }

    /// Collective: saves `step` if that is due or the run `stops`, and moves an earlier save on.
    fn save(&mut self, step: u64, stops: bool) -> Result<()> {
        let (is_last, is_best) = (step == self.inputs.steps, self.saver.best() == Some(step));
        let is_due = self.saver.is_due(step, self.inputs, !self.state.is_suspect);
        if stops || is_best || is_due {
            self.output.iter().try_for_each(|output| output.prepare_save())?;
            self.wait_for_disk("preparing a save")?;
            self.saver.checkpoints.save(self.pipeline.partition(), serde_json::to_value(&*self.state)?)?;
            self.output.inspect(|_| self.inputs.data.warn_if_changed());
        }
        if stops || is_best || is_last {
            self.saver.checkpoints.wait()?;
        }
        self.saver.checkpoints.poll()?;
        self.output
            .filter(|output| is_best && output.is_ours())
            .inspect(|output| output.link_best(Some(step)));
        Ok(())
    }

    /// Collective: rank 0 has been syncing files, which may take longer than an ordinary call waits.
    fn wait_for_disk(&self, purpose: &'static str) -> Result<()> {
        Ok(self.pipeline.partition().topology().world().barrier(Call::new(purpose).patient())?)
    }
}
