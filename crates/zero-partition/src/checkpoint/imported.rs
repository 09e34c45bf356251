//! A checkpoint written by one process, from the state that another trainer saved.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;
use zero_device::{Device, SliceMut};

use super::Checkpoint;
use super::fingerprint::fingerprint_of;
use super::folder::{self, Retention};
use super::manifest::{self, Checksum, MASTER, Manifest, Shards, WEIGHT};
use super::write::write;
use crate::config::Config;
use crate::error::{Result, unwritable};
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
        let mut manifest = self.manifest()?;
        let items = manifest.items(self.params, 0);
        let staging = folder::staging(checkpoints, self.steps);
        let mut save = || {
            let create =
                fs::create_dir_all(checkpoints).and_then(|()| folder::stage(checkpoints, self.steps));
            create.map_err(unwritable(&staging))?;
            let written = write(checkpoints, self.steps, 0, &items, None, |sink| {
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

    fn manifest(&self) -> Result<Manifest> {
        param::check(self.params)?;
        let mut params = Vec::new();
        for spec in self.params {
            let source = self.frozen_source.filter(|_| spec.is_constant());
            let fingerprint =
                source.map(|(_, source)| fingerprint_of(source, spec).map(Checksum)).transpose()?;
            if fingerprint.is_none() && spec.encoding().is_some() {
                return Err(spec.error("is quantised, and cannot be imported; leave it to a frozen source"));
            }
            let fields = match fingerprint {
                Some(_) => Vec::new(),
                None if spec.is_trainable() => [&[MASTER], self.optimizer_state].concat(),
                None => vec![WEIGHT],
            };
            let whole = Shards { first_rank: 0, shard_len: spec.stored().numel() };
            params.push(manifest::Param::new(spec, self.param_updates, fingerprint, &fields, whole));
        }
        Ok(Manifest {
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
        })
    }
}
