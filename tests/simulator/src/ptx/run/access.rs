//! Loads, stores and atomics of a warp, in any state space.

use super::Surroundings;
use super::shared::{Stamp, Touch};
use super::warp::{Group, Warp};
use crate::finding::{Fault, Result, found};
use crate::gpu::Use;
use crate::ptx::lanes::{Function, Lanes, each};
use crate::ptx::{Op, Place, Space, WARP};
use crate::simd::vectorised;

/// Up to 16 bytes for each lane: the first eight, and the rest.
#[derive(Default)]
pub(super) struct Data([Lanes; 2]);

impl Data {
    #[inline(always)]
    pub fn put(&mut self, lane: usize, bytes: &[u8]) {
        for (half, bytes) in self.0.iter_mut().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            half[lane] = u64::from_le_bytes(padded);
        }
    }

    #[inline(always)]
    pub fn get(&self, lane: usize, bytes: &mut [u8]) {
        for (half, bytes) in self.0.iter().zip(bytes.chunks_mut(8)) {
            bytes.copy_from_slice(&half[lane].to_le_bytes()[..bytes.len()]);
        }
    }
}

/// One op's accesses.
pub(super) struct Transfer<'a> {
    pub group: Group,
    pub space: Space,
    pub addresses: &'a Lanes,
    pub kind: Use,
    /// Whether the bytes go to memory. An atomic update is a transfer each way.
    pub stores: bool,
}

/// Calls the method for accesses of a constant length, whose loops then copy with single instructions.
macro_rules! sized {
    ($length:expr, $this:ident.$method:ident($($argument:expr),*)) => {
        match $length {
            1 => $this.$method::<1>($($argument),*),
            2 => $this.$method::<2>($($argument),*),
            4 => $this.$method::<4>($($argument),*),
            8 => $this.$method::<8>($($argument),*),
            _ => $this.$method::<16>($($argument),*),
        }
    };
}
pub(super) use sized;

impl Warp {
    #[inline(always)]
    pub(super) fn addresses(&self, op: &Op, place: Place) -> Lanes {
        let base = self.get(op.from[0]);
        Lanes::from_fn(|lane| base[lane].wrapping_add_signed(place.offset.into()))
    }

    #[inline(always)]
    pub(super) fn load(
        &mut self,
        op: &Op,
        place: Place,
        kind: Use,
        signed: bool,
        group: Group,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let (addresses, mut data) = (&self.addresses(op, place), Data::default());
        let mut transfer = Transfer { group, space: place.space, addresses, kind, stores: false };
        // Parameters, shapes and tables of jobs are read by all lanes at once. Two of those stand for the rest,
        // since a write by any lane races with one of the two.
        let (first, others) = (group.lanes.trailing_zeros() as usize % WARP, group.lanes & (group.lanes - 1));
        let uniform = matches!(place.space, Space::Param | Space::Global | Space::Shared)
            && addresses.mask(|address| address != addresses[first]) & others == 0;
        if uniform {
            transfer.group.lanes &= !(others & others.wrapping_sub(1));
        }
        self.transfer(transfer, place.length(), &mut data, around)?;
        if uniform {
            data.0 = [Lanes::splat(data.0[0][first]), Lanes::splat(data.0[1][first])];
        }
        let bits = usize::from(place.width) * 8;
        let (kept, sign) = (u64::MAX >> (64 - bits), u64::from(signed) << (bits - 1));
        for (index, &to) in op.to.iter().enumerate().take(place.count.into()) {
            let (half, shift) = (&data.0[index * bits / 64], index * bits % 64);
            let values = Lanes::from_fn(|lane| (half[lane] >> shift & kept ^ sign).wrapping_sub(sign));
            self.set(to, group.lanes, &values);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn store(
        &mut self,
        op: &Op,
        place: Place,
        group: Group,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let (addresses, mut data) = (&self.addresses(op, place), Data::default());
        let bits = usize::from(place.width) * 8;
        let kept = u64::MAX >> (64 - bits);
        for (index, &from) in op.from[1..].iter().enumerate().take(place.count.into()) {
            let (half, shift, values) = (&mut data.0[index * bits / 64], index * bits % 64, self.get(from));
            *half = Lanes::from_fn(|lane| half[lane] | (values[lane] & kept) << shift);
        }
        let transfer = Transfer { group, space: place.space, addresses, kind: Use::Write, stores: true };
        self.transfer(transfer, place.length(), &mut data, around)
    }

    pub(super) fn atomic(
        &mut self,
        op: &Op,
        place: Place,
        function: Function,
        group: Group,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let (addresses, mut data) = (&self.addresses(op, place), Data::default());
        for lane in each(group.lanes) {
            let group = Group { lanes: 1 << lane, ..group };
            let transfer =
                |stores| Transfer { group, space: place.space, addresses, kind: Use::Atomic, stores };
            self.transfer(transfer(false), place.length(), &mut data, around)?;
            let old = data.0[0][lane];
            data.0[0][lane] = function.one(old, self.get(op.from[1])[lane], self.get(op.from[2])[lane]);
            self.transfer(transfer(true), place.length(), &mut data, around)?;
            self.registers[op.to[0] as usize][lane] = old;
        }
        Ok(())
    }

    /// Moves `length` bytes for each lane between `data` and memory.
    #[inline(never)]
    pub(super) fn transfer(
        &mut self,
        mut transfer: Transfer<'_>,
        length: usize,
        data: &mut Data,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let (generic, mut rest) = (transfer.space == Space::Generic, transfer.group.lanes);
        while let Some(first) = each(rest).next() {
            if generic {
                let address = transfer.addresses[first];
                transfer.space = Space::of_generic(address);
                transfer.group.lanes = rest & transfer.addresses.mask(|other| other >> 32 == address >> 32);
            }
            rest &= !transfer.group.lanes;
            match transfer.space {
                Space::Shared => sized!(length, self.shared(&transfer, data, around)),
                Space::Local | Space::Param => sized!(length, self.private(&transfer, data, around)),
                _ => sized!(length, self.global(&transfer, data, around)),
            }?;
        }
        Ok(())
    }

    fn global<const N: usize>(
        &self,
        transfer: &Transfer<'_>,
        data: &mut Data,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let Transfer { group, addresses, kind, stores, .. } = *transfer;
        let misaligned = vectorised(|| addresses.mask(|address| !address.is_multiple_of(N as u64)));
        if let Some(lane) = each(group.lanes & misaligned).next() {
            return Err(self.misaligned(transfer, lane, N));
        }
        // Nearly always, all lanes use one device allocation, and use it soundly.
        let mut others = 0;
        let (start, bytes, written) =
            around.global.window(addresses[group.lanes.trailing_zeros() as usize % WARP]);
        let (bytes, written) = (bytes.as_chunks_mut::<N>().0, written.as_chunks_mut::<N>().0);
        for lane in each(group.lanes) {
            let at = addresses[lane].wrapping_sub(start) as usize / N;
            match (bytes.get_mut(at), written.get_mut(at)) {
                (Some(bytes), Some(written)) if stores => {
                    *written = [1; N];
                    data.get(lane, bytes);
                }
                (Some(bytes), Some(written)) if *written == [1; N] => data.put(lane, bytes),
                _ => others |= 1 << lane,
            }
        }
        for lane in each(others) {
            let moved = match stores {
                true => around.global.store(addresses[lane], N).map(|bytes| data.get(lane, bytes)),
                false => around.global.load(addresses[lane], N).map(|bytes| data.put(lane, bytes)),
            };
            moved.map_err(|fault| self.blame(lane, fault))?;
        }
        around.hazards.log(kind, addresses, N, group, self.first_thread, around.times.now);
        Ok(())
    }

    fn shared<const N: usize>(
        &self,
        transfer: &Transfer<'_>,
        data: &mut Data,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let Transfer { group, addresses, kind, stores, .. } = *transfer;
        let touch = match kind {
            Use::Write => Touch::Write,
            Use::Atomic => Touch::Atomic,
            Use::Read | Use::CachedRead => Touch::Read,
        };
        for lane in each(group.lanes) {
            let stamp = Stamp::new(around.times, group.pc, self.first_thread + lane);
            let bytes = around.shared.touch::<N>(addresses[lane], touch, stamp, around.times);
            let bytes = bytes.map_err(|fault| self.blame(lane, fault))?;
            if stores { data.get(lane, bytes) } else { data.put(lane, bytes) }
        }
        Ok(())
    }

    /// Local memory and parameters, over which threads cannot race.
    fn private<const N: usize>(
        &mut self,
        transfer: &Transfer<'_>,
        data: &mut Data,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let Transfer { group, space, addresses, kind, stores } = *transfer;
        let own = around.kernel.local_bytes;
        let size = if space == Space::Local { own } else { usize::from(!stores) * around.parameters.len() };
        for lane in each(group.lanes) {
            // The address may sit in a 32-bit register.
            let at = addresses[lane] as u32 as usize;
            if !at.is_multiple_of(N) {
                return Err(self.misaligned(transfer, lane, N));
            }
            if at + N > size {
                let fault =
                    found!(Overrun, "it {} {N} bytes at {at:#x} ({space:?}), in no variable", kind.verb());
                return Err(self.blame(lane, fault));
            }
            match space {
                Space::Local if stores => data.get(lane, &mut self.local[lane * own + at..][..N]),
                Space::Local => data.put(lane, &self.local[lane * own + at..][..N]),
                _ => data.put(lane, &around.parameters[at..][..N]),
            }
        }
        Ok(())
    }

    #[cold]
    pub(super) fn misaligned(&self, transfer: &Transfer<'_>, lane: usize, length: usize) -> Fault {
        let (verb, address, space) = (transfer.kind.verb(), transfer.addresses[lane], transfer.space);
        self.blame(lane, found!(Misaligned, "it {verb} {length} bytes at {address:#x} ({space:?})"))
    }
}
