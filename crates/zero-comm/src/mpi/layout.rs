//! Which members of a group share a machine, and the routes that follow from it.

use crate::Reduction;

/// A group's members, numbered as in the group.
pub(super) struct Layout {
    /// Each member's rank in the job, ascending.
    pub ranks: Vec<usize>,
    /// Each member's index into `machines`.
    machine: Vec<usize>,
    /// The members on each machine, ascending.
    machines: Vec<Vec<usize>>,
}

impl Layout {
    /// `machine_of` gives equal numbers for the job's ranks that share memory.
    pub fn new(ranks: Vec<usize>, machine_of: impl Fn(usize) -> usize) -> Self {
        let mut names: Vec<_> = ranks.iter().map(|&rank| machine_of(rank)).collect();
        names.sort_unstable();
        names.dedup();
        let index = |&rank: &usize| names.partition_point(|&name| name < machine_of(rank));
        let machine: Vec<_> = ranks.iter().map(index).collect();
        let mut machines = vec![Vec::new(); names.len()];
        machine.iter().enumerate().for_each(|(member, &index)| machines[index].push(member));
        Self { ranks, machine, machines }
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn together(&self, one: usize, other: usize) -> bool {
        self.machine[one] == self.machine[other]
    }

    /// The members on `member`'s machine, itself included.
    pub fn around(&self, member: usize) -> &[usize] {
        &self.machines[self.machine[member]]
    }

    /// The member that deals with `owner`, who is elsewhere, on behalf of `member`'s machine. The owners are
    /// dealt out in turn, so that all of a machine's members share its traffic.
    pub fn agent(&self, member: usize, owner: usize) -> usize {
        let around = self.around(member);
        around[(owner - around.partition_point(|&near| near < owner)) % around.len()]
    }

    /// The owners that `member` is the agent for, ascending.
    pub fn clients(&self, member: usize) -> impl Iterator<Item = usize> {
        (0..self.size())
            .filter(move |&owner| !self.together(member, owner) && self.agent(member, owner) == member)
    }

    /// The member that adds `from`'s term of `owner`'s shard to others: `owner`, or one that sends it a subtotal.
    pub fn adder(&self, order: Reduction, from: usize, owner: usize) -> usize {
        let direct =
            order == Reduction::Ordered || self.together(from, owner) || self.around(from).len() == 1;
        if direct { owner } else { self.agent(from, owner) }
    }

    /// The owners whose terms `from` gives to `adder`, ascending.
    pub fn added_by(&self, order: Reduction, from: usize, adder: usize) -> Vec<usize> {
        let mut owners = vec![adder];
        if self.together(from, adder) {
            owners.extend(self.clients(adder));
            owners.sort_unstable();
        }
        owners.retain(|&owner| self.adder(order, from, owner) == adder);
        owners
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layouts() -> impl Iterator<Item = Layout> {
        let mut rng = fastrand::Rng::with_seed(2);
        (0..200).map(move |_| {
            let machines: Vec<_> = (0..rng.usize(1..12)).map(|_| rng.usize(..4)).collect();
            Layout::new((0..machines.len()).collect(), |rank| machines[rank])
        })
    }

    #[test]
    fn a_shard_enters_each_other_machine_once_and_the_agents_share_the_work() {
        for layout in layouts() {
            for machine in &layout.machines {
                let clients: Vec<Vec<_>> =
                    machine.iter().map(|&agent| layout.clients(agent).collect()).collect();
                let mut all = [clients.concat(), machine.clone()].concat();
                all.sort_unstable();
                assert!(all.into_iter().eq(0..layout.size()));
                assert!(clients.iter().all(|own| own.len().abs_diff(clients[0].len()) <= 1));
            }
        }
    }

    #[test]
    fn every_term_is_added_once_and_local_sums_leave_a_machine_once() {
        for (layout, order) in layouts().zip([Reduction::Ordered, Reduction::Local].into_iter().cycle()) {
            let members = 0..layout.size();
            for from in members.clone() {
                let mut owners: Vec<_> =
                    members.clone().flat_map(|to| layout.added_by(order, from, to)).collect();
                owners.sort_unstable();
                assert!(owners.into_iter().eq(members.clone()));
                for owner in members.clone().filter(|&owner| !layout.together(from, owner)) {
                    let sender =
                        |from| Some(layout.adder(order, from, owner)).filter(|&a| a != owner).unwrap_or(from);
                    let wanted = if order == Reduction::Local { layout.agent(from, owner) } else { from };
                    assert_eq!(sender(from), wanted);
                }
            }
        }
    }
}
