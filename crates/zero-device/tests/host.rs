//! The host device: its pool, its checks, and jobs large enough to be cut into pieces.

use zero_device::*;
use zero_kernels::{AdamShard, twin};

fn address(buffer: &Buffer) -> *const u8 {
    buffer.host().unwrap().bytes().as_ptr()
}

#[test]
fn pooled_memory_comes_back_by_drop_and_through_a_vec() -> Result<()> {
    let device = Device::host();
    let first = device.scratch(DType::BF16, 100)?;
    let home = address(&first);
    drop(first);
    assert_eq!(device.scratch(DType::F16, 100)?.dtype(), DType::F16);

    let adopted = device.scratch(DType::BF16, 100)?.into_vec::<bf16>()?;
    assert_eq!(adopted.as_ptr().cast(), home);
    device.recycle(Buffer::from_vec(adopted));
    assert_eq!(device.idle_bytes(), 400);
    assert_eq!(address(&device.scratch(DType::BF16, 100)?), home);
    Ok(())
}

#[test]
fn the_pool_does_not_collect_buffers_of_ever_new_sizes() -> Result<()> {
    let device = Device::host();
    for len in 1000..1200 {
        drop(device.scratch(DType::U8, len)?);
        device.recycle(Buffer::from_vec(vec![0u8; len / 2]));
        assert!(device.idle_bytes() <= 2 * len);
    }
    Ok(())
}

#[test]
fn misuse_is_an_error() -> Result<()> {
    let device = Device::host();
    let (bytes, mut floats) = (device.zeros(DType::U8, 3)?, device.zeros(DType::F32, 4)?);
    assert!(matches!(bytes.to_vec::<f32>(), Err(Error::WrongDType { .. })));
    assert!(matches!(device.cast(&bytes, DType::F32), Err(Error::NoArithmetic(DType::U8))));
    assert!(matches!(device.zeros(DType::F32, usize::MAX / 2), Err(Error::HostMemory { .. })));
    let short = device.zeros(DType::F16, 3)?;
    let job = SumJob { sum: floats.view_mut(), fresh: true, terms: vec![short.view()] };
    assert!(matches!(device.accumulate(vec![job]), Err(Error::WrongLength { wanted: 4, found: 3 })));
    Ok(())
}

#[test]
fn jobs_cut_into_pieces_match_the_twins() -> Result<()> {
    let (device, len) = (Device::host(), 600_001);
    let mut rng = fastrand::Rng::with_seed(1);
    let values: Vec<f32> = (0..len).map(|_| rng.f32()).collect();
    let input = Buffer::from_vec(values.clone());
    let half = device.cast(&input, DType::BF16)?;

    let (mut sum, mut want) = (device.zeros(DType::F32, len)?, vec![0.0; len]);
    device.accumulate(vec![SumJob {
        sum: sum.view_mut(),
        fresh: true,
        terms: vec![input.view(), half.view()],
    }])?;
    let rounded: Vec<bf16> = values.iter().map(|&value| bf16::from_f32(value)).collect();
    twin::accumulate(&mut want, true, &[Slice::new(&values), Slice::new(&rounded)]);
    assert!(sum.as_slice::<f32>()? == want);

    let survey = device.survey(&[sum.view()], &[input.view().range(5..6)])?;
    assert_eq!((survey.squares, survey.scalars), (twin::square_sum(&want), vec![values[5]]));

    let step: AdamStep = bytemuck::cast([0.5f32, 0.0, 0.99, 0.9, 0.99, 0.1, 0.01, 0.1, 2.0, 1e-8]);
    let mut state = [(); 3].map(|()| Buffer::from_vec(values.clone()));
    let mut weight = device.zeros(DType::BF16, len)?;
    let [master, mean, variance] = state.each_mut().map(Buffer::view_mut);
    device.adam(vec![AdamJob {
        step,
        gradient: sum.view(),
        master,
        mean,
        variance,
        weight: Some(weight.view_mut()),
    }])?;
    let (mut want_state, mut want_weight) = ([(); 3].map(|()| values.clone()), rounded);
    let [master, mean, variance] = &mut want_state;
    let want_half = Some(SliceMut::new(&mut want_weight));
    twin::adam(step, AdamShard { gradient: &want, master, mean, variance, weight: want_half });
    assert!(state.iter().zip(&want_state).all(|(got, want)| got.as_slice::<f32>().unwrap() == want));
    assert!(weight.as_slice::<bf16>()? == want_weight);
    Ok(())
}

#[test]
fn the_host_passes_the_suite_of_every_device() -> Result<()> {
    conformance::check(&Device::host(), 1)
}
