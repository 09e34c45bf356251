//! NCCL and the staged transport on the simulator, which also fails a test for any race or mismatched call.

#[path = "cuda/repeats.rs"]
mod repeats;
#[path = "cuda/volumes.rs"]
mod volumes;

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getpid, kill_process};
use zero_comm::*;
use zero_device::{Buffer, DType, bf16};
use zero_simulator::{Counts, Simulator};

const BOTH: [CudaTransport; 2] = [CudaTransport::Nccl, CudaTransport::Staged];

fn job() -> Job {
    Job::new().timeout(Duration::from_secs(100))
}

fn over(transport: CudaTransport) -> CudaOptions {
    CudaOptions::new().transport(transport)
}

fn ranks<T: Send>(
    count: usize,
    options: &CudaOptions,
    rank: impl Fn(&Comm) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    job().threads(count, |host| rank(&host.on_cuda(options)?))
}

fn assert_fails<T>(outcome: Result<T>, words: &[&str]) {
    let text = outcome.err().expect("it should fail").to_string();
    assert!(words.iter().all(|words| text.contains(words)), "{text}");
}

fn gather(comm: &Comm, name: &str) -> Result<Vec<f32>> {
    let shard = Shard::new(comm.device().upload(Buffer::from_vec(vec![comm.rank() as f32]))?, comm.size());
    Ok(comm.all_gather(name, &[&shard])?.wait()?[0].to_vec()?)
}

/// Runs the calling test as launched ranks, each with its variables, and returns the job's status.
fn launch<'a>(ranks: impl ExactSizeIterator<Item = Vec<(&'a str, &'a str)>>) -> Result<u8> {
    let (count, mut ranks) = (ranks.len(), ranks);
    Job::launch(count, || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        Simulator::new().seed(5).apply(command.envs(ranks.next().unwrap()));
        command
    })
}

fn conform(transport: CudaTransport) {
    for count in 1..=5 {
        let seed = count as u64;
        let check = || drop(ranks(count, &over(transport), |comm| conformance::check(comm, seed)).unwrap());
        Simulator::new().seed(seed).run(check);
    }
}

#[test]
fn nccl_conforms() {
    conform(CudaTransport::Nccl);
}

/// The simulator refuses a non-blocking communicator there.
#[test]
fn nccl_conforms_in_blocking_mode_before_2_27_3() {
    for version in [21_803, 22_702] {
        let check =
            || drop(ranks(3, &over(CudaTransport::Nccl), |comm| conformance::check(comm, 7)).unwrap());
        Simulator::new().nccl_version(version).run(check);
    }
}

/// The simulator refuses calls on two communicators that nothing orders, and two finalisings at once.
#[test]
fn calls_of_different_groups_have_one_order_though_their_streams_differ() {
    let rank = |comm: &Comm| {
        let pair = comm.split("pairs", comm.rank() / 2)?;
        let (peer, shard) = (comm.rank() ^ 2, pair.alloc_shards(&[(DType::F32, 6)])?.remove(0));
        let message = Message { header: Vec::new(), buffers: vec![comm.device().zeros(DType::F16, 5)?] };
        let gather = pair.all_gather("weights", &[&shard])?;
        let swap = comm.send_receive(vec![(peer, "swap".into(), message)], vec![(peer, "swap".into())])?;
        Ok((swap.wait()?[0].buffers[0].len(), gather.wait()?[0].to_vec::<f32>()?))
    };
    Simulator::new()
        .run(|| assert_eq!(ranks(4, &CudaOptions::new(), rank).unwrap(), vec![(5, vec![0.0; 6]); 4]));
}

#[test]
fn the_staged_transport_conforms() {
    conform(CudaTransport::Staged);
}

#[test]
fn launched_ranks_that_each_see_one_gpu_conform() {
    if Job::is_launched() {
        let comm = job().join().unwrap().on_cuda(&over(CudaTransport::Nccl)).unwrap();
        return conformance::check(&comm, 5).unwrap();
    }
    assert_eq!(launch(["3", "1"].into_iter().map(|gpu| vec![("CUDA_VISIBLE_DEVICES", gpu)])).unwrap(), 0);
}

#[test]
fn a_mixed_gather_is_one_nccl_call_and_keeps_each_dtype() {
    // bf16 cannot hold these, so a gather that took the first tensor's dtype for all would show.
    let exact = [1.000_000_1f32, 3.000_000_2, -7.000_001];
    let check = |comm: &Comm| {
        let mine = |values: [f32; 4]| values[comm.rank() * 2..][..2].to_vec();
        let base: Vec<_> = mine([1.0, 2.0, 3.0, 4.0]).into_iter().map(bf16::from_f32).collect();
        let base = Shard::new(comm.device().upload(Buffer::from_vec(base))?, 4);
        let adapter = Buffer::from_vec(mine([exact[0], exact[1], exact[2], 0.0]));
        let adapter = Shard::new(comm.device().upload(adapter)?, 3);
        let full = comm.all_gather("mixed", &[&base, &adapter])?.wait()?;
        assert_eq!(full[0].to_vec::<bf16>()?, [1.0, 2.0, 3.0, 4.0].map(bf16::from_f32));
        assert_eq!(full[1].to_vec::<f32>()?, exact);
        Ok(())
    };
    for (transport, groups) in BOTH.into_iter().zip([2, 0]) {
        Simulator::new().run(|| {
            ranks(2, &over(transport), check).unwrap();
            assert_eq!(Counts::now().nccl_groups, groups, "over both ranks");
        });
    }
}

#[test]
fn nccl_never_makes_the_host_wait_and_launches_as_often_for_any_number_of_tensors() {
    let unit = |comm: &Comm, count: usize| {
        let dtypes = [DType::BF16, DType::F32, DType::F16].into_iter().cycle();
        let tensors: Vec<_> = dtypes.zip(50..50 + count).collect();
        let (shards, peer) = (comm.alloc_shards(&tensors)?, 1 - comm.rank());
        let gather = || comm.all_gather("unit", &shards.iter().collect::<Vec<_>>())?.wait();
        for order in [Reduction::Local, Reduction::Ordered] {
            let part = |full: Buffer| {
                let (numel, sum) = (full.len(), comm.device().scratch(DType::F32, shard_len(full.len(), 2))?);
                Ok(Reduce { gradient: Gradient::Full(full), numel, sum, fresh: true })
            };
            comm.reduce_scatter("unit", gather()?.into_iter().map(part).collect::<Result<_>>()?, order)?
                .wait()?;
        }
        let message = Message { header: Vec::new(), buffers: gather()? };
        comm.send_receive(vec![(peer, "unit".into(), message)], vec![(peer, "unit".into())])?.wait().map(drop)
    };
    let costs = |comm: &Comm| {
        // The counts are the process's, so both ranks stand still while they are read.
        let counts =
            || comm.barrier("count").map(|()| Counts::now()).and_then(|now| comm.barrier("go").map(|()| now));
        for count in [3, 90] {
            let before = counts()?;
            unit(comm, count)?;
            let after = counts()?;
            assert_eq!(after.host_waits, before.host_waits);
            assert_eq!(
                (after.launches - before.launches, after.nccl_groups - before.nccl_groups),
                (2 * 10, 2 * 6)
            );
        }
        Ok(())
    };
    Simulator::new().run(|| drop(ranks(2, &CudaOptions::new(), costs).unwrap()));
}

#[test]
fn a_shard_is_not_written_under_its_own_gather() {
    let check = |comm: &Comm| {
        let mut shard = comm.alloc_shards(&[(DType::F16, 9)])?.remove(0);
        let pending = comm.all_gather("early", &[&shard])?;
        assert!(matches!(comm.edit(&mut shard), Err(Error::InFlight)));
        drop(pending);
        comm.edit(&mut shard).map(drop)
    };
    Simulator::new()
        .run(|| BOTH.into_iter().for_each(|transport| drop(ranks(2, &over(transport), check).unwrap())));
}

#[test]
fn a_gpu_is_shared_only_on_request() {
    Simulator::new().gpus(2).run(|| {
        assert_fails(ranks(3, &CudaOptions::new(), |_| Ok(())), &["ranks 0 and 2 would share one GPU"]);
        assert_fails(
            ranks(2, &CudaOptions::new().gpu(1), |_| Ok(())),
            &["ranks 0 and 1 would share one GPU"],
        );
        let gathered = ranks(3, &CudaOptions::new().share_gpus(true), |comm| gather(comm, "shared"));
        assert_eq!(gathered.unwrap(), [[0.0, 1.0, 2.0]; 3]);
        assert_fails(
            ranks(3, &over(CudaTransport::Nccl).share_gpus(true), |_| Ok(())),
            &["connect the GPUs"],
        );
    });
}

#[test]
fn without_a_usable_nccl_ranks_stage_their_data_unless_they_insist() {
    let old = (Simulator::new().nccl_version(21_005), "version is 2.10, and 2.18 is needed");
    for (simulator, words) in [(Simulator::new().without_nccl(), "libnccl.so.2"), old] {
        simulator.run(|| {
            assert_eq!(
                ranks(2, &CudaOptions::new(), |comm| gather(comm, "staged")).unwrap(),
                [[0.0, 1.0]; 2]
            );
            assert_fails(
                ranks(2, &over(CudaTransport::Nccl), |_| Ok(())),
                &["rank 0 cannot load NCCL", words],
            );
        });
    }
}

#[test]
fn a_rank_without_a_gpu_fails_all_and_leaves_the_host_usable() {
    Simulator::new().gpus(2).run(|| {
        let rank = |host: Comm| {
            assert_fails(host.on_cuda(&CudaOptions::new().gpu(host.rank() * 5)), &["there is no GPU 5"]);
            assert_fails(
                host.on_cuda(&CudaOptions::new())?.on_cuda(&CudaOptions::new()),
                &["on GPUs already"],
            );
            gather(&host, "on the host")
        };
        assert_eq!(job().threads(2, rank).unwrap(), [[0.0, 1.0]; 2]);
    });
}

#[test]
fn a_mismatch_or_an_absent_peer_is_found_before_nccl_is_called() {
    Simulator::new().run(|| {
        let swapped = ranks(2, &CudaOptions::new(), |comm| gather(comm, ["head", "block"][comm.rank()]));
        assert_fails(swapped, &["all-gather (head)", "all-gather (block)"]);
        let absent =
            ranks(
                2,
                &CudaOptions::new(),
                |comm| if comm.rank() == 0 { gather(comm, "all") } else { Ok(vec![]) },
            );
        assert_fails(absent, &["rank 1 left the job", "all-gather (all)"]);
        assert_eq!(Counts::now().nccl_groups, 0);
    });
}

/// Waits for the GPU behind a send that rank 1 never takes up.
fn read_behind_a_send(comm: &Comm) -> Result<()> {
    let message = Message { header: Vec::new(), buffers: vec![comm.device().zeros(DType::F32, 9)?] };
    comm.send_receive(vec![(1, "activations".into(), message)], vec![])?.wait()?;
    Err(comm.device().survey(&[], &[]).expect_err("the send never ended").into())
}

fn await_a_group() {
    let start = Instant::now();
    while Counts::now().nccl_groups == 0 && start.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Rank 0 reads behind a send, while rank 1 does `meanwhile`.
fn stuck(timeout: Duration, meanwhile: impl Fn(&Comm) + Sync) -> Result<Vec<()>> {
    ranks(2, &CudaOptions::new().timeout(timeout), |comm| {
        if comm.rank() == 0 {
            return read_behind_a_send(comm);
        }
        meanwhile(comm);
        comm.barrier("never")
    })
}

#[test]
fn a_host_that_waits_behind_nccl_is_freed_by_the_timeout() {
    let words = [
        "NCCL failed on rank 0 in message (activations) to rank 1",
        "did not finish in 300ms",
        "rank 1 waits in barrier (never)",
    ];
    for simulator in [Simulator::new(), Simulator::new().nccl_version(22_105)] {
        simulator.run(|| assert_fails(stuck(Duration::from_millis(300), |_| ()), &words));
    }
}

#[test]
fn a_receiver_that_leaves_is_named() {
    let rank = |comm: &Comm| if comm.rank() == 0 { read_behind_a_send(comm) } else { Ok(()) };
    let words = ["rank 1 left the job", "message (activations)"];
    Simulator::new().run(|| assert_fails(ranks(2, &CudaOptions::new(), rank), &words));
}

/// Runs the calling test as two launched ranks, and returns the job's status. Rank 0 sends in `call`, and `receiver`
/// is given rank 0's process and the receiving to do.
fn send_between_processes(
    call: Call,
    receiver: impl FnOnce(Pid, &dyn Fn() -> Result<()>) -> Result<()>,
) -> u8 {
    if !Job::is_launched() {
        return launch([vec![], vec![]].into_iter()).unwrap();
    }
    let host = Job::new().timeout(SHORT).join().unwrap();
    let run = || {
        let comm = host.on_cuda(&CudaOptions::new())?;
        let pids = host.exchange("pids", &getpid().as_raw_nonzero().get().to_le_bytes())?;
        if comm.rank() == 1 {
            let sender = Pid::from_raw(i32::from_le_bytes(pids[0][..].try_into().unwrap())).unwrap();
            host.barrier("sent")?;
            return receiver(sender, &|| {
                comm.send_receive(vec![], vec![(0, call.clone())])?.wait().map(drop)
            });
        }
        let message = Message { header: Vec::new(), buffers: vec![comm.device().zeros(DType::F32, 9)?] };
        let sending = comm.send_receive(vec![(1, call.clone(), message)], vec![]);
        host.barrier("sent")?;
        sending?.wait()?;
        Ok(comm.device().survey(&[], &[]).map(drop)?)
    };
    let named = |error: Error| error.to_string().contains("stopped: rank 1");
    std::process::exit(run().map_or_else(|error| if named(error) { NAMED.into() } else { 1 }, |()| 0))
}

fn stop(_: Pid, _: &dyn Fn() -> Result<()>) -> Result<()> {
    kill_process(getpid(), Signal::STOP).unwrap();
    // Another thread may take the signal, and this one would run on meanwhile.
    std::thread::sleep(Duration::from_secs(60));
    Ok(())
}

const SHORT: Duration = Duration::from_secs(3);
/// The status of a rank that failed, and named rank 1 as stopped.
const NAMED: u8 = 9;

#[test]
fn a_patient_nccl_call_waits_for_a_working_peer() {
    let late = |_, receive: &dyn Fn() -> Result<()>| {
        std::thread::sleep(SHORT * 4 / 3);
        receive()
    };
    assert_eq!(send_between_processes(Call::new("late").patient(), late), 0);
}

#[test]
fn a_patient_nccl_call_names_a_stopped_peer() {
    assert_eq!(send_between_processes(Call::new("never").patient(), stop), NAMED);
}

#[test]
fn an_nccl_call_that_times_out_names_a_stopped_peer() {
    assert_eq!(send_between_processes(Call::new("never"), stop), NAMED);
}

#[test]
fn the_watchdog_does_not_count_a_suspension() {
    let suspend = |sender, receive: &dyn Fn() -> Result<()>| {
        for (pause, signal) in [(SHORT / 10, Signal::STOP), (SHORT * 4 / 3, Signal::CONT)] {
            std::thread::sleep(pause);
            kill_process(sender, signal).unwrap();
        }
        std::thread::sleep(SHORT / 10);
        receive()
    };
    assert_eq!(send_between_processes(Call::new("suspended"), suspend), 0);
}

#[test]
fn a_host_that_waits_behind_nccl_is_freed_by_a_peers_failure() {
    Simulator::new().run(|| {
        let fail = |comm: &Comm| {
            await_a_group();
            comm.abort("planted");
        };
        assert_fails(stuck(Duration::MAX, fail), &["ended by rank 1: planted"]);
    });
}

#[test]
fn a_host_that_waits_behind_nccl_is_freed_by_its_asynchronous_error() {
    // Rank 1 closes its communicator, which the host transport knows nothing of.
    let rank = |host: Comm| {
        let comm = host.on_cuda(&CudaOptions::new())?;
        if host.rank() == 0 {
            return read_behind_a_send(&comm);
        }
        await_a_group();
        drop(comm);
        host.barrier("never")
    };
    Simulator::new().run(|| {
        assert_fails(job().threads(2, rank), &["NCCL failed on rank 0 in message (activations)", "remote"]);
    });
}
