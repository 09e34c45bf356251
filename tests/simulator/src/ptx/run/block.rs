//! Runs a launch: block after block, and within a block each warp up to the next barrier.

use std::sync::Arc;

use super::hazards::Hazards;
use super::shared::Shared;
use super::warp::{Group, Warp};
use super::{Surroundings, Times};
use crate::finding::{Result, found};
use crate::gpu::{Footprint, Memory};
use crate::ptx::lanes::{Lanes, Mask, each};
use crate::ptx::{Action, Kernel, SINK, WARP};

pub(crate) struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    pub parameters: Vec<u8>,
    /// Decides the order of blocks and warps.
    pub seed: u64,
}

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

/// What is kept from one block to the next.
struct Blocks<'a> {
    launch: &'a Launch,
    around: Surroundings<'a>,
    /// `%tid` and `%laneid` of each warp.
    threads: Vec<[Lanes; 4]>,
    /// Warps that have exited, whose registers new ones take over.
    spare: Vec<Warp>,
    rng: fastrand::Rng,
}

impl Launch {
    /// Runs the kernel, and returns the global memory that it used.
    pub fn run(&self, global: &mut Memory) -> Result<Footprint> {
        let kernel = &*self.kernel;
        let around = Surroundings {
            kernel,
            parameters: &self.parameters,
            global,
            hazards: Hazards::new(&kernel.lines),
            shared: Shared::new(kernel, self.dynamic_shared_bytes),
            times: Times::default(),
        };
        let threads = (0..volume(self.block)).step_by(WARP).map(|first| {
            let places: [_; WARP] = std::array::from_fn(|lane| coordinates(first + lane as u64, self.block));
            std::array::from_fn(|axis| {
                Lanes::from_fn(|lane| *places[lane].get(axis).unwrap_or(&(lane as u64)))
            })
        });
        let rng = fastrand::Rng::with_seed(self.seed);
        let mut blocks = Blocks { launch: self, around, threads: threads.collect(), spare: Vec::new(), rng };
        for block in scrambled(volume(self.grid), &mut blocks.rng) {
            blocks
                .run(coordinates(block, self.grid))
                .map_err(|fault| fault.within(format!("block {block}")))?;
        }
        blocks.around.hazards.end_launch()
    }
}

impl Blocks<'_> {
    fn run(&mut self, block: [u64; 3]) -> Result {
        let start = self.around.times.now + 1;
        (self.around.times.block, self.around.times.barrier) = (start, start);
        let mut waiting = Vec::new();
        for index in scrambled(self.threads.len() as u64, &mut self.rng) {
            let warp = self.start(block, index as usize);
            self.take_turn(warp, &mut waiting)?;
        }
        loop {
            self.around.hazards.end_phase()?;
            if waiting.is_empty() {
                return self.around.hazards.end_block();
            }
            pass_barrier(self.around.kernel, &mut waiting)?;
            self.around.times.barrier = self.around.times.now + 1;
            self.rng.shuffle(&mut waiting);
            for warp in std::mem::take(&mut waiting) {
                self.take_turn(warp, &mut waiting)?;
            }
        }
    }

    /// A warp at its first op.
    fn start(&mut self, block: [u64; 3], index: usize) -> Warp {
        let Launch { kernel, grid, block: size, .. } = self.launch;
        let mut warp = self.spare.pop().unwrap_or_else(|| Warp::new(kernel));
        let (varying, uniform) = warp.registers[..SINK as usize].split_at_mut(4);
        varying.copy_from_slice(&self.threads[index]);
        let vectors = [size.map(u64::from), block, grid.map(u64::from)];
        let values =
            vectors.into_iter().flatten().chain([index as u64, kernel.dynamic_shared_start() as u64]);
        uniform.iter_mut().zip(values).for_each(|(register, value)| *register = Lanes::splat(value));
        let lanes = (volume(*size) as usize - index * WARP).min(WARP);
        warp.restart(index * WARP, Mask::MAX >> (WARP - lanes));
        warp
    }

    fn take_turn(&mut self, mut warp: Warp, waiting: &mut Vec<Warp>) -> Result {
        let times = &mut self.around.times;
        times.now += 1;
        times.resumed = times.now;
        warp.run(&mut self.around)?;
        if warp.live == 0 { &mut self.spare } else { waiting }.push(warp);
        Ok(())
    }
}

/// Passes the barrier at which all threads that have not exited must now be.
fn pass_barrier(kernel: &Kernel, warps: &mut [Warp]) -> Result {
    let groups = || warps.iter().flat_map(|warp| warp.waiting.iter().map(move |group| (warp, *group)));
    let describe = |(warp, group): (&Warp, Group)| {
        let thread = warp.first_thread + group.lanes.trailing_zeros() as usize;
        format!("thread {thread} waits at line {}", kernel.lines[group.pc])
    };
    let first = groups().next().expect("a warp that has not exited waits");
    let op = &kernel.ops[first.1.pc];
    if let Some(stray) = groups().find(|(_, group)| group.pc != first.1.pc) {
        return Err(found!(Deadlock, "{}, and {}", describe(first), describe(stray)));
    }
    let Action::Barrier(reduce) = op.action else {
        return Err(found!(Deadlock, "{}, for lanes of its warp that do not come", describe(first)));
    };
    let votes = groups().flat_map(|(warp, group)| each(group.lanes).map(|lane| warp.get(op.from[0])[lane]));
    let result = (op.to[0] != SINK).then(|| votes.reduce(|a, b| reduce.one(a, b, 0))).flatten();
    for warp in warps {
        let Group { pc, lanes } = warp.waiting.pop().expect("all of its lanes are at the barrier");
        warp.set(op.to[0], lanes, &Lanes::splat(result.unwrap_or(0)));
        warp.schedule(Group { pc: pc + 1, lanes });
    }
    Ok(())
}
