//! The order of one stage's passes under each schedule. They differ only in how far forwards run ahead.

use zero_partition::stage::{Direction, Pass};

use super::Shape;

/// Micro-batches go through a stage's chunks in groups as large as the pipeline, so that the first of a group
/// has come round again when the last has left.
fn sweep(shape: Shape, stage: usize, direction: Direction) -> Vec<Pass> {
    let mut chunks: Vec<_> = (stage..shape.chunks).step_by(shape.stages).collect();
    if direction == Direction::Backward {
        chunks.reverse();
    }
    let mut passes = Vec::new();
    for group in (0..shape.micro_batches).step_by(shape.stages) {
        for &chunk in &chunks {
            let micros = group..shape.micro_batches.min(group + shape.stages);
            passes.extend(micros.map(|micro| Pass { direction, chunk, micro }));
        }
    }
    passes
}

/// `lead` forwards, then a forward and a backward in turn, then the remaining backwards.
fn alternate(shape: Shape, stage: usize, lead: usize) -> Vec<Pass> {
    let mut forwards = sweep(shape, stage, Direction::Forward).into_iter();
    let mut passes: Vec<_> = forwards.by_ref().take(lead).collect();
    for backward in sweep(shape, stage, Direction::Backward) {
        passes.extend(forwards.next().into_iter().chain([backward]));
    }
    passes
}

pub(super) fn inference(shape: Shape, stage: usize) -> Vec<Pass> {
    sweep(shape, stage, Direction::Forward)
}

pub(super) fn gpipe(shape: Shape, stage: usize) -> Vec<Pass> {
    alternate(shape, stage, usize::MAX)
}

/// A stage leads by one forward for each stage after it.
pub(super) fn one_f_one_b(shape: Shape, stage: usize) -> Vec<Pass> {
    alternate(shape, stage, shape.stages - stage - 1)
}

/// A stage leads by a group on each of its earlier chunks, and by the way to the last stage and back.
pub(super) fn interleaved(shape: Shape, stage: usize) -> Vec<Pass> {
    alternate(shape, stage, shape.chunks - shape.stages + 2 * (shape.stages - stage - 1))
}
