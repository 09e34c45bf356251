//! What a steady step costs each rank in host messages, as the ranks grow. Under plain MPI each counts as a machine.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use zero_comm::HostTransport::Mpi;
use zero_partition::{Buffer, Comm, Config, DType, ParamId, ParamSpec, Reduction, Setup, share};

use crate::stage::{Start, TestJob, play, role, say};

const RANKS: [usize; 3] = [8, 32, 128];

/// The most messages that any rank sends in a step of two units, and the most ranks that any has sent to.
fn cost(comm: &Comm) -> Result<(u64, usize)> {
    let config = Config::from_json(json!({
        "train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }))?;
    let (ids, numel) = ([0, 1].map(ParamId::new), 4 * RANKS[2]);
    let specs = ids.map(|id| ParamSpec::new(format!("w{}", id.index()), [numel], DType::F32));
    let mut partition = Setup::new(comm, &config).reduction(Reduction::Local).partition(specs.into())?;
    let mut step = || {
        let before = comm.traffic().messages();
        for id in ids {
            partition.allgather_params_coalesced(&[id])?.wait()?;
            partition.reduce_scatter(vec![(id, Some(Buffer::from_vec(vec![1f32; numel])))])?;
        }
        let norm = partition.step()?.grad_norm();
        assert_eq!(norm, Some(32.0 * comm.size() as f64), "every rank's gradient is in the sum");
        anyhow::Ok(comm.traffic().messages() - before)
    };
    // The first long wait for a peer costs one more message, in whichever step it comes.
    let messages = step()?.min(step()?);
    let all = share(comm, "costs", &(messages, comm.traffic().peers()))?;
    Ok(all.into_iter().fold((0, 0), |most, cost| (most.0.max(cost.0), most.1.max(cost.1))))
}

/// One job of 128 ranks, and groups of its first 8 and 32.
fn compare(world: &Comm) -> Result<()> {
    let mut costs = Vec::new();
    for ranks in RANKS {
        let group = world.split("the first ranks", usize::from(world.rank() < ranks))?;
        costs.push(if world.rank() < ranks { cost(&group)? } else { (0, 0) });
    }
    if world.rank() == 0 {
        say(format!("messages and peers on {RANKS:?} ranks: {costs:?}"));
        let [least, middle, most] = [0, 1, 2].map(|at| costs[at].0 as f64 / f64::from(RANKS[at].ilog2()));
        assert!(least > 0.0 && middle <= least && most <= least, "{costs:?}");
        assert!(costs[2].1 < RANKS[2] / 3, "{costs:?}");
    }
    Ok(())
}

#[test]
fn host_messages_grow_no_faster_than_the_logarithm_of_the_ranks() {
    if let Some((_, job)) = role() {
        play(job.timeout(Duration::from_secs(600)), |comm| {
            compare(comm).unwrap();
            Ok(())
        });
    }
    let (status, output) = TestJob::start(Start::Mpirun(RANKS[2], Mpi), "").unwrap().finish();
    let counts = output.lines().find(|line| line.contains("messages and peers"));
    assert!(status.success() && counts.is_some(), "{output}");
    println!("{}", counts.unwrap());
}
