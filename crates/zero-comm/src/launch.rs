//! The launcher: starts ranks as processes, and sees that none outlives a failure or the launcher itself.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::process::{Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal};

use crate::shm::Board;
use crate::watch::Party;
use crate::{Error, Job, Result};

/// The path of the job's shared file.
pub(crate) const JOB_VARIABLE: &str = "ZERO_JOB";
/// The process's rank.
pub(crate) const RANK_VARIABLE: &str = "ZERO_RANK";

const POLL: Duration = Duration::from_millis(20);
/// How long ranks have to notice a failure and end by themselves.
const GRACE: Duration = Duration::from_secs(1);

/// A rank's process, killed if it still runs when this is dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the process has gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn spawn(mut command: Command, board: &Board, rank: usize) -> Result<Process> {
    let launcher = getpid();
    let die_with_launcher = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    command.env(JOB_VARIABLE, board.path()).env(RANK_VARIABLE, rank.to_string());
    // SAFETY: the closure makes two system calls and neither allocates nor locks, as is required after a fork.
    unsafe { command.pre_exec(die_with_launcher) };
    let action = format!("start {} as rank {rank}", command.get_program().display());
    command.spawn().map(Process).map_err(Error::system(action))
}

impl Job {
    /// The exit status of a job whose ranks agreed to stop early: `EX_TEMPFAIL`, which says to run it again.
    pub const STOPPED: u8 = 75;

    /// Like [`launch`](Self::launch), for ranks that handle SIGUSR1 from before they [`join`](Self::join).
    ///
    /// Once `stop` is set, as by a signal handler, each rank is sent that signal. A rank that exits with
    /// [`STOPPED`](Self::STOPPED) has not failed, so the others have all the time they need, and that is the result.
    ///
    /// # Errors
    /// As for [`launch`](Self::launch).
    pub fn launch_stoppable(ranks: usize, command: impl FnMut() -> Command, stop: &AtomicBool) -> Result<u8> {
        run(ranks, command, Some(stop))
    }
}

pub(crate) fn run(
    ranks: usize,
    mut command: impl FnMut() -> Command,
    stop: Option<&AtomicBool>,
) -> Result<u8> {
    let board = Board::create(ranks)?;
    let mut processes = (0..ranks).map(|rank| spawn(command(), &board, rank)).collect::<Result<Vec<_>>>()?;
    let mut statuses: Vec<Option<ExitStatus>> = vec![None; ranks];
    let mut unexplained = None;
    let mut deadline = None;
    let mut told = vec![false; ranks];
    let stopped = |status: &ExitStatus| stop.is_some() && status.code() == Some(Job::STOPPED.into());

    while statuses.contains(&None) && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        thread::sleep(POLL);
        for (rank, process) in processes.iter_mut().enumerate() {
            if statuses[rank].is_some() {
                continue;
            }
            // Before it has joined, a rank may have no handler yet, and would die of the signal.
            if !told[rank] && stop.is_some_and(|stop| stop.load(Ordering::Relaxed)) && board.has_joined(rank)
            {
                told[rank] = kill_process(Pid::from_child(&process.0), Signal::USR1).is_ok();
            }
            statuses[rank] = process.0.try_wait().map_err(Error::system("wait for a rank"))?;
            let Some(status) = statuses[rank] else { continue };
            let error = Error::Exited { rank, status };
            if !status.success() && !stopped(&status) && board.fail(Party::Launcher, &error.to_string()) {
                unexplained.get_or_insert(error);
            }
            board.leave(rank);
        }
        if board.failure().is_some() {
            deadline.get_or_insert_with(|| Instant::now() + GRACE);
        }
    }

    match (unexplained, board.failure()) {
        (Some(error), _) => Err(error),
        (None, Some((Party::Rank(rank), _))) => {
            let code = statuses[rank].and_then(|status| status.code()).filter(|&code| code != 0);
            Ok(code.map_or(1, |code| code as u8))
        }
        (None, _) if statuses.iter().flatten().any(stopped) => Ok(Job::STOPPED),
        (None, _) => Ok(0),
    }
}
