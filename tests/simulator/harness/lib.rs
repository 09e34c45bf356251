//! Starts programs and tests on a stand-in `libcuda`, `libcublas` and `libnccl`, which runs PTX on the CPU and
//! reports what a GPU would get wrong only now and then. The README lists the checks.
//!
//! Name this crate as a dev-dependency, and start whatever should use it through [`Simulator`]:
//!
//! ```no_run
//! use std::process::Command;
//! use zero_simulator::Simulator;
//!
//! // Inside a #[test]: runs the closure in a child process, and fails on any finding.
//! Simulator::new().seed(7).run(|| { /* load libcuda as usual */ });
//!
//! // Any other program, with the processes that it starts.
//! let status = Simulator::new().gpus(2).apply(&mut Command::new("zero")).arg("doctor").status()?;
//! assert!(status.success());
//! # Ok::<(), std::io::Error>(())
//! ```

mod simulator;

// What the two sides of the shared library agree on.
#[path = "../src/counts.rs"]
mod counts;
#[path = "../src/finding.rs"]
#[allow(unused, reason = "only the library reports findings")]
mod finding;
#[path = "../src/settings.rs"]
#[allow(dead_code, reason = "only the library reads the settings")]
mod settings;

pub use counts::Counts;
pub use finding::{EXIT_STATUS, Finding};
pub use simulator::Simulator;
