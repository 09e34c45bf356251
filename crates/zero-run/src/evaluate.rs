//! The loss on held-out samples.

use std::ops::ControlFlow;
use std::time::Instant;

use candle_core::Device;
use zero_candle::Chain;
use zero_data::{Dataset, Dealer};
use zero_partition::Trainer;

use crate::error::{Result, StopReason};
use crate::feed::{Fed, Feed};
use crate::records::Evaluation;

/// Collective: the mean loss of the tokens in one epoch of `data`. Unless `dealer` packs, its bits are the same on any
/// number of ranks.
///
/// A request to stop does not wait for it: it gives up, and says why, once a rank has a `reason` to.
///
/// # Errors
/// If the data cannot be read, or the model or the job fails.
pub fn evaluate(
    trainer: &mut dyn Trainer<Model = Chain>,
    data: &Dataset,
    dealer: &Dealer,
    device: &Device,
    reason: impl Fn() -> Option<StopReason>,
) -> Result<ControlFlow<StopReason, (Evaluation, Fed)>> {
    let _span = tracing::debug_span!("evaluation").entered();
    let (began, step, count) = (Instant::now(), trainer.partition().steps(), dealer.steps_per_epoch());
    let (mut sum, mut weight, mut fed) = (0.0, 0.0, Fed::default());
    let mut feed = Feed::start(data, dealer, trainer.partition().topology(), 1..=count)?;
    for batch in 1..=count {
        let loss = trainer.eval_batch(&feed.next_step(device)?)?;
        if loss.weight() > 0.0 {
            sum += loss.mean() * loss.weight();
            weight += loss.weight();
        }
        let end = feed.end_step(reason().filter(|_| batch < count))?;
        if let Some(reason) = end.stop {
            return Ok(ControlFlow::Break(reason));
        }
        fed = fed + end.fed;
    }
    let (loss, seconds) = ((weight > 0.0).then(|| sum / weight), began.elapsed().as_secs_f64());
    Ok(ControlFlow::Continue((Evaluation { step, loss, tokens: fed.tokens, seconds }, fed)))
}
