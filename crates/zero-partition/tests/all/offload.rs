//! State in files. The tests of the CUDA device cover pinned memory.

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::*;

use crate::engine::train;
use crate::job;
use crate::toy::{config, masters};

/// Config changes for each kind of offload.
pub fn offloads(folder: &std::path::Path) -> [Value; 4] {
    let (nvme, cpu) =
        (json!({"device": "nvme", "nvme_path": folder, "buffer_count": 2}), json!({"device": "cpu"}));
    let sections = [
        json!({"offload_param": nvme, "offload_optimizer": nvme}),
        json!({"offload_param": nvme}),
        json!({"offload_optimizer": nvme}),
        json!({"offload_param": cpu, "offload_optimizer": cpu}),
    ];
    sections.map(|zero| json!({"zero_optimization": zero}))
}

#[test]
fn offload_changes_no_bit() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fn local(setup: Setup<'_>) -> Setup<'_> {
        setup.shard_ranks(2).reduction(Reduction::Local)
    }
    let (want, hybrid) = (train(1, json!({}), |setup| setup)?, train(4, json!({}), local)?);
    for changes in offloads(folder.path()) {
        assert_eq!(train(3, changes.clone(), |setup| setup)?, want, "{changes}");
        assert_eq!(train(4, changes.clone(), |setup| setup.shard_ranks(2))?, want, "{changes}");
        assert_eq!(train(4, changes.clone(), local)?, hybrid, "{changes}");
    }
    Ok(())
}

#[test]
fn shards_of_many_pieces_stream_through_nameless_files() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let random = |name: &str, len: usize, dtype| {
        ParamSpec::new(name, [len], dtype).init(Init::Uniform { low: -1.0, high: 1.0 })
    };
    let mut specs = vec![random("large", 1_100_001, DType::BF16), random("empty", 0, DType::F32)];
    specs.extend((0..70).map(|index| random(&format!("small{index}"), index + 1, DType::F32)));
    let ids: Vec<_> = (0..specs.len()).map(ParamId::new).collect();
    let run = |changes: Value| {
        let config = config(changes);
        job().threads(2, |comm| {
            let mut partition = Setup::new(&comm, &config).partition(specs.clone())?;
            assert_eq!(std::fs::read_dir(folder.path())?.count(), 0);
            let mut reports = Vec::new();
            for _ in 0..2 {
                // The weights serve as their own gradients, twice over.
                for _ in 0..2 {
                    let full = partition.allgather_params_coalesced(&ids)?.wait()?;
                    partition
                        .reduce_scatter(ids.iter().copied().zip(full.into_iter().map(Some)).collect())?;
                }
                reports.push(partition.step()?);
                partition.gathered(&ids[..1])?.get_mut(ids[0]).unwrap().as_mut_slice()?[1_100_000] =
                    bf16::ONE;
            }
            anyhow::Ok((reports, masters(&partition)?))
        })
    };
    assert!(run(offloads(folder.path())[0].clone())? == run(json!({}))?);
    Ok(())
}

#[test]
fn an_unusable_path_is_named() {
    let text = train(2, offloads("/dev/null/x".as_ref())[0].clone(), |setup| setup).unwrap_err().to_string();
    assert!(text.starts_with("cannot offload to /dev/null/x") && text.contains("nvme_path"), "{text}");
    let unset = Config::from_json(json!({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}));
    assert!(unset.unwrap_err().to_string().contains("offload_optimizer.nvme_path"));
}
