//! What the user sees while training: a bar on a terminal, and plain lines elsewhere.

use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};
use zero_partition::StepReport;
use zero_partition::plan::Bytes;

/// Plain lines are at least this far apart, but for the first and the last.
const LINE_INTERVAL: Duration = Duration::from_secs(1);
/// How much less each older step counts: in the speed, and in the time left, which should also span the saves.
const SPEED_DECAY: f64 = 0.8;
const TIME_DECAY: f64 = 0.99;

static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Standard error, with the bar of any [`Progress`] out of the way. Give it to the program's log.
#[derive(Clone, Copy, Debug)]
pub struct AboveProgress;

impl Write for AboveProgress {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let bar =
            BAR.lock().unwrap_or_else(PoisonError::into_inner).as_ref().and_then(WeakProgressBar::upgrade);
        let write = || io::stderr().write_all(line).map(|()| line.len());
        bar.map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shows the loss, the speed and the time left on standard error. One rank of a job should have one.
pub struct Progress {
    bar: ProgressBar,
    steps: u64,
    pace: Pace,
    last_line: Option<Instant>,
}

impl Progress {
    /// For a run of `steps` steps, of which `done` were taken before it was resumed.
    pub fn new(done: u64, steps: u64) -> Self {
        let style =
            ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}").expect("the template is valid");
        let bar = ProgressBar::new(steps)
            .with_style(style)
            .with_finish(ProgressFinish::Abandon)
            .with_position(done);
        *BAR.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.downgrade());
        bar.tick();
        Self { bar, steps, pace: Pace::default(), last_line: None }
    }

    /// Shows a step over `tokens` that took `seconds`. `memory` is a rank's [peak](crate::MemoryGauge::peak) so far.
    pub fn show(&mut self, loss: f64, report: &StepReport, tokens: u64, seconds: f64, memory: Option<u64>) {
        let (step, lr, skipped) = (report.step(), report.lr(), report.skipped());
        self.pace.add(tokens, seconds);
        let loss = match loss {
            loss @ 1e5.. => format!("loss {loss:.2e}"),
            loss => format!("loss {loss:.4}"),
        };
        let parts = [
            Some(if skipped { loss + " (skipped)" } else { loss }),
            // On a terminal, the bar needs the room.
            self.bar.is_hidden().then(|| format!("lr {lr:.2e}")),
            Some(format!("{:.0} tokens/s", self.pace.tokens_a_second())),
            memory.map(|bytes| format!("{}/rank", Bytes(bytes))),
            (step < self.steps).then(|| format!("{} left", time(self.pace.seconds_for(self.steps - step)))),
        ];
        let status = parts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        if !self.bar.is_hidden() {
            self.bar.set_position(step);
            self.bar.set_message(status);
        } else if step == self.steps || self.last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            // A closed log is no reason to lose the run.
            let _ = AboveProgress.write_all(format!("step {step}/{}: {status}\n", self.steps).as_bytes());
        }
    }
}

/// Decaying sums over the steps so far.
#[derive(Default)]
struct Pace {
    seen: u64,
    /// Tokens and seconds, then steps and seconds.
    recent: (f64, f64),
    lasting: (f64, f64),
}

impl Pace {
    fn add(&mut self, tokens: u64, seconds: f64) {
        // The first step is slow from touching fresh memory, so it counts only until there is another.
        let kept = f64::from(self.seen != 1);
        let add = |sums: (f64, f64), decay: f64, count| (sums.0 * decay + count, sums.1 * decay + seconds);
        self.recent = add(self.recent, kept * SPEED_DECAY, tokens as f64);
        self.lasting = add(self.lasting, kept * TIME_DECAY, 1.0);
        self.seen += 1;
    }

    fn tokens_a_second(&self) -> f64 {
        self.recent.0 / self.recent.1
    }

    fn seconds_for(&self, steps: u64) -> f64 {
        steps as f64 * self.lasting.1 / self.lasting.0
    }
}

/// A time in its two largest units.
fn time(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds @ ..86400 => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d {:02}h", seconds / 86400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_forgets_a_slow_first_step() {
        let mut pace = Pace::default();
        pace.add(100, 10.0);
        assert_eq!((pace.tokens_a_second(), pace.seconds_for(3)), (10.0, 30.0));
        (0..5).for_each(|_| pace.add(100, 2.0));
        assert_eq!((pace.tokens_a_second().round(), time(pace.seconds_for(100))), (50.0, "3m 20s".into()));
    }

    #[test]
    fn times_show_their_two_largest_units() {
        assert_eq!([0.2, 59.6, 3725.0, 180_000.0].map(time), ["0s", "1m 00s", "1h 02m", "2d 02h"]);
    }
}
