//! Each kernel's memory traffic a second, beside that of the driver's own copy.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use zero_partition::device::cuda::Gpu;
use zero_partition::device::{AdamJob, CopyJob, MomentumJob, SumJob};
use zero_partition::{Buffer, DType, Device};

use crate::doctor::kernels::{ADAM, SGD};
use crate::error::{Error, Result};

const TIMED: Duration = Duration::from_millis(100);
/// The norm waits for its result, so it gets the buffer this many times in a call.
const NORM_PASSES: usize = 8;

/// Bytes a second, read and written.
#[derive(Serialize, Deserialize)]
pub struct Speeds {
    pub copy: f64,
    pub kernels: Vec<(String, f64)>,
}

impl Speeds {
    /// The slowest kernel's share of the copy's speed.
    pub fn least_share(&self) -> f64 {
        self.kernels.iter().map(|(_, rate)| rate / self.copy).fold(f64::INFINITY, f64::min)
    }
}

/// Bytes a second of `call`, which reads and writes `bytes` in all.
pub fn rate(device: &Device, bytes: usize, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    // The shorter rounds warm up.
    for calls in (0..).map(|round| 1u32 << round) {
        device.synchronize()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        device.synchronize()?;
        if calls > 1 && start.elapsed() >= TIMED {
            return Ok(bytes as f64 * f64::from(calls) / start.elapsed().as_secs_f64());
        }
    }
    unreachable!("the rounds have no end")
}

/// Times each on buffers of `len` elements.
pub fn measure(device: &Device, gpu: &Arc<Gpu>, len: usize) -> Result<Speeds> {
    // Not zeros, on which division and roots take a slow path.
    let ones = device.upload(Buffer::from_vec(vec![1f32; len]))?;
    let (mut half, mut sum) = (device.cast(&ones, DType::BF16)?, device.cast(&ones, DType::F32)?);

    let (from, mut to) = (gpu.release::<f32>(ones)?, gpu.release::<f32>(sum)?);
    let copy = rate(device, 8 * len, || {
        from.stream()
            .memcpy_dtod(&from, &mut to)
            .map_err(io::Error::other)
            .map_err(Error::system("copy on the GPU"))
    })?;
    let ones = gpu.adopt(from)?;
    sum = gpu.adopt(to)?;

    let mut rates = Vec::new();
    let mut time =
        |name: &str, bytes: usize, call: &mut dyn FnMut() -> zero_partition::device::Result<()>| {
            rate(device, bytes * len, || Ok(call()?)).map(|rate| rates.push((name.to_owned(), rate)))
        };
    time("pack", 8, &mut || device.copy(vec![CopyJob { from: ones.view(), to: sum.view_mut() }]))?;
    time("cast", 6, &mut || device.copy(vec![CopyJob { from: ones.view(), to: half.view_mut() }]))?;
    time("accumulate", 10, &mut || {
        device.accumulate(vec![SumJob { sum: sum.view_mut(), fresh: false, terms: vec![half.view()] }])
    })?;
    time("norm", 4 * NORM_PASSES, &mut || device.survey(&[ones.view(); NORM_PASSES], &[]).map(drop))?;
    let (mut mean, mut variance) = (device.cast(&ones, DType::F32)?, device.cast(&ones, DType::F32)?);
    time("Adam", 30, &mut || {
        let [master, mean, variance, weight] =
            [&mut sum, &mut mean, &mut variance, &mut half].map(Buffer::view_mut);
        device.adam(vec![AdamJob {
            step: ADAM,
            gradient: ones.view(),
            master,
            mean,
            variance,
            weight: Some(weight),
        }])
    })?;
    time("SGD and Lion", 22, &mut || {
        let [master, moment, weight] = [&mut sum, &mut mean, &mut half].map(Buffer::view_mut);
        let (gradient, moment, weight) = (ones.view(), Some(moment), Some(weight));
        device.momentum(vec![MomentumJob { step: SGD, gradient, master, moment, weight }])
    })?;
    Ok(Speeds { copy, kernels: rates })
}
