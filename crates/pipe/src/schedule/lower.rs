//! Adding messages to the stages' passes.
//!
//! The passes are played in rounds of equal length, and everything produced in a round is exchanged at its end,
//! as one group on each stage. So both ends of every message reach it having finished only earlier rounds, and
//! no send can block for ever. A receive is started as early as its send, and waited for only when needed.

use std::collections::BTreeMap;

use zero_partition::stage::Pass;

use super::timeline::play;
use super::{Action, Shape};

#[derive(Default)]
struct Round {
    compute: Option<Pass>,
    sends: Vec<Pass>,
    receives: Vec<Pass>,
}

/// Passes that can never start are left out, which the check then reports.
pub(super) fn add_messages(shape: Shape, passes: &[Vec<Pass>]) -> Vec<Vec<Action>> {
    let mut rounds: Vec<BTreeMap<usize, Round>> = passes.iter().map(|_| BTreeMap::new()).collect();
    for (stage, spans) in play(shape, passes, |_| 1).into_iter().enumerate() {
        for (pass, span) in spans {
            let round = rounds[stage].entry(span.start).or_default();
            round.compute = Some(pass);
            if let Some(target) = shape.target(pass).filter(|&target| shape.stage_of(target) != stage) {
                round.sends.push(target);
                rounds[shape.stage_of(target)].entry(span.start).or_default().receives.push(target);
            }
        }
    }
    let actions = |Round { compute, sends, receives }| {
        let exchange = (sends.len() + receives.len() > 0).then_some(Action::Exchange { sends, receives });
        compute.map(Action::Compute).into_iter().chain(exchange)
    };
    rounds.into_iter().map(|rounds| rounds.into_values().flat_map(actions).collect()).collect()
}
