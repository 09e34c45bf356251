//! Our side of every comparison, and the growth cases: `cargo bench --bench ours -- [--json] [CASE…]`.
//!
//! Everything goes through the public API or the `zero` binary. `benches/compare` sets the peers beside it.

mod collectives;
mod figure;
mod growth;
mod machine;
mod models;
mod optimizer;
mod pipeline;
mod process;
mod restoring;
mod run;
mod sequences;
mod storage;
mod training;

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use figure::Figure;
use run::Mode::{Full, Lora};
use run::Run;
use zero_partition::{Comm, Job};

const RANKS: usize = 2;

enum Work {
    /// Runs on each of [`RANKS`] processes of one thread.
    Ranks(fn(&Comm) -> Result<Vec<Figure>>),
    /// Starts jobs of its own.
    Jobs(fn() -> Result<Vec<Figure>>),
}

/// A case's first figure is its result, and the others explain it.
const CASES: &[(&str, Work)] = &[
    ("machine", Work::Ranks(machine::limits)),
    ("gather-persistent", Work::Ranks(collectives::gather_persistent)),
    ("gather-block", Work::Ranks(collectives::gather_block)),
    ("reduce-scatter", Work::Ranks(collectives::reduce_scatter)),
    ("optimizer-step", Work::Ranks(optimizer::step)),
    ("pipeline", Work::Ranks(pipeline::train)),
    ("zero-bubble", Work::Ranks(pipeline::zero_bubble)),
    ("train-lora", Work::Jobs(|| training::speed(Run::new, Lora))),
    ("train-full", Work::Jobs(|| training::speed(Run::new, Full))),
    ("unsharded-lora", Work::Jobs(|| training::speed(Run::unsharded, Lora))),
    ("unsharded-full", Work::Jobs(|| training::speed(Run::unsharded, Full))),
    ("memory-lora", Work::Jobs(|| training::memory(Lora))),
    ("memory-full", Work::Jobs(|| training::memory(Full))),
    ("first-step", Work::Jobs(training::first_step)),
    ("sharding-overhead", Work::Jobs(training::sharding_overhead)),
    ("threads", Work::Jobs(training::threads)),
    ("packing", Work::Jobs(sequences::packing)),
    ("sequence-memory", Work::Jobs(sequences::memory)),
    ("sliding-window", Work::Jobs(sequences::window)),
    ("checkpoint-save", Work::Ranks(storage::save)),
    ("checkpoint-load", Work::Jobs(restoring::load)),
    ("checkpoint-export", Work::Jobs(restoring::export)),
    ("offload-step", Work::Ranks(storage::offload_step)),
    ("offload-memory", Work::Jobs(storage::offload_memory)),
    ("growth-steps", Work::Jobs(growth::steps)),
    ("growth-parameters", Work::Jobs(growth::parameters)),
    ("growth-tensors", Work::Jobs(growth::tensors)),
    ("growth-tokens", Work::Jobs(growth::tokens)),
    ("growth-ranks", Work::Jobs(growth::ranks)),
];

#[derive(Parser)]
struct Args {
    /// The cases to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(CASES.iter().map(|case| case.0)))]
    cases: Vec<String>,
    /// Print a JSON line for each figure
    #[arg(long)]
    json: bool,
    /// Run this command in place of the cases, and report its peak memory as that of a job of two ranks
    #[arg(long, num_args = 1.., allow_hyphen_values = true, value_name = "COMMAND")]
    weigh: Vec<OsString>,
    /// Makes this a rank of `checkpoint-load`.
    #[arg(long, hide = true)]
    load: Option<PathBuf>,
    /// Cargo passes this to benchmarks, and leaves it out when it runs them as tests.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let [program, rest @ ..] = &args.weigh[..] {
        let peak = process::peak_mib(Command::new(program).args(rest).stdout(std::io::stderr()))?;
        Figure::one("peak PSS a rank", "MiB", peak / RANKS as f64).print("weigh", args.json);
        return Ok(());
    }
    if let Some(path) = &args.load {
        let figures = join(|comm| restoring::load_on_rank(comm, path))?;
        figures.iter().for_each(|it| it.print("checkpoint-load", args.json));
        return Ok(());
    }
    let chosen = |name: &str| args.bench && (args.cases.is_empty() || args.cases.iter().any(|it| it == name));
    for (name, work) in CASES.iter().filter(|case| chosen(case.0)) {
        let figures = match work {
            Work::Jobs(jobs) => jobs(),
            Work::Ranks(rank) if Job::is_launched() => join(*rank),
            Work::Ranks(_) => launch(["--bench", name].map(OsStr::new)).map(|()| Vec::new()),
        };
        figures.with_context(|| format!("case {name}"))?.iter().for_each(|it| it.print(name, args.json));
    }
    Ok(())
}

/// Runs this program as [`RANKS`] ranks, which print in the same format as it does.
fn launch(arguments: [&OsStr; 2]) -> Result<()> {
    let (program, json) = (env::current_exe()?, Args::parse().json);
    let status = Job::launch(RANKS, || {
        let mut command = Command::new(&program);
        command.args(arguments).args(json.then_some("--json"));
        command.env("RAYON_NUM_THREADS", "1").env("CANDLE_NUM_THREADS", "1");
        command
    })?;
    ensure!(status == 0, "a rank ended with status {status}");
    Ok(())
}

/// Runs one rank. Only rank 0 has figures to print.
fn join(rank: impl FnOnce(&Comm) -> Result<Vec<Figure>>) -> Result<Vec<Figure>> {
    zero_candle::ops::keep_freed_memory();
    let comm = Job::new().join()?;
    let figures = rank(&comm)?;
    Ok(if comm.rank() == 0 { figures } else { Vec::new() })
}
