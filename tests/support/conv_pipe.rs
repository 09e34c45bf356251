//! The second DeepSpeed fault: an fp16 pipeline that rejected fp32 input. The recorded runs of `conv-pipe`.
//!
//! Each check is a function of a `Comm` of 2 or 4 ranks, so that every transport and device can run it.

#[path = "../../crates/cli/examples/conv_pipeline/main.rs"]
#[allow(dead_code, reason = "tests call the example's parts, not its `main`")]
pub mod example;
pub mod spy;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Result;
use candle_core::{DType, Device};
use example::digits::{self, Digits};
use serde_json::Value;
use spy::{Event, Spy};
use zero_partition::{
    self as zero, Buffer, Comm, Config, Content, Model, ParamId, ParamSpec, Safetensors, Setup, StepReport,
};
use zero_pipe::{Pipeline, Split, Stages};

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/conv-pipe")
}

fn weights(path: &Path, specs: &[ParamSpec]) -> Result<Vec<f32>> {
    let all = candle_core::safetensors::load(path, &Device::Cpu)?;
    let values = specs.iter().map(|spec| all[spec.name()].flatten_all()?.to_vec1::<f32>());
    Ok(values.collect::<Result<Vec<_>, _>>()?.concat())
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
}

/// Trains the `case` folder's config on 2 stages, and compares with its recorded `run` within the limits of
/// `tests/reference/README.md`.
pub fn matches_recording(comm: &Comm, case: &str, run: &str) -> Result<Vec<StepReport>> {
    let read = |file: &str| {
        anyhow::Ok(serde_json::from_slice::<Value>(&std::fs::read(folder().join(case).join(file))?)?)
    };
    let (mut json, want) = (read("ds_config.json")?, read("results.json")?[run].take());
    // The same global batch on any number of pipelines.
    json.as_object_mut().unwrap().remove("gradient_accumulation_steps");
    let config = Config::from_json(json)?;
    let (loss_limit, update_limit) = if config.half_dtype().is_some() { (1e-2, 6e-2) } else { (2e-3, 2e-2) };

    let device = zero_candle::compute_device(comm.device())?;
    // The dtypes in which activations and their gradients arrive from the other stage.
    let arrivals = Rc::new(RefCell::new(Vec::new()));
    let noted = Rc::clone(&arrivals);
    let model =
        Spy::new(digits::model(&folder(), zero_candle::compute_dtype(&config), &device)?, move |event| {
            match event {
                Event::Forward(_, context) => assert_eq!(context.labels()[0].dtype(), DType::I64),
                // Flattened activations and their gradients are the only matrices.
                Event::Import(tensor) if tensor.shape.len() == 2 => {
                    noted.borrow_mut().push(tensor.buffer.dtype())
                }
                _ => {}
            }
        });
    let bounds = vec![0, 5, model.units().len()];
    let init = Safetensors::open([folder().join("init.safetensors")])?;
    let mut pipeline = Pipeline::new(
        Setup::new(comm, &config).weights(&init),
        model,
        Stages::new(2).split(Split::At(bounds)),
    )?;
    let (topology, batch) = (pipeline.partition().topology().clone(), pipeline.engine().batch());
    let (global, micro, accumulation) = (batch.global(), batch.micro(), batch.accumulation());
    let data = Digits::load(&folder(), "train")?;

    let mut reports = Vec::new();
    for (step, want_loss) in want["loss"].as_array().unwrap().iter().enumerate() {
        let start = |m| step * global + (m * topology.data_ranks() + topology.data_rank()) * micro;
        let batches =
            (0..accumulation).map(|m| data.micro_batch(start(m), micro)).collect::<Result<Vec<_>>>()?;
        let (loss, report) = pipeline.train_batch(&batches)?;
        assert!(
            (loss.mean() - want_loss.as_f64().unwrap()).abs() <= loss_limit,
            "{report:?}: {loss:?}, not {want_loss}"
        );
        assert_eq!(report.skipped(), want["overflow"][step] == 1, "{report:?}");
        assert_eq!(report.loss_scale(), want["loss_scale"][step].as_f64().unwrap_or(1.0), "{report:?}");
        reports.push(report);
    }
    let crossing = config.half_dtype().unwrap_or(zero::DType::F32);
    assert_eq!(*arrivals.borrow(), vec![crossing; reports.len() * accumulation]);

    let (partition, mut got) = (pipeline.partition(), Vec::new());
    for id in 0..partition.params().len() {
        got.extend(
            partition.read(ParamId::new(id), Content::Master)?.map(Buffer::into_vec::<f32>).transpose()?,
        );
    }
    if comm.rank() == 0 {
        let want = weights(
            &folder().join(format!("{case}/step{}_{run}.safetensors", reports.len())),
            partition.params(),
        )?;
        let moved = distance(&want, &weights(&folder().join("init.safetensors"), partition.params())?);
        let update = distance(&got.concat(), &want) / moved;
        assert!(update <= update_limit, "the update is off by {update}");
    }
    Ok(reports)
}

/// The config of the bug report, fp32 images, and a `Conv2d` first.
pub fn fp16_trains_on_fp32_images(comm: &Comm) -> Result<()> {
    matches_recording(comm, "fp16", "fp32_sums").map(drop)
}
