//! Your own candle model under ZeRO-3.

mod model;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use model::{Block, DEPTH, Head, ROWS, STEPS, batch};
use zero_candle::{Chain, Context};
use zero_partition::{Comm, Config, Job, MicroBatch, Setup};

const DS_CONFIG: &str = r#"{
    "train_micro_batch_size_per_gpu": 32,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}}
}"#;

#[test]
fn runs() -> Result<()> {
    let config = DS_CONFIG.parse()?;
    // Under mpirun or srun, this is `train(&Job::new().join()?, &config)`.
    model::report(&Job::new().threads(2, |comm| train(&comm, &config))?[0])
}

fn train(comm: &Comm, config: &Config) -> Result<Vec<f64>> {
    let mut chain = Chain::new(DType::F32, &Device::Cpu);
    for index in 0..DEPTH {
        chain.layer(&format!("blocks.{index}"), Block::new)?;
    }
    chain.unit("head", |vb| {
        let head = Head::new(vb)?;
        Ok(move |x: &[Tensor], context: &Context| Ok(vec![head.loss(&x[0], &context.labels()[0])?]))
    })?;
    let mut engine = Setup::new(comm, config).engine(chain)?;
    let mut losses = Vec::new();
    for step in 0..STEPS {
        let (x, y) = batch(step * comm.size() + comm.rank())?;
        let (loss, _) = engine.train_batch(&[MicroBatch::new(ROWS as f64).input("x", x).label(y)])?;
        losses.push(loss.mean());
    }
    Ok(losses)
}
