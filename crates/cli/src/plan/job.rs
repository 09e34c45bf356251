//! From flags to the job that `zero train` would run, with no weights behind its model.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use zero_candle::{Chain, compute_dtype};
use zero_models::{LlamaConfig, Lora};
use zero_partition::config::Batch;
use zero_partition::{Config, DType, Model, ParamSpec, UnitSpec};
use zero_pipe::{ScheduleKind, Split};

use super::Args;
use crate::hub::{self, Repository};
use crate::ranks::Device;
use crate::status::{bad_input, refuse};
use crate::train::{Reduction, seq_len};

/// Far above any real model. With no weights to check it against, a config could ask for any number.
const MOST_LAYERS: usize = 1024;
const MOST_PARAMETERS: f64 = 1e15;

/// Where state is kept between uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Tier {
    Device,
    /// Beside a GPU.
    Host,
    Disk,
}

pub struct Job {
    pub model: String,
    pub shape: LlamaConfig,
    /// The embedding, the blocks and the head.
    pub chain: Chain,
    pub config: Config,
    pub batch: Batch,
    pub seq_len: usize,
    pub on_gpus: bool,
    pub ranks: usize,
    pub stages: usize,
    /// The ranks that hold one copy of a stage between them.
    pub shard_ranks: usize,
    pub schedule: ScheduleKind,
    /// The units of each chunk. Chunk `c` is on stage `c % stages`.
    pub chunks: Vec<Range<usize>>,
    pub reduces_locally: bool,
    pub recomputes: bool,
    pub weight_tier: Tier,
    pub optimizer_tier: Tier,
}

impl Job {
    /// The ranks over which each micro-batch's gradients are summed. An ordered sum takes in the replicas too.
    pub fn reducers(&self) -> usize {
        if self.reduces_locally { self.shard_ranks } else { self.ranks / self.stages }
    }

    pub fn read(args: &Args) -> Result<Self> {
        let (ranks, on_gpus, lora) = (args.ranks.get(), args.device == Device::Cuda, lora(args)?);
        let (config, batch) =
            args.settings.read(args.config.as_deref(), args.stages, lora.is_some(), ranks)?;
        crate::config::note(&config);
        let stages = config.pipeline_stages().unwrap_or(1);
        let data_ranks = ranks / stages;
        let shard_ranks = args.shard_ranks.map_or(data_ranks, NonZeroUsize::get);
        if !data_ranks.is_multiple_of(shard_ranks) {
            refuse!(
                "--shard-ranks is {shard_ranks}, but a stage has {data_ranks} rank(s); use a divisor of that"
            );
        }

        let shape = LlamaConfig::read(&find_config(args)?).map_err(bad_input)?;
        if shape.layers() > MOST_LAYERS {
            refuse!("`num_hidden_layers` is {}, but a plan covers at most {MOST_LAYERS}", shape.layers());
        }
        let fill =
            args.settings.model_fill(shape.dtype().filter(|_| args.config.is_none()), shape.hidden_size());
        let config = config.fill(&fill).map_err(bad_input)?;
        let chain = shape
            .chain(lora.as_ref(), compute_dtype(&config), &candle_core::Device::Cpu)
            .map_err(bad_input)?;
        let elements = |spec: &ParamSpec| spec.shape().iter().map(|&len| len as f64).product::<f64>();
        let parameters: f64 = chain.params().iter().map(elements).sum();
        if parameters > MOST_PARAMETERS {
            refuse!(
                "the model has {parameters:.1e} parameters, but a plan covers at most {MOST_PARAMETERS:e}"
            );
        }

        let tier = |section: &str| {
            let key = format!("zero_optimization.{section}.device");
            let device = config.entries().into_iter().find(|entry| entry.0 == key).unwrap_or_default().1;
            match device.as_str() {
                "nvme" => Tier::Disk,
                "cpu" if on_gpus => Tier::Host,
                _ => Tier::Device,
            }
        };
        Ok(Self {
            model: args.model.display().to_string(),
            seq_len: seq_len(args.seq_len, &shape, true)?,
            chunks: cut(&chain, stages, args.schedule)?,
            schedule: args.schedule,
            reduces_locally: args.reduction.map_or(on_gpus, |order| matches!(order, Reduction::Local)),
            recomputes: args.recompute || config.recompute(),
            weight_tier: tier("offload_param"),
            optimizer_tier: tier("offload_optimizer"),
            shape,
            chain,
            config,
            batch,
            on_gpus,
            ranks,
            stages,
            shard_ranks,
        })
    }

    pub fn dtype(&self) -> DType {
        self.config.half_dtype().unwrap_or(DType::F32)
    }

    /// The units of `stage`, in order.
    pub fn units_of(&self, stage: usize) -> impl Iterator<Item = usize> {
        self.chunks.iter().skip(stage).step_by(self.stages).cloned().flatten()
    }

    /// The parameters of `unit`, each with its index in the model.
    pub fn params_of(&self, unit: usize) -> impl Iterator<Item = (usize, &ParamSpec)> {
        self.chain.units()[unit].params().iter().map(|id| (id.index(), &self.chain.params()[id.index()]))
    }

    /// Those of a chunk's units that a backward pass visits: before the first trainable one, none does.
    pub fn differentiated(&self, chunk: usize) -> Range<usize> {
        let Range { start, end } = self.chunks[chunk];
        let first = (0..end).find(|&unit| self.params_of(unit).any(|(_, spec)| spec.is_trainable()));
        first.unwrap_or(end).max(start)..end
    }
}

/// The bytes of a whole parameter.
pub fn bytes(spec: &ParamSpec) -> f64 {
    (spec.numel() * spec.dtype().size()) as f64
}

fn lora(args: &Args) -> Result<Option<Lora>> {
    match args.adapter.folder() {
        Some(folder) => Lora::read(folder.join("adapter_config.json")).map(Some).map_err(bad_input),
        None => args.adapter.lora(),
    }
}

/// The folder that holds the model's `config.json`.
fn find_config(args: &Args) -> Result<PathBuf> {
    match hub::id_of(&args.model, args.revision.as_deref())? {
        Some(id) => Repository::new(&id).fetch_config(args.revision.as_deref().unwrap_or("main")),
        None => Ok(args.model.clone()),
    }
}

/// The chunks that a pipeline makes of `chain`.
fn cut(chain: &Chain, stages: usize, schedule: ScheduleKind) -> Result<Vec<Range<usize>>> {
    let weight = |unit: &UnitSpec| unit.params().iter().map(|id| chain.params()[id.index()].numel()).sum();
    let weights: Vec<usize> = chain.units().iter().map(weight).collect();
    let each = if let ScheduleKind::Interleaved(chunks) = schedule { chunks } else { 1 };
    let bounds = Split::default().bounds(&weights, stages.saturating_mul(each))?;
    Ok(bounds.windows(2).map(|pair| pair[0]..pair[1]).collect())
}
