//! Shuffles, votes and barriers within a warp.

use std::mem::discriminant;

use super::Surroundings;
use super::warp::{Group, Warp};
use crate::finding::{Result, found};
use crate::ptx::lanes::{Lanes, Mask, each};
use crate::ptx::{Action, Exchange, Op, SINK, Shuffle};

/// What a shuffle gets from a lane that takes no part.
const UNDEFINED: u64 = 0xFFFF_DEAD;

impl Warp {
    /// Lets waiting lanes go on, if all that they wait for in this warp have arrived or exited.
    pub(super) fn meet(&mut self, around: &mut Surroundings<'_>) -> Result {
        for index in 0..self.waiting.len() {
            let group = self.waiting[index];
            let op = &around.kernel.ops[group.pc];
            match op.action {
                Action::Matrix(_) if group.lanes == Mask::MAX => {
                    self.waiting.clear();
                    self.schedule(group);
                }
                Action::Exchange(exchange) => {
                    let mut unseen = group.lanes;
                    while let Some(lane) = each(unseen).next() {
                        let members = self.get(op.from[0])[lane] as Mask;
                        if members >> lane & 1 == 0 {
                            let fault = found!(Misuse, "it is not in its own member mask, {members:#x}");
                            return Err(self.blame(lane, fault));
                        }
                        if self.try_exchange(exchange, members, around) {
                            return Ok(());
                        }
                        unseen &= !members;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The members may be at different ops, as long as those are of one kind and name the same members.
    fn try_exchange(&mut self, kind: Exchange, members: Mask, around: &mut Surroundings<'_>) -> bool {
        let ops = &around.kernel.ops;
        let (mut values, mut arrived) = (Lanes::splat(UNDEFINED), 0);
        for group in &self.waiting {
            let op = &ops[group.pc];
            if matches!(op.action, Action::Exchange(other) if discriminant(&other) == discriminant(&kind)) {
                let lanes =
                    group.lanes & members & self.get(op.from[0]).mask(|theirs| theirs as Mask == members);
                values.assign(lanes, self.get(op.from[1]));
                arrived |= lanes;
            }
        }
        if arrived != members & self.live {
            return false;
        }
        for index in 0..self.waiting.len() {
            let Group { pc, lanes } = self.waiting[index];
            if let Action::Exchange(exchange) = ops[pc].action
                && lanes & arrived != 0
            {
                self.exchange(&ops[pc], exchange, lanes & arrived, &values, arrived);
                self.waiting[index].lanes &= !arrived;
                self.schedule(Group { pc: pc + 1, lanes: lanes & arrived });
            }
        }
        self.waiting.retain(|group| group.lanes != 0);
        around.times.now += u32::from(matches!(kind, Exchange::Sync));
        true
    }

    /// Gives `lanes` their results, from the `values` of all that have `arrived`.
    fn exchange(&mut self, op: &Op, exchange: Exchange, lanes: Mask, values: &Lanes, arrived: Mask) {
        let results = match exchange {
            Exchange::Sync => return,
            Exchange::Ballot => Lanes::splat((values.mask(|vote| vote & 1 == 1) & arrived).into()),
            Exchange::Reduce(function) => {
                let values = each(arrived).map(|lane| values[lane]);
                Lanes::splat(values.reduce(|a, b| function.one(a, b, 0)).unwrap_or(0))
            }
            Exchange::Shuffle(mode) => {
                let (operands, bounds) = (self.get(op.from[2]), self.get(op.from[3]));
                let source = |lane: usize| {
                    source_lane(mode, lane as i32, operands[lane] as i32 & 31, bounds[lane] as i32)
                };
                let results = Lanes::from_fn(|lane| values[source(lane).unwrap_or(lane)]);
                if op.to[1] != SINK {
                    self.set(op.to[1], lanes, &Lanes::from_fn(|lane| source(lane).is_some().into()));
                }
                results
            }
        };
        self.set(op.to[0], lanes, &results);
    }
}

/// The lane that `shfl.sync` reads, if that is inside the caller's segment of the warp.
#[inline(always)]
fn source_lane(mode: Shuffle, lane: i32, operand: i32, bounds: i32) -> Option<usize> {
    let (clamp, segment) = (bounds & 31, bounds >> 8 & 31);
    let limit = lane & segment | clamp & !segment;
    let source = match mode {
        Shuffle::Up => lane - operand,
        Shuffle::Down => lane + operand,
        Shuffle::Butterfly => lane ^ operand,
        Shuffle::Index => lane & segment | operand & !segment,
    };
    (if matches!(mode, Shuffle::Up) { source >= limit } else { source <= limit })
        .then_some(source as usize & 31)
}
