//! NCCL calls that repeat an earlier sequence, and so are not compared on the host first.

use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use zero_comm::*;
use zero_device::{Buffer, DType};
use zero_simulator::{Finding, Simulator};

use crate::{NAMED, SHORT, assert_fails, gather, launch, ranks};

/// The sum of all ranks' `value`, by sends and receives of one element each.
fn reduce(comm: &Comm, value: f32) -> Result<f32> {
    let gradient = Gradient::Full(comm.device().upload(Buffer::from_vec(vec![value; comm.size()]))?);
    let part = Reduce { gradient, numel: comm.size(), sum: comm.device().zeros(DType::F32, 1)?, fresh: true };
    Ok(comm.reduce_scatter("sum", vec![part], Reduction::Ordered)?.wait()?[0].to_vec()?[0])
}

/// Steps of a gather, an all-to-all and a reduction, until one has cost no host message.
fn steady(comm: &Comm) -> Result<()> {
    let step = || {
        let before = comm.traffic().messages();
        assert!(gather(comm, "block")?.into_iter().eq((0..comm.size()).map(|rank| rank as f32)));
        let parts = (0..comm.size()).map(|_| Buffer::from_vec(vec![comm.rank() as u8])).collect();
        let parts = comm.all_to_all_sized("heads", parts, DType::U8, |_, _| 1)?.wait()?;
        assert_eq!(parts[1].to_vec::<u8>()?, [1]);
        assert_eq!(reduce(comm, 2.0)?, 2.0 * comm.size() as f32);
        Ok(comm.traffic().messages() - before)
    };
    let messages = (0..3).map(|_| step()).collect::<Result<Vec<_>>>()?;
    assert!(messages[0] > 0 && messages[2] == 0, "{messages:?}");
    Ok(())
}

/// After steady steps, rank 1 of three does `instead` of the next gather, which must give the others no data.
fn deviate(timeout: Duration, instead: impl Fn(&Comm) -> Result<()> + Sync) -> Result<Vec<()>> {
    // The host's `Comm` is dropped with the others, so that a rank which returns has left.
    Job::new().timeout(timeout).threads(3, |host| {
        let comm = host.on_cuda(&CudaOptions::new())?;
        steady(&comm)?;
        if comm.rank() == 1 {
            return instead(&comm);
        }
        Err(gather(&comm, "block").expect_err("a gather ended without rank 1"))
    })
}

const LONG: Duration = Duration::from_secs(100);

#[test]
fn a_call_that_differs_is_named_and_delivers_nothing() {
    Simulator::new().run(|| {
        let head = |comm: &Comm| Err(gather(comm, "head").expect_err("it took another call's data"));
        assert_fails(deviate(LONG, head), &["all-gather (block)", "rank 1 is in all-gather (head)"]);
        assert_fails(
            deviate(LONG, |comm| comm.barrier("save")),
            &["all-gather (block)", "rank 1 is in barrier (save)"],
        );
    });
}

#[test]
fn a_rank_that_leaves_is_named() {
    Simulator::new()
        .run(|| assert_fails(deviate(LONG, |_| Ok(())), &["rank 1 left the job", "all-gather (block)"]));
}

#[test]
fn a_rank_that_is_late_is_named_at_the_timeout() {
    let late = |_: &Comm| {
        std::thread::sleep(2 * SHORT);
        Ok(())
    };
    Simulator::new()
        .run(|| assert_fails(deviate(SHORT, late), &["all-gather (block), and rank 1 did not arrive"]));
}

#[test]
fn a_killed_rank_is_named() {
    if !Job::is_launched() {
        return match launch([vec![], vec![]].into_iter()) {
            Ok(status) => assert_eq!(status, NAMED),
            launcher => assert_fails(launcher, &["rank 1 ended with signal: 9"]),
        };
    }
    let comm = crate::job().join().unwrap().on_cuda(&CudaOptions::new()).unwrap();
    steady(&comm).unwrap();
    if comm.rank() == 1 {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    let text = gather(&comm, "block").unwrap_err().to_string();
    std::process::exit(if text.contains("rank 1 died") { NAMED.into() } else { 1 })
}

/// Rank 1's message is as long as the term that rank 0's reduction expects of it.
#[test]
fn a_message_is_never_taken_for_a_term_of_a_reduction() {
    let rank = |comm: &Comm| {
        (0..3).try_for_each(|_| reduce(comm, 2.0).map(drop))?;
        if comm.rank() == 1 {
            let message = Message { header: Vec::new(), buffers: vec![comm.device().zeros(DType::F32, 4)?] };
            comm.send_receive(vec![(0, "activations".into(), message)], vec![])?.wait()?;
        }
        let sum = reduce(comm, 2.0);
        assert!(sum.is_err(), "{sum:?}");
        Ok(())
    };
    // On GPUs the calls would wait for each other until the timeout.
    Simulator::new().expect(Finding::Deadlock, || drop(ranks(2, &CudaOptions::new(), rank)));
}
