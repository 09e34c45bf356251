//! TensorBoard, CSV, the loss curve and the timeline, for any program that trains with a
//! [`Config`](zero_partition::Config).
//!
//! A [`Monitor`] honours the config's `tensorboard` and `csv_monitor` sections, and can draw the loss. A [`Trace`]
//! collects every rank's spans into one timeline. [`Progress`] shows a run on the terminal.
//!
//! ```
//! use serde_json::json;
//! use zero_monitor::{Monitor, Run, Scalars};
//! use zero_partition::{Buffer, Config, DType, Job, ParamId, ParamSpec, Setup};
//!
//! # let folder = tempfile::tempdir()?;
//! # let logs = folder.path();
//! let section = json!({"enabled": true, "output_path": logs, "job_name": "try"});
//! let config = Config::from_json(json!({"train_batch_size": 8, "csv_monitor": section, "tensorboard": section}))?;
//! let comm = Job::new().join()?;
//! let mut partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [1], DType::F32)])?;
//!
//! let run = Run::new(8).done(partition.steps()).curve(logs.join("loss.svg"), "my model");
//! let mut monitor = Monitor::open(&comm, &config, run)?;
//! for loss in [2.5, 1.5] {
//!     partition.reduce_scatter(vec![(ParamId::new(0), Some(Buffer::from_vec(vec![0.1f32])))])?;
//!     monitor.record(&Scalars::of_step(loss, &partition.step()?).with("accuracy", 0.75));
//! }
//!
//! let table = std::fs::read_to_string(logs.join("try/Train_Samples_train_loss.csv"))?;
//! assert_eq!(table, "step,train_loss\n8,2.5\n16,1.5\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod csv;
mod curve;
mod error;
mod gauge;
mod monitor;
mod peak;
mod progress;
mod scalars;
mod spans;
mod tensorboard;
mod trace;

pub use error::{Error, Result};
pub use gauge::MemoryGauge;
pub use monitor::{Monitor, Run};
pub use peak::peak_flops;
pub use progress::{AboveProgress, Progress};
pub use scalars::Scalars;
pub use spans::layer;
pub use trace::Trace;
