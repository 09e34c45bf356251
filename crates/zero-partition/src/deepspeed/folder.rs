//! Finding a checkpoint's files.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::refusal;
use crate::error::Result;

const MODEL_STATES: &str = "_model_states.pt";
const OPTIMIZER_STATES: &str = "_optim_states.pt";

/// A tag's folder, in which the ranks of one ZeRO job saved their state.
#[derive(Debug)]
pub(super) struct Tag {
    pub(super) path: PathBuf,
    /// DeepSpeed marks the optimizer's files of a bf16 run.
    pub(super) is_bf16: bool,
}

impl Tag {
    /// `folder` itself, or the tag inside it that `latest` names, or the only one there.
    pub(super) fn find(folder: &Path) -> Result<Self> {
        let path = if holds_states(folder) { folder.to_owned() } else { inside(folder)? };
        let names = list(&path)?;
        let has = |part: &str| names.iter().any(|name| name.contains(part));
        let problem = if has("mp_rank_01") || has("layer_") || has("expp_rank_") {
            "its model is split by tensor, pipeline or expert parallelism, and only ZeRO's shards can be read; save \
             the whole model's weights, and start a new run from those"
        } else if !has(OPTIMIZER_STATES) {
            "it has no `*_optim_states.pt`, so it was saved without ZeRO or they were removed; copy them here, or \
             start a new run from the model's weights"
        } else {
            return Ok(Self { is_bf16: has("bf16_zero_pp_rank_0_"), path });
        };
        Err(refusal(&path, problem))
    }

    pub(super) fn optimizer_file(&self, rank: usize) -> Result<PathBuf> {
        let prefix = if self.is_bf16 { "bf16_" } else { "" };
        self.file(format!("{prefix}zero_pp_rank_{rank}_mp_rank_00{OPTIMIZER_STATES}"))
    }

    /// Under ZeRO-3 each `rank` has one.
    pub(super) fn model_file(&self, rank: Option<usize>) -> Result<PathBuf> {
        let prefix = rank.map(|rank| format!("zero_pp_rank_{rank}_")).unwrap_or_default();
        self.file(format!("{prefix}mp_rank_00{MODEL_STATES}"))
    }

    fn file(&self, name: String) -> Result<PathBuf> {
        let path = self.path.join(&name);
        let missing =
            || refusal(&self.path, format!("it lacks {name}; bring every rank's files into this folder"));
        path.is_file().then_some(path).ok_or_else(missing)
    }
}

fn list(folder: &Path) -> Result<BTreeSet<String>> {
    let entries = fs::read_dir(folder)
        .map_err(|cause| refusal(folder, format!("{cause}; name a checkpoint's folder")))?;
    Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

fn holds_states(folder: &Path) -> bool {
    let is_state = |name: &String| name.ends_with(MODEL_STATES) || name.ends_with(OPTIMIZER_STATES);
    list(folder).is_ok_and(|names| names.iter().any(is_state))
}

fn inside(folder: &Path) -> Result<PathBuf> {
    let (names, mut tag) = (list(folder)?, String::new());
    if File::open(folder.join("latest")).and_then(|file| file.take(4096).read_to_string(&mut tag)).is_ok() {
        let (tag, path) = (tag.trim(), folder.join(tag.trim()));
        let problem =
            format!("its `latest` names {tag:?}, which holds no checkpoint; name a tag's own folder");
        return if holds_states(&path) { Ok(path) } else { Err(refusal(folder, problem)) };
    }
    let is_checkpoint =
        |name: &String| holds_states(&folder.join(name)) || folder.join(name).join("latest").is_file();
    match &names.into_iter().filter(is_checkpoint).collect::<Vec<_>>()[..] {
        [only] if holds_states(&folder.join(only)) => Ok(folder.join(only)),
        [] => Err(refusal(
            folder,
            "it is not a DeepSpeed checkpoint; name the folder that has `latest` or the `*_optim_states.pt` files",
        )),
        several => {
            Err(refusal(folder, format!("it is a folder of checkpoints; name one of {}", several.join(", "))))
        }
    }
}
