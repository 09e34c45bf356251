//! Random sums of products, in every layout and mix of dtypes.

use fastrand::Rng;
use zero_device::{Buffer, DType, Device};

use super::{Start, serial};
use crate::host::Cpu;
use crate::host::elementwise::copy;
use crate::host::output::Output;
use crate::host::view::Matrix;

fn converted(values: Vec<f32>, dtype: DType) -> Buffer {
    Device::host().cast(&Buffer::from_vec(values), dtype).unwrap()
}

fn numbers(buffer: &Buffer) -> Vec<f32> {
    Device::host().cast(buffer, DType::F32).unwrap().to_vec().unwrap()
}

/// Small integers, whose sums are exact in any order, inside a border that must not be read.
struct Operand {
    stored: Buffer,
    values: Vec<f32>,
    dims: [usize; 2],
    transposed: bool,
}

impl Operand {
    fn new(rng: &mut Rng, dims @ [rows, cols]: [usize; 2], dtype: DType, transposed: bool) -> Self {
        let values: Vec<_> = (0..rows * cols).map(|_| f32::from(rng.i8(-4..=4))).collect();
        let mut stored = vec![f32::NAN; (rows + 2) * (cols + 2)];
        for (index, &value) in values.iter().enumerate() {
            let (row, col) = (1 + index / cols, 1 + index % cols);
            stored[if transposed { col * (rows + 2) + row } else { row * (cols + 2) + col }] = value;
        }
        Self { stored: converted(stored, dtype), values, dims, transposed }
    }

    fn matrix(&self) -> Matrix<'_> {
        let (stored, [rows, cols]) = (self.stored.host().unwrap(), self.dims);
        let whole =
            if self.transposed { Matrix::new(stored, rows + 2).t() } else { Matrix::new(stored, cols + 2) };
        whole.block(1..1 + rows, 1..1 + cols)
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
        // The output has a border too, which must not be written.
        let want = want.chunks(cols).flat_map(|row| [&[0.0], row, &[0.0; 2]].concat()).collect();
        let want = converted(want, dtype(&mut rng));

        let [a, b, c, d, initial] = operands.each_ref().map(Operand::matrix);
        for cpu in Cpu::all() {
            let got = Output::zeros(rows, cols + 3, want.dtype()).unwrap().filled(|mut out| {
                let start = [Start::Zero, Start::Matrix(initial), Start::Output][usize::from(start)];
                if let Start::Output = start {
                    copy(cpu, initial, out.block(0..rows, 1..1 + cols));
                }
                serial(cpu, &[[a, b], [c, d]][..terms], start, out.block(0..rows, 1..1 + cols))
            });
            assert!(numbers(&got.unwrap()) == numbers(&want), "trial {trial}, {dims:?}, on {cpu:?}");
        }
    }
}
