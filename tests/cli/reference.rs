//! The recorded PyTorch runs of tiny-llama, within the limits of `tests/reference/README.md`.

use candle_core::DType;
use serde_json::json;

use crate::support::*;

/// `limits` are those of the loss, the gradient norm and the update.
fn matches_pytorch(name: &str, limits: [f64; 3]) {
    let want = &read_json(tiny(name).join("results.json"))["torch"];
    let column = |field: &str| serde_json::from_value::<Vec<f64>>(want[field].clone()).unwrap();
    let scratch = Scratch::new();
    let train =
        scratch.train().set("--config", tiny(name).join("ds_config.json")).with("--ranks 2 --no-shuffle");
    let train = train.set("--steps", column("loss").len().to_string());
    let (run, start) = match name.starts_with("lora") {
        true => (train.set("--adapter", tiny("adapter")).succeeds(), "adapter/adapter_model.safetensors"),
        false => (train.succeeds(), "model/model.safetensors"),
    };

    assert_close(&run.column("loss"), &column("loss"), |_| limits[0], "loss");
    assert_close(&run.column("grad_norm"), &column("grad_norm"), |norm| limits[1] * norm, "gradient norm");
    assert_close(&run.column("lr"), &column("lr"), |_| 1e-12, "learning rate");
    let (ours, theirs) = (load(run.weights_file()), load(tiny(name).join("final_torch.safetensors")));
    let gap = distance(&ours, &theirs) / distance(&load(tiny(start)), &theirs);
    assert!(gap <= limits[2], "the update is off by {gap}");
    assert!(ours.values().all(|tensor| tensor.dtype() == DType::F32));
}

#[test]
fn full_fp32() {
    matches_pytorch("full-fp32", [2e-5, 2e-5, 1e-4]);
}

#[test]
fn lora_fp32() {
    matches_pytorch("lora-fp32", [2e-5, 2e-5, 1e-4]);
}

#[test]
fn lora_bf16() {
    matches_pytorch("lora-bf16", [5e-3, 1e-2, 3e-2]);
}

/// Adam's first update is `lr * g / (|g| + eps)`. With both huge and equal, that is the gradient itself.
#[test]
fn the_first_gradients_are_pytorchs() {
    let scratch = Scratch::new();
    for (name, start) in [("full-fp32", "model/model"), ("lora-fp32", "adapter/adapter_model")] {
        let config = scratch.config(name);
        let optimizer = json!({"type": "AdamW", "params": {"lr": 1e9, "eps": 1e9}});
        edit_json(&config, json!({"optimizer": optimizer, "scheduler": null, "gradient_clipping": 0}));
        let train = scratch.train().set("--config", config).with("--ranks 2 --no-shuffle --steps 1");
        let run =
            if name == "lora-fp32" { train.set("--adapter", tiny("adapter")) } else { train }.succeeds();

        let (before, after) = (load(tiny(start).with_extension("safetensors")), load(run.weights_file()));
        for (weight, want) in load(tiny(name).join("step1_grads.safetensors")) {
            assert_close(
                &values(&(&before[&weight] - &after[&weight]).unwrap()),
                &values(&want),
                |_| 2e-6,
                &weight,
            );
        }
    }
}
