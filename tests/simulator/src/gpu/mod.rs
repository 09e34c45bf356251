//! The simulated machine: its state, and when its tasks run.

mod clock;
mod footprint;
mod history;
mod memory;
mod pinned;
mod streams;
mod work;

use std::cmp::Reverse;
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

pub(crate) use clock::{Actor, Clock};
pub(crate) use footprint::Footprint;
pub(crate) use history::Use;
pub(crate) use memory::{Contents, Memory, Origin};
pub(crate) use pinned::Pinned;
pub(crate) use streams::StreamKind;
pub(crate) use work::Work;

use self::streams::{Streams, Task};
use crate::Counts;
use crate::driver::Objects;
use crate::finding::{self, EXIT_STATUS, Fault, Result};
use crate::nccl::Network;
use crate::settings::SETTINGS;

/// How often the background thread looks for work.
const TICK: Duration = Duration::from_millis(2);
/// How long a task that nobody waits for is put off.
const LAZINESS: Duration = Duration::from_millis(200);

pub(crate) struct Machine {
    pub objects: Objects,
    pub memory: Memory,
    pub streams: Streams,
    pub network: Network,
    pub counts: Counts,
    pub rng: fastrand::Rng,
}

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
    thread::Builder::new().name("simulated GPU".into()).spawn(drain).expect("a thread can start");
    fail_at_exit();
    Mutex::new(Machine {
        objects: Objects::default(),
        memory: Memory::default(),
        streams: Streams::default(),
        network: Network::default(),
        counts: Counts::default(),
        rng: fastrand::Rng::with_seed(SETTINGS.seed),
    })
});

/// The whole machine, under one lock. Nothing sleeps while it holds it.
pub(crate) fn machine() -> MutexGuard<'static, Machine> {
    MACHINE.lock().expect("the simulator itself panicked")
}

impl Machine {
    /// Finishes one of the `wanted` tasks, if any can finish.
    fn step(&mut self, wanted: impl Fn(&Task) -> bool) -> Result<bool> {
        finding::none_so_far()?;
        let ready = self.streams.ready().filter(|task| wanted(task));
        let mut ready: Vec<_> = ready.map(|task| (Reverse(task.issued), task.actor.stamp.stream)).collect();
        // Newest first overturns the order that the program was written in.
        if self.rng.bool() {
            ready.sort()
        } else {
            self.rng.shuffle(&mut ready)
        }
        for (_, stream) in ready {
            let Task { actor, work, .. } = self.streams.head(stream);
            let finished = work.run(actor, &mut self.memory, &mut self.network);
            if finished.map_err(|fault| fault.within(&actor.stamp)).inspect_err(Fault::publish)? {
                self.streams.finish(stream);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Finishes all the tasks that wait for no other process. The host learns nothing from it.
    pub fn step_all(&mut self) {
        while matches!(self.step(|_| true), Ok(true)) {}
    }

    /// Finishes a task if a peer may be waiting for it, or if it has been put off long enough.
    pub fn step_unasked(&mut self) -> Result<bool> {
        let awaited = self.network.is_busy();
        self.step(|task| awaited || task.issued.elapsed() > LAZINESS)
    }

    /// Finishes one task on the way to `target`, or now and then one that has nothing to do with it.
    pub fn step_towards(&mut self, target: &Clock) -> Result<bool> {
        let any = self.rng.u8(..4) == 0;
        Ok(self.step(|task| any || target.follows(&task.actor.stamp))? || self.step_unasked()?)
    }

    /// Whether `target` has been reached. If so, the host knows it from now on.
    pub fn observe(&mut self, target: &Clock) -> Result<bool> {
        let reached = self.streams.done.covers(target);
        if reached {
            self.streams.host.join(target);
            self.memory.end_watches(&self.streams.host)?;
        }
        Ok(reached)
    }
}

/// What a blocked call learns each time that it looks.
pub(crate) enum Progress {
    Done,
    Moving,
    Stuck,
}

/// Blocks until `look` is done, leaving the machine to other threads in between.
pub(crate) fn block_on(mut look: impl FnMut(&mut Machine) -> Result<Progress>) -> Result {
    let mut pause = Duration::ZERO;
    loop {
        finding::none_so_far()?;
        let progress = look(&mut machine())?;
        match progress {
            Progress::Done => return Ok(()),
            Progress::Moving => pause = Duration::ZERO,
            Progress::Stuck => {
                pause = TICK.min(pause + Duration::from_micros(25));
                thread::sleep(pause);
            }
        }
    }
}

/// Blocks the host until `target` is reached.
pub(crate) fn wait_for(target: &Clock) -> Result {
    machine().counts.host_waits += 1;
    block_on(|machine| {
        if machine.observe(target)? {
            return Ok(Progress::Done);
        }
        Ok(if machine.step_towards(target)? { Progress::Moving } else { Progress::Stuck })
    })
}

/// A real GPU works while its host is busy elsewhere, perhaps waiting in MPI for a peer that needs it to.
fn drain() {
    loop {
        thread::sleep(TICK);
        machine().network.progress();
        while matches!(machine().step_unasked(), Ok(true)) {}
    }
}

/// Makes a finding fail the process, whatever the program made of the error, and even if the fault is in
/// work that nothing waited for.
#[allow(unsafe_code)]
fn fail_at_exit() {
    extern "C" fn last_check() {
        let mut machine = machine();
        machine.step_all();
        let Machine { streams, memory, network, .. } = &mut *machine;
        if let Err(fault) = memory.end_watches(&streams.done) {
            fault.publish();
        }
        network.progress();
        if finding::none_so_far().is_err() {
            // SAFETY: `_exit` may be called from an exit handler.
            unsafe { libc::_exit(EXIT_STATUS) }
        }
    }
    // SAFETY: the library is linked with `nodelete`, so the handler stays mapped.
    unsafe { libc::atexit(last_check) };
}
