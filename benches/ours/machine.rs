//! What the hardware can do with every rank's core busy: multiply-adds in registers, and passes over memory.
#![allow(unsafe_code)]

use std::array;
use std::hint::black_box;

use anyhow::Result;
use zero_partition::Comm;

use crate::figure::{Figure, copy_seconds, measure};

const RUNS: usize = 9;
/// Far more than a cache holds.
const BYTES: usize = 512 << 20;
/// Independent sums: enough to hide an instruction's latency, and few enough for 16 registers.
const SUMS: usize = 12;
const REPEATS: usize = 10_000_000;

pub fn limits(comm: &Comm) -> Result<Vec<Figure>> {
    let ranks = comm.size() as f64;
    let mut operations = 0;
    let multiply = |operations: &mut usize, ()| {
        *operations = 2 * SUMS * REPEATS * multiply_add();
        Ok(())
    };
    let multiplying = measure(comm, RUNS, &mut operations, |_| Ok(()), multiply)?;
    // Some processors do this faster than they copy, because a copy also fetches what it overwrites.
    let rewrite = |words: &mut Vec<u64>, ()| {
        black_box(words).iter_mut().for_each(|word| *word = !*word);
        Ok(())
    };
    let rewriting = measure(comm, RUNS, &mut vec![1; BYTES / size_of::<u64>()], |_| Ok(()), rewrite)?;
    let gigabytes = 2.0 * BYTES as f64 * ranks / 1e9;
    Ok(vec![
        Figure::rate("multiply-adds in registers", "GFLOP/s", operations as f64 * ranks / 1e9, &multiplying),
        Figure::rate("read and written by a copy", "GB/s", gigabytes, &copy_seconds(comm, RUNS, BYTES)?),
        Figure::rate("read and written in place", "GB/s", gigabytes, &rewriting),
    ])
}

#[inline(always)]
fn repeat<V: Copy>(start: V, instruction: impl Fn(V) -> V) {
    let mut sums: [V; SUMS] = array::from_fn(|_| black_box(start));
    for _ in 0..REPEATS {
        for sum in &mut sums {
            *sum = instruction(*sum);
        }
    }
    black_box(sums);
}

/// Repeats the instruction that a product of bf16 matrices is made of, and returns its number of products.
fn multiply_add() -> usize {
    #[cfg(target_arch = "x86_64")]
    if let Some(products) = x86::multiply_add() {
        return products;
    }
    let factor = black_box(0.5f32);
    repeat([1.0; 4], |sums| sums.map(|sum: f32| sum * factor + factor));
    4
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::hint::black_box;

    use zero_kernels::Isa;

    use super::repeat;

    pub fn multiply_add() -> Option<usize> {
        // SAFETY: each function runs only on a CPU that has its instructions.
        unsafe {
            match Isa::detect() {
                Isa::Avx512 if Isa::has_bf16_dot() && Isa::prefers_bf16_dot() => Some(bf16_pairs()),
                Isa::Avx512 => Some(avx512()),
                Isa::Avx2 => Some(avx2()),
                _ => None,
            }
        }
    }

    #[target_feature(enable = "avx2,fma")]
    fn avx2() -> usize {
        let factor = black_box(_mm256_set1_ps(0.5));
        repeat(factor, |sum| _mm256_fmadd_ps(factor, factor, sum));
        8
    }

    #[target_feature(enable = "avx512f")]
    fn avx512() -> usize {
        let factor = black_box(_mm512_set1_ps(0.5));
        repeat(factor, |sum| _mm512_fmadd_ps(factor, factor, sum));
        16
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    fn bf16_pairs() -> usize {
        let start = _mm512_set1_ps(0.5);
        let factors = black_box(_mm512_cvtne2ps_pbh(start, start));
        repeat(start, |sum| _mm512_dpbf16_ps(sum, factors, factors));
        32
    }
}
