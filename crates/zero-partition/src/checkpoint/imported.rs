//! A checkpoint written by one process, from the state that another trainer saved.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;
use zero_device::{DType, Device, SliceMut};

use super::Checkpoint;
use super::fingerprint::fingerprint_of;
use super::folder::{self, Retention};
use super::manifest::{self, Checksum, MASTER, Manifest, WEIGHT};
use super::write::{Item, write};
use crate::config::Config;
use crate::error::{Result, unwritable};
use crate::files::widest_first;
use crate::param::{self, ParamSpec};
use crate::scaler::ScalerState;
use crate::source::Source;
use crate::storage::PIECE;
use crate::trouble::Trouble;

/// Writes the elements of a parameter's field, from the given one on.
pub(crate) type Fields<'a> = &'a dyn Fn(&ParamSpec, &str, usize, SliceMut<'_>) -> Result<()>;

/// All that a checkpoint holds besides its arrays.
pub(crate) struct Imported<'a> {
    pub params: &'a [ParamSpec],
    pub optimizer_state: &'a [&'a str],
    pub steps: u64,
    /// The schedule's position.
    pub updates: u64,
    /// Each trainable parameter's count of updates.
    pub param_updates: u64,
    pub seed: u64,
    pub global_batch: Option<usize>,
    pub loss_scaler: Option<ScalerState>,
    pub config: &'a Config,
    /// The name and the values of a source that frozen weights are left to.
    pub frozen_source: Option<(&'a str, &'a dyn Source)>,
    pub state: Value,
}

impl Imported<'_> {
    /// Makes `step-N` in the folder of a run's checkpoints, with a few megabytes of memory. It prunes nothing.
    pub(crate) fn write(self, checkpoints: &Path, fill: Fields<'_>) -> Result<Checkpoint> {
        let (mut manifest, items) = self.plan()?;
        let staging = folder::staging(checkpoints, self.steps);
        let mut save = || {
            let create =
                fs::create_dir_all(checkpoints).and_then(|()| folder::stage(checkpoints, self.steps));
            create.map_err(unwritable(&staging))?;
            let written = write(checkpoints, self.steps, 0, &items, |sink| {
                for (index, item) in items.iter().enumerate() {
                    let mut buffer = Device::host().zeros(item.dtype, item.len.min(PIECE))?;
                    for start in (0..item.len).step_by(PIECE) {
                        let piece = 0..PIECE.min(item.len - start);
                        fill(
                            &self.params[item.param],
                            &item.field,
                            start,
                            buffer.host_mut()?.range(piece.clone()),
                        )?;
                        sink(index, buffer.host()?.range(piece))?;
                    }
                }
                Ok(())
            })?;
            manifest.enter(vec![written])?;
            folder::commit(checkpoints, &manifest, Retention::ALL).map_err(unwritable(checkpoints))
        };
        save().inspect_err(|_| folder::abandon(checkpoints))?;
        Checkpoint::open(folder::committed(checkpoints, self.steps))
    }

    fn plan(&self) -> Result<(Manifest, Vec<Item>)> {
        param::check(self.params)?;
        let (mut params, mut items) = (Vec::new(), Vec::new());
        for (id, spec) in self.params.iter().enumerate() {
            let source = self.frozen_source.filter(|_| spec.is_constant());
            let fingerprint =
                source.map(|(_, source)| fingerprint_of(source, spec).map(Checksum)).transpose()?;
            let (fields, dtype) = match fingerprint {
                Some(_) => (Vec::new(), spec.dtype()),
                None if spec.is_trainable() => ([&[MASTER], self.optimizer_state].concat(), DType::F32),
                None => (vec![WEIGHT], spec.dtype()),
            };
            let filled = fields.iter().filter(|_| spec.numel() > 0);
            items.extend(filled.map(|field| Item::new(id, spec, field, dtype, 0..spec.numel())));
            params.push(manifest::Param::new(spec, self.param_updates, fingerprint, &fields));
        }
        items.sort_by_key(|item| widest_first(item.dtype));
        let manifest = Manifest {
            version: manifest::VERSION,
            steps: self.steps,
            updates: self.updates,
            seed: self.seed,
            global_batch: self.global_batch,
            loss_scaler: self.loss_scaler,
            trouble: Trouble::default(),
            overrides: Default::default(),
            optimizer_state: self.optimizer_state.iter().map(|&name| name.to_owned()).collect(),
            config: self.config.entries().into_iter().collect(),
            frozen_source: self.frozen_source.map(|(name, _)| name.to_owned()),
            state: self.state.clone(),
            files: BTreeMap::new(),
            params,
        };
        Ok((manifest, items))
    }
}
