//! Stopping a run from outside: politely, so that it saves, and by killing it.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::endless::Endless;
use crate::resume::{names, nvme_config, short};
use crate::support::*;

pub fn recorded_steps(train: &Train) -> usize {
    fs::read_to_string(train.out().join("metrics.jsonl")).map_or(0, |lines| lines.matches('\n').count())
}

fn endless(scratch: &Scratch) -> Train {
    short(scratch).with("--lora 2 --batch-size 2 --micro-batch 1 --steps 1000000")
}

/// Asserts that the last recorded step was saved, and returns it.
#[track_caller]
fn assert_saved(run: Run) -> usize {
    assert_eq!(run.status, Some(75), "{}", run.log);
    let step = run.steps().len();
    assert_eq!(names(run.out.join("checkpoints")).last(), Some(&format!("step-{step}")));
    assert!(!run.result().exists() && !run.log.contains("error"), "{}", run.log);
    run.said(&format!("saved step {step};"));
    step
}

/// Asserts that `run` was saved, and that one rank continues it as if it had never stopped.
#[track_caller]
fn assert_goes_on(scratch: &Scratch, run: Run) {
    let out = run.out.clone();
    let last = (assert_saved(run) + 2).to_string();
    let train = || endless(scratch).set("--steps", &last);
    let resumed = train().set("--out", out).with("--resume").succeeds().said("resuming from");
    resumed.assert_is(&train().succeeds(), "resumed");
}

#[test]
fn a_signal_to_the_launcher_or_to_any_rank_saves_and_stops_all() {
    let scratch = Scratch::new();
    for signal in [Signal::USR1, Signal::TERM, Signal::INT, Signal::HUP] {
        for (ranks, target) in [("1", None), ("2", None), ("2", Some(1))] {
            let train = endless(&scratch).set("--ranks", ranks);
            let job = Endless::start(&train);
            kill_process(target.map_or(job.launcher(), |rank| job.ranks()[rank]), signal).unwrap();
            assert_saved(job.ended(&train));
        }
    }
}

#[test]
fn a_run_under_nohup_outlives_a_hangup() {
    let scratch = Scratch::new();
    let train = endless(&scratch).with("--ranks 2");
    let (zero, mut nohup) = (train.command(), Command::new("nohup"));
    nohup.arg(zero.get_program()).args(zero.get_args()).stdout(std::process::Stdio::null());
    let mut job = Endless::start_as(&train, &mut nohup);
    kill_process_group(job.launcher(), Signal::HUP).unwrap();
    let later = recorded_steps(&train) + 5;
    job.until(|| recorded_steps(&train) >= later);
    kill_process(job.launcher(), Signal::TERM).unwrap();
    assert_saved(job.ended(&train));
}

#[test]
fn a_rank_that_stops_in_a_save_is_named_even_past_sigterm() {
    let scratch = Scratch::new();
    let train = endless(&scratch).with("--ranks 2 --save-every 1 --timeout 4");
    let mut job = Endless::start(&train);
    let is_partial = |entry: fs::DirEntry| entry.path().extension().is_some_and(|end| end == "partial");
    job.until(|| {
        fs::read_dir(train.out().join("checkpoints")).into_iter().flatten().flatten().any(is_partial)
    });
    kill_process(job.ranks()[1], Signal::STOP).unwrap();
    kill_process(job.launcher(), Signal::TERM).unwrap();
    job.ended(&train).failed(1, &["stopped: rank 1;"]);
}

#[test]
fn a_run_that_is_suspended_past_its_timeout_goes_on_unbroken() {
    let scratch = Scratch::new();
    let train = endless(&scratch).with("--ranks 2 --save-every 2 --timeout 4");
    let job = Endless::start(&train);
    kill_process_group(job.launcher(), Signal::STOP).unwrap();
    sleep(Duration::from_secs(5));
    for signal in [Signal::CONT, Signal::USR1] {
        kill_process_group(job.launcher(), signal).unwrap();
    }
    assert_goes_on(&scratch, job.ended(&train));
}

#[test]
fn ctrl_c_at_a_terminal_saves_a_run_that_then_goes_on_unbroken() {
    let scratch = Scratch::new();
    let train = endless(&scratch).with("--ranks 2 --stages 2");
    let job = Endless::start(&train);
    kill_process_group(job.launcher(), Signal::INT).unwrap();
    assert_goes_on(&scratch, job.ended(&train));
}

#[test]
fn a_second_ctrl_c_does_not_wait_for_the_step() {
    let scratch = Scratch::new();
    let train = endless(&scratch).with("--ranks 2");
    let job = Endless::start(&train);
    // The step can then never end.
    kill_process(job.ranks()[1], Signal::STOP).unwrap();
    let state = format!("/proc/{}/stat", job.launcher().as_raw_nonzero());
    while !fs::read_to_string(&state).unwrap().contains(") Z ") {
        kill_process(job.launcher(), Signal::INT).unwrap();
        sleep(Duration::from_millis(200));
    }
    let run = job.ended(&train);
    assert_eq!(run.status, None, "{}", run.log);
    assert!(!run.out.join("checkpoints").exists());
}

#[test]
fn max_time_lets_each_job_take_a_step_and_the_last_one_finish() {
    let scratch = Scratch::new();
    let train = endless(&scratch).with("--ranks 2 --steps 3 --resume --max-time 1ms");
    assert_eq!([assert_saved(train.run().said("--max-time")), assert_saved(train.run())], [1, 2]);
    train
        .succeeds()
        .assert_is(&endless(&scratch).with("--steps 3 --max-time 3600").succeeds(), "in three jobs");
}

#[cfg(feature = "mpi")]
#[test]
fn under_mpirun_a_signal_saves_a_run_that_goes_on_without_it() {
    let scratch = Scratch::new();
    for (transport, signal, target) in [("shm", Signal::USR1, None), ("mpi", Signal::TERM, Some(1))] {
        let (train, files) = (endless(&scratch).set("--transport", transport), tempfile::tempdir().unwrap());
        let (zero, mut mpirun) = (train.command(), crate::cluster::mpirun(2, files.path()));
        let job = Endless::start_as(&train, mpirun.arg(zero.get_program()).args(zero.get_args()));
        kill_process(target.map_or(job.launcher(), |rank| job.ranks()[rank]), signal).unwrap();
        assert_goes_on(&scratch, job.ended(&train));
    }
}

#[test]
fn a_kill_inside_a_save_always_leaves_a_whole_checkpoint() {
    let scratch = Scratch::new();
    let mut rng = fastrand::Rng::with_seed(6);
    let full = || endless(&scratch).without("--lora");
    let train = full().with("--ranks 2 --save-every 1 --keep 1 --resume");
    let folder = train.out().join("checkpoints");
    let steps = |suffix: &str| {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let step = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix("step-")?.strip_suffix(suffix)?.parse::<u64>().ok()
        };
        entries.filter_map(step).max()
    };
    let (mut unfinished, mut floor) = (0, 1);
    for round in 0..10 {
        let mut job = Endless::spawn(&mut train.command());
        job.until(|| steps(".partial") > Some(floor));
        // Many land in the writing, and the rest in the commit or the pruning.
        sleep(Duration::from_micros(rng.u64(..100 << round)));
        let victim = [job.launcher(), job.ranks()[0], job.ranks()[1]][rng.usize(..3)];
        kill_process(victim, Signal::KILL).unwrap();
        let run = job.ended(&train);
        assert!(!run.log.contains("damaged") && run.log.contains("afresh") == (round == 0), "{}", run.log);
        assert!(steps("") >= Some(floor));
        unfinished += u32::from(steps(".partial").is_some());
        floor = steps("").max(steps(".partial")).unwrap();
    }
    assert!(unfinished > 0);
    let last = (floor + 1).to_string();
    let resumed = train.set("--steps", &last).succeeds();
    resumed.assert_is(&full().set("--steps", &last).succeeds(), "after ten kills");
    assert_eq!(names(folder), [format!("step-{last}")]);
}

#[test]
fn offload_files_are_gone_after_a_kill() {
    let scratch = Scratch::new();
    let folder = scratch.fresh("nvme");
    let train = endless(&scratch).set("--config", nvme_config(&scratch, &folder)).with("--ranks 2");
    let job = Endless::start(&train);
    let open = fs::read_dir(format!("/proc/{}/fd", job.ranks()[0].as_raw_nonzero())).unwrap().flatten();
    assert!(open.filter_map(|file| fs::read_link(file.path()).ok()).any(|path| path.starts_with(&folder)));
    kill_process_group(job.launcher(), Signal::KILL).unwrap();
    job.ended(&train);
    assert!(names(folder).is_empty());
}
