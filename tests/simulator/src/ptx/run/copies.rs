//! `cp.async`. The bytes move at once, but any use of them before their thread has waited is a race.

use super::Surroundings;
use super::access::{Data, Transfer, sized};
use super::shared::{Stamp, Touch};
use super::warp::{Group, Warp};
use crate::finding::{Result, found};
use crate::gpu::Use;
use crate::ptx::lanes::{Lanes, Mask, each};
use crate::ptx::{Op, Place, Space, WARP};

struct InFlight {
    address: u32,
    length: u8,
    lane: u8,
    /// How many groups its lane had committed before it.
    group: u32,
    pc: u32,
}

#[derive(Default)]
pub(super) struct Copies {
    in_flight: Vec<InFlight>,
    committed: [u32; WARP],
}

impl Copies {
    pub fn clear(&mut self) {
        self.in_flight.clear();
        self.committed = [0; WARP];
    }

    pub fn commit(&mut self, lanes: Mask) {
        each(lanes).for_each(|lane| self.committed[lane] += 1);
    }
}

impl Warp {
    pub(super) fn copy_async(
        &mut self,
        op: &Op,
        place: Place,
        group: Group,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let (addresses, sizes, length) = (&{ *self.get(op.from[1]) }, *self.get(op.from[2]), place.length());
        let (whole, none) =
            (sizes.mask(|size| size as u32 == length as u32), sizes.mask(|size| size as u32 == 0));
        let transfer = |lanes| {
            let group = Group { lanes: group.lanes & lanes, ..group };
            Transfer { group, space: Space::Global, addresses, kind: Use::Read, stores: false }
        };
        let mut data = Data::default();
        self.transfer(transfer(whole), length, &mut data, around)?;
        for lane in each(group.lanes & !whole & !none) {
            let (size, alone) = (sizes[lane] as u32 as usize, transfer(1 << lane));
            if size > length {
                return Err(self.blame(lane, found!(Misuse, "a cp.async of {length} bytes reads {size}")));
            }
            if !addresses[lane].is_multiple_of(length as u64) {
                return Err(self.misaligned(&alone, lane, length));
            }
            data.put(
                lane,
                around.global.load(addresses[lane], size).map_err(|fault| self.blame(lane, fault))?,
            );
            around.hazards.log(Use::Read, addresses, size, alone.group, self.first_thread, around.times.now);
        }
        let targets = self.addresses(op, place);
        sized!(length, self.start_copies(&targets, &data, group, around))
    }

    fn start_copies<const N: usize>(
        &mut self,
        targets: &Lanes,
        data: &Data,
        Group { pc, lanes }: Group,
        around: &mut Surroundings<'_>,
    ) -> Result {
        for lane in each(lanes) {
            let stamp = Stamp::new(around.times, pc, self.first_thread + lane);
            let bytes = around.shared.touch::<N>(targets[lane], Touch::StartCopy, stamp, around.times);
            data.get(lane, bytes.map_err(|fault| self.blame(lane, fault))?);
            self.copies.in_flight.push(InFlight {
                address: targets[lane] as u32,
                length: N as u8,
                lane: lane as u8,
                group: self.copies.committed[lane],
                pc: pc as u32,
            });
        }
        Ok(())
    }

    pub(super) fn await_copies(&mut self, pending: u32, lanes: Mask, around: &mut Surroundings<'_>) {
        let Copies { in_flight, committed } = &mut self.copies;
        in_flight.retain(|copy| {
            let lane = usize::from(copy.lane);
            let done = lanes >> lane & 1 == 1 && committed[lane] - copy.group > pending;
            if done {
                let stamp = Stamp::new(around.times, copy.pc as usize, self.first_thread + lane);
                around.shared.finish_copy(copy.address as usize, copy.length.into(), stamp);
            }
            !done
        });
    }
}
