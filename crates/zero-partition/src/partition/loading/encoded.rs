//! Filling the shards of encoded parameters. Each rank reads and quantises only its own blocks.

use crate::agreement::{share, together};
use crate::error::Result;
use crate::param::{Layout, ParamId};
use crate::partition::Partition;
use crate::quantise::{Magnitudes, fill_blocks};
use crate::setup::Setup;
use crate::source::{Initialiser, Source};
use crate::storage::{Access, Row};

/// A shard to fill.
struct Load<'a> {
    id: ParamId,
    layout: Layout,
    source: &'a dyn Source,
    shared: Magnitudes,
}

impl Partition {
    /// Collective. Where a scale spans ranks, they first find their own largest magnitudes, and exchange those.
    pub(super) fn load_encoded(&mut self, setup: &Setup<'_>) -> Result<()> {
        if self.specs.iter().all(|spec| spec.encoding().is_none()) {
            return Ok(());
        }
        let initialiser = Initialiser::new(self.seed);
        let scan = |(id, layout): (ParamId, Layout)| {
            let (spec, bytes, size) = (&self.specs[id.0], self.range(id), layout.codec.block_bytes());
            let source = match setup.checkpoint.filter(|checkpoint| checkpoint.holds(spec.name())) {
                Some(checkpoint) => checkpoint as &dyn Source,
                None => setup.source.unwrap_or(&initialiser),
            };
            let shared = Magnitudes::scan(source, spec, layout, bytes.start / size..bytes.end / size)?;
            Ok(Load { id, layout, source, shared })
        };
        let held = (0..self.specs.len()).filter(|&id| self.held[id].is_some());
        let loads = held.filter_map(|id| Some((ParamId(id), self.specs[id].layout()?))).map(scan);
        let mut loads: Vec<_> = together(setup.comm, "find the weights' scales", loads.collect())?;

        for load in loads.iter_mut().filter(|load| load.layout.shares_scales()) {
            let call = format!("share the scales of `{}`", self.specs[load.id.0].name());
            let edges = share(&self.topology.shards, call, &load.shared.edges(load.layout))?;
            edges.into_iter().flatten().for_each(|edge| load.shared.merge(edge));
        }
        let filled = loads.iter().try_for_each(|load| self.fill_encoded(load));
        together(setup.comm, "finish quantising", filled.and_then(|()| self.storage.flush()))
    }

    fn fill_encoded(&mut self, load: &Load<'_>) -> Result<()> {
        let (spec, range) = (&self.specs[load.id.0], self.range(load.id));
        let arrays = self.held[load.id.0].iter_mut().map(|held| Access::Write(&mut held.weight)).collect();
        self.storage.stream(&self.storage.host, vec![Row { tag: (), len: range.len(), arrays }], |pieces| {
            pieces.into_iter().try_for_each(|mut piece| {
                let (start, out) = (range.start + piece.start, piece.outputs.remove(0).host()?);
                fill_blocks(load.source, spec, load.layout, &load.shared, start, out)
            })
        })
    }
}
