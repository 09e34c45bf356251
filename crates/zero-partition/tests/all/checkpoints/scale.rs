//! What saves cost as ranks and parameters grow, by counting.

use std::fs;

use anyhow::Result;
use serde_json::Value;
use tempfile::tempdir;
use zero_partition::*;

use crate::job;
use crate::toy::masters;

fn specs(count: usize) -> Vec<ParamSpec> {
    let spec = |id| {
        ParamSpec::new(format!("w{id}"), [64 + id], DType::F32).init(Init::Uniform { low: 0.0, high: 1.0 })
    };
    (0..count).map(spec).collect()
}

#[test]
fn a_rank_adds_one_entry_to_the_manifest_whatever_the_model() -> Result<()> {
    let config = Config::default();
    let saved = |ranks| -> Result<_> {
        let folder = tempdir()?;
        let mut want = job().threads(ranks, |comm| {
            let partition = Setup::new(&comm, &config).partition(specs(100))?;
            let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
            checkpoints.reserve(&partition)?;
            checkpoints.save(&partition, Value::Null)?;
            checkpoints.wait()?;
            masters(&partition)
        })?;
        Ok((fs::metadata(folder.path().join("step-0/manifest.json"))?.len(), folder, want.remove(0)))
    };
    let ((few, ..), (many, folder, want)) = (saved(2)?, saved(18)?);
    // So 1,024 ranks add 150 kB. A table of their 300 chunks each would take 35 MB.
    assert!(many <= few + 16 * 150, "{few} and {many} bytes");

    let checkpoint = Checkpoint::open(folder.path().join("step-0"))?;
    let resume = |comm| masters(&Setup::new(&comm, &config).resume(&checkpoint).partition(specs(100))?);
    assert_eq!(job().threads(5, resume)?[0], want);
    Ok(())
}

/// However the ranks share the reading, one of them meets each tensor.
#[test]
fn damage_to_any_tensor_is_found_by_any_number_of_ranks() -> Result<()> {
    let (folder, config) = (tempdir()?, Config::default());
    job().threads(2, |comm| {
        let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
        checkpoints.save_with(&Setup::new(&comm, &config).partition(specs(1))?, Value::Null, vec![1])?;
        checkpoints.wait()
    })?;
    for rank in 0..2 {
        let path = folder.path().join(format!("step-0/rank-0000{rank}.safetensors"));
        let whole = fs::read(&path)?;
        let (header, metadata) = safetensors::SafeTensors::read_metadata(&whole)?;
        assert_eq!(metadata.tensors().len(), 5);
        for (name, tensor) in metadata.tensors() {
            let mut bytes = whole.clone();
            bytes[8 + header + tensor.data_offsets.0] ^= 1;
            fs::write(&path, bytes)?;
            for ranks in [1, 2, 3, 5] {
                let newest =
                    job().threads(ranks, |comm| Checkpoints::open(&comm, folder.path())?.newest().map(drop));
                assert!(matches!(newest, Err(Error::Damaged { .. })), "{name} on {ranks} ranks");
            }
        }
        for (bytes, words) in [(whole[1..].to_vec(), "truncated"), ([&whole[..], &[0]].concat(), "too long")]
        {
            fs::write(&path, bytes)?;
            let newest = job().threads(3, |comm| Checkpoints::open(&comm, folder.path())?.newest().map(drop));
            assert!(newest.unwrap_err().to_string().contains(words), "{words}");
        }
        fs::write(&path, whole)?;
    }
    Ok(())
}

#[test]
fn the_final_save_makes_as_many_collectives_for_any_number_of_parameters() -> Result<()> {
    let (folder, config) = (tempdir()?, Config::default());
    let path = folder.path().join("model.safetensors");
    let collectives = |mut specs: Vec<ParamSpec>| -> Result<_> {
        // More than one bucket.
        specs.insert(1, ParamSpec::new("large", [1_500_000], DType::F32).frozen().init(Init::Constant(2.0)));
        let mut all = job().threads(3, |comm| {
            let partition = Setup::new(&comm, &config).partition(specs.clone())?;
            let before = comm.collectives();
            partition.save(&path, Content::Weights, |spec| Some(spec.name().to_owned()))?;
            anyhow::Ok((comm.collectives() - before, masters(&partition)?))
        })?;
        let ((count, want), file) = (all.remove(0), fs::read(&path)?);
        let file = safetensors::SafeTensors::deserialize(&file)?;
        let tensors: Vec<_> = specs.iter().map(|spec| file.tensor(spec.name()).unwrap().data()).collect();
        assert!(tensors.concat() == bytemuck::cast_slice::<_, u8>(&want));
        Ok(count)
    };
    assert_eq!([collectives(specs(2))?, collectives(specs(60))?], [2, 2]);
    Ok(())
}
