//! Vector clocks: the one notion of order among streams, events and the host.

/// For each stream, how many of its tasks come before some point.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Vec<u64>);

impl Clock {
    pub fn at(&self, stream: usize) -> u64 {
        self.0.get(stream).copied().unwrap_or(0)
    }

    pub fn tick(&mut self, stream: usize) {
        self.0.resize(self.0.len().max(stream + 1), 0);
        self.0[stream] += 1;
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            *mine = (*mine).max(*theirs);
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(stream, &ticks)| self.at(stream) >= ticks)
    }

    pub fn follows(&self, stamp: &Stamp) -> bool {
        self.at(stamp.stream) >= stamp.tick
    }
}

/// One task of one stream.
#[derive(Clone, Debug)]
pub(crate) struct Stamp {
    pub stream: usize,
    pub tick: u64,
    pub name: std::sync::Arc<str>,
}

impl std::fmt::Display for Stamp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (task {} of stream {})", self.name, self.tick, self.stream)
    }
}

/// A task, with a clock of itself and of everything that is ordered before it.
#[derive(Clone, Debug)]
pub(crate) struct Actor {
    pub gpu: usize,
    pub stamp: Stamp,
    pub clock: Clock,
}

impl Actor {
    /// Whether all that this task waits for on other streams is `done`.
    pub fn may_start(&self, done: &Clock) -> bool {
        self.clock
            .0
            .iter()
            .enumerate()
            .all(|(stream, &ticks)| stream == self.stamp.stream || done.at(stream) >= ticks)
    }
}
