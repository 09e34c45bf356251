//! The barriers at the end of a job: up a tree of ranks to rank 0, and down again.

use std::ops::Range;

use super::wire::{Notice, Wire};
use crate::tree::RADIX;

/// How many of the barriers this rank has entered, has reported to its parent, and has been released from.
#[derive(Default)]
pub(super) struct Barriers {
    entered: usize,
    reported: usize,
    released: usize,
    /// How many each child has reported.
    children: [usize; RADIX],
}

fn parent(wire: &Wire) -> Option<usize> {
    Some(wire.link.rank.checked_sub(1)? / RADIX)
}

fn children(wire: &Wire) -> Range<usize> {
    let first = wire.link.rank * RADIX + 1;
    first..wire.link.size.min(first + RADIX)
}

// A rank that cannot be told is one that gives no heartbeat, so the errors of `notify` are left to that.
impl Barriers {
    pub fn enter(&mut self, wire: &mut Wire) {
        self.entered += 1;
        self.report(wire);
    }

    pub fn on_report(&mut self, wire: &mut Wire, child: usize) {
        self.children[(child - 1) % RADIX] += 1;
        self.report(wire);
    }

    pub fn on_release(&mut self, wire: &mut Wire) {
        self.released += 1;
        children(wire).for_each(|child| _ = wire.notify(child, Notice::Release, ""));
    }

    /// The ranks that this one waits for directly: none once it has been released.
    pub fn awaited(&self, wire: &Wire) -> Vec<usize> {
        if self.reported < self.entered {
            children(wire).filter(|child| self.children[(child - 1) % RADIX] < self.entered).collect()
        } else {
            parent(wire).filter(|_| self.released < self.entered).into_iter().collect()
        }
    }

    fn report(&mut self, wire: &mut Wire) {
        if self.reported < self.entered && self.awaited(wire).is_empty() {
            self.reported = self.entered;
            match parent(wire) {
                Some(parent) => _ = wire.notify(parent, Notice::Report, ""),
                None => self.on_release(wire),
            }
        }
    }
}
