//! No collective grows with the model.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use serde_json::json;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use zero_partition::*;

use crate::job;
use crate::toy::{Toy, config, masters, share};

/// The most bytes in a gather and in a reduction, as their spans tell.
#[derive(Default)]
struct Largest([AtomicU64; 2]);

struct Bytes<'a>(&'a AtomicU64);

impl Visit for Bytes<'_> {
    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() == "bytes" {
            self.0.fetch_max(value, Relaxed);
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

impl Subscriber for Largest {
    fn new_span(&self, span: &Attributes<'_>) -> Id {
        if let Some(kind) = ["gather", "reduction"].iter().position(|name| *name == span.metadata().name()) {
            span.record(&mut Bytes(&self.0[kind]));
        }
        Id::from_u64(1)
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// The largest gather and reduction of a job with two steps, and its weights.
fn train(
    depth: usize,
    stage: u8,
    bucket: usize,
    (reduction, shards): (Reduction, usize),
) -> Result<([u64; 2], Vec<f32>)> {
    let zero = json!({"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket});
    let config = config(json!({"train_batch_size": 4, "zero_optimization": zero}));
    let params: Vec<_> = (0..depth).map(|id| ParamSpec::new(format!("w{id}"), [16], DType::BF16)).collect();
    let ids: Vec<_> = (0..depth).collect();
    let largest = Arc::new(Largest::default());
    let mut weights = job().threads(4, |comm| {
        let _watching = tracing::subscriber::set_default(largest.clone());
        let toy = Toy::new(params.clone(), &ids.chunks(1).collect::<Vec<_>>());
        let mut engine = Setup::new(&comm, &config).reduction(reduction).shard_ranks(shards).engine(toy)?;
        for step in 0..2 {
            engine.train_batch(&share(engine.partition().topology(), step, 4))?;
        }
        masters(engine.partition())
    })?;
    Ok((largest.0.each_ref().map(|bytes| bytes.load(Relaxed)), weights.remove(0)))
}

#[test]
fn a_tenfold_deeper_model_has_no_larger_collective() -> Result<()> {
    for layout in [(Reduction::Local, 4), (Reduction::Local, 2), (Reduction::Ordered, 2)] {
        for stage in 0..=3 {
            let (shallow, deep) = (train(4, stage, 32, layout)?.0, train(40, stage, 32, layout)?.0);
            assert!(
                deep == shallow && !deep.contains(&0),
                "stage {stage}, {layout:?}: {shallow:?}, {deep:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn the_bucket_size_bounds_the_deferred_reduction_and_changes_no_bit() -> Result<()> {
    let [small, large] = [32, 1000].map(|bucket| train(5, 1, bucket, (Reduction::Local, 4)));
    let (small, large) = (small?, large?);
    assert_eq!([small.0[1], large.0[1]], [4 * 32, 4 * 5 * 16]);
    assert_eq!(small.1, large.1);
    Ok(())
}
