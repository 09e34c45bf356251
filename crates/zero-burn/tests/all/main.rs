//! The adapter's tests. They share one binary, because linking burn is slow.
//!
//! No test may draw from burn's random generator outside a chain: it is the whole process's.

mod memory;
mod misuse;
mod modules;
mod plain;
mod precision;
mod training;
mod transformer;

use anyhow::Result;
use burn::prelude::{Device, Tensor, TensorData};
use serde_json::json;
use zero_partition::{Config, Content, DType, Partition};

/// Stage 3 with four micro-batches a step, which frees every weight after use, with `changes` on top.
fn config(changes: serde_json::Value) -> Config {
    let mut json = json!({
        "train_batch_size": 4, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": {"lr": plain::LR, "eps": plain::EPS, "weight_decay": plain::DECAY}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0,
                              "stage3_prefetch_bucket_size": 0},
    });
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::from_json(json).unwrap()
}

type Weights = std::collections::BTreeMap<String, Vec<f32>>;

/// Collective: the floating-point parameters by name, on rank 0.
fn weights(partition: &Partition) -> Result<Weights> {
    let mut weights = Weights::new();
    for spec in partition.params().iter().filter(|spec| spec.dtype().is_float()) {
        if let Some(values) = partition.read(partition.find(spec.name()).unwrap(), Content::Master)? {
            let single = zero_partition::Device::host().cast(&values, DType::F32)?;
            weights.insert(spec.name().to_owned(), single.into_vec()?);
        }
    }
    Ok(weights)
}

fn numbers<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

/// Values between -1 and 1.
fn noise<const D: usize>(dims: [usize; D], seed: usize) -> Tensor<D> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let values = (0..dims.iter().product()).map(|_| 2.0 * rng.f32() - 1.0).collect();
    Tensor::from_data(TensorData::new(values, dims), &Device::flex())
}

#[track_caller]
fn assert_close(what: &str, got: &[f32], want: &[f32], tolerance: f32) {
    assert_eq!(got.len(), want.len(), "{what}");
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance, "{what}[{index}] is {got}, not {want}");
    }
}
