//! The stand-in cuBLAS, with the signatures and constants of NVIDIA's `cublas_api.h`.

use std::sync::LazyLock;

use libloading::Library;
use zero_simulator::{Counts, Finding, Simulator};

use crate::cuda::Gpu;
use crate::numbers::{Format, assert_close};
use crate::twins;

type Handle = usize;

const COMPUTE_32F: u32 = 68;
const COMPUTE_32F_FAST_16F: u32 = 74;
const COMPUTE_32F_FAST_TF32: u32 = 77;
const GEMM_DEFAULT: i32 = -1;

// SAFETY: the simulator runs no code as it loads.
static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcublas.so.13") }.unwrap());

/// Calls a function whose parameters have the types of these arguments, and expects success.
macro_rules! cublas {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: each caller gives the header's types, and the simulator checks the values.
        let function = unsafe { LIBRARY.get::<extern "C" fn($(cublas!(@type $argument)),*) -> i32>(stringify!($name)) };
        assert_eq!(function.unwrap()($($argument),*), 0);
    }};
    (@type $argument:expr) => { _ };
}

/// The arguments of `cublasGemmStridedBatchedEx`. Arrays of three are for A, B and C.
#[derive(Clone, Copy, Debug)]
struct Product {
    transposes: [bool; 2],
    /// `m`, `n` and `k`.
    sizes: [i32; 3],
    scalars: [f32; 2],
    addresses: [u64; 3],
    formats: [Format; 3],
    leading: [i32; 3],
    strides: [i64; 3],
    batches: i32,
    compute: u32,
}

fn handle(gpu: &Gpu) -> Handle {
    let mut handle = 0;
    cublas!(cublasCreate_v2(&raw mut handle));
    cublas!(cublasSetStream_v2(handle, gpu.stream.cu_stream()));
    handle
}

impl Product {
    /// A 4×3 matrix of ones times a 3×2 one, into unwritten memory.
    fn small(gpu: &Gpu) -> Self {
        Self {
            transposes: [false; 2],
            sizes: [4, 2, 3],
            scalars: [1.0, 0.0],
            addresses: [gpu.buffer(&[1f32; 12]), gpu.buffer(&[1f32; 6]), gpu.allocate(32)],
            formats: [Format::F32; 3],
            leading: [4, 3, 4],
            strides: [0; 3],
            batches: 1,
            compute: COMPUTE_32F,
        }
    }

    fn issue(self, handle: Handle) {
        let Self {
            sizes: [m, n, k],
            addresses: [a, b, c],
            leading: [lda, ldb, ldc],
            strides: [sa, sb, sc],
            ..
        } = self;
        let [oa, ob] = self.transposes.map(u32::from);
        let [ta, tb, tc] = self.formats.map(|format| match format {
            Format::F32 => 0u32,
            Format::F16 => 2,
            Format::Bf16 => 14,
        });
        let ([alpha, beta], compute) = (self.scalars.each_ref(), self.compute);
        match self.batches {
            1 => cublas!(cublasGemmEx(
                handle,
                oa,
                ob,
                m,
                n,
                k,
                alpha,
                a,
                ta,
                lda,
                b,
                tb,
                ldb,
                beta,
                c,
                tc,
                ldc,
                compute,
                GEMM_DEFAULT
            )),
            batches => cublas!(cublasGemmStridedBatchedEx(
                handle,
                oa,
                ob,
                m,
                n,
                k,
                alpha,
                a,
                ta,
                lda,
                sa,
                b,
                tb,
                ldb,
                sb,
                beta,
                c,
                tc,
                ldc,
                sc,
                batches,
                compute,
                GEMM_DEFAULT
            )),
        }
    }
}

#[test]
fn products_match_their_formula_and_count_their_bytes() {
    use Format::{Bf16, F16, F32};
    Simulator::new().run(|| {
        let (gpu, mut rng) = (Gpu::new(0), fastrand::Rng::with_seed(3));
        let handle = handle(&gpu);
        for (input, output) in [(F32, F32), (F16, F16), (F16, F32), (Bf16, Bf16), (Bf16, F32)].repeat(16) {
            let ([m, n, k], batches) =
                ([rng.usize(1..40), rng.usize(1..20), rng.usize(..30)], rng.usize(1..3));
            let (transposes, scalars) =
                ([rng.bool(), rng.bool()], [0.5, if rng.bool() { -1.0 } else { 0.0 }]);
            let formats = [input, input, output];
            let shapes = [(m, k, transposes[0]), (k, n, transposes[1]), (m, n, false)];
            let stored = shapes.map(
                |(rows, columns, transposed)| if transposed { [columns, rows] } else { [rows, columns] },
            );
            let leading = stored.map(|[rows, _]| rows.max(1) + rng.usize(..3));
            let strides = [0, 1, 2].map(|at| leading[at] * stored[at][1] + 1);
            let values = [0, 1, 2].map(|at| formats[at].random(strides[at] * batches, &mut rng));
            let addresses = [0, 1, 2].map(|at| gpu.buffer(&formats[at].encode(&values[at])));
            let index = |at: usize, batch: usize, row: usize, column: usize| {
                batch * strides[at]
                    + if shapes[at].2 { row * leading[at] + column } else { column * leading[at] + row }
            };
            let mut want = values[2].clone();
            for (batch, i, j) in (0..batches * m * n).map(|at| (at / (m * n), at / n % m, at % n)) {
                let sum: f64 =
                    (0..k).map(|l| values[0][index(0, batch, i, l)] * values[1][index(1, batch, l, j)]).sum();
                let c = &mut want[index(2, batch, i, j)];
                *c = f64::from(scalars[0]) * sum + f64::from(scalars[1]) * *c;
            }

            let before = Counts::now();
            let (sizes, leading) = ([m, n, k].map(|it| it as i32), leading.map(|it| it as i32));
            let (strides, compute) = (strides.map(|it| it as i64), COMPUTE_32F);
            Product {
                transposes,
                sizes,
                scalars,
                addresses,
                formats,
                leading,
                strides,
                batches: batches as i32,
                compute,
            }
            .issue(handle);
            let cost = Counts::now().since(before);
            let [inputs, outputs] =
                [(m + n) * k * input.size(), m * n * output.size()].map(|it| (it * batches) as u64);
            assert_eq!((cost.launches, cost.bytes_written), (1, outputs));
            assert_eq!(cost.bytes_read, inputs + if scalars[1] == 0.0 { 0 } else { outputs });
            // Results stay below 8, and their sums in fp32 lose about 1e-6.
            assert_close(
                &output.download(&gpu, addresses[2], want.len()),
                &want,
                2.0 * output.epsilon() + 2e-6,
            );
        }
    });
}

#[test]
fn tf32_loses_the_low_bits_of_its_operands() {
    Simulator::new().run(|| {
        let gpu = Gpu::new(0);
        let exact = Product::small(&gpu);
        gpu.upload(exact.addresses[0], &[1.0 + 1.0 / 4096f32; 12]);
        let fast = Product { compute: COMPUTE_32F_FAST_TF32, ..exact };
        for (product, want) in [(exact, 3.0 + 3.0 / 4096.0), (fast, 3.0)] {
            product.issue(handle(&gpu));
            assert_eq!(gpu.download::<f32>(exact.addresses[2], 8), [want; 8]);
        }
    });
}

#[test]
fn each_wrong_argument_is_reported() {
    type Fault = fn(&mut Product);
    let faults: [(Finding, Fault); 12] = [
        (Finding::Misuse, |it| it.sizes[2] = -1),
        (Finding::Misuse, |it| it.leading[0] = 3),
        (Finding::Misuse, |it| (it.transposes[1], it.leading[1]) = (true, 1)),
        (Finding::Misuse, |it| it.formats[1] = Format::Bf16),
        (Finding::Misuse, |it| it.formats[2] = Format::F16),
        (Finding::Misuse, |it| it.formats = [Format::Bf16, Format::Bf16, Format::F16]),
        (Finding::Misuse, |it| (it.formats, it.compute) = ([Format::F16; 3], COMPUTE_32F_FAST_16F)),
        (Finding::Misaligned, |it| it.addresses[0] += 2),
        (Finding::Overrun, |it| it.leading[2] = 5),
        (Finding::Unwritten, |it| it.scalars[1] = 1.0),
        (Finding::ThreadRace, |it| it.addresses[2] = it.addresses[0]),
        (Finding::ThreadRace, |it| it.batches = 2),
    ];
    let run = |fault: Fault| {
        let gpu = Gpu::new(0);
        let mut product = Product::small(&gpu);
        fault(&mut product);
        product.issue(handle(&gpu));
        assert_eq!(gpu.download::<f32>(product.addresses[2], 8), [3.0; 8]);
    };
    Simulator::new().run(|| run(|_| ()));
    for (finding, fault) in faults {
        Simulator::new().expect(finding, || run(fault));
    }
}

#[test]
fn a_product_is_ordered_only_on_its_own_stream() {
    twins(Finding::StreamRace, |planted| {
        let gpu = Gpu::new(0);
        let (other, product) = (gpu.fork(), Product::small(&gpu));
        product.issue(handle(&gpu));
        if !planted {
            other.wait_for(&gpu);
        }
        other.upload(product.addresses[1], &[0f32]);
    });
}

#[test]
fn two_streams_cannot_share_a_workspace() {
    twins(Finding::StreamRace, |planted| {
        let gpu = Gpu::new(0);
        let first = gpu.allocate(256);
        let second = if planted { first } else { gpu.allocate(256) };
        let lanes = [(gpu.fork(), Product::small(&gpu), first), (gpu.fork(), Product::small(&gpu), second)];
        for (gpu, product, workspace) in &lanes {
            let handle = handle(gpu);
            cublas!(cublasSetWorkspace_v2(handle, *workspace, 256usize));
            product.issue(handle);
        }
        gpu.context.synchronize().unwrap();
    });
}
