//! Train burn models under zero-partition.
//!
//! List a model's modules in a [`Chain`], and write forward code only. This crate turns on no backend of burn's:
//! choose one in your own manifest, as usual.
//!
//! ```
//! use burn::nn::{Linear, LinearConfig};
//! use burn::prelude::{Device, Tensor};
//! use burn::tensor::activation::relu;
//! use zero_burn::Chain;
//! use zero_partition::{Config, Job, MicroBatch, Setup};
//!
//! let config: Config = r#"{"train_batch_size": 4, "zero_optimization": {"stage": 3},
//!                          "optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}"#.parse()?;
//! Job::new().threads(2, |comm| {
//!     let device = Device::flex();
//!     let mut chain = Chain::new(zero_burn::compute_dtype(&config), &device);
//!     chain.layer("hidden", |device| LinearConfig::new(3, 16).init(device), Linear::forward::<2>)?;
//!     chain.unit("head", |device| LinearConfig::new(16, 1).init(device), |head, x, context| {
//!         let y = head.forward(relu(x[0].float::<2>()?));
//!         Ok(vec![(y - context.labels()[0].float()?).square().sum().into()])
//!     })?;
//!     let mut engine = Setup::new(&comm, &config).engine(chain)?;
//!
//!     let x = Tensor::<2>::from_floats([[1.0, 0.5, 0.0], [0.0, 1.0, comm.rank() as f32]], &device);
//!     let batch = [MicroBatch::new(2.0).label(x.clone().sum_dim(1).into()).input("x", x.into())];
//!     let before = engine.eval_batch(&batch)?.mean();
//!     for _ in 0..10 {
//!         engine.train_batch(&batch)?;
//!     }
//!     assert!(engine.eval_batch(&batch)?.mean() < before);
//!     anyhow::Ok(())
//! })?;
//! # anyhow::Ok(())
//! ```

mod chain;
mod error;
mod guard;
mod initialiser;
mod load;
mod slots;
mod storage;
mod tape;
mod value;
mod walk;

pub use chain::{Chain, Context};
pub use error::{Error, Result};
pub use load::load;
pub use storage::compute_dtype;
pub use tape::Tape;
pub use value::Value;
