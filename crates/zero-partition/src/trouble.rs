//! The signs of a divergence in a run's gradients. Checkpoints carry them, so that a resume forgets none.

use serde::{Deserialize, Serialize};

use crate::scaler::MOST_STEPS;

/// A gradient norm this many times above or below the usual may be the start of a divergence, which can take dozens of
/// steps to reach infinity. It only keeps earlier checkpoints from being pruned.
const SPIKE: f64 = 100.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Trouble {
    pub streak: Option<Streak>,
    /// A moving average of the logarithms of gradient norms, without the spikes.
    usual_log_norm: Option<f64>,
    /// The step before the present run of spikes and very long updates.
    spike_after: Option<u64>,
}

/// The non-finite steps since the last update, and the non-finite gradients that were discarded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Streak {
    /// The step before the first of them.
    pub after: u64,
    /// Those that are not part of the search for a loss scale, and the first bad parameter of the first.
    pub unexplained: u64,
    pub param: String,
}

impl Trouble {
    /// The step since which the run has been in trouble, if it is.
    pub fn after(&self) -> Option<u64> {
        let unexplained = self.streak.as_ref().filter(|streak| streak.unexplained > 0);
        unexplained.map(|streak| streak.after).or(self.spike_after)
    }

    /// Whether a run can have come to this in `steps` steps.
    pub fn is_valid(&self, steps: u64) -> bool {
        self.streak.as_ref().is_none_or(|streak| streak.after <= steps && streak.unexplained <= MOST_STEPS)
    }

    /// Follows the update of `step`, by gradients of this `norm`, which may have moved a weight by `distance`.
    pub fn note_update(&mut self, step: u64, norm: f64, distance: f64) {
        let log_norm = norm.max(f64::MIN_POSITIVE).ln();
        let spike = self.usual_log_norm.is_some_and(|usual| (log_norm - usual).abs() > SPIKE.ln());
        if !spike && norm > 0.0 {
            let usual = self.usual_log_norm.unwrap_or(log_norm);
            self.usual_log_norm = Some(usual + (log_norm - usual) / 16.0);
        }
        // An update as long as the weights themselves may have ruined them, which only the next step would show.
        self.spike_after = (spike || distance >= 1.0).then(|| self.spike_after.unwrap_or(step - 1));
        self.streak = None;
    }
}
