//! Norms, softmax and cross-entropy.

use zero_ops::DType;
use zero_ops::cuda::{CrossEntropy, Norm, View};

use crate::exact::{Exact, softmax, sum, table, unit};
use crate::gpu::{FLOATS, on_simulator};

/// One element; rows that take two launches to sum; whole quads over several warps; and more than a block covers.
const SHAPES: [(usize, usize); 4] = [(1, 1), (70, 7), (3, 576), (2, 4101)];

#[test]
fn rms_norm_and_layer_norm() {
    on_simulator(|gpu| {
        let eps = 1e-3;
        for (index, (rows, width)) in SHAPES.into_iter().cycle().take(12).enumerate() {
            let (dtype, weight_dtype, centred) = (FLOATS[index % 3], FLOATS[index / 2 % 3], index / 4 != 1);
            let x = gpu.input(dtype, index % 2, rows * width, |_| 30.0 * gpu.uniform() + 50.0);
            let (weight, bias) = (gpu.random(weight_dtype, width), gpu.random(DType::F32, width));
            let dy = gpu.random(dtype, rows * width);
            let op = match centred {
                true => Norm::layer(x.view(), weight.view(), Some(bias.view()), eps),
                false => Norm::rms(x.view(), weight.view(), eps),
            };

            let mean = |term: &dyn Fn(usize) -> Exact| sum(width, term) * (1.0 / width as f64);
            let (mut normal, mut dx) = (Vec::new(), Vec::new());
            for at in (0..rows).map(|row| row * width) {
                let centre = mean(&|col| x.at(at + col)) * f64::from(centred);
                let deviation = |col| x.at(at + col) - centre;
                let scale =
                    (mean(&|col| deviation(col) * deviation(col)) + f64::from(eps)).map(|v| v.sqrt().recip());
                normal.extend((0..width).map(|col| deviation(col) * scale));
                let d_normal = |col| dy.at(at + col) * weight.at(col);
                let (shift, projection) =
                    (mean(&d_normal) * f64::from(centred), mean(&|col| d_normal(col) * normal[at + col]));
                dx.extend(
                    (0..width).map(|col| (d_normal(col) - shift - normal[at + col] * projection) * scale),
                );
            }
            let y = table(rows, width, |row, col| {
                normal[row * width + col] * weight.at(col) + bias.at(col) * f64::from(centred)
            });
            let down = |term: &dyn Fn(usize) -> Exact| {
                table(1, width, |_, col| sum(rows, |row| term(row * width + col)))
            };

            let what = format!("{rows} x {width} {dtype}, centred: {centred}");
            gpu.expect(&what, &gpu.kernels.norm(&op).unwrap(), dtype, &y);
            let [got_dx, ..] = gpu.kernels.norm_backward(&op, dy.view(), [true, false, false]).unwrap();
            gpu.expect(&format!("dx of {what}"), &got_dx.unwrap(), dtype, &dx);
            let [none, d_weight, d_bias] =
                gpu.kernels.norm_backward(&op, dy.view(), [false, true, true]).unwrap();
            assert!(none.is_none() && d_bias.is_some() == centred);
            gpu.expect(
                &format!("weight of {what}"),
                &d_weight.unwrap(),
                weight_dtype,
                &down(&|i| dy.at(i) * normal[i]),
            );
            d_bias
                .inspect(|got| gpu.expect(&format!("bias of {what}"), got, DType::F32, &down(&|i| dy.at(i))));
        }
    });
}

#[test]
fn softmax_of_large_and_masked_scores() {
    on_simulator(|gpu| {
        for (index, (rows, width)) in SHAPES.into_iter().enumerate() {
            let dtype = FLOATS[index % 3];
            let score =
                |i: usize| if i % width == 3 { f32::NEG_INFINITY } else { 8.0 * gpu.uniform() - 300.0 };
            let (x, dy) = (gpu.input(dtype, index % 2, rows * width, score), gpu.random(dtype, rows * width));
            let scores: Vec<_> = (0..rows * width).map(|i| x.at(i)).collect();
            let p: Vec<_> = scores.chunks(width).flat_map(softmax).collect();
            gpu.expect("softmax", &gpu.kernels.softmax(x.view(), width).unwrap(), dtype, &p);
            let dots =
                table(rows, 1, |row, _| sum(width, |col| p[row * width + col] * dy.at(row * width + col)));
            let dx =
                table(rows, width, |row, col| p[row * width + col] * (dy.at(row * width + col) - dots[row]));
            gpu.expect(
                "its gradient",
                &gpu.kernels.softmax_backward(x.view(), dy.view(), width).unwrap(),
                dtype,
                &dx,
            );
        }
    });
}

#[test]
fn cross_entropy_in_bands_with_ignored_labels() {
    on_simulator(|gpu| {
        let shapes = [(1, 1, 1, 1), (11, 37, 9, 130), (5, 4501, 3, 10_000), (70, 6, 16, 1 << 20)];
        for (index, (rows, classes, width, logits)) in shapes.into_iter().cycle().take(12).enumerate() {
            let dtype = FLOATS[index % 3];
            let x = gpu.input(dtype, index % 2, rows * width, |_| 4.0 * gpu.uniform());
            let head = gpu.random(dtype, classes * width);
            let labels: Vec<_> =
                (0..rows).map(|row| if row % 4 == 1 { -100 } else { gpu.below(classes) as i64 }).collect();
            let uploaded = gpu.upload(&labels);

            let (mut losses, mut d_logits) = (Vec::new(), vec![Exact::default(); rows * classes]);
            for (row, label) in
                labels.iter().enumerate().filter_map(|(row, &label)| Some((row, label.try_into().ok()?)))
            {
                let logit =
                    |_, class| sum(width, |col| x.at(row * width + col) * head.at(class * width + col));
                let mut p = softmax(&table(1, classes, logit));
                losses.push(Exact::map(p[label], |p| -p.ln()));
                p[label] = (0..classes).filter(|&class| class != label).map(|class| p[class] * -1.0).sum();
                // They are rounded to the operands' dtype, but in fp16 not before they are 2^14 times as large.
                let stored = p.into_iter().map(|p| p.within(unit(dtype)).or(0.5f64.powi(39)));
                d_logits.splice(row * classes..(row + 1) * classes, stored);
            }
            let loss = [losses.into_iter().sum()];
            let dx = table(rows, width, |row, col| {
                sum(classes, |c| d_logits[row * classes + c] * head.at(c * width + col))
            });
            let d_head = table(classes, width, |c, col| {
                sum(rows, |row| d_logits[row * classes + c] * x.at(row * width + col))
            });

            let op =
                CrossEntropy::new(x.view(), head.view(), width, View::new(&uploaded)).most_logits(logits);
            let what = format!("{rows} x {classes} {dtype}");
            for wanted in [[true, true], [false, false], [index % 2 == 0, index % 2 == 1]] {
                let (got, gradients) = gpu.kernels.cross_entropy(&op, wanted).unwrap();
                gpu.expect(&format!("loss of {what}"), &got, DType::F32, &loss);
                assert_eq!(gradients.each_ref().map(Option::is_some), wanted);
                for ((got, want), name) in gradients.iter().zip([&dx, &d_head]).zip(["dx", "head"]) {
                    got.iter()
                        .for_each(|got| gpu.expect(&format!("{name} of {what}"), got, DType::F32, want));
                }
            }
        }
    });
}
