//! Ops of one element each, rope and embeddings.

use std::f64::consts::{FRAC_2_PI, PI};

use zero_ops::cuda::{Rotation, View};
use zero_ops::{DType, Gelu, Mask};

use crate::attention::bounds;
use crate::exact::{Exact, FP32, rounded, sum, table};
use crate::gpu::{FLOATS, mask_factor, on_simulator};

/// One element, less than a quad, and more than a tile; each on a quad and off it.
const SIZES: [(usize, usize); 4] = [(0, 1), (1, 3), (0, 4099), (3, 1030)];

fn each(len: usize, entry: impl Fn(usize) -> Exact) -> Vec<Exact> {
    (0..len).map(entry).collect()
}

#[test]
fn casts_round_as_the_host_does() {
    on_simulator(|gpu| {
        let mut values: Vec<_> = (0..501).map(|index| gpu.uniform() * 2f32.powi(index % 50 - 30)).collect();
        values.extend([1.0 + 1.0 / 256.0, 1.0 + 3.0 / 2048.0, 65520.0, f32::MAX, f32::NEG_INFINITY]);
        let wide = gpu.upload(&values);
        for dtype in FLOATS {
            let want: Vec<_> = values.iter().map(|&value| rounded(value, dtype)).collect();
            assert_eq!(gpu.read(&gpu.kernels.cast(View::new(&wide), dtype).unwrap()), want, "{dtype}");
        }
    });
}

#[test]
fn sums_relu_swiglu_and_squared_error() {
    on_simulator(|gpu| {
        for (dtype, (skipped, len)) in FLOATS.into_iter().flat_map(|dtype| SIZES.map(|size| (dtype, size))) {
            let a = gpu.input(dtype, skipped, len, |index| gpu.uniform() * [8.0, 0.0, 100.0][index % 3]);
            let (b, dy, upstream) =
                (gpu.random(dtype, len), gpu.random(dtype, len), gpu.random(DType::F32, 1));
            let (k, x, y, scalar) = (&gpu.kernels, a.view(), b.view(), upstream.view());
            let expect = |op: &str, got, want: &dyn Fn(usize) -> Exact| {
                gpu.expect(&format!("{op} of {len} {dtype}"), &got, dtype, &each(len, want));
            };
            expect("add", k.add(x, y).unwrap(), &|i| a.at(i) + b.at(i));
            expect("scale", k.scale(x, scalar, dtype).unwrap(), &|i| a.at(i) * upstream.at(0));
            expect("relu", k.where_positive(x, y).unwrap(), &|i| b.at(i) * f64::from(a.values[i] > 0.0));

            let sigmoid = |i: usize| Exact::computed(1.0 / (1.0 + (-a.values[i]).exp())).or(1e-37);
            expect("swiglu", k.swiglu(x, y).unwrap(), &|i| sigmoid(i) * a.at(i) * b.at(i));
            let [d_gate, d_up] = k.swiglu_backward(x, y, dy.view()).unwrap();
            let slope = |i| sigmoid(i) * (a.at(i) * (Exact::from(1.0) - sigmoid(i)) + 1.0);
            expect("d_gate", d_gate, &|i| dy.at(i) * b.at(i) * slope(i));
            expect("d_up", d_up, &|i| dy.at(i) * a.at(i) * sigmoid(i));

            let error = |i| a.at(i) - b.at(i);
            let total = [sum(len, |i| error(i) * error(i))];
            gpu.expect("squared_error", &k.squared_error(x, y).unwrap(), DType::F32, &total);
            expect("its gradient", k.squared_error_backward(x, y, scalar).unwrap(), &|i| {
                error(i) * 2.0 * upstream.at(0)
            });
        }
    });
}

fn density(x: f64) -> f64 {
    (-0.5 * x * x).exp() / (2.0 * PI).sqrt()
}

/// The normal distribution, by its Taylor series, whose terms all have one sign.
fn normal_below(x: f64) -> f64 {
    if x.abs() > 8.0 {
        return f64::from(x > 0.0);
    }
    let terms =
        (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    0.5 + density(x) * terms.sum::<f64>()
}

#[test]
fn both_gelus_are_right_and_finite_far_from_zero() {
    on_simulator(|gpu| {
        for (dtype, form) in FLOATS.into_iter().flat_map(|dtype| [(dtype, Gelu::Erf), (dtype, Gelu::Tanh)]) {
            let (len, far) = (301, if dtype == DType::F16 { 6e4 } else { 1e30 });
            let x = gpu.input(dtype, 1, len, |index| gpu.uniform() * [5.0, 1.0, 60.0, far][index % 4]);
            let dy = gpu.random(dtype, len);
            // The gate that multiplies x, and its slope.
            let gate = |x: f64| match form {
                Gelu::Erf => (normal_below(x), density(x)),
                _ => {
                    let tanh = (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh();
                    (
                        0.5 + 0.5 * tanh,
                        0.5 * (1.0 - tanh * tanh) * FRAC_2_PI.sqrt() * (1.0 + 3.0 * 0.044715 * x * x),
                    )
                }
            };
            let y = each(len, |i| Exact::from(gate(x.values[i]).0).or(FP32) * x.at(i));
            gpu.expect(&format!("{form:?} {dtype}"), &gpu.kernels.gelu(x.view(), form).unwrap(), dtype, &y);
            // The tanh form's slope multiplies 1 - sigmoid, which is known to a rounding, by up to 50.
            let dx = each(len, |i| {
                let (gate, slope) = gate(x.values[i]);
                Exact::from(gate + x.values[i] * slope).or(8.0 * FP32) * dy.at(i)
            });
            let got = gpu.kernels.gelu_backward(x.view(), dy.view(), form).unwrap();
            gpu.expect(&format!("{form:?} {dtype} backward"), &got, dtype, &dx);
        }
    });
}

#[test]
fn dropout_draws_the_hosts_mask() {
    on_simulator(|gpu| {
        for (seed, ((skipped, len), p)) in SIZES.into_iter().zip([0.5, 1.0, 0.3, 0.9]).enumerate() {
            let (mask, dtype) = (Mask::new(p, seed as u64), FLOATS[seed % 3]);
            let (x, factors) = (gpu.input(dtype, skipped, len, |_| gpu.uniform()), mask_factor(mask, len));
            let got = gpu.kernels.dropout(x.view(), mask.unwrap()).unwrap();
            gpu.expect("dropout", &got, dtype, &each(len, |i| x.at(i) * factors[i]));
        }
    });
}

#[test]
fn rope_turns_both_ways_and_restarts_in_each_document() {
    on_simulator(|gpu| {
        let (len, heads) = (7, 3);
        let documents = bounds(&[&[2, 5], &[1, 3, 3]]);
        let uploaded = gpu.upload(documents.as_flattened());
        for (index, half) in [1, 5, 32, 131].into_iter().enumerate() {
            let (dtype, back, restarts) = (FLOATS[index % 3], index % 2 == 1, index > 1);
            // Angles as large as those of a million positions.
            let frequencies: Vec<_> = (0..half).map(|pair| 2e5 * 0.7f32.powi(pair as i32)).collect();
            let x = gpu.input(dtype, index % 2, 2 * len * heads * 2 * half, |_| gpu.uniform());
            let want = table(2 * len * heads, 2 * half, |row, col| {
                let position =
                    row / heads % len - if restarts { documents[row / heads][0] as usize } else { 0 };
                let angle = f64::from(position as f32 * frequencies[col % half]);
                let sign = if (col < half) == back { 1.0 } else { -1.0 };
                let at = |col: usize| x.at(row * 2 * half + col % (2 * half));
                at(col) * Exact::from(angle.cos()).or(FP32)
                    + at(col + half) * Exact::from(sign * angle.sin()).or(FP32)
            });
            let op = Rotation::new(&frequencies, len, heads)
                .back(back)
                .documents(restarts.then(|| View::new(&uploaded)));
            gpu.expect(&format!("{half} pairs"), &gpu.kernels.rope(x.view(), &op).unwrap(), dtype, &want);
        }
    });
}

#[test]
fn embeddings_sum_repeated_ids_and_skip_the_padding_row() {
    on_simulator(|gpu| {
        for (dtype, (count, width, tokens)) in FLOATS.into_iter().zip([(1, 1, 1), (9, 387, 70), (5, 6, 300)])
        {
            let ids: Vec<_> = (0..tokens).map(|_| gpu.below(count.max(2) - 1)).collect();
            let narrow = gpu.upload(&ids.iter().map(|&id| id as u32).collect::<Vec<_>>());
            let wide = gpu.upload(&ids.iter().map(|&id| id as i64).collect::<Vec<_>>());
            let (weight, dy) = (gpu.random(dtype, count * width), gpu.random(dtype, tokens * width));
            for (view, padding) in [(View::new(&narrow), None), (View::new(&wide), Some(2))] {
                let y = gpu.kernels.embedding(weight.view(), width, view).unwrap();
                gpu.expect(
                    "rows",
                    &y,
                    dtype,
                    &table(tokens, width, |token, col| weight.at(ids[token] * width + col)),
                );
                let want = table(count, width, |id, col| {
                    let uses = (0..tokens).filter(|&token| ids[token] == id && Some(id as u32) != padding);
                    uses.map(|token| dy.at(token * width + col)).sum()
                });
                let got = gpu.kernels.embedding_backward(count, width, view, dy.view(), padding).unwrap();
                gpu.expect("gradient", &got, dtype, &want);
            }
        }
    });
}
