//! Llama, Mistral and Qwen models and LoRA for zero-partition, with Hugging Face and PEFT files.
//!
//! A [`Llama`] is a model's folder, opened. It gives the engine a chain of units to run, fills each rank's shards
//! from the files, and saves what was trained.
//!
//! ```
//! use candle_core::{DType, Device};
//! use zero_models::{Llama, Lora, Sample, micro_batch};
//! use zero_partition::{Config, Job, Setup};
//!
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/tiny-llama/model");
//! # let out = tempfile::tempdir()?;
//! let llama = Llama::open(folder)?.with_lora(&Lora::new(8.try_into()?), 0);
//! let config = Config::default();
//! Job::new().threads(2, |comm| {
//!     let chain = llama.chain(DType::BF16, &Device::Cpu)?;
//!     let mut engine = Setup::new(&comm, &config).weights(&llama).engine(chain)?;
//!
//!     let sample = Sample::new(vec![1, 2, 3 + comm.rank() as i64], None, llama.config().vocab_size())?;
//!     let (loss, _) = engine.train_batch(&[micro_batch(&[sample], &Device::Cpu)?])?;
//!     assert!(loss.mean() > 0.0);
//!     llama.save(engine.partition(), out.path(), "someone/tiny-llama")
//! })?;
//! assert!(out.path().join("adapter_model.safetensors").exists());
//! # Ok::<(), anyhow::Error>(())
//! ```

mod base;
mod batch;
mod config;
mod costs;
mod error;
mod export;
mod family;
pub mod files;
#[cfg(feature = "hub")]
pub mod hub;
mod import;
mod json;
mod llama;
mod lora;
mod names;
mod quantize;
mod recipe;
mod rope;
mod shards;
mod stored;
mod units;

pub use batch::{Sample, micro_batch};
pub use config::LlamaConfig;
pub use error::{Error, Result};
pub use export::{Export, Staging};
pub use import::Import;
pub use llama::Llama;
pub use lora::{Lora, base_of};
pub use quantize::Quantize;
pub use recipe::Recipe;
