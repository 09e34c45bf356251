//! Runs that add the same tokens in another order, and so must agree within the fp32 limits of
//! `tests/reference/README.md`.

use std::path::PathBuf;

use serde_json::json;

use crate::support::*;

/// Three shuffled fp32 steps of tiny-llama, whose 35 query heads share 7 key heads, on lines of uneven lengths. The
/// second step has three lines, so it leaves ranks idle; the third starts a new epoch.
pub struct Uneven {
    pub scratch: Scratch,
    config: PathBuf,
    data: PathBuf,
}

impl Uneven {
    pub fn new() -> Self {
        let scratch = Scratch::new();
        let (config, data) = (scratch.config("full-fp32"), scratch.data(&uneven_lines(11)));
        edit_json(&config, json!({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}));
        Self { scratch, config, data }
    }

    pub fn train(&self, flags: &'static str) -> Train {
        let train = self.scratch.train().set("--config", &self.config).set("--data", &self.data);
        train.with("--steps 3 --seed 9 --seq-len 48").with(flags)
    }
}

#[track_caller]
pub fn assert_agree(run: &Run, reference: &Run, what: &str) {
    assert_close(&run.column("loss"), &reference.column("loss"), |_| 2e-5, what);
    assert_close(&run.column("grad_norm"), &reference.column("grad_norm"), |norm| 2e-5 * norm, what);
    assert_eq!(run.column("tokens"), reference.column("tokens"), "{what}");
    let is_whole = reference.weights_file().ends_with("model.safetensors");
    let start = tiny(if is_whole { "model/model.safetensors" } else { "adapter/adapter_model.safetensors" });
    let want = load(reference.weights_file());
    let gap = distance(&load(run.weights_file()), &want) / distance(&load(start), &want);
    assert!(gap <= 1e-4, "{what}: the update is off by {gap}");
}
