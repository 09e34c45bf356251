//! A run that is watched and signalled from outside.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Pid;

use crate::support::*;

/// A run in a process group of its own. It goes on until it is stopped, at the latest when this is dropped.
pub struct Endless(Option<Child>);

impl Endless {
    /// Returns once the first step is recorded.
    pub fn start(train: &Train) -> Self {
        Self::start_as(train, &mut train.command())
    }

    pub fn start_as(train: &Train, command: &mut Command) -> Self {
        let mut endless = Self::spawn(command);
        endless.until(|| train.out().join("metrics.jsonl").metadata().is_ok_and(|file| file.len() > 0));
        endless
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self(Some(command.process_group(0).stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut() -> bool) {
        let began = Instant::now();
        while !done() {
            assert_eq!(self.0.as_mut().unwrap().try_wait().unwrap(), None);
            assert!(began.elapsed() < Duration::from_secs(120), "the run hangs");
            sleep(Duration::from_micros(500));
        }
    }

    pub fn launcher(&self) -> Pid {
        Pid::from_child(self.0.as_ref().unwrap())
    }

    /// The launcher's children, in the order that it started them.
    pub fn ranks(&self) -> Vec<Pid> {
        let launcher = self.0.as_ref().unwrap().id();
        let children = fs::read_to_string(format!("/proc/{launcher}/task/{launcher}/children")).unwrap();
        children.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
    }

    /// Waits for every process of the job, since each holds the log open.
    pub fn ended(mut self, train: &Train) -> Run {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        Run { out: train.out(), status: output.status.code(), log: String::from_utf8(output.stderr).unwrap() }
    }
}

impl Drop for Endless {
    fn drop(&mut self) {
        if let Some(mut launcher) = self.0.take() {
            let _ = launcher.kill().and_then(|()| launcher.wait());
        }
    }
}
