//! Checkpoints that each version of the format wrote, whole and damaged.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::tempdir;
use zero_partition::*;

use super::{fp16, names, train};
use crate::job;
use crate::toy::config;

pub fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    names(from).iter().for_each(|name| assert!(fs::copy(from.join(name), to.join(name)).is_ok()));
}

/// The same run, as each version of the format saved it.
fn fixtures() -> [PathBuf; 2] {
    ["checkpoint-v1", "checkpoint-v2"].map(stored)
}

pub fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn fixture() -> PathBuf {
    fixtures()[1].clone()
}

pub fn fixture_specs() -> Vec<ParamSpec> {
    let random = |name, shape: &[usize], dtype| {
        ParamSpec::new(name, shape, dtype).init(Init::Uniform { low: -1.0, high: 1.0 })
    };
    vec![
        random("half", &[2, 3], DType::F16),
        random("single", &[1], DType::F32),
        random("empty", &[0], DType::F32),
        random("base", &[5], DType::BF16).frozen(),
        ParamSpec::new("edited", [3], DType::U8).frozen(),
    ]
}

/// Steps with gradients that depend on nothing but the step's number and the loss scale.
pub fn fixture_steps(partition: &mut Partition, last: u64) -> Result<Vec<f32>> {
    for step in partition.steps()..last {
        let leads = partition.topology().world().rank() == 0;
        let value = if step == 1 {
            f32::INFINITY
        } else {
            (step as f32 - 2.5) / 64.0 * partition.loss_scale() as f32
        };
        let half = Buffer::from_vec((1..7).map(|index| f16::from_f32(value * index as f32)).collect());
        let single = Some(Buffer::from_vec(vec![value])).filter(|_| leads && step != 2);
        partition
            .reduce_scatter(vec![(ParamId::new(0), leads.then_some(half)), (ParamId::new(1), single)])?;
        partition.step()?;
    }
    let mut all = vec![partition.loss_scale() as f32];
    for (id, name) in ["half", "single", "empty", "base", "edited"].into_iter().enumerate() {
        all.extend(match partition.read(ParamId::new(id), Content::Master)? {
            Some(bytes) if name == "edited" => bytes.to_vec::<u8>()?.into_iter().map(f32::from).collect(),
            Some(values) => Device::host().cast(&values, DType::F32)?.into_vec()?,
            None => Vec::new(),
        });
    }
    Ok(all)
}

/// The frozen weight that the fixture leaves to its source, which is seed 3.
fn base(seed: u64) -> impl Source + Sync {
    move |_: &ParamSpec, start: usize, out: device::SliceMut<'_>| {
        Initialiser::new(seed).fill(&fixture_specs()[3], start, out)
    }
}

pub fn fixture_config() -> Config {
    let mut changes = fp16();
    changes["fp16"] = json!({"enabled": true, "initial_scale_power": 4, "loss_scale_window": 3});
    config(changes)
}

/// The fixture's run from its start: 4 steps on 2 ranks, a save, and 3 more.
fn fixture_run(folder: &Path) -> Result<Vec<f32>> {
    let all = job().threads(2, |comm| {
        let config = fixture_config();
        let mut partition =
            Setup::new(&comm, &config).seed(3).frozen_source("seed 3").partition(fixture_specs())?;
        let edited = ParamId::new(4);
        partition
            .gathered(&[edited])?
            .get_mut(edited)
            .unwrap()
            .as_mut_slice::<u8>()?
            .copy_from_slice(&[4, 5, 6]);
        fixture_steps(&mut partition, 4)?;
        let mut checkpoints = Checkpoints::open(&comm, folder)?;
        checkpoints.save_with(&partition, json!({"epoch": 1}), vec![7; 3 * comm.rank()])?;
        // The snapshot is already taken, so training may go on while it is written.
        let result = fixture_steps(&mut partition, 7);
        checkpoints.wait()?;
        result
    });
    Ok(all?.remove(0))
}

fn resume(path: &Path, specs: Vec<ParamSpec>, source: Option<&(dyn Source + Sync)>) -> Result<Vec<f32>> {
    let (checkpoint, config) = (Checkpoint::open(path)?, fixture_config());
    let all = job().threads(3, |comm| {
        let setup =
            source.into_iter().fold(Setup::new(&comm, &config), |setup, source| setup.weights(source));
        fixture_steps(&mut setup.resume(&checkpoint).partition(specs.clone())?, 7)
    });
    Ok(all?.remove(0))
}

/// The fixtures' files never change: they are what users have on disk.
#[test]
fn every_versions_fixture_resumes_whole() -> Result<()> {
    let folder = tempdir()?;
    let want = fixture_run(folder.path())?;
    assert_eq!(want[want.len() - 3..], [4.0, 5.0, 6.0]);
    for path in fixtures().into_iter().chain([folder.path().join("step-4")]) {
        assert_eq!(resume(&path, fixture_specs(), None)?, want);
        let checkpoint = Checkpoint::open(&path)?;
        assert_eq!((checkpoint.step(), checkpoint.seed(), checkpoint.state()), (4, 3, &json!({"epoch": 1})));
        assert_eq!(
            (checkpoint.frozen_source(), checkpoint.holds("base"), checkpoint.holds("edited")),
            (Some("seed 3"), false, true)
        );
        checkpoint.verify_source(&base(3))?;
        let file = fs::read(path.join("rank-00001.safetensors"))?;
        assert_eq!(safetensors::SafeTensors::deserialize(&file)?.tensor("half/exp_avg@3")?.shape(), [3]);
    }
    Ok(())
}

#[test]
fn a_ranks_own_state_returns_to_as_many_ranks() -> Result<()> {
    let [old, new] = fixtures().map(|path| Checkpoint::open(path).unwrap());
    assert_eq!((new.ranks(), new.rank_state(0, 2)?, new.rank_state(1, 2)?), (2, vec![], vec![7; 3]));
    for (outcome, words) in [
        (new.rank_state(0, 3), "saved by 2 rank(s), not 3"),
        (new.rank_state(2, 2), "rank 2 saved no state"),
        (old.rank_state(0, 2), "rank 0 saved no state"),
    ] {
        assert!(outcome.unwrap_err().to_string().contains(words), "{words}");
    }
    Ok(())
}

#[test]
fn a_changed_model_base_or_batch_is_refused() -> Result<()> {
    let refused = |change: fn(&mut Vec<ParamSpec>), fault: &str| {
        let mut specs = fixture_specs();
        change(&mut specs);
        let text = resume(&fixture(), specs, None).unwrap_err().to_string();
        assert!(text.contains("does not fit") && text.contains(fault), "{text}");
    };
    refused(
        |specs| specs[0] = ParamSpec::new("half", [3, 2], DType::F16),
        "[2, 3] fp16 and trainable there, but [3, 2]",
    );
    refused(|specs| specs[0] = ParamSpec::new("half", [2, 3], DType::BF16), "bf16");
    refused(|specs| specs.push(ParamSpec::new("new", [1], DType::F32)), "it has no `new`");
    refused(|specs| drop(specs.remove(2)), "the model has no `empty`");

    let other = base(4);
    for error in [
        resume(&fixture(), fixture_specs(), Some(&other)).unwrap_err(),
        Checkpoint::open(fixture())?.verify_source(&other).unwrap_err().into(),
    ] {
        assert!(
            error.to_string().contains("`base` has other values than it had; load the model from `seed 3`"),
            "{error}"
        );
    }

    let folder = tempdir()?;
    train(folder.path(), 2, &json!({}), 1)?;
    let text = train(folder.path(), 2, &json!({"train_batch_size": 24}), 2).unwrap_err().to_string();
    assert!(text.contains("set train_batch_size to 12"), "{text}");
    Ok(())
}

#[test]
fn any_flipped_byte_or_cut_file_is_found() -> Result<()> {
    let [old, new] = fixtures();
    let in_table = [
        ("\"file\":\"rank", "\"file\":\"/rank", "points outside its folder"),
        ("\"offset\":3", "\"offset\":4", "does not account for all of `half`"),
    ];
    damage_is_found(&old, "\"version\":1", in_table)?;
    let in_shards = [
        ("rank-00001", "rank-00002", "leaves out `rank-00001"),
        ("\"shard_len\":3", "\"shard_len\":2", "does not account for all of `half`"),
    ];
    damage_is_found(&new, "\"version\":2", in_shards)
}

/// `edits` of the manifest, with what each must be called, come beside those that every version shares.
fn damage_is_found(fixture: &Path, version: &str, edits: [(&str, &str, &str); 2]) -> Result<()> {
    let folder = tempdir()?;
    copy(fixture, folder.path());
    let fault = || Checkpoint::open(folder.path()).and_then(|checkpoint| checkpoint.verify()).unwrap_err();
    let mut rng = fastrand::Rng::with_seed(6);
    for name in names(folder.path()) {
        let (path, whole) = (folder.path().join(&name), fs::read(folder.path().join(&name))?);
        for at in 0..whole.len() {
            let mut bytes = whole.clone();
            bytes[at] ^= 1 << rng.u8(..8);
            fs::write(&path, bytes)?;
            assert!(matches!(fault(), Error::Damaged { .. }), "{name} at {at}");
        }
        fs::write(&path, &whole[..whole.len() - 2])?;
        assert!(fault().to_string().contains(&name));
        fs::remove_file(&path)?;
        assert!(fault().to_string().contains(&format!("cannot read {name}")));
        fs::write(&path, whole)?;
    }

    let manifest = fs::read_to_string(folder.path().join("manifest.json"))?;
    let shared = [
        (version, "\"version\":3", "claims format version 3"),
        ("rank-00001", "../rank-00001", "points outside its folder"),
    ];
    for (from, to, problem) in shared.into_iter().chain(edits) {
        fs::write(folder.path().join("manifest.json"), manifest.replace(from, to))?;
        assert!(fault().to_string().contains(problem), "{}", fault());
    }
    fs::write(folder.path().join("manifest.json"), seal(&manifest.replace(version, "\"version\":3")))?;
    assert!(matches!(fault(), Error::NewerFormat { version: 3, known: 2, .. }));
    Ok(())
}

/// An edited manifest with its checksum made right.
fn seal(manifest: &str) -> String {
    let (opening, rest) = (&manifest[..13], &manifest[29..]);
    format!("{opening}{:016x}{rest}", xxhash_rust::xxh3::xxh3_64(rest.as_bytes()))
}

/// Replaces, removes or repeats something at a random depth.
fn mutate(value: &mut Value, rng: &mut fastrand::Rng) {
    let deeper = rng.u8(..12) > 0;
    match value {
        Value::Object(map) if !map.is_empty() => {
            // Most of what a reader trusts is in the list of parameters.
            let listed = map.keys().position(|key| key == "params").filter(|_| rng.bool());
            let key = map.keys().nth(listed.unwrap_or(rng.usize(..map.len()))).unwrap().clone();
            if deeper { mutate(&mut map[&key], rng) } else { drop(map.shift_remove(&key)) }
        }
        Value::Array(items) if !items.is_empty() => match rng.usize(..items.len()) {
            index if deeper => mutate(&mut items[index], rng),
            index if rng.bool() => items.push(items[index].clone()),
            index => drop(items.remove(index)),
        },
        Value::Number(_) if deeper => {
            *value = json!([rng.u64(..9), 1 << rng.u8(..64), u64::MAX][rng.usize(..3)])
        }
        _ => {
            let others =
                json!([null, true, false, -1, 1e300, 1e-300, "", "..", "u8", "fp32", "half", "ff", [], {}]);
            *value = others[rng.usize(..14)].clone();
        }
    }
}

/// A manifest that passes its checksum may still be wrong. `ZERO_FUZZ_ITERATIONS` runs more of them.
#[test]
fn no_manifest_makes_a_reader_panic() -> Result<()> {
    fixtures().iter().try_for_each(|fixture| mutate_manifests(fixture))
}

fn mutate_manifests(fixture: &Path) -> Result<()> {
    let folder = tempdir()?;
    copy(fixture, folder.path());
    let path = folder.path().join("manifest.json");
    let mut whole: Value = serde_json::from_slice(&fs::read(&path)?)?;
    whole.as_object_mut().unwrap().shift_remove("checksum");
    let (mut resumed, mut refused) = (0, 0);
    for seed in 0..std::env::var("ZERO_FUZZ_ITERATIONS").map_or(Ok(400), |count| count.parse())? {
        let (mut rng, mut manifest) = (fastrand::Rng::with_seed(seed), whole.clone());
        (0..rng.u8(1..3)).for_each(|_| mutate(&mut manifest, &mut rng));
        fs::write(&path, seal(&format!("{{\"checksum\":\"{:16}\",{}", "", &manifest.to_string()[1..])))?;
        let outcome = std::panic::catch_unwind(|| {
            let verified = Checkpoint::open(folder.path())?.verify();
            resume(folder.path(), fixture_specs(), None).and(Ok(verified?))
        });
        match outcome.unwrap_or_else(|_| panic!("seed {seed}: {manifest}")) {
            Ok(()) => resumed += 1,
            Err(_) => refused += 1,
        }
    }
    assert!(resumed > 0 && refused > resumed, "{resumed} resumed, and {refused} were refused");
    Ok(())
}
