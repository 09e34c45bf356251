//! ZeRO++ on two test hosts of two ranks each, against the exact run.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::Init;
use serde_json::json;
use zero_candle::{Chain, Context, ops};
use zero_comm::HostTransport::Auto;
use zero_partition::{Comm, Config, MicroBatch, Setup};

use crate::cluster::bytes_received;
use crate::stage::{Start, play, role, succeeds};

const ROWS: usize = 32;
const UNITS: usize = 4;

/// A full fine-tune in bf16 of residual layers, towards a noisy function of the input. It gives the mean loss of the
/// first and of the last ten steps, and the bytes that this host received in all steps.
fn train(comm: &Comm, zero_plus_plus: bool, width: usize, steps: usize) -> Result<(f64, f64, f64)> {
    let mut chain = Chain::new(DType::BF16, &Device::Cpu);
    for unit in 0..UNITS {
        chain.unit(&format!("layer{unit}"), |vb| {
            let init = Init::Randn { mean: 0.0, stdev: 0.5 / (width as f64).sqrt() };
            let weight = vb.get_with_hints((width, width), "weight", init)?;
            Ok(move |x: &[Tensor], context: &Context| {
                let y = (ops::linear(&x[0], &weight, None, None)?.tanh()? + &x[0])?;
                if unit + 1 < UNITS {
                    return Ok(vec![y]);
                }
                Ok(vec![
                    (y.to_dtype(DType::F32)? - context.labels()[0].to_dtype(DType::F32)?)?
                        .sqr()?
                        .sum_all()?,
                ])
            })
        })?;
    }
    let config = Config::from_json(json!({
        "train_micro_batch_size_per_gpu": ROWS, "bf16": {"enabled": true},
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        "zero_optimization": {
            "stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0,
            "zero_quantized_weights": zero_plus_plus, "zero_quantized_nontrainable_weights": zero_plus_plus,
            "zero_quantized_gradients": zero_plus_plus, "zero_hpz_partition_size": if zero_plus_plus { 2 } else { 1 },
        },
    }))?;
    let mut engine = Setup::new(comm, &config).engine(chain)?;
    let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
    let mut draw = || {
        Tensor::from_vec((0..ROWS * width).map(|_| rng.f32() - 0.5).collect(), (ROWS, width), &Device::Cpu)
    };

    comm.barrier("start counting")?;
    let (before, mut losses) = (bytes_received().unwrap(), Vec::new());
    for _ in 0..steps {
        let x = draw()?;
        let y = (x.roll(1, 1)? + (draw()? * 0.5)?)?;
        losses.push(engine.train_batch(&[MicroBatch::new(ROWS as f64).input("x", x).label(y)])?.0.mean());
    }
    comm.barrier("stop counting")?;
    let mean = |losses: &[f64]| losses.iter().sum::<f64>() / losses.len() as f64;
    let (ten, bytes) = (steps.min(10), bytes_received().unwrap() - before);
    Ok((mean(&losses[..ten]), mean(&losses[steps - ten..]), bytes))
}

fn compare(comm: &Comm) -> Result<()> {
    // Wide enough that headers do not count.
    let (exact, lossy) = (train(comm, false, 640, 2)?.2, train(comm, true, 640, 2)?.2);
    assert!(lossy <= 0.3 * exact, "{lossy} bytes against {exact}");
    let ((first, exact, _), (_, lossy, _)) = (train(comm, false, 32, 200)?, train(comm, true, 32, 200)?);
    assert!(exact < first / 2.0, "the exact run went from {first} to {exact}");
    assert!(lossy != exact && (lossy - exact).abs() <= 0.02 * exact, "a loss of {lossy} against {exact}");
    Ok(())
}

#[test]
fn it_sends_under_a_third_of_the_bytes_and_learns_as_well() {
    if let Some((_, job)) = role() {
        play(job, |comm| {
            compare(comm).unwrap();
            Ok(())
        });
    }
    succeeds(Start::Hosts(&[2, 2], Auto), "");
}
