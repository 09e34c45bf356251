//! What `benches/gpu-bundle` needs beside `zero`: single ops on tensors from files, and ranks that NCCL takes for
//! separate machines. The Python files beside this one drive it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use candle_core::{Device, Tensor, Var, safetensors};
use clap::Parser;
use serde::Deserialize;
use zero_candle::ops::{self, Attention, Gelu, Lora, Rope};
use zero_partition::Job;
use zero_partition::comm::CudaOptions;

#[derive(Parser)]
enum Task {
    /// Runs each folder's case.json on its inputs.safetensors, and writes outputs.safetensors there
    Ops { folders: Vec<PathBuf> },
    /// Runs a command as the two ranks of a job, each with an NCCL_HOSTID of its own
    TwoHosts {
        #[arg(required = true, allow_hyphen_values = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
}

/// See `cases.py`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    op: String,
    options: Options,
    /// The inputs that get a gradient.
    wanted: Vec<String>,
    /// If not zero, the outputs are the seconds that a pass takes, as the mean of this many.
    repeats: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    head_dim: usize,
    bidirectional: bool,
    theta: Option<f64>,
    window: Option<usize>,
    documents: Option<Vec<usize>>,
    dropout: f64,
    tanh: bool,
    stride: usize,
    padding: usize,
}

type Tensors = HashMap<String, Tensor>;

const SEED: u64 = 7;
const EPS: f64 = 1e-5;
const LORA_SCALE: f64 = 2.0;

/// The case's op, with all that can be prepared once.
fn forward<'a>(case: &'a Case, inputs: &'a Tensors) -> Result<impl Fn() -> Result<Tensor> + 'a> {
    let (options, x) = (&case.options, inputs.get("x").context("there is no input `x`")?);
    let rope = options.theta.map(|theta| Rope::new(options.head_dim, theta));
    let kind = if options.bidirectional { Attention::bidirectional } else { Attention::causal };
    let mut attention = kind(options.head_dim);
    if let Some(rope) = &rope {
        attention = attention.rope(rope);
    }
    if let Some(window) = options.window {
        attention = attention.window(window);
    }
    if let Some(lengths) = &options.documents {
        attention = attention.documents(&ops::document_bounds(&vec![lengths; x.dim(0)?], x.device())?);
    }
    Ok(move || {
        let input = |name: &str| inputs.get(name).with_context(|| format!("there is no input `{name}`"));
        let bias = inputs.get("bias");
        Ok(match case.op.as_str() {
            "add" => ops::add(x, input("other")?),
            "attention" => ops::attention(x, input("k")?, input("v")?, &attention),
            "conv2d" => ops::conv2d(x, input("weight")?, bias, options.stride, options.padding),
            "cross_entropy" => ops::cross_entropy(x, input("weight")?, input("labels")?, true),
            "dropout" => ops::dropout(x, options.dropout, SEED),
            "embedding" => ops::embedding(x, input("ids")?),
            "gelu" => ops::gelu(x, if options.tanh { Gelu::Tanh } else { Gelu::Erf }),
            "layer_norm" => ops::layer_norm(x, input("weight")?, bias, EPS),
            "linear" => {
                let lora = inputs.get("a").zip(inputs.get("b"));
                let lora = lora.map(|(a, b)| Lora::new(a, b, LORA_SCALE).dropout(options.dropout, SEED));
                ops::linear(x, input("weight")?, bias, lora)
            }
            "relu" => ops::relu(x),
            "rms_norm" => ops::rms_norm(x, input("weight")?, EPS),
            "rope" => ops::rope(x, rope.as_ref().context("there is no `theta`")?),
            "softmax" => ops::softmax(x, x.rank() - 1),
            "squared_error" => ops::squared_error(x, input("other")?),
            "swiglu" => ops::swiglu(x, input("other")?),
            other => bail!("there is no op `{other}`"),
        }?)
    })
}

fn seconds(repeats: u32, device: &Device, pass: impl Fn() -> Result<()>) -> Result<Tensor> {
    pass()?;
    device.synchronize()?;
    let start = Instant::now();
    (0..repeats).try_for_each(|_| pass())?;
    device.synchronize()?;
    Ok(Tensor::new(start.elapsed().as_secs_f64() / f64::from(repeats), &Device::Cpu)?)
}

fn run_case(folder: &Path, device: &Device) -> Result<()> {
    let case: Case = serde_json::from_slice(&std::fs::read(folder.join("case.json"))?)?;
    let mut inputs = safetensors::load(folder.join("inputs.safetensors"), device)?;
    for (_, input) in inputs.iter_mut().filter(|(name, _)| case.wanted.contains(name)) {
        *input = Var::from_tensor(input)?.into_inner();
    }
    let (forward, dy) = (forward(&case, &inputs)?, inputs.get("dy").context("there is no input `dy`")?);
    let both = || -> Result<Tensors> {
        let y = forward()?;
        let gradients = ops::backward_from(&[(&y, dy)])?;
        let gradient = |name: &String| {
            let gradient = inputs.get(name).and_then(|input| gradients.get(input));
            Ok((name.clone(), gradient.with_context(|| format!("`{name}` got no gradient"))?.clone()))
        };
        case.wanted.iter().map(gradient).chain([Ok(("y".into(), y.clone()))]).collect()
    };
    let mut outputs = Tensors::new();
    if case.repeats > 0 {
        outputs.insert("forward".into(), seconds(case.repeats, device, || forward().map(drop))?);
        outputs.insert("both".into(), seconds(case.repeats, device, || both().map(drop))?);
    } else {
        outputs = both()?;
        // PyTorch cannot draw the same mask, so it is given this one.
        outputs.insert("kept".into(), ops::dropout(&inputs["x"].ones_like()?, case.options.dropout, SEED)?);
    }
    Ok(safetensors::save(&outputs, folder.join("outputs.safetensors"))?)
}

fn main() -> Result<ExitCode> {
    match Task::parse() {
        Task::Ops { folders } => {
            let comm = Job::new().join()?.on_cuda(&CudaOptions::new())?;
            let device = zero_candle::compute_device(comm.device())?;
            for folder in folders {
                run_case(&folder, &device).with_context(|| format!("the case in {}", folder.display()))?;
            }
            Ok(ExitCode::SUCCESS)
        }
        Task::TwoHosts { command } => {
            let started = AtomicUsize::new(0);
            let rank = || {
                let mut rank = Command::new(&command[0]);
                rank.args(&command[1..])
                    .env("NCCL_HOSTID", format!("host-{}", started.fetch_add(1, Ordering::Relaxed)));
                rank
            };
            Ok(Job::launch(2, rank)?.into())
        }
    }
}
