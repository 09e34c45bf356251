//! The memory that passes need while they run: activations, whole gradients, and buffers.
//!
//! Unlike the model's state, this is estimated: from what the ops of `zero-candle` and the transports allocate.

use zero_partition::Model;

use super::job::{Job, Tier, bytes};
use super::stage::Estimate;

const MIB: f64 = (1 << 20) as f64;
const FP32: f64 = 4.0;

/// Code and libraries, which the ranks of a machine share, and what each has to itself.
const SHARED_PROGRAM: f64 = 12.0 * MIB;
const OWN_PROGRAM: f64 = 6.0 * MIB;
/// For each token that the model knows. A tokenizer takes about twice this, and data that is already tokens needs none.
const TOKENIZER: f64 = 256.0;
/// An allowance for the CUDA context, cuBLAS and NCCL.
const GPU_CONTEXT: f64 = 1024.0 * MIB;
/// The most logits that the fused loss holds at once.
const GPU_LOGITS: f64 = 128.0 * MIB;
/// The pieces of offloaded state that are being read ahead, updated and written behind.
const STREAMED: f64 = 48.0 * MIB;

/// Those of a micro-batch that enter the model. A sample's last is only predicted.
fn tokens(job: &Job) -> f64 {
    job.batch.micro() as f64 * (job.seq_len - 1) as f64
}

/// The bytes that pass from one unit to the next for a micro-batch.
pub fn hidden_states(job: &Job) -> f64 {
    tokens(job) * (job.shape.hidden_size() * job.dtype().size()) as f64
}

fn is_head(job: &Job, unit: usize) -> bool {
    unit + 1 == job.chain.units().len()
}

/// A unit's tape for one micro-batch.
fn tape(job: &Job, unit: usize) -> f64 {
    match unit {
        0 => hidden_states(job),
        // Its input, that normed, that one's gradient in fp32, and on a CPU a copy of the labelled rows.
        _ if is_head(job, unit) => {
            hidden_states(job) * (if job.on_gpus { 2.0 } else { 3.0 } + FP32 / job.dtype().size() as f64)
        }
        _ => {
            let adapters = job.params_of(unit).filter(|param| param.1.name().ends_with("lora_A.weight"));
            let narrow = FP32 * adapters.map(|param| param.1.shape()[0] as f64).sum::<f64>();
            let wide = (job.shape.block_activations() * job.dtype().size()) as f64;
            tokens(job) * (wide + narrow) + hidden_states(job)
        }
    }
}

/// What a unit keeps of a micro-batch from its forward pass to its backward pass.
pub fn kept(job: &Job, unit: usize) -> f64 {
    if job.recomputes && !is_head(job, unit) { hidden_states(job) } else { tape(job, unit) }
}

/// Adds to a `rank` of `stage` what its hungriest unit needs. With `defers`, gradients travel only at the step.
pub fn add(job: &Job, stage: usize, defers: bool, rank: &mut Estimate) {
    let units: Vec<_> = job.units_of(stage).collect();
    let (shards, remote) = (job.shard_ranks as f64, 1.0 - 1.0 / job.reducers() as f64);
    let most = |of: &dyn Fn(usize) -> f64| units.iter().map(|&unit| of(unit)).fold(0.0, f64::max);
    let trainable = |unit| job.params_of(unit).map(|param| param.1).filter(|spec| spec.is_trainable());
    let gradient = |unit| trainable(unit).map(bytes).sum::<f64>();
    let elements = |unit| trainable(unit).map(|spec| spec.numel() as f64).sum::<f64>();
    let weights = |unit| job.params_of(unit).map(|param| bytes(param.1)).sum::<f64>();
    let is_block = |unit| unit > 0 && !is_head(job, unit);
    let block = |of: &dyn Fn(usize) -> f64| most(&|unit| if is_block(unit) { of(unit) } else { 0.0 });

    // One unit's whole gradient is reduced while the next one's is computed.
    let overlaps = job.reducers() > 1 && !defers;
    rank.gradients += most(&gradient) + if overlaps { block(&gradient) } else { 0.0 };
    if job.recomputes {
        rank.activations += block(&|unit| tape(job, unit));
    }

    // A block's backward pass holds gradients of about as many activations as its tape.
    let (in_block, head) = (block(&|unit| tape(job, unit)), units.last().filter(|&&unit| is_head(job, unit)));
    let classes = job.shape.vocab_size() as f64;
    if job.on_gpus {
        // The loss holds one band of fp32 logits, and the head's gradient in fp32 until backward has scaled it.
        let logits = FP32 * (tokens(job) * classes).min(GPU_LOGITS);
        let in_head = head.map_or(0.0, |&head| logits + FP32 * elements(head));
        // The fused kernels keep the activations' dtype, and attention needs nothing that grows with length squared.
        rank.buffers += in_head.max(in_block);
        rank.runtime = GPU_CONTEXT;
    } else {
        let keeps_logits =
            |&&head: &&usize| elements(head) > 0.0 && tokens(job) <= job.shape.hidden_size() as f64;
        rank.buffers += in_block + head.filter(keeps_logits).map_or(0.0, |_| FP32 * tokens(job) * classes);
        // Gradients are copied to shared memory for their owners. Room for each size is kept.
        let posted = match defers {
            true => FP32 * units.iter().map(|&unit| elements(unit)).sum::<f64>(),
            false => most(&gradient) + 2.0 * block(&gradient),
        };
        rank.buffers += remote * posted;
        rank.runtime = OWN_PROGRAM + SHARED_PROGRAM / job.ranks as f64 + TOKENIZER * classes;
    }

    // An offloaded shard comes back whole for a gather or a reduction.
    if job.weight_tier != Tier::Device {
        let ahead = job.config.zero().prefetch_bucket_size() as f64 * job.dtype().size() as f64;
        let fetched = most(&weights) + ahead.min(units.iter().map(|&unit| weights(unit)).sum());
        // Other CPU ranks read it from a copy in shared memory.
        let copies = if job.on_gpus || job.shard_ranks == 1 { 1.0 } else { 2.0 };
        rank.buffers += copies * fetched / shards;
    }
    if job.optimizer_tier != Tier::Device {
        // One sum is written back while the next is added to.
        rank.buffers += 2.0 * FP32 * (most(&elements) + block(&elements)) / shards;
    }
    if [job.weight_tier, job.optimizer_tier].contains(&Tier::Disk) {
        *if job.on_gpus { &mut rank.host } else { &mut rank.buffers } += STREAMED;
    }
}
