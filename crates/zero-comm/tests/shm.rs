//! What is particular to shared memory: lent shards, full rings, and the ways a job of threads fails.

use std::time::Duration;

use zero_comm::*;
use zero_device::{Buffer, DType};

fn job() -> Job {
    Job::new().timeout(Duration::from_secs(20))
}

fn failure(job: Job, ranks: usize, rank: impl Fn(Comm) -> Result<()> + Sync) -> String {
    job.threads(ranks, rank).unwrap_err().to_string()
}

#[test]
fn threads_conform_on_one_to_five_ranks() -> Result<()> {
    (1..=5)
        .try_for_each(|ranks| job().threads(ranks, |comm| conformance::check(&comm, ranks as u64)).map(drop))
}

#[test]
fn a_shard_is_not_written_under_a_slower_reader() -> Result<()> {
    job().threads(3, |comm| {
        let mut shard = comm.alloc_shards(&[(DType::I64, 3000)])?.remove(0);
        for round in 0..300 {
            comm.edit(&mut shard)?.as_mut_slice::<i64>()?.fill(round);
            let pending = comm.all_gather("round", &[&shard])?;
            assert!(matches!(comm.edit(&mut shard), Err(Error::InFlight)));
            if (round as usize + comm.rank()).is_multiple_of(7) {
                drop(pending);
            } else {
                assert_eq!(pending.wait()?[0].as_slice::<i64>()?, [round; 3000]);
            }
        }
        Ok::<_, Error>(())
    })?;
    Ok(())
}

#[test]
fn ranks_may_run_many_rings_ahead_of_each_other() -> Result<()> {
    job().threads(2, |comm| {
        let peer = 1 - comm.rank();
        for index in 0..200u8 {
            let message =
                Message { header: vec![index], buffers: vec![Buffer::from_vec(vec![index; index.into()])] };
            comm.send_receive(vec![(peer, "flood".into(), message)], vec![])?.wait()?;
        }
        for index in 0..200u8 {
            let message = comm.send_receive(vec![], vec![(peer, "flood".into())])?.wait()?.remove(0);
            assert_eq!(
                (message.header, message.buffers[0].to_vec()?),
                (vec![index], vec![index; index.into()])
            );
        }
        Ok::<_, Error>(())
    })?;
    Ok(())
}

#[test]
fn data_outlives_a_rank_that_finished_first() -> Result<()> {
    job().threads(2, |comm| {
        let mut shard = comm.alloc_shards(&[(DType::U8, 2)])?.remove(0);
        comm.edit(&mut shard)?.as_mut_slice::<u8>()?.fill(7);
        let pending = comm.all_gather("last", &[&shard])?;
        std::thread::sleep(Duration::from_millis(100 * comm.rank() as u64));
        assert_eq!(pending.wait()?[0].as_slice::<u8>()?, [7, 7]);
        Ok::<_, Error>(())
    })?;
    Ok(())
}

#[test]
fn a_shard_stays_lent_after_its_rank_has_left() -> Result<()> {
    let mut ranks = job().threads(2, |comm| {
        let mut shard = comm.alloc_shards(&[(DType::U8, 2)])?.remove(0);
        comm.edit(&mut shard)?.as_mut_slice::<u8>()?.fill(7);
        let gather = comm.all_gather("last", &[&shard])?;
        Ok::<_, Error>((shard, (comm.rank() == 1).then_some(gather)))
    })?;
    let (slow_reader, mut shard) = (ranks.remove(1).1.unwrap(), ranks.remove(0).0);
    let another_job = job().join()?;
    assert!(matches!(another_job.edit(&mut shard), Err(Error::InFlight)));
    assert_eq!(slow_reader.wait()?[0].as_slice::<u8>()?, [7, 7]);
    another_job.edit(&mut shard).map(drop)
}

#[test]
fn a_mismatch_shows_both_calls() {
    let text = failure(job(), 3, |comm| comm.barrier(if comm.rank() == 0 { "save" } else { "train" }));
    assert!(text.contains("barrier (save)") && text.contains("barrier (train)"), "{text}");
}

#[test]
fn a_broadcast_or_an_all_to_all_that_cannot_be_is_refused() {
    let buffer = || Buffer::from_vec(vec![0u8; 3]);
    let text = failure(job(), 2, |comm| comm.broadcast("seed", comm.rank(), &mut buffer()));
    assert!(text.contains("broadcast (seed)") && text.contains("other parameters"), "{text}");
    let text = failure(job(), 2, |comm| comm.broadcast("seed", 2, &mut buffer()));
    assert!(text.contains("rank 2 is not"), "{text}");
    let text = failure(job(), 2, |comm| comm.all_to_all("heads", vec![buffer()]).map(drop));
    assert!(text.contains("1 parts in a group of 2"), "{text}");
}

#[test]
fn a_rank_that_leaves_or_stalls_is_named() {
    let text = failure(job(), 3, |comm| if comm.rank() == 1 { Ok(()) } else { comm.barrier("all") });
    assert!(text.starts_with("rank 1 left the job"), "{text}");

    let text = failure(Job::new().timeout(Duration::from_millis(200)), 2, |comm| {
        while comm.rank() == 1
            && comm.send_receive(vec![(0, "ping".into(), Message::default())], vec![]).is_ok()
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        comm.barrier("all")
    });
    assert!(text.contains("rank 1 did not arrive"), "{text}");
}

#[test]
fn the_first_failure_is_the_one_returned() {
    let text =
        failure(job(), 4, |comm| if comm.rank() == 2 { Err(Error::InFlight) } else { comm.barrier("all") });
    assert_eq!(text, Error::InFlight.to_string());
}

#[test]
#[should_panic(expected = "planted")]
fn a_panic_ends_every_rank() {
    let _ = job().threads(3, |comm| if comm.rank() == 1 { panic!("planted") } else { comm.barrier("all") });
}

#[test]
fn impossible_rank_counts_are_refused() {
    for ranks in [0, 100_000] {
        assert!(matches!(job().threads(ranks, |_| Ok(())), Err(Error::RankCount { .. })));
    }
}
