//! A step's time: each stage computes in order, and its collectives queue for its links behind the compute.

use std::collections::{HashMap, VecDeque};

use crate::engine::Pass;
use crate::error::{Error, Result};

/// What a rank does, with its seconds.
#[derive(Clone, Copy)]
pub(super) enum Event {
    Compute(f64),
    /// Starts a gather.
    Gather(f64),
    /// Waits for the oldest gather.
    AwaitGather,
    /// Waits for the last reduction, and starts one.
    Reduce(f64),
    AwaitReduce,
    /// A transfer that the rank waits for at once.
    Transfer(f64),
    /// Waits for another stage's pass, and then for its message.
    Receive(Pass, f64),
    /// Ends a pass.
    Send(Pass),
}

/// One stage's step, before and after all ranks meet for the verdict.
#[derive(Default)]
pub(super) struct Timeline {
    pub gradients: Vec<Event>,
    pub update: Vec<Event>,
}

impl Timeline {
    pub fn compute(&self) -> f64 {
        let seconds = |event: &Event| if let Event::Compute(seconds) = event { *seconds } else { 0.0 };
        self.gradients.iter().chain(&self.update).map(seconds).sum()
    }
}

#[derive(Default)]
struct Clock {
    now: f64,
    /// When the links are next free, the gathers in flight end, and the last reduction ends.
    links: f64,
    gathers: VecDeque<f64>,
    reduction: f64,
}

impl Clock {
    fn start(&mut self, seconds: f64) -> f64 {
        self.links = self.links.max(self.now) + seconds;
        self.links
    }

    /// Goes through `events` until one needs a pass that has not `ended`, and returns how many it took.
    fn run(&mut self, events: &[Event], scale: f64, ended: &mut HashMap<Pass, f64>) -> usize {
        for (index, &event) in events.iter().enumerate() {
            match event {
                Event::Compute(seconds) => self.now += seconds,
                Event::Gather(seconds) => {
                    let end = self.start(scale * seconds);
                    self.gathers.push_back(end);
                }
                Event::AwaitGather => self.now = self.now.max(self.gathers.pop_front().unwrap_or(0.0)),
                Event::Reduce(seconds) => {
                    self.now = self.now.max(self.reduction);
                    self.reduction = self.start(scale * seconds);
                }
                Event::AwaitReduce => self.now = self.now.max(self.reduction),
                Event::Transfer(seconds) => {
                    // It has a stream of its own, so it delays what is in flight and does not queue behind it.
                    self.links += if self.links > self.now { scale * seconds } else { 0.0 };
                    self.now += scale * seconds;
                }
                Event::Receive(pass, seconds) => match ended.get(&pass) {
                    Some(end) => self.now = self.now.max(end + scale * seconds),
                    None => return index,
                },
                Event::Send(pass) => _ = ended.insert(pass, self.now),
            }
        }
        events.len()
    }
}

/// The seconds of a step in which every transfer takes `scale` times its time.
pub(super) fn step(timelines: &[Timeline], scale: f64) -> Result<f64> {
    let phase = |mut left: Vec<&[Event]>| {
        let (mut clocks, mut ended): (Vec<_>, _) =
            (left.iter().map(|_| Clock::default()).collect(), HashMap::new());
        while left.iter().any(|events| !events.is_empty()) {
            let mut progress = 0;
            for (clock, events) in clocks.iter_mut().zip(&mut left) {
                let done = clock.run(events, scale, &mut ended);
                *events = &events[done..];
                progress += done;
            }
            if progress == 0 {
                return Err(Error::Misuse("the stages' passes wait for each other; plan a checked schedule"));
            }
        }
        Ok(clocks.iter().map(|clock| clock.now).fold(0.0, f64::max))
    };
    let gradients = phase(timelines.iter().map(|timeline| &timeline.gradients[..]).collect())?;
    Ok(gradients + phase(timelines.iter().map(|timeline| &timeline.update[..]).collect())?)
}
