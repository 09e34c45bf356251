//! The arithmetic of reductions across machines. An empty piece stands for zeros.

use std::sync::Arc;

use zero_device::{Buffer, DType, DecodeJob, Device, EncodeJob, View};

use super::link::Piece;
use super::scatter::{Merge, Term};
use crate::shard::sum_job;
use crate::transport::GRADIENT_CODEC;
use crate::{Gradient, Reduce, Reduction, Result, shard_range};

pub(super) fn merging(order: Reduction) -> Merge {
    match order {
        Reduction::Ordered => Merge::Never,
        Reduction::Local => Merge::BeforeEachHop(subtotal),
        Reduction::Quantized => Merge::Once(quantized_subtotal),
    }
}

/// Takes the gradients out of `parts`, as each owner's piece of each.
pub(super) fn take_pieces(parts: &mut [Reduce], ranks: usize) -> Vec<Vec<Piece>> {
    let take = |part: &mut Reduce| {
        let absent = Gradient::Zeros(part.gradient.dtype());
        match std::mem::replace(&mut part.gradient, absent) {
            Gradient::Full(full) => Arc::new(full),
            Gradient::Zeros(_) => Arc::new(Buffer::from_vec(Vec::<f32>::new())),
        }
    };
    let gradients: Vec<_> = parts.iter_mut().map(take).collect();
    let piece = |full: &Arc<Buffer>, owner| Piece::Owned(full.clone(), shard_range(full.len(), ranks, owner));
    (0..ranks).map(|owner| gradients.iter().map(|full| piece(full, owner)).collect()).collect()
}

fn of_tensor(terms: &[Term], index: usize) -> impl Iterator<Item = View<'_>> {
    terms.iter().map(move |term| term.pieces[index].view())
}

/// The fp32 sum of `terms`. A lone one keeps its dtype, which is no wider.
fn subtotal(device: &Device, terms: &[Term]) -> Result<Vec<Piece>> {
    if let [lone] = terms {
        return Ok(lone.pieces.clone());
    }
    let len = |index| of_tensor(terms, index).map(|term| term.len()).max().unwrap_or(0);
    let sums = (0..terms[0].pieces.len()).map(|index| device.scratch(DType::F32, len(index)));
    let mut sums = sums.collect::<Result<Vec<_>, _>>()?;
    let jobs = sums
        .iter_mut()
        .enumerate()
        .map(|(index, sum)| sum_job(sum, len(index), true, of_tensor(terms, index)));
    device.accumulate(jobs.collect())?;
    Ok(sums.into_iter().map(Piece::whole).collect())
}

fn quantized_subtotal(device: &Device, terms: &[Term]) -> Result<Vec<Piece>> {
    let sums = subtotal(device, terms)?;
    let blocks = sums.iter().map(|sum| device.scratch(DType::U8, GRADIENT_CODEC.bytes(sum.view().len())));
    let mut blocks = blocks.collect::<Result<Vec<_>, _>>()?;
    let jobs = sums.iter().zip(&mut blocks);
    device
        .encode(jobs.map(|(sum, to)| EncodeJob::new(GRADIENT_CODEC, sum.view(), to.view_mut())).collect())?;
    Ok(blocks.into_iter().map(Piece::whole).collect())
}

/// Adds `terms` to the sums of member `rank`: in order, but the quantised ones last.
pub(super) fn add(
    device: &Device,
    mut parts: Vec<Reduce>,
    ranks: usize,
    rank: usize,
    terms: &[Term],
) -> Result<Vec<Buffer>> {
    let is_quantized = |term: &View<'_>| term.dtype() == DType::U8 && !term.is_empty();
    let owned = |part: &Reduce| shard_range(part.numel, ranks, rank).len();
    let jobs = parts.iter_mut().enumerate().map(|(index, part)| {
        let (len, plain) = (owned(part), of_tensor(terms, index).filter(|term| !is_quantized(term)));
        sum_job(&mut part.sum, len, part.fresh, plain)
    });
    device.accumulate(jobs.collect())?;
    let jobs = parts.iter_mut().enumerate().filter_map(|(index, part)| {
        let (len, blocks) = (owned(part), of_tensor(terms, index).filter(is_quantized).collect::<Vec<_>>());
        let sum = part.sum.view_mut().range(0..len);
        (!blocks.is_empty()).then(|| DecodeJob::sum(GRADIENT_CODEC, blocks, sum, false))
    });
    device.decode(jobs.collect())?;
    Ok(parts.into_iter().map(|part| part.sum).collect())
}
