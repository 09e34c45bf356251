//! However a rank fails, the job ends, says why once, and leaves nothing behind.

use std::time::Duration;
use std::{process, thread};

use rustix::process::{Pid, Signal, getpid, kill_process};
use zero_comm::HostTransport::{Auto, Mpi};
use zero_comm::{Call, Comm, Error, Gradient, Message, Reduce, Result, shard_len};
use zero_device::DType;

use crate::stage::{Start, TestJob, play, role, say, succeeds};

const RANKS: usize = 4;
pub const STARTS: [Start; 4] = [
    Start::Launcher(RANKS),
    Start::Mpirun(RANKS, Auto),
    Start::Mpirun(RANKS, Mpi),
    Start::Hosts(&[2, 2], Auto),
];
/// The seconds of a timeout that is meant to run out. A healthy rank of a loaded machine is not this late.
pub const SHORT: u64 = 5;
/// The places in one step of `train` where a fault can strike.
const POINTS: usize = 6;

/// Steps without end, with every kind of call, some on sub-groups. `fault` is given each point's number.
fn train(comm: &Comm, mut fault: impl FnMut(usize) -> Result<()>) -> Result<()> {
    let (rank, size, numel) = (comm.rank(), comm.size(), 200_000);
    let pair = comm.split("pairs", rank % 2)?;
    let shards = comm.alloc_shards(&[(DType::BF16, numel)])?;
    let mut points = 0..;
    let mut point = || fault(points.next().unwrap());
    loop {
        point()?;
        let gather = comm.all_gather("weights", &[&shards[0]])?;
        point()?;
        let gradient = Gradient::Full(gather.wait()?.remove(0));
        point()?;
        let sum = comm.device().zeros(DType::F32, shard_len(numel, size))?;
        let part = Reduce { gradient, numel, sum, fresh: true };
        let reduction = comm.reduce_scatter("gradients", vec![part], comm.default_reduction())?;
        point()?;
        let send =
            ((rank + 1) % size, "activations".into(), Message { header: vec![], buffers: reduction.wait()? });
        let messages =
            comm.send_receive(vec![send], vec![((rank + size - 1) % size, "activations".into())])?;
        point()?;
        messages.wait()?;
        point()?;
        pair.barrier("norm")?;
    }
}

/// Has `fault` strike a random rank at a random point under each start. Checks that the job fails and that the
/// cause is printed at most once, and gives `check` that rank, the exit status and the output.
fn inject(seed: u64, timeout: u64, fault: fn(&Comm) -> Result<()>, check: impl Fn(usize, Option<i32>, &str)) {
    if let Some((case, job)) = role() {
        let (faulty, at) = case.split_once(' ').map(|(faulty, at)| (faulty.parse(), at.parse())).unwrap();
        play(job.timeout(Duration::from_secs(timeout)), |comm| {
            train(
                comm,
                |point| if faulty == Ok(comm.rank()) && at == Ok(point) { fault(comm) } else { Ok(()) },
            )
        });
    }
    let mut rng = fastrand::Rng::with_seed(seed);
    let test_jobs = STARTS.map(|start| {
        let (faulty, at) = (rng.usize(..RANKS), rng.usize(..3 * POINTS));
        Some((faulty, TestJob::start(start, &format!("{faulty} {at}"))?))
    });
    for (faulty, test_job) in test_jobs.into_iter().flatten() {
        let (status, output) = test_job.finish();
        assert!(!status.success() && causes(&output).len() <= 1, "{output}");
        check(faulty, status.code(), &output);
    }
}

fn causes(output: &str) -> Vec<&str> {
    output.lines().filter_map(|line| line.strip_prefix("error: ")).collect()
}

pub fn cause(output: &str) -> &str {
    assert_eq!(causes(output).len(), 1, "{output}");
    causes(output)[0]
}

pub fn raise(signal: Signal) -> Result<()> {
    kill_process(getpid(), signal).unwrap();
    // Another thread may take the signal, and this one would run on meanwhile.
    thread::sleep(Duration::from_secs(60));
    Ok(())
}

#[test]
fn a_killed_rank_is_named() {
    for seed in [1, 2] {
        inject(
            seed,
            60,
            |_| raise(Signal::KILL),
            |faulty, _, output| {
                // By a peer, by our launcher or by mpirun.
                let namings =
                    [" died", " ended with signal", " with PID"].map(|how| format!("rank {faulty}{how}"));
                assert!(namings.iter().any(|naming| output.contains(naming)), "{output}");
            },
        );
    }
}

#[test]
fn a_stopped_rank_is_named_at_the_timeout() {
    inject(
        3,
        SHORT,
        |_| raise(Signal::STOP),
        |faulty, status, output| {
            assert!(cause(output).contains(&format!("busy or stopped: rank {faulty};")), "{output}");
            assert_eq!(status, Some(1), "{output}");
        },
    );
}

#[test]
fn a_panic_ends_every_rank_and_is_the_only_cause() {
    inject(
        4,
        60,
        |comm| panic!("planted in rank {}", comm.rank()),
        |faulty, status, output| {
            assert_eq!(output.matches(&format!("planted in rank {faulty}")).count(), 1, "{output}");
            assert!(causes(output).is_empty() && status == Some(101), "{output}");
        },
    );
}

#[test]
fn the_job_has_the_status_of_the_rank_that_failed_first() {
    inject(
        5,
        60,
        |_| Err(Error::InFlight),
        |_, status, output| {
            assert_eq!((cause(output), status), (&*Error::InFlight.to_string(), Some(2)), "{output}");
        },
    );
}

#[test]
fn a_rank_that_exits_early_is_named() {
    inject(
        6,
        60,
        |_| process::exit(0),
        |faulty, _, output| {
            let namings = [" left the job", " died"].map(|how| format!("rank {faulty}{how}"));
            assert!(namings.iter().any(|naming| cause(output).starts_with(naming)), "{output}");
        },
    );
}

/// Runs `body` under each start, and returns each job's status and its one cause.
fn outcomes(timeout: u64, body: fn(&Comm) -> Result<()>) -> Vec<(Option<i32>, String)> {
    if let Some((_, job)) = role() {
        play(job.timeout(Duration::from_secs(timeout)), body);
    }
    let test_jobs = STARTS.map(|start| TestJob::start(start, "")).into_iter().flatten();
    test_jobs
        .map(TestJob::finish)
        .map(|(status, output)| (status.code(), cause(&output).to_owned()))
        .collect()
}

#[test]
fn ranks_that_fail_together_print_one_cause() {
    for (status, _) in outcomes(60, |comm| comm.barrier("ready").and(Err(Error::InFlight))) {
        assert_eq!(status, Some(2));
    }
}

#[test]
fn the_cause_is_printed_though_its_rank_is_slow_to_end_or_never_does() {
    if let Some((case, job)) = role() {
        play(job, |comm| {
            if comm.rank() == 0 {
                comm.abort(Error::InFlight);
                if case == "slow" {
                    thread::sleep(Duration::from_secs(2))
                } else {
                    raise(Signal::STOP)?
                }
                return Err(Error::InFlight);
            }
            comm.barrier("all")
        });
    }
    for test_job in ["slow", "stopped"].map(|case| TestJob::start(Start::Launcher(2), case).unwrap()) {
        let (status, output) = test_job.finish();
        assert!(!status.success() && cause(&output).ends_with(&Error::InFlight.to_string()), "{output}");
    }
}

/// The others may still be joining.
#[test]
fn a_rank_that_fails_as_soon_as_it_has_joined_is_the_only_cause() {
    let body = |comm: &Comm| if comm.rank() == 1 { Err(Error::InFlight) } else { comm.barrier("all") };
    for outcome in outcomes(60, body) {
        assert_eq!(outcome, (Some(2), Error::InFlight.to_string()));
    }
}

#[test]
fn saving_on_one_rank_alone_shows_both_calls() {
    let body = |comm: &Comm| {
        if comm.rank() == 0 {
            comm.barrier("save")?;
        }
        comm.all_gather("weights", &[&comm.alloc_shards(&[(DType::F32, 100_000)])?[0]])?.wait().map(drop)
    };
    for (status, cause) in outcomes(60, body) {
        assert!(cause.contains("barrier (save)") && cause.contains("all-gather (weights)"), "{cause}");
        assert_eq!(status, Some(1));
    }
}

#[test]
fn gathers_of_other_sizes_are_a_mismatch() {
    let body = |comm: &Comm| {
        let shards = comm.alloc_shards(&[(DType::F32, if comm.rank() == 3 { 90_000 } else { 100_000 })])?;
        comm.all_gather("weights", &[&shards[0]])?.wait().map(drop)
    };
    for (_, cause) in outcomes(60, body) {
        assert!(
            cause.contains("rank 3 is in") && cause.contains("other parameters, dtypes or sizes"),
            "{cause}"
        );
    }
}

/// On 12 machines, rank 1 sends straight to eight of the others, and the rest wait for ranks that forward.
#[test]
#[cfg(feature = "mpi")]
fn a_rank_is_named_though_others_forward_for_it() {
    if let Some((case, job)) = role() {
        // Only a rank that hears nothing straight from rank 1 runs out of time.
        let is_far = std::env::var("OMPI_COMM_WORLD_RANK").as_deref() == Ok("10");
        play(job.timeout(Duration::from_secs(if is_far { SHORT } else { 60 })), |comm| {
            match (comm.rank(), &*case) {
                (1, "stops") => raise(Signal::STOP),
                (1, "differs") => comm.barrier("save"),
                (1, _) => Ok(()),
                _ => comm.barrier("all"),
            }
        });
    }
    let cases = [
        ("stops", "and rank 1 did not arrive"),
        ("differs", "rank 1 is in barrier (save)"),
        ("leaves", "rank 1 left"),
    ];
    for (case, words) in cases {
        let (status, output) = TestJob::start(Start::Mpirun(12, Mpi), case).unwrap().finish();
        assert!(!status.success() && cause(&output).contains(words), "{output}");
    }
}

#[test]
fn ranks_that_wait_for_each_other_time_out_with_both_calls() {
    let body = |comm: &Comm| match comm.rank() {
        3 => comm.send_receive(vec![], vec![(0, "reply".into())])?.wait().map(drop),
        _ => comm.barrier("all"),
    };
    for (_, cause) in outcomes(SHORT, body) {
        assert!(cause.contains("barrier (all)") && cause.contains("message (reply)"), "{cause}");
    }
}

#[test]
fn a_patient_call_and_a_last_rank_outlast_the_timeout() {
    if let Some((_, job)) = role() {
        play(job.timeout(Duration::from_secs(SHORT)), |comm| {
            let work = || thread::sleep(Duration::from_secs(if comm.rank() == 0 { SHORT + 1 } else { 0 }));
            work();
            comm.barrier(Call::new("download").patient())?;
            work();
            Ok(())
        });
    }
    let test = thread::current().name().unwrap().to_owned();
    thread::scope(|scope| {
        for start in STARTS {
            thread::Builder::new()
                .name(test.clone())
                .spawn_scoped(scope, move || succeeds(start, ""))
                .unwrap();
        }
    });
}

#[test]
#[cfg(feature = "mpi")]
fn a_rank_that_stops_after_its_last_call_does_not_hang_the_end() {
    if let Some((_, job)) = role() {
        play(job.timeout(Duration::from_secs(SHORT)), |comm| {
            if comm.rank() == 1 { raise(Signal::STOP) } else { Ok(()) }
        });
    }
    let (status, output) = TestJob::start(Start::Mpirun(3, Auto), "").unwrap().finish();
    assert!(!status.success(), "{output}");
}

#[test]
fn no_rank_outlives_its_launcher() {
    if let Some((_, job)) = role() {
        play(job, |comm| {
            train(comm, |point| {
                if point == POINTS {
                    say("training");
                }
                Ok(())
            })
        });
    }
    for signal in [Signal::TERM, Signal::KILL] {
        let mut test_jobs: Vec<_> =
            STARTS.into_iter().filter_map(|start| TestJob::start(start, "")).collect();
        for test_job in &mut test_jobs {
            test_job.running.until(|job| job.output().matches("training").count() == RANKS);
            kill_process(Pid::from_child(&test_job.running.launcher), signal).unwrap();
        }
        for mut test_job in test_jobs {
            // An mpirun that is killed outright cannot remove its own files.
            let tidy = signal == Signal::TERM || matches!(test_job.start, Start::Launcher(_));
            let (status, output) = if tidy { test_job.finish() } else { test_job.end() };
            assert!(!status.success(), "{output}");
        }
    }
}
