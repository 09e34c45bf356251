//! The simulated machine's settings, and the driver's ordinary errors.

use std::process::Command;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use zero_simulator::{Counts, Finding, Simulator};

use crate::cuda::{Gpu, load};
use crate::twins;

#[test]
fn cudarc_runs_unchanged() {
    Simulator::new().gpus(3).run(|| {
        assert_eq!(CudaContext::device_count(), Ok(3));
        assert_eq!(CudaContext::new(3).err(), Some(DriverError(CUresult::CUDA_ERROR_INVALID_DEVICE)));
        let context = CudaContext::new(2).unwrap();
        assert_eq!(context.name().unwrap(), "Simulated GPU");
        assert_eq!(context.compute_capability(), Ok((8, 0)));
        let stream = context.new_stream().unwrap();
        let timed = || stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).unwrap();
        let start = timed();
        let mut buffer = stream.alloc_zeros::<u32>(4).unwrap();
        stream.memcpy_dtod(&stream.clone_htod(&[7u32, 8]).unwrap(), &mut buffer.slice_mut(1..3)).unwrap();
        assert!(start.elapsed_ms(&timed()).unwrap() > 0.0);
        assert_eq!(context.default_stream().clone_dtoh(&buffer).unwrap(), [0, 7, 8, 0]);
    });
}

#[test]
fn visible_devices_are_renumbered_and_keep_their_uuids() {
    Simulator::new().run_ranks(2, |rank| {
        // SAFETY: no other thread of this child is running code that reads the environment.
        unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", ["1,0,9,2", "GPU-3c6ef372,0"][rank]) };
        assert_eq!(CudaContext::device_count(), Ok(2));
        let first_bytes =
            [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap().uuid().unwrap().bytes[0] as u8);
        assert_eq!(first_bytes, [0x3C, 0x9E]);
    });
}

#[test]
fn a_machine_may_lack_gpus_or_libraries() {
    // SAFETY: loading the simulator runs no code.
    let loads =
        || ["libcuda.so.1", "libnccl.so.2"].map(|name| unsafe { libloading::Library::new(name) }.is_ok());
    Simulator::new().run(|| assert_eq!(loads(), [true, true]));
    Simulator::new().without_driver().run(|| assert_eq!(loads(), [false, true]));
    Simulator::new().without_nccl().run(|| assert_eq!(loads(), [true, false]));
    Simulator::new()
        .gpus(0)
        .run(|| assert_eq!(result::init(), Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE))));
}

#[test]
fn an_old_driver_refuses_new_ptx() {
    for (version, error) in
        [(12000, Some(DriverError(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION))), (12010, None)]
    {
        Simulator::new().driver_version(version).run(|| {
            assert_eq!(
                CudaContext::new(0).and_then(|_context| load(include_str!("kernels.ptx"))).err(),
                error
            );
        });
    }
}

#[test]
fn memory_runs_out_and_comes_back() {
    Simulator::new().memory(1000).run(|| {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let first = stream.alloc_zeros::<u8>(600).unwrap();
        assert_eq!(result::mem_get_info(), Ok((400, 1000)));
        let error = stream.alloc_zeros::<u8>(401).unwrap_err();
        assert_eq!(error.error_name(), Ok(c"CUDA_ERROR_OUT_OF_MEMORY"));
        drop(first);
        stream.alloc_zeros::<u8>(1000).unwrap();
    });
}

#[test]
fn only_a_pool_takes_a_release_threshold() {
    twins(Finding::Misuse, |planted| {
        let (context, mut bytes) = (CudaContext::new(0).unwrap(), u64::MAX);
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the attribute is a 64-bit count, and the simulator checks the handle.
        unsafe {
            let pool = result::device::get_default_mem_pool(context.cu_device()).unwrap();
            let pool = if planted { context.cu_ctx().cast() } else { pool };
            result::mem_pool::set_attribute(pool, threshold, (&raw mut bytes).cast()).unwrap();
        }
    });
}

#[test]
fn a_swallowed_error_still_fails_the_process() {
    twins(Finding::Misuse, |planted| {
        let context = CudaContext::new(0).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                if !planted {
                    context.bind_to_thread().unwrap();
                }
                assert_eq!(result::mem_get_info().is_err(), planted);
            });
        });
    });
}

#[test]
fn the_last_release_resets_the_context() {
    twins(Finding::UseAfterFree, |planted| {
        let first = Gpu::new(0);
        let buffer = first.buffer(&[1u8]);
        let _kept = (!planted).then_some(first);
        assert_eq!(Gpu::new(0).download::<u8>(buffer, 1), [1]);
    });
}

#[test]
fn calls_are_counted() {
    Simulator::new().run(|| {
        let gpu = Gpu::new(0);
        let before = Counts::now();
        let buffer = gpu.buffer(&[0f32]);
        (0..3).for_each(|_| gpu.add_one(buffer, buffer, 1));
        let after = Counts::now();
        assert_eq!(after.launches - before.launches, 3);
        assert_eq!(after.allocations - before.allocations, 1);
        assert_eq!(after.host_waits - before.host_waits, 1);
        gpu.free(gpu.allocate(1000));
        gpu.free(gpu.allocate(600));
        assert_eq!(Counts::now().peak_bytes, after.peak_bytes + 1000);
    });
}

#[test]
fn a_command_keeps_its_own_choice_of_gpus() {
    let mut command = Command::new("true");
    Simulator::new().apply(command.env("CUDA_VISIBLE_DEVICES", "1"));
    assert!(
        command.get_envs().any(|(name, value)| name == "CUDA_VISIBLE_DEVICES" && value == Some("1".as_ref()))
    );
}

#[test]
#[should_panic(expected = "expected: overrun")]
fn expecting_a_fault_fails_if_there_is_none() {
    Simulator::new().expect(Finding::Overrun, || drop(Gpu::new(0)));
}

#[test]
#[should_panic(expected = "zero-simulator: overrun: kernel add_one")]
fn a_run_fails_with_the_report() {
    Simulator::new().run(|| Gpu::new(0).add_one(64, 64, 1));
}
