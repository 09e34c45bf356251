//! Finds races over global memory among the threads of one launch.
//!
//! Accesses are logged from one barrier to the next, and then compared with the writes among them. What is left
//! of them is ranges, which are compared with the footprint of earlier blocks.

use std::ops::Range;

use super::warp::Group;
use crate::finding::{Result, found};
use crate::gpu::{Footprint, Use};
use crate::ptx::WARP;
use crate::ptx::lanes::Lanes;

/// The accesses of one op by `count` neighbouring lanes, to adjacent elements or all to the same one.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Run {
    start: u64,
    width: u8,
    /// `width`, or zero.
    stride: u8,
    count: u8,
    kind: Use,
    first_thread: u16,
    /// Changes with the warp, and at each `bar.warp.sync`.
    time: u32,
    pc: u32,
}

impl Run {
    fn end(&self) -> u64 {
        self.start + u64::from(self.stride) * u64::from(self.count - 1) + u64::from(self.width)
    }

    /// The threads that use the byte at `address`.
    fn threads_at(&self, address: u64) -> Range<u16> {
        match (address - self.start).checked_div(self.stride.into()) {
            Some(index) => self.first_thread + index as u16..self.first_thread + index as u16 + 1,
            None => self.first_thread..self.first_thread + u16::from(self.count),
        }
    }

    /// A byte, and a thread of each run that uses it with nothing to order the two.
    fn race(&self, other: &Self) -> Option<(u64, [u16; 2])> {
        let same_warp = usize::from(self.first_thread) / WARP == usize::from(other.first_thread) / WARP;
        let layout = |run: &Self| (run.start, run.stride, run.first_thread);
        let same_owners = self.stride != 0 && layout(self) == layout(other);
        if !self.kind.conflicts_with(other.kind) || same_warp && self.time != other.time || same_owners {
            return None;
        }
        (self.start.max(other.start)..self.end().min(other.end())).find_map(|address| {
            let mut pairs = self
                .threads_at(address)
                .flat_map(|one| other.threads_at(address).map(move |other| [one, other]));
            Some((address, pairs.find(|[one, other]| one != other)?))
        })
    }
}

pub(super) struct Hazards<'a> {
    lines: &'a [u32],
    /// Since the last barrier. Atomics are among the writes.
    reads: Vec<Run>,
    writes: Vec<Run>,
    /// For each of the sorted writes, the furthest end so far.
    reach: Vec<u64>,
    block: Vec<(Use, Range<u64>)>,
    earlier_blocks: Footprint,
    fenced: bool,
}

impl<'a> Hazards<'a> {
    pub fn new(lines: &'a [u32]) -> Self {
        Self {
            lines,
            reads: Vec::new(),
            writes: Vec::new(),
            reach: Vec::new(),
            block: Vec::new(),
            earlier_blocks: Footprint::default(),
            fenced: false,
        }
    }

    /// Logs accesses of `width` bytes, which lie within allocations.
    pub fn log(
        &mut self,
        kind: Use,
        addresses: &Lanes,
        width: usize,
        group: Group,
        first_thread: usize,
        time: u32,
    ) {
        // The lanes that carry on from the lane before, in either way.
        let (adjacent, same) = crate::simd::vectorised(
            #[inline(always)]
            || {
                let mut steps = Lanes::default();
                for lane in 1..WARP {
                    steps[lane] = addresses[lane].wrapping_sub(addresses[lane - 1]);
                }
                (steps.mask(|step| step == width as u64), steps.mask(|step| step == 0))
            },
        );
        let log = if kind.writes() { &mut self.writes } else { &mut self.reads };
        let mut rest = group.lanes;
        while rest != 0 {
            let lane = rest.trailing_zeros();
            let [adjacent, same] =
                [adjacent, same].map(|mask| (mask & rest).unbounded_shr(lane + 1).trailing_ones());
            let count = 1 + adjacent.max(same);
            log.push(Run {
                start: addresses[lane as usize % WARP],
                width: width as u8,
                stride: if same > 0 { 0 } else { width as u8 },
                count: count as u8,
                kind,
                first_thread: first_thread as u16 + lane as u16,
                time,
                pc: group.pc as u32,
            });
            rest &= u32::MAX.unbounded_shl(lane + count);
        }
    }

    /// With fences and atomics, blocks can order themselves in ways that we do not follow.
    pub fn fence(&mut self) {
        self.fenced = true;
    }

    /// Checks the accesses since the last barrier.
    pub fn end_phase(&mut self) -> Result {
        self.writes.sort_by_key(|run| run.start);
        self.writes.dedup();
        self.reach.clear();
        self.reach.extend(self.writes.iter().scan(0, |reach, run| {
            *reach = run.end().max(*reach);
            Some(*reach)
        }));
        // Atomics never race with each other, and there may be very many on one address.
        if self.writes.iter().any(|run| run.kind == Use::Write) {
            for (index, run) in self.writes.iter().enumerate() {
                self.compare(run, index + 1)?;
            }
        }
        if let (Some(first), Some(&end)) = (self.writes.first(), self.reach.last()) {
            for run in self.reads.iter().filter(|run| run.start < end && run.end() > first.start) {
                self.compare(run, self.writes.partition_point(|write| write.start < run.end()))?;
            }
        }
        for run in self.reads.drain(..).chain(self.writes.drain(..)) {
            match self.block.last_mut() {
                Some((kind, range))
                    if *kind == run.kind && (range.start..=range.end).contains(&run.start) =>
                {
                    range.end = range.end.max(run.end());
                }
                _ => self.block.push((run.kind, run.start..run.end())),
            }
        }
        Ok(())
    }

    /// Compares `run` with the first `count` of the sorted writes.
    #[inline]
    fn compare(&self, run: &Run, count: usize) -> Result {
        for index in (0..count).rev().take_while(|&index| self.reach[index] > run.start) {
            let write = &self.writes[index];
            if let Some((address, threads)) = run.race(write) {
                let [one, other] = [(run, threads[0]), (write, threads[1])].map(|(run, thread)| {
                    format!("thread {thread} {} it at line {}", run.kind.verb(), self.lines[run.pc as usize])
                });
                return Err(found!(ThreadRace, "{address:#x}: {one} and {other}, with no barrier between"));
            }
        }
        Ok(())
    }

    pub fn end_block(&mut self) -> Result {
        for (kind, range) in self.block.iter().filter(|_| !self.fenced) {
            if let Some((address, earlier)) = self.earlier_blocks.conflict(*kind, range) {
                let (verb, other) = (kind.verb(), earlier.verb());
                return Err(found!(ThreadRace, "it {verb} {address:#x}, which another block {other}"));
            }
        }
        for (kind, range) in self.block.drain(..) {
            self.earlier_blocks.insert(kind, &range);
        }
        Ok(())
    }

    /// All the global memory that the launch used.
    pub fn end_launch(self) -> Result<Footprint> {
        match self.earlier_blocks.stale_read() {
            Some(address) => {
                Err(found!(ThreadRace, "the kernel writes {address:#x}, and also reads it with ld.global.nc"))
            }
            None => Ok(self.earlier_blocks),
        }
    }
}
