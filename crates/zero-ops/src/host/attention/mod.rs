//! Attention with grouped queries: its arguments, which keys each query sees, and sharing groups out over threads.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

mod backward;
mod group;
mod scores;

use std::ops::Range;

use zero_device::{Buffer, Slice};

use super::error::{matrix, require, rows_of};
use super::output::Output;
use super::view::Matrix;
use super::{Angles, Cpu, Result, threads};

/// The arguments of self-attention. Scores are fp32, as is their softmax.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    inputs: [Slice<'a>; 3],
    len: usize,
    heads: usize,
    kv: usize,
    dim: usize,
    causal: bool,
    window: Option<usize>,
    scale: Option<f32>,
    documents: Option<&'a [[u32; 2]]>,
    angles: Option<&'a Angles>,
}

impl<'a> Attention<'a> {
    /// `q` is `[batch, len, heads * head_dim]`, and `k` and `v` are `[batch, len, kv_heads * head_dim]`. Consecutive
    /// query heads share a key and value head. It is causal, with no rope.
    pub fn new(
        q: Slice<'a>,
        k: Slice<'a>,
        v: Slice<'a>,
        len: usize,
        heads: usize,
        kv_heads: usize,
        head_dim: usize,
    ) -> Self {
        let (inputs, kv, dim) = ([q, k, v], kv_heads, head_dim);
        let (window, scale, documents, angles) = (None, None, None, None);
        Self { inputs, len, heads, kv, dim, causal: true, window, scale, documents, angles }
    }

    /// Whether a position sees no later one.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Has a position see only those that are less than `window` away.
    #[must_use]
    pub fn window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// Multiplies the scores by this positive number, in place of `1 / sqrt(head_dim)`.
    #[must_use]
    pub fn scale(self, scale: Option<f32>) -> Self {
        Self { scale, ..self }
    }

    /// Has a position see only its own document. For each position of each sequence, `documents` holds where its
    /// document starts and where the next one does.
    #[must_use]
    pub fn documents(self, documents: Option<&'a [[u32; 2]]>) -> Self {
        Self { documents, ..self }
    }

    /// Rotates the queries and the keys first, by their positions in their documents.
    #[must_use]
    pub fn rope(self, angles: Option<&'a Angles>) -> Self {
        Self { angles, ..self }
    }

    /// Checks that `documents` cuts each sequence of `len` positions into whole documents.
    ///
    /// # Errors
    /// If it does not.
    pub fn check_documents(documents: &[[u32; 2]], len: usize) -> Result<()> {
        for (sequence, bounds) in documents.chunks(len.max(1)).enumerate() {
            let mut start = 0;
            for document in bounds.chunk_by(PartialEq::eq) {
                let (found, end) = (document[0], start + document.len());
                require!(
                    found.map(|bound| bound as usize) == [start, end],
                    "in sequence {sequence}, positions {start} to {} have the document bounds {found:?}, but \
                     need [{start}, {end}]",
                    end - 1
                );
                start = end;
            }
        }
        Ok(())
    }

    /// Checks the arguments, and returns the queries, the keys and the values.
    fn matrices(&self) -> Result<[Matrix<'a>; 3]> {
        let Self { inputs: [q, k, v], len, heads, kv, dim, .. } = *self;
        let q = rows_of("q", q, heads.saturating_mul(dim))?;
        let rows = q.rows();
        require!(heads.is_multiple_of(kv), "{heads} query heads cannot share {kv} key heads");
        require!(rows.is_multiple_of(len), "`q` has {rows} positions, but needs sequences of {len}");
        require!(self.window != Some(0), "the window is 0, but must be at least 1");
        let scale = self.score_scale();
        require!(scale > 0.0 && scale.is_finite(), "the scale is {scale}, but must be positive");
        self.angles.map(|angles| angles.cover(len, dim)).transpose()?;
        if let Some(documents) = self.documents {
            require!(
                documents.len() == rows,
                "`documents` has {} positions, but needs {rows}",
                documents.len()
            );
            Self::check_documents(documents, len)?;
        }
        Ok([q, matrix("k", k, rows, kv * dim)?, matrix("v", v, rows, kv * dim)?])
    }

    fn score_scale(&self) -> f32 {
        self.scale.unwrap_or((self.dim as f32).sqrt().recip())
    }

    /// The query heads that share a key head.
    fn group(&self) -> usize {
        self.heads / self.kv
    }

    /// The same, with only the documents of one sequence.
    fn sequence(self, index: usize) -> Self {
        Self { documents: self.documents.map(|all| &all[index * self.len..][..self.len]), ..self }
    }

    /// The keys that a position of the first sequence sees. Neither end falls as the position grows.
    #[inline(always)]
    fn visible(&self, position: usize) -> Range<usize> {
        let [start, end] =
            self.documents.map_or([0, self.len], |all| all[position].map(|bound| bound as usize));
        let window = self.window.unwrap_or(self.len);
        let ahead = if self.causal { 1 } else { window };
        start.max((position + 1).saturating_sub(window))..end.min(position.saturating_add(ahead))
    }

    /// The threads that `groups` groups can keep busy.
    fn threads(&self, groups: usize) -> usize {
        let keys = self.window.map_or(self.len, |window| self.len.min(window.saturating_mul(2)));
        threads::count(groups * self.group() * self.len * keys * self.dim)
    }
}

/// Calls `f` on all of `items`, with the threads that it may use. While there is an item for every thread, each runs
/// alone, which needs no waiting. The rest then share all the threads.
fn spread_over_threads<T: Send>(
    threads: usize,
    mut items: Vec<T>,
    f: impl Fn(Vec<T>, usize) -> Result<()> + Sync,
) -> Result<()> {
    let rest = items.split_off(items.len() - items.len() % threads);
    threads::try_for_each(threads.min(items.len()), items.into_iter(), |item| f(vec![item], 1))?;
    if rest.is_empty() { Ok(()) } else { f(rest, threads) }
}

impl Cpu {
    /// The attention's output, laid out like the queries. Memory grows linearly with the length.
    pub fn attention(self, op: &Attention<'_>) -> Result<Buffer> {
        let inputs = op.matrices()?;
        // SAFETY: the tiles cover it, and each group copies its result to all of its tile.
        unsafe { Output::like(inputs[0]) }?.filled(|y| {
            let tiles = y.tiles(op.len, op.group() * op.dim).into_iter().map(|tile| tile.2);
            let tiles: Vec<_> = tiles.enumerate().collect();
            spread_over_threads(op.threads(tiles.len()), tiles, |tiles, threads| {
                let (indices, outputs): (Vec<_>, _) = tiles.into_iter().unzip();
                group::forward(&group::load(self, op, inputs, &indices, threads)?, outputs, threads)
            })
        })
    }

    /// The gradients of the queries, the keys and the values.
    pub fn attention_backward(self, op: &Attention<'_>, dy: Slice<'_>) -> Result<[Buffer; 3]> {
        let inputs @ [q, k, v] = op.matrices()?;
        let dy = matrix("dy", dy, q.rows(), q.cols())?;
        // SAFETY: the tiles cover each, and a group writes all of its three tiles.
        let (mut dq, mut dk, mut dv) = unsafe { (Output::like(q)?, Output::like(k)?, Output::like(v)?) };
        let tiles = (dq.matrix().tiles(op.len, op.group() * op.dim).into_iter())
            .zip(dk.matrix().tiles(op.len, op.dim))
            .zip(dv.matrix().tiles(op.len, op.dim))
            .map(|(((rows, cols, dq), dk), dv)| (dy.block(rows, cols), [dq, dk.2, dv.2]));
        let tiles: Vec<_> = tiles.enumerate().collect();
        spread_over_threads(op.threads(tiles.len()), tiles, |tiles, threads| {
            let (indices, gradients): (Vec<_>, _) = tiles.into_iter().unzip();
            backward::run(&group::load(self, op, inputs, &indices, threads)?, gradients, threads)
        })?;
        Ok([dq.finish(), dk.finish(), dv.finish()])
    }
}
