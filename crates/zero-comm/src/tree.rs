//! The rounds by which machines reach each other in O(log N) messages: Bruck's algorithm, in radix 8.
//!
//! Machines stand in a ring. Round `r` has the stride `8^r`, and in it each machine sends to those 1 to 7 strides
//! ahead of it. So data that has some distance to go takes one hop for each octal digit of that distance that is not
//! zero, lowest digit first. Up to 8 machines need one round, and 512 need three.

pub(crate) const RADIX: usize = 8;

/// The stride of each round.
#[cfg_attr(not(feature = "mpi"), allow(dead_code))]
pub(crate) fn strides(machines: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), |stride| Some(stride * RADIX)).take_while(move |&stride| stride < machines)
}

/// How far the round with this `stride` moves data that has `distance` to go.
pub(crate) fn hop(distance: usize, stride: usize) -> usize {
    distance / stride % RADIX * stride
}

/// The hops that one machine's data takes to reach all the others, if nothing is merged on the way.
pub(crate) fn total_hops(machines: usize) -> usize {
    let hops = |distance| strides(machines).filter(|&stride| hop(distance, stride) > 0).count();
    (1..machines).map(hops).sum()
}
