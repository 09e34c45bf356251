//! Attention over sequences that several ranks share, as in DeepSpeed-Ulysses.
//!
//! Each rank has some positions of all heads. One all-to-all gives it all positions of some heads, for which it attends
//! as a single rank would, and another brings the result back. The backward pass mirrors that.
//!
//! The ranks split the query heads as evenly as they can, and each also gets the key heads that its queries use. So a
//! key head may go to several ranks, whose gradients for it are added.

use std::ops::Range;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use zero_partition::comm::Call;
use zero_partition::{Buffer, Comm, Shaped};

use super::{Attend, Attention, Heads};
use crate::ops::graph::Gradients;
use crate::ops::route::Route;
use crate::ops::{add, cast, host, portable};
use crate::storage::{Bridge, our_dtype};

type Backward = Box<dyn Fn(&Tensor) -> Result<Gradients<3>> + Send + Sync>;

/// This rank's positions of `x`, `[batch, len, ..]`, when `ranks` share each sequence.
///
/// Every rank gets `ceil(len / ranks)` of them, in rank order. Those past the end hold `padding`, such as
/// [`IGNORED_LABEL`](crate::ops::IGNORED_LABEL) for labels. [`Attention::across`] has an example.
///
/// # Errors
/// If `x` has fewer than two dimensions, or is of integers that cannot hold `padding`.
pub fn sequence_share(x: &Tensor, ranks: &Comm, padding: f64) -> Result<Tensor> {
    let fill = Tensor::new(padding, &Device::Cpu)?.to_dtype(x.dtype())?;
    if x.dtype().is_int() && fill.to_dtype(DType::F64)?.to_scalar::<f64>()? != padding {
        bail!("sequence_share: {:?} cannot hold the padding {padding}; cast labels to i64 first", x.dtype());
    }
    let len = x.dim(1)?;
    let share = len.div_ceil(ranks.size());
    let [start, end] = [ranks.rank(), ranks.rank() + 1].map(|rank| len.min(rank * share));
    if end - start == share {
        return x.narrow(1, start, share)?.contiguous();
    }
    let mut missing = x.dims().to_vec();
    missing[1] = share - (end - start);
    let missing = fill.to_device(x.device())?.broadcast_as(missing)?;
    // A rank with nothing but padding still depends on `x`, so that it has a backward pass like the others.
    let first = start.min(len - 1);
    let joined = Tensor::cat(&[x.narrow(1, first, end - first)?.contiguous()?, missing.contiguous()?], 1)?;
    joined.narrow(1, start - first, share)?.contiguous()
}

/// Query heads that one kernel can take: whole groups, or a part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Run {
    queries: Range<usize>,
    keys: Range<usize>,
}

/// The runs of `rank`: none if the ranks outnumber the heads, and at most three.
fn runs(Heads { kv, group, .. }: Heads, rank: usize, ranks: usize) -> Vec<Run> {
    let [start, end] = [rank, rank + 1].map(|rank| rank * kv * group / ranks);
    let first_whole = start.next_multiple_of(group).min(end);
    let last_whole = (end - end % group).max(first_whole);
    let parts = [start..first_whole, first_whole..last_whole, last_whole..end].into_iter();
    let run =
        |queries: Range<usize>| Run { keys: queries.start / group..queries.end.div_ceil(group), queries };
    parts.filter(|queries| !queries.is_empty()).map(run).collect()
}

/// How tensors of `[batch, positions, heads * dim]` travel between the ranks.
struct Exchange {
    comm: Comm,
    device: Device,
    dtype: zero_partition::DType,
    /// Its `len` is that of a rank's share of the positions.
    heads: Heads,
    /// The positions of a whole sequence, without the last ranks' padding.
    whole: usize,
    /// Each rank's.
    runs: Vec<Vec<Run>>,
}

/// The heads of a run that each of some tensors has.
type Layout<const N: usize> = fn(&Run) -> [Range<usize>; N];

const INPUTS: Layout<3> = |run| [run.queries.clone(), run.keys.clone(), run.keys.clone()];
const OUTPUT: Layout<1> = |run| [run.queries.clone()];

impl Exchange {
    /// Collective: from this rank's positions of all heads, to all positions of each of its runs.
    fn to_heads<const N: usize>(
        &self,
        name: &str,
        tensors: [&Tensor; N],
        layout: Layout<N>,
    ) -> Result<Vec<[Tensor; N]>> {
        let Heads { batch, len, dim, .. } = self.heads;
        let piece = |(x, heads): (&Tensor, Range<usize>)| {
            x.reshape((batch, len, ()))?.narrow(2, heads.start * dim, heads.len() * dim)
        };
        let pieces = |runs: &Vec<Run>| {
            runs.iter().flat_map(|run| tensors.into_iter().zip(layout(run))).map(piece).collect()
        };
        let sent = self.runs.iter().map(pieces).collect::<Result<_>>()?;
        let mine = &self.runs[self.comm.rank()];
        let received = self.all_to_all(name, sent, |_, to| &self.runs[to], layout)?;
        let whole = |run: usize, which: usize| {
            Tensor::cat(&Vec::from_iter(received.iter().map(|runs| &runs[run][which])), 1)?
                .narrow(1, 0, self.whole)?
                .contiguous()
        };
        (0..mine.len()).map(|run| try_array(|which| whole(run, which))).collect()
    }

    /// Collective: undoes [`to_heads`](Self::to_heads), and adds up the heads that several runs have.
    fn to_positions<const N: usize>(
        &self,
        name: &str,
        runs: Vec<[Tensor; N]>,
        layout: Layout<N>,
    ) -> Result<[Tensor; N]> {
        let len = self.heads.len;
        let padding = len * self.comm.size() - self.whole;
        let runs = runs.into_iter().flatten().map(|x| x.pad_with_zeros(1, 0, padding));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        let pieces = |rank: usize| runs.iter().map(|x| x.narrow(1, rank * len, len)).collect();
        let sent = (0..self.comm.size()).map(pieces).collect::<Result<_>>()?;
        drop(runs);
        let received = self.all_to_all(name, sent, |from, _| &self.runs[from], layout)?;
        let all: Vec<_> =
            self.runs.iter().flatten().map(layout).zip(received.into_iter().flatten()).collect();
        try_array(|which| {
            let same_heads = all.chunk_by(|left, right| left.0[which] == right.0[which]);
            let sums = same_heads.map(|runs| sum(&Vec::from_iter(runs.iter().map(|run| &run.1[which]))));
            let sums = sums.collect::<Result<Vec<_>>>()?;
            // Always a copy: the graph takes a result's storage.
            if let [only] = &sums[..] { only.force_contiguous() } else { Tensor::cat(&sums, 2) }
        })
    }

    /// Collective: sends each rank its pieces as one buffer. They are those of the runs `between(from, to)`.
    fn all_to_all<'a, const N: usize>(
        &self,
        name: &str,
        sent: Vec<Vec<Tensor>>,
        between: impl Fn(usize, usize) -> &'a [Run],
        layout: Layout<N>,
    ) -> Result<Vec<Vec<[Tensor; N]>>> {
        let Heads { batch, len, kv, group, dim } = self.heads;
        let explain = |error: anyhow::Error| Error::Msg(format!("attention: {error:#}"));
        let mut bridge = Bridge::new(&self.device);
        bridge.attach(self.comm.device()).map_err(explain)?;
        let join = |pieces: Vec<Tensor>| {
            let joined = match &pieces[..] {
                [] => return self.comm.device().zeros(self.dtype, 0).map_err(Error::wrap),
                // The buffer takes the storage, which the other ranks' pieces share.
                [only] => only.force_contiguous()?,
                _ => Tensor::cat(&pieces.iter().map(Tensor::flatten_all).collect::<Result<Vec<_>>>()?, 0)?,
            };
            bridge.take(&joined).map_err(explain)
        };
        let parts = sent.into_iter().map(join).collect::<Result<_>>()?;
        let call = Call::new(format!("{name} of attention, {batch} × {} positions", self.whole))
            .about((kv, group, dim));
        let heads = |runs: &[Run]| runs.iter().flat_map(layout).map(|heads| heads.len()).sum::<usize>();
        let elements = |from, to| batch * len * dim * heads(between(from, to));
        let pending = self.comm.all_to_all_sized(call, parts, self.dtype, elements);
        let received = pending.and_then(|pending| pending.wait()).map_err(Error::wrap)?;

        let split = |(rank, buffer): (usize, Buffer)| {
            let (runs, shape, mut start) = (between(rank, self.comm.rank()), [buffer.len()], 0);
            if runs.is_empty() {
                return Ok(Vec::new());
            }
            let joined = bridge.adopt(Shaped::new(buffer, shape, false)).map_err(explain)?;
            let mut piece = |heads: usize| {
                let count = batch * len * heads * dim;
                start += count;
                joined.narrow(0, start - count, count)?.reshape((batch, len, heads * dim))
            };
            runs.iter().map(layout).map(|heads| try_array(|which| piece(heads[which].len()))).collect()
        };
        received.into_iter().enumerate().map(split).collect()
    }
}

fn try_array<const N: usize>(make: impl FnMut(usize) -> Result<Tensor>) -> Result<[Tensor; N]> {
    let made = (0..N).map(make).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| made[index].clone()))
}

/// Added in fp32, and rounded once.
fn sum(terms: &[&Tensor]) -> Result<Tensor> {
    let (first, rest) = (terms[0], &terms[1..]);
    if rest.is_empty() {
        return Ok(first.clone());
    }
    let total = rest
        .iter()
        .try_fold(cast(first, DType::F32)?, |total, term| add(&total, &cast(term, DType::F32)?))?;
    cast(&total, first.dtype())
}

/// Collective: this rank's positions of the result, and the function, collective too, that gives their gradients.
pub(super) fn attend(comm: Comm, whole: usize, op: Attend) -> Result<(Tensor, Backward)> {
    let (ranks, Attend { q, k, v, options, heads }) = (comm.size(), op);
    let runs = (0..ranks).map(|rank| runs(heads, rank, ranks)).collect();
    let dtype = our_dtype(q.dtype()).map_err(Error::msg)?;
    let exchange = Exchange { comm, device: q.device().clone(), dtype, heads, whole, runs };
    let shapes = [&q, &k, &v].map(|x| x.shape().clone());

    let inputs = exchange.to_heads("the inputs", [&q, &k, &v], INPUTS)?;
    let attend_run = |(run, inputs): (&Run, _)| {
        let kv = run.keys.len();
        alone(inputs, &options, Heads { len: whole, kv, group: run.queries.len() / kv, ..heads })
    };
    let mine = exchange.runs[exchange.comm.rank()].iter().zip(inputs).map(attend_run);
    let (outputs, backwards): (Vec<_>, Vec<_>) = mine.collect::<Result<_>>()?;
    let [y] = exchange.to_positions("the output", outputs, OUTPUT)?;

    let y = y.reshape(&shapes[0])?;
    let backward = move |dy: &Tensor| {
        let upstream = exchange.to_heads("the output's gradient", [&dy.detach()], OUTPUT)?;
        let of_run = |(backward, [dy]): (&Backward, [Tensor; 1])| {
            let gradients = backward(&dy)?;
            try_array(|which| gradients[which].clone().ok_or(Error::BackwardNotSupported { op: "attention" }))
        };
        let gradients = backwards.iter().zip(upstream).map(of_run).collect::<Result<_>>()?;
        let gradients = exchange.to_positions("the inputs' gradients", gradients, INPUTS)?;
        Ok(try_array(|which| gradients[which].reshape(&shapes[which]))?.map(Some))
    };
    Ok((y, Box::new(backward)))
}

/// One run's attention, outside the graph.
fn alone([q, k, v]: [Tensor; 3], options: &Attention, heads: Heads) -> Result<([Tensor; 1], Backward)> {
    let op = Attend { q, k, v, options: options.clone(), heads };
    match Route::of(&op.q)? {
        Route::Host(cpu) => {
            Ok(([host::attention(cpu, &op)?], Box::new(move |dy| host::attention_backward(cpu, &op, dy))))
        }
        #[cfg(feature = "candle-cuda")]
        Route::Cuda(gpu) => {
            let mut op = op;
            let (y, statistics) = gpu.attention(&mut op)?;
            Ok(([y.clone()], Box::new(move |dy| gpu.attention_backward(&op, &y, &statistics, dy))))
        }
        Route::Portable => {
            Ok(([portable::attention(&op)?], Box::new(move |dy| portable::attention_backward(&op, dy))))
        }
    }
}
