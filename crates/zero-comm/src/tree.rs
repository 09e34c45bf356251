//! The routes by which a collective reaches N ranks in O(log N) messages a rank.
//!
//! Between machines they are Bruck's algorithm, in radix 8. The machines stand in a ring. Round `r` has the stride
//! `8^r`, and in it each machine sends to those 1 to 7 strides ahead. So data takes one hop for each octal digit of
//! its distance that is not zero, lowest digit first. Up to 8 machines need one round, and 512 need three.
//!
//! A machine's ranks share that traffic. There are as many *rails* as the smallest machine has ranks, and each rail
//! runs the rounds for its own ranks' data, among one *gateway* on each machine. On machines of one size, every rank
//! is the gateway of its own rail.

#![cfg_attr(not(all(feature = "mpi", feature = "cuda")), allow(dead_code))]

use std::collections::HashMap;
use std::hash::Hash;

pub(crate) const RADIX: usize = 8;

fn strides(machines: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), |stride| Some(stride * RADIX)).take_while(move |&stride| stride < machines)
}

/// How far the round with this `stride` moves data that has `distance` to go.
fn step(distance: usize, stride: usize) -> usize {
    distance / stride % RADIX * stride
}

/// The hops that one machine's data takes to reach all the others, if nothing is merged on the way.
pub(crate) fn total_hops(machines: usize) -> usize {
    let hops = |distance| strides(machines).filter(|&stride| step(distance, stride) > 0).count();
    (1..machines).map(hops).sum()
}

/// Replaces each of `keys` with a number from 0, in the order of their first appearances.
pub(crate) fn renumber<K: Eq + Hash>(keys: impl IntoIterator<Item = K>) -> Vec<usize> {
    let mut numbers = HashMap::new();
    let number = |key| {
        let next = numbers.len();
        *numbers.entry(key).or_insert(next)
    };
    keys.into_iter().map(number).collect()
}

/// One message that a gateway sends in a round, and the one that it receives from as far behind.
#[derive(Clone, Copy)]
pub(crate) struct Hop {
    pub to: usize,
    pub from: usize,
    stride: usize,
    distance: usize,
}

/// Which members of a group share a machine. They are numbered as in the group.
pub(crate) struct Layout {
    /// Each member's index into `machines`.
    machine: Vec<usize>,
    /// The members on each machine, ascending.
    machines: Vec<Vec<usize>>,
    rails: usize,
}

impl Layout {
    /// Takes a key for each member, equal for those of one machine.
    pub fn new<K: Eq + Hash>(keys: impl IntoIterator<Item = K>) -> Self {
        let machine = renumber(keys);
        let mut machines = vec![Vec::new(); machine.iter().max().map_or(0, |last| last + 1)];
        machine.iter().enumerate().for_each(|(member, &index)| machines[index].push(member));
        Self { rails: machines.iter().map(Vec::len).min().unwrap_or(1), machine, machines }
    }

    pub fn size(&self) -> usize {
        self.machine.len()
    }

    pub fn machines(&self) -> usize {
        self.machines.len()
    }

    pub fn machine_of(&self, member: usize) -> usize {
        self.machine[member]
    }

    pub fn together(&self, one: usize, other: usize) -> bool {
        self.machine[one] == self.machine[other]
    }

    /// The other members on `member`'s machine, ascending.
    pub fn neighbours(&self, member: usize) -> Vec<usize> {
        self.machines[self.machine[member]].iter().copied().filter(|&other| other != member).collect()
    }

    fn rail(&self, member: usize) -> usize {
        self.machines[self.machine[member]].partition_point(|&other| other < member) % self.rails
    }

    /// The gateway of `member`'s rail on `machine`.
    pub fn gateway(&self, machine: usize, member: usize) -> usize {
        self.machines[machine][self.rail(member)]
    }

    pub fn is_gateway(&self, member: usize) -> bool {
        self.gateway(self.machine[member], member) == member
    }

    /// The members of `member`'s rail on `machine`: its gateway first.
    pub fn served(&self, machine: usize, member: usize) -> impl Iterator<Item = usize> {
        self.machines[machine].iter().copied().skip(self.rail(member)).step_by(self.rails)
    }

    /// The members of `member`'s rail on all other machines.
    pub fn remote(&self, member: usize) -> impl Iterator<Item = usize> {
        let machines = (0..self.machines()).filter(move |&machine| machine != self.machine[member]);
        machines.flat_map(move |machine| self.served(machine, member))
    }

    /// The member of `source`'s machine that takes its data for `owner`.
    pub fn first_stop(&self, source: usize, owner: usize) -> usize {
        if self.together(source, owner) { owner } else { self.gateway(self.machine[source], owner) }
    }

    /// The hops of each round, if `member` is a gateway.
    pub fn rounds(&self, member: usize) -> Vec<Vec<Hop>> {
        let (count, here) = (self.machines(), self.machine[member]);
        let round = |stride: usize| {
            let hop = |distance: usize| Hop {
                to: self.gateway((here + distance) % count, member),
                from: self.gateway((here + count - distance) % count, member),
                stride,
                distance,
            };
            (stride..count.min(stride * RADIX)).step_by(stride).map(hop).collect()
        };
        strides(count).filter(|_| self.is_gateway(member)).map(round).collect()
    }

    /// The members whose first message of any collective `member` receives.
    pub fn sources(&self, member: usize) -> Vec<usize> {
        let first_round = self.rounds(member).into_iter().take(1).flatten().map(|hop| hop.from);
        self.neighbours(member).into_iter().chain(first_round).collect()
    }

    /// In a gather, the members whose data `sender` passes on in `hop`: all that it has, and the receiver needs.
    pub fn gathered(&self, sender: usize, hop: Hop) -> impl Iterator<Item = usize> {
        let (count, here) = (self.machines(), self.machine[sender]);
        let behind = 0..hop.stride.min(count - hop.distance);
        behind.flat_map(move |behind| self.served((here + count - behind) % count, sender))
    }

    /// In a scatter, whether `sender` passes on in `hop` what it holds for `owner`.
    pub fn forwards(&self, sender: usize, hop: Hop, owner: usize) -> bool {
        let distance = (self.machine[owner] + self.machines() - self.machine[sender]) % self.machines();
        step(distance, hop.stride) == hop.distance
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of one, two and three rounds, with machines of one size and of several, in any order of ranks.
    fn layouts() -> impl Iterator<Item = Layout> {
        let mut rng = fastrand::Rng::with_seed(2);
        [1, 2, 3, 7, 8, 9, 17, 64, 65, 75].into_iter().flat_map(|count| [(count, 1), (count, 3)]).map(
            move |(count, most)| {
                let least = rng.usize(1..=2);
                let mut keys: Vec<_> =
                    (0..count).flat_map(|machine| vec![machine; least + rng.usize(..most)]).collect();
                rng.shuffle(&mut keys);
                Layout::new(keys)
            },
        )
    }

    #[test]
    fn a_gather_brings_each_shard_into_each_machine_once() {
        for layout in layouts() {
            let members = 0..layout.size();
            let rounds: Vec<_> = members.clone().map(|member| layout.rounds(member)).collect();
            let own = |member| layout.served(layout.machine_of(member), member).collect::<Vec<_>>();
            let mut held: Vec<_> = members.clone().map(own).collect();
            for (round, _) in strides(layout.machines()).enumerate() {
                let before = held.clone();
                for member in members.clone().filter(|&member| layout.is_gateway(member)) {
                    for (index, &hop) in rounds[member][round].iter().enumerate() {
                        assert_eq!(rounds[hop.from][round][index].to, member);
                        assert!(
                            layout.gathered(hop.from, hop).all(|owner| before[hop.from].contains(&owner))
                        );
                        held[member].extend(layout.gathered(hop.from, hop));
                    }
                }
            }
            for machine in &layout.machines {
                let gateways = &machine[..layout.rails];
                let mut all: Vec<_> = gateways.iter().flat_map(|&gateway| held[gateway].clone()).collect();
                all.sort_unstable();
                assert!(all.into_iter().eq(members.clone()));
            }
        }
    }

    #[test]
    fn a_scatter_reaches_each_owners_gateway_in_the_hops_that_are_planned() {
        for layout in layouts() {
            let rounds: Vec<_> = (0..layout.size()).map(|member| layout.rounds(member)).collect();
            for source in [0, layout.size() / 2, layout.size() - 1] {
                let mut hops = 0;
                for owner in (0..layout.size()).filter(|&owner| !layout.together(source, owner)) {
                    let mut holder = layout.first_stop(source, owner);
                    for (round, _) in strides(layout.machines()).enumerate() {
                        if let Some(hop) =
                            rounds[holder][round].iter().find(|&&hop| layout.forwards(holder, hop, owner))
                        {
                            holder = hop.to;
                            hops += usize::from(layout.machines[layout.machine_of(owner)][0] == owner);
                        }
                    }
                    assert_eq!(holder, layout.gateway(layout.machine_of(owner), owner));
                }
                assert_eq!(hops, total_hops(layout.machines()));
            }
        }
    }
}
