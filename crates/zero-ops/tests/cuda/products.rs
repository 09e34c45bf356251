//! Linear layers with their adapters, and convolutions.

use zero_ops::cuda::{Conv, Linear};
use zero_ops::{DType, Mask};

use crate::exact::{Exact, sum, table};
use crate::gpu::{FLOATS, mask_factor, on_simulator};

#[test]
fn linear_with_and_without_bias_lora_and_dropout() {
    on_simulator(|gpu| {
        // Rows, inputs, outputs and rank: single elements, nothing aligned, aligned, and more than one band or block.
        let shapes = [(1, 1, 1, 1), (37, 31, 7, 3), (9, 136, 132, 8), (131, 12, 8, 17), (3, 516, 5, 2)];
        for (index, (rows, inputs, outputs, rank)) in shapes.into_iter().cycle().take(15).enumerate() {
            let (dtype, adapter_dtype) =
                (FLOATS[index % 3], if index % 7 == 2 { DType::BF16 } else { DType::F32 });
            let (biased, adapted, scale) = (index % 4 != 3, !(5..8).contains(&index), 1.5);
            let mask = Mask::new(if index % 2 == 0 || index == 1 { 0.25 } else { 0.0 }, index as u64);
            let x = gpu.input(dtype, usize::from(index == 13), rows * inputs, |_| gpu.uniform());
            let (weight, dy) = (gpu.random(dtype, outputs * inputs), gpu.random(dtype, rows * outputs));
            let bias = gpu.random(FLOATS[index % 2], outputs);
            let (a, b) =
                (gpu.random(adapter_dtype, rank * inputs), gpu.random(adapter_dtype, outputs * rank));
            let mut op = Linear::new(x.view(), weight.view(), inputs).bias(biased.then(|| bias.view()));
            if adapted {
                op = op.lora(a.view(), b.view(), scale as f32, mask);
            }

            let (kept, used) = (mask_factor(mask, rows * inputs), if adapted { rank } else { 0 });
            let dropped = |row, i| x.at(row * inputs + i) * kept[row * inputs + i];
            let inner =
                table(rows, rank, |row, r| sum(inputs, |i| dropped(row, i) * a.at(r * inputs + i)) * scale);
            let d_inner = table(rows, rank, |row, r| {
                sum(outputs, |o| dy.at(row * outputs + o) * b.at(o * rank + r)) * scale
            });
            // What is added to the base product is rounded first, against its own size.
            let y = table(rows, outputs, |row, o| {
                let added = sum(used, |r| inner[row * rank + r] * b.at(o * rank + r))
                    + bias.at(o) * f64::from(biased);
                sum(inputs, |i| x.at(row * inputs + i) * weight.at(o * inputs + i)) + added.stored(dtype)
            });
            let dx = table(rows, inputs, |row, i| {
                let added =
                    sum(used, |r| d_inner[row * rank + r] * a.at(r * inputs + i)) * kept[row * inputs + i];
                sum(outputs, |o| dy.at(row * outputs + o) * weight.at(o * inputs + i)) + added.stored(dtype)
            });
            let down = |height, width, term: &dyn Fn(usize, usize, usize) -> Exact| {
                table(height, width, |i, j| sum(rows, |row| term(row, i, j)))
            };
            let gradients = [
                (dtype, dx),
                (
                    dtype,
                    down(outputs, inputs, &|row, o, i| dy.at(row * outputs + o) * x.at(row * inputs + i)),
                ),
                (FLOATS[index % 2], down(1, outputs, &|row, _, o| dy.at(row * outputs + o))),
                (adapter_dtype, down(rank, inputs, &|row, r, i| d_inner[row * rank + r] * dropped(row, i))),
                (
                    adapter_dtype,
                    down(outputs, rank, &|row, o, r| dy.at(row * outputs + o) * inner[row * rank + r]),
                ),
            ];

            let (got, inner) = gpu.kernels.linear(&op).unwrap();
            gpu.expect(&format!("case {index}"), &got, dtype, &y);
            for wanted in [[true, false, true, false, true], [false, true, false, true, false]] {
                let inner = inner.as_ref().map(|inner| inner.view());
                let got = gpu.kernels.linear_backward(&op, inner, dy.view(), wanted).unwrap();
                for (which, (got, (dtype, want))) in got.iter().zip(&gradients).enumerate() {
                    assert_eq!(got.is_some(), wanted[which] && [true, true, biased, adapted, adapted][which]);
                    got.iter().for_each(|got| {
                        gpu.expect(&format!("case {index}, gradient {which}"), got, *dtype, want)
                    });
                }
            }
        }
    });
}

#[test]
fn conv2d_with_strides_and_padding() {
    on_simulator(|gpu| {
        let cases = [
            ([1, 1, 1, 1], [1, 1, 1], 1, 0),
            ([2, 3, 8, 7], [5, 3, 2], 2, 1),
            ([3, 2, 6, 6], [35, 3, 3], 1, 1),
            ([2, 2, 7, 9], [3, 2, 2], 3, 0),
            ([1, 2, 2, 3], [2, 5, 4], 1, 3),
        ];
        for (index, (image, kernel, stride, padding)) in cases.into_iter().enumerate() {
            let ([batch, channels, height, width], [outputs, down, across]) = (image, kernel);
            let (dtype, taps) = (FLOATS[index % 3], channels * down * across);
            let [rows, cols] =
                [(height, down), (width, across)].map(|(size, k)| (size + 2 * padding - k) / stride + 1);
            let (x, weight) = (gpu.random(dtype, image.iter().product()), gpu.random(dtype, outputs * taps));
            let (bias, dy) = (gpu.random(dtype, outputs), gpu.random(dtype, batch * outputs * rows * cols));

            let mut terms =
                [dy.values.len(), x.values.len(), outputs * taps, outputs].map(|len| vec![vec![]; len]);
            for at in 0..dy.values.len() {
                let (n, o, row, col) =
                    (at / cols / rows / outputs, at / cols / rows % outputs, at / cols % rows, at % cols);
                terms[0][at].push(bias.at(o));
                terms[3][o].push(dy.at(at));
                for tap in 0..taps {
                    let top = (row * stride + tap / across % down).wrapping_sub(padding);
                    let left = (col * stride + tap % across).wrapping_sub(padding);
                    if top < height && left < width {
                        let pixel = ((n * channels + tap / across / down) * height + top) * width + left;
                        terms[0][at].push(x.at(pixel) * weight.at(o * taps + tap));
                        terms[1][pixel].push(dy.at(at) * weight.at(o * taps + tap));
                        terms[2][o * taps + tap].push(dy.at(at) * x.at(pixel));
                    }
                }
            }
            let want =
                terms.map(|all| all.into_iter().map(|terms| terms.into_iter().sum()).collect::<Vec<Exact>>());

            let op = Conv::new(x.view(), image, weight.view(), kernel)
                .bias(Some(bias.view()))
                .stride(stride)
                .padding(padding);
            gpu.expect(&format!("case {index}"), &gpu.kernels.conv2d(&op).unwrap(), dtype, &want[0]);
            let gradients = gpu.kernels.conv2d_backward(&op, dy.view(), [true; 3]).unwrap();
            for (which, (got, want)) in gradients.into_iter().zip(&want[1..]).enumerate() {
                gpu.expect(&format!("case {index}, gradient {which}"), &got.unwrap(), dtype, want);
            }
        }
    });
}
