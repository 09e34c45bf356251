//! The launcher: starts ranks as processes, and sees that none outlives a failure or the launcher itself.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::shm::Board;
use crate::watch::Party;
use crate::{Error, Result};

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

pub(crate) fn run(ranks: usize, mut command: impl FnMut() -> Command) -> Result<u8> {
    let board = Board::create(ranks)?;
    let mut processes = (0..ranks).map(|rank| spawn(command(), &board, rank)).collect::<Result<Vec<_>>>()?;
    let mut statuses: Vec<Option<ExitStatus>> = vec![None; ranks];
    let mut unexplained = None;
    let mut deadline = None;

    while statuses.contains(&None) && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        thread::sleep(POLL);
        for (rank, process) in processes.iter_mut().enumerate() {
            if statuses[rank].is_some() {
                continue;
            }
            statuses[rank] = process.0.try_wait().map_err(Error::system("wait for a rank"))?;
            let Some(status) = statuses[rank] else { continue };
            let error = Error::Exited { rank, status };
            if !status.success() && board.fail(Party::Launcher, &error.to_string()) {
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
        (None, _) => Ok(0),
    }
}
