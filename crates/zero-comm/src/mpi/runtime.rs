//! MPI's life in a process that did not initialise it itself.
//!
//! Initialising, the handshake and finalising block until every rank takes part. So they happen on a thread of their
//! own, which the process can give up on.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use ::mpi::Threading;
use ::mpi::topology::SimpleCommunicator;
use parking_lot::Mutex;

use super::session::Session;
use crate::{Error, Result, stopwatch};

/// The least time allowed for starting or finalising, however short the job's timeout.
const LEAST: Duration = Duration::from_secs(20);

type Work = Box<dyn FnOnce(Result<&SimpleCommunicator>) + Send>;

enum Order {
    Run(Work),
    Finalise(Sender<()>),
}

struct Runtime {
    orders: Sender<Order>,
    sessions: Vec<Arc<Session>>,
    /// The thread is still inside an order that was given up on.
    stuck: bool,
}

impl Runtime {
    /// Has the thread run `work`, and returns where its result will come.
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(Result<&SimpleCommunicator>) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (answer, answers) = mpsc::channel();
        // If the thread has gone, so has the sender of the answer.
        let _ = self.orders.send(Order::Run(Box::new(move |world| drop(answer.send(work(world))))));
        answers
    }
}

static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);

/// Whether this module initialised MPI.
pub(super) fn is_ours() -> bool {
    RUNTIME.lock().is_some()
}

fn start() -> Result<Runtime> {
    let (orders, inbox) = mpsc::channel();
    let serve = move || {
        // Every call to MPI holds one lock, and libraries are faster and more complete at this level.
        let started = ::mpi::initialize_with_threading(Threading::Serialized);
        let usable = started.as_ref().filter(|(_, level)| *level >= Threading::Serialized);
        let world = usable.map(|(universe, _)| universe.world());
        let unusable =
            || Error::Join("this MPI lacks `MPI_THREAD_SERIALIZED`; use one built for threads".into());
        for order in inbox {
            match order {
                Order::Run(run) => run(world.as_ref().ok_or_else(unusable)),
                Order::Finalise(_done) => return drop(started),
            }
        }
    };
    thread::Builder::new().name("zero-mpi-main".into()).spawn(serve).map_err(Error::system("start MPI"))?;
    Ok(Runtime { orders, sessions: Vec::new(), stuck: false })
}

/// Runs `handshake` on MPI's world, and keeps its session open until the process exits.
pub(super) fn open(
    timeout: Duration,
    handshake: impl FnOnce(&SimpleCommunicator) -> Result<Arc<Session>> + Send + 'static,
) -> Result<Arc<Session>> {
    let mut runtime = RUNTIME.lock();
    let runtime = match &mut *runtime {
        Some(runtime) => runtime,
        none => none.insert(start()?),
    };
    let timeout = timeout.max(LEAST);
    let answer = stopwatch::receive(&runtime.run(|world| world.and_then(handshake)), timeout);
    runtime.stuck |= answer.is_err();
    // SAFETY: `finish` is a function of this program, and may run twice. Registered after MPI's own handlers,
    // it runs before them.
    unsafe { libc::atexit(finish) };
    let session = answer.map_err(|_| {
        Error::Join(format!(
            "not every rank joined within {timeout:?}; look for one that is stopped, and see that MPI can \
             connect the machines"
        ))
    })??;
    runtime.sessions.push(session.clone());
    Ok(session)
}

/// A failed job is not finalised: that would wait for ranks which may never come, and the launcher ends a job
/// in which a process exits without it.
extern "C" fn finish() {
    // The lock is held if MPI itself exits during a join.
    let Some(mut runtime) = RUNTIME.try_lock() else { return };
    let Some(runtime) = runtime.as_mut().filter(|runtime| !runtime.stuck) else { return };
    runtime.stuck = true;
    // Not on this thread, whose thread-locals are gone: a subscriber to the log may use them.
    let sessions = runtime.sessions.clone();
    match runtime.run(move |_| Session::close(&sessions)).recv() {
        Ok(Ok(())) => {
            let (done, finalised) = mpsc::channel();
            let _ = runtime.orders.send(Order::Finalise(done));
            // This returns as soon as the thread drops `done`.
            let _ = stopwatch::receive(&finalised, LEAST);
        }
        Ok(Err(Error::Aborted { .. })) => {
            runtime.sessions.iter().for_each(|session| session.network.give_way())
        }
        // SAFETY: `_exit` may be called from an exit handler. The program has not seen this failure, and its
        // own status may be 0.
        _ => unsafe { libc::_exit(1) },
    }
}
