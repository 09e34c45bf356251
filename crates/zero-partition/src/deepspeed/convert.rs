//! From DeepSpeed's checkpoint to one of ours.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;
use zero_device::{DType, SliceMut};

use super::layout::Saved;
use super::{ZeroCheckpoint, refusal};
use crate::checkpoint::{Checkpoint, Imported};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::param::ParamSpec;
use crate::source::Source;
use crate::storage::PIECE;

impl ZeroCheckpoint {
    /// Writes the run as `step-N` in the folder of a run's `checkpoints`, for [`Setup::resume`](crate::Setup::resume)
    /// to go on from on any layout. One process does this, with a few megabytes of buffers.
    ///
    /// `params` are the model's, and `state` is the program's own, as for
    /// [`Checkpoints::save`](crate::Checkpoints::save). With a `frozen_source`, which is a name as for
    /// [`Setup::frozen_source`](crate::Setup::frozen_source) and its values, frozen weights are left to that.
    ///
    /// # Errors
    /// If a file fails [its checksums](Self::verify) or cannot be written; if the parameters or the optimizer are
    /// not the run's; or if the `frozen_source` has other values than those that DeepSpeed saved.
    pub fn convert(
        &self,
        checkpoints: impl AsRef<Path>,
        params: &[ParamSpec],
        config: &Config,
        frozen_source: Option<(&str, &dyn Source)>,
        state: Value,
    ) -> Result<Checkpoint> {
        let optimizer_state = config.optimizer().rule().state();
        self.check_fit(params, optimizer_state, frozen_source.is_some())?;
        self.verify()?;
        if let Some((name, source)) = frozen_source {
            for spec in params.iter().filter(|spec| spec.is_constant() && self.find(spec.name()).is_some()) {
                if !self.agrees(source, spec).map_err(loading(spec))? {
                    let problem = format!("its frozen `{}` is not that of {name}", spec.name());
                    return Err(refusal(self.path(), problem + "; name the model that the run started from"));
                }
            }
        }
        let imported = Imported {
            params: &params.iter().map(|spec| spec.clone().under(config)).collect::<Vec<_>>(),
            optimizer_state,
            steps: self.progress.steps,
            updates: self.progress.updates,
            param_updates: self.progress.count,
            seed: 0,
            global_batch: config.batch(self.data_ranks(config)).ok().map(|batch| batch.global()),
            loss_scaler: self.progress.scaler,
            config,
            frozen_source,
            state,
        };
        imported.write(checkpoints.as_ref(), &|spec, field, start, out| {
            let saved = self.matching(spec)?;
            if spec.is_trainable() { saved.read(field, start, out) } else { saved.weights(start, out) }
                .map_err(loading(spec))
        })
    }

    /// Fails unless each of `params` is saved, and nothing else is but buffers.
    fn check_fit(&self, params: &[ParamSpec], state: &[&str], has_source: bool) -> Result<()> {
        let misfit =
            |problem: String| Err(refusal(self.path(), problem + "; use the model and config of that run"));
        let mut claimed = BTreeSet::new();
        for spec in params {
            if has_source && spec.is_constant() && self.find(spec.name()).is_none() {
                continue;
            }
            let (saved, name) = (self.matching(spec)?, spec.name());
            let role = |spec: &ParamSpec| if spec.is_trainable() { "trainable" } else { "frozen" };
            if saved.spec.is_trainable() != spec.is_trainable() {
                return misfit(format!(
                    "`{name}` is {} there, but {} in the model",
                    role(&saved.spec),
                    role(spec)
                ));
            } else if !claimed.insert(saved.spec.name()) {
                return misfit(format!("`{name}` is tied to another weight there, but not in the model"));
            } else if spec.is_trainable() && self.progress.count > 0 && saved.state() != state {
                return misfit(format!(
                    "its optimizer keeps {:?}, but the config's keeps {state:?}",
                    saved.state()
                ));
            }
        }
        let is_left = |saved: &&Saved| !saved.is_buffer && !claimed.contains(saved.spec.name());
        match self.layout.saved.values().find(is_left) {
            Some(saved) => misfit(format!("the model has no place for its `{}`", saved.spec.name())),
            None => Ok(()),
        }
    }

    /// Whether `source` has the saved values of a frozen parameter, but for rounding to half precision.
    fn agrees(&self, source: &dyn Source, spec: &ParamSpec) -> anyhow::Result<bool> {
        if !spec.dtype().is_trainable() {
            return Ok(true);
        }
        let wide = spec.clone().with_dtype(DType::F32);
        for start in (0..spec.numel()).step_by(PIECE) {
            let [mut saved, mut given] = [(); 2].map(|()| vec![0f32; PIECE.min(spec.numel() - start)]);
            self.fill(&wide, start, SliceMut::new(&mut saved))?;
            source.fill(&wide, start, SliceMut::new(&mut given))?;
            if saved
                .iter()
                .zip(given)
                .any(|(saved, given)| (saved - given).abs() > given.abs() / 128.0 + 1e-7)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn loading(spec: &ParamSpec) -> impl FnOnce(anyhow::Error) -> Error {
    Error::callback(|| format!("importing `{}`", spec.name()))
}
