//! The inputs of the suite's reductions, and their right sums.

use std::hash::Hash;

use zero_device::{Buffer, Device, SumJob};

use super::{Tensor, Trial};
use crate::transport::GRADIENT_CODEC;
use crate::{Gradient, Pending, Reduce, Reduction, Result, shard_len, shard_range};

/// What a sum's padding holds, before and after.
const PADDING: f32 = -7.0;

/// The values of the gradients.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Their sum depends on its order.
    Fractions,
    /// Their sum is exact in any order in fp32, and in no narrower type.
    Integers,
    /// Multiples of one pattern of int4 levels, so that quantising a subtotal loses only the rounding of its scale.
    Levels,
}

/// One reduce-scatter. Some of its gradients are absent on some ranks or on all, and some sums are fresh.
#[derive(Clone, Copy)]
pub(super) struct Sums<'a> {
    pub trial: &'a Trial<'a>,
    pub tensors: &'a [Tensor],
    pub round: usize,
    pub kind: Kind,
}

impl Sums<'_> {
    pub fn values(&self, len: usize, key: impl Hash) -> Vec<f32> {
        let mut rng = self.trial.rng((self.round, key));
        let value = |_| {
            let bits = rng.u64(..);
            let (digits, scale) = (f32::from(bits as i16), (1u32 << (bits >> 60)) as f32);
            if self.kind == Kind::Fractions { digits / scale / 3.0 } else { digits }
        };
        (0..len).map(value).collect()
    }

    /// A rank's multiple of a tensor's pattern, in which each block of each shard starts with the largest level.
    fn levels(&self, index: usize, rank: usize) -> Vec<f32> {
        let (numel, mut pattern) = (self.tensors[index].1, self.trial.rng(("levels", index)));
        let (shard, factor) =
            (shard_len(numel, self.trial.comm.size()), self.trial.rng((rank, index)).i8(1..32));
        let level = |at: usize| {
            if (at % shard).is_multiple_of(GRADIENT_CODEC.block_len()) { 7 } else { pattern.i8(-7..=7) }
        };
        (0..numel).map(level).map(|level| f32::from(level) * f32::from(factor)).collect()
    }

    fn gradient(&self, index: usize, rank: usize) -> Result<Option<Buffer>> {
        let (dtype, numel) = self.tensors[index];
        if index % 7 == 6 || (index % 2 == 1 && self.trial.rng((index, rank)).bool()) {
            return Ok(None);
        }
        let values = if self.kind == Kind::Levels {
            self.levels(index, rank)
        } else {
            self.values(numel, (index, rank))
        };
        Ok(Some(Device::host().cast(&Buffer::from_vec(values), dtype)?))
    }

    /// This rank's shard of the sum beforehand, and whether it is fresh.
    fn initial(&self, index: usize) -> (Buffer, bool) {
        let (rank, size, numel) = (self.trial.comm.rank(), self.trial.comm.size(), self.tensors[index].1);
        let (len, fresh) = (shard_range(numel, size, rank).len(), self.trial.rng(("fresh", index)).bool());
        let mut sum = if fresh { vec![f32::NAN; len] } else { self.values(len, ("sum", index, rank)) };
        sum.resize(shard_len(numel, size), PADDING);
        (Buffer::from_vec(sum), fresh)
    }

    pub fn start(&self, order: Reduction) -> Result<Pending<Vec<Buffer>>> {
        let comm = self.trial.comm;
        let part = |(index, &(dtype, numel)): (usize, &Tensor)| {
            let gradient = match self.gradient(index, comm.rank())? {
                Some(gradient) => Gradient::Full(comm.device().upload(gradient)?),
                None => Gradient::Zeros(dtype),
            };
            let (sum, fresh) = self.initial(index);
            Ok(Reduce { gradient, numel, sum: comm.device().upload(sum)?, fresh })
        };
        let parts = self.tensors.iter().enumerate().map(part).collect::<Result<_>>()?;
        comm.reduce_scatter(self.trial.name, parts, order)
    }

    pub fn finish(&self, pending: Pending<Vec<Buffer>>) -> Result<()> {
        self.trial.compare("sum", pending.wait()?, &self.wanted()?)
    }

    /// This rank's shards of the sums, added in rank order.
    pub fn wanted(&self) -> Result<Vec<Buffer>> {
        let comm = self.trial.comm;
        let wanted = |(index, &(_, numel)): (usize, &Tensor)| {
            let range = shard_range(numel, comm.size(), comm.rank());
            let gradients = (0..comm.size()).map(|rank| self.gradient(index, rank));
            let gradients = gradients.collect::<Result<Vec<_>>>()?;
            let terms = gradients.iter().flatten().map(|full| full.view().range(range.clone())).collect();
            let (mut sum, fresh) = self.initial(index);
            Device::host().accumulate(vec![SumJob {
                sum: sum.view_mut().range(0..range.len()),
                fresh,
                terms,
            }])?;
            Ok(sum)
        };
        self.tensors.iter().enumerate().map(wanted).collect()
    }
}
