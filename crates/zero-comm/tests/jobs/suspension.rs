//! Ranks that a signal stops: one is named in any wait, and all together are no failure.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use zero_comm::Call;

use crate::failures::{SHORT, STARTS, cause, raise};
use crate::stage::{Start, TestJob, play, role, say};

const TIMEOUT: Duration = Duration::from_secs(SHORT);

fn start_all(case: &str) -> Vec<TestJob> {
    STARTS.into_iter().filter_map(|start| TestJob::start(start, case)).collect()
}

#[test]
fn a_patient_call_names_the_stopped_rank_and_not_the_working_one() {
    if let Some((_, job)) = role() {
        play(job.timeout(TIMEOUT), |comm| {
            comm.barrier("start")?;
            match comm.rank() {
                1 => (0..).try_for_each(|_| {
                    sleep(Duration::from_millis(50));
                    // Fails once the job has.
                    comm.send_receive(vec![(0, "working".into(), Default::default())], vec![]).map(drop)
                }),
                2 => raise(Signal::STOP),
                _ => comm.barrier(Call::new("save").patient()),
            }
        });
    }
    for (status, output) in start_all("").into_iter().map(TestJob::finish) {
        assert!(cause(&output).contains("in barrier (save)"), "{output}");
        assert!(cause(&output).contains("stopped: rank 2;") && status.code() == Some(1), "{output}");
    }
}

#[test]
fn our_launcher_names_a_rank_that_stops_before_it_joins_or_after_its_peers_have_gone() {
    if let Some((case, job)) = role() {
        let is_victim = std::env::var("ZERO_RANK").unwrap() == "1";
        if is_victim && case == "before" {
            raise(Signal::STOP).unwrap();
        }
        play(job.timeout(Duration::from_secs(1)), |comm| {
            comm.barrier(Call::new("start").patient())?;
            if is_victim { raise(Signal::STOP) } else { Ok(()) }
        });
    }
    for test_job in ["before", "after"].map(|case| TestJob::start(Start::Launcher(2), case).unwrap()) {
        let (status, output) = test_job.finish();
        assert!(cause(&output).contains("stopped: rank 1;") && status.code() == Some(1), "{output}");
    }
}

#[test]
fn a_job_that_is_suspended_past_its_timeout_goes_on() {
    if let Some((case, job)) = role() {
        play(job.timeout(TIMEOUT), |comm| {
            comm.barrier("start")?;
            say("waiting");
            if comm.rank() == 0 {
                // Naps, so that most of this is still to come after the suspension.
                (0..100).for_each(|_| sleep(Duration::from_millis(15)));
            }
            comm.barrier(if case == "patient" { Call::new("end").patient() } else { Call::new("end") })
        });
    }
    let mut test_jobs = start_all("plain");
    test_jobs.extend(STARTS[..3].iter().step_by(2).filter_map(|&start| TestJob::start(start, "patient")));
    let signal = |test_job: &TestJob, signal| {
        for pid in test_job.running.output().lines().filter_map(|line| Some(line.rsplit_once("pid ")?.1)) {
            kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
        }
    };
    std::thread::scope(|scope| {
        for mut test_job in test_jobs {
            scope.spawn(move || {
                test_job.running.until(|job| job.output().matches("waiting").count() == 4);
                signal(&test_job, Signal::STOP);
                sleep(TIMEOUT + Duration::from_secs(1));
                signal(&test_job, Signal::CONT);
                let (status, output) = test_job.finish();
                assert!(status.success(), "{output}");
            });
        }
    });
}
