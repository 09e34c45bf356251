//! Every op through candle on the device, forward and backward, against its formula in f64.

#[path = "../../crates/zero-candle/src/ops/tests/case.rs"]
#[allow(dead_code, reason = "the host's tests use the rest")]
mod case;
#[path = "../../crates/zero-candle/src/ops/tests/formulas.rs"]
mod op;

use candle_core::{DType, Device, Tensor};
use case::*;
use op::{DECODER, ENCODER, Mode};
use zero_candle::{compute_device, ops};
use zero_simulator::{Counts, Simulator};

fn on_gpu(test: impl FnOnce(&Device)) {
    Simulator::new().run(|| test(&compute_device(&zero_partition::Device::cuda(0).unwrap()).unwrap()));
}

fn variables(case: &Case, dtype: DType, device: &Device) -> Vec<Tensor> {
    case.inputs_in(dtype).iter().map(|x| variable(&x.to_device(device).unwrap())).collect()
}

/// `roundings` is how often the route may round an operand of `case` to half precision on the way.
fn check(case: &Case, dtype: DType, device: &Device, roundings: f64) {
    let got = case.run(&variables(case, dtype, device));
    for (index, (got, want)) in got.iter().zip(case.exact(dtype)).enumerate() {
        assert!(got.device().is_cuda());
        let slack = FP32_SUMS + case.slack + roundings * rounding(dtype);
        assert_close(got, &want, slack, &format!("{} in {dtype:?}, result {index}", case.name));
    }
}

fn check_fused(cases: impl IntoIterator<Item = Case>, dtypes: &[DType], device: &Device) {
    for case in cases {
        let roundings = match case.name.split(' ').next().unwrap() {
            // Rotated queries and keys, probabilities or their gradient, and a gradient before it is turned back.
            "attention" => 4.0,
            // The term that cuBLAS adds to, or the gradient of the logits or of the patches.
            "linear" | "lora" | "conv2d" | "cross_entropy" | "norms" => 1.0,
            _ => 0.0,
        };
        dtypes.iter().for_each(|&dtype| check(&case, dtype, device, roundings));
    }
}

#[test]
fn every_fused_op() {
    on_gpu(|device| {
        let more = [op::padded_embedding(), op::head_norms(), op::embedding(9, 5, &[3, 7], DType::U32)];
        check_fused(op::every_op().into_iter().chain(more), &DTYPES, device);
    });
}

#[test]
fn every_portable_op() {
    on_gpu(|device| {
        ops::with_portable(|| op::every_op().iter().for_each(|case| check(case, DType::BF16, device, 4.0)))
    });
}

#[test]
fn attention_on_tensor_cores() {
    let packed = Mode { documents: &[&[1, 40, 0, 2, 24]], window: Some(19), ..DECODER };
    on_gpu(|device| {
        check_fused(
            [op::attention(1, 67, 2, 1, 64), ENCODER.case([1, 19, 1, 1, 128])],
            &[DType::BF16],
            device,
        );
        check_fused([packed.case([1, 67, 1, 1, 64])], &[DType::F16], device);
    });
}

#[test]
fn attention_scores_in_the_thousands() {
    on_gpu(|device| check_fused([op::large_scores()], &DTYPES, device));
}

#[test]
fn views_give_the_same_bits() {
    let shifted = |x: &Tensor| {
        x.flatten_all()?.pad_with_zeros(0, 3, 0)?.narrow(0, 3, x.elem_count())?.reshape(x.shape())
    };
    let transposed = |x: &Tensor| x.transpose(0, x.rank() - 1)?.contiguous()?.transpose(0, x.rank() - 1);
    on_gpu(|device| {
        for case in op::every_op() {
            let inputs = variables(&case, DType::BF16, device);
            let want = case.run(&inputs);
            for view in [&shifted as &dyn Fn(&Tensor) -> candle_core::Result<Tensor>, &transposed] {
                let views: Vec<_> = inputs.iter().map(|x| view(x).unwrap()).collect();
                let got = results((case.op)(&views).unwrap(), &inputs);
                assert!(got.iter().map(numbers).eq(want.iter().map(numbers)), "{}", case.name);
            }
        }
    });
}

#[test]
fn recording_an_op_costs_the_device_nothing() {
    on_gpu(|device| {
        let cost = |case: &Case, inputs: &[Tensor]| {
            let before = Counts::now();
            let _output = (case.op)(inputs).unwrap();
            Counts::now().since(before)
        };
        // Five arguments need two tokens.
        for case in [op::rms_norm(&[3, 8]), op::lora(&[3, 8], 8, 2, 0.0), op::attention(1, 3, 2, 1, 4)] {
            let recorded = variables(&case, DType::BF16, device);
            let plain: Vec<_> = recorded.iter().map(Tensor::detach).collect();
            cost(&case, &plain);
            assert_eq!(cost(&case, &recorded), cost(&case, &plain), "{}", case.name);
        }
    });
}
