//! A short training run that needs no files: on the GPU, and on the CPU to compare it with.

use candle_core::{DType, Tensor};
use candle_nn::{Init, VarBuilder};
use serde_json::json;
use zero_candle::ops::{self, Lora, Rope};
use zero_candle::{Chain, Context, compute_device};
use zero_partition::{Comm, Config, Job, MicroBatch, Reduction, Setup};

use crate::error::{Error, Result};

const STEPS: usize = 4;
const TOKENS: usize = 48;
const WIDTH: usize = 32;
const LENGTH: usize = 19;
const ADAPTER_RANK: usize = 3;
/// How far a loss or a norm may be from the CPU's, relatively, when sums go in another order: five bf16 roundings.
const TOLERANCE: f64 = 2e-2;

fn matrix(vb: &VarBuilder<'_>, name: &str, rows: usize, columns: usize) -> candle_core::Result<Tensor> {
    vb.get_with_hints((rows, columns), name, Init::Randn { mean: 0.0, stdev: 0.1 })
}

/// A transformer of one block, in bf16 but for an fp32 adapter on a frozen weight, with a tied head.
fn model(device: &candle_core::Device) -> Result<Chain> {
    let mut chain = Chain::new(DType::BF16, device);
    chain.declare(|spec| if spec.name().ends_with("query") { spec.frozen() } else { spec });
    chain.unit("embedding", |vb| {
        let table = matrix(&vb.root(), "table", TOKENS, WIDTH)?;
        Ok(move |x: &[Tensor], _: &Context<'_>| Ok(vec![ops::embedding(&table, &x[0])?]))
    })?;
    chain.unit("block", |vb| {
        let (norm, rope) = (vb.get_with_hints(WIDTH, "norm", Init::Const(1.0))?, Rope::new(WIDTH / 4, 1e4));
        let [query, gate] = ["query", "gate"].map(|name| matrix(&vb, name, WIDTH, WIDTH));
        let [key, value] = ["key", "value"].map(|name| matrix(&vb, name, WIDTH / 2, WIDTH));
        let (query, gate, key, value, fp32) = (query?, gate?, key?, value?, vb.to_dtype(DType::F32));
        let (a, b) = (matrix(&fp32, "a", ADAPTER_RANK, WIDTH)?, matrix(&fp32, "b", WIDTH, ADAPTER_RANK)?);
        Ok(move |x: &[Tensor], context: &Context<'_>| {
            let normed = ops::rms_norm(&x[0], &norm, 1e-5)?;
            let project = |weight, adapter| ops::linear(&normed, weight, None, adapter);
            let queries = project(&query, Some(Lora::new(&a, &b, 2.0).dropout(0.1, context.seed())))?;
            let attended =
                ops::causal_attention(&queries, &project(&key, None)?, &project(&value, None)?, &rope)?;
            Ok(vec![ops::add(&x[0], &ops::swiglu(&project(&gate, None)?, &attended)?)?])
        })
    })?;
    chain.unit("head", |vb| {
        let table = matrix(&vb.root(), "table", TOKENS, WIDTH)?;
        Ok(move |x: &[Tensor], context: &Context<'_>| {
            Ok(vec![ops::cross_entropy(&x[0], &table, &context.labels()[0], context.records())?])
        })
    })?;
    Ok(chain)
}

/// Each step's loss and gradient norm, with `global` micro-batches a step over all ranks.
fn train(comm: &Comm, global: usize, order: Reduction) -> Result<Vec<[f64; 2]>> {
    let config = Config::from_json(json!({
        "train_batch_size": 2 * global, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1.0,
        "bf16": {"enabled": true}, "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
    })).map_err(zero_partition::Error::from)?;
    let device = compute_device(comm.device())?;
    let mut engine = Setup::new(comm, &config).reduction(order).engine(model(&device)?)?;
    let batch = |index: usize| {
        // Each token is the one before it plus five.
        let tokens = |shift: usize| {
            let ids = (0..2 * LENGTH).map(|at| (((at + shift) * 5 + index) % TOKENS) as i64);
            Tensor::from_vec(ids.collect(), (2, LENGTH), &device)
        };
        Ok(MicroBatch::new(2.0 * LENGTH as f64).input("tokens", tokens(0)?).label(tokens(1)?))
    };
    let batches = (comm.rank()..global).step_by(comm.size()).map(batch).collect::<Result<Vec<_>>>()?;
    let step = |_| {
        let (loss, report) = engine.train_batch(&batches)?;
        Ok([loss.mean(), report.grad_norm().unwrap_or(f64::NAN)])
    };
    (0..STEPS).map(step).collect()
}

/// Collective: trains under both reductions, and compares with one CPU rank that takes the whole batch.
/// Returns the first and the last loss.
pub fn check(comm: &Comm) -> Result<[f64; 2]> {
    let ranks = comm.size();
    let wanted = Job::new().threads(1, |cpu| train(&cpu, ranks, Reduction::Ordered))?.remove(0);
    for order in [Reduction::Ordered, Reduction::Local] {
        let found = train(comm, ranks, order)?;
        // Machines with different CPUs may round differently.
        let exact = order == Reduction::Ordered
            && comm.local_size() == ranks
            && compute_device(comm.device())?.is_cpu();
        let tolerance = if exact { 0.0 } else { TOLERANCE };
        let mut pairs = found.as_flattened().iter().zip(wanted.as_flattened());
        if !pairs.all(|(found, wanted)| (found - wanted).abs() <= tolerance * wanted) {
            return Err(Error::WrongResult(format!(
                "training on {:?} gave the losses and norms {found:?}, and on the CPU {wanted:?}; \
                 do not train on this device",
                comm.device()
            )));
        }
    }
    Ok([wanted[0][0], wanted[STEPS - 1][0]])
}
