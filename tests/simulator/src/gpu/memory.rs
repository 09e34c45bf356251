//! Device and pinned allocations, and the checks on every access to them.
//!
//! A device address holds its allocation's index, and is never reused. It is no valid host address, so
//! the host crashes if it follows one, as it would on a real machine.

use std::collections::BTreeMap;
use std::ops::Range;

use super::clock::{Actor, Clock, Stamp};
use super::footprint::Footprint;
use super::history::{History, Use};
use super::pinned::Pinned;
use crate::finding::{Fault, Result, found};

const DEVICE_ADDRESSES: Range<u64> = 1 << 62..1 << 63;
const INDEX_SHIFT: u32 = 38;
/// What the driver promises, and no more.
const ALIGNMENT: u64 = 256;

/// Bytes, and for each whether anything has written it. Copies between GPUs' buffers carry that along,
/// so padding may travel as long as nothing looks at it.
#[derive(Clone, Default)]
pub(crate) struct Contents {
    pub bytes: Vec<u8>,
    pub written: Vec<u8>,
}

impl From<Vec<u8>> for Contents {
    fn from(bytes: Vec<u8>) -> Self {
        Self { written: vec![1; bytes.len()], bytes }
    }
}

/// The call that made an allocation, which decides how it is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Plain,
    StreamOrdered,
    Module,
    Pinned,
    Registered,
}

enum Storage {
    Device(Contents),
    Host(Pinned),
    Freed,
}

struct Allocation {
    addresses: Range<u64>,
    gpu: usize,
    origin: Origin,
    /// Whether the program has asked to free it; a stream may still have to get there.
    released: bool,
    storage: Storage,
}

impl Allocation {
    fn describe(&self, address: u64) -> String {
        let Range { start, end } = self.addresses;
        let side = if DEVICE_ADDRESSES.contains(&start) { "device" } else { "pinned" };
        format!(
            "offset {} of the {}-byte {side} allocation {start:#x}",
            address.wrapping_sub(start) as i64,
            end - start
        )
    }

    fn on_device(&self) -> bool {
        matches!(self.storage, Storage::Device(_))
    }

    /// Host memory has no marks, and counts as written.
    fn parts(&mut self, range: Range<usize>) -> (&mut [u8], &mut [u8]) {
        match &mut self.storage {
            Storage::Device(contents) => (&mut contents.bytes[range.clone()], &mut contents.written[range]),
            Storage::Host(pinned) => (pinned.bytes(range), &mut []),
            Storage::Freed => unreachable!("`locate` refuses freed memory"),
        }
    }
}

/// Pinned bytes as they were when a copy was issued. The host may not change them until it has waited.
struct Watch {
    address: u64,
    bytes: Vec<u8>,
    copy: Stamp,
}

#[derive(Default)]
pub(crate) struct Memory {
    allocations: Vec<Allocation>,
    /// Indices of pinned allocations, by address.
    pinned: BTreeMap<u64, usize>,
    used: BTreeMap<usize, u64>,
    history: History,
    watches: Vec<Watch>,
    /// Of device memory, by launches, copies and memsets.
    pub bytes_read: u64,
    pub bytes_written: u64,
}

impl Memory {
    pub fn used(&self, gpu: usize) -> u64 {
        self.used.get(&gpu).copied().unwrap_or(0)
    }

    pub fn allocate(&mut self, gpu: usize, length: usize, origin: Origin) -> u64 {
        let start = DEVICE_ADDRESSES.start + ((self.allocations.len() as u64) << INDEX_SHIFT) + ALIGNMENT;
        let storage = Storage::Device(Contents { bytes: vec![0; length], written: vec![0; length] });
        self.allocations.push(Allocation {
            addresses: start..start + length as u64,
            gpu,
            origin,
            released: false,
            storage,
        });
        *self.used.entry(gpu).or_default() += length as u64;
        start
    }

    pub fn adopt(&mut self, gpu: usize, pinned: Pinned) -> u64 {
        let addresses = pinned.addresses();
        let start = addresses.start;
        let origin = if pinned.is_owned() { Origin::Pinned } else { Origin::Registered };
        self.pinned.insert(start, self.allocations.len());
        self.allocations.push(Allocation {
            addresses,
            gpu,
            origin,
            released: false,
            storage: Storage::Host(pinned),
        });
        start
    }

    pub fn is_device(address: u64) -> bool {
        DEVICE_ADDRESSES.contains(&address)
    }

    /// Whether `address` is ordinary host memory, of which the driver knows nothing.
    pub fn is_pageable(&self, address: u64) -> bool {
        !Self::is_device(address) && self.index(address).is_none()
    }

    #[inline]
    fn index(&self, address: u64) -> Option<usize> {
        if Self::is_device(address) {
            let index = ((address - DEVICE_ADDRESSES.start) >> INDEX_SHIFT) as usize;
            return (index < self.allocations.len()).then_some(index);
        }
        let (_, &index) = self.pinned.range(..=address).next_back()?;
        self.allocations[index].addresses.contains(&address).then_some(index)
    }

    fn describe(&self, address: u64) -> String {
        self.index(address)
            .map_or_else(|| format!("{address:#x}"), |index| self.allocations[index].describe(address))
    }

    #[inline]
    fn locate(&mut self, address: u64, length: usize) -> Result<(&mut Allocation, Range<usize>)> {
        let Some(index) = self.index(address) else {
            return Err(found!(Overrun, "{address:#x} is in no device or pinned allocation"));
        };
        let allocation = &mut self.allocations[index];
        if matches!(allocation.storage, Storage::Freed) {
            return Err(found!(UseAfterFree, "{} is freed", allocation.describe(address)));
        }
        if address < allocation.addresses.start
            || address.saturating_add(length as u64) > allocation.addresses.end
        {
            return Err(found!(Overrun, "{length} bytes at {}", allocation.describe(address)));
        }
        let offset = (address - allocation.addresses.start) as usize;
        Ok((allocation, offset..offset + length))
    }

    /// Checks that the bytes exist now.
    pub fn check(&mut self, address: u64, length: usize) -> Result {
        if length == 0 { Ok(()) } else { self.locate(address, length).map(drop) }
    }

    /// Checks that a kernel on `gpu` can reach `address`, without peer access.
    pub fn check_reach(&self, address: u64, gpu: usize) -> Result {
        match self.index(address).map(|index| &self.allocations[index]) {
            Some(allocation) if allocation.on_device() && allocation.gpu != gpu => Err(found!(
                Misuse,
                "GPU {gpu} uses {}, which is on GPU {}",
                self.describe(address),
                allocation.gpu
            )),
            _ => Ok(()),
        }
    }

    /// Bytes whose values matter. The caller must [`record`](Self::record) the use.
    #[inline]
    pub fn load(&mut self, address: u64, length: usize) -> Result<&[u8]> {
        let (allocation, range) = self.locate(address, length)?;
        let written = allocation.parts(range.clone()).1;
        if written.contains(&0) {
            let gap = written.iter().take_while(|&&written| written != 0).count();
            return Err(found!(
                Unwritten,
                "nothing has yet written {}",
                allocation.describe(address + gap as u64)
            ));
        }
        Ok(allocation.parts(range).0)
    }

    /// Bytes of which the caller has [`load`](Self::load)ed all that matter.
    pub fn peek(&mut self, address: u64, length: usize) -> Result<&[u8]> {
        self.locate(address, length).map(|(allocation, range)| &*allocation.parts(range).0)
    }

    /// The start, the bytes and the marks of the live device allocation around `address`, or else no bytes.
    #[inline]
    pub fn window(&mut self, address: u64) -> (u64, &mut [u8], &mut [u8]) {
        match self.index(address).map(|index| &mut self.allocations[index]) {
            Some(Allocation { addresses, storage: Storage::Device(contents), .. }) => {
                (addresses.start, &mut contents.bytes, &mut contents.written)
            }
            _ => (0, &mut [], &mut []),
        }
    }

    /// Bytes to overwrite. The caller must [`record`](Self::record) the use afterwards.
    #[inline]
    pub fn store(&mut self, address: u64, length: usize) -> Result<&mut [u8]> {
        let (allocation, range) = self.locate(address, length)?;
        let (bytes, written) = allocation.parts(range);
        written.fill(1);
        Ok(bytes)
    }

    /// Reads bytes that are only passed on.
    pub fn read(&mut self, address: u64, length: usize, actor: &Actor) -> Result<Contents> {
        if length == 0 {
            return Ok(Contents::default());
        }
        let (allocation, range) = self.locate(address, length)?;
        let (bytes, written) = allocation.parts(range);
        let mut contents = Contents { bytes: bytes.to_vec(), written: written.to_vec() };
        contents.written.resize(length, 1);
        self.record(address..address + length as u64, Use::Read, actor)?;
        Ok(contents)
    }

    /// Reads bytes that must all have been written.
    pub fn read_written(&mut self, address: u64, length: usize, actor: &Actor) -> Result<Contents> {
        let contents = self.read(address, length, actor)?;
        if contents.written.contains(&0) {
            self.load(address, length)?;
        }
        Ok(contents)
    }

    pub fn write(&mut self, address: u64, contents: &Contents, actor: &Actor) -> Result {
        let length = contents.bytes.len();
        if length == 0 {
            return Ok(());
        }
        let (allocation, range) = self.locate(address, length)?;
        let (bytes, written) = allocation.parts(range);
        bytes.copy_from_slice(&contents.bytes);
        written.copy_from_slice(&contents.written[..written.len()]);
        self.record(address..address + length as u64, Use::Write, actor)
    }

    /// Notes a use, and fails if it races with an earlier one.
    pub fn record(&mut self, range: Range<u64>, kind: Use, actor: &Actor) -> Result {
        if let Some((address, earlier, stamp)) = self.history.unordered(&range, kind, &actor.clock) {
            let (place, verb, other) = (self.describe(address), kind.verb(), earlier.verb());
            return Err(found!(
                StreamRace,
                "it {verb} {place}, which {stamp} {other}; no event orders the two"
            ));
        }
        if kind.writes() && !Self::is_device(range.start) {
            self.update_watches(&range)?;
        }
        self.history.record(range, kind, actor);
        Ok(())
    }

    /// Notes and counts all that a launch used.
    pub fn record_launch(&mut self, used: &Footprint, actor: &Actor) -> Result {
        let reads = [Use::Read, Use::CachedRead];
        for kinds in [reads.as_slice(), &[Use::Write], &[Use::Atomic]] {
            for range in used.ranges(kinds) {
                let (start, length, kind) = (range.start, (range.end - range.start) as usize, kinds[0]);
                self.check_reach(start, actor.gpu)?;
                self.record(range, kind, actor)?;
                self.count_copy(
                    kind.writes().then_some(start),
                    (kind != Use::Write).then_some(start),
                    length,
                );
            }
        }
        Ok(())
    }

    /// Counts `length` bytes for each end that is on the device.
    pub fn count_copy(&mut self, to: Option<u64>, from: Option<u64>, length: usize) {
        self.bytes_written += if to.is_some_and(Self::is_device) { length as u64 } else { 0 };
        self.bytes_read += if from.is_some_and(Self::is_device) { length as u64 } else { 0 };
    }

    /// Starts to watch the bytes, if they are pinned, for writes by the host while `copy` is pending.
    pub fn watch(&mut self, address: u64, length: usize, copy: &Stamp) -> Result {
        if !Self::is_device(address) {
            let bytes = self.load(address, length)?.to_vec();
            self.watches.push(Watch { address, bytes, copy: copy.clone() });
        }
        Ok(())
    }

    /// Keeps a write by the GPU from being blamed on the host.
    fn update_watches(&mut self, range: &Range<u64>) -> Result {
        let mut watches = std::mem::take(&mut self.watches);
        for watch in &mut watches {
            let (start, end) =
                (range.start.max(watch.address), range.end.min(watch.address + watch.bytes.len() as u64));
            if start < end {
                let current = self.load(start, (end - start) as usize)?;
                watch.bytes[(start - watch.address) as usize..][..current.len()].copy_from_slice(current);
            }
        }
        self.watches = watches;
        Ok(())
    }

    /// Ends the watches of the copies that the host now knows to be done.
    pub fn end_watches(&mut self, host: &Clock) -> Result {
        let ended: Vec<Watch> = self.watches.extract_if(.., |watch| host.follows(&watch.copy)).collect();
        for Watch { address, bytes, copy } in ended {
            if let Some(at) =
                self.load(address, bytes.len())?.iter().zip(&bytes).position(|(now, then)| now != then)
            {
                let place = self.describe(address + at as u64);
                return Err(found!(HostRace, "the host changed {place} before it had waited for {copy}"));
            }
        }
        Ok(())
    }

    /// Accepts a request to free what a call in `origins` returned; [`free`](Self::free) carries it out.
    pub fn release(&mut self, address: u64, origins: &[Origin]) -> Result<Origin> {
        let allocation = self.index(address).map(|index| &mut self.allocations[index]);
        let Some(allocation) =
            allocation.filter(|it| it.addresses.start == address && origins.contains(&it.origin))
        else {
            return Err(found!(
                Misuse,
                "{address:#x} is not the start of an allocation that this call frees"
            ));
        };
        if std::mem::replace(&mut allocation.released, true) {
            return Err(found!(UseAfterFree, "{address:#x} is freed twice"));
        }
        if allocation.on_device() {
            *self.used.entry(allocation.gpu).or_default() -= allocation.addresses.end - address;
        }
        Ok(allocation.origin)
    }

    /// Frees an allocation, all of whose uses must come before `clock`.
    pub fn free(&mut self, address: u64, clock: &Clock) -> Result {
        let range = self.locate(address, 0)?.0.addresses.clone();
        let early = |place: String, user: &Stamp| -> Fault {
            found!(UseAfterFree, "it frees {place} without having waited for {user}, which uses it")
        };
        if let Some((at, _, stamp)) = self.history.unordered(&range, Use::Write, clock) {
            return Err(early(self.describe(at), stamp));
        }
        if let Some(watch) = self.watches.iter().find(|watch| range.contains(&watch.address)) {
            return Err(early(self.describe(watch.address), &watch.copy));
        }
        self.history.forget(&range);
        let allocation = self.locate(address, 0)?.0;
        allocation.storage = Storage::Freed;
        if allocation.origin == Origin::Registered {
            self.pinned.remove(&address);
        }
        Ok(())
    }

    /// Frees all that `gpu`'s context still owns.
    pub fn free_all(&mut self, gpu: usize, clock: &Clock) -> Result {
        let live = self.allocations.iter().filter(|allocation| allocation.gpu == gpu && !allocation.released);
        for (address, origin) in live.map(|it| (it.addresses.start, it.origin)).collect::<Vec<_>>() {
            self.release(address, &[origin])?;
            self.free(address, clock)?;
        }
        Ok(())
    }
}
