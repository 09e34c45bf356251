//! Pipeline stages on top of zero-partition.
//!
//! A [`Pipeline`] cuts a model's units into stages, each on its own ranks and sharded among them. It uses the
//! engine's own gathers, gradients and optimizer, and adds only a [`Schedule`] and the messages between stages.
//! So under ordered reduction any split and any schedule give the bits that one stage gives.
//!
//! ```
//! use zero_pipe::{Schedule, ScheduleKind};
//!
//! let schedule = Schedule::training(ScheduleKind::OneFOneB, 2, 8)?;
//! assert_eq!(schedule.idle_share(), 1.0 / 9.0);
//! println!("{schedule}");
//! # Ok::<(), zero_partition::Error>(())
//! ```

mod executor;
mod pipeline;
mod planning;
mod schedule;
mod split;
mod wire;

pub use executor::Timing;
pub use pipeline::{Pipeline, Stages};
pub use schedule::{Schedule, ScheduleKind};
pub use split::Split;
