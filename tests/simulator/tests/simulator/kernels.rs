//! Kernels as NVRTC compiles them.

use cudarc::driver::{result, sys};
use zero_simulator::{Counts, Finding, Simulator};

use crate::cuda::Gpu;
use crate::twins;

#[test]
fn adam_over_a_table_of_tensors_matches_the_host_to_the_bit() {
    Simulator::new().run(|| {
        let (gpu, mut rng) = (Gpu::new(0), fastrand::Rng::with_seed(1));
        let tensors =
            [1 << 20, 12].map(|count| [(); 4].map(|()| (0..count).map(|_| rng.f32()).collect::<Vec<f32>>()));
        let rows = tensors.each_ref().map(|tensor| {
            let [weight, mean, variance, gradient] = tensor.each_ref().map(|values| gpu.buffer(values));
            [weight, mean, variance, gradient, tensor[0].len() as u64 / 4]
        });
        gpu.launch("adam", [64, 2], 256, rows.as_flattened());
        for ([weight, mean, variance, gradient], row) in tensors.iter().zip(rows) {
            for (i, got) in gpu.download::<f32>(row[0], weight.len()).into_iter().enumerate() {
                let mean = 0.9f32.mul_add(mean[i], 0.1 * gradient[i]);
                let variance = 0.99f32.mul_add(variance[i], 0.01 * gradient[i] * gradient[i]);
                assert_eq!(got, weight[i] - 0.001 * mean / (variance.sqrt() + 1e-8), "element {i}");
            }
        }
    });
}

#[test]
fn a_launch_counts_each_byte_once() {
    Simulator::new().run(|| {
        let gpu = Gpu::new(0);
        let (values, total) = (gpu.buffer(&[1u32; 1001]), gpu.buffer(&[0u64]));
        let before = Counts::now();
        // Three blocks update the total.
        gpu.launch("sum", [3, 1], 128, &[total, values, 1001, 1]);
        gpu.upload(values, &[0u8; 10]);
        let cost = Counts::now().since(before);
        assert_eq!((cost.bytes_read, cost.bytes_written), (4004 + 8, 8 + 10));
        assert_eq!((cost.launches, cost.copies, cost.pageable_uploads, cost.host_waits), (1, 1, 1, 0));
    });
}

#[test]
fn more_than_48_kib_of_shared_memory_must_be_asked_for() {
    twins(Finding::Misuse, |planted| {
        let gpu = Gpu::new(0);
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        let allow = |bytes| unsafe {
            result::function::set_function_attribute(gpu.function("sum"), attribute, bytes)
        };
        assert!(allow(100 << 10).is_err());
        allow((60 << 10) - i32::from(planted)).unwrap();
        gpu.launch_with_shared("sum", [1, 1], 32, 60 << 10, &[gpu.buffer(&[0u64]), 0, 0, 1]);
    });
}

#[test]
fn an_element_too_many_is_an_overrun() {
    twins(Finding::Overrun, |planted| {
        let gpu = Gpu::new(0);
        let (from, to) = (gpu.buffer(&[1f32; 66]), gpu.allocate(65 * 4));
        gpu.add_one(to, from, 65 + u64::from(planted));
        assert_eq!(gpu.download::<f32>(to, 65), [2.0; 65]);
    });
}

#[test]
fn an_element_before_the_start_is_an_overrun() {
    twins(Finding::Overrun, |planted| {
        let gpu = Gpu::new(0);
        gpu.add_one(gpu.allocate(4) - 4 * u64::from(planted), gpu.buffer(&[1f32]), 1);
    });
}

#[test]
fn a_vector_load_needs_sixteen_byte_alignment() {
    twins(Finding::Misaligned, |planted| {
        let gpu = Gpu::new(0);
        let (from, to) = (gpu.buffer(&[0u32, 1, 2, 3, 4, 5, 6, 7]), gpu.allocate(16));
        gpu.launch("copy_vectors", [1, 1], 1, &[to, from + if planted { 8 } else { 16 }]);
        assert_eq!(gpu.download::<u32>(to, 4), [4, 5, 6, 7]);
    });
}

#[test]
fn a_kernel_may_not_read_unwritten_memory() {
    twins(Finding::Unwritten, |planted| {
        let gpu = Gpu::new(0);
        let buffer = gpu.allocate(16);
        gpu.upload(buffer, &[0u8; 16][usize::from(planted)..]);
        gpu.add_one(buffer, buffer, 4);
    });
}

#[test]
fn a_missing_barrier_is_a_race() {
    twins(Finding::ThreadRace, |planted| {
        let gpu = Gpu::new(0);
        let mut values: Vec<f32> = (0..64u8).map(f32::from).collect();
        let buffer = gpu.buffer(&values);
        gpu.launch("reverse", [1, 1], 64, &[buffer, (!planted).into()]);
        values.reverse();
        assert_eq!(gpu.download::<f32>(buffer, 64), values);
    });
}

#[test]
fn a_thread_too_many_overruns_shared_memory() {
    twins(Finding::Overrun, |planted| {
        let gpu = Gpu::new(0);
        gpu.launch("reverse", [1, 1], 64 + u32::from(planted), &[gpu.buffer(&[0f32; 65]), 1]);
    });
}

#[test]
fn blocks_race_unless_they_add_atomically() {
    twins(Finding::ThreadRace, |planted| {
        let (gpu, mut rng) = (Gpu::new(0), fastrand::Rng::with_seed(2));
        let values: Vec<u32> = (0..1001).map(|_| rng.u32(..)).collect();
        let total = gpu.buffer(&[0u64]);
        gpu.launch("sum", [3, 1], 128, &[total, gpu.buffer(&values), 1001, (!planted).into()]);
        assert_eq!(gpu.download::<u64>(total, 1), [values.into_iter().map(u64::from).sum::<u64>()]);
    });
}

#[test]
fn the_read_only_cache_may_not_serve_what_the_kernel_writes() {
    twins(Finding::ThreadRace, |planted| {
        let gpu = Gpu::new(0);
        let [weight, mean, variance, gradient] = [(); 4].map(|()| gpu.buffer(&[1f32; 4]));
        gpu.launch(
            "adam",
            [1, 2],
            256,
            &[weight, mean, variance, if planted { weight } else { gradient }, 1, 0, 0, 0, 0, 0],
        );
    });
}

#[test]
fn a_kernel_cannot_reach_another_gpu() {
    twins(Finding::Misuse, |planted| {
        let first = Gpu::new(0);
        let buffer = first.buffer(&[0f32]);
        Gpu::new(planted.into()).add_one(buffer, buffer, 1);
    });
}
