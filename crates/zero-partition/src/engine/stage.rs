//! What a pipeline's executor needs: an engine that holds some of the units, and runs them one pass at a time.
//!
//! `zero-pipe` is built on this, and is what a training program uses. To write another executor, build each rank's
//! engine from a [`Placement`] with [`Setup::stage`](crate::Setup::stage), start a [`Run`] with
//! [`Engine::begin`](crate::Engine::begin), and carry what each [`Pass`] returns to the rank that
//! [`Topology::rank_at`](crate::Topology::rank_at) names. All ranks of a stage must plan the same passes.
//!
//! This one runs each micro-batch to the end of a stage's only chunk and back, with no overlap:
//!
//! ```
//! use zero_partition::stage::{Direction, Mode, Pass};
//! use zero_partition::{Engine, Loss, MicroBatch, Model, Result, Shaped};
//!
//! type Tensors = Vec<Option<Shaped>>;
//!
//! fn train<M: Model>(
//!     engine: &mut Engine<M>,
//!     batches: &[MicroBatch<M::Tensor>],
//!     receive: impl Fn(Pass) -> Result<Tensors>,
//!     send: impl Fn(Pass, Tensors) -> Result<()>,
//! ) -> Result<Loss> {
//!     let chunk = engine.partition().topology().stage();
//!     let mut run = engine.begin(Mode::Train, batches)?;
//!     let both = |micro| [Direction::Forward, Direction::Backward].map(|direction| Pass { direction, chunk, micro });
//!     let passes: Vec<_> = (0..run.micro_batches()).flat_map(both).collect();
//!     run.plan(passes.clone());
//!     for pass in passes {
//!         send(pass, run.advance(receive(pass)?)?)?;
//!     }
//!     Ok(run.finish()?.loss)
//! }
//! ```

pub use super::{Direction, Mode, Outcome, Pass, Run};
pub use crate::topology::Placement;
