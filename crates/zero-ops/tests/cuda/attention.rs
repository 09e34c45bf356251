//! Attention, on tensor cores and without them.

use zero_ops::DType::{self, BF16, F16, F32};
use zero_ops::cuda::{Attention, View};
use zero_simulator::Counts;

use crate::exact::{Exact, softmax, sum};
use crate::gpu::{Gpu, on_simulator};

/// Each position's document, from the documents' lengths in each sequence.
pub fn bounds(sequences: &[&[u32]]) -> Vec<[u32; 2]> {
    let mut bounds = Vec::new();
    for lengths in sequences {
        let mut start = 0;
        for &len in *lengths {
            bounds.extend((0..len).map(|_| [start, start + len]));
            start += len;
        }
    }
    bounds
}

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    dim: usize,
    heads: usize,
    kv_heads: usize,
    /// The lengths of each sequence's documents.
    sequences: &'static [&'static [u32]],
    causal: bool,
    window: Option<usize>,
    /// What every score has in common. Qwen2's biases make it thousands, which half precision cannot add to.
    offset: f32,
    skipped: usize,
}

const PLAIN: Case = Case {
    dtype: BF16,
    dim: 64,
    heads: 1,
    kv_heads: 1,
    sequences: &[&[1]],
    causal: true,
    window: None,
    offset: 0.0,
    skipped: 0,
};

fn check(gpu: &Gpu, case: Case) {
    let Case { dtype, dim, heads, kv_heads, sequences, causal, window, offset, skipped } = case;
    let (documents, batch) = (bounds(sequences), sequences.len());
    let (len, scale) = (documents.len() / batch, (dim as f64).sqrt().recip());
    let common = (offset * (dim as f32).sqrt()).sqrt();
    let scored = |heads: usize| {
        let value = |index| if index % dim == 0 && offset > 0.0 { common } else { 2.0 * gpu.uniform() };
        gpu.input(dtype, skipped, batch * len * heads * dim, value)
    };
    let (q, k) = (scored(heads), scored(kv_heads));
    let (v, dy) =
        (gpu.random(dtype, k.values.len()), gpu.input(dtype, skipped, q.values.len(), |_| gpu.uniform()));

    // Tensor cores take probabilities and the scores' gradients in the inputs' dtype.
    let operand = |value: Exact| if [64, 128].contains(&dim) { value.stored(dtype) } else { value.or(1e-37) };
    let mut y = vec![Exact::default(); q.values.len()];
    let [mut dq, mut dk, mut dv] = [&q, &k, &v].map(|input| vec![Exact::default(); input.values.len()]);
    let add = |total: &mut Exact, term: Exact| {
        *total = Exact { value: total.value + term.value, slack: total.slack + sum(1, |_| term).slack };
    };
    for (token, head) in (0..batch * len).flat_map(|token| (0..heads).map(move |head| (token, head))) {
        let (position, [start, end], at) = (token % len, documents[token], (token * heads + head) * dim);
        let sees =
            |&key: &usize| (!causal || key <= position) && window.is_none_or(|w| key.abs_diff(position) < w);
        let place = |key| ((token - position + key) * kv_heads + head / (heads / kv_heads)) * dim;
        let keys: Vec<_> = (start as usize..end as usize).filter(sees).map(place).collect();
        let scores: Vec<_> =
            keys.iter().map(|key| sum(dim, |i| q.at(at + i) * k.at(key + i)) * scale).collect();
        let p = softmax(&scores);
        for i in 0..dim {
            y[at + i] = keys.iter().zip(&p).map(|(key, &p)| operand(p) * v.at(key + i)).sum();
        }
        let delta = sum(dim, |i| y[at + i].stored(dtype) * dy.at(at + i));
        for (key, &p) in keys.iter().zip(&p) {
            let d_score = operand(p * (sum(dim, |i| dy.at(at + i) * v.at(key + i)) - delta)) * scale;
            for i in 0..dim {
                add(&mut dq[at + i], d_score * k.at(key + i));
                add(&mut dk[key + i], d_score * q.at(at + i));
                add(&mut dv[key + i], operand(p) * dy.at(at + i));
            }
        }
    }

    let uploaded = gpu.upload(documents.as_flattened());
    let has_documents = sequences.iter().any(|lengths| lengths.len() > 1);
    let op =
        Attention::new(q.view(), k.view(), v.view(), len, heads, kv_heads, dim).causal(causal).window(window);
    let op = op.documents(has_documents.then(|| View::new(&uploaded)));
    let (got, statistics) = gpu.kernels.attention(&op).unwrap();
    gpu.expect(&format!("y of {case:?}"), &got, dtype, &y);
    let gradients = gpu.kernels.attention_backward(&op, got.view(), statistics.view(), dy.view()).unwrap();
    for ((got, want), name) in gradients.iter().zip([dq, dk, dv]).zip(["dq", "dk", "dv"]) {
        gpu.expect(&format!("{name} of {case:?}"), got, dtype, &want);
    }
}

#[test]
fn tensor_cores_at_awkward_lengths_with_grouped_queries() {
    on_simulator(|gpu| {
        for (dtype, dim) in [(BF16, 64), (F16, 64), (BF16, 128), (F16, 128)] {
            check(gpu, Case { dtype, dim, ..PLAIN });
            check(
                gpu,
                Case { dtype, dim, heads: 6, kv_heads: 2, sequences: &[&[19], &[19]], skipped: 1, ..PLAIN },
            );
        }
        // The simulator's two multiprocessors are filled by splitting these groups in two and in three.
        check(gpu, Case { heads: 4, sequences: &[&[9], &[9]], ..PLAIN });
        check(gpu, Case { dim: 128, heads: 6, kv_heads: 2, sequences: &[&[9]], ..PLAIN });
        check(gpu, Case { dtype: F16, heads: 2, sequences: &[&[129]], ..PLAIN });
        check(gpu, Case { dim: 128, sequences: &[&[197]], ..PLAIN });
    });
}

#[test]
fn tensor_cores_with_documents_windows_and_no_causality() {
    on_simulator(|gpu| {
        let packed: &[&[u32]] = &[&[1, 70, 3, 76], &[131, 19]];
        check(gpu, Case { sequences: packed, ..PLAIN });
        check(
            gpu,
            Case { dtype: F16, dim: 128, sequences: packed, causal: false, window: Some(20), ..PLAIN },
        );
        check(gpu, Case { heads: 2, sequences: &[&[300]], window: Some(9), ..PLAIN });
        check(gpu, Case { dim: 128, sequences: &[&[140]], window: Some(1), ..PLAIN });
        check(gpu, Case { dtype: F16, sequences: &[&[133]], causal: false, ..PLAIN });
        check(gpu, Case { dtype: F16, sequences: &[&[200]], window: Some(110), ..PLAIN });
    });
}

#[test]
fn other_head_sizes_and_fp32() {
    on_simulator(|gpu| {
        check(gpu, Case { dtype: F32, dim: 1, ..PLAIN });
        check(gpu, Case { dtype: F32, heads: 2, sequences: &[&[35]], ..PLAIN });
        check(gpu, Case { dim: 6, heads: 6, kv_heads: 3, sequences: &[&[9], &[9]], skipped: 1, ..PLAIN });
        check(gpu, Case { dtype: F16, dim: 136, sequences: &[&[11]], causal: false, ..PLAIN });
        check(gpu, Case { dim: 16, sequences: &[&[2, 68], &[69, 1]], window: Some(40), ..PLAIN });
        check(
            gpu,
            Case { dtype: F32, dim: 5, sequences: &[&[41, 9]], causal: false, window: Some(19), ..PLAIN },
        );
    });
}

#[test]
fn scores_in_the_thousands() {
    on_simulator(|gpu| {
        for (dtype, dim) in [(BF16, 64), (F16, 64), (BF16, 128), (F16, 128), (BF16, 24), (F32, 64)] {
            check(gpu, Case { dtype, dim, sequences: &[&[70]], offset: 4000.0, ..PLAIN });
        }
    });
}

#[test]
fn a_nan_in_a_query_shows_in_its_own_row() {
    on_simulator(|gpu| {
        let (len, dim, documents) = (40, 64, gpu.upload(bounds(&[&[20, 20]]).as_flattened()));
        let q =
            gpu.input(BF16, 0, len * dim, |index| if index == 3 * dim { f32::NAN } else { gpu.uniform() });
        let (k, v) = (gpu.random(BF16, len * dim), gpu.random(BF16, len * dim));
        let op = Attention::new(q.view(), k.view(), v.view(), len, 1, 1, dim)
            .documents(Some(View::new(&documents)));
        let before = Counts::now();
        let (y, _) = gpu.kernels.attention(&op).unwrap();
        assert_eq!(Counts::now().since(before).launches, 1);
        for (index, value) in gpu.read(&y).into_iter().enumerate() {
            assert_eq!(value.is_nan(), index / dim == 3, "element {index}");
        }
    });
}
