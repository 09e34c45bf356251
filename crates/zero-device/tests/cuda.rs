//! The CUDA device on the simulator, which also fails a test for any race, overrun or read of unwritten memory.

use zero_device::cuda::Lane;
use zero_device::*;
use zero_simulator::{Counts, Finding, Simulator};

fn on_gpu(simulator: Simulator, body: impl FnOnce(Device) -> Result<()>) {
    simulator.run(|| body(Device::cuda(0).unwrap()).unwrap());
}

#[test]
fn every_kernel_matches_its_twin() {
    for seed in 0..2 {
        on_gpu(Simulator::new().seed(seed), |device| conformance::check(&device, seed));
    }
}

#[test]
fn halves_round_ties_to_even_and_overflow_to_infinity() {
    on_gpu(Simulator::new(), |device| {
        let ties = (0..1u32 << 16).flat_map(|i| [i << 16 | 0x8000, i << 16 | 0x1000]).map(f32::from_bits);
        let values = Buffer::from_vec(ties.filter(|value| !value.is_nan()).chain([65520.0]).collect());
        let uploaded = device.cast(&values, DType::F32)?;
        for dtype in [DType::F16, DType::BF16] {
            let got = device.download(device.cast(&uploaded, dtype)?)?;
            assert!(got.host()?.bytes() == Device::host().cast(&values, dtype)?.host()?.bytes(), "{dtype}");
        }
        Ok(())
    });
}

/// What a step does with `count` parameters, short of reading the result.
fn step(device: &Device, count: usize) -> Result<Vec<Buffer>> {
    let buffers =
        |dtype| (0..count).map(|index| device.zeros(dtype, 1 + index % 9)).collect::<Result<Vec<_>>>();
    let (mut halves, mut weights) = (buffers(DType::BF16)?, buffers(DType::F16)?);
    let [mut sums, mut masters, mut means, mut variances] = [(); 4].map(|()| buffers(DType::F32).unwrap());
    let loaded: Vec<_> = halves.iter().map(|half| Buffer::from_vec(vec![bf16::ONE; half.len()])).collect();
    device.copy(copies(&loaded, &mut halves))?;
    device.copy(copies(&halves, &mut masters))?;
    let jobs = sums.iter_mut().zip(&halves);
    device.accumulate(
        jobs.map(|(sum, half)| SumJob { sum: sum.view_mut(), fresh: true, terms: vec![half.view()] })
            .collect(),
    )?;
    let state = masters.iter_mut().zip(&mut weights).zip(means.iter_mut().zip(&mut variances));
    let jobs = sums.iter().zip(state).map(|(sum, ((master, weight), (mean, variance)))| AdamJob {
        step: bytemuck::cast([0.5f32; 10]),
        gradient: sum.view(),
        master: master.view_mut(),
        mean: mean.view_mut(),
        variance: variance.view_mut(),
        weight: Some(weight.view_mut()),
    });
    device.adam(jobs.collect())?;
    Ok(sums)
}

fn copies<'a>(from: &'a [Buffer], to: &'a mut [Buffer]) -> Vec<CopyJob<'a>> {
    from.iter().zip(to).map(|(from, to)| CopyJob { from: from.view(), to: to.view_mut() }).collect()
}

#[test]
fn a_step_waits_once_and_launches_as_often_for_any_number_of_parameters() {
    on_gpu(Simulator::new(), |device| {
        // The last outgrows the room that a stream starts with for its table.
        for count in [2, 40, 700] {
            let before = Counts::now();
            let sums = step(&device, count)?;
            assert_eq!(Counts::now().host_waits, before.host_waits);
            let views: Vec<_> = sums.iter().map(Buffer::view).collect();
            let survey = device.survey(&views, &[views[0], views[1].range(1..2)])?;
            let after = Counts::now();
            assert_eq!((after.launches - before.launches, after.host_waits - before.host_waits), (6, 1));
            let elements: usize = sums.iter().map(Buffer::len).sum();
            assert_eq!(
                (survey.squares.norm(), survey.scalars),
                (Some((elements as f64).sqrt()), vec![1.0; 2])
            );
        }
        assert_eq!(device.survey(&[], &[])?.squares.norm(), Some(0.0));
        Ok(())
    });
}

#[test]
fn transfers_of_many_chunks_keep_every_byte() {
    on_gpu(Simulator::new(), |device| {
        let mut rng = fastrand::Rng::with_seed(3);
        // Enough to fill the pinned blocks that may be in flight, and to end inside a packed chunk.
        let sent = [(40 << 20) + 5, 0, 3, 70_001].map(|len| {
            let mut bytes = vec![0; len];
            rng.fill(&mut bytes);
            Buffer::from_vec(bytes)
        });
        let mut there = sent.each_ref().map(|buffer| device.scratch(DType::U8, buffer.len()).unwrap());
        let mut back = sent.each_ref().map(|buffer| Buffer::from_vec(vec![0u8; buffer.len()]));
        device.copy(copies(&sent, &mut there))?;
        device.copy(copies(&there, &mut back))?;
        assert!(
            sent.iter().zip(&back).all(|(a, b)| a.as_slice::<u8>().unwrap() == b.as_slice::<u8>().unwrap())
        );

        let mut buffer = device.zeros(DType::I64, 5)?;
        device.write(buffer.view_mut().range(1..3), |to| {
            to.typed::<i64>().map(|to| to.fill(-2)).ok_or(Error::NoGpu)
        })?;
        assert_eq!(buffer.into_vec::<i64>()?, [0, -2, -2, 0, 0]);
        Ok(())
    });
}

#[test]
fn pooled_memory_comes_back_by_drop_and_through_a_framework() {
    on_gpu(Simulator::new(), |device| {
        let gpu = device.gpu().unwrap();
        let early = device.upload(Buffer::from_vec(vec![1.5f32; 100]))?;
        let open = || {
            let stream = cuda::cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
            Ok::<_, Error>((stream.clone(), stream))
        };
        // SAFETY: the test uses what it is given on that stream.
        #[allow(unsafe_code)]
        let stream = unsafe { gpu.framework(open) }?;

        let home = gpu.span(device.scratch(DType::F32, 100)?.view())?.address();
        let before = Counts::now();
        let mut weight = device.scratch(DType::F32, 100)?;
        device.copy(vec![CopyJob { from: early.view(), to: weight.view_mut() }])?;
        let slice = gpu.release::<f32>(weight)?;
        assert_eq!(Counts::now().host_waits, before.host_waits);
        assert_eq!(stream.clone_dtoh(&slice).unwrap(), [1.5; 100]);
        device.recycle(gpu.adopt(slice)?);
        device.recycle(Buffer::from_vec(vec![0f32; 100]));
        assert_eq!(device.idle_bytes(), 400);
        assert_eq!(gpu.span(device.scratch(DType::F32, 100)?.view())?.address(), home);

        let foreign = stream.context().new_stream().unwrap().alloc_zeros::<f32>(1).unwrap();
        assert!(matches!(gpu.adopt(foreign), Err(Error::WrongDevice { .. })));
        assert!(matches!(gpu.release::<u32>(early), Err(Error::WrongDType { .. })));
        Ok(())
    });
}

#[test]
#[allow(unsafe_code)]
fn a_framework_may_arrive_while_other_threads_use_the_device() {
    for seed in 0..4 {
        on_gpu(Simulator::new().seed(seed), |device| {
            let (gpu, context) =
                (device.gpu().unwrap(), |gpu| cuda::cudarc::driver::CudaContext::new(gpu).unwrap());
            // SAFETY: the framework is given no memory.
            let adopt = |stream| unsafe { gpu.framework(|| Ok::<_, Error>(((), stream))) };
            for stream in [
                context(0).per_thread_stream(),
                context(0).default_stream(),
                context(1).new_stream().unwrap(),
            ] {
                assert!(matches!(adopt(stream), Err(Error::ForeignStream)));
            }
            // Each cast reads the last one's result, so one that lands on the old stream too late is a race.
            let start = std::sync::Barrier::new(3);
            let chain = || {
                let first = device.upload(Buffer::from_vec(vec![1.5f32; 9]))?;
                start.wait();
                (0..20).try_fold(first, |last, _| device.cast(&last, DType::F32))?.into_vec::<f32>()
            };
            std::thread::scope(|scope| {
                let users = [(); 2].map(|()| scope.spawn(chain));
                start.wait();
                adopt(context(0).new_stream().unwrap())?;
                users
                    .into_iter()
                    .try_for_each(|user| user.join().unwrap().map(|values| assert_eq!(values, [1.5; 9])))
            })
        });
    }
}

/// Copies a pooled buffer on a lane, then lends that buffer's memory again and overwrites it.
#[allow(unsafe_code)]
fn reuse_after_a_flight(device: &Device, source_is_cargo: bool) -> Result<()> {
    let (gpu, ones) = (device.gpu().unwrap(), Buffer::from_vec(vec![1u8; 5000]));
    let fill = |from: &Buffer| {
        let mut buffer = device.scratch(DType::U8, 5000)?;
        device.copy(vec![CopyJob { from: from.view(), to: buffer.view_mut() }]).map(|()| buffer)
    };
    let (source, copy) = (fill(&ones)?, device.zeros(DType::U8, 5000)?);
    let job = (Some(gpu.span(source.view())?), gpu.span(copy.view())?);
    // SAFETY: only if the source is cargo; the simulator is there to catch the other case.
    let flight = gpu
        .fork(Lane::Gather, (copy, source_is_cargo.then_some(source)), |lane| unsafe { lane.copy([job]) })?;
    let _reused = fill(&Buffer::from_vec(vec![2u8; 5000]))?;
    assert_eq!(flight.land()?.0.to_vec::<u8>()?, [1; 5000]);
    Ok(())
}

#[test]
fn a_flight_keeps_its_buffers_from_the_pool() {
    for seed in 0..3 {
        on_gpu(Simulator::new().seed(seed), |device| reuse_after_a_flight(&device, true));
        let careless = || reuse_after_a_flight(&Device::cuda(0).unwrap(), false).unwrap();
        Simulator::new().seed(seed).expect(Finding::StreamRace, careless);
    }
}

#[test]
fn a_machine_that_will_not_do_says_why() {
    for (simulator, ordinal, words) in [
        (Simulator::new().without_driver(), 0, "no usable NVIDIA driver: "),
        (Simulator::new().driver_version(11_040), 0, "supports CUDA 11.4, and the kernels need 12.1"),
        (Simulator::new().gpus(0), 0, "shows no GPU"),
        (Simulator::new().gpus(2), 2, "no GPU 2: this process sees 2"),
    ] {
        simulator.run(|| {
            let text = Device::cuda(ordinal).unwrap_err().to_string();
            assert!(text.contains(words), "{text}");
        });
    }
}

#[test]
fn a_full_gpu_empties_the_pool_and_then_gives_sizes_and_remedies() {
    on_gpu(Simulator::new().memory(16 << 20), |device| {
        drop(device.scratch(DType::U8, 10 << 20)?);
        let _held = device.zeros(DType::F32, 3 << 20)?;
        assert_eq!(device.idle_bytes(), 0);
        let text = device.scratch(DType::BF16, 4 << 20).unwrap_err().to_string();
        assert!(text.contains("8.0 MiB more is needed, and 4.0 MiB of 16.0 MiB is free"), "{text}");
        assert!(text.contains("`train_micro_batch_size_per_gpu`"), "{text}");
        assert!(matches!(device.zeros(DType::F32, usize::MAX / 2), Err(Error::GpuMemory { .. })));
        Ok(())
    });
}

#[test]
fn a_buffer_on_the_wrong_device_is_an_error() {
    on_gpu(Simulator::new(), |device| {
        let (other, host) = (Device::cuda(1)?, Device::host());
        let ours = device.upload(Buffer::from_vec(vec![3f32, 4.0]))?;
        assert!(matches!(ours.as_slice::<f32>(), Err(Error::WrongDevice { .. })));
        for stranger in [&other, &host] {
            assert!(matches!(stranger.survey(&[ours.view()], &[]), Err(Error::WrongDevice { .. })));
        }
        let moved = other.upload(ours)?;
        assert_eq!(other.survey(&[moved.view()], &[])?.squares.norm(), Some(5.0));
        assert_eq!(host.upload(moved)?.as_slice::<f32>()?, [3.0, 4.0]);
        Ok(())
    });
}

#[test]
fn abandoned_work_is_never_read() {
    on_gpu(Simulator::new(), |device| {
        let buffer = device.zeros(DType::F32, 3)?;
        device.gpu().unwrap().abandon("planted");
        assert!(matches!(device.survey(&[buffer.view()], &[]), Err(Error::Abandoned(_))));
        assert!(matches!(buffer.to_vec::<f32>(), Err(Error::Abandoned(_))));
        Ok(())
    });
}
