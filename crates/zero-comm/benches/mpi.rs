//! The MPI transport's figures on two ranks of this machine: `cargo bench -p zero-comm --features mpi`.

#[path = "../tests/jobs/cluster.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod cluster;

use std::process::Command;
use std::time::Instant;
use std::{env, process};

use cluster::{Hosts, Running, mpirun};
use mpi::traits::{Communicator, CommunicatorCollectives};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use zero_comm::{Comm, HostTransport, Job, Result, shard_range};
use zero_device::DType;

const RUNS: usize = 201;
/// Each figure is the median of this many jobs, which alternate.
const JOBS: usize = 5;
const DEATHS: usize = 3;

/// What DeepSpeed keeps gathered of SmolLM2-135M in bf16 with fp32 LoRA of rank 8: 481 tensors, 9.8 MB.
fn tensors() -> Vec<(DType, usize)> {
    let linears = [[576, 576], [576, 192], [576, 192], [576, 576], [576, 1536], [576, 1536], [1536, 576]];
    let adapters = linears.as_flattened().iter().map(|width| (DType::F32, 8 * width));
    let norm = (DType::BF16, 576);
    [adapters.chain([norm; 2]).collect::<Vec<_>>().repeat(30), vec![norm]].concat()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints the median of what `run` returns, after as many runs to warm up.
fn report(run: impl FnMut(usize) -> Result<f64>) -> Result<()> {
    let seconds = (0..2 * RUNS).map(run).collect::<Result<Vec<_>>>()?.split_off(RUNS);
    println!("seconds {}", median(seconds));
    Ok(())
}

/// Both gathers read shards that were just written, as they are after an optimizer's step.
fn flat() -> Result<()> {
    let universe = mpi::initialize().expect("MPI is initialised once");
    let (world, bytes) =
        (universe.world(), tensors().iter().map(|(dtype, numel)| dtype.size() * numel).sum());
    let (mut mine, mut all) = (vec![0u8; bytes / world.size() as usize], vec![0u8; bytes]);
    report(|run| {
        mine.fill(run as u8);
        world.barrier();
        let start = Instant::now();
        world.all_gather_into(&mine[..], &mut all[..]);
        Ok(start.elapsed().as_secs_f64())
    })
}

fn coalesced(comm: &Comm) -> Result<()> {
    let mut shards = comm.alloc_shards(&tensors())?;
    report(|run| {
        for shard in &mut shards {
            comm.edit(shard)?.host_mut()?.bytes().fill(run as u8);
        }
        let shards: Vec<_> = shards.iter().collect();
        comm.barrier("start")?;
        let start = Instant::now();
        drop(comm.all_gather("bench", &shards)?.wait()?);
        Ok(start.elapsed().as_secs_f64())
    })
}

/// One tensor whose shards are each more than MPI can count, with every element checked.
fn huge(comm: &Comm) -> Result<()> {
    let numel = comm.size() * ((1 << 29) + 12_345) - 1;
    let mut shard = comm.alloc_shards(&[(DType::U32, numel)])?.remove(0);
    let own = comm.edit(&mut shard)?.as_mut_slice::<u32>()?.iter_mut();
    own.zip(shard_range(numel, comm.size(), comm.rank())).for_each(|(element, at)| *element = at as u32);
    comm.barrier("start")?;
    let start = Instant::now();
    let whole = comm.all_gather("huge", &[&shard])?.wait()?.remove(0);
    println!("seconds {}", start.elapsed().as_secs_f64());
    assert!(whole.as_slice::<u32>()?.iter().copied().eq(0..numel as u32));
    Ok(())
}

fn endless(comm: &Comm) -> Result<()> {
    let shards = comm.alloc_shards(&[(DType::F32, 1 << 16)])?;
    comm.barrier("start")?;
    if comm.rank() == comm.size() - 1 {
        println!("faulty {}", process::id());
    }
    loop {
        comm.all_gather("endless", &[&shards[0]])?.wait()?;
    }
}

fn rank(case: &str, transport: &str) -> Result<()> {
    let transport = if transport == "mpi" { HostTransport::Mpi } else { HostTransport::Auto };
    let join = || Job::new().transport(transport).join();
    match case {
        "flat" => flat(),
        "coalesced" => coalesced(&join()?),
        "huge" => huge(&join()?),
        _ => endless(&join()?),
    }
}

/// Has `launcher` start ranks that outlive SIGTERM, as those of `zero train` do in order to save.
fn stubborn(mut launcher: Command) -> Command {
    launcher.args(["sh", "-c", r#"trap "" TERM; exec "$0" "$@""#]);
    launcher
}

fn start(mut launcher: Command, case: &str, transport: &str) -> Running {
    // One thread a rank, as the flat gather has, and as `Comm::cores` gives on two cores.
    launcher.env("RAYON_NUM_THREADS", "1");
    Running::start(launcher.arg(env::current_exe().unwrap()).args(["rank", case, transport]))
}

fn numbers(output: &str, key: &str) -> Vec<f64> {
    output.lines().filter_map(|line| line.strip_prefix(key)?.trim().parse().ok()).collect()
}

/// The slowest rank's figure.
fn seconds(mut job: Running) -> f64 {
    let (status, output) = job.finish();
    assert!(status.success(), "{output}");
    numbers(&output, "seconds").into_iter().fold(0.0, f64::max)
}

/// From the killing of a rank until its launcher has exited.
fn seconds_to_end(mut job: Running) -> f64 {
    job.until(|job| !numbers(&job.output(), "faulty").is_empty());
    let (faulty, start) = (numbers(&job.output(), "faulty")[0], Instant::now());
    kill_process(Pid::from_raw(faulty as i32).unwrap(), Signal::KILL).unwrap();
    assert!(!job.finish().0.success());
    start.elapsed().as_secs_f64()
}

fn main() -> Result<()> {
    let args: Vec<_> = env::args().skip(1).collect();
    let args: Vec<_> = args.iter().map(String::as_str).filter(|&arg| arg != "--bench").collect();
    match args[..] {
        ["rank", case, transport] => return rank(case, transport),
        ["launch", program, ref rest @ ..] => {
            let rank = || {
                let mut command = Command::new(program);
                command.args(rest);
                command
            };
            process::exit(Job::launch(2, rank)?.into());
        }
        _ => {}
    }
    let scratch = TempDir::new().unwrap();
    let here = || mpirun(2, scratch.path());
    let wanted = |section| args.contains(&section) || (args.is_empty() && section != "huge");

    if wanted("gather") {
        let cases = [("flat", ""), ("coalesced", "mpi"), ("coalesced", "auto")];
        let rounds: Vec<_> =
            (0..JOBS).map(|_| cases.map(|(case, on)| seconds(start(here(), case, on)))).collect();
        let [flat, plain, shared] =
            [0, 1, 2].map(|case| median(rounds.iter().map(|round| round[case]).collect()));
        println!("a gather of {} tensors in two dtypes (the target over MPI is 1.3×)", tensors().len());
        for (name, seconds) in
            [("one flat MPI_Allgather", flat), ("ours over MPI", plain), ("ours over shared memory", shared)]
        {
            println!("  {name:<28} {:6.3} ms {:5.2}×", seconds * 1e3, seconds / flat);
        }
    }
    if wanted("death") {
        println!("from killing a rank to the end of the job, the longest of {DEATHS} (the target is 2 s)");
        let row = |name: &str, launcher: &dyn Fn() -> Command, transport| {
            let times =
                (0..DEATHS).map(|_| seconds_to_end(start(stubborn(launcher()), "endless", transport)));
            println!("  {name:<28} {:6.3} s", times.fold(0.0, f64::max));
        };
        let ours = || {
            let mut command = Command::new(env::current_exe().unwrap());
            command.arg("launch");
            command
        };
        row("our launcher", &ours, "auto");
        let hosts = [[2, 2], [1, 1]].map(|ranks| (ranks[0], Hosts::new(&ranks)));
        // mpirun sleeps between the signals with which it ends a job, on one host after another.
        for (pause, what) in [("0", "told not to pause"), ("1", "with its default pauses")] {
            println!(" mpirun, {what}");
            let paused = |mut mpirun: Command| {
                mpirun.args(["--mca", "odls_base_sigkill_timeout", pause]);
                mpirun
            };
            row("shared memory", &|| paused(here()), "auto");
            row("MPI", &|| paused(here()), "mpi");
            for (ranks, hosts) in hosts.iter().filter_map(|(ranks, hosts)| Some((ranks, hosts.as_ref()?))) {
                row(&format!("2 hosts × {ranks}"), &|| paused(hosts.mpirun(scratch.path())), "auto");
            }
        }
    }
    // It takes 13 GB of memory, so it runs only when named.
    if wanted("huge") {
        println!(
            "a gather of two shards over 2 GiB each: right, in {:.2} s",
            seconds(start(here(), "huge", "mpi"))
        );
    }
    Ok(())
}
