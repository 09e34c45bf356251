//! What the user sees while training: a bar on a terminal, and plain lines elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use super::output::Metrics;
use crate::report;

/// Plain lines are at least this far apart, but for the first and the last.
const LINE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Progress {
    bar: ProgressBar,
    steps: u64,
    last_line: Option<Instant>,
}

impl Progress {
    /// For a run of `steps` steps, of which `done` were taken before it was resumed.
    pub fn new(done: u64, steps: u64) -> Self {
        let style =
            ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}").expect("the template is valid");
        let bar = ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::Abandon);
        let bar = bar.with_position(done);
        bar.reset_eta();
        bar.tick();
        Self { bar, steps, last_line: None }
    }

    pub fn show(&mut self, metrics: &Metrics) {
        let Metrics { step, loss, lr, tokens, seconds, .. } = *metrics;
        let loss = loss.unwrap_or(f64::NAN);
        self.bar.set_position(step);
        let skipped = if metrics.skipped { " (skipped)" } else { "" };
        let (speed, left) = (tokens as f64 / seconds, HumanDuration(self.bar.eta()));
        let status = format!("loss {loss:.4}{skipped}, lr {lr:.2e}, {speed:.0} tokens/s, {left:#} left");
        if !self.bar.is_hidden() {
            self.bar.set_message(status);
        } else if step == self.steps || self.last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            report::line(format_args!("step {step}/{}: {status}", self.steps));
        }
    }
}
