//! A block's scores in fp32, with a row for each key and a column for each query.
//!
//! Each query then has a lane to itself, so its softmax needs no sum across lanes, and no row has a tail.

use std::ops::Range;

use crate::host::scratch::Scratch;
use crate::host::simd::{Simd, vectorised, vectors};
use crate::host::target::MatrixMut;
use crate::host::view::Matrix;
use crate::host::{Cpu, Result};

/// The stacked queries in a block: the widest tile of a product, and few, since half of the square that a causal block
/// shares with its own keys is masked.
pub(super) const BLOCK: usize = 64;

/// A number for each query of a block.
type Row = [f32; BLOCK];

/// Scores, probabilities, or the gradient of either. Columns past the block's queries hold nothing of use.
pub(super) struct Scores {
    values: Scratch,
    keys: usize,
    queries: usize,
}

impl Scores {
    /// Room for a block that sees at most this many keys.
    pub fn new(most_keys: usize) -> Result<Self> {
        Ok(Self { values: Scratch::new(most_keys * BLOCK)?, keys: 0, queries: 0 })
    }

    /// Takes a block's shape, and returns the rows to write.
    pub fn reshape(&mut self, keys: usize, queries: usize) -> MatrixMut<'_> {
        (self.keys, self.queries) = (keys, queries);
        self.values.matrix_mut(BLOCK)
    }

    pub fn matrix(&self) -> Matrix<'_> {
        self.values.matrix(BLOCK).block(0..self.keys, 0..self.queries)
    }

    fn rows(&mut self) -> &mut [Row] {
        &mut self.values.as_chunks_mut().0[..self.keys]
    }

    /// Hides from each query the keys outside its `visible` range.
    pub fn mask(&mut self, cpu: Cpu, visible: impl Iterator<Item = Range<usize>>) {
        let (mut starts, mut lens) = ([0; BLOCK], [0; BLOCK]);
        let mut unmasked = 0..if self.queries == BLOCK { usize::MAX } else { 0 };
        for (query, keys) in visible.enumerate() {
            (starts[query], lens[query]) = (keys.start as u32, keys.len() as u32);
            unmasked = unmasked.start.max(keys.start)..unmasked.end.min(keys.end);
        }
        let rows = self.rows();
        vectorised!(cpu, |_s| for (key, row) in rows.iter_mut().enumerate() {
            if !unmasked.contains(&key) {
                for query in 0..BLOCK {
                    let seen = (key as u32).wrapping_sub(starts[query]) < lens[query];
                    row[query] = if seen { row[query] } else { f32::NEG_INFINITY };
                }
            }
        });
    }

    /// Replaces each query's scores with the softmax of `scale` times them.
    pub fn softmax(&mut self, cpu: Cpu, scale: f32) {
        let rows = self.rows();
        vectorised!(cpu, |s| {
            let (mut largest, mut sums) = ([f32::MIN; BLOCK], [0.0; BLOCK]);
            for row in &*rows {
                vectors!(s, BLOCK, |at| {
                    let larger = s.max(s.read(&row[..], at), s.read(&largest[..], at));
                    s.write(&mut largest[..], at, larger);
                });
            }
            for row in &mut *rows {
                vectors!(s, BLOCK, |at| {
                    let power = s.exp((s.read(&row[..], at) - s.read(&largest[..], at)) * s.splat(scale));
                    let sum = s.read(&sums[..], at) + power;
                    s.write(&mut row[..], at, power);
                    s.write(&mut sums[..], at, sum);
                });
            }
            let factors = sums.map(f32::recip);
            for row in &mut *rows {
                vectors!(s, BLOCK, |at| {
                    let probability = s.read(&row[..], at) * s.read(&factors[..], at);
                    s.write(&mut row[..], at, probability);
                });
            }
        });
    }

    /// Replaces the gradient of the probabilities `p`, which [`softmax`](Self::softmax) made, with that of the scores.
    pub fn softmax_backward(&mut self, cpu: Cpu, p: &Self, scale: f32) {
        let (rows, p): (_, &[Row]) = (self.rows(), p.values.as_chunks().0);
        vectorised!(cpu, |s| {
            let mut means = [0.0; BLOCK];
            for (dp, p) in rows.iter().zip(p) {
                vectors!(s, BLOCK, |at| {
                    let mean = s.mul_add(s.read(&p[..], at), s.read(&dp[..], at), s.read(&means[..], at));
                    s.write(&mut means[..], at, mean);
                });
            }
            for (dp, p) in rows.iter_mut().zip(p) {
                vectors!(s, BLOCK, |at| {
                    let deviation = s.read(&dp[..], at) - s.read(&means[..], at);
                    s.write(&mut dp[..], at, s.read(&p[..], at) * s.splat(scale) * deviation);
                });
            }
        });
    }
}
