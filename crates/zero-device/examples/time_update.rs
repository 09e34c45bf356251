//! Times the optimizer's work on one device, for `benches/fused_adamw.py`.
//!
//! Usage: `time_update cpu|cuda TENSORS ELEMENTS RUNS`. Prints a JSON object with each run's seconds.

use std::time::Instant;

use zero_device::{AdamJob, AdamStep, Buffer, DType, Device, Result};

const WARM_UP: usize = 3;
const STEP: AdamStep = AdamStep {
    gradient_scale: 1.0,
    l2: 0.0,
    shrink: 0.999_999,
    betas: [0.9, 0.999],
    complements: [0.1, 0.001],
    step_size: 1e-4,
    deviation_scale: 1.0,
    eps: 1e-8,
};

struct Parameter {
    gradient: Buffer,
    state: [Buffer; 3],
    weight: Buffer,
}

/// The update alone or, if `whole`, with the norm before it and the bf16 weights after it.
fn step(device: &Device, parameters: &mut [Parameter], whole: bool) -> Result<()> {
    let mut step = STEP;
    if whole {
        let gradients: Vec<_> = parameters.iter().map(|parameter| parameter.gradient.view()).collect();
        let norm = device.survey(&gradients, &[])?.squares.norm();
        step.gradient_scale = norm.map_or(0.0, |norm| norm.recip().min(1.0) as f32);
    }
    let jobs = parameters.iter_mut().map(|Parameter { gradient, state, weight }| {
        let [master, mean, variance] = state.each_mut().map(Buffer::view_mut);
        AdamJob {
            step,
            gradient: gradient.view(),
            master,
            mean,
            variance,
            weight: whole.then(|| weight.view_mut()),
        }
    });
    device.adam(jobs.collect())?;
    device.synchronize()
}

fn run(device: Result<Device>, [tensors, elements, runs]: [usize; 3]) -> Result<()> {
    let device = device?;
    let mut rng = fastrand::Rng::with_seed(0);
    let values = Buffer::from_vec((0..elements).map(|_| rng.f32() + 0.5).collect());
    let single = || device.cast(&values, DType::F32);
    let parameter = |_| {
        let weight = device.zeros(DType::BF16, elements)?;
        Ok(Parameter { gradient: single()?, state: [single()?, single()?, single()?], weight })
    };
    let mut parameters = (0..tensors).map(parameter).collect::<Result<Vec<_>>>()?;
    let mut time = |whole| {
        let once = |_| {
            let start = Instant::now();
            step(&device, &mut parameters, whole).map(|()| start.elapsed().as_secs_f64())
        };
        (0..WARM_UP + runs)
            .map(once)
            .collect::<Result<Vec<_>>>()
            .map(|mut seconds| seconds.split_off(WARM_UP))
    };
    println!(r#"{{"update": {:?}, "step": {:?}}}"#, time(false)?, time(true)?);
    Ok(())
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let sizes = arguments.iter().skip(1).map(|size| size.parse().ok()).collect::<Option<Vec<usize>>>();
    let outcome = match (arguments.first().map(String::as_str), sizes.and_then(|sizes| sizes.try_into().ok()))
    {
        (Some("cpu"), Some(sizes)) => run(Ok(Device::host()), sizes).map_err(|error| error.to_string()),
        (Some("cuda"), Some(sizes)) => run(Device::cuda(0), sizes).map_err(|error| error.to_string()),
        _ => Err("usage: time_update cpu|cuda TENSORS ELEMENTS RUNS".into()),
    };
    if let Err(message) = outcome {
        eprintln!("{message}");
        std::process::exit(1);
    }
}
