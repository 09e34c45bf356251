//! When each pass would run if messages were free: the picture of a schedule, and its idle share.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use zero_partition::stage::{Direction, Pass};

use super::{Schedule, Shape};

/// Each stage's passes with their times.
pub(super) type Timeline = Vec<Vec<(Pass, Range<usize>)>>;

/// Starts every pass as soon as its stage is free and its source has ended. It stops where none can start.
pub(super) fn play(shape: Shape, passes: &[Vec<Pass>], length: impl Fn(Pass) -> usize) -> Timeline {
    let mut timeline: Timeline = vec![Vec::new(); passes.len()];
    let mut ends = HashMap::new();
    loop {
        let before = ends.len();
        for (passes, spans) in passes.iter().zip(&mut timeline) {
            while let Some(&pass) = passes.get(spans.len())
                && let Some(ready) = shape.source(pass).map_or(Some(0), |source| ends.get(&source).copied())
            {
                let start = spans.last().map_or(0, |(_, span)| span.end).max(ready);
                ends.insert(pass, start + length(pass));
                spans.push((pass, start..start + length(pass)));
            }
        }
        if ends.len() == before {
            return timeline;
        }
    }
}

fn end(timeline: &Timeline) -> usize {
    timeline.iter().flatten().map(|(_, span)| span.end).max().unwrap_or(0)
}

impl Schedule {
    fn timeline(&self) -> Timeline {
        let passes: Vec<_> = (0..self.shape.stages).map(|stage| self.passes(stage).collect()).collect();
        let is_split = self.shape.directions().contains(&Direction::Weights);
        play(
            self.shape,
            &passes,
            |pass| if pass.direction == Direction::Backward && !is_split { 2 } else { 1 },
        )
    }

    /// The *bubble*: the share of the stages' time in which they wait, if all chunks take equally long.
    pub fn idle_share(&self) -> f64 {
        let timeline = self.timeline();
        let all = end(&timeline) * self.shape.stages;
        let busy: usize = timeline.iter().flatten().map(|(_, span)| span.len()).sum();
        (all - busy) as f64 / all.max(1) as f64
    }
}

/// A row for each stage. `F2` is the forward pass of micro-batch 2, `B2c3` its backward pass in chunk 3, and `W2` its
/// weights' gradients.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timeline = self.timeline();
        let label = |pass: &Pass| {
            let letter = match pass.direction {
                Direction::Forward => 'F',
                Direction::Backward => 'B',
                _ => 'W',
            };
            let chunk = if self.shape.chunks > self.shape.stages {
                format!("c{}", pass.chunk)
            } else {
                String::new()
            };
            format!("{letter}{}{chunk}", pass.micro)
        };
        let cell = timeline.iter().flatten().map(|(pass, _)| label(pass).len() + 1).max().unwrap_or(1);
        let idle = |cells: usize| format!("{:cell$}", ".").repeat(cells);
        for (stage, spans) in timeline.iter().enumerate() {
            let (mut row, mut now) =
                (format!("stage {stage:<0$} | ", (self.shape.stages - 1).to_string().len()), 0);
            for (pass, span) in spans {
                row += &format!("{}{:-<2$} ", idle(span.start - now), label(pass), span.len() * cell - 1);
                now = span.end;
            }
            writeln!(f, "{}", (row + &idle(end(&timeline) - now)).trim_end())?;
        }
        write!(f, "idle {:.1}%", 100.0 * self.idle_share())
    }
}
