//! What a long job needs around its training loop, so that it can be stopped, killed and resumed without loss.
//!
//! | Item | Job |
//! | --- | --- |
//! | [`RunFolder`] | Keeps other jobs out, records each step, and publishes the result only when it is whole. |
//! | [`Feed`], [`evaluate`] | Turn a data set into a language model's micro-batches, and into a held-out loss. |
//! | [`Saver`] | Decides when to save and to stop, and keeps the best checkpoint. |
//! | [`Reporter`] | Shows progress, and writes the config's monitors, the loss curve and the timeline. |
//! | [`untimed`], [`fingerprint`] | Slow work at the start, which the job's timeout should not count. |
//! | [`stop`], [`restart`], [`limits`] | Signals, lost ranks, and the system's limits. |
//! | [`Doctor`] | Checks and times the machine's kernels and transports. |
//!
//! ```
//! use serde_json::json;
//! use zero_partition::comm::Call;
//! use zero_partition::{Buffer, Config, DType, Job, ParamId, ParamSpec, Setup};
//! use zero_run::{Metrics, RunFolder, Saver, Start};
//!
//! # let out = tempfile::tempdir()?;
//! # let out = out.path();
//! let (comm, config) = (Job::new().join()?, Config::default());
//! for last in [2, 3] {
//!     let (mut saver, newest) = Saver::open(&comm, out, Start::Resume)?;
//!     let setup = newest.iter().fold(Setup::new(&comm, &config), Setup::resume);
//!     let mut partition = setup.partition(vec![ParamSpec::new("w", [1], DType::F32)])?;
//!     let folder = (comm.rank() == 0).then(|| RunFolder::claim(out, Start::Resume, partition.steps())).transpose()?;
//!     comm.barrier(Call::new("claiming the folder").patient())?;
//!     saver.begin(&partition, folder.as_ref(), last)?;
//!
//!     while partition.steps() < last {
//!         partition.reduce_scatter(vec![(ParamId::new(0), Some(Buffer::from_vec(vec![0.1f32])))])?;
//!         let metrics = Metrics::new(2.5, &partition.step()?, 100, 0.1);
//!         if let Some(folder) = &folder {
//!             folder.record(&metrics)?;
//!         }
//!         let (is_sound, stop) = (true, None);
//!         saver.after_step(&partition, folder.as_ref(), is_sound, stop, || json!({}))?;
//!     }
//! }
//! assert_eq!(std::fs::read_to_string(out.join(RunFolder::METRICS))?.lines().count(), 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod doctor;
mod error;
mod evaluate;
mod feed;
pub mod fingerprint;
mod folder;
pub mod limits;
mod records;
mod reporter;
pub mod restart;
mod saver;
pub mod stop;
mod untimed;

pub use doctor::Doctor;
pub use error::{Error, Result, StopReason};
pub use evaluate::evaluate;
pub use feed::{Fed, Feed, StepEnd, sample_sizes};
pub use folder::{RunFolder, Staged, Start};
pub use records::{Evaluation, Metrics};
pub use reporter::Reporter;
pub use saver::Saver;
pub use untimed::untimed;
