//! Keeps NCCL from hanging a rank.
//!
//! An NCCL kernel waits for its peers for ever, and so does a host that waits behind it, perhaps inside a
//! framework. So a thread watches the operations in flight. On an NCCL error, a timeout or the job's failure
//! it marks the GPU's results as void, and aborts every communicator, which ends their kernels.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zero_device::cuda::Gpu;
use zero_device::cuda::cudarc::driver::CudaEvent;

use super::binding::{Communicator, Nccl, UniqueId};
use crate::transport::Transport;
use crate::watch::PANICKED;
use crate::{Call, Error, Result};

/// How often the thread looks.
const PATROL: Duration = Duration::from_millis(50);
/// How long the host spins for NCCL to take a call. Only a call that first connects ranks takes longer.
const SPIN: Duration = Duration::from_millis(2);
/// The least time allowed for making a communicator, which takes seconds however short a step is.
const CONNECT: Duration = Duration::from_secs(60);
/// How long a rank that has finished waits for its peers to close with it.
const FAREWELL: Duration = Duration::from_secs(5);

struct Operation {
    call: Call,
    communicator: Arc<Communicator>,
    done: Arc<CudaEvent>,
    start: Instant,
}

struct Shared {
    gpu: Arc<Gpu>,
    /// This rank as a host group of its own, on which any thread can end the job or find that it has ended.
    alone: Arc<dyn Transport>,
    rank: usize,
    timeout: Duration,
    /// Closing one waits for its other ranks, so all are kept until this rank is done with the last.
    communicators: Mutex<Vec<Arc<Communicator>>>,
    in_flight: Mutex<Vec<Operation>>,
    aborted: Once,
}

/// All of one rank's communicators, and the thread that watches them.
pub(super) struct Watchdog {
    nccl: &'static Nccl,
    shared: Arc<Shared>,
    /// The thread ends when the sender is dropped.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Shared {
    fn error(&self, call: &Call, cause: String) -> Error {
        Error::Nccl { rank: self.rank, call: call.to_string(), cause }
    }

    /// Fails if the job has.
    fn check(&self) -> Result<()> {
        self.alone.exchange(Call::new("watch NCCL"), &[]).map(drop)
    }

    /// Fails if the job has, or if `call` has had its time.
    fn may_wait(&self, call: &Call, start: Instant, timeout: Duration) -> Result<()> {
        self.check()?;
        if call.patient || start.elapsed() < timeout {
            return Ok(());
        }
        let cause = format!("it did not finish in {timeout:?}, so a peer has stopped or cannot be reached");
        Err(self.error(call, cause))
    }

    /// Forgets the operations that have ended, checks the others, and returns whether there are none.
    fn patrol(&self) -> Result<bool> {
        let oldest = {
            let mut in_flight = self.in_flight.lock();
            in_flight.retain(|operation| !operation.done.is_complete());
            for Operation { call, communicator, done, .. } in &*in_flight {
                done.try_is_complete()
                    .map_err(|error| self.error(call, format!("the GPU reports {error}")))?;
                communicator.is_idle().map_err(|cause| self.error(call, cause))?;
            }
            let oldest = in_flight.iter().min_by_key(|operation| (operation.call.patient, operation.start));
            oldest.map(|operation| (operation.call.clone(), operation.start))
        };
        oldest.map_or(Ok(true), |(call, start)| self.may_wait(&call, start, self.timeout).map(|()| false))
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
            Error::Nccl { .. } => self.check().err().unwrap_or(error),
            other => other,
        };
        self.abort(&error.to_string());
        error
    }

    /// Lets what was sent arrive, and closes the communicators that peers close too.
    fn close(&self) -> Result<()> {
        self.gpu.bind()?;
        while !self.patrol()? {
            thread::sleep(SPIN);
        }
        let (mut open, start) = (self.communicators.lock().clone(), Instant::now());
        open.retain(|communicator| communicator.finalize().is_ok());
        for communicator in open {
            while communicator.is_idle() == Ok(false) && start.elapsed() < FAREWELL {
                self.check()?;
                thread::sleep(SPIN);
            }
            if communicator.is_idle() == Ok(true) {
                communicator.destroy();
            }
        }
        Ok(())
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
        let watch = move || {
            while stopped.recv_timeout(PATROL) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = watched.gpu.bind().map_err(Error::from).and_then(|()| watched.patrol()) {
                    watched.fail(error);
                    return;
                }
            }
        };
        let thread = thread::Builder::new().name("zero-nccl-watch".into()).spawn(watch);
        let thread = thread.map_err(Error::system("start the thread that watches NCCL"))?;
        Ok(Arc::new(Self { nccl, shared, thread: Some((stop, thread)) }))
    }

    /// Collective: a communicator of `host`'s ranks.
    pub fn connect(&self, host: &dyn Transport) -> Result<Arc<Communicator>> {
        let call = Call::new("connect the GPUs");
        let failed = |cause| self.error(&call, cause);
        self.guard(|| {
            self.shared.gpu.bind()?;
            let id = (host.rank() == 0).then(|| self.nccl.unique_id()).transpose().map_err(failed)?;
            let ids = host.exchange(call.clone(), id.as_ref().map_or(&[], |id| &id.0))?;
            let id = UniqueId(ids[0][..].try_into().expect("rank 0 made the same call"));
            let communicator =
                Arc::new(Communicator::open(self.nccl, id, host.rank(), host.size()).map_err(failed)?);
            self.shared.communicators.lock().push(communicator.clone());
            self.settle_within(&call, &communicator, self.shared.timeout.max(CONNECT)).map(|()| communicator)
        })
    }

    pub fn error(&self, call: &Call, cause: String) -> Error {
        self.shared.error(call, cause)
    }

    /// Waits until `communicator` has taken `call`.
    pub fn settle(&self, call: &Call, communicator: &Communicator) -> Result<()> {
        self.settle_within(call, communicator, self.shared.timeout)
    }

    fn settle_within(&self, call: &Call, communicator: &Communicator, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        while !communicator.is_idle().map_err(|cause| self.error(call, cause))? {
            if start.elapsed() < SPIN {
                thread::yield_now();
            } else {
                self.shared.may_wait(call, start, timeout)?;
                thread::sleep(SPIN / 4);
            }
        }
        Ok(())
    }

    /// Watches `call` until the GPU reaches `done`.
    pub fn follow(&self, call: Call, communicator: &Arc<Communicator>, done: &Arc<CudaEvent>) {
        let (communicator, done) = (communicator.clone(), done.clone());
        self.shared.in_flight.lock().push(Operation { call, communicator, done, start: Instant::now() });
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
