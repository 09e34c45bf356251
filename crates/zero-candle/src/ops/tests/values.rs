//! Outputs and gradients, at sizes on both sides of every block's edge.

use candle_core::{DType, Device, Tensor};

use super::formulas::{self as op, DECODER, ENCODER, Mode, every_op};
use super::{Case, DTYPES, numbers, routes, variable};
use crate::ops::route::Choice;
use crate::{check_gradients, ops};

fn check(cases: impl IntoIterator<Item = Case>) {
    cases.into_iter().for_each(|case| case.assert_matches_formula());
}

#[test]
fn every_op_matches_its_formula() {
    check(every_op());
}

#[test]
fn every_op_matches_finite_differences() {
    for case in every_op().into_iter().filter(|case| !case.name.starts_with("cast")) {
        for route in [Choice::current(), Choice::Portable] {
            let verdict = route.force(|| check_gradients(&case.op, &case.inputs, 1e-2));
            verdict.unwrap_or_else(|error| panic!("{} on {route:?}: {error}", case.name));
        }
    }
}

#[test]
fn linear() {
    check([
        op::linear(&[1], 1),
        op::linear(&[3, 1, 2, 17], 65),
        op::linear(&[400, 3], 5),
        op::linear(&[13, 290], 37),
    ]);
    check([op::lora(&[1, 1], 1, 1, 0.0), op::lora(&[40, 35], 280, 8, 0.0), op::lora(&[70, 33], 9, 40, 0.5)]);
    check([
        Case { narrowed: 5, ..op::lora(&[9, 35], 21, 4, 0.0) },
        Case { narrowed: 2, ..op::linear(&[9, 35], 21) },
    ]);
}

#[test]
fn embedding() {
    check([op::embedding(259, 35, &[3, 7], DType::U32), op::embedding(1, 1, &[], DType::I64)]);
    check([op::embedding(2, 17, &[3000], DType::I64), op::padded_embedding()]);
}

#[test]
fn norms() {
    for x in [&[1][..], &[16], &[2, 33, 17], &[3, 576], &[1500, 3]] {
        check([op::rms_norm(x), op::layer_norm(x)]);
    }
    check([Case { narrowed: 1, ..op::rms_norm(&[5, 35]) }, Case { narrowed: 1, ..op::layer_norm(&[5, 35]) }]);
}

#[test]
fn elementwise() {
    check([&[][..], &[1], &[16], &[2, 3, 401]].into_iter().flat_map(op::elementwise));
}

#[test]
fn softmax_and_rope() {
    check([
        op::softmax(&[1], 0),
        op::softmax(&[3, 259], 1),
        op::softmax(&[17, 2, 3], 0),
        op::softmax(&[4, 1], 0),
    ]);
    check([op::rope(1, 1, 1, 2), op::rope(2, 19, 3, 64), op::rope(1, 300, 1, 38)]);
}

#[test]
fn attention() {
    check([op::attention(1, 1, 1, 1, 2), op::attention(2, 17, 35, 7, 8), op::attention(1, 35, 3, 1, 64)]);
    check([op::attention(1, 131, 2, 2, 10), op::attention(1, 261, 2, 1, 2)]);
}

#[test]
fn attention_with_windows_documents_and_no_rope() {
    let documents: &[&[usize]] = &[&[1, 70, 0, 2, 60], &[133]];
    for mode in [DECODER, ENCODER, Mode { rope: true, ..ENCODER }] {
        check([1, 17, 500].map(|window| Mode { window: Some(window), ..mode }.case([1, 133, 1, 1, 4])));
        check([None, Some(40)].map(|window| Mode { window, documents, ..mode }.case([2, 133, 2, 1, 6])));
    }
    check([ENCODER.case([2, 35, 6, 2, 7]), Mode { rope: false, ..DECODER }.case([1, 70, 3, 1, 128])]);
}

#[test]
fn attention_scores_in_the_thousands() {
    check([op::large_scores()]);
}

#[test]
fn gradients_pass_through_a_reshape() {
    check([Case { rounds_operands: true, ..op::head_norms() }]);
}

#[test]
fn cross_entropy() {
    check([op::cross_entropy(&[1, 1], 1, true), op::cross_entropy(&[2, 9, 35], 259, true)]);
    check([op::cross_entropy(&[7, 8], 801, true), op::cross_entropy(&[20, 4], 401, false)]);
    check([op::cross_entropy(&[1100, 3], 5, true)]);
}

#[test]
fn squared_error() {
    check([op::squared_error(&[1]), op::squared_error(&[16]), op::squared_error(&[2, 3, 401])]);
    check([Case { narrowed: 1, ..op::squared_error(&[5, 35]) }]);
}

#[test]
fn conv2d() {
    check([op::conv2d([3, 1, 8, 8], 7, [3, 3], 1, 1), op::conv2d([2, 7, 8, 8], 11, [3, 3], 2, 1)]);
    check([op::conv2d([1, 2, 5, 9], 3, [1, 4], 3, 0), op::conv2d([1, 1, 1, 1], 1, [2, 2], 1, 2)]);
}

fn tensor(values: &[f32], dtype: DType) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
}

/// Runs `test` on every route in every dtype.
fn everywhere(test: impl Fn(DType)) {
    routes().into_iter().for_each(|route| route.force(|| DTYPES.into_iter().for_each(&test)));
}

#[test]
fn casts_round_to_nearest_even_and_keep_special_values() {
    let mut rng = fastrand::Rng::with_seed(3);
    let ties = (0..2000).map(|index| f32::from_bits(0x3f80_0000 + (index << 12)));
    let special = [f32::NAN, f32::from_bits(u32::MAX), f32::INFINITY, f32::MAX, 65519.0, 65520.0, -0.0, 3e-8];
    let values: Vec<_> =
        special.into_iter().chain(ties).chain((0..4001).map(|_| f32::from_bits(rng.u32(..)))).collect();
    everywhere(|dtype| {
        let got = numbers(&ops::cast(&tensor(&values, DType::F32), dtype).unwrap());
        for (got, want) in got.into_iter().zip(numbers(&tensor(&values, dtype))) {
            assert!(got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()), "{got}, not {want}");
        }
    });
}

#[test]
fn fp16_overflow_becomes_infinite() {
    let full = |dims: (usize, usize)| variable(&tensor(&[300.0], DType::F16).broadcast_as(dims).unwrap());
    for route in routes() {
        let (x, weight) = (full((2, 19)), full((19, 19)));
        let y = route.force(|| ops::linear(&x, &weight, None, None)).unwrap();
        let gradients = ops::backward(&(&y * 300.0).unwrap()).unwrap();
        let gated = route.force(|| ops::swiglu(&x, &x)).unwrap();
        for result in [&y, gradients.get(&x).unwrap(), gradients.get(&weight).unwrap(), &gated] {
            assert!(numbers(result).iter().all(|&x| x == f64::INFINITY), "{route:?}");
        }
    }
}

#[test]
fn relu_has_no_gradient_at_zero_and_keeps_nan() {
    everywhere(|dtype| {
        let x = variable(&tensor(&[-1.0, 0.0, -0.0, 2.0, f32::NAN], dtype));
        let y = ops::relu(&x).unwrap();
        assert_eq!(numbers(&y)[..4], [0.0, 0.0, 0.0, 2.0]);
        assert!(numbers(&y)[4].is_nan());
        assert_eq!(numbers(y.backward().unwrap().get(&x).unwrap())[..4], [0.0, 0.0, 0.0, 1.0]);
    });
}

#[test]
fn extreme_arguments_give_the_limits() {
    everywhere(|dtype| {
        let softmax = |x: &[f32]| numbers(&ops::softmax(&tensor(x, dtype), 0).unwrap());
        assert_eq!(softmax(&[3e4, 3e4, -3e4, f32::NEG_INFINITY]), [0.5, 0.5, 0.0, 0.0]);
        assert!(softmax(&[1.0, f32::NAN, 2.0]).iter().all(|p| p.is_nan()));
        for form in [ops::Gelu::Erf, ops::Gelu::Tanh] {
            let x = variable(&tensor(&[-32768.0, 32768.0], dtype));
            let y = ops::gelu(&x, form).unwrap();
            assert_eq!(numbers(&y), [0.0, 32768.0]);
            assert_eq!(numbers(y.backward().unwrap().get(&x).unwrap()), [0.0, 1.0]);
        }
        let gate = variable(&tensor(&[-1024.0, 1024.0], dtype));
        let y = ops::swiglu(&gate, &tensor(&[1.0, 1.0], dtype)).unwrap();
        assert_eq!(numbers(&y), [0.0, 1024.0]);
        assert_eq!(numbers(y.backward().unwrap().get(&gate).unwrap()), [0.0, 1.0]);
    });
}

#[test]
fn ignored_rows_never_reach_the_loss_but_a_labelled_nan_does() {
    everywhere(|dtype| {
        let x = variable(&tensor(&[1.0, f32::NAN], dtype).unsqueeze(1).unwrap());
        let head = variable(&tensor(&[512.0, -512.0], dtype).unsqueeze(1).unwrap());
        let run = |labels: [i64; 2]| {
            let loss =
                ops::cross_entropy(&x, &head, &Tensor::new(&labels, &Device::Cpu).unwrap(), true).unwrap();
            let gradients = loss.backward().unwrap();
            [&loss, gradients.get(&x).unwrap(), gradients.get(&head).unwrap()].map(numbers).concat()
        };
        assert_eq!(run([1, -100]), [1024.0, 1024.0, 0.0, 1.0, -1.0]);
        assert_eq!(run([-100, -100]), [0.0; 5]);
        assert!(run([0, 0])[0].is_nan());
    });
}

#[test]
fn dropout_masks_are_fair_independent_and_the_same_on_every_route() {
    const LEN: usize = 200_000;
    let ones = Tensor::ones(LEN, DType::F32, &Device::Cpu).unwrap();
    let dropped = |p: f64, seed| numbers(&ops::dropout(&ones, p, seed).unwrap());
    let (first, second) = (dropped(0.2, 1), dropped(0.2, 2));
    assert!(first.iter().all(|&x| x == 0.0 || x == 1.25));
    // A mean of products of independent masks is 1, with a standard error below 0.0025.
    let mean = |other: &[f64]| first.iter().zip(other).map(|(a, b)| a * b).sum::<f64>() / other.len() as f64;
    for other in [&numbers(&ones), &second, &first[1..], &first[2..], &first[1024..], &first[1025..]] {
        assert!((mean(other) - 1.0).abs() < 0.01, "{}", mean(other));
    }
    for route in routes() {
        assert!(route.force(|| dropped(0.2, 1)) == first, "{route:?}");
    }
    assert!(dropped(1.0, 1).iter().all(|&x| x == 0.0) && dropped(0.0, 1).iter().all(|&x| x == 1.0));
}
