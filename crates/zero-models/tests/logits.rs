//! The model's outputs against transformers'. Training is checked through `zero train`.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use serde_json::Value;
use zero_models::Llama;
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
