//! Keeps NCCL from hanging a rank.
//!
//! An NCCL kernel waits for its peers for ever, and so does a host that waits behind it, perhaps inside a
//! framework. So a thread watches the operations in flight. On an NCCL error, a timeout or the job's failure
//! it marks the GPU's results as void, and aborts every communicator, which ends their kernels.
//!
//! Kernels of two communicators can also deadlock, if one GPU starts them in another order than its peer. NCCL can
//! be told to start them in the program's order, and then they overlap. Otherwise each call waits on the GPU for the
//! one before it to end, whatever their streams.

use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zero_device::cuda::cudarc::driver::{CudaEvent, DriverError};
use zero_device::cuda::{Gpu, Stream};

use super::binding::{Communicator, Nccl, Outcome, UniqueId};
use super::watched::{Agreement, Watched};
use crate::heartbeat::Heartbeats;
use crate::stopwatch::Stopwatch;
use crate::transport::Transport;
use crate::watch::{PANICKED, Waits};
use crate::{Call, Error, Result};

/// How often the thread looks.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long the host spins for NCCL to take a call. Only a call that first connects ranks takes longer.
const SPIN: Duration = Duration::from_millis(2);
/// The least time allowed for making a communicator, which takes seconds however short a step is.
const CONNECT: Duration = Duration::from_secs(60);
/// How long a rank that has finished waits for its peers to close with it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a collective may go on after a peer has gone, which may have done its part first.
const AFTER_DEPARTURE: Duration = Duration::from_secs(2);
/// How long after NCCL's error, which names no rank, the host transport has to show one that has gone.
const DIAGNOSIS: Duration = Duration::from_secs(1);

/// The times of the oldest operation in flight.
struct Clock {
    waited: Stopwatch,
    heartbeats: Heartbeats,
    /// When a peer was first seen to have gone.
    departure: Option<Duration>,
}

struct Operation {
    watched: Watched,
    communicator: Arc<Communicator>,
    /// `None` until NCCL has put the call on its stream.
    done: Option<Arc<CudaEvent>>,
    /// Started when the operations before this one have ended.
    clock: Option<Clock>,
}

struct Shared {
    gpu: Arc<Gpu>,
    /// This rank as a host group of its own, on which any thread can end the job or find that it has ended.
    alone: Arc<dyn Transport>,
    rank: usize,
    timeout: Duration,
    /// Closing one waits for its other ranks, so all are kept until this rank is done with the last.
    communicators: Mutex<Vec<Arc<Communicator>>>,
    /// In the order in which the GPU starts them.
    in_flight: Mutex<VecDeque<Operation>>,
    aborted: Once,
}

/// All of one rank's communicators, and the thread that watches them.
pub(super) struct Watchdog {
    nccl: &'static Nccl,
    shared: Arc<Shared>,
    /// The event behind the last call. The lock is held while the next is made, so threads have one order too.
    last: Mutex<Option<Arc<CudaEvent>>>,
    /// The thread ends when the sender is dropped.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

fn gpu_error(error: DriverError) -> String {
    format!("the GPU reports {error}")
}

fn too_slow(timeout: Duration) -> String {
    format!("it did not finish in {timeout:?}, so a peer has stopped or cannot be reached")
}

impl Shared {
    fn error(&self, call: &Call, cause: String) -> Error {
        Error::Nccl { rank: self.rank, call: call.to_string(), cause }
    }

    /// Fails if the job has.
    fn check(&self) -> Result<()> {
        self.alone.exchange(Call::new("watch NCCL"), &[]).map(drop)
    }

    /// Runs `work` on a thread that has the GPU, and that this rank can give up on.
    fn spawn<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        let gpu = self.gpu.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            // NCCL's own call reports a GPU that cannot be bound.
            let _ = gpu.bind();
            work()
        });
        thread.map_err(Error::system("start a thread for NCCL"))
    }

    /// Polls until `done`, and returns whether that came within `most`. Fails if the job does meanwhile.
    fn poll(&self, most: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
        let (start, mut waited) = (Instant::now(), Stopwatch::start());
        while !done()? {
            if start.elapsed() < SPIN {
                thread::yield_now();
                continue;
            }
            self.check()?;
            if waited.elapsed() >= most {
                return Ok(false);
            }
            thread::sleep(SPIN / 4);
        }
        Ok(true)
    }

    /// Forgets the operations that have ended, checks the others, and returns whether there are none.
    fn check_operations(&self) -> Result<bool> {
        let mut in_flight = self.in_flight.lock();
        in_flight.retain(|operation| !operation.done.as_ref().is_some_and(|done| done.is_complete()));
        for Operation { watched, communicator, done, .. } in &*in_flight {
            watched.probe()?;
            let state = done.iter().try_for_each(|done| done.try_is_complete().map(drop).map_err(gpu_error));
            state.and_then(|()| communicator.is_idle()).map_err(|cause| self.error(&watched.call, cause))?;
        }
        let Some(Operation { watched, clock, .. }) = in_flight.front_mut() else { return Ok(true) };
        self.check()?;
        let start = || Clock { waited: Stopwatch::start(), heartbeats: Heartbeats::new(), departure: None };
        self.check_oldest(watched, clock.get_or_insert_with(start)).map(|()| false)
    }

    fn check_oldest(&self, watched: &Watched, clock: &mut Clock) -> Result<()> {
        let (watch, call, now) = (self.alone.watch(), &watched.call, clock.waited.elapsed());
        watch.announce_wait(&call.text);
        if let Some(error) = watched.departure()
            && now - *clock.departure.get_or_insert(now) >= AFTER_DEPARTURE
        {
            return Err(error);
        }
        if call.patient {
            return clock.heartbeats.check(watch, call, &watched.ranks(&watched.peers));
        }
        let is_skipped = matches!(watched.agreement, Agreement::Skipped(_));
        let timeout = if is_skipped { self.timeout.max(watch.timeout()) } else { self.timeout };
        if now < timeout {
            return Ok(());
        }
        let waits = Waits::ask(watch);
        self.check()?;
        let missing = match &watched.agreement {
            Agreement::Compared => Vec::new(),
            Agreement::Skipped(_) => waits.absent(call, watched.host.host().job_ranks()),
            Agreement::Sent(receivers) => watched.ranks(receivers),
        };
        if !is_skipped || missing.is_empty() {
            return Err(self.error(call, too_slow(timeout) + &waits.describe(&missing)));
        }
        let (detail, call) = (waits.describe(&missing), call.text.clone());
        Err(Error::Timeout { rank: watch.rank(), timeout, call, missing, detail })
    }

    /// The failure behind an error of NCCL's, if the host transport shows one.
    fn diagnose(&self) -> Result<()> {
        let calls: Vec<_> = self.in_flight.lock().iter().map(|operation| operation.watched.clone()).collect();
        if calls.is_empty() {
            return self.check();
        }
        self.poll(DIAGNOSIS, || calls.iter().find_map(Watched::departure).map_or(Ok(false), Err)).map(drop)
    }

    fn abort(&self, cause: &str) -> bool {
        let first = self.alone.abort(cause);
        self.aborted.call_once(|| {
            self.gpu.abandon(cause);
            self.abort_communicators();
        });
        first
    }

    /// All at once, because an abort may wait for the GPU, and so for another communicator's kernel.
    fn abort_communicators(&self) {
        let communicators = self.communicators.lock().clone();
        thread::scope(|scope| {
            for communicator in &communicators {
                scope.spawn(|| {
                    // NCCL finds its own GPU if this fails.
                    let _ = self.gpu.bind();
                    communicator.abort();
                });
            }
        });
    }

    /// Ends the job with `error`, and returns it unless another failure came first.
    fn fail(&self, error: Error) -> Error {
        let error = match error {
            Error::Nccl { .. } => self.diagnose().err().unwrap_or(error),
            other => other,
        };
        self.abort(&error.to_string());
        error
    }

    /// Lets what was sent arrive, and closes the communicators that peers close too. The caller aborts the rest.
    fn close(&self) -> Result<()> {
        self.gpu.bind()?;
        while !self.check_operations()? {
            thread::sleep(SPIN);
        }
        let communicators = self.communicators.lock().clone();
        let allowed = CLOSE_TIMEOUT * communicators.len() as u32;
        // One at a time, and in the order of their making, which all their ranks share.
        let closing = self.spawn("zero-nccl-close", move || {
            communicators.iter().try_for_each(|communicator| {
                communicator.finalize()?;
                while !communicator.is_idle()? {
                    thread::sleep(SPIN / 4);
                }
                communicator.destroy();
                Outcome::Ok(())
            })
        })?;
        self.poll(allowed, || Ok(closing.is_finished())).map(drop)
    }
}

impl Watchdog {
    /// Collective, and right after an exchange on `host`.
    pub fn start(
        nccl: &'static Nccl,
        host: &dyn Transport,
        gpu: &Arc<Gpu>,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let shared = Arc::new(Shared {
            gpu: gpu.clone(),
            alone: host.split(&[host.rank()])?,
            rank: host.rank(),
            timeout,
            communicators: Mutex::default(),
            in_flight: Mutex::default(),
            aborted: Once::new(),
        });
        let (stop, stopped) = mpsc::channel();
        let watched = shared.clone();
        let thread = shared.spawn("zero-nccl-watch", move || {
            while stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = watched.check_operations() {
                    watched.fail(error);
                    return;
                }
            }
        })?;
        Ok(Arc::new(Self { nccl, shared, last: Mutex::default(), thread: Some((stop, thread)) }))
    }

    /// Collective: a communicator of `host`'s ranks.
    pub fn connect(&self, host: &dyn Transport) -> Result<Arc<Communicator>> {
        let (call, shared) = (Call::new("connect the GPUs"), &self.shared);
        let (failed, timeout) = (|cause| shared.error(&call, cause), shared.timeout.max(CONNECT));
        let in_time = |done: &mut dyn FnMut() -> Result<bool>| {
            if shared.poll(timeout, done)? { Ok(()) } else { Err(failed(too_slow(timeout))) }
        };
        self.guard(|| {
            shared.gpu.bind()?;
            let id = (host.rank() == 0).then(|| self.nccl.unique_id()).transpose().map_err(failed)?;
            let ids = host.exchange(call.clone(), id.as_ref().map_or(&[], |id| &id.0))?;
            let id = UniqueId(ids[0][..].try_into().expect("rank 0 made the same call"));
            let (nccl, rank, size) = (self.nccl, host.rank(), host.size());
            let open = move || Communicator::open(nccl, id, rank, size);
            let opened = if nccl.blocking {
                // There is no handle to abort until this returns.
                let opening = shared.spawn("zero-nccl-open", open)?;
                in_time(&mut || Ok(opening.is_finished()))?;
                opening.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            } else {
                open()
            };
            let communicator = Arc::new(opened.map_err(failed)?);
            shared.communicators.lock().push(communicator.clone());
            in_time(&mut || communicator.is_idle().map_err(failed))?;
            Ok(communicator)
        })
    }

    /// Has `issue` make a call on `stream`, to start after this rank's last call on any communicator, and watches it from
    /// now until the GPU has run it. Returns once it is on the stream.
    pub fn enqueue(
        &self,
        watched: Watched,
        communicator: &Arc<Communicator>,
        stream: Stream<'_>,
        issue: impl FnOnce() -> Outcome,
    ) -> Result<()> {
        let (shared, mut last) = (&self.shared, self.last.lock());
        let failed = |cause| shared.error(&watched.call, cause);
        if let Some(last) = last.as_ref().filter(|_| !self.nccl.orders_launches) {
            stream.raw().wait(last).map_err(gpu_error).map_err(failed)?;
        }
        let operation = Operation {
            watched: watched.clone(),
            communicator: communicator.clone(),
            done: None,
            clock: None,
        };
        shared.in_flight.lock().push_back(operation);
        issue().map_err(failed)?;
        // The thread keeps the time.
        shared.poll(Duration::MAX, || communicator.is_idle().map_err(failed))?;
        let done = Arc::new(stream.raw().record_event(None).map_err(gpu_error).map_err(failed)?);
        shared.in_flight.lock().back_mut().expect("it stays until it is done").done = Some(done.clone());
        *last = Some(done);
        Ok(())
    }

    /// Runs `work`, and ends the job if it fails, since peers may have started their half.
    pub fn guard<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().map_err(|error| self.shared.fail(error))
    }

    pub fn abort(&self, cause: &str) -> bool {
        self.shared.abort(cause)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            // A panic there has been printed, and the communicators must be ended all the same.
            let _ = thread.join();
        }
        if thread::panicking() {
            self.shared.abort(PANICKED);
        } else if let Err(error) = self.shared.close() {
            self.shared.fail(error);
        }
        self.shared.abort_communicators();
    }
}
