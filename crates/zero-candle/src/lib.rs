//! Train candle models under zero-partition.
//!
//! List a model's blocks in a [`Chain`], and write forward code only. The [`ops`] and [`layers`] here are the
//! ones that candle lacks or gets wrong in training; any differentiable candle op works beside them.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use zero_candle::{Chain, Context, layers::Linear, ops};
//! use zero_partition::{Config, Job, MicroBatch, Setup};
//!
//! let config: Config = r#"{"train_batch_size": 8, "bf16": {"enabled": true}, "zero_optimization": {"stage": 3},
//!                          "optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}"#.parse()?;
//! Job::new().threads(2, |comm| {
//!     let mut chain = Chain::new(zero_candle::compute_dtype(&config), &Device::Cpu);
//!     chain.layer("hidden", |vb| Linear::new(3, 16, vb))?;
//!     chain.unit("head", |vb| {
//!         let head = Linear::new(16, 1, vb)?;
//!         Ok(move |x: &[Tensor], context: &Context| {
//!             let y = head.forward(&ops::relu(&x[0])?)?.to_dtype(DType::F32)?;
//!             Ok(vec![(y - &context.labels()[0])?.sqr()?.sum_all()?])
//!         })
//!     })?;
//!     let mut engine = Setup::new(&comm, &config).engine(chain)?;
//!
//!     let x = Tensor::rand(0f32, 1.0, (4, 3), &Device::Cpu)?; // fp32, and cast on its way in
//!     let batch = [MicroBatch::new(4.0).label(x.sum_keepdim(1)?).input("x", x)];
//!     let before = engine.eval_batch(&batch)?.mean();
//!     for _ in 0..10 {
//!         engine.train_batch(&batch)?;
//!     }
//!     assert!(engine.eval_batch(&batch)?.mean() < before);
//!     anyhow::Ok(())
//! })?;
//! # anyhow::Ok(())
//! ```

mod adapter;
mod gradcheck;
pub mod layers;
pub mod ops;
mod storage;

pub use adapter::{Chain, Context, Tape};
pub use gradcheck::check_gradients;
pub use storage::{compute_device, compute_dtype, out_of_memory};
