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
            "--ranks 4 --sequence-ranks 2 --stages 2",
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
