//! The loss on held-out samples.
//!
//! A request to stop does not wait for an evaluation. The resumed run makes up for the one that was dropped.

use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::Result;
use candle_core::Device;
use zero_candle::Chain;
use zero_data::{Dataset, Dealer};
use zero_partition::Trainer;

use super::args::Interval;
use super::feed::{Fed, Feed};
use super::{Args, Inputs};
use crate::stop::Reason;

pub struct Evaluator {
    data: Dataset,
    dealer: Dealer,
    every: u64,
    on_start: bool,
    last_step: u64,
    /// On rank 0, the sequence length, until the samples that it cuts have been reported.
    unreported: Option<usize>,
}

pub struct Evaluated {
    /// None if every label was cut off.
    pub loss: Option<f64>,
    pub tokens: u64,
    pub seconds: f64,
}

impl Evaluator {
    /// None if there are no held-out samples.
    pub fn new(args: &Args, inputs: &Inputs, reports: bool) -> Option<Self> {
        let (data, dealer) = inputs.data.eval.clone().zip(inputs.eval_dealer.clone())?;
        Some(Self {
            data,
            dealer,
            every: args.eval_every.unwrap_or(Interval::Epoch).steps(inputs.dealer.steps_per_epoch()),
            on_start: args.eval_on_start,
            last_step: inputs.steps,
            unreported: reports.then_some(inputs.seq_len),
        })
    }

    pub fn is_due(&self, step: u64) -> bool {
        if step == 0 { self.on_start } else { step.is_multiple_of(self.every) || step == self.last_step }
    }

    /// Collective. It gives up, and says why, once a rank has a `reason` to.
    pub fn run(
        &mut self,
        trainer: &mut dyn Trainer<Model = Chain>,
        device: &Device,
        reason: impl Fn() -> Option<Reason>,
    ) -> Result<ControlFlow<Reason, Evaluated>> {
        let _span = tracing::debug_span!("evaluation").entered();
        let (began, topology) = (Instant::now(), trainer.partition().topology().clone());
        let (mut sum, mut weight, mut total) = (0.0, 0.0, Fed::default());
        // In batches like those of training, so that the sum has the same bits on any number of ranks.
        let count = self.dealer.steps_per_epoch();
        let mut feed = Feed::start(&self.data, &self.dealer, &topology, 1..=count)?;
        for batch in 1..=count {
            let (batches, fed) = feed.next(device)?;
            let loss = trainer.eval_batch(&batches)?;
            if loss.weight() > 0.0 {
                sum += loss.mean() * loss.weight();
                weight += loss.weight();
            }
            match fed.share(&topology, reason().filter(|_| batch < count))? {
                (fed, None) => total = total + fed,
                (_, Some(reason)) => return Ok(ControlFlow::Break(reason)),
            }
        }
        self.unreported.take().inspect(|&seq_len| total.warn_of_cuts("evaluation samples", seq_len));
        let (loss, seconds) = ((weight > 0.0).then(|| sum / weight), began.elapsed().as_secs_f64());
        Ok(ControlFlow::Continue(Evaluated { loss, tokens: total.tokens, seconds }))
    }
}
