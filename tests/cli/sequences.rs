//! Packing, sequence ranks and MLP tiles, against one rank's padded micro-batches.

use serde_json::{Value, json};

use crate::rounding::{Uneven, assert_agree};
use crate::support::*;

fn agree_with_one_rank(adapts: bool, layouts: &[&'static str]) {
    let uneven = Uneven::new();
    let run = |flags| {
        let train = uneven.train(flags).set("--eval-data", uneven.scratch.data(&uneven_lines(3)));
        if adapts { train.set("--adapter", tiny("adapter")) } else { train }.succeeds()
    };
    let evaluations = |run: &Run| {
        Vec::from_iter(
            read_lines(run.out.join("eval.jsonl")).iter().map(|line| line["loss"].as_f64().unwrap()),
        )
    };
    let alone = run("--ranks 1");
    for layout in layouts {
        let run = run(layout);
        assert_agree(&run, &alone, layout);
        assert_close(&evaluations(&run), &evaluations(&alone), |_| 2e-5, layout);
    }
}

#[test]
fn packed_rows_train_as_their_samples_do() {
    agree_with_one_rank(
        false,
        &[
            "--pack --ranks 1",
            "--pack --ranks 4 --shard-ranks 2",
            "--pack --ranks 4 --stages 2 --seq-len 128",
            "--pack --ranks 2 --stages 2 --schedule interleaved",
        ],
    );
}

#[test]
fn sequence_ranks_train_as_one_rank_does() {
    agree_with_one_rank(
        false,
        &[
            "--ranks 2 --sequence-ranks 2",
            "--ranks 4 --sequence-ranks 4 --recompute",
            "--ranks 4 --sequence-ranks 2 --pack --mlp-tile 7",
            "--ranks 4 --sequence-ranks 2 --stages 2 --pack --schedule zero-bubble-v",
            "--ranks 2 --sequence-ranks 2 --offload-inputs",
        ],
    );
}

#[test]
fn an_adapter_trains_alike_on_packed_shared_and_tiled_rows() {
    agree_with_one_rank(
        true,
        &[
            "--ranks 2 --pack --mlp-tile 16",
            "--ranks 4 --sequence-ranks 2 --stages 2 --pack --recompute --mlp-tile 5",
        ],
    );
}

#[test]
fn dropout_in_tiles_and_on_sequence_ranks_repeats_in_a_pipeline() {
    let uneven = Uneven::new();
    let train = |flags| uneven.train("--lora 2 --sequence-ranks 2 --mlp-tile 5").with(flags).succeeds();
    let (dropped, whole) = (train("--ranks 2 --lora-dropout 0.3"), train("--ranks 2 --lora-dropout 0"));
    assert_ne!(dropped.column("grad_norm"), whole.column("grad_norm"));
    let piped = train("--ranks 4 --stages 2 --schedule zero-bubble --lora-dropout 0.3");
    piped.said("run in tiles").assert_same_bits(&dropped, "in a pipeline");
}

#[test]
fn zero_bubble_schedules_give_1f1bs_bits_in_fp16_with_a_tied_head() {
    let uneven = Uneven::new();
    let fp16 = json!({"fp16": {"enabled": true, "initial_scale_power": 8}, "zero_optimization": {"stage": 3},
        "train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}});
    let config = uneven.scratch.file(".json", fp16.to_string());
    let train = |flags| uneven.train(flags).set("--config", &config).with("--ranks 4 --stages 2 --steps 2");
    let usual = train("--schedule 1f1b").succeeds();
    assert!(usual.column("grad_norm").iter().all(|&norm| norm > 0.0));
    for schedule in ["--schedule zero-bubble", "--schedule zero-bubble-v"] {
        train(schedule).succeeds().assert_same_bits(&usual, schedule);
    }
}

/// The model's context is 10 tokens. A longer sample stretches the rope of its micro-batch, and padding must not.
#[test]
fn dynamic_rope_is_stretched_only_for_the_samples_that_need_it() {
    let scratch = Scratch::new();
    let ids = |len: usize| Vec::from_iter((0..len).map(|at| at * 7 % 23));
    let run = |lines: &[Value], flags| {
        let train = scratch.train().set("--model", tiny("../families/dynamic-rope"));
        train
            .set("--data", scratch.data(lines))
            .with("--ranks 1 --seq-len 48 --steps 1")
            .with(flags)
            .succeeds()
    };
    let lines = |lengths: &[usize]| Vec::from_iter(lengths.iter().map(|&len| json!({"input_ids": ids(len)})));
    let (long_and_short, apart) = (lines(&[24, 8, 5]), "--micro-batch 1 --batch-size 5");
    let rows =
        [json!({"input_ids": ids(8).repeat(4), "seq_lengths": [8, 8, 8, 8]}), json!({"input_ids": ids(8)})];
    for (together, apart) in [
        (run(&long_and_short, "--micro-batch 3 --pack"), run(&long_and_short, apart)),
        (run(&rows, "--micro-batch 2"), run(&lines(&[8; 5]), apart)),
    ] {
        assert_close(&together.column("loss"), &apart.column("loss"), |_| 2e-5, "loss");
        assert_close(&together.column("grad_norm"), &apart.column("grad_norm"), |norm| 2e-5 * norm, "norm");
    }
}

#[test]
fn a_checkpoint_moves_between_sequence_ranks() {
    let uneven = Uneven::new();
    let first = uneven.train("--ranks 2 --sequence-ranks 2 --steps 1 --save-every 1").succeeds();
    for flags in ["--ranks 2 --pack --steps 2 --save-every 1", "--ranks 4 --sequence-ranks 4"] {
        uneven.train(flags).with("--resume").set("--out", &first.out).succeeds();
    }
    assert_agree(&first, &uneven.train("--ranks 1").succeeds(), "resumed");
}

#[test]
fn packed_runs_resume_exactly() {
    let uneven = Uneven::new();
    for (flags, later) in [("--pack", "--pack"), ("--pack --batch-tokens 100", "")] {
        let train = |flags| uneven.train(flags).with("--ranks 2 --resume --steps 5");
        let unbroken = train(flags).succeeds();
        let stopped = train(flags).with("--steps 2 --save-every 2").succeeds();
        if later.is_empty() {
            assert!(unbroken.column("tokens").iter().all(|&tokens| tokens <= 100.0));
            for (change, word) in
                [("--pack --batch-tokens 90", "--batch-tokens was 100"), ("--seq-len 20", "--seq-len")]
            {
                train(change).set("--out", &stopped.out).run().failed(2, &["cannot resume", word]);
            }
        }
        train(later).set("--out", &stopped.out).succeeds().assert_same_bits(&unbroken, flags);
    }
}

#[test]
fn rows_that_trl_packed_train_as_their_samples_do() {
    let (scratch, lines) = (Scratch::new(), uneven_lines(7));
    let row = |(at, samples): (usize, &[Value])| {
        let list = |sample: &Value, name| {
            sample.get(name).unwrap_or(&sample["input_ids"]).as_array().unwrap().clone()
        };
        let joined = |name| Vec::from_iter(samples.iter().flat_map(|sample| list(sample, name)));
        let lengths = samples.iter().map(|sample| list(sample, "input_ids").len());
        let mut row = json!({"input_ids": joined("input_ids"), "labels": joined("labels")});
        match at {
            0 => row["position_ids"] = lengths.flat_map(|len| 0..len).collect(),
            _ => row["seq_lengths"] = lengths.collect(),
        }
        row
    };
    let rows: Vec<_> = lines.chunks(3).enumerate().map(row).collect();
    let run = |lines, flags| {
        let train = scratch.train().set("--data", scratch.data(lines));
        train.with("--ranks 1 --micro-batch 7 --lr 0.004 --eps 1e-6").with(flags).succeeds()
    };
    let apart = run(&lines, "");
    for flags in ["", "--pack"] {
        assert_agree(&run(&rows, flags), &apart, flags);
    }
}

#[test]
fn impossible_steps_are_refused() {
    let uneven = Uneven::new();
    uneven.train("--ranks 2 --pack --batch-tokens 5").is_refused(&["--batch-tokens", "longest sample"]);
    let unpacked = uneven.train("--batch-tokens 500").run();
    assert!(unpacked.status == Some(2) && unpacked.log.contains("--pack"), "{}", unpacked.log);
}
