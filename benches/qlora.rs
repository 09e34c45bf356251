//! LoRA on an NF4 base against a bf16 one, on a random 1.4B model with recomputation and two ranks of one thread:
//! `cargo bench --features mpi --bench qlora -- [memory] [speed] [slow-link]`.
//!
//! `peers/qlora.py` runs transformers with bitsandbytes on the model that `--model DIR` leaves behind.

#[path = "../crates/zero-comm/tests/jobs/cluster.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod cluster;
#[path = "ours/models.rs"]
#[allow(dead_code, reason = "the other benchmarks use the rest")]
mod models;
#[path = "ours/process.rs"]
#[allow(dead_code, reason = "the other benchmarks use the rest")]
mod process;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use cluster::{Hosts, Running};
use models::{LORA_RANK, Shape};
use serde_json::{Value, json};

const RANKS: usize = 2;
const SHAPE: Shape = Shape { vocabulary: 32000, hidden: 2048, inner: 5632, layers: 30, kv_heads: 4 };

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    Memory,
    Speed,
    SlowLink,
}

#[derive(Parser)]
struct Args {
    /// The cases to run [default: all]
    cases: Vec<Case>,
    /// Keep the model in this folder, and reuse it
    #[arg(long)]
    model: Option<PathBuf>,
    /// Blocks in the model
    #[arg(long, default_value_t = SHAPE.layers)]
    layers: usize,
    /// Tokens that each rank takes in a step
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// The slowed link's rate
    #[arg(long, default_value_t = 1000)]
    mbit: usize,
    /// Cargo passes this to benchmarks, and leaves it out when it runs them as tests.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench<'a> {
    args: &'a Args,
    model: &'a Path,
    scratch: &'a Path,
}

impl Bench<'_> {
    /// Adds the arguments of `zero` for a run on the plain or the quantised base.
    fn train(&self, mut zero: Command, nf4: bool, steps: usize) -> Result<Command> {
        let (mut random, data) = (fastrand::Rng::with_seed(0), self.scratch.join("data.jsonl"));
        let line = |_| {
            let ids: Vec<_> = (0..self.args.tokens).map(|_| random.usize(..SHAPE.vocabulary)).collect();
            format!("{}\n", json!({"input_ids": ids}))
        };
        fs::write(&data, (0..steps * RANKS).map(line).collect::<String>())?;
        zero.args(["train", "--overwrite", "--recompute", "--precision=bf16", "--threads=1"]);
        zero.args([format!("--lora={LORA_RANK}"), format!("--seq-len={}", self.args.tokens)]);
        zero.arg("--model")
            .arg(self.model)
            .arg("--data")
            .arg(data)
            .arg("--out")
            .arg(self.scratch.join("out"));
        zero.args(nf4.then_some("--quantize=nf4"));
        Ok(zero)
    }

    fn here(&self, nf4: bool, steps: usize) -> Result<Command> {
        let mut zero = self.train(Command::new(env!("CARGO_BIN_EXE_zero")), nf4, steps)?;
        zero.arg(format!("--ranks={RANKS}"));
        Ok(zero)
    }

    /// The median of the run's steps after the first.
    fn tokens_a_second(&self, mut run: Command) -> Result<f64> {
        let (status, log) = Running::start(&mut run).finish();
        ensure!(status.success(), "{log}");
        let seconds =
            |line| serde_json::from_str::<Value>(line)?["seconds"].as_f64().context("a step has no time");
        let metrics = fs::read_to_string(self.scratch.join("out/metrics.jsonl"))?;
        let mut seconds = metrics.lines().skip(1).map(seconds).collect::<Result<Vec<_>>>()?;
        seconds.sort_by(f64::total_cmp);
        Ok((RANKS * self.args.tokens) as f64 / seconds[seconds.len() / 2])
    }

    fn run(&self, case: Case) -> Result<()> {
        match case {
            Case::Memory => compare("peak PSS a rank", "MiB", "at most 0.55", |nf4| {
                Ok(process::peak_mib(self.here(nf4, 2)?.stderr(Stdio::null()))? / RANKS as f64)
            }),
            Case::Speed => compare("on one machine", "tokens/s", "at least 0.9", |nf4| {
                self.tokens_a_second(self.here(nf4, 4)?)
            }),
            Case::SlowLink => {
                let Some(hosts) = Hosts::new(&[1; RANKS]) else { return Ok(()) };
                for (host, link) in [(0, "to1"), (1, "eth0")] {
                    let rate = self.args.mbit;
                    let slow =
                        format!("tc qdisc add dev {link} root tbf rate {rate}mbit burst 128k latency 100ms");
                    hosts.shell(host, &slow).map_err(|why| anyhow!(why))?;
                }
                compare(&format!("over {} Mbit/s", self.args.mbit), "tokens/s", "at least 2", |nf4| {
                    let mut mpirun = hosts.mpirun(self.scratch);
                    mpirun.arg(env!("CARGO_BIN_EXE_zero"));
                    self.tokens_a_second(self.train(mpirun, nf4, 2)?)
                })
            }
        }
    }
}

fn compare(what: &str, unit: &str, target: &str, measure: impl Fn(bool) -> Result<f64>) -> Result<()> {
    let (plain, nf4) = (measure(false)?, measure(true)?);
    println!(
        "{what:18} bf16 {plain:7.1}, nf4 {nf4:7.1} {unit:8} {:5.2}× (the target is {target})",
        nf4 / plain
    );
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    if !args.bench {
        return Ok(());
    }
    // On the build's disk, since the system's temporary folder may be in memory.
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let model = args.model.clone().unwrap_or_else(|| scratch.path().join("model"));
    if !model.join("model.safetensors").exists() {
        fs::create_dir_all(&model)?;
        Shape { layers: args.layers, ..SHAPE }.write(&model)?;
    }
    let bench = Bench { args: &args, model: &model.canonicalize()?, scratch: scratch.path() };
    let cases = if args.cases.is_empty() { Case::value_variants() } else { &args.cases };
    cases.iter().try_for_each(|&case| bench.run(case))
}
