//! Which tasks last used each byte. A race is two conflicting uses that no clock orders, so it is found
//! whichever of them happens to run first.

use std::collections::BTreeMap;
use std::ops::Range;

use super::clock::{Actor, Clock, Stamp};

/// How bytes are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    /// A read through the non-coherent cache (`ld.global.nc`).
    CachedRead,
    Write,
    Atomic,
}

impl Use {
    pub const ALL: [Self; 4] = [Self::Read, Self::CachedRead, Self::Write, Self::Atomic];

    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Atomic)
    }

    pub fn conflicts_with(self, other: Self) -> bool {
        (self.writes() || other.writes()) && (self, other) != (Self::Atomic, Self::Atomic)
    }

    pub fn verb(self) -> &'static str {
        match self {
            Self::Read | Self::CachedRead => "reads",
            Self::Write => "writes",
            Self::Atomic => "atomically updates",
        }
    }
}

#[derive(Clone)]
struct Span {
    end: u64,
    uses: Vec<(Use, Stamp)>,
}

/// Disjoint spans of addresses, by their starts.
#[derive(Default)]
pub(super) struct History(BTreeMap<u64, Span>);

impl History {
    /// An earlier use inside `range` that conflicts with `kind`, and that `clock` does not follow.
    pub fn unordered(&self, range: &Range<u64>, kind: Use, clock: &Clock) -> Option<(u64, Use, &Stamp)> {
        let overlapping = self.0.range(..range.end).rev().take_while(|(_, span)| span.end > range.start);
        overlapping
            .flat_map(|(&start, span)| {
                span.uses.iter().map(move |(kind, stamp)| (start.max(range.start), *kind, stamp))
            })
            .find(|(_, earlier, stamp)| earlier.conflicts_with(kind) && !clock.follows(stamp))
    }

    pub fn record(&mut self, range: Range<u64>, kind: Use, actor: &Actor) {
        let earlier = self.remove(&range);
        let latest = (kind, actor.stamp.clone());
        let mut next = range.start;
        // A write follows every earlier use, and so stands for them all.
        for (start, mut span) in earlier.into_iter().filter(|_| kind != Use::Write) {
            if next < start {
                self.0.insert(next, Span { end: start, uses: vec![latest.clone()] });
            }
            next = span.end;
            span.uses.retain(|(other, stamp)| *other != kind || !actor.clock.follows(stamp));
            span.uses.push(latest.clone());
            self.0.insert(start, span);
        }
        if next < range.end {
            self.0.insert(next, Span { end: range.end, uses: vec![latest] });
        }
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        self.remove(range);
    }

    fn remove(&mut self, range: &Range<u64>) -> Vec<(u64, Span)> {
        for cut in [range.start, range.end] {
            if let Some((_, span)) = self.0.range_mut(..cut).next_back().filter(|(_, span)| span.end > cut) {
                let tail = span.clone();
                span.end = cut;
                self.0.insert(cut, tail);
            }
        }
        self.0.extract_if(range.clone(), |_, _| true).collect()
    }
}
