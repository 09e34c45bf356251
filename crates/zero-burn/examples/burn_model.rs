//! Trains a small burn transformer under ZeRO-3 on two ranks, to continue sequences that count upwards.

use anyhow::{Result, ensure};
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::nn::{Embedding, EmbeddingConfig, LinearConfig};
use burn::prelude::{Device, Int, Tensor};
use burn::tensor::FloatDType;
use burn::tensor::activation::log_softmax;
use zero_burn::{Chain, Value};
use zero_partition::{Config, Job, MicroBatch, Setup};

const TOKENS: usize = 16;
const WIDTH: usize = 16;
const LENGTH: usize = 8;

const CONFIG: &str = r#"{
    "train_batch_size": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
}"#;

fn model(config: &Config, device: &Device) -> Result<Chain> {
    let mut chain = Chain::new(zero_burn::compute_dtype(config), device);
    chain.layer(
        "embedding",
        |device| EmbeddingConfig::new(TOKENS, WIDTH).init(device),
        Embedding::forward,
    )?;
    for index in 0..2 {
        let shape = TransformerEncoderConfig::new(WIDTH, 2 * WIDTH, 2, 1).with_dropout(0.1);
        let build = move |device: &Device| TransformerEncoderLayer::new(&shape, device);
        chain.layer(&format!("blocks.{index}"), build, |block, x: Tensor<3>| {
            let mask = generate_autoregressive_mask(x.dims()[0], LENGTH, &x.device());
            block.forward(x, None, Some(mask))
        })?;
    }
    let build = |device: &Device| LinearConfig::new(WIDTH, TOKENS).init(device);
    chain.unit("head", build, |head, x, context| {
        let logits = head.forward(x[0].float::<3>()?).cast(FloatDType::F32);
        let labels = context.labels()[0].int::<2>()?.unsqueeze_dim(2);
        Ok(vec![log_softmax(logits, 2).gather(2, labels).sum().neg().into()])
    })?;
    Ok(chain)
}

fn micro_batch(first: usize, device: &Device) -> MicroBatch<Value> {
    let count = |from: usize| {
        let tokens: [i32; LENGTH] = std::array::from_fn(|at| ((from + at) % TOKENS) as i32);
        Tensor::<2, Int>::from_data([tokens], device).into()
    };
    MicroBatch::new(LENGTH as f64).input("tokens", count(first)).label(count(first + 1))
}

fn main() -> Result<()> {
    let (config, device): (Config, _) = (CONFIG.parse()?, Device::flex());
    // For ranks as processes, start them with `Job::launch`, and call `join` in each.
    Job::new().threads(2, |comm| {
        let mut engine = Setup::new(&comm, &config).engine(model(&config, &device)?)?;
        let mut losses = Vec::new();
        for step in 0..30 {
            let (loss, report) =
                engine.train_batch(&[micro_batch(3 * step + LENGTH * comm.rank(), &device)])?;
            if comm.rank() == 0 && step % 5 == 4 {
                println!("step {}: loss {:.4}", report.step(), loss.mean());
            }
            losses.push(loss.mean());
        }
        ensure!(losses[29] < losses[0] / 2.0, "the loss did not fall: {losses:?}");
        Ok(())
    })?;
    Ok(())
}
