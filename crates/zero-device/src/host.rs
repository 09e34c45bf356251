//! Jobs on the CPU: cut into pieces, and shared among threads when there are several.

use std::ops::Range;

use zero_kernels::{AdamShard, Isa, MomentumShard};

use crate::{
    AdamJob, Codec, CopyJob, DecodeJob, EncodeJob, MomentumJob, Result, SquareSum, SumJob, Survey, View,
    threads,
};

/// Elements in a piece: enough to repay waking a thread. Kernels give the same bits wherever they are cut.
const PIECE: usize = 1 << 18;

/// Runs `work` on each piece, which comes with its length.
fn run<P: Send, R: Send + Default>(pieces: Vec<(usize, P)>, work: impl Fn(P) -> R + Sync) -> Vec<R> {
    let elements: usize = pieces.iter().map(|piece| piece.0).sum();
    let count = if elements > PIECE { threads::available().min(pieces.len()) } else { 1 };
    let mut results: Vec<R> = pieces.iter().map(|_| R::default()).collect();
    threads::for_each(count, pieces.into_iter().zip(&mut results), |(piece, result)| *result = work(piece.1));
    results
}

pub(crate) fn copy(jobs: Vec<CopyJob<'_>>) -> Result<()> {
    let (mut copies, mut casts) = (Vec::with_capacity(jobs.len()), Vec::new());
    for job in jobs {
        let (from, mut rest) = (job.from.host()?, job.to.host()?);
        for start in (0..from.len()).step_by(PIECE) {
            let len = PIECE.min(rest.len());
            let to;
            (to, rest) = rest.split_at(len);
            let from = from.range(start..start + len);
            if from.dtype() == to.dtype() {
                copies.push((len, (from.bytes(), to.bytes())));
            } else {
                casts.push((len, (from, to)));
            }
        }
    }
    // As plain bytes: moving a typed slice defeats store forwarding, and so waits for all of the last copy's stores.
    run(copies, |(from, to)| to.copy_from_slice(from));
    run(casts, |(from, to)| zero_kernels::cast(Isa::detect(), from, to));
    Ok(())
}

pub(crate) fn accumulate(jobs: Vec<SumJob<'_>>) -> Result<()> {
    let mut pieces = Vec::with_capacity(jobs.len());
    for job in jobs {
        for (index, sum) in job.sum.typed::<f32>()?.chunks_mut(PIECE).enumerate() {
            let range = index * PIECE..index * PIECE + sum.len();
            let terms =
                job.terms.iter().map(|term| term.range(range.clone()).host()).collect::<Result<Vec<_>>>()?;
            pieces.push((sum.len(), (sum, job.fresh, terms)));
        }
    }
    run(pieces, |(sum, fresh, terms)| zero_kernels::accumulate(Isa::detect(), sum, fresh, &terms));
    Ok(())
}

/// Cuts `len` elements into pieces of whole blocks: the blocks of each, and its elements.
fn whole_blocks(codec: Codec, len: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    zero_kernels::blocks(codec.blocks(len), PIECE / codec.block_len())
        .map(move |blocks| (blocks.clone(), codec.start(blocks.start)..codec.start(blocks.end).min(len)))
}

pub(crate) fn encode(jobs: Vec<EncodeJob<'_>>) -> Result<()> {
    let mut pieces = Vec::with_capacity(jobs.len());
    for EncodeJob { codec, from, magnitudes, to } in jobs {
        let (from, mut rest) = (from.host()?, to.typed::<u8>()?);
        for (blocks, elements) in whole_blocks(codec, from.len()) {
            let magnitudes = magnitudes.map(|all| all.range(blocks.clone()).typed()).transpose()?;
            let to;
            (to, rest) = rest.split_at_mut(blocks.len() * codec.block_bytes());
            pieces.push((elements.len(), (codec.skip(blocks.start), from.range(elements), magnitudes, to)));
        }
    }
    run(pieces, |(codec, from, magnitudes, to)| {
        zero_kernels::encode(Isa::detect(), codec, from, magnitudes, to)
    });
    Ok(())
}

pub(crate) fn decode(jobs: Vec<DecodeJob<'_>>) -> Result<()> {
    let mut pieces = Vec::with_capacity(jobs.len());
    for DecodeJob { codec, terms, to, fresh } in jobs {
        let mut rest = to.host()?;
        for (blocks, elements) in whole_blocks(codec, rest.len()) {
            let bytes = blocks.start * codec.block_bytes()..blocks.end * codec.block_bytes();
            let terms =
                terms.iter().map(|term| term.range(bytes.clone()).typed()).collect::<Result<Vec<_>>>()?;
            let to;
            (to, rest) = rest.split_at(elements.len());
            pieces.push((elements.len(), (codec.skip(blocks.start), terms, to, fresh)));
        }
    }
    run(pieces, |(codec, terms, to, fresh)| zero_kernels::decode(Isa::detect(), codec, &terms, to, fresh));
    Ok(())
}

pub(crate) fn survey(gradients: &[View<'_>], scalars: &[View<'_>]) -> Result<Survey> {
    let mut pieces = Vec::with_capacity(gradients.len());
    for gradient in gradients {
        pieces.extend(gradient.typed::<f32>()?.chunks(PIECE).map(|piece| (piece.len(), piece)));
    }
    let sums = run(pieces, |piece| zero_kernels::square_sum(Isa::detect(), piece));
    Ok(Survey {
        squares: sums.into_iter().fold(SquareSum::default(), SquareSum::merge),
        scalars: scalars.iter().map(|scalar| Ok(scalar.typed::<f32>()?[0])).collect::<Result<_>>()?,
    })
}

pub(crate) fn adam(jobs: Vec<AdamJob<'_>>) -> Result<()> {
    let mut pieces = Vec::with_capacity(jobs.len());
    for job in jobs {
        let mut rest = job.weight.map(|weight| weight.host()).transpose()?;
        let weights = job.gradient.typed()?.chunks(PIECE).zip(job.master.typed()?.chunks_mut(PIECE));
        let moments = job.mean.typed()?.chunks_mut(PIECE).zip(job.variance.typed()?.chunks_mut(PIECE));
        for ((gradient, master), (mean, variance)) in weights.zip(moments) {
            let weight;
            (weight, rest) = rest.map(|rest| rest.split_at(gradient.len())).unzip();
            pieces.push((gradient.len(), (job.step, AdamShard { gradient, master, mean, variance, weight })));
        }
    }
    run(pieces, |(step, shard)| zero_kernels::adam(Isa::detect(), step, shard));
    Ok(())
}

pub(crate) fn momentum(jobs: Vec<MomentumJob<'_>>) -> Result<()> {
    let mut pieces = Vec::with_capacity(jobs.len());
    for job in jobs {
        let mut rest = job.weight.map(|weight| weight.host()).transpose()?;
        let mut moments =
            job.moment.map(|moment| moment.typed()).transpose()?.map(|all| all.chunks_mut(PIECE));
        for (gradient, master) in
            job.gradient.typed()?.chunks(PIECE).zip(job.master.typed()?.chunks_mut(PIECE))
        {
            let weight;
            (weight, rest) = rest.map(|rest| rest.split_at(gradient.len())).unzip();
            let moment = moments.as_mut().and_then(Iterator::next);
            pieces.push((gradient.len(), (job.step, MomentumShard { gradient, master, moment, weight })));
        }
    }
    run(pieces, |(step, shard)| zero_kernels::momentum(Isa::detect(), step, shard));
    Ok(())
}
