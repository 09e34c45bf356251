//! The checkpoints in `tests/reference/deepspeed`, whole and damaged. `tests/cli/import.rs` goes on training them.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;
use zero_device::DType;

use super::*;
use crate::config::Config;
use crate::files::Safetensors;

const TAG: &str = "global_step6";

fn recorded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/deepspeed").join(name)
}

/// A copy of a recorded tag's folder.
fn copy(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(recorded(name).join(TAG)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    copy
}

fn values(source: &dyn Source, spec: &ParamSpec, range: std::ops::Range<usize>) -> Vec<f32> {
    let mut values = vec![f32::NAN; range.len()];
    source.fill(&spec.clone().with_dtype(DType::F32), range.start, SliceMut::new(&mut values)).unwrap();
    values
}

fn convert(folder: &Path) -> Result<()> {
    let saved = ZeroCheckpoint::open(folder)?;
    let config = Config::from_json(saved.ds_config(None)?)?;
    saved.groups(&config);
    let params: Vec<_> = saved.params().cloned().collect();
    saved.convert(TempDir::new().unwrap(), &params, &config, None, Value::Null).map(drop)
}

#[track_caller]
fn assert_refused(outcome: Result<()>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.is_bad_input() && error.to_string().contains(words), "{error}");
}

#[test]
fn any_range_is_deepspeeds_own_master_weights() {
    let (mut rng, mut cases) = (fastrand::Rng::with_seed(1), 0);
    for folder in fs::read_dir(recorded("")).unwrap().map(|entry| entry.unwrap().path()) {
        let Ok(masters) = Safetensors::open([folder.join("saved.safetensors")]) else { continue };
        let trainer = Some(folder.join("checkpoint-6")).filter(|path| path.exists());
        let saved = ZeroCheckpoint::open(trainer.unwrap_or(folder)).unwrap();
        let saved = saved.rename(|name| Some(name.replace(".default", ""))).unwrap();
        let trained: Vec<_> = saved.params().filter(|spec| spec.is_trainable()).collect();
        assert!(trained.iter().map(|spec| spec.name()).eq(masters.names()), "{saved:?}");
        for spec in trained {
            let start = rng.usize(..spec.numel());
            for range in [0..spec.numel(), start..rng.usize(start..=spec.numel())] {
                assert_eq!(values(&saved, spec, range.clone()), values(&masters, spec, range), "{spec:?}");
            }
        }
        cases += 1;
    }
    assert_eq!(cases, 11);
}

#[test]
fn frozen_and_tied_weights_are_found_at_every_stage() {
    for (name, model, count) in
        [("zero1-fp32", "tied", 1), ("zero2-fp32", "untied", 3), ("zero3-fp32", "tied", 3)]
    {
        let saved = ZeroCheckpoint::open(recorded(name)).unwrap();
        let original = Safetensors::open([recorded(model).join("model.safetensors")]).unwrap();
        let frozen: Vec<_> = saved.params().filter(|spec| !spec.is_trainable()).collect();
        assert_eq!(frozen.len(), count);
        for spec in frozen {
            assert_eq!(values(&saved, spec, 5..spec.numel()), values(&original, spec, 5..spec.numel()));
        }
        let shape = original.shape("model.embed_tokens.weight").unwrap();
        let [head, embedding] = ["lm_head.weight", "model.embed_tokens.weight"]
            .map(|name| values(&saved, &ParamSpec::new(name, shape, DType::F32), 0..20));
        assert_eq!(head == embedding, model == "tied");
    }
}

#[test]
fn the_counters_and_the_loss_scale_are_read() {
    let Progress { steps, skipped, updates, count, scaler, .. } =
        ZeroCheckpoint::open(recorded("zero2-fp16")).unwrap().progress;
    assert_eq!([steps, skipped, updates, count], [6, 2, 4, 4]);
    assert_eq!(json!(scaler), json!({"scale": 2048.0, "hysteresis_left": 1, "clean_steps": 3}));
}

#[test]
fn a_config_follows_from_the_state_alone() {
    let mut saved = ZeroCheckpoint::open(recorded("zero2-fp16")).unwrap();
    let entries =
        |saved: &ZeroCheckpoint| Config::from_json(saved.ds_config(None).unwrap()).unwrap().entries();
    let original = entries(&saved);
    saved.progress.ds_config = None;
    let implied = entries(&saved);
    let told = [
        "train_batch_size",
        "gradient_clipping",
        "fp16.enabled",
        "fp16.loss_scale_window",
        "zero_optimization.stage",
    ];
    let of_optimizer =
        ["optimizer.type", "optimizer.params.betas", "optimizer.params.eps", "optimizer.params.weight_decay"];
    for key in told.into_iter().chain(of_optimizer) {
        assert!(implied.contains(original.iter().find(|entry| entry.0 == key).unwrap()), "{key}");
    }
}

#[test]
fn a_wrong_folder_or_a_mix_of_files_is_refused_with_the_cause() {
    assert_refused(convert(&recorded("tied")), "not a DeepSpeed checkpoint");
    assert_refused(convert(&recorded("trainer-zero3")), "name one of checkpoint-6");
    let second = "zero_pp_rank_1_mp_rank_00_optim_states.pt";
    let with = |name: &str, bytes: Option<Vec<u8>>| {
        let folder = copy("zero2-fp32");
        let path = folder.path().join(name);
        bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        convert(folder.path())
    };
    let of = |case: &str| fs::read(recorded(case).join(TAG).join(second)).unwrap();
    assert_refused(with(second, None), &format!("it lacks {second}"));
    assert_refused(with(second, Some(of("zero2-fp32")[..3000].to_vec())), "truncated");
    assert_refused(with(second, Some(of("zero1-fp32"))), "another step or run");
    assert_refused(with("mp_rank_01_model_states.pt", Some(Vec::new())), "tensor, pipeline or expert");
    let other_model = fs::read(recorded("zero1-fp32").join(TAG).join("mp_rank_00_model_states.pt")).ok();
    assert_refused(with("mp_rank_00_model_states.pt", other_model), "do not add up");
}

#[test]
fn another_model_or_optimizer_is_refused() {
    let saved = ZeroCheckpoint::open(recorded("zero3-fp32")).unwrap();
    let (all, adam): (Vec<_>, _) = (saved.params().cloned().collect(), Config::default());
    let attempt = |params: &[ParamSpec], config: &Config, source: Option<(&str, &dyn Source)>| {
        saved.convert(TempDir::new().unwrap(), params, config, source, Value::Null).map(drop)
    };
    let head = ParamSpec::new("lm_head.weight", all[0].shape(), DType::F32);
    assert_refused(attempt(&all[1..], &adam, None), "no place for its `model.embed_tokens.weight`");
    assert_refused(attempt(&[&all[..], &[head]].concat(), &adam, None), "is tied");
    assert_refused(attempt(&[all[0].clone().frozen()], &adam, None), "trainable there, but frozen");
    assert_refused(
        attempt(&all, &"{optimizer: {type: 'Lion'}}".parse().unwrap(), None),
        "its optimizer keeps",
    );
    let model = |name| Safetensors::open([recorded(name).join("model.safetensors")]).unwrap();
    attempt(&all, &adam, Some(("base", &model("tied")))).unwrap();
    assert_refused(attempt(&all, &adam, Some(("base", &model("untied")))), "is not that of base");
}

/// Opening does not verify, so the parsers meet every change. Whatever they let through, the checksums catch.
#[test]
fn a_damaged_file_is_an_error_or_changes_nothing() {
    let mut rng = fastrand::Rng::with_seed(2);
    let fingerprint = |folder: &Path| {
        let saved = ZeroCheckpoint::open(folder)?;
        let config = saved.ds_config(None)?;
        let groups = saved.groups(&Config::from_json(config.clone())?);
        saved.verify()?;
        let weights: Vec<_> = saved.params().map(|spec| values(&saved, spec, 0..spec.numel())).collect();
        Ok::<_, Error>((config, groups, saved.steps(), weights))
    };
    for name in ["zero2-fp32", "zero3-fp16"] {
        let folder = copy(name);
        let whole = fingerprint(folder.path()).unwrap();
        for path in ZeroCheckpoint::open(&folder).unwrap().layout.files {
            let bytes = fs::read(&path).unwrap();
            for _ in 0..30 {
                let mut changed = bytes.clone();
                changed[rng.usize(..bytes.len())] ^= rng.u8(1..);
                fs::write(&path, changed).unwrap();
                assert!(fingerprint(folder.path()).ok().is_none_or(|found| found == whole), "{path:?}");
            }
            fs::write(&path, bytes).unwrap();
        }
    }
}
