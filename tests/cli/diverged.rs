//! A run that has gone wrong ends with status 1, and leaves what was good.

use std::fs;
use std::path::PathBuf;

use candle_core::Tensor;
use serde_json::json;

use crate::resume::{names, short};
use crate::support::*;

/// tiny-llama, with `change` made to the elements of the weight `name`.
fn edited_model(scratch: &Scratch, name: &str, change: impl Fn(&mut [f32])) -> PathBuf {
    let model = scratch.copy("model");
    let mut weights = load(model.join("model.safetensors"));
    let old = &weights[name];
    let mut elements = old.flatten_all().unwrap().to_vec1().unwrap();
    change(&mut elements);
    weights.insert(name.into(), Tensor::from_vec(elements, old.dims(), old.device()).unwrap());
    candle_core::safetensors::save(&weights, model.join("model.safetensors")).unwrap();
    model
}

#[test]
fn a_divergence_spares_the_result_and_the_last_good_checkpoint() {
    let scratch = Scratch::new();
    let train = short(&scratch).with("--steps 4 --save-every 2 --keep 1 --resume");
    let good = train.succeeds();
    let weights = fs::read(good.weights_file()).unwrap();
    train.with("--steps 100 --lr 100 --weight-decay 10").run().failed(1, &["`model."]);
    assert!(fs::read(good.weights_file()).unwrap() == weights);
    assert!(names(good.out.join("checkpoints")).contains(&"step-4".into()));
    assert!(!good.out.join(".final.partial").exists());
}

#[test]
fn a_run_that_ends_on_a_step_that_is_not_finite_fails_in_every_dtype() {
    let scratch = Scratch::new();
    for flags in ["--precision fp32 --lr 1e30", "--precision bf16 --lr 1e30 --ranks 2 --stages 2"] {
        let train = short(&scratch).with("--resume").with(flags);
        // The second time, there is no checkpoint of the last step that it could take for a finished run.
        for _ in 0..2 {
            train.run().said("may be ruined").failed(1, &["`model."]);
            assert!(
                train.out().join("suspect/model.safetensors").exists() && !train.out().join("final").exists()
            );
        }
    }
    let config = scratch.file("ds.json", "{fp16: {enabled: true, initial_scale_power: 4}}");
    let train = short(&scratch).set("--config", config).with("--lr 1e4 --steps 3");
    train.run().failed(1, &[]);
    assert!(!train.out().join("final").exists());
}

#[test]
fn a_last_update_that_ruins_the_weights_is_not_published() {
    let scratch = Scratch::new();
    let fp16 = scratch.file("ds.json", "{fp16: {enabled: true, initial_scale_power: 4}}");
    let infinite = short(&scratch).with("--steps 1 --lr 1e39 --save-every 1");
    let evaluated = short(&scratch)
        .with("--steps 1 --lr 1e4")
        .set("--config", fp16)
        .set("--eval-data", scratch.data(&uneven_lines(2)));
    for train in [infinite, evaluated] {
        train.run().failed(1, &["finite"]);
        assert!(!train.out().join("final").exists() && !train.out().join("checkpoints/step-1").exists());
    }
}

#[test]
fn a_gradient_that_has_vanished_is_no_success() {
    let scratch = Scratch::new();
    let train = short(&scratch).with("--steps 4 --save-every 1 --resume");
    let good = train.succeeds();
    let weights = fs::read(good.weights_file()).unwrap();
    train.with("--steps 12 --lr 1e6").run().failed(1, &[]);
    assert!(fs::read(good.weights_file()).unwrap() == weights);
    assert!(names(good.out.join("checkpoints")).contains(&"step-4".into()));
}

#[test]
fn a_run_that_was_stopped_while_it_diverged_cannot_be_resumed_into_a_success() {
    let scratch = Scratch::new();
    let train = short(&scratch).with("--steps 4 --save-every 1 --resume");
    let good = train.succeeds();
    let weights = fs::read(good.weights_file()).unwrap();
    // Each of these takes one step, and saves it.
    let train = train.with("--steps 40 --lr 1e30 --max-time 0.001");
    (0..2).for_each(|_| assert_eq!(train.run().status, Some(75)));
    train.without("--max-time").with("--steps 6").run().failed(1, &[]);
    assert!(fs::read(good.weights_file()).unwrap() == weights);
}

#[test]
fn a_model_with_one_nan_is_refused() {
    let scratch = Scratch::new();
    let name = "model.layers.1.mlp.up_proj.weight";
    let model = edited_model(&scratch, name, |elements| *elements.last_mut().unwrap() = f32::NAN);
    short(&scratch).set("--model", model).with("--lora 2 --ranks 2").is_refused(&[name]);
}

#[test]
fn a_run_in_which_no_step_changed_anything_fails() {
    let scratch = Scratch::new();
    let overflowing = edited_model(&scratch, "model.norm.weight", |elements| elements.fill(3e38));
    let late_label = json!({"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]});
    let high_scale = scratch.file("ds.json", "{fp16: {enabled: true, initial_scale_power: 40}}");
    for train in [
        short(&scratch).set("--model", overflowing).with("--lora 2 --precision bf16"),
        short(&scratch)
            .set("--data", scratch.data(&[late_label, uneven_lines(2).remove(1)]))
            .with("--seq-len 3 --steps 1 --no-shuffle"),
        short(&scratch).set("--config", high_scale),
    ] {
        // Nor does its checkpoint pass for a finished run's.
        let train = train.with("--resume");
        (0..2).for_each(|_| train.run().failed(1, &[]));
        assert!(!train.out().join("final").exists() && !train.out().join("suspect").exists());
    }
    short(&scratch).with("--lr 0").succeeds().said("nothing was learned");
}
