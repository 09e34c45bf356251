//! How much of a step's traffic hides behind its compute: `cargo bench --features mpi --bench overlap`.
//!
//! Two test hosts of one rank each train a chain of linear layers under ZeRO-3. First their link is left as it is,
//! which gives the compute. Then it is slowed until a step's bytes take that long.
//! What the slowed step saves on the sum of the two is hidden.
//!
//! It also holds the planner's time model to those steps, and to steps on a link of half that rate and with no
//! prefetch. The model is told the fast link's compute rate and the slowed link's bit rate, and nothing else.

#[path = "../crates/zero-comm/tests/jobs/cluster.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod cluster;

use std::env;
use std::time::Instant;

use anyhow::{Context as _, Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::Init;
use cluster::{Hosts, Running};
use serde_json::json;
use zero_candle::{Chain, Context, ops};
use zero_partition::plan::{Planner, Rates, UnitCost};
use zero_partition::{Comm, Config, Job, MicroBatch, Model, Setup};

const UNITS: usize = 24;
const WIDTH: usize = 512;
const ROWS: usize = 1024;
const STEPS: usize = 5;
const PREFETCH: usize = 2 * WIDTH * WIDTH;
/// How far the time model may be from a measured step.
const TOLERANCE: f64 = 0.2;

fn chain() -> Result<Chain> {
    let mut chain = Chain::new(DType::F32, &Device::Cpu);
    for unit in 0..UNITS {
        chain.unit(&format!("layer{unit}"), |vb| {
            let init = Init::Randn { mean: 0.0, stdev: (WIDTH as f64).powf(-0.5) };
            let weight = vb.get_with_hints((WIDTH, WIDTH), "weight", init)?;
            Ok(move |x: &[Tensor], _: &Context| {
                let y = ops::linear(&x[0], &weight, None, None)?;
                Ok(vec![if unit + 1 == UNITS { y.sqr()?.sum_all()? } else { y }])
            })
        })?;
    }
    Ok(chain)
}

fn config(rows: usize, prefetch: usize) -> Result<Config> {
    Ok(Config::from_json(json!({
        "train_micro_batch_size_per_gpu": rows, "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {
            "stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": prefetch,
        },
    }))?)
}

/// With one row there is next to no compute, and the same traffic.
fn rank(comm: &Comm, rows: usize, prefetch: usize) -> Result<()> {
    let mut engine = Setup::new(comm, &config(rows, prefetch)?).engine(chain()?)?;
    let batch =
        [MicroBatch::new(rows as f64).input("x", Tensor::randn(0f32, 1.0, (rows, WIDTH), &Device::Cpu)?)];
    engine.train_batch(&batch)?;

    let before = received()?;
    let step = |_| {
        let start = Instant::now();
        engine.train_batch(&batch).map(|_| start.elapsed().as_secs_f64())
    };
    let mut seconds = (0..STEPS).map(step).collect::<Result<Vec<_>, _>>()?;
    seconds.sort_by(f64::total_cmp);
    if comm.rank() == 0 {
        println!("step {} {}", seconds[STEPS / 2], (received()? - before) / STEPS as f64);
    }
    Ok(())
}

fn received() -> Result<f64> {
    cluster::bytes_received().context("this host has no link")
}

/// A step's seconds, and the bytes that a host receives in it.
fn step(hosts: &Hosts, rows: usize, prefetch: usize) -> Result<(f64, f64)> {
    let scratch = tempfile::tempdir()?;
    let mut mpirun = hosts.mpirun(scratch.path());
    mpirun
        .env("RAYON_NUM_THREADS", "1")
        .arg(env::current_exe()?)
        .args([rows, prefetch].map(|number| number.to_string()));
    let (status, output) = Running::start(&mut mpirun).finish();
    ensure!(status.success(), "{output}");
    let line = output.lines().find_map(|line| line.strip_prefix("step ")?.split_once(' '));
    let (seconds, bytes) = line.with_context(|| output.clone())?;
    Ok((seconds.parse()?, bytes.parse()?))
}

/// The model's step, if one on the fast link takes `compute` seconds, on a link of `rate` bits a second.
fn modelled(compute: f64, rate: f64, prefetch: usize) -> Result<f64> {
    let (chain, flops) = (chain()?, 2.0 * (ROWS * WIDTH * WIDTH) as f64);
    let rates = Rates::default().tflops(3.0 * UNITS as f64 * flops / compute / 1e12).machine_ranks(1);
    let planner = Planner::new(&config(ROWS, prefetch)?, chain.params(), chain.units(), 2)
        .costs(|_| vec![UnitCost::new(0.0).flops(flops, flops, flops); UNITS])
        .rates(rates.link_gbits(rate / 1e9));
    Ok(planner.plan()?.step_seconds())
}

fn slow_to(hosts: &Hosts, rate: f64) -> Result<()> {
    [(0, "to1"), (1, "eth0")].into_iter().try_for_each(|(host, link)| {
        let slow = format!("tc qdisc replace dev {link} root tbf rate {rate:.0}bit burst 128k latency 100ms");
        hosts.shell(host, &slow).map(drop).map_err(|why| anyhow!(why))
    })
}

fn main() -> Result<()> {
    if Job::is_launched() {
        let number = |at| anyhow::Ok(env::args().nth(at).context("no rows and prefetch")?.parse()?);
        return rank(&Job::new().join()?, number(1)?, number(2)?);
    }
    let Some(hosts) = Hosts::new(&[1, 1]) else { return Ok(()) };
    let (compute, bytes) = step(&hosts, ROWS, PREFETCH)?;
    let rate = 8.0 * bytes / compute;
    slow_to(&hosts, rate)?;
    let (traffic, (slowed, _)) = (step(&hosts, 1, PREFETCH)?.0, step(&hosts, ROWS, PREFETCH)?);
    println!(
        "a step moves {:.0} MB each way, and the link is slowed to {:.2} Gbit/s",
        bytes / 1e6,
        rate / 1e9
    );
    println!("  on the fast link         {:6.0} ms", compute * 1e3);
    println!("  its traffic alone        {:6.0} ms", traffic * 1e3);
    println!("  on the slowed link       {:6.0} ms", slowed * 1e3);
    // The bytes' time at the link's rate, which leaves out the optimizer's step that the run of one row includes.
    let wire = 8.0 * bytes / rate;
    println!(
        "  hidden                   {:6.0} % (the target is 70)",
        100.0 * (compute + wire - slowed) / wire
    );

    let late = step(&hosts, ROWS, 0)?.0;
    slow_to(&hosts, rate / 2.0)?;
    let mut worst = 0f64;
    println!("the time model             measured  modelled   error");
    for (case, measured, rate, prefetch) in [
        ("on the slowed link", slowed, rate, PREFETCH),
        ("with no prefetch", late, rate, 0),
        ("at half that rate", step(&hosts, ROWS, PREFETCH)?.0, rate / 2.0, PREFETCH),
    ] {
        let modelled = modelled(compute, rate, prefetch)?;
        let error = modelled / measured - 1.0;
        println!(
            "  {case:24} {:5.0} ms  {:5.0} ms  {:+4.0} %",
            measured * 1e3,
            modelled * 1e3,
            100.0 * error
        );
        worst = worst.max(error.abs());
    }
    ensure!(worst <= TOLERANCE, "the time model is off by more than {:.0}%", 100.0 * TOLERANCE);
    Ok(())
}
