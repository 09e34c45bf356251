//! One rank's part in a job, and the running of its operations.
//!
//! MPI moves data only while it is called. A thread that waits for an operation does the calling itself, so a
//! blocking call pays for no hand-over. Otherwise the communication thread does, in short bursts between sleeps:
//! it takes a core for about as long as there are bytes to copy, and leaves the rest to the rank's own work.

use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zero_device::{Buffer, Device};

use super::link::Link;
use super::network::Network;
use super::operation::Operation;
use crate::shm::{Attachment, Endpoint};
use crate::stopwatch::POLL_INTERVAL;
use crate::wait::Wait;
use crate::watch::{Look, PANICKED, Watch};
use crate::{Call, Error, Job, Pending, Result};

/// A poll of MPI that takes longer than this moved data, though no message may have finished.
const WORKED: Duration = Duration::from_micros(20);
/// The same for a thread that polls without a pause, and so finds little each time.
const WORKED_A_LITTLE: Duration = Duration::from_micros(4);
/// The shortest sleep, and the longest while something is in flight. A socket's buffers outlast the longest.
const SLEEPS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(1));
/// The communication thread's sleep when there are only notices to listen for.
const IDLE_SLEEP: Duration = Duration::from_millis(20);
/// How long a waiting thread polls without sleeping: with a core to itself, and without.
const SPINS: (Duration, Duration) = (Duration::from_millis(2), Duration::from_micros(200));
/// The most that polling slows down where many ranks share each core. Sleeps stay well under a [`POLL_INTERVAL`].
const MOST_BACKOFF: usize = 32;

/// What a rank learnt of the machines when the job met.
pub(super) struct Machine {
    /// For each rank, the lowest on its machine.
    pub leaders: Vec<usize>,
    /// `None` if some rank cannot open its machine's control block.
    pub attachment: Option<Attachment>,
    /// Data goes over MPI within machines too.
    pub plain: bool,
    /// The ranks that use this one's cores, itself included.
    pub sharers: usize,
    /// The number of those cores.
    pub cores: usize,
}

/// An operation that has not finished. It runs on even if its handle is dropped, since peers may depend on it.
struct Task {
    future: Pin<Box<dyn Future<Output = Result<()>> + Send>>,
    /// Whether peers depend on it. They do not on a receive.
    is_collective: bool,
}

pub(super) struct Session {
    pub network: Arc<Network>,
    pub endpoint: Option<Arc<Endpoint>>,
    pub device: Device,
    /// This rank's place among the ranks of its machine, and their number.
    pub local: (usize, usize),
    pub sharers: usize,
    /// For each rank, the lowest on its machine.
    pub leaders: Vec<usize>,
    /// The sharers are more than their cores.
    crowded: bool,
    /// What the times of polling are multiplied by, so that idle ranks leave the cores to the busy ones.
    backoff: u32,
    tasks: Mutex<Vec<Task>>,
    /// The first error of a task, for the next caller to end the job with.
    task_error: Mutex<Option<Error>>,
    waiters: AtomicUsize,
    thread: OnceLock<Thread>,
    idle: AtomicBool,
    /// The rank starts no more calls.
    leaving: AtomicBool,
    closed: AtomicBool,
}

impl Session {
    pub fn open(job: &Job, link: Link, machine: Machine) -> Result<Arc<Self>> {
        let Machine { leaders, attachment, plain, sharers, cores } = machine;
        let (rank, crowded) = (link.rank, cores < sharers);
        let around: Vec<_> = (0..leaders.len()).filter(|&other| leaders[other] == leaders[rank]).collect();
        let local = (around.partition_point(|&other| other < rank), around.len());
        let control = attachment.map(|attachment| (Arc::new(attachment), around));
        let network = Arc::new(Network::new(link, job.timeout, control.clone())?);
        let session = Arc::new(Self {
            endpoint: control.filter(|_| !plain).map(|(attachment, job_ranks)| {
                Endpoint::new(attachment, network.clone(), job_ranks, crowded).into()
            }),
            network,
            device: Device::host(),
            local,
            sharers,
            leaders,
            crowded,
            backoff: (sharers / cores.max(1) / 2).clamp(1, MOST_BACKOFF) as u32,
            tasks: Mutex::default(),
            task_error: Mutex::default(),
            waiters: 0.into(),
            thread: OnceLock::new(),
            idle: false.into(),
            leaving: false.into(),
            closed: false.into(),
        });
        let served = session.clone();
        let thread = thread::Builder::new().name("zero-mpi".into()).spawn(move || served.serve());
        let thread = thread.map_err(Error::system("start the communication thread"))?;
        session.thread.get_or_init(|| thread.thread().clone());
        Ok(session)
    }

    pub fn size(&self) -> usize {
        self.leaders.len()
    }

    /// A number that ranks have in common if they share memory.
    pub fn memory_of(&self, rank: usize) -> usize {
        if self.endpoint.is_some() { self.leaders[rank] } else { rank }
    }

    /// Runs the part of an operation that does not wait. An error ends the job, which peers would wait in.
    pub fn begin<T>(
        &self,
        call: Call,
        ranks: &Arc<[usize]>,
        start: impl FnOnce(Operation) -> Result<T>,
    ) -> Result<T> {
        self.check()?;
        let operation = Operation::new(
            self.network.clone(),
            self.endpoint.clone(),
            self.device.clone(),
            ranks.clone(),
            call,
        );
        start(operation).map_err(|error| self.network.fail(error))
    }

    fn check(&self) -> Result<()> {
        let task_error = self.task_error.lock().take();
        task_error.map_or_else(|| self.network.check(), |error| Err(self.network.fail(error)))
    }

    /// Polls MPI, and then every task. Returns whether anything moved.
    fn step(&self, worked: Duration) -> bool {
        let report = |error| _ = self.task_error.lock().get_or_insert(error);
        let start = Instant::now();
        let moved =
            self.network.poll().map_err(report).unwrap_or(false) || start.elapsed() > worked * self.backoff;
        self.endpoint.as_deref().map(Endpoint::fetch);
        let (mut tasks, mut context) = (self.tasks.lock(), Context::from_waker(Waker::noop()));
        tasks.retain_mut(|task| match task.future.as_mut().poll(&mut context) {
            Poll::Pending => true,
            Poll::Ready(outcome) => {
                outcome.unwrap_or_else(report);
                false
            }
        });
        if self.leaving.load(Relaxed) && !tasks.iter().any(|task| task.is_collective) {
            self.network.leave();
        }
        moved
    }

    /// A sleep in proportion to how long nothing has happened, so that it adds little to the wait.
    fn sleep_time(&self, quiet: Duration) -> Duration {
        (quiet / 4).clamp(SLEEPS.0 * self.backoff, SLEEPS.1 * self.backoff)
    }

    /// The communication thread.
    fn serve(&self) {
        let (mut busy, mut moved) = (Instant::now(), Instant::now());
        while !self.closed.load(Acquire) {
            let start = Instant::now();
            if self.waiters.load(Relaxed) > 0 {
                (busy, moved) = (start, start - SLEEPS.1);
                thread::park_timeout(SLEEPS.1 * self.backoff);
                continue;
            }
            // The first poll after a sleep is slow whatever it finds, so only the next shows a flow of data.
            if self.step(WORKED) && self.step(WORKED) {
                while self.waiters.load(Relaxed) == 0 && start.elapsed() < SLEEPS.1 && self.step(WORKED) {}
                moved = Instant::now();
            }
            // Announced before looking for work, so that `wake` cannot miss the long sleep.
            self.idle.store(true, SeqCst);
            if !self.tasks.lock().is_empty() || self.network.wire().link.is_busy() {
                busy = start;
            }
            let idle = busy.elapsed() > IDLE_SLEEP;
            self.idle.store(idle, SeqCst);
            thread::park_timeout(if idle {
                IDLE_SLEEP.max(SLEEPS.1 * self.backoff)
            } else {
                self.sleep_time(moved.elapsed())
            });
        }
    }

    /// Tells the communication thread of new work.
    pub fn wake(&self) {
        if self.idle.swap(false, SeqCst) {
            self.thread.get().inspect(|thread| thread.unpark());
        }
    }

    fn wait<T>(&self, call: &Call, look: impl FnMut() -> Result<Look<T>>) -> Result<T> {
        self.waiters.fetch_add(1, Relaxed);
        let outcome = self.drive(call, look);
        self.waiters.fetch_sub(1, Relaxed);
        outcome
    }

    fn drive<T>(&self, call: &Call, mut look: impl FnMut() -> Result<Look<T>>) -> Result<T> {
        let (mut wait, mut moved) = (Wait::new(&*self.network, call), Instant::now());
        let (attachment, spin) = (self.network.attachment(), if self.crowded { SPINS.1 } else { SPINS.0 });
        loop {
            let wakeups = attachment.map(Attachment::wakeups);
            // Idle polls can be as slow as that, which only a rank with a core to itself can afford to mistake.
            let flowing = self.step(if self.crowded { WORKED } else { WORKED_A_LITTLE });
            if flowing {
                moved = Instant::now();
            }
            let missing = match look()? {
                Look::Ready(value) => return Ok(value),
                Look::Missing(missing) => missing,
            };
            self.check()?;
            let quiet = moved.elapsed();
            let may_sleep = (quiet >= spin || wait.elapsed() >= POLL_INTERVAL) && wait.check(missing)?;
            match attachment.zip(wakeups) {
                _ if flowing && !self.crowded && wait.elapsed() < POLL_INTERVAL => {}
                _ if quiet < spin || !may_sleep => thread::yield_now(),
                Some((attachment, wakeups)) => attachment.sleep(wakeups, self.sleep_time(quiet)),
                None => thread::sleep(self.sleep_time(quiet)),
            }
        }
    }

    /// Waits for this machine's readers of `shard`. Other machines get it from a gather's output.
    pub fn reclaim(&self, shard: &Arc<Buffer>) -> Result<()> {
        self.check()?;
        self.endpoint.as_ref().map_or(Ok(()), |endpoint| endpoint.reclaim(shard))
    }

    /// Has the rank count as gone once it has forwarded all that its peers' collectives need.
    fn leave(&self) {
        self.leaving.store(true, Relaxed);
        if !self.tasks.lock().iter().any(|task| task.is_collective) {
            self.network.leave();
        }
    }

    /// Ends `sessions`, serving the peers until they have ended theirs. A failure first found here is logged.
    pub fn close(sessions: &[Arc<Self>]) -> Result<()> {
        for session in sessions {
            session.leave();
            session.network.begin_closing();
        }
        // After one barrier a rank could have stopped while it waited. Peers would then wait for it inside MPI's
        // finalising, from which Open MPI's launcher cannot end a job.
        let outcome = (0..2).try_for_each(|_| {
            sessions.iter().for_each(|session| session.network.enter_barrier());
            // The peers of a failed job may never come, in any of its sessions.
            sessions.iter().try_for_each(|session| session.check())?;
            sessions.iter().try_for_each(|session| session.await_peers())
        });
        match &outcome {
            Ok(()) | Err(Error::Aborted { .. }) => {}
            Err(error) => tracing::error!("{error}"),
        }
        for session in sessions {
            session.network.finish_closing();
            // Only now that its link is closed, since whoever sees this may finalise MPI.
            session.closed.store(true, Release);
        }
        outcome
    }

    /// A peer may work on alone for any length of time, as long as its communication thread answers.
    fn await_peers(&self) -> Result<()> {
        let call = Call::new("the end of the job").patient();
        self.wait(&call, || Ok(Look::awaiting(self.network.awaited_in_barrier(), true)))
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }
}

/// Held by a rank's groups and handles. When the last goes, the rank has left the job.
pub(super) struct Membership {
    pub session: Arc<Session>,
    closes: bool,
}

impl Membership {
    /// Of a session that is closed when the process exits.
    pub fn until_exit(session: Arc<Session>) -> Self {
        Self { session, closes: false }
    }

    /// Of a session that is closed with it, unless finalising MPI has closed it first.
    pub fn until_dropped(session: Arc<Session>) -> Self {
        Self { session, closes: true }
    }

    /// Starts an operation in the group of these `ranks`. `start` runs now, and its future as a task.
    pub fn start<F, T: Send + 'static>(
        self: &Arc<Self>,
        call: Call,
        ranks: &Arc<[usize]>,
        is_collective: bool,
        start: impl FnOnce(Operation) -> Result<F>,
    ) -> Result<Pending<T>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let start = |operation: Operation| Ok((operation.missing.clone(), start(operation)?));
        let (missing, future) = self.session.begin(call.clone(), ranks, start)?;
        let result = Arc::new(Mutex::new(None));
        let slot = Arc::downgrade(&result);
        let future = Box::pin(async move {
            let value = future.await?;
            slot.upgrade().map(|slot| slot.lock().replace(value));
            Ok(())
        });
        self.session.tasks.lock().push(Task { future, is_collective });
        self.session.step(WORKED);
        self.session.wake();

        let membership = self.clone();
        Ok(Pending::new(move || {
            let look = || {
                Ok(result.lock().take().map_or_else(|| Look::Missing(missing.lock().clone()), Look::Ready))
            };
            membership.session.wait(&call, look)
        }))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if thread::panicking() {
            self.session.network.abort(PANICKED);
        }
        self.session.leave();
        if self.closes && !self.session.is_closed() {
            let _ = Session::close(std::slice::from_ref(&self.session));
        }
    }
}
