//! The QLoRA runs that were recorded with transformers, bitsandbytes and PEFT.

use std::path::PathBuf;

use crate::support::*;

/// A path inside the recorded folder.
pub fn quantised(path: &str) -> PathBuf {
    tiny("../quantised").join(path)
}

/// The recorded run on two ranks, but for its base.
pub fn recorded(scratch: &Scratch) -> Train {
    let train =
        scratch.train().set("--config", tiny("lora-fp32/ds_config.json")).set("--adapter", tiny("adapter"));
    train.with("--no-shuffle --steps 12")
}

/// Within the fp32 limits of `tests/reference/README.md`. The adapter has the names and shapes of PEFT's own.
pub fn assert_matches_peft(run: &Run, name: &str) {
    let want = &read_json(quantised("results.json"))[name];
    let column = |field: &str| serde_json::from_value::<Vec<f64>>(want[field].clone()).unwrap();
    assert_close(&run.column("loss"), &column("loss"), |_| 2e-5, "loss");
    assert_close(&run.column("grad_norm"), &column("grad_norm"), |norm| 2e-5 * norm, "gradient norm");
    if name == "single" {
        let (start, theirs) =
            (tiny("adapter/adapter_model.safetensors"), load(quantised("final_torch.safetensors")));
        let gap = distance(&load(run.weights_file()), &theirs) / distance(&load(start), &theirs);
        assert!(gap <= 1e-4, "the update is off by {gap}");
    }
}
