//! A rank's memory, with every large allocation counted.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use anyhow::Result;
use burn::module::Initializer;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use serde_json::json;
use zero_partition::testing::on_ranks;
use zero_partition::{MicroBatch, ParamId, Setup};

use crate::modules::{empty, squares};
use crate::{config, noise};

const WIDTH: usize = 256;
const LAYERS: usize = 16;
const LAYER_BYTES: usize = 4 * WIDTH * WIDTH;
/// An eighth of a layer. Below it are the nodes of burn's graphs, which any thread may free.
const SMALLEST: usize = LAYER_BYTES / 8;

thread_local! {
    /// Live bytes, and their peak. Ranks are threads here, and other tests run beside them.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

fn count(layout: Layout, sign: isize) {
    if layout.size() >= SMALLEST {
        let (live, peak) = BYTES.get();
        let live = live + sign * layout.size() as isize;
        BYTES.set((live, peak.max(live)));
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout, 1);
        // SAFETY: the caller keeps `alloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(layout, -1);
        // SAFETY: the caller keeps `dealloc`'s contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn layer(device: &Device) -> Linear {
    let start = Initializer::Constant { value: 1.0 / WIDTH as f64 };
    LinearConfig::new(WIDTH, WIDTH).with_bias(false).with_initializer(start).init(device)
}

/// The most that any rank holds, in layers, from building the model through two steps. It is counted above what
/// plain burn takes for one layer's two passes, because that includes scratch which depends on the CPU's caches.
fn peak(ranks: usize, trains: fn(usize) -> bool) -> Result<f64> {
    let peaks = on_ranks(ranks, |comm| {
        BYTES.set((0, 0));
        let x = noise([2, WIDTH], 0).autodiff().require_grad();
        layer(&x.device()).forward(x).square().sum().backward();
        let one_layer = BYTES.get().1;

        let mut chain = empty();
        for index in 0..LAYERS {
            let build = move |device: &Device| {
                let Linear { weight, bias } = layer(device);
                Linear { weight: weight.set_require_grad(trains(index)), bias }
            };
            chain.layer(&format!("layers.{index}"), build, Linear::forward::<2>)?;
        }
        let mut engine = Setup::new(&comm, &config(json!({}))).engine(squares(chain)?)?;
        for step in 0..2 {
            engine.train_batch(&[MicroBatch::new(2.0).input("x", noise([2, WIDTH], step).into())])?;
        }
        // A lone rank's shards are on the heap. Those of several are in shared memory.
        let shard = |id| engine.partition().ds_tensor(ParamId::new(id)).map(|shard| shard.size());
        let mapped: usize = (0..LAYERS).filter(|_| ranks > 1).map(shard).sum::<Result<_, _>>()?;
        anyhow::Ok(BYTES.get().1 + mapped as isize - one_layer)
    })?;
    Ok(peaks.into_iter().max().unwrap() as f64 / LAYER_BYTES as f64)
}

/// What may be in flight besides: a pooled buffer, and gradients on their way to their owners.
const SLACK: f64 = 4.0;

#[test]
fn peak_memory_falls_as_ranks_grow() -> Result<()> {
    for ranks in [1, 2, 4] {
        let layers = peak(ranks, |_| true)?;
        println!("on {ranks}: {:.2} MiB", layers * LAYER_BYTES as f64 / 1048576.0);
        // Weights, gradients and Adam's two moments.
        let share = (4 * LAYERS / ranks) as f64;
        assert!((layers - share).abs() <= SLACK, "on {ranks}, a rank holds {layers} layers, not {share}");
    }
    Ok(())
}

#[test]
fn gathered_weights_are_freed() -> Result<()> {
    // The backward pass goes through every layer to reach the first. Keeping them would add all of `LAYERS`.
    let (layers, share) = (peak(2, |index| index == 0)?, (LAYERS + 3) as f64 / 2.0);
    assert!((layers - share).abs() <= SLACK, "a rank holds {layers} layers, not {share}");
    Ok(())
}
