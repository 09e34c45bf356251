//! The bytes that collectives send, as pure functions: for planners, and for NCCL's choice of a reduction.

use zero_device::DType;

use crate::transport::GRADIENT_CODEC;
use crate::tree::{RADIX, total_hops};
use crate::{Reduction, shard_len};

/// In the buffer of an NCCL call, each tensor's shard starts on this many bytes.
pub(crate) const SLAB_ALIGN: usize = 16;

/// A group's ranks, and what connects them.
///
/// Its methods take each tensor's dtype and whole length. They leave headers out, and take all machines to be full.
///
/// ```
/// use zero_comm::{Fabric, Reduction};
/// use zero_device::DType;
///
/// let sent = |fabric: Fabric| fabric.reduction(&[(DType::BF16, 1 << 20)], Reduction::Local).sent();
/// assert_eq!(sent(Fabric::nccl(8, 8)), 7 << 18); // in bf16
/// assert_eq!(sent(Fabric::nccl(64, 8)), 63 << 16); // in fp32, which sends less between machines
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fabric {
    nccl: bool,
    ranks: u64,
    ranks_per_machine: u64,
}

/// The bytes of one collective, for the mean rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    between: u64,
    within: u64,
    buffers: u64,
}

impl Volume {
    /// Bytes sent to ranks of the same machine. As many are received.
    pub fn within_machine(&self) -> u64 {
        self.within
    }

    /// Bytes sent to other machines. As many are received.
    pub fn between_machines(&self) -> u64 {
        self.between
    }

    /// All bytes sent.
    pub fn sent(&self) -> u64 {
        self.within + self.between
    }

    /// The GPU memory that an NCCL call holds in flight, beside its inputs and outputs.
    pub fn gpu_buffers(&self) -> u64 {
        self.buffers
    }
}

impl Fabric {
    fn new(nccl: bool, ranks: usize, ranks_per_machine: usize) -> Self {
        let ranks = ranks.max(1);
        Self { nccl, ranks: ranks as u64, ranks_per_machine: ranks_per_machine.clamp(1, ranks) as u64 }
    }

    /// Shared memory within each machine, and MPI between machines.
    pub fn host(ranks: usize, ranks_per_machine: usize) -> Self {
        Self::new(false, ranks, ranks_per_machine)
    }

    /// GPUs over NCCL.
    pub fn nccl(ranks: usize, ranks_per_machine: usize) -> Self {
        Self::new(true, ranks, ranks_per_machine)
    }

    /// What an [`all_gather`](crate::Comm::all_gather) of these tensors sends.
    pub fn gather(&self, tensors: &[(DType, usize)]) -> Volume {
        let shard = self.shard(tensors, |dtype, len| dtype.size() * len);
        match tensors {
            _ if !self.nccl => self.two_levels(shard, (self.machines() - 1) * shard),
            [(_, numel)] if (*numel as u64).is_multiple_of(self.ranks) => {
                Volume { buffers: 0, ..self.ring(shard) }
            }
            _ => self.ring(shard),
        }
    }

    /// What a [`reduce_scatter`](crate::Comm::reduce_scatter) of these gradients sends.
    pub fn reduction(&self, tensors: &[(DType, usize)], order: Reduction) -> Volume {
        let shard = self.shard(tensors, |dtype, len| dtype.size() * len);
        let wide = self.shard(tensors, |_, len| DType::F32.size() * len);
        let (machines, hops) = (self.machines(), total_hops(self.machines() as usize) as u64);
        let blocks = self.shard(tensors, |_, len| GRADIENT_CODEC.bytes(len));
        match order {
            Reduction::Quantized if machines > 1 && self.nccl => {
                let within = self.two_levels(shard, (machines - 1) * blocks);
                let buffers = self.ranks * shard + within.within + (machines - 1) * (wide + 2 * blocks);
                Volume { buffers, ..within }
            }
            Reduction::Quantized if !self.nccl => self.two_levels(shard, hops * blocks),
            _ if self.nccl && self.sends_terms(tensors, order) => self.all_to_all(shard),
            _ if self.nccl => self.ring(wide),
            Reduction::Ordered => self.two_levels(shard, hops * self.ranks_per_machine * shard),
            _ => {
                // A term that has met no other is not widened.
                let is_lone = |distance: u64| {
                    self.ranks_per_machine == 1
                        && (!distance.is_multiple_of(RADIX as u64) || distance + 1 == machines)
                };
                let sums = (1..machines).map(|distance| if is_lone(distance) { shard } else { wide });
                self.two_levels(shard, sums.sum())
            }
        }
    }

    /// Whether NCCL sends each term to its owner in its own dtype, and not around a ring of fp32 sums. A ring
    /// leaves a machine once, so the all-to-all sends less only on one machine, or with one or two ranks on each.
    pub(crate) fn sends_terms(&self, tensors: &[(DType, usize)], order: Reduction) -> bool {
        // Without the slabs' padding, so that small tensors travel as large ones do.
        let unpadded = Self { nccl: false, ..*self };
        let terms = self.all_to_all(unpadded.shard(tensors, |dtype, len| dtype.size() * len));
        let sums = self.ring(unpadded.shard(tensors, |_, len| DType::F32.size() * len));
        order == Reduction::Ordered || (terms.between, terms.within) < (sums.between, sums.within)
    }

    fn machines(&self) -> u64 {
        self.ranks.div_ceil(self.ranks_per_machine)
    }

    /// One rank's shards of `tensors`, given the `bytes` of each.
    fn shard(&self, tensors: &[(DType, usize)], bytes: impl Fn(DType, usize) -> usize) -> u64 {
        let align = if self.nccl { SLAB_ALIGN } else { 1 };
        let bytes = |&(dtype, numel): &(DType, usize)| bytes(dtype, shard_len(numel, self.ranks as usize));
        tensors.iter().map(|tensor| bytes(tensor).next_multiple_of(align) as u64).sum()
    }

    /// Each of a machine's ranks deals with one rank on every other machine, for all of them.
    fn two_levels(&self, shard: u64, between: u64) -> Volume {
        Volume { between, within: (self.ranks_per_machine - 1) * self.machines() * shard, buffers: 0 }
    }

    fn ring(&self, shard: u64) -> Volume {
        let sent = (self.ranks - 1) * shard;
        let between = if self.machines() > 1 { sent / self.ranks_per_machine } else { 0 };
        Volume { between, within: sent - between, buffers: self.slabs(self.ranks * shard) }
    }

    fn all_to_all(&self, shard: u64) -> Volume {
        Volume {
            between: (self.ranks - self.ranks_per_machine) * shard,
            within: (self.ranks_per_machine - 1) * shard,
            buffers: self.slabs(2 * self.ranks * shard),
        }
    }

    /// A rank that is alone makes no NCCL call.
    fn slabs(&self, bytes: u64) -> u64 {
        if self.ranks > 1 { bytes } else { 0 }
    }
}
