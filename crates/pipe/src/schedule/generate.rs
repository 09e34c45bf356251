//! The order of one stage's passes under each schedule. They differ in how far forwards run ahead, and
//! in how far the weights' gradients lag behind.

use std::collections::HashMap;

use zero_partition::stage::{Direction, Pass};

use super::{ScheduleKind, Shape};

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
    if shape.kind != ScheduleKind::ZeroBubbleV {
        return sweep(shape, stage, Direction::Forward);
    }
    // A micro-batch enters every second round. A stage's chunks differ in parity, so they never want the same one.
    let both =
        |micro| ends_of_v(shape, stage).map(|chunk| Pass { direction: Direction::Forward, chunk, micro });
    let mut passes: Vec<_> = (0..shape.micro_batches).flat_map(both).collect();
    passes.sort_by_key(|pass| 2 * pass.micro + pass.chunk);
    passes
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

/// ZB-H1 of Qi et al., "Zero Bubble Pipeline Parallelism". A stage's weight gradients lag by one micro-batch for each
/// stage before it, which are as many as it holds fewer than the first under 1F1B.
pub(super) fn zero_bubble(shape: Shape, stage: usize) -> Vec<Pass> {
    let mut weights = sweep(shape, stage, Direction::Weights).into_iter();
    let mut passes = Vec::new();
    for pass in one_f_one_b(shape, stage) {
        passes.push(pass);
        if pass.direction == Direction::Backward && pass.micro >= stage {
            passes.extend(weights.next());
        }
    }
    passes.extend(weights);
    passes
}

/// A stage's chunk on the way down the stages, and its chunk on the way back up.
fn ends_of_v(shape: Shape, stage: usize) -> [usize; 2] {
    [stage, shape.chunks - 1 - stage]
}

/// ZB-V of the same paper, as patterns of passes that each repeat some times. Every pass takes the next micro-batch
/// of its chunk and direction. The patterns need `2 × stages - 1` micro-batches, and skip those that a step lacks.
pub(super) fn zero_bubble_v(shape: Shape, stage: usize) -> Vec<Pass> {
    let [down, up] = ends_of_v(shape, stage);
    let [[f_down, f_up], [b_down, b_up], [w_down, w_up]] =
        [Direction::Forward, Direction::Backward, Direction::Weights].map(|it| [(it, down), (it, up)]);
    let (before, rest) = (stage, shape.stages - stage);
    let steady = shape.micro_batches.saturating_sub(2 * shape.stages - 1);
    let patterns: [(usize, &[(Direction, usize)]); 9] = [
        // Until the first micro-batch has come back up, and then until its gradient has come down.
        (2 * rest - 1, &[f_down]),
        (before, &[f_up, f_down]),
        (rest, &[f_up, b_up, w_up]),
        (before + steady, &[f_down, b_down, w_down, f_up, b_up, w_up]),
        (rest - 1, &[b_down, w_down, f_up, b_up, w_up]),
        // Other stages wait for the last backward passes, so weight gradients give way to them.
        (before, &[b_down, b_up]),
        (rest, &[b_down, w_down]),
        (before, &[w_up]),
        (before, &[w_down]),
    ];
    let mut counts = HashMap::new();
    let kinds = patterns.into_iter().flat_map(|(times, pattern)| pattern.repeat(times));
    let passes = kinds.map(|(direction, chunk)| {
        let micro = *counts.entry((direction, chunk)).and_modify(|micro| *micro += 1).or_insert(0);
        Pass { direction, chunk, micro }
    });
    passes.filter(|pass| pass.micro < shape.micro_batches).collect()
}
