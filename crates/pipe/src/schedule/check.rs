//! A dry run of a schedule under NCCL's rules, which are the strictest of any transport.
//!
//! A stage does one thing at a time: a pass, with its gathers and reductions, or a group of messages. (All ranks
//! of a stage follow one list, so their collectives match, and share its order with the messages.) A message moves
//! only while both its ends are at it, messages between two stages move in order, and a group ends when all its
//! messages have moved.

use std::collections::{HashMap, HashSet, VecDeque};

use zero_partition::stage::{Direction, Pass};

use super::{Action, Named, Schedule, Shape};

struct DryRun {
    shape: Shape,
    /// What each stage has left to do. Messages leave their group as they move.
    left: Vec<VecDeque<Action>>,
    /// Passes whose input exists, and those whose input is on their stage.
    produced: HashSet<Pass>,
    delivered: HashSet<Pass>,
    /// Micro-batches that have been through each chunk.
    counts: HashMap<(usize, Direction), usize>,
}

pub(super) fn check(schedule: &Schedule) -> Result<(), String> {
    let shape = schedule.shape;
    let left = schedule.actions.iter().map(|actions| actions.iter().cloned().collect()).collect();
    let mut run =
        DryRun { shape, left, produced: HashSet::new(), delivered: HashSet::new(), counts: HashMap::new() };
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for stage in 0..shape.stages {
            while run.advance(stage)? {
                moved = true;
            }
        }
    }

    let stuck = run.left.iter().enumerate().filter_map(|(stage, left)| match left.front()? {
        Action::Exchange { sends, receives } => {
            let verb = if sends.is_empty() { "receive" } else { "send" };
            Some(format!(
                "stage {stage} waits to {verb} the input of {}",
                Named(*sends.first().or(receives.first())?)
            ))
        }
        Action::Compute(_) => None,
    });
    let stuck: Vec<_> = stuck.collect();
    if !stuck.is_empty() {
        return Err(format!("deadlock: {}", stuck.join(", and ")));
    }
    for &direction in shape.directions() {
        for chunk in 0..shape.chunks {
            let micro = run.count(chunk, direction);
            if micro != shape.micro_batches {
                return Err(format!("{} never runs", Named(Pass { direction, chunk, micro })));
            }
        }
    }
    Ok(())
}

impl DryRun {
    fn count(&self, chunk: usize, direction: Direction) -> usize {
        self.counts.get(&(chunk, direction)).copied().unwrap_or(0)
    }

    /// Makes a stage do one thing, and returns false if it cannot.
    fn advance(&mut self, stage: usize) -> Result<bool, String> {
        match self.left[stage].front().cloned() {
            None => return Ok(false),
            Some(Action::Compute(pass)) => self.compute(stage, pass)?,
            Some(Action::Exchange { sends, receives }) if sends.len() + receives.len() > 0 => {
                for message in sends {
                    if self.send(stage, message)? {
                        return Ok(true);
                    }
                }
                return Ok(false);
            }
            Some(Action::Exchange { .. }) => {}
        }
        self.left[stage].pop_front();
        Ok(true)
    }

    fn compute(&mut self, stage: usize, pass: Pass) -> Result<(), String> {
        let fed = self.shape.source(pass).is_none() || self.delivered.contains(&pass);
        let taped = match pass.direction {
            Direction::Forward => true,
            Direction::Backward => pass.micro < self.count(pass.chunk, Direction::Forward),
            _ => pass.micro < self.count(pass.chunk, Direction::Backward),
        };
        if self.shape.stage_of(pass) != stage || !fed || !taped {
            return Err(format!("stage {stage} runs {} without its input", Named(pass)));
        }
        // Gradients are summed in this order, so it decides their bits.
        if pass.micro != self.count(pass.chunk, pass.direction) {
            return Err(format!("{} is out of order", Named(pass)));
        }
        self.counts.insert((pass.chunk, pass.direction), pass.micro + 1);
        if let Some(target) = self.shape.target(pass) {
            let local = self.shape.stage_of(target) == stage;
            if local { &mut self.delivered } else { &mut self.produced }.insert(target);
        }
        Ok(())
    }

    /// Moves a message if its receiver is at a receive from this stage.
    fn send(&mut self, stage: usize, message: Pass) -> Result<bool, String> {
        let shape = self.shape;
        let Some(Action::Exchange { receives, .. }) = self.left[shape.stage_of(message)].front_mut() else {
            return Ok(false);
        };
        let from_here =
            |pass: &Pass| shape.source(*pass).is_some_and(|source| shape.stage_of(source) == stage);
        let Some(position) = receives.iter().position(from_here) else { return Ok(false) };
        let expected = receives.remove(position);
        if expected != message || !self.produced.remove(&message) {
            return Err(format!("{} does not get its own input from stage {stage}", Named(expected)));
        }
        self.delivered.insert(message);
        if let Some(Action::Exchange { sends, .. }) = self.left[stage].front_mut() {
            sends.retain(|&send| send != message);
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ScheduleKind;

    fn problem(plant: impl FnOnce(&mut Vec<Vec<Action>>)) -> String {
        let mut schedule = Schedule::training(ScheduleKind::OneFOneB, 2, 3).unwrap();
        plant(&mut schedule.actions);
        check(&schedule).unwrap_err()
    }

    #[test]
    fn ungrouped_sends_deadlock() {
        let ungroup = |action: Action| match action {
            Action::Exchange { sends, receives } => {
                vec![
                    Action::Exchange { sends, receives: vec![] },
                    Action::Exchange { sends: vec![], receives },
                ]
            }
            compute => vec![compute],
        };
        let text = problem(|stages| {
            // Each stage runs one micro-batch early, so that an activation and a gradient cross.
            let pass = |direction, chunk, micro| Pass { direction, chunk, micro };
            let (f, b) = (
                |chunk, micro| pass(Direction::Forward, chunk, micro),
                |chunk| pass(Direction::Backward, chunk, 0),
            );
            let exchange = |sends: &[Pass], receives: &[Pass]| Action::Exchange {
                sends: sends.into(),
                receives: receives.into(),
            };
            let first = [
                Action::Compute(f(0, 0)),
                exchange(&[f(1, 0)], &[]),
                Action::Compute(f(0, 1)),
                exchange(&[f(1, 1)], &[b(0)]),
            ];
            let last = [
                exchange(&[], &[f(1, 0)]),
                Action::Compute(f(1, 0)),
                Action::Compute(b(1)),
                exchange(&[b(0)], &[f(1, 1)]),
            ];
            *stages = [first, last].map(|actions| actions.into_iter().flat_map(ungroup).collect()).into();
        });
        assert!(
            text.starts_with("deadlock: stage 0 waits to send") && text.contains("stage 1 waits to send"),
            "{text}"
        );
    }

    #[test]
    fn any_dropped_action_is_caught() {
        for kind in [ScheduleKind::OneFOneB, ScheduleKind::ZeroBubble, ScheduleKind::ZeroBubbleV] {
            let whole = Schedule::training(kind, 2, 3).unwrap();
            for (stage, actions) in whole.actions.iter().enumerate() {
                for (index, action) in actions.iter().enumerate() {
                    let mut schedule = whole.clone();
                    schedule.actions[stage].remove(index);
                    assert!(check(&schedule).is_err(), "{kind:?} without {action:?}");
                }
            }
        }
    }

    #[test]
    fn weight_gradients_before_their_backward_pass_are_caught() {
        let mut schedule = Schedule::training(ScheduleKind::ZeroBubble, 1, 1).unwrap();
        schedule.actions[0].swap(1, 2);
        assert_eq!(
            check(&schedule).unwrap_err(),
            "stage 0 runs the weight-gradient pass of micro-batch 0 in chunk 0 without its input"
        );
    }

    #[test]
    fn descending_micro_batches_are_caught() {
        let text = problem(|stages| stages[0].swap(0, 2));
        assert_eq!(text, "the forward pass of micro-batch 1 in chunk 0 is out of order");
    }

    #[test]
    fn a_pass_without_its_input_is_caught() {
        // The last stage starts with a receive, the forward pass that it feeds, and the backward pass.
        let unreceived = problem(|stages| drop(stages[1].remove(0)));
        assert_eq!(unreceived, "stage 1 runs the forward pass of micro-batch 0 in chunk 1 without its input");
        let untaped = problem(|stages| drop(stages[1].remove(1)));
        assert_eq!(untaped, "stage 1 runs the backward pass of micro-batch 0 in chunk 1 without its input");
    }

    #[test]
    fn a_receive_of_another_message_is_caught() {
        let second = Pass { direction: Direction::Forward, chunk: 1, micro: 1 };
        let text =
            problem(|stages| stages[1][0] = Action::Exchange { sends: vec![], receives: vec![second] });
        assert_eq!(
            text,
            "the forward pass of micro-batch 1 in chunk 1 does not get its own input from stage 0"
        );
    }
}
