//! The model's outputs against transformers'. Training is checked through `zero train`.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use zero_models::{Llama, LlamaConfig, Sample, micro_batch};
use zero_partition::{Config, Job, MicroBatch, Setup};

fn tiny(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny-llama").join(path)
}

#[test]
fn logits_match_transformers_with_and_without_an_adapter() -> anyhow::Result<()> {
    let base = || Llama::open(tiny("model"));
    for (run, llama) in [("full-fp32", base()?), ("lora-fp32", base()?.with_adapter(tiny("adapter"))?)] {
        let recorded =
            candle_core::safetensors::load(tiny(run).join("step1_logits.safetensors"), &Device::Cpu)?;
        let want = recorded.values().next().unwrap();
        let lines = fs::read_to_string(tiny("batches.jsonl"))?;
        let ids = |line| serde_json::from_value(serde_json::from_str::<Value>(line)?["input_ids"].take());
        let ids: Vec<Vec<u32>> = lines.lines().take(want.dim(0)?).map(ids).collect::<Result<_, _>>()?;
        let batch = [MicroBatch::new(1.0).input("input_ids", Tensor::new(ids, &Device::Cpu)?)];

        let config = Config::default();
        let gaps = Job::new().threads(3, |comm| {
            let chain = llama.chain(DType::F32, &Device::Cpu)?;
            let logits = Setup::new(&comm, &config).weights(&llama).engine(chain)?.predict_batch(&batch)?;
            anyhow::Ok((&logits[0][0] - want)?.flatten_all()?.to_vec1::<f32>()?)
        })?;
        assert!(gaps.concat().iter().all(|gap| gap.abs() <= 2e-5), "{run}");
    }
    Ok(())
}

/// The recorded families whose 24 tokens pass a window, or are turned by a rope for long contexts.
const LONG: [&str; 5] = ["short-window", "mixed-windows", "yarn", "tuned-yarn", "dynamic-rope"];

/// A copy of a recorded family's model, with `changes` to its config, and without the keys in `removed`.
fn family(name: &str, changes: Value, removed: &[&str]) -> anyhow::Result<tempfile::TempDir> {
    let (from, copy) = (tiny("../families").join(name), tempfile::tempdir()?);
    fs::copy(from.join("model.safetensors"), copy.path().join("model.safetensors"))?;
    let mut config: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(from.join("config.json"))?)?;
    config.extend(changes.as_object().unwrap().clone());
    config.retain(|key, _| !removed.contains(&key.as_str()));
    fs::write(copy.path().join("config.json"), json!(config).to_string())?;
    Ok(copy)
}

#[test]
fn each_family_matches_transformers_in_logits_loss_and_gradient() -> anyhow::Result<()> {
    let as_on_the_hub = json!({"rope_theta": 100.0, "rope_scaling": {"rope_type": "llama3", "factor": 8.0,
        "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}});
    let mut cases =
        ["qwen2", "qwen3", "mistral", "llama3", "linear-rope"].map(|name| (name, json!({}))).to_vec();
    cases.extend(LONG.map(|name| (name, json!({}))));
    let as_qwen_says = json!({"rope_theta": 100.0, "rope_parameters": null,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}});
    cases.extend([
        ("yarn", as_qwen_says),
        ("mixed-windows", json!({"layer_types": null})),
        ("llama3", as_on_the_hub),
        ("qwen2", json!({"sliding_window": 4, "use_sliding_window": false})),
    ]);
    for (name, changes) in cases {
        let (recorded, folder) = (tiny("../families").join(name), family(name, changes, &[])?);
        let answers = candle_core::safetensors::load(recorded.join("answers.safetensors"), &Device::Cpu)?;
        let results: Value = serde_json::from_slice(&fs::read(recorded.join("results.json"))?)?;
        let (llama, config, ids) = (Llama::open(&folder)?, Config::default(), &answers["input_ids"]);
        let config = config.fill(&zero_partition::config::Fill::new().micro_batch(1))?;
        Job::new().threads(2, |comm| {
            let chain = llama.chain(DType::F32, &Device::Cpu)?;
            let mut engine = Setup::new(&comm, &config).weights(&llama).engine(chain)?;
            let logits =
                engine.predict_batch(&[MicroBatch::new(1.0).input("ids", ids.to_dtype(DType::U32)?)])?;
            let gaps = (&logits[0][0] - &answers["logits"])?.flatten_all()?.to_vec1::<f32>()?;
            assert!(gaps.iter().all(|gap| gap.abs() <= 2e-5), "{name}");

            let sample = Sample::new(ids.get(comm.rank())?.to_vec1()?, None, llama.config().vocab_size())?;
            let (loss, step) = engine.train_batch(&[micro_batch(&[sample], &Device::Cpu)?])?;
            for (field, got) in [("loss", loss.mean()), ("grad_norm", step.grad_norm().unwrap())] {
                assert!(
                    (got / results[field].as_f64().unwrap() - 1.0).abs() <= 1e-5,
                    "{name}: {field} {got}"
                );
            }
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_sliding_window_is_read_as_transformers_reads_it() -> anyhow::Result<()> {
    let sliding =
        |first: usize| json!({"use_sliding_window": true, "sliding_window": 9, "max_window_layers": first});
    for (name, changes, removed, want) in [
        ("mistral", json!({}), "", Some(24)),
        ("mistral", json!({"sliding_window": null}), "", None),
        ("mistral", json!({}), "sliding_window", Some(4096)),
        ("qwen3", sliding(1), "layer_types", Some(9)),
        ("qwen3", sliding(2), "layer_types", None),
    ] {
        assert_eq!(LlamaConfig::read(family(name, changes, &[removed])?.path())?.sliding_window(), want);
    }
    let too_few = family("mixed-windows", json!({"layer_types": ["sliding_attention"]}), &[])?;
    assert!(
        LlamaConfig::read(too_few.path()).unwrap_err().to_string().contains("`layer_types` has 1 entries")
    );
    Ok(())
}

/// Five ranks are more than the heads, and divide neither 24 positions nor a packed row's 46.
#[test]
fn packed_rows_on_ranks_that_share_them_match_transformers() -> anyhow::Result<()> {
    for name in LONG.into_iter().chain(["qwen3"]) {
        let folder = tiny("../families").join(name);
        let answers = candle_core::safetensors::load(folder.join("answers.safetensors"), &Device::Cpu)?;
        let results: Value = serde_json::from_slice(&fs::read(folder.join("results.json"))?)?;
        let (llama, ids) = (Llama::open(&folder)?.with_mlp_tile(3.try_into()?), &answers["input_ids"]);
        let config = Config::default().fill(&zero_partition::config::Fill::new().micro_batch(1))?;
        let logits = Job::new().threads(5, |comm| {
            let chain = llama.chain(DType::F32, &Device::Cpu)?;
            let mut engine = Setup::new(&comm, &config).sequence_ranks(5).weights(&llama).engine(chain)?;
            let mut logits =
                engine.predict_batch(&[MicroBatch::new(1.0).input("ids", ids.to_dtype(DType::U32)?)])?;

            let samples =
                ids.to_vec2()?.into_iter().map(|ids| Sample::new(ids, None, llama.config().vocab_size()));
            let row = Sample::pack(samples.collect::<Result<Vec<_>, _>>()?);
            let (loss, step) = engine.train_batch(&[micro_batch(&[row], &Device::Cpu)?])?;
            for (field, got) in [("loss", loss.mean()), ("grad_norm", step.grad_norm().unwrap())] {
                assert!(
                    (got / results[field].as_f64().unwrap() - 1.0).abs() <= 1e-5,
                    "{name}: {field} {got}"
                );
            }
            anyhow::Ok(logits[0].remove(0))
        })?;
        let gaps = (Tensor::cat(&logits, 1)? - &answers["logits"])?.flatten_all()?.to_vec1::<f32>()?;
        assert!(gaps.iter().all(|gap| gap.abs() <= 2e-5), "{name}");
    }
    Ok(())
}
