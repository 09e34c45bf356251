//! A block's shared memory, with the last uses of each byte.
//!
//! Warps run one by one between barriers, so one reader can stand for all: a read by an earlier warp races with
//! whatever a read by a later one could. The bytes of an aligned 16 share one record until they are used apart.

use super::Times;
use crate::finding::{Fault, Result, found};
use crate::ptx::Kernel;

const GRANULE: usize = 16;

/// Who made an access, and when. From the top: the time, the op, two flags and the thread.
#[derive(Clone, Copy)]
pub(super) struct Stamp(u64);

impl Stamp {
    const THREAD: u64 = 0x3FF;
    /// Several lanes of the thread's warp made the access.
    const SEVERAL: u64 = 1 << 10;
    /// The write is a `cp.async` that its thread has not waited for.
    const IN_FLIGHT: u64 = 1 << 11;

    #[inline(always)]
    pub fn new(times: Times, pc: usize, thread: usize) -> Self {
        Self(u64::from(times.now) << 32 | u64::from((pc as u32) << 12) | thread as u64)
    }

    pub fn of_several(self) -> Self {
        Self(self.0 | Self::SEVERAL)
    }

    #[inline(always)]
    fn time(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Whether nothing orders this earlier access before `later`, which the running warp makes now.
    #[inline(always)]
    fn races_with(self, later: Self, times: Times) -> bool {
        let other_warp = (times.barrier..times.resumed).contains(&self.time());
        let other_lane = (self.0 ^ later.0) & Self::THREAD | (self.0 | later.0) & Self::SEVERAL != 0;
        other_warp | (self.time() == times.now) & other_lane
    }

    /// The stamp that stands for both this earlier access and `later`, of the same kind.
    #[inline(always)]
    fn and(self, later: Self, times: Times) -> Self {
        match self.races_with(later, times) {
            true if self.time() == times.now => self.of_several(),
            true => self,
            false => later,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Touch {
    Read,
    Write,
    Atomic,
    /// The issue of a `cp.async`.
    StartCopy,
}

/// The stamps of a write, a read and an atomic update. Plain integers are allocated without being touched.
type Record = [u64; 3];

#[derive(Clone, Copy, Default)]
struct Granule {
    /// How many of its bytes, from the first, belong to a variable.
    valid: u8,
    /// Each record stands for this many bytes, and is kept at the first of them.
    step: u8,
}

pub(super) struct Shared<'a> {
    lines: &'a [u32],
    bytes: Vec<u8>,
    granules: Vec<Granule>,
    /// Those of each granule's first byte, then those of each one's second byte, and so on.
    records: Vec<Record>,
}

impl<'a> Shared<'a> {
    pub fn new(kernel: &'a Kernel, dynamic_bytes: usize) -> Self {
        let dynamic = kernel.dynamic_shared_start()..kernel.dynamic_shared_start() + dynamic_bytes;
        let mut granules = vec![Granule::default(); dynamic.end.div_ceil(GRANULE)];
        for variable in kernel.shared.iter().chain([&dynamic]) {
            for start in variable.clone().step_by(GRANULE) {
                let valid = (variable.end - start).min(GRANULE) as u8;
                granules[start / GRANULE] = Granule { valid, step: GRANULE as u8 };
            }
        }
        let length = granules.len() * GRANULE;
        Self { lines: &kernel.lines, bytes: vec![0; length], granules, records: vec![[0; 3]; length] }
    }

    /// Checks and notes an access, and gives its bytes.
    #[inline(always)]
    pub fn touch<const N: usize>(
        &mut self,
        address: u64,
        touch: Touch,
        stamp: Stamp,
        times: Times,
    ) -> Result<&mut [u8; N]> {
        // The address may sit in a 32-bit register.
        let address = address as u32 as usize;
        let (granule, offset, count) = (address / GRANULE, address % GRANULE, self.granules.len());
        let Granule { valid, step } = self.granules.get(granule).copied().unwrap_or_default();
        if !address.is_multiple_of(N) || offset + N > valid.into() {
            return Err(misplaced(address, N));
        }
        if usize::from(step) > N {
            self.split(granule, N);
        }
        let (step, mut at) = (N.min(step.into()), offset);
        while at < offset + N {
            let record = &mut self.records[at * count + granule];
            let [write, read, atomic] = [Stamp(record[0]), Stamp(record[1]), Stamp(record[2])];
            let written = write.time() >= times.block;
            let sound = match touch {
                Touch::Read => written && !atomic.races_with(stamp, times),
                Touch::Atomic => written && !read.races_with(stamp, times),
                _ => !read.races_with(stamp, times) && !atomic.races_with(stamp, times),
            };
            if !sound || write.races_with(stamp, times) || written && write.0 & Stamp::IN_FLIGHT != 0 {
                let record = *record;
                return Err(self.explain(granule * GRANULE + at, record, touch, stamp, times));
            }
            match touch {
                Touch::Write => record[0] = stamp.0,
                Touch::StartCopy => record[0] = stamp.0 | Stamp::IN_FLIGHT,
                Touch::Read => record[1] = read.and(stamp, times).0,
                Touch::Atomic => record[2] = atomic.and(stamp, times).0,
            }
            at += step;
        }
        // A write follows every earlier use, and so stands for them all.
        if N == GRANULE && matches!(touch, Touch::Write | Touch::StartCopy) {
            self.granules[granule].step = GRANULE as u8;
        }
        Ok(self.bytes[address..].first_chunk_mut().expect("the granule exists"))
    }

    /// Notes that a thread has waited for its `cp.async`. Only what follows this is ordered after the write.
    #[inline]
    pub fn finish_copy(&mut self, address: usize, length: usize, stamp: Stamp) {
        let (granule, offset, count) = (address / GRANULE, address % GRANULE, self.granules.len());
        for at in (offset..offset + length).step_by(self.granules[granule].step.into()) {
            self.records[at * count + granule][0] = stamp.0;
        }
    }

    fn split(&mut self, granule: usize, step: usize) {
        let (count, old) = (self.granules.len(), usize::from(self.granules[granule].step));
        for at in (0..GRANULE).step_by(step) {
            self.records[at * count + granule] = self.records[at / old * old * count + granule];
        }
        self.granules[granule].step = step as u8;
    }

    #[cold]
    fn explain(&self, address: usize, record: Record, touch: Touch, stamp: Stamp, times: Times) -> Fault {
        let [write, read, atomic] = record.map(Stamp);
        let verb = match touch {
            Touch::Read => "reads",
            Touch::Atomic => "atomically updates",
            Touch::Write | Touch::StartCopy => "writes",
        };
        let by = |other: Stamp| {
            format!(
                "thread {} at line {}",
                other.0 & Stamp::THREAD,
                self.lines[other.0 as u32 as usize >> 12]
            )
        };
        let access = format!("it {verb} shared memory at {address:#x}");
        let written = write.time() >= times.block;
        if written && write.0 & Stamp::IN_FLIGHT != 0 {
            return found!(ThreadRace, "{access} before the wait for the cp.async of {}", by(write));
        }
        let others = [
            (write, Touch::StartCopy, "written"),
            (read, Touch::Read, "read"),
            (atomic, Touch::Atomic, "updated"),
        ];
        let conflicts = |kind| kind != touch || kind == Touch::StartCopy;
        match others.into_iter().find(|&(other, kind, _)| conflicts(kind) && other.races_with(stamp, times)) {
            Some((other, _, use_)) => {
                found!(ThreadRace, "{access}, {use_} by {}, with no barrier between", by(other))
            }
            None => found!(Unwritten, "{access}, which no thread has yet written"),
        }
    }
}

#[cold]
fn misplaced(address: usize, length: usize) -> Fault {
    match address.is_multiple_of(length) {
        true => found!(Overrun, "{length} bytes at {address:#x} of shared memory are outside any variable"),
        false => found!(Misaligned, "it uses {length} bytes at {address:#x} of shared memory"),
    }
}
