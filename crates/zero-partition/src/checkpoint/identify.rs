//! What a path is, when it has no manifest of ours.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::folder;

/// What `path` is and what to do instead, in words. `None` if it has the marks of a checkpoint, which is then damaged.
pub(super) fn other_kind(path: &Path) -> io::Result<Option<String>> {
    let names = match folder::names(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Some("it does not exist".into())),
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            return Ok(Some("it is a file; give a checkpoint's folder, such as step-100".into()));
        }
        names => names?,
    };
    let has = |name: &str| names.iter().any(|found| found == name);
    let any =
        |start: &str, end: &str| names.iter().any(|name| name.starts_with(start) && name.ends_with(end));
    let newest = |parent: &Path| {
        Ok::<_, io::Error>(folder::steps(parent)?.first().map(|&step| folder::committed(parent, step)))
    };
    let own_name = path.file_name().unwrap_or_default().to_string_lossy();

    let kind = if folder::is_staging(&own_name) {
        "it is a save that was never finished; give a step-N folder".into()
    } else if any("rank-", ".safetensors") {
        return Ok(None);
    } else if let Some(step) = newest(path)? {
        format!("it is a folder of checkpoints; give one of them, such as {}", step.display())
    } else if has("metrics.jsonl") || (has("checkpoints") && fs::metadata(path.join("checkpoints"))?.is_dir())
    {
        match has("checkpoints").then(|| newest(&path.join("checkpoints"))).transpose()?.flatten() {
            Some(step) => {
                format!("it is a run's folder; give one of its checkpoints, such as {}", step.display())
            }
            None => "it is the folder of a run that has no checkpoint".into(),
        }
    } else if any("", "_states.pt") || any("global_step", "") || has("zero_to_fp32.py") {
        "it is a DeepSpeed checkpoint; import it first (`zero import`)".into()
    } else if has("adapter_config.json") || any("adapter_model.", "") {
        "it is a LoRA adapter, which holds weights but no training state".into()
    } else if has("config.json") || any("", ".safetensors") || any("pytorch_model", ".bin") {
        "it is a model, which holds weights but no training state".into()
    } else if folder::step_of(&own_name).is_some() {
        return Ok(None);
    } else if names.is_empty() {
        "it is an empty folder".into()
    } else {
        "it is a folder with neither a checkpoint's manifest.json nor its rank files".into()
    };
    Ok(Some(kind))
}
