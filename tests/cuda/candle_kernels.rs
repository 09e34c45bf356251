//! The simulator on PTX that nvcc made from candle's sources, and on candle's calls of cuBLAS, against candle's CPU
//! back end in double precision. None of this project's ops takes part.

use candle_core::{DType, Device, Result, Tensor};
use zero_simulator::{Finding, Simulator};

type Formula = fn(&Tensor, &Tensor) -> Result<Tensor>;

/// Values between -2 and 2 that every float dtype holds exactly.
fn random(shape: &[usize], rng: &mut fastrand::Rng) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| f64::from(rng.i32(-128..128)) / 64.0);
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap()
}

fn ids(like: &Tensor) -> Result<Tensor> {
    Tensor::new(&[4u32, 0, 4, 2, 1], like.device())
}

/// Each formula may be off by `roundings` units in the last place of its largest result.
fn check(dtypes: &[DType], shapes: [&[usize]; 2], roundings: f64, formulas: &[(&str, Formula)]) {
    Simulator::new().run(|| {
        let (gpu, mut rng) = (Device::new_cuda(0).unwrap(), fastrand::Rng::with_seed(1));
        let inputs = shapes.map(|shape| random(shape, &mut rng));
        let values = |tensor: Tensor| {
            let tensor = tensor.to_device(&Device::Cpu).unwrap().to_dtype(DType::F64).unwrap();
            tensor.flatten_all().unwrap().to_vec1::<f64>().unwrap()
        };
        for &dtype in dtypes {
            let epsilon = 0.5f64.powi(match dtype {
                DType::BF16 => 7,
                DType::F16 => 10,
                DType::F32 => 23,
                _ => 52,
            });
            let [x, y] =
                inputs.each_ref().map(|input| input.to_dtype(dtype).unwrap().to_device(&gpu).unwrap());
            for (name, formula) in formulas {
                let (got, want) =
                    (values(formula(&x, &y).unwrap()), values(formula(&inputs[0], &inputs[1]).unwrap()));
                let tolerance =
                    roundings * epsilon * want.iter().fold(0f64, |largest, value| largest.max(value.abs()));
                assert_eq!(got.len(), want.len(), "{name} in {dtype:?}");
                for (index, (got, want)) in got.iter().zip(&want).enumerate() {
                    assert!(
                        (got - want).abs() <= tolerance,
                        "{name} in {dtype:?}, element {index}: got {got}, want {want}"
                    );
                }
            }
        }
    });
}

const FLOATS: [DType; 4] = [DType::F32, DType::BF16, DType::F16, DType::F64];

#[test]
fn moving_and_choosing_elements_is_exact() {
    let formulas: &[(&str, Formula)] = &[
        ("a transposed copy", |x, _| x.transpose(0, 2)?.contiguous()),
        ("concatenation", |x, y| Tensor::cat(&[x, y], 1)),
        ("fill", |x, _| x.ones_like()),
        ("where", |x, y| x.le(y)?.where_cond(x, y)),
        ("maximum", |x, y| x.maximum(&y.neg()?)),
        ("relu", |x, _| x.relu()),
        ("floor", |x, _| x.floor()),
        ("a cast", |x, _| x.to_dtype(DType::F32)),
        ("index_select", |x, _| x.index_select(&ids(x)?, 1)),
        ("gather", |x, _| x.gather(&ids(x)?.broadcast_as((3, 5, 5))?.contiguous()?, 2)),
        ("max", |x, _| x.max(2)),
        ("min", |x, _| x.min(1)),
        ("max_pool2d", |x, _| x.unsqueeze(0)?.max_pool2d(2)),
    ];
    check(&FLOATS, [&[3, 5, 77]; 2], 0.0, formulas);
}

#[test]
fn arithmetic_and_functions_are_right_to_a_few_roundings() {
    let formulas: &[(&str, Formula)] = &[
        ("a broadcast sum", |x, y| x.broadcast_add(&y.narrow(1, 2, 1)?)),
        ("a strided product", |x, y| x.t()? * y.t()?),
        ("a quotient", |x, y| x / (y.abs()? + 1.0)?),
        ("affine", |x, _| x.affine(0.75, -0.5)),
        ("exp", |x, _| x.exp()),
        ("log", |x, _| (x.abs()? + 0.5)?.log()),
        ("sqrt", |x, _| x.abs()?.sqrt()),
        ("sin", |x, _| (x * 64.0)?.sin()),
        ("cos", |x, _| (x * 64.0)?.cos()),
        ("tanh", |x, _| x.tanh()),
        ("erf", |x, _| x.erf()),
        ("silu", |x, _| x.silu()),
        ("gelu", |x, _| x.gelu_erf()),
        ("a power", |x, _| (x.abs()? + 1.0)?.powf(1.5)),
        ("a sum", |x, _| x.sum(2)),
        ("index_add", |x, y| x.index_add(&ids(x)?, y, 1)),
        ("softmax", |x, _| candle_nn::ops::softmax_last_dim(x)),
    ];
    check(&FLOATS, [&[3, 5, 77]; 2], 3.0, formulas);
}

#[test]
fn products_and_convolutions_go_through_cublas() {
    let formulas: &[(&str, Formula)] = &[
        ("x yᵀ", |x, y| x.matmul(&y.t()?)),
        ("xᵀ y", |x, y| x.t()?.matmul(y)),
        ("a broadcast product", |x, y| x.broadcast_matmul(&y.get(0)?.get(1)?.t()?.contiguous()?)),
        ("conv2d", |x, y| x.conv2d(&y.narrow(2, 0, 3)?.narrow(3, 0, 3)?.contiguous()?, 1, 2, 1, 1)),
    ];
    check(&FLOATS[..3], [&[2, 3, 9, 19]; 2], 1.0, formulas);
}

#[test]
fn candles_own_bounds_check_is_reported() {
    Simulator::new().expect(Finding::Trap, || {
        // After a fault, dropping the device would panic in cudarc.
        let gpu = std::mem::ManuallyDrop::new(Device::new_cuda(0).unwrap());
        let table = Tensor::ones((4, 2), DType::F32, &gpu).unwrap();
        table.index_select(&ids(&table).unwrap(), 0).unwrap();
    });
}
