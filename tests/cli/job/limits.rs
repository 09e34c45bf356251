//! Runs that meet a limit of the system.

use std::process::Command;

use serde_json::json;

use crate::support::*;

fn under(ulimit: &str, train: &Train) -> Run {
    let (zero, mut shell) = (train.command(), Command::new("/bin/sh"));
    shell.env_clear().envs(zero.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.args(["-c", &format!("ulimit -c 0 && ulimit {ulimit} && exec \"$@\""), "sh"]);
    train.run_as(shell.arg(zero.get_program()).args(zero.get_args()))
}

#[test]
fn a_file_past_the_size_limit_is_an_error_that_names_it() {
    let scratch = Scratch::new();
    for (flags, file) in
        [("", "safetensors"), ("--save-every 1", "checkpoint"), ("--ranks 2", "shared memory")]
    {
        // The shell counts in blocks of 512 bytes.
        let run = under("-f 100", &scratch.train().with(flags));
        run.failed(1, &[file, "too large", "`ulimit -f` allows 51200 bytes"]);
        assert!(!run.result().exists());
    }
}

#[test]
fn activations_that_do_not_fit_are_one_error_that_names_the_limit() {
    let scratch = Scratch::new();
    let data = scratch.data(&vec![json!({"input_ids": vec![7; 64]}); 8000]);
    for flags in ["--micro-batch 8000", "--ranks 2 --micro-batch 4000"] {
        let train = scratch.train().set("--data", &data).with("--steps 1").with(flags);
        under("-d 200000", &train).failed(1, &["memory", "`ulimit -d`"]);
    }
}

/// Reading a file's lines is among the allocations that cannot fail.
#[test]
fn any_allocation_that_fails_is_an_error_that_names_the_limit() {
    let scratch = Scratch::new();
    let data = scratch.file("data.jsonl", format!("{{\"input_ids\": [{}1]}}\n", "1,".repeat(8 << 20)));
    for flags in ["", "--ranks 2"] {
        let run = under("-d 40000", &scratch.train().set("--data", &data).with(flags));
        run.failed(1, &["out of memory: cannot allocate", "(`ulimit -d`) is 39.1 MiB"]);
    }
}
