//! The launcher: starts ranks as processes, and sees that none outlives a failure or the launcher itself.

#![allow(unsafe_code)]

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process, set_parent_process_death_signal,
    waitid,
};

use crate::cuda::IMPLICIT_ORDER;
use crate::heartbeat::LEAST_SILENCE;
use crate::limits::OomKills;
use crate::origin::{JOB_VARIABLE, RANK_VARIABLE};
use crate::shm::ControlBlock;
use crate::stopwatch::Stopwatch;
use crate::watch::Party;
use crate::{Error, Job, Result};

const POLL: Duration = Duration::from_millis(20);
/// How long ranks have to notice a failure and end by themselves.
const GRACE: Duration = Duration::from_secs(1);
/// How long the rank that failed first has, which may have much to free before it prints the cause.
const GRACE_OF_FIRST: Duration = Duration::from_secs(15);

/// A rank's process, killed if it still runs when this is dropped.
struct Process {
    child: Child,
    status: Option<ExitStatus>,
    /// It has been sent the request to stop.
    told: bool,
    /// How long it has been stopped with no peer to notice.
    stopped_for: Option<Stopwatch>,
}

impl Process {
    fn spawn(mut command: Command, control: &ControlBlock, rank: usize) -> Result<Self> {
        let launcher = getpid();
        let die_with_launcher = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        };
        command.env(JOB_VARIABLE, control.path()).env(RANK_VARIABLE, rank.to_string());
        if std::env::var_os(IMPLICIT_ORDER).is_none()
            && command.get_envs().all(|(name, _)| name != IMPLICIT_ORDER)
        {
            command.env(IMPLICIT_ORDER, "1");
        }
        // SAFETY: the closure makes two system calls and neither allocates nor locks, as is required after a fork.
        unsafe { command.pre_exec(die_with_launcher) };
        let action = format!("start {} as rank {rank}", command.get_program().display());
        let child = command.spawn().map_err(Error::system(action))?;
        Ok(Self { child, status: None, told: false, stopped_for: None })
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Whether a signal such as SIGSTOP holds it.
    fn is_stopped(&self) -> bool {
        let peek = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.status.is_none() && matches!(waitid(WaitId::Pid(self.pid()), peek), Ok(Some(_)))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the process has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Job {
    /// Runs `ranks` processes made by `command`, each of which should [`join`](Self::join), until all have ended.
    ///
    /// Returns the exit status of the rank that failed first and [said so](crate::Comm::abort), or 0. After a failure
    /// the other ranks have a second to end before they are killed, and that one has 15. They are also killed if
    /// this thread dies. They get `NCCL_LAUNCH_ORDER_IMPLICIT=1` unless it is set, so that NCCL's calls can overlap.
    ///
    /// # Errors
    /// If a process cannot be started, or if the first failure is a rank that ended without saying why,
    /// that was killed before it could exit, or that a signal stopped for the ranks' timeout with no peer to notice.
    pub fn launch(ranks: usize, command: impl FnMut() -> Command) -> Result<u8> {
        Attempt::start(ranks, command, None)?.finish()
    }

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
        Self::launch_restarting(ranks, 0, command, stop)
    }

    /// Like [`launch_stoppable`](Self::launch_stoppable), but after losing a rank it starts all ranks again, up to
    /// `restarts` times. They should go on from their newest checkpoint.
    ///
    /// A rank is lost if a signal kills it, or stops it until the job times out. One that exits with an error would
    /// meet that error again, so it ends the job, as any failure does once `stop` is set.
    ///
    /// # Errors
    /// As for [`launch`](Self::launch), of the last start.
    pub fn launch_restarting(
        ranks: usize,
        restarts: u32,
        mut command: impl FnMut() -> Command,
        stop: &AtomicBool,
    ) -> Result<u8> {
        let mut used = 0;
        loop {
            let mut attempt = Attempt::start(ranks, &mut command, Some(stop))?;
            let outcome = attempt.finish();
            match attempt.loss().filter(|_| used < restarts && !attempt.is_asked_to_stop()) {
                Some(loss) => {
                    used += 1;
                    tracing::warn!("{loss}; starting the job again (restart {used} of {restarts})");
                }
                None => return outcome,
            }
        }
    }
}

/// One start of a job's processes.
struct Attempt<'a> {
    processes: Vec<Process>,
    control: ControlBlock,
    stop: Option<&'a AtomicBool>,
    oom_kills: OomKills,
    /// The job's first failure, if no rank found it.
    unexplained: Option<Error>,
}

impl<'a> Attempt<'a> {
    pub fn start(
        ranks: usize,
        mut command: impl FnMut() -> Command,
        stop: Option<&'a AtomicBool>,
    ) -> Result<Self> {
        let (control, oom_kills) = (ControlBlock::create(ranks)?, OomKills::now());
        let processes = (0..ranks).map(|rank| Process::spawn(command(), &control, rank));
        Ok(Self { processes: processes.collect::<Result<_>>()?, control, stop, oom_kills, unexplained: None })
    }

    /// Waits until all ranks have ended, or have had their time to after a failure.
    pub fn finish(&mut self) -> Result<u8> {
        let mut failed_for: Option<Stopwatch> = None;
        while self.processes.iter().any(|process| process.status.is_none()) {
            thread::sleep(POLL);
            (0..self.processes.len()).try_for_each(|rank| self.poll(rank))?;
            self.watch_stopped_ranks();
            let Some((first, _)) = self.control.failure() else { continue };
            let waited = failed_for.get_or_insert_with(Stopwatch::start).elapsed();
            let is_running = |process: &Process| process.status.is_none() && !process.is_stopped();
            let may_yet_print = matches!(first, Party::Rank(rank) if is_running(&self.processes[rank]));
            if waited >= if may_yet_print { GRACE_OF_FIRST } else { GRACE } {
                break;
            }
        }
        let mut statuses = self.processes.iter().filter_map(|process| process.status);
        match (self.unexplained.take(), self.control.failure()) {
            (Some(error), _) => Err(error),
            (None, Some((by @ Party::Rank(rank), cause))) => {
                match self.processes[rank].status.and_then(|status| status.code()) {
                    Some(code) => Ok(if code == 0 { 1 } else { code as u8 }),
                    // It has not ended by itself, and may never have printed the cause.
                    None => Err(Error::Aborted { by: by.to_string(), cause }),
                }
            }
            (None, _) if statuses.any(|status| self.is_agreed_stop(status)) => Ok(Job::STOPPED),
            (None, _) => Ok(0),
        }
    }

    fn is_asked_to_stop(&self) -> bool {
        self.stop.is_some_and(|stop| stop.load(Ordering::Relaxed))
    }

    fn is_agreed_stop(&self, status: ExitStatus) -> bool {
        self.stop.is_some() && status.code() == Some(Job::STOPPED.into())
    }

    fn fail(&mut self, error: Error) {
        if self.control.fail(Party::Launcher, &error.to_string()) {
            self.unexplained.get_or_insert(error);
        }
    }

    fn exited(&self, rank: usize, status: ExitStatus) -> Error {
        Error::Exited { rank, status, advice: self.oom_kills.explain_death() }
    }

    fn poll(&mut self, rank: usize) -> Result<()> {
        let (asked, process) = (self.is_asked_to_stop(), &mut self.processes[rank]);
        if process.status.is_some() {
            return Ok(());
        }
        // Before it has joined, a rank may have no handler yet, and would die of the signal.
        if asked && !process.told && self.control.has_joined(rank) {
            process.told = kill_process(process.pid(), Signal::USR1).is_ok();
        }
        process.status = process.child.try_wait().map_err(Error::system("wait for a rank"))?;
        if let Some(status) = process.status {
            if !status.success() && !self.is_agreed_stop(status) {
                self.fail(self.exited(rank, status));
            }
            self.control.leave(rank);
        }
        Ok(())
    }

    /// Peers name a rank that stops between joining and leaving, as long as one of them runs. This names the
    /// others. While several ranks are all stopped, the job is suspended, unless it has been asked to end.
    fn watch_stopped_ranks(&mut self) {
        let stopped: Vec<_> = self.processes.iter().map(Process::is_stopped).collect();
        let suspended = stopped.len() > 1 && !stopped.contains(&false) && !self.is_asked_to_stop();
        let watched = (0..stopped.len()).any(|rank| !stopped[rank] && self.control.has_joined(rank));
        let timeout = self.control.timeout().unwrap_or(Job::new().timeout).max(LEAST_SILENCE);
        for (rank, stopped) in stopped.into_iter().enumerate() {
            let stopped_for = &mut self.processes[rank].stopped_for;
            if !stopped || suspended || (watched && self.control.has_joined(rank)) {
                *stopped_for = None;
            } else if stopped_for.get_or_insert_with(Stopwatch::start).elapsed() >= timeout {
                self.fail(Error::Suspended { rank, timeout });
            }
        }
    }

    /// How a rank was lost, if the job has failed and one was.
    fn loss(&self) -> Option<String> {
        self.control.failure()?;
        self.processes.iter().enumerate().find_map(|(rank, process)| match process.status {
            Some(status) => status.signal().map(|_| self.exited(rank, status).to_string()),
            None => process.is_stopped().then(|| format!("rank {rank} was stopped")),
        })
    }
}
