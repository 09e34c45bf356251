//! The settings that users of Hugging Face's Trainer expect, under its names and ours.

use std::fs;

use serde_json::{Value, json};

use crate::export::export;
use crate::resume::{names, short};
use crate::support::*;

fn evaluations(run: &Run) -> Vec<(u64, f64)> {
    let pair = |line: &Value| (line["step"].as_u64().unwrap(), line["loss"].as_f64().unwrap());
    read_lines(run.out.join("eval.jsonl")).iter().map(pair).collect()
}

#[test]
fn a_batch_size_alone_is_accumulated_unless_a_config_states_it() {
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--lora 2 --steps 1");
    let config = |text| train().set("--config", scratch.file("ds.json", text));
    for (train, sizes) in [
        (train().with("--batch-size 4"), "micro-batch: 1, accumulation: 4"),
        (train().with("--batch-size 4 --accumulation 2"), "micro-batch: 2, accumulation: 2"),
        (config("{train_batch_size: 'auto'}").with("--batch-size 4"), "micro-batch: 1, accumulation: 4"),
        (config("{train_batch_size: 4}"), "micro-batch: 4, accumulation: 1"),
    ] {
        train.succeeds().said(sizes);
    }
    // Such a run from the first release had a micro-batch of 4.
    let stopped = train().with("--batch-size 4 --micro-batch 4 --resume").succeeds();
    train()
        .set("--out", stopped.out)
        .with("--batch-size 4 --resume --steps 2")
        .succeeds()
        .said("micro-batch: 4");
}

#[test]
fn a_config_says_what_its_missing_sections_mean_and_its_idle_keys_in_one_line() {
    let scratch = Scratch::new();
    let config =
        scratch.file("ds.json", "{train_batch_size: 1, steps_per_print: 5, prescale_gradients: false}");
    let train = || short(&scratch).with("--lora 2 --steps 1");
    train().set("--config", config).succeeds().said("stage 0").said("no effect from");
    let events = scratch.fresh("events");
    let run = train().set("--tensorboard", &events).succeeds().said("ZeRO stage: 3");
    assert!(
        !run.log.contains("config:") && names(events)[0].starts_with("events.out.tfevents"),
        "{}",
        run.log
    );
}

#[test]
fn a_trainer_command_line_trains_as_ours_does_and_the_result_records_it() {
    let scratch = Scratch::new();
    let config = scratch.file("ds.json", "{zero_optimization: {stage: 2}, bf16: {enabled: 'auto'}}");
    let train = || short(&scratch).without("--steps").set("--data", scratch.data(&uneven_lines(12)));
    let ours = train()
        .set("--config", &config)
        .with("--lr 0.01 --micro-batch 2 --accumulation 2 --epochs 2 --betas 0.9,0.95 --precision bf16")
        .with("--lr-scheduler cosine --warmup-steps 3 --gradient-clipping 0.5")
        .succeeds();
    let theirs = train()
        .set("--deepspeed", &config)
        .with("--learning_rate 0.01 --per_device_train_batch_size 2 --gradient_accumulation_steps 2")
        .with(
            "--num_train_epochs 2 --adam_beta2 0.95 --bf16 True --gradient-checkpointing --optim adamw_torch",
        )
        .with("--lr_scheduler_type cosine --warmup_ratio 0.4 --max_grad_norm 0.5 --save_strategy epoch")
        .with("--logging_steps 1 --report_to none")
        .succeeds()
        .said("no effect from --logging-steps, --report-to");
    theirs.assert_is(&ours, "Trainer's names");
    assert_close(&ours.column("lr"), &[0.0, 0.01 / 3.0, 0.02 / 3.0, 0.01, 0.0075, 0.0025], |_| 1e-12, "lr");
    assert_eq!(names(theirs.out.join("checkpoints")), ["step-3", "step-6"]);

    let record = read_json(theirs.result().join("training_settings.json"));
    assert_eq!([&record["step"], &record["seq_len"], &record["samples"]], [6, 8, 12]);
    assert_eq!(record["config"]["optimizer"]["params"]["betas"], json!([0.9, 0.95]));
    assert_eq!(record["config"]["scheduler"]["params"]["warmup_num_steps"], 3);

    train().with("--load_best_model_at_end").is_refused(&["--keep-best"]);
    train().with("--optim adafactor").is_refused(&["AdamW"]);
    let scheduled = scratch.file("ds.json", "{scheduler: {type: 'WarmupLR'}}");
    train().set("--config", scheduled).with("--lr-scheduler constant").is_refused(&["WarmupLR", "constant"]);
}

#[test]
fn exempt_weights_do_not_decay_and_the_others_do() {
    let scratch = Scratch::new();
    let train = |flags| {
        let run = short(&scratch).with("--steps 1 --lr 0.01 --batch-size 2").with(flags).succeeds();
        load(run.weights_file())
    };
    let (plain, decayed) = (train(""), train("--weight-decay 0.5"));
    for (flags, words) in [
        ("--weight-decay 0.5 --no-decay --ranks 2", &["norm"][..]),
        ("--weight-decay 0.5 --no-decay embed,q_proj", &["embed", "q_proj"]),
    ] {
        for (name, weight) in &train(flags) {
            let is_exempt = words.iter().any(|word| name.contains(word));
            assert_ne!(values(&plain[name]), values(&decayed[name]), "{name}");
            assert_eq!(
                values(weight),
                values(&if is_exempt { &plain } else { &decayed }[name]),
                "{flags}: {name}"
            );
        }
    }
    short(&scratch).with("--steps 1 --no-decay LayerNorm").succeeds().said("LayerNorm has no effect");
}

#[test]
fn the_first_evaluation_is_of_the_untrained_model_and_is_recorded_once() {
    let scratch = Scratch::new();
    let data = scratch.data(&uneven_lines(2));
    let train = short(&scratch).set("--data", &data).set("--eval-data", &data);
    let train = train.with("--lora 2 --batch-size 2 --eval-on-start --steps 1 --resume");
    let loss = train.succeeds().column("loss")[0];
    let resumed = evaluations(&train.with("--steps 2").succeeds());
    assert_eq!(Vec::from_iter(resumed.iter().map(|line| line.0)), [0, 1, 2]);
    assert_close(&[resumed[0].1], &[loss], |loss| 1e-6 * loss, "the first loss");
}

#[test]
fn the_best_checkpoint_outlives_pruning_and_a_resume() {
    let scratch = Scratch::new();
    // The held-out sample begins as the one that trains does, so its loss falls, and then rises.
    let [data, held_out] = [[1, 2, 3, 4], [1, 2, 3, 9]].map(|ids| scratch.data(&[json!({"input_ids": ids})]));
    let train = short(&scratch).set("--data", data).set("--eval-data", held_out);
    let train = train.with("--lr 0.02 --steps 12 --save-every 1 --keep 1 --resume --keep-best --ranks 2");
    train.succeeds();
    let train = train.without("--keep-best").with("--steps 14 --ranks 1");
    let run = train.succeeds();
    let best = evaluations(&run).into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0;
    assert!((2..12).contains(&best), "{:?}", evaluations(&run));
    let mut kept = [format!("step-{best}"), "step-14".into()];
    assert!(fs::read_link(run.out.join("best")).unwrap().ends_with(&kept[0]));
    kept.sort();
    assert_eq!(names(run.out.join("checkpoints")), kept);
    let exported = export(&scratch, &run.out.join("best"), &[]).succeeded();
    assert_eq!(read_json(exported.out.join("training_settings.json"))["step"], best);

    let replaced = train.without("--resume").with("--overwrite --steps 1").succeeds();
    assert!(replaced.out.join("best").symlink_metadata().is_err());
}
