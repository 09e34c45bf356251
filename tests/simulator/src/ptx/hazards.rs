//! Finds races among the threads of one launch.
//!
//! Accesses are logged from one barrier to the next, and then compared in order of address. What is left
//! of them is ranges, which are compared with those of earlier blocks.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Space, WARP};
use crate::finding::{Result, found};
use crate::gpu::Use;

const WIDEST_ACCESS: u64 = 16;

#[derive(Clone, Copy)]
pub(super) struct Access {
    /// A generic address.
    pub address: u64,
    pub length: u8,
    pub thread: u16,
    pub warp_phase: u32,
    pub pc: u32,
}

impl Access {
    fn end(&self) -> u64 {
        self.address + u64::from(self.length)
    }

    fn races_with(&self, other: &Self) -> bool {
        let same_warp = usize::from(self.thread) / WARP == usize::from(other.thread) / WARP;
        let ordered = self.thread == other.thread || same_warp && self.warp_phase != other.warp_phase;
        !ordered && self.address < other.end() && other.address < self.end()
    }
}

/// Disjoint ranges, as ends by starts.
#[derive(Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    fn first_shared(&self, range: &Range<u64>) -> Option<u64> {
        let (&start, &end) = self.0.range(..range.end).next_back()?;
        (end > range.start).then(|| start.max(range.start))
    }

    fn insert(&mut self, mut range: Range<u64>) {
        while let Some((&start, &end)) =
            self.0.range(..=range.end).next_back().filter(|(_, end)| **end >= range.start)
        {
            self.0.remove(&start);
            range = start.min(range.start)..end.max(range.end);
        }
        self.0.insert(range.start, range.end);
    }

    fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(&start, &end)| start..end)
    }
}

/// The arrays have an entry for each [`Use`].
pub(super) struct Hazards<'a> {
    lines: &'a [u32],
    phase: [Vec<Access>; 4],
    block: Vec<(Use, Range<u64>)>,
    earlier_blocks: [Ranges; 4],
    fenced: bool,
}

impl<'a> Hazards<'a> {
    pub fn new(lines: &'a [u32]) -> Self {
        Self {
            lines,
            phase: Default::default(),
            block: Vec::new(),
            earlier_blocks: Default::default(),
            fenced: false,
        }
    }

    #[inline]
    pub fn log(&mut self, kind: Use, access: Access) {
        self.phase[kind as usize].push(access);
    }

    /// With fences and atomics, blocks can order themselves in ways that we do not follow.
    pub fn fence(&mut self) {
        self.fenced = true;
    }

    /// Checks the accesses since the last barrier.
    pub fn end_phase(&mut self) -> Result {
        for log in &mut self.phase {
            log.sort_by_key(|access| access.address);
            log.dedup_by_key(|access| (access.address, access.length, access.thread, access.warp_phase));
        }
        for pair in [
            [Use::Write, Use::Write],
            [Use::Write, Use::Read],
            [Use::Write, Use::Atomic],
            [Use::Atomic, Use::Read],
        ] {
            self.compare(pair)?;
        }
        for (kind, log) in Use::ALL.into_iter().zip(&mut self.phase) {
            for access in log.drain(..).filter(|access| Space::of_generic(access.address) == Space::Global) {
                match self.block.last_mut() {
                    Some((last, range))
                        if *last == kind && (range.start..=range.end).contains(&access.address) =>
                    {
                        range.end = range.end.max(access.end());
                    }
                    _ => self.block.push((kind, access.address..access.end())),
                }
            }
        }
        Ok(())
    }

    fn compare(&self, kinds: [Use; 2]) -> Result {
        let [ones, mut others] = kinds.map(|kind| self.phase[kind as usize].as_slice());
        for one in ones {
            others = &others
                [others.iter().take_while(|other| other.address + WIDEST_ACCESS <= one.address).count()..];
            let mut near = others.iter().take_while(|other| other.address < one.end());
            if let Some(other) = near.find(|other| one.races_with(other)) {
                let space = Space::of_generic(one.address);
                let address = one.address.max(other.address) - space.window();
                let [one, other] = [(one, kinds[0]), (other, kinds[1])].map(|(access, kind)| {
                    format!(
                        "thread {} {} it at line {}",
                        access.thread,
                        kind.verb(),
                        self.lines[access.pc as usize]
                    )
                });
                return Err(found!(
                    ThreadRace,
                    "{address:#x} ({space:?}): {one} and {other}, with no barrier between"
                ));
            }
        }
        Ok(())
    }

    pub fn end_block(&mut self) -> Result {
        for (kind, range) in self.block.iter().filter(|_| !self.fenced) {
            for earlier in Use::ALL.into_iter().filter(|earlier| earlier.conflicts_with(*kind)) {
                if let Some(address) = self.earlier_blocks[earlier as usize].first_shared(range) {
                    return Err(found!(
                        ThreadRace,
                        "it {} {address:#x}, which another block {}",
                        kind.verb(),
                        earlier.verb()
                    ));
                }
            }
        }
        for (kind, range) in self.block.drain(..) {
            self.earlier_blocks[kind as usize].insert(range);
        }
        Ok(())
    }

    /// All the global memory that the launch used.
    pub fn end_launch(self) -> Result<Vec<(Use, Range<u64>)>> {
        let used = Use::ALL.into_iter().zip(&self.earlier_blocks);
        let used: Vec<_> =
            used.flat_map(|(kind, ranges)| ranges.iter().map(move |range| (kind, range))).collect();
        let cached = &self.earlier_blocks[Use::CachedRead as usize];
        match used.iter().filter(|(kind, _)| kind.writes()).find_map(|(_, range)| cached.first_shared(range))
        {
            Some(address) => {
                Err(found!(ThreadRace, "the kernel writes {address:#x}, and also reads it with ld.global.nc"))
            }
            None => Ok(used),
        }
    }
}
