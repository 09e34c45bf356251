//! Fine-tunes GPT-2 with fp32 LoRA on two ranks, and lets each generate: with a bf16 base under ZeRO-3, or as an fp16
//! pipeline.
//!
//! ```sh
//! hf download distilbert/distilgpt2 config.json model.safetensors tokenizer.json --local-dir distilgpt2
//! cargo run --release -p zero-candle --example gpt2 -- distilgpt2 LICENSE-APACHE [--pipeline]
//! ```

pub(crate) mod model;

use std::path::Path;

use anyhow::{Error, Result, bail, ensure};
use model::{Gpt2, micro_batch};
use serde_json::json;
use tokenizers::Tokenizer;
use zero_candle::{Chain, compute_dtype};
use zero_partition::comm::Call;
use zero_partition::{Config, Job, Setup, Trainer};
use zero_pipe::{Pipeline, Stages};

const STEPS: usize = 20;
const MICRO_BATCHES: usize = 4;
/// A micro-batch is one row of this many tokens, if the model has the positions.
const TOKENS: usize = 65;
const PROMPTS: [&str; 2] = ["You may reproduce and distribute", "The weather today"];

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    run(&arguments).map(drop)
}

/// Returns each rank's losses, and the tokens that it generated.
pub(crate) fn run(arguments: &[String]) -> Result<Vec<(Vec<f64>, Vec<u32>)>> {
    let (folder, text, pipelined) = match arguments {
        [folder, text] => (Path::new(folder), text, false),
        [folder, text, flag] if flag == "--pipeline" => (Path::new(folder), text, true),
        _ => bail!("usage: gpt2 MODEL_FOLDER TEXT_FILE [--pipeline]"),
    };
    let config = Config::from_json(json!({
        "train_batch_size": MICRO_BATCHES,
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": !pipelined},
        "fp16": {"enabled": pipelined, "initial_scale_power": 10},
        "zero_optimization": {"stage": 3},
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-3}},
    }))?;
    let (weights, gpt2) = (model::weights(folder)?, Gpt2::read(folder)?);
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::from_boxed)?;
    let encode =
        |text: &str| anyhow::Ok(tokenizer.encode(text, false).map_err(Error::from_boxed)?.get_ids().to_vec());
    let words = std::fs::read_to_string(text)?.split_whitespace().collect::<Vec<_>>().join(" ");
    let len = TOKENS.min(gpt2.n_positions + 1);
    let rows: Vec<_> = encode(&words)?.chunks_exact(len).map(<[u32]>::to_vec).collect();
    ensure!(!rows.is_empty(), "{text} has fewer than {len} tokens; give a longer text");

    // Under mpirun or srun, `comm` is `Job::new().join()?`.
    Job::new().threads(2, |comm| {
        let (setup, chain) =
            (Setup::new(&comm, &config).weights(&weights), || gpt2.chain(compute_dtype(&config)));
        if comm.rank() == 0 {
            setup.check_backward(chain()?, &micro_batch(&rows[..1])?)?;
        }
        comm.barrier(Call::new("check the gradients").patient())?;
        let mut trainer: Box<dyn Trainer<Model = Chain>> = match pipelined {
            true => Box::new(Pipeline::new(setup, chain()?, Stages::new(2))?),
            false => Box::new(setup.engine(chain()?)?),
        };
        let mut losses = Vec::new();
        for step in 0..STEPS {
            // The stages of a pipeline share a data rank, and so take the same micro-batches.
            let topology = trainer.partition().topology();
            let mine = (topology.data_rank()..MICRO_BATCHES).step_by(topology.data_ranks());
            let batches =
                mine.map(|index| micro_batch(&rows[(step * MICRO_BATCHES + index) % rows.len()..][..1]));
            let (loss, report) = trainer.train_batch(&batches.collect::<Result<Vec<_>, _>>()?)?;
            if comm.rank() == 0 {
                let norm = report.grad_norm().unwrap_or(f64::INFINITY);
                println!("step {}: loss {:.4}, gradient norm {norm:.4}", report.step(), loss.mean());
            }
            losses.push(loss.mean());
        }
        let prompt = PROMPTS[comm.rank() % PROMPTS.len()];
        let tokens = gpt2.generate(&mut trainer.engine_mut().keep_gathered()?, &encode(prompt)?, 24)?;
        println!(
            "rank {}: {prompt}{}",
            comm.rank(),
            tokenizer.decode(&tokens, true).map_err(Error::from_boxed)?
        );
        anyhow::Ok((losses, tokens))
    })
}
