//! Runs one warp until all of its lanes have exited or wait for other warps.
//!
//! Lanes that branch apart form groups. The group at the earliest op runs first, so groups meet again where
//! their paths do.

use super::Surroundings;
use super::copies::Copies;
use crate::finding::{Fault, Result, found};
use crate::ptx::lanes::{Lanes, Mask};
use crate::ptx::{Action, Kernel, Register, WARP, ZERO};
use crate::simd::vectorised;

/// More branches than any test's warp takes between two barriers.
const ENDLESS: u32 = 1 << 28;

/// Lanes that are at the same op.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub pc: usize,
    pub lanes: Mask,
}

pub(super) struct Warp {
    /// The index of lane 0 in the block.
    pub first_thread: usize,
    /// The lanes that have not exited.
    pub live: Mask,
    pub registers: Vec<Lanes>,
    /// The local memory of each lane in turn.
    pub local: Vec<u8>,
    pub copies: Copies,
    /// Latest op first.
    runnable: Vec<Group>,
    /// Groups at an op that needs other threads.
    pub waiting: Vec<Group>,
    branches: u32,
}

/// Adds `group` to `groups`, which are ordered latest op first.
fn merge(groups: &mut Vec<Group>, group: Group) {
    match groups.binary_search_by(|other| group.pc.cmp(&other.pc)) {
        Ok(at) => groups[at].lanes |= group.lanes,
        Err(at) => groups.insert(at, group),
    }
}

impl Warp {
    pub fn new(kernel: &Kernel) -> Self {
        Self {
            first_thread: 0,
            live: 0,
            registers: kernel.registers.iter().map(|&value| Lanes::splat(value)).collect(),
            local: vec![0xFF; kernel.local_bytes * WARP],
            copies: Copies::default(),
            runnable: Vec::new(),
            waiting: Vec::new(),
            branches: 0,
        }
    }

    pub fn restart(&mut self, first_thread: usize, lanes: Mask) {
        (self.first_thread, self.live) = (first_thread, lanes);
        self.copies.clear();
        self.schedule(Group { pc: 0, lanes });
    }

    #[inline(always)]
    pub fn get(&self, register: Register) -> &Lanes {
        &self.registers[register as usize]
    }

    #[inline(always)]
    pub fn set(&mut self, register: Register, lanes: Mask, values: &Lanes) {
        self.registers[register as usize].assign(lanes, values);
    }

    /// Says in which thread a fault happened.
    #[cold]
    pub fn blame(&self, lane: usize, fault: Fault) -> Fault {
        fault.within(format!("thread {}", self.first_thread + lane))
    }

    pub fn schedule(&mut self, group: Group) {
        merge(&mut self.runnable, group);
    }

    pub fn run(&mut self, around: &mut Surroundings<'_>) -> Result {
        self.branches = 0;
        loop {
            while let Some(mut group) = self.runnable.pop() {
                vectorised(
                    #[inline(always)]
                    || self.advance(&mut group, around),
                )
                .map_err(|fault| fault.within(format!("line {}", around.kernel.lines[group.pc])))?;
            }
            self.meet(around)?;
            if self.runnable.is_empty() {
                return Ok(());
            }
        }
    }

    /// Runs `group` until it divides, catches up with another, waits or exits.
    #[inline(always)]
    fn advance(&mut self, group: &mut Group, around: &mut Surroundings<'_>) -> Result {
        let (ops, lanes) = (around.kernel.ops.as_slice(), group.lanes);
        let next_group = self.runnable.last().map_or(usize::MAX, |next| next.pc);
        let mut results = Lanes::default();
        while group.pc < next_group {
            let op = &ops[group.pc];
            match op.action {
                // Most ops can write their register directly.
                Action::Compute(function)
                    if lanes == Mask::MAX && op.from[..3].iter().all(|&from| from != op.to[0]) =>
                {
                    let (below, rest) = self.registers.split_at_mut(op.to[0] as usize);
                    let (to, above) = rest.split_first_mut().expect("the register exists");
                    let source = |index: usize| {
                        let from = op.from[index] as usize;
                        below.get(from).unwrap_or_else(|| &above[from - below.len() - 1])
                    };
                    function.all(to, [source(0), source(1), source(2)]);
                }
                Action::Compute(function) => {
                    function.all(
                        &mut results,
                        [self.get(op.from[0]), self.get(op.from[1]), self.get(op.from[2])],
                    );
                    self.set(op.to[0], lanes, &results);
                }
                Action::Branch { when, target } => {
                    let holds =
                        if op.from[0] == ZERO { 0 } else { self.get(op.from[0]).mask(|p| p & 1 == 1) };
                    let taken = lanes & if when { holds } else { !holds };
                    if taken != 0 {
                        self.branches += 1;
                        if self.branches > ENDLESS {
                            return Err(found!(Deadlock, "the loop does not end"));
                        }
                        if taken == lanes {
                            group.pc = target as usize;
                            continue;
                        }
                        self.schedule(Group { pc: target as usize, lanes: taken });
                        self.schedule(Group { pc: group.pc + 1, lanes: lanes & !taken });
                        return Ok(());
                    }
                }
                Action::Load { place, kind, signed } => self.load(op, place, kind, signed, *group, around)?,
                Action::Store(place) => self.store(op, place, *group, around)?,
                Action::Atomic(place, function) => self.atomic(op, place, function, *group, around)?,
                Action::CopyAsync(place) => self.copy_async(op, place, *group, around)?,
                Action::CommitCopies => self.copies.commit(lanes),
                Action::AwaitCopies { pending } => self.await_copies(pending, lanes, around),
                Action::ActiveMask => self.set(op.to[0], lanes, &Lanes::splat(lanes.into())),
                Action::Fence => around.hazards.fence(),
                Action::Matrix(matrix) if lanes == Mask::MAX => self.matrix(op, matrix, group.pc, around)?,
                Action::Matrix(_) | Action::Exchange(_) | Action::Barrier(_) => {
                    merge(&mut self.waiting, *group);
                    return Ok(());
                }
                Action::Trap => {
                    let fault = found!(Trap, "the kernel gave up");
                    return Err(self.blame(lanes.trailing_zeros() as usize, fault));
                }
                Action::Exit => {
                    self.live &= !lanes;
                    return Ok(());
                }
            }
            group.pc += 1;
        }
        self.schedule(*group);
        Ok(())
    }
}
