//! Every vector kernel against its twin, bit for bit, and the twins against fp64.

use fastrand::Rng;
use zero_kernels::*;

const LENGTHS: [usize; 11] = [0, 1, 7, 8, 9, 15, 17, 1023, 1024, 1025, 3001];
const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn cases() -> impl Iterator<Item = (Isa, usize, Rng)> {
    Isa::supported().flat_map(|isa| LENGTHS.map(|len| (isa, len, Rng::with_seed(len as u64))))
}

fn moderate(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() - 0.5) * 2f32.powi(rng.i32(-12..8))).collect()
}

/// Any bit pattern: subnormals, infinities and NaNs too.
fn arbitrary<T: Element>(rng: &mut Rng, len: usize) -> Vec<T> {
    let mut values: Vec<T> = bytemuck::zeroed_vec(len);
    rng.fill(bytemuck::cast_slice_mut(&mut values));
    values
}

#[track_caller]
fn assert_same<T: Element>(got: &[T], want: &[T]) {
    assert_eq!(got.len(), want.len());
    for i in 0..got.len() {
        let (got, want) = (twin::get(Slice::new(got), i), twin::get(Slice::new(want), i));
        let same = got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan());
        assert!(same, "element {i}: kernel {got:e}, twin {want:e}");
    }
}

fn check_cast<A: Element, B: Element>(isa: Isa, from: &[A]) {
    let mut got: Vec<B> = bytemuck::zeroed_vec(from.len());
    let mut want = got.clone();
    cast(isa, Slice::new(from), SliceMut::new(&mut got));
    twin::cast(Slice::new(from), SliceMut::new(&mut want));
    assert_same(&got, &want);
}

#[test]
fn casts_match_on_any_bits() {
    for (isa, len, mut rng) in cases() {
        for (from, to) in FLOATS.into_iter().flat_map(|from| FLOATS.map(|to| (from, to))) {
            with_element!(from, A => with_element!(to, B => check_cast::<A, B>(isa, &arbitrary(&mut rng, len))));
        }
    }
}

#[test]
fn casts_round_ties_to_even_and_overflow_to_infinity() {
    let ties: Vec<f32> =
        (0..1u32 << 16).flat_map(|i| [i << 16 | 0x8000, i << 16 | 0x1000]).map(f32::from_bits).collect();
    for isa in Isa::supported() {
        check_cast::<f32, bf16>(isa, &ties);
        check_cast::<f32, f16>(isa, &ties);
        let mut half = [f16::ZERO; 32];
        cast(isa, Slice::new(&[65520.0f32; 32]), SliceMut::new(&mut half));
        assert_eq!(half, [f16::INFINITY; 32]);
    }
}

#[test]
fn accumulation_keeps_the_order_of_mixed_terms() {
    for (isa, len, mut rng) in cases() {
        let (a, b, c) = (moderate(&mut rng, len), arbitrary::<f16>(&mut rng, len), moderate(&mut rng, len));
        let c: Vec<bf16> = c.into_iter().map(bf16::from_f32).collect();
        let terms = [Slice::new(&a), Slice::new(&b), Slice::new(&c)];
        for (fresh, count) in [(true, 0), (true, 3), (false, 1), (false, 3)] {
            let mut got = moderate(&mut rng, len);
            let mut want = got.clone();
            accumulate(isa, &mut got, fresh, &terms[..count]);
            twin::accumulate(&mut want, fresh, &terms[..count]);
            assert_same(&got, &want);
        }
    }
}

#[test]
fn the_norm_ignores_order_and_cuts_and_matches_fp64() {
    for (isa, len, mut rng) in cases() {
        for magnitude in [-140, -60, -27, -3, 0, 17, 60, 119] {
            let mut values: Vec<f32> = moderate(&mut rng, len)
                .iter()
                .map(|&v| (f64::from(v) * 2f64.powi(magnitude)) as f32)
                .collect();
            let whole = square_sum(isa, &values);
            assert_eq!(whole, twin::square_sum(&values));
            assert_eq!(SquareSum::from_bytes(whole.to_bytes()), whole);

            // Each term is rounded to 2^-49 of the largest, and there are under 2^12 of them.
            let want = values.iter().map(|&v| f64::from(v).powi(2)).sum::<f64>().sqrt();
            let got = whole.norm().unwrap();
            assert!((got - want).abs() <= want * 2f64.powi(-37), "norm {got:e}, fp64 {want:e}");

            rng.shuffle(&mut values);
            let (head, tail) = values.split_at(rng.usize(..=len));
            assert_eq!(square_sum(isa, tail).merge(square_sum(isa, head)), whole);
        }
    }
}

#[test]
fn the_norm_follows_values_that_rise_and_fall_along_the_way() {
    let mut rng = Rng::with_seed(0);
    let run = |exponent| moderate(&mut rng, 5000).into_iter().map(move |value| value * 2f32.powi(exponent));
    let values: Vec<f32> = [-100, -70, -75, -20, 5, -20, -60, 7].into_iter().flat_map(run).collect();
    for (isa, len) in Isa::supported().flat_map(|isa| (1..=8).map(move |runs| (isa, runs * 5000))) {
        assert_eq!(square_sum(isa, &values[..len]), twin::square_sum(&values[..len]));
    }
}

#[test]
fn one_non_finite_value_anywhere_voids_the_norm() {
    for (isa, len, mut rng) in cases().filter(|case| case.1 > 0) {
        assert!(square_sum(isa, &vec![f32::MAX; len]).norm().unwrap().is_finite());
        for bad in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
            for at in [0, len / 2, len - 1] {
                let mut values = moderate(&mut rng, len);
                values[at] = bad;
                assert_eq!(square_sum(isa, &values).merge(square_sum(isa, &[1.0])).norm(), None);
            }
        }
    }
}

const STEP: AdamStep = AdamStep {
    gradient_scale: 0.25,
    l2: 0.02,
    shrink: 0.999,
    betas: [0.9, 0.99],
    complements: [0.1, 0.01],
    step_size: 0.03,
    deviation_scale: 3.0,
    eps: 1e-6,
};

/// The weights start `skew` elements into their memory.
fn check_adam<T: Element>(isa: Isa, len: usize, skew: usize, rng: &mut Rng) {
    let gradient = &moderate(rng, len)[..];
    let start = [moderate(rng, len), moderate(rng, len), moderate(rng, len).iter().map(|v| v * v).collect()];
    let run = |kernel: &dyn Fn(AdamShard<'_>)| {
        let mut state = start.clone();
        let mut weight: Vec<T> = bytemuck::zeroed_vec(skew + len);
        let [master, mean, variance] = &mut state;
        kernel(AdamShard {
            gradient,
            master,
            mean,
            variance,
            weight: Some(SliceMut::new(&mut weight[skew..])),
        });
        (state.concat(), weight)
    };
    let (got, want) = (run(&|shard| adam(isa, STEP, shard)), run(&|shard| twin::adam(STEP, shard)));
    assert_same(&got.0, &want.0);
    assert_same(&got.1, &want.1);
}

#[test]
fn adam_matches_its_twin() {
    for (isa, len, mut rng) in cases() {
        for dtype in FLOATS {
            with_element!(dtype, T => check_adam::<T>(isa, len, 0, &mut rng));
        }
    }
}

#[test]
fn adam_writes_long_weights_past_the_cache_at_any_alignment() {
    let mut rng = Rng::with_seed(0);
    for (dtype, skew) in [(DType::BF16, 0), (DType::BF16, 3), (DType::F16, 8), (DType::F32, 0)] {
        with_element!(dtype, T => check_adam::<T>(Isa::detect(), (1 << 16) + 13, skew, &mut rng));
    }
}

#[test]
fn adam_follows_the_formula_and_flushes_subnormal_moments() {
    let (mut master, mut mean, mut variance) =
        ([2.0, 0.0], [0.5, f32::MIN_POSITIVE], [0.25, f32::MIN_POSITIVE]);
    let shard = AdamShard {
        gradient: &[4.0, 0.0],
        master: &mut master,
        mean: &mut mean,
        variance: &mut variance,
        weight: None,
    };
    twin::adam(STEP, shard);
    let g = 4.0 * 0.25 + 0.02 * 2.0f64;
    let want = 2.0 * 0.999 - 0.03 * (0.45 + 0.1 * g) / ((0.2475 + 0.01 * g * g).sqrt() * 3.0 + 1e-6);
    assert!((f64::from(master[0]) - want).abs() <= 3e-7, "{} against {want}", master[0]);
    assert_eq!([master[1], mean[1], variance[1]], [0.0; 3]);
}

#[test]
fn momentum_matches_its_twin() {
    for (isa, len, mut rng) in cases() {
        for (signed, keeps_moment) in [(0, false), (0, true), (1, true)] {
            let (direction, carry) = ([0.9, 0.1], [0.99, 0.01]);
            let step = MomentumStep {
                gradient_scale: 0.25,
                l2: 0.02,
                shrink: 0.999,
                lr: 0.03,
                direction,
                carry,
                signed,
            };
            let [gradient, master, moment] = [(); 3].map(|()| moderate(&mut rng, len));
            let run = |kernel: &dyn Fn(MomentumShard<'_>)| {
                let (mut master, mut moment, mut half) =
                    (master.clone(), moment.clone(), vec![bf16::ZERO; len]);
                kernel(MomentumShard {
                    gradient: &gradient,
                    master: &mut master,
                    moment: keeps_moment.then_some(&mut moment[..]),
                    weight: Some(SliceMut::new(&mut half)),
                });
                ([master, moment].concat(), half)
            };
            let got = run(&|shard| momentum(isa, step, shard));
            let want = run(&|shard| twin::momentum(step, shard));
            assert_same(&got.0, &want.0);
            assert_same(&got.1, &want.1);
        }
    }
}

#[test]
fn codecs_match_on_any_blocks() {
    for (isa, len, mut rng) in cases() {
        for &code in Code::ALL {
            let ragged = Codec::new(code, rng.usize(1..200)).in_rows(rng.usize(1..400)).skip(rng.usize(..5));
            for codec in [Codec::new(code, 64), ragged] {
                let values = if rng.bool() { moderate(&mut rng, len) } else { arbitrary(&mut rng, len) };
                let (mut got, mut want) = (vec![1; codec.bytes(len)], vec![2; codec.bytes(len)]);
                encode(isa, codec, Slice::new(&values), None, &mut got);
                twin::encode(codec, Slice::new(&values), None, &mut want);
                assert!(got == want, "{codec:?} on {isa:?}");

                let terms = [&got[..], &arbitrary(&mut rng, got.len())];
                let (terms, fresh) = (&terms[..rng.usize(1..3)], rng.bool());
                with_element!(FLOATS[rng.usize(..3)], T => {
                                    let mut got: Vec<T> = arbitrary(&mut rng, len);
                                    let mut want = got.clone();
                                    for (terms, fresh) in [(terms, fresh), (&terms[terms.len() - 1..], true)] {
                decode(isa, codec, terms, SliceMut::new(&mut got), fresh);
                twin::decode(codec, terms, SliceMut::new(&mut want), fresh);
                assert_same(&got, &want);
                }
                                });
            }
        }
    }
}

#[test]
fn every_value_gets_its_nearest_level_and_an_overflow_stays_one() {
    for &code in Code::ALL {
        let (codec, mut values) = (Codec::new(code, 64), moderate(&mut Rng::with_seed(3), 1024));
        (values[5], values[70]) = (f32::NAN, f32::NEG_INFINITY);
        let (mut bytes, mut again) = (vec![0; codec.bytes(1024)], vec![0f32; 1024]);
        encode(Isa::detect(), codec, Slice::new(&values), None, &mut bytes);
        decode(Isa::detect(), codec, &[&bytes], SliceMut::new(&mut again), true);
        assert!(again[..128].iter().all(|value| !value.is_finite()), "{code:?}");
        for (index, (value, again)) in values.iter().zip(again).enumerate().skip(128) {
            let distance = |other| (code.level(other) * codec.scale(&bytes, index / 64) - value).abs();
            let least = (0..=255).map(distance).fold(f32::INFINITY, f32::min);
            // The factor and the scale are each rounded, which can move a near tie.
            assert!((again - value).abs() <= least + value.abs() * 1e-6, "{code:?}: {value} became {again}");
        }
    }
}
