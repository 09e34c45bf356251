//! Runs a launch: block after block, and within a block each thread up to its next meeting with others.

use std::mem::discriminant;
use std::ops::Range;
use std::sync::Arc;

use super::hazards::Hazards;
use super::thread::{Mark, Surroundings, Thread};
use super::{Exchange, Kernel, Op, Register, SPECIAL, Shuffle, WARP};
use crate::finding::{Result, found};
use crate::gpu::{Memory, Use};

/// What a shuffle gets from a lane that takes no part.
const UNDEFINED: u64 = 0xFFFF_DEAD;

pub(crate) struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    pub parameters: Vec<u8>,
    /// Decides the order of blocks and threads.
    pub seed: u64,
}

/// A block's unfinished threads, by index.
type Threads = [Option<Thread>];

fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).product()
}

fn coordinates(index: u64, size: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / (x * y)]
}

/// `0..count`, from a random start in a random direction.
fn scrambled(count: u64, rng: &mut fastrand::Rng) -> impl Iterator<Item = u64> + use<> {
    let (start, backwards) = (rng.u64(..count), rng.bool());
    (0..count).map(move |step| (start + if backwards { count - step } else { step }) % count)
}

impl Launch {
    /// Runs the kernel, and returns the global memory that it used.
    pub fn run(&self, global: &mut Memory) -> Result<Vec<(Use, Range<u64>)>> {
        let dynamic = self.kernel.shared_end(16);
        let mut marks = vec![Mark::Outside; dynamic];
        self.kernel.shared.iter().for_each(|variable| marks[variable.clone()].fill(Mark::Unwritten));
        marks.resize(dynamic + self.dynamic_shared_bytes, Mark::Unwritten);
        let hazards = Hazards::new(&self.kernel.lines);
        let shared = vec![0; marks.len()];
        let mut around =
            Surroundings { global, parameters: &self.parameters, shared, marks: marks.clone(), hazards };
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let mut spare = Vec::new();
        for block in scrambled(volume(self.grid), &mut rng) {
            around.marks.copy_from_slice(&marks);
            self.run_block(block, &mut around, &mut spare, &mut rng)
                .map_err(|fault| fault.within(format!("block {block}")))?;
        }
        around.hazards.end_launch()
    }

    /// A thread at its first op. It takes over the registers of one that has exited, if it can.
    fn start(&self, block: [u64; 3], index: u64, spare: &mut Vec<Thread>) -> Thread {
        let mut thread = spare.pop().unwrap_or_else(|| {
            let mut registers = self.kernel.registers.clone();
            registers[self.kernel.dynamic_shared as usize] = self.kernel.shared_end(16) as u64;
            Thread { index: 0, pc: 0, warp_phase: 0, registers, local: vec![0xFF; self.kernel.local_bytes] }
        });
        (thread.index, thread.pc, thread.warp_phase) = (index as u16, 0, 0);
        let vectors =
            [coordinates(index, self.block), self.block.map(u64::from), block, self.grid.map(u64::from)];
        let (head, tail) = thread.registers[..SPECIAL.len()].split_at_mut(12);
        head.copy_from_slice(vectors.as_flattened());
        tail.copy_from_slice(&[index % WARP as u64, index / WARP as u64]);
        thread
    }

    fn run_block(
        &self,
        block: u64,
        around: &mut Surroundings<'_>,
        spare: &mut Vec<Thread>,
        rng: &mut fastrand::Rng,
    ) -> Result {
        let (kernel, count, block) = (&*self.kernel, volume(self.block), coordinates(block, self.grid));
        let mut threads: Vec<Option<Thread>> = (0..count).map(|_| None).collect();
        let mut runnable: Vec<usize> = scrambled(count, rng).map(|index| index as usize).collect();
        // Counts rounds, so that each `bar.warp.sync` can start a phase with a new number.
        for round in 1.. {
            for index in runnable.drain(..) {
                let mut thread =
                    threads[index].take().unwrap_or_else(|| self.start(block, index as u64, spare));
                let exited = thread.run(kernel, around);
                if exited.map_err(|fault| {
                    fault.within(format!("thread {index}, line {}", kernel.lines[thread.pc]))
                })? {
                    spare.push(thread);
                } else {
                    threads[index] = Some(thread);
                }
            }
            for warp in threads.chunks_mut(WARP) {
                meet_in_warp(kernel, warp, round, &mut runnable)?;
            }
            if runnable.is_empty() {
                around.hazards.end_phase()?;
                meet_in_block(kernel, &mut threads, &mut runnable)?;
            }
            if runnable.is_empty() {
                break;
            }
            rng.shuffle(&mut runnable);
        }
        around.hazards.end_block()
    }
}

impl Thread {
    fn get(&self, register: Register) -> u64 {
        self.registers[register as usize]
    }

    fn resume(&mut self, to: Register, value: u64, runnable: &mut Vec<usize>) {
        self.registers[to as usize] = value;
        self.pc += 1;
        runnable.push(self.index.into());
    }
}

/// Passes the barrier at which all threads that have not exited must now be.
fn meet_in_block(kernel: &Kernel, threads: &mut Threads, runnable: &mut Vec<usize>) -> Result {
    let Some(first) = threads.iter().flatten().next() else { return Ok(()) };
    let stray = threads.iter().flatten().find(|thread| thread.pc != first.pc);
    let (None, Op::Barrier { reduce, to, from }) = (stray, kernel.ops[first.pc]) else {
        let [one, other] = [first, stray.unwrap_or(first)]
            .map(|it| format!("thread {} waits at line {}", it.index, kernel.lines[it.pc]));
        return Err(found!(Deadlock, "{one}, and {other}"));
    };
    let result = threads.iter().flatten().map(|thread| thread.get(from)).reduce(|a, b| reduce(a, b, 0));
    threads.iter_mut().flatten().for_each(|thread| thread.resume(to, result.unwrap_or(0), runnable));
    Ok(())
}

/// Carries out each exchange at which all of its members that have not exited have arrived.
fn meet_in_warp(kernel: &Kernel, warp: &mut Threads, round: u32, runnable: &mut Vec<usize>) -> Result {
    let meeting = |thread: &Thread| match kernel.ops[thread.pc] {
        Op::Warp { exchange, members, from, .. } => {
            Some(((discriminant(&exchange), thread.get(members) as u32), thread.get(from)))
        }
        _ => None,
    };
    // Taken before any lane moves on to its next op.
    let arrivals: Vec<_> = warp.iter().map(|thread| thread.as_ref().map(meeting)).collect();
    let mut seen = 0;
    for (lane, arrival) in arrivals.iter().enumerate() {
        let Some(Some((key @ (_, members), _))) = *arrival else { continue };
        if members >> lane & 1 == 0 {
            return Err(found!(Misuse, "lane {lane} is not in its own member mask, {members:#x}"));
        }
        if seen >> lane & 1 == 1 {
            continue;
        }
        let mut values = [None; WARP];
        let mut complete = true;
        for (other, arrival) in arrivals.iter().enumerate().filter(|(other, _)| members >> other & 1 == 1) {
            match *arrival {
                Some(Some((theirs, value))) if theirs == key => {
                    (values[other], seen) = (Some(value), seen | 1u32 << other)
                }
                Some(_) => complete = false,
                None => {}
            }
        }
        for (lane, thread) in
            warp.iter_mut().enumerate().filter(|(lane, _)| complete && values[*lane].is_some())
        {
            thread.iter_mut().for_each(|thread| exchange(kernel, thread, lane, &values, round, runnable));
        }
    }
    Ok(())
}

fn exchange(
    kernel: &Kernel,
    thread: &mut Thread,
    lane: usize,
    values: &[Option<u64>; WARP],
    round: u32,
    runnable: &mut Vec<usize>,
) {
    let Op::Warp { exchange, to, .. } = kernel.ops[thread.pc] else { unreachable!("the thread has arrived") };
    let result = match exchange {
        Exchange::Sync => {
            thread.warp_phase = round;
            0
        }
        Exchange::Ballot => values.iter().rev().fold(0, |ballot, vote| ballot << 1 | vote.unwrap_or(0) & 1),
        Exchange::Reduce(function) => {
            values.iter().flatten().copied().reduce(|a, b| function(a, b, 0)).unwrap_or(0)
        }
        Exchange::Shuffle { mode, lane: operand, bounds, in_range } => {
            let source =
                source_lane(mode, lane as i32, thread.get(operand) as i32 & 31, thread.get(bounds) as i32);
            thread.registers[in_range as usize] = source.is_some().into();
            values[source.unwrap_or(lane)].unwrap_or(UNDEFINED)
        }
    };
    thread.resume(to, result, runnable);
}

/// The lane that `shfl.sync` reads, if that is inside the caller's segment of the warp.
fn source_lane(mode: Shuffle, lane: i32, operand: i32, bounds: i32) -> Option<usize> {
    let (clamp, segment) = (bounds & 31, bounds >> 8 & 31);
    let limit = lane & segment | clamp & !segment;
    let source = match mode {
        Shuffle::Up => lane - operand,
        Shuffle::Down => lane + operand,
        Shuffle::Butterfly => lane ^ operand,
        Shuffle::Index => lane & segment | operand & !segment,
    };
    (if matches!(mode, Shuffle::Up) { source >= limit } else { source <= limit }).then_some(source as usize)
}
