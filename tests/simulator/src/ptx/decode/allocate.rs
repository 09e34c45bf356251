//! Register allocation. PTX names a new register for each value, and those of one attention kernel would not
//! fit in the CPU's cache.

use std::collections::{BTreeMap, HashSet};

use crate::ptx::{Action, Kernel, Register, ZERO};

/// Lets registers that are never live together share a place. One that can be read before it is written, as a
/// constant is, keeps a place and its initial value.
pub(super) fn reuse_registers(kernel: &mut Kernel) {
    let spans = live_spans(kernel);
    let mut places: Vec<Register> = (0..kernel.registers.len() as Register).collect();
    let mut initial = kernel.registers[..=ZERO as usize].to_vec();
    // Places, by the last op that needs what they hold.
    let mut taken: BTreeMap<usize, Vec<Register>> = BTreeMap::new();
    let mut free = Vec::new();
    let mut spans: Vec<_> = spans.into_iter().zip(0..).filter_map(|(span, at)| Some((span?, at))).collect();
    spans.sort_unstable();
    for ((first, last), register) in spans {
        free.extend(taken.extract_if(..first, |_, _| true).flat_map(|(_, places)| places));
        let place = free.pop().unwrap_or_else(|| {
            initial.push(kernel.registers[register]);
            initial.len() as Register - 1
        });
        places[register] = place;
        taken.entry(last).or_default().push(place);
    }
    kernel.registers = initial;
    for register in kernel.ops.iter_mut().flat_map(|op| op.to.iter_mut().chain(&mut op.from)) {
        *register = places[*register as usize];
    }
}

/// For each register in use, but for the fixed ones, the first and the last op at which it is live.
fn live_spans(kernel: &Kernel) -> Vec<Option<(usize, usize)>> {
    let (ops, count) = (&kernel.ops, kernel.registers.len());
    // A basic block is known by its first op.
    let mut predecessors: BTreeMap<usize, Vec<usize>> = BTreeMap::from([(0, Vec::new())]);
    for (at, op) in ops.iter().enumerate() {
        if let Action::Branch { target, .. } = op.action {
            predecessors.entry(target as usize).or_default().push(at);
            predecessors.entry(at + 1).or_default();
        }
    }
    let mut block_of = Vec::with_capacity(ops.len());
    for at in 0..ops.len() {
        let falls_in = at > 0
            && match ops[at - 1].action {
                Action::Branch { when, .. } => when || ops[at - 1].from[0] != ZERO,
                Action::Exit => false,
                _ => true,
            };
        match predecessors.get_mut(&at) {
            Some(earlier) => {
                earlier.extend(falls_in.then(|| at - 1));
                block_of.push(at);
            }
            None => block_of.push(block_of[at - 1]),
        }
    }

    let mut spans = vec![None; count];
    let mut cover = |register: usize, at: usize| {
        let (first, last) = spans[register].get_or_insert((at, at));
        (*first, *last) = (at.min(*first), at.max(*last));
    };
    // Pairs of a register and a block: those that write it, and those that it is live into.
    let (mut written, mut pending) = (HashSet::new(), Vec::new());
    for (at, op) in ops.iter().enumerate() {
        for register in op.from.into_iter().filter(|&it| it > ZERO).map(|it| it as usize) {
            cover(register, at);
            if !written.contains(&(register, block_of[at])) {
                pending.push((register, block_of[at]));
            }
        }
        for register in op.to.into_iter().filter(|&it| it > ZERO).map(|it| it as usize) {
            cover(register, at);
            written.insert((register, block_of[at]));
        }
    }
    pending.sort_unstable();
    // The last register that was found live into each block.
    let mut visited = vec![usize::MAX; ops.len()];
    while let Some((register, block)) = pending.pop() {
        if std::mem::replace(&mut visited[block], register) == register {
            continue;
        }
        cover(register, block);
        if block == 0 {
            cover(register, usize::MAX);
        }
        for &last in &predecessors[&block] {
            cover(register, last);
            if !written.contains(&(register, block_of[last])) {
                pending.push((register, block_of[last]));
            }
        }
    }
    spans
}
