//! Random sums of products, in every layout and mix of dtypes.

use candle_core::{DType, Tensor};
use fastrand::Rng;

use super::{Start, serial};
use crate::ops::host::Cpu;
use crate::ops::host::elementwise::copy;
use crate::ops::host::tensor::{Input, Output};
use crate::ops::host::view::Matrix;
use crate::ops::tests::{numbers, random};

/// Small integers, whose sums are exact in any order, inside a border that must not be read.
struct Operand {
    stored: Tensor,
    values: Vec<f64>,
    dims: [usize; 2],
    transposed: bool,
}

impl Operand {
    fn new(rng: &mut Rng, dims: [usize; 2], dtype: DType, transposed: bool) -> Self {
        let values = random(rng, &dims, 4.0).round().unwrap();
        let lines = if transposed { values.t().unwrap() } else { values.clone() };
        let border = |x: Tensor, dim: usize| {
            let nan = (x.narrow(dim, 0, 1).unwrap() * f64::NAN).unwrap();
            Tensor::cat(&[&nan, &x, &nan], dim).unwrap()
        };
        let stored = border(border(lines, 0), 1).to_dtype(dtype).unwrap();
        Self { stored, values: numbers(&values), dims, transposed }
    }

    fn matrix<'a>(&self, stored: &'a Input<'_>) -> Matrix<'a> {
        let whole = if self.transposed { stored.matrix().t() } else { stored.matrix() };
        whole.block(1..1 + self.dims[0], 1..1 + self.dims[1])
    }
}

#[test]
fn products_are_exact() {
    let mut rng = Rng::with_seed(11);
    // bf16 twice, so that pairs are common.
    let dtype = |rng: &mut Rng| [DType::F32, DType::F16, DType::BF16, DType::BF16][rng.usize(..4)];
    for trial in 0..160 {
        let mut dims = [rng.usize(1..70), rng.usize(1..140), rng.usize(1..70)];
        dims[trial % 3] = [rng.usize(1..9), 32 * rng.usize(1..5), rng.usize(250..800)][trial / 3 % 3];
        let [rows, cols, depth] = dims;
        let mut operand = |dims, may_transpose: bool| {
            let (dtype, transposed) = (dtype(&mut rng), may_transpose && rng.bool());
            Operand::new(&mut rng, dims, dtype, transposed)
        };
        let [a, b, c, d] =
            [[rows, depth], [depth, cols], [rows, 7], [7, cols]].map(|dims| operand(dims, true));
        let (operands, terms, start) =
            ([a, b, c, d, operand([rows, cols], false)], rng.usize(1..3), rng.u8(..3));

        let mut want = if start == 0 { vec![0.0; rows * cols] } else { operands[4].values.clone() };
        for pair in operands.chunks(2).take(terms) {
            for (want, a) in want.chunks_mut(cols).zip(pair[0].values.chunks(pair[0].dims[1])) {
                for (a, b) in a.iter().zip(pair[1].values.chunks(cols)) {
                    want.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
                }
            }
        }
        let want = Tensor::from_vec(want, (rows, cols), operands[0].stored.device()).unwrap();
        let want = want.pad_with_zeros(1, 1, 2).unwrap().to_dtype(dtype(&mut rng)).unwrap();

        let inputs = operands.each_ref().map(|operand| Input::new(&operand.stored).unwrap());
        let [a, b, c, d, initial] = std::array::from_fn(|index| operands[index].matrix(&inputs[index]));
        for cpu in Cpu::all() {
            let got = Output::zeros_like(&want).filled(|mut out| {
                let start = [Start::Zero, Start::Matrix(initial), Start::Output][usize::from(start)];
                if let Start::Output = start {
                    copy(cpu, initial, out.block(0..rows, 1..1 + cols));
                }
                serial(cpu, &[[a, b], [c, d]][..terms], start, out.block(0..rows, 1..1 + cols));
            });
            assert!(numbers(&got) == numbers(&want), "trial {trial}, {dims:?}, on {cpu:?}");
        }
    }
}
