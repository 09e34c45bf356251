//! `--restarts`: a job that loses ranks ends as if it had not.

use std::fs;

use rustix::process::{Signal, kill_process};

use crate::endless::Endless;
use crate::signals::recorded_steps;
use crate::support::*;

fn long(scratch: &Scratch) -> Train {
    scratch.train().with("--lora 2 --batch-size 2 --micro-batch 1 --steps 40")
}

/// Sends `signal` to a rank once `steps` are recorded, and returns when the ranks have been replaced.
fn lose(job: &mut Endless, train: &Train, steps: usize, rank: usize, signal: Signal) {
    job.until(|| recorded_steps(train) >= steps);
    let (ranks, launcher) = (job.ranks(), job.launcher().as_raw_nonzero());
    kill_process(ranks[rank], signal).unwrap();
    job.until(|| {
        let now = fs::read_to_string(format!("/proc/{launcher}/task/{launcher}/children")).unwrap();
        let is_new = |pid: &&str| ranks.iter().all(|old| old.as_raw_nonzero().to_string() != *pid);
        now.split_whitespace().filter(is_new).count() == ranks.len()
    });
}

#[test]
fn killed_and_stopped_ranks_are_replaced_and_the_bits_are_the_unbroken_runs() {
    let scratch = Scratch::new();
    let train = long(&scratch).with("--ranks 2 --save-every 3 --restarts 3 --timeout 4");
    let mut job = Endless::spawn(&mut train.command());
    for (steps, rank, signal) in [(7, 0, Signal::KILL), (14, 1, Signal::KILL), (21, 1, Signal::STOP)] {
        lose(&mut job, &train, steps, rank, signal);
    }
    let run = job.ended(&train).succeeded();
    assert!(run.log.contains("restart 3 of 3") && run.log.contains("resuming from"), "{}", run.log);
    run.assert_same_bits(&long(&scratch).succeeds(), "after three restarts");
}

#[test]
fn a_restart_never_resumes_the_run_that_overwrite_replaces() {
    let scratch = Scratch::new();
    let unbroken = long(&scratch).succeeds();
    // Killed while loading, with the old checkpoints still there, and then before any checkpoint of its own.
    let old = long(&scratch).with("--steps 2 --save-every 1 --lr 0.1").succeeds();
    let train = long(&scratch).set("--out", &old.out).with("--overwrite --restarts 2");
    let mut job = Endless::spawn(&mut train.command());
    let children = format!("/proc/{0}/task/{0}/children", job.launcher().as_raw_nonzero());
    job.until(|| !fs::read_to_string(&children).unwrap().is_empty());
    for steps in [0, 5] {
        lose(&mut job, &train, steps, 0, Signal::KILL);
    }
    let run = job.ended(&train).succeeded();
    assert!(!run.log.contains("resuming from"), "{}", run.log);
    run.assert_same_bits(&unbroken, "over another run");
}

#[test]
fn restarts_run_out_and_an_error_takes_none() {
    let scratch = Scratch::new();
    let train = long(&scratch).with("--steps 1000000 --restarts 1");
    let mut job = Endless::spawn(&mut train.command());
    lose(&mut job, &train, 1, 0, Signal::KILL);
    kill_process(job.ranks()[0], Signal::KILL).unwrap();
    job.ended(&train).failed(1, &["rank 0 ended with signal: 9"]);

    let run = long(&scratch).set("--data", scratch.fresh("absent")).with("--ranks 2 --restarts 3").run();
    run.failed(2, &["absent"]);
    assert!(!run.log.contains("restart"), "{}", run.log);
}
