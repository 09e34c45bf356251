//! Whatever happens to `--out` and to the model's folder, runs are not mixed and `final/` is whole.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, kill_process};

use crate::endless::Endless;
use crate::resume::{names, short};
use crate::support::*;

/// The result's weights and the metrics of `run`.
fn contents(run: &Run) -> [Vec<u8>; 2] {
    [run.weights_file(), run.out.join("metrics.jsonl")].map(|path| fs::read(path).unwrap())
}

fn steps_in(out: &Path) -> usize {
    fs::read_to_string(out.join("metrics.jsonl")).unwrap().lines().count()
}

/// Starts a long run, and pauses it once it has taken a step and drawn its curve.
fn paused(train: &Train, command: &mut Command) -> Endless {
    let mut job = Endless::start_as(train, command);
    job.until(|| steps_in(&train.out()) >= 2);
    kill_process(job.launcher(), Signal::STOP).unwrap();
    job
}

#[test]
fn a_job_whose_folder_was_removed_leaves_its_successor_alone() {
    let scratch = Scratch::new();
    for keeps_folder in [false, true] {
        let train = short(&scratch).with("--lora 2 --steps 1000000");
        let old = paused(&train, &mut train.command());
        if keeps_folder {
            fs::remove_file(train.out().join("metrics.jsonl")).unwrap();
        } else {
            fs::remove_dir_all(train.out()).unwrap();
        }
        let new = short(&scratch).set("--out", train.out()).succeeds();
        let all = || (contents(&new), fs::read(new.out.join("loss.svg")).unwrap());
        let before = all();
        kill_process(old.launcher(), Signal::CONT).unwrap();
        old.ended(&train).failed(1, &["removed, moved or taken"]);
        assert!(all() == before);
    }
}

#[test]
fn a_result_keeps_its_own_metrics_however_often_its_replacement_is_killed() {
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--lora 2");
    let first = train().succeeds();
    let before = contents(&first);
    for _ in 0..2 {
        let replacement = train().set("--out", &first.out).with("--overwrite --steps 1000000 --lr 0.01");
        let steps = steps_in(&first.out);
        Endless::spawn(&mut replacement.command()).until(|| steps_in(&first.out) > steps);
    }
    let last = train().set("--out", &first.out).with("--resume --steps 1").succeeds();
    assert_eq!(names(&last.out), ["checkpoints", "earlier-1", "final", "loss.svg", "metrics.jsonl"]);
    assert!(contents(&Run { out: last.out.join("earlier-1"), ..last }) == before);
}

#[test]
fn the_tokenizer_is_read_before_training() {
    let scratch = Scratch::new();
    let train = short(&scratch);
    let first = train.succeeds();
    let files = names(first.result());
    assert!(files.contains(&"tokenizer.json".into()));
    // This model's folder moves to `earlier-1` as training begins.
    let train = train.set("--model", first.result()).with("--resume");
    assert_eq!(names(train.succeeds().said("earlier-1").result()), files);
    train.with("--lora 2 --overwrite").without("--resume").run().failed(2, &["its own base model"]);

    let model = scratch.copy("model");
    fs::create_dir(model.join("special_tokens_map.json")).unwrap();
    short(&scratch).set("--model", model).is_refused(&["special_tokens_map.json"]);
}

#[test]
fn a_failed_export_leaves_the_earlier_result_and_nothing_else() {
    let scratch = Scratch::new();
    let train = short(&scratch).with("--resume");
    let first = train.succeeds();
    let (before, listed) = (contents(&first), names(&first.out));
    let (zero, mut limited) = (train.command(), Command::new("sh"));
    limited.args(["-c", "ulimit -f 64; exec \"$@\"", "sh"]).arg(zero.get_program()).args(zero.get_args());
    train.run_as(&mut limited).failed(1, &["model.safetensors"]);
    assert!(contents(&first) == before);
    assert_eq!(names(&first.out), listed);
}

/// Stands in for a network file system.
const NO_LOCKS_OR_FOLDER_SYNCS: &str = r"
#include <errno.h>
#include <sys/stat.h>
int flock(int fd, int operation) { errno = ENOSYS; return -1; }
int fsync(int fd) {
    struct stat file;
    if (fstat(fd, &file) == 0 && !S_ISDIR(file.st_mode)) return 0;
    errno = EINVAL;
    return -1;
}
";

#[test]
fn a_file_system_without_locks_or_folder_syncs_serves_one_job_at_a_time() {
    let scratch = Scratch::new();
    let (source, shim) = (scratch.file("shim.c", NO_LOCKS_OR_FOLDER_SYNCS), scratch.fresh("shim.so"));
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&shim, &source])
            .status()
            .unwrap()
            .success()
    );
    let train = short(&scratch).with("--lora 2 --steps 1000000");
    let old = paused(&train, train.command().env("LD_PRELOAD", &shim));
    let train = train.with("--overwrite --steps 2 --save-every 1");
    let new = train.run_as(train.command().env("LD_PRELOAD", &shim)).succeeded();
    assert_eq!(names(new.out.join("checkpoints")), ["step-1", "step-2"]);
    let weights = fs::read(new.weights_file()).unwrap();
    kill_process(old.launcher(), Signal::CONT).unwrap();
    old.ended(&train).failed(1, &["taken by another run"]);
    assert!(fs::read(new.weights_file()).unwrap() == weights);
}
