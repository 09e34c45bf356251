//! From flags to the run that `zero train` would start, with no weights behind its model.

use anyhow::Result;
use zero_candle::{Chain, compute_dtype};
use zero_models::{LlamaConfig, Lora, Quantize};
use zero_partition::Config;
use zero_partition::config::Batch;
use zero_partition::plan::{Planner, Rates};
use zero_pipe::Stages;

use super::args::Args;
use crate::data::seq_len;
use crate::hub::{self, Part};
use crate::ranks::Device;
use crate::status::{bad_input, refuse};

/// Far above any real model. With no weights to check it against, a config could ask for any number.
const MOST_LAYERS: usize = 1024;

/// Code and libraries, which the ranks of a machine share, and what each has to itself.
const SHARED_PROGRAM: usize = 12 << 20;
const OWN_PROGRAM: usize = 6 << 20;
/// For each token that the model knows. A tokenizer takes about twice this, and data that is already tokens needs none.
const TOKENIZER: usize = 256;

pub struct Workload {
    shape: LlamaConfig,
    chain: Chain,
    quantize: Option<Quantize>,
    pub config: Config,
    /// The samples in a micro-batch, and the micro-batches of a rank in a step.
    batch: (usize, usize),
    pub seq_len: usize,
}

impl Workload {
    pub fn read(args: &Args) -> Result<Self> {
        if args.gpu_memory.is_some() && args.device != Device::Cuda {
            refuse!("--gpu-memory is for a job on GPUs; drop it, or pass --device cuda");
        }
        let lora = lora(args)?;
        let (config, batch) = args.settings.read(
            args.config.as_deref(),
            args.layout.stages,
            lora.is_some(),
            args.ranks.get(),
        )?;
        crate::config::note(&config);

        let shape =
            LlamaConfig::read(&hub::folder_with(Part::Config, &args.model, args.revision.as_deref())?)
                .map_err(bad_input)?;
        if shape.layers() > MOST_LAYERS {
            refuse!("`num_hidden_layers` is {}, but a plan covers at most {MOST_LAYERS}", shape.layers());
        }
        let fill =
            args.settings.model_fill(shape.dtype().filter(|_| args.config.is_none()), shape.hidden_size());
        let config = config.fill(&fill).map_err(bad_input)?;
        let chain = shape
            .chain(lora.as_ref(), compute_dtype(&config), &candle_core::Device::Cpu)
            .map_err(bad_input)?;
        let quantize = match (args.adapter.quantize(lora.is_some())?, shape.quantize()) {
            (_, Some(stored)) if lora.is_none() => {
                refuse!("the model's weights are {stored}, which cannot train; add --lora")
            }
            (Some(wanted), Some(stored)) if wanted != stored => {
                refuse!("the model's weights are {stored} already; drop --quantize")
            }
            (wanted, stored) => wanted.or(stored),
        };
        let seq_len = seq_len(args.seq_len, &shape, true);
        Ok(Self { batch: rows(args, &config, batch, seq_len), seq_len, shape, chain, quantize, config })
    }

    pub fn planner(&self, args: &Args) -> Result<Planner<'_>> {
        let (ranks, on_gpus) = (args.ranks.get(), args.device == Device::Cuda);
        let rates = Rates::default().link_gbits(args.link_gbits).machine_gbits(args.machine_gbits);
        let rates = args.tflops.into_iter().fold(rates, Rates::tflops);
        let planner =
            (self.shape.planner(&self.chain, &self.config, ranks, self.seq_len, args.sequences.mlp_tile))
                .declare(|spec| self.quantize.into_iter().fold(spec, |spec, quantize| quantize.declare(spec)))
                .on_gpus(on_gpus)
                .batch(self.batch.0, self.batch.1)
                .recompute(args.layout.recompute || self.config.recompute())
                .offload_inputs(args.layout.offload_inputs)
                .rates(args.machine_ranks.map(usize::from).into_iter().fold(rates, Rates::machine_ranks));
        let planner =
            args.layout.shard_ranks.map(usize::from).into_iter().fold(planner, Planner::shard_ranks);
        let planner = args.layout.reduction().into_iter().fold(planner, Planner::reduction);
        let program = OWN_PROGRAM + SHARED_PROGRAM / ranks + TOKENIZER * self.shape.vocab_size();
        let planner = if on_gpus { planner } else { planner.overhead(program as u64) };
        Ok(match self.config.pipeline_stages() {
            None | Some(1) => planner,
            Some(stages) => Stages::new(stages).schedule(args.layout.schedule).plan(planner)?,
        })
    }
}

/// Under `--pack` a micro-batch is one row. Each sample fills one, and a pipeline gets whole rounds of them.
fn rows(args: &Args, config: &Config, batch: Batch, seq_len: usize) -> (usize, usize) {
    if !args.sequences.pack {
        return (batch.micro(), batch.accumulation());
    }
    let rows = args.sequences.batch_tokens.map_or(batch.global(), |tokens| tokens.get().div_ceil(seq_len));
    let stages = config.pipeline_stages().unwrap_or(1);
    let fewest = if stages > 1 { batch.accumulation() } else { 1 };
    (1, rows.div_ceil(batch.ranks()).max(fewest).next_multiple_of(stages))
}

fn lora(args: &Args) -> Result<Option<Lora>> {
    match args.adapter.folder() {
        Some(folder) => Lora::read(folder.join("adapter_config.json")).map(Some).map_err(bad_input),
        None => args.adapter.lora(),
    }
}
