//! Tensor-core kernels as Triton compiles them, against their formulas in double precision. `generate.py` has
//! their sources.

use zero_simulator::{Finding, Simulator};

use crate::cuda::Gpu;
use crate::numbers::{Format, assert_close};

const MATMUL: [(Format, &str); 2] =
    [(Format::Bf16, include_str!("matmul_bf16.ptx")), (Format::F16, include_str!("matmul_fp16.ptx"))];
const ATTENTION: [(Format, &str); 2] =
    [(Format::Bf16, include_str!("attention_bf16.ptx")), (Format::F16, include_str!("attention_fp16.ptx"))];

fn launch(gpu: &Gpu, ptx: &str, name: &str, grid: [usize; 2], arguments: &[u64]) {
    let shared_bytes = ptx.lines().next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    // Triton adds two pointers to scratch memory, which these kernels do not use.
    let arguments = [arguments, &[0, 0]].concat();
    gpu.launch_with_shared(name, grid.map(|size| size as u32), 128, shared_bytes, &arguments);
}

fn matmul(format: Format, ptx: &str, [rows, columns, depth]: [usize; 3]) {
    let (gpu, mut rng) = (Gpu::with_ptx(0, ptx), fastrand::Rng::with_seed(1));
    let [a, b] = [rows * depth, depth * columns].map(|count| format.random(count, &mut rng));
    let c = gpu.allocate(rows * columns * 4);
    let pointers = [c, gpu.buffer(&format.encode(&a)), gpu.buffer(&format.encode(&b))];
    let arguments = [pointers, [rows, columns, depth].map(|size| size as u64)].concat();
    launch(&gpu, ptx, "matmul", [rows.div_ceil(64), columns.div_ceil(64)], &arguments);
    let element =
        |at: usize| (0..depth).map(|k| a[at / columns * depth + k] * b[k * columns + at % columns]).sum();
    let want: Vec<f64> = (0..rows * columns).map(element).collect();
    // The products are exact, and each sum, which stays below 32, rounds to single precision.
    assert_close(&Format::F32.download(&gpu, c, rows * columns), &want, depth as f64 * 2f64.powi(-20));
}

#[test]
fn matrix_products() {
    Simulator::new().run(|| {
        for (format, ptx) in MATMUL {
            for shape in [[1, 16, 16], [64, 64, 32], [131, 80, 208]] {
                matmul(format, ptx, shape);
            }
        }
    });
}

fn attention(format: Format, ptx: &str, length: usize, scale: f32) {
    const HEADS: usize = 2;
    const HEAD: usize = 64;
    let (gpu, mut rng) = (Gpu::with_ptx(0, ptx), fastrand::Rng::with_seed(2));
    let count = HEADS * length * HEAD;
    let tensors = [(); 3].map(|()| format.random(count, &mut rng));
    let (out, [q, k, v]) =
        (gpu.allocate(count * 2), tensors.each_ref().map(|it| gpu.buffer(&format.encode(it))));
    launch(
        &gpu,
        ptx,
        "attention",
        [length.div_ceil(64), HEADS],
        &[out, q, k, v, length as u64, scale.to_bits().into()],
    );

    let [q, k, v] = tensors.each_ref().map(|tensor| tensor.as_chunks::<HEAD>().0);
    let mut want = Vec::new();
    for (row, query) in q.iter().enumerate() {
        let seen = row - row % length..=row;
        let score =
            |key: &[f64; HEAD]| f64::from(scale) * key.iter().zip(query).map(|(k, q)| k * q).sum::<f64>();
        let scores: Vec<f64> = k[seen.clone()].iter().map(score).collect();
        let largest = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
        let mixed = |at: usize| {
            weights.iter().zip(&v[seen.clone()]).map(|(weight, value)| weight * value[at]).sum::<f64>()
        };
        want.extend((0..HEAD).map(|at| mixed(at) / weights.iter().sum::<f64>()));
    }
    // The weights and the result are each rounded once, and the values are below 1.
    assert_close(&format.download(&gpu, out, count), &want, format.epsilon());
}

#[test]
fn causal_attention() {
    Simulator::new().run(|| {
        for (format, ptx) in ATTENTION {
            for (length, scale) in [(1, 0.125), (64, 0.125), (150, 0.125), (97, 20.0)] {
                attention(format, ptx, length, scale);
            }
        }
    });
}

#[test]
fn a_pipeline_that_waits_for_too_little_is_a_race() {
    let (format, ptx) = MATMUL[0];
    let hasty = ptx.replace("wait_group \t2", "wait_group \t3");
    Simulator::new().expect(Finding::ThreadRace, || matmul(format, &hasty, [64, 64, 256]));
}
