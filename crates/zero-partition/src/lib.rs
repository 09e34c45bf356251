//! ZeRO-3 sharded training for any Rust framework.
//!
//! Each rank keeps one slice of every parameter, its `ds_tensor`, and gathers whole parameters only while it
//! computes with them. A [`Setup`] builds either of two levels:
//!
//! 1. A [`Partition`], for your own loop: gather, reduce gradients, step.
//! 2. An [`Engine`], which drives a [`Model`] unit by unit, with prefetch, recomputation and accumulation.
//!    Adapters such as `zero-candle` implement `Model` for you.
//!
//! ```
//! use zero_partition::{Buffer, Config, DType, Error, Init, Job, ParamId, ParamSpec, Setup};
//!
//! let config = Config::default();
//! Job::new().threads(2, |comm| {
//!     let specs = vec![
//!         ParamSpec::new("base", [4, 3], DType::BF16).frozen(),
//!         ParamSpec::new("adapter", [5], DType::F32).init(Init::Constant(1.0)),
//!     ];
//!     let mut partition = Setup::new(&comm, &config).partition(specs)?;
//!     let (base, adapter) = (ParamId::new(0), ParamId::new(1));
//!     assert_eq!(partition.ds_tensor(adapter)?.len(), 3);
//!
//!     let full = partition.allgather_params_coalesced(&[base, adapter])?.wait()?;
//!     assert_eq!([full[0].dtype(), full[1].dtype()], [DType::BF16, DType::F32]);
//!     drop(full); // back to the pool
//!
//!     partition.reduce_scatter(vec![(adapter, Some(Buffer::from_vec(vec![0.1f32; 5])))])?;
//!     assert!(!partition.step()?.skipped());
//!     Ok::<_, Error>(())
//! })?;
//! # Ok::<(), Error>(())
//! ```

mod agreement;
mod buckets;
mod checkpoint;
mod checkpoints;
pub mod config;
mod declarations;
pub mod deepspeed;
mod engine;
mod error;
mod files;
mod finite;
mod layout;
mod lr;
mod optimizer;
mod param;
mod param_id;
mod partition;
pub mod plan;
mod quantise;
mod scaler;
mod setup;
mod source;
mod storage;
pub mod testing;
mod topology;
mod trouble;

pub use agreement::{agree, share};
pub use checkpoint::Checkpoint;
pub use checkpoints::Checkpoints;
pub use config::Config;
pub use declarations::Declarations;
pub use engine::{
    Context, Deferred, Engine, GradSink, Handle, Loss, MicroBatch, Model, Resident, Shaped, Trainer, stage,
};
pub use error::{Error, Result};
pub use files::{Safetensors, sync_folder, sync_tree};
pub use optimizer::{Group, Optimizer, Update};
pub use param::{Encoding, Init, ParamSpec, Scales, UnitSpec};
pub use param_id::ParamId;
pub use partition::{Content, Gathered, Partition, StepReport};
pub use setup::Setup;
pub use source::{Initialiser, Source};
pub use topology::{Axis, Topology};
pub use zero_comm::{self as comm, Comm, Job, Pending, Reduction};
pub use zero_device::{self as device, Buffer, Code, Codec, DType, Device, bf16, f16};
