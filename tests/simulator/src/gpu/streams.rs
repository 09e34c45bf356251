//! Queues of tasks that run as late, and in as odd an order, as CUDA allows.
//!
//! An event is a copy of its stream's clock, and waiting for one joins clocks. A task may run once the
//! clock of finished tasks covers its own. The host has a single clock, because its threads may order
//! themselves in ways that we cannot see.

use std::collections::VecDeque;
use std::thread::ThreadId;
use std::time::Instant;

use super::clock::{Actor, Clock, Stamp};
use super::work::Work;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StreamKind {
    /// The default stream, which waits for all but non-blocking streams, as they wait for it.
    Legacy,
    PerThread(ThreadId),
    Blocking,
    NonBlocking,
}

pub(super) struct Task {
    pub actor: Actor,
    pub issued: Instant,
    pub work: Work,
}

struct Stream {
    gpu: usize,
    kind: StreamKind,
    destroyed: bool,
    /// What the next task will follow.
    clock: Clock,
    queue: VecDeque<Task>,
}

#[derive(Default)]
pub(crate) struct Streams {
    all: Vec<Stream>,
    /// The tasks that have run.
    pub done: Clock,
    /// The tasks that the host knows to have run.
    pub host: Clock,
}

impl Streams {
    pub fn create(&mut self, gpu: usize, kind: StreamKind) -> usize {
        self.all.push(Stream {
            gpu,
            kind,
            destroyed: false,
            clock: Clock::default(),
            queue: VecDeque::new(),
        });
        self.all.len() - 1
    }

    /// The legacy or per-thread stream, which exists without being created.
    pub fn implicit(&mut self, gpu: usize, kind: StreamKind) -> usize {
        let existing =
            self.all.iter().position(|stream| (stream.gpu, stream.kind) == (gpu, kind) && !stream.destroyed);
        existing.unwrap_or_else(|| self.create(gpu, kind))
    }

    /// Work that is already queued still runs.
    pub fn destroy(&mut self, stream: usize) {
        self.all[stream].destroyed = true;
    }

    pub fn destroy_all(&mut self, gpu: usize) {
        self.all.iter_mut().filter(|stream| stream.gpu == gpu).for_each(|stream| stream.destroyed = true);
    }

    pub fn is_live(&self, stream: usize) -> bool {
        self.all.get(stream).is_some_and(|stream| !stream.destroyed)
    }

    pub fn gpu(&self, stream: usize) -> usize {
        self.all[stream].gpu
    }

    /// Everything that a task issued to `stream` now would follow.
    pub fn frontier(&mut self, stream: usize) -> Clock {
        let Stream { gpu, kind, .. } = self.all[stream];
        let mut clock = self.host.clone();
        for (index, other) in self.all.iter().enumerate() {
            let kinds = [kind, other.kind];
            let implied = kinds.contains(&StreamKind::Legacy) && !kinds.contains(&StreamKind::NonBlocking);
            if index == stream || (other.gpu == gpu && implied) {
                clock.join(&other.clock);
            }
        }
        self.all[stream].clock = clock.clone();
        clock
    }

    /// Everything issued to `gpu` so far.
    pub fn issued(&self, gpu: usize) -> Clock {
        let mut clock = Clock::default();
        self.all.iter().filter(|stream| stream.gpu == gpu).for_each(|stream| clock.join(&stream.clock));
        clock
    }

    pub fn wait(&mut self, stream: usize, event: &Clock) {
        self.frontier(stream);
        self.all[stream].clock.join(event);
    }

    pub fn push(&mut self, stream: usize, name: &str, work: Work) -> Stamp {
        self.frontier(stream);
        let Stream { gpu, clock, queue, .. } = &mut self.all[stream];
        clock.tick(stream);
        let stamp = Stamp { stream, tick: clock.at(stream), name: name.into() };
        queue.push_back(Task {
            actor: Actor { gpu: *gpu, stamp: stamp.clone(), clock: clock.clone() },
            issued: Instant::now(),
            work,
        });
        stamp
    }

    /// The tasks that may run now.
    pub(super) fn ready(&self) -> impl Iterator<Item = &Task> {
        self.all
            .iter()
            .filter_map(|stream| stream.queue.front())
            .filter(|task| task.actor.may_start(&self.done))
    }

    pub(super) fn head(&self, stream: usize) -> &Task {
        &self.all[stream].queue[0]
    }

    pub(super) fn finish(&mut self, stream: usize) {
        self.all[stream].queue.pop_front();
        self.done.tick(stream);
    }
}
