//! Runs one thread until it exits or has to wait for others.

use super::hazards::{Access, Hazards};
use super::{Kernel, Op, Place, Space};
use crate::finding::{Result, found};
use crate::gpu::{Memory, Use};

/// More branches than any test's thread takes between two barriers.
const ENDLESS: u32 = 1 << 28;

/// The state of a byte of shared memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    Outside,
    Unwritten,
    Written,
}

/// The memory that the threads of a block have in common.
pub(super) struct Surroundings<'a> {
    pub global: &'a mut Memory,
    pub parameters: &'a [u8],
    pub shared: Vec<u8>,
    pub marks: Vec<Mark>,
    pub hazards: Hazards<'a>,
}

pub(super) struct Thread {
    /// Its place in the block.
    pub index: u16,
    /// The next op; for a waiting thread, the one that it waits at.
    pub pc: usize,
    /// Changes at each `bar.warp.sync`.
    pub warp_phase: u32,
    pub registers: Vec<u64>,
    pub local: Vec<u8>,
}

impl Thread {
    /// Returns whether the thread has exited.
    pub fn run(&mut self, kernel: &Kernel, around: &mut Surroundings<'_>) -> Result<bool> {
        let mut branches = 0;
        loop {
            self.compute(&kernel.ops, &mut branches);
            match kernel.ops[self.pc] {
                Op::Load { place, kind, signed, to } => {
                    let bytes = self.load(place, kind, around)?;
                    let bits = u32::from(place.width) * 8;
                    for (index, &to) in (1..).zip(&to[..place.count.into()]) {
                        let raised = ((bytes >> ((index - 1) * bits)) as u64) << (64 - bits);
                        let value = if signed {
                            (raised as i64 >> (64 - bits)) as u64
                        } else {
                            raised >> (64 - bits)
                        };
                        self.registers[to as usize] = value;
                    }
                }
                Op::Store { place, from } => {
                    let bits = u32::from(place.width) * 8;
                    let elements = from[..place.count.into()].iter().rev();
                    let elements =
                        elements.map(|&from| self.registers[from as usize] & u64::MAX >> (64 - bits));
                    let bytes = elements.fold(0, |bytes, element| bytes << bits | u128::from(element));
                    self.store(place, Use::Write, bytes, around)?;
                }
                Op::Atomic { place, function, to, from } => {
                    let old = self.load(place, Use::Atomic, around)? as u64;
                    let [b, c] = from.map(|from| self.registers[from as usize]);
                    self.store(place, Use::Atomic, function(old, b, c).into(), around)?;
                    self.registers[to as usize] = old;
                }
                Op::Fence => around.hazards.fence(),
                Op::Barrier { .. } | Op::Warp { .. } => return Ok(false),
                Op::Exit => return Ok(true),
                Op::Trap => return Err(found!(Trap, "the kernel gave up")),
                Op::Compute { .. } | Op::Branch { .. } => {
                    return Err(found!(Deadlock, "the loop does not end"));
                }
            }
            self.pc += 1;
        }
    }

    /// The hot loop: runs ops for as long as they need only registers.
    #[inline]
    fn compute(&mut self, ops: &[Op], branches: &mut u32) {
        let (registers, mut pc) = (self.registers.as_mut_slice(), self.pc);
        loop {
            match ops[pc] {
                Op::Compute { function, to, from: [a, b, c] } => {
                    registers[to as usize] =
                        function(registers[a as usize], registers[b as usize], registers[c as usize]);
                    pc += 1;
                }
                Op::Branch { predicate, when, target } if *branches < ENDLESS => {
                    *branches += 1;
                    pc = if (registers[predicate as usize] & 1 == 1) == when {
                        target as usize
                    } else {
                        pc + 1
                    };
                }
                _ => break,
            }
        }
        self.pc = pc;
    }

    /// Checks and logs an access, and gives its space and its addresses there.
    #[inline]
    fn resolve(
        &self,
        place: Place,
        kind: Use,
        hazards: &mut Hazards<'_>,
    ) -> Result<(Space, std::ops::Range<usize>)> {
        let address = self.registers[place.base as usize].wrapping_add_signed(place.offset);
        let space = if place.space == Space::Generic { Space::of_generic(address) } else { place.space };
        // Addresses in the windowed spaces may sit in 32-bit registers.
        let address = if space == Space::Global { address } else { address & 0xFFFF_FFFF };
        let length = place.width * place.count;
        if address & (u64::from(length) - 1) != 0 {
            return Err(found!(Misaligned, "it {} {length} bytes at {address:#x} ({space:?})", kind.verb()));
        }
        if matches!(space, Space::Global | Space::Shared) {
            let (thread, warp_phase, pc) = (self.index, self.warp_phase, self.pc as u32);
            hazards.log(kind, Access { address: space.window() + address, length, thread, warp_phase, pc });
        }
        Ok((space, address as usize..(address as usize).saturating_add(length.into())))
    }

    #[inline]
    fn load(&self, place: Place, kind: Use, around: &mut Surroundings<'_>) -> Result<u128> {
        let (space, range) = self.resolve(place, kind, &mut around.hazards)?;
        let bytes = match space {
            Space::Shared => match around
                .marks
                .get(range.clone())
                .filter(|marks| !marks.contains(&Mark::Outside))
            {
                Some(marks) if marks.contains(&Mark::Unwritten) => {
                    return Err(found!(Unwritten, "no thread has yet written shared memory at {range:?}"));
                }
                marks => marks.map(|_| &around.shared[range.clone()]),
            },
            Space::Local => self.local.get(range.clone()),
            Space::Param => around.parameters.get(range.clone()),
            _ => Some(around.global.load(range.start as u64, usize::from(place.width * place.count))?),
        };
        let bytes =
            bytes.ok_or_else(|| found!(Overrun, "it reads {range:?} ({space:?}), outside any variable"))?;
        Ok(match *bytes {
            [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
            _ => {
                let mut padded = [0; 16];
                padded[..bytes.len()].copy_from_slice(bytes);
                u128::from_le_bytes(padded)
            }
        })
    }

    #[inline]
    fn store(&mut self, place: Place, kind: Use, value: u128, around: &mut Surroundings<'_>) -> Result {
        let (space, range) = self.resolve(place, kind, &mut around.hazards)?;
        let bytes = match space {
            Space::Shared => {
                around.marks.get_mut(range.clone()).filter(|marks| !marks.contains(&Mark::Outside)).map(
                    |marks| {
                        marks.fill(Mark::Written);
                        &mut around.shared[range.clone()]
                    },
                )
            }
            Space::Local => self.local.get_mut(range.clone()),
            Space::Param => None,
            _ => Some(around.global.store(range.start as u64, usize::from(place.width * place.count))?),
        };
        let bytes = bytes.ok_or_else(|| {
            found!(Overrun, "it writes {range:?} ({space:?}), outside any writable variable")
        })?;
        bytes.copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
        Ok(())
    }
}
