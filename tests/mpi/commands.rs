//! The `zero` command under `mpirun`, against itself over shared memory and against the recorded runs.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;

use crate::cluster::{Hosts, Running, mpirun};
use crate::support::*;

/// Where a command's ranks run.
#[derive(Clone, Copy)]
enum Site<'a> {
    Here(usize),
    On(&'a Hosts),
}

impl Site<'_> {
    fn start(self, zero: &Command, scratch: &TempDir) -> Running {
        let mut mpirun = match self {
            Self::Here(ranks) => mpirun(ranks, scratch.path()),
            Self::On(hosts) => hosts.mpirun(scratch.path()),
        };
        let variables = zero.get_envs().filter_map(|(name, value)| Some((name, value?)));
        Running::start(mpirun.envs(variables).arg(zero.get_program()).args(zero.get_args()))
    }

    fn train(self, train: &Train) -> Run {
        let scratch = TempDir::new().unwrap();
        let (status, log) = self.start(&train.command(), &scratch).finish();
        Run { out: train.out(), status: status.code(), log }
    }
}

fn same_bits(name: &str) {
    let scratch = Scratch::new();
    let (config, data) = (scratch.config(name), scratch.data(&uneven_lines(11)));
    edit_json(&config, json!({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}));
    let train = |flags| {
        let train = scratch.train().set("--config", &config).set("--data", &data).with("--steps 3 --seed 9");
        if name.starts_with("lora") { train.with("--lora 3") } else { train }.with(flags)
    };
    let (shared, hosts) = (train("--ranks 2").succeeds(), Hosts::new(&[2, 2]));
    let here = [(2, ""), (4, "--transport mpi"), (2, "--transport mpi --stages 2")];
    let across =
        ["--reduction ordered", "--reduction ordered --stages 2", "--reduction ordered --shard-ranks 2"];
    let across = hosts.iter().flat_map(|hosts| across.map(|flags| (Site::On(hosts), flags)));
    for (site, flags) in here.map(|(ranks, flags)| (Site::Here(ranks), flags)).into_iter().chain(across) {
        site.train(&train(flags)).succeeded().assert_same_bits(&shared, flags);
    }
}

#[test]
fn full_training_has_the_bits_of_shared_memory() {
    same_bits("full-fp32");
}

#[test]
fn bf16_lora_has_the_bits_of_shared_memory() {
    same_bits("lora-bf16");
}

/// Within the limits that `tests/reference/README.md` gives for fp32.
#[test]
fn local_reduction_and_hybrid_sharding_match_pytorch_and_repeat() {
    let (Some(hosts), scratch) = (Hosts::new(&[2, 2]), Scratch::new()) else { return };
    let recorded = read_json(tiny("full-fp32/results.json"))["torch"].take();
    let [losses, norms] = ["loss", "grad_norm"].map(|key| Vec::<f64>::deserialize(&recorded[key]).unwrap());
    let wanted = load(tiny("full-fp32/final_torch.safetensors"));
    let moved = distance(&load(tiny("model/model.safetensors")), &wanted);

    let [default, local, _] = ["", "--reduction local", "--shard-ranks 2"].map(|flags| {
        let train = scratch.train().set("--config", scratch.config("full-fp32")).with("--no-shuffle");
        let run =
            Site::On(&hosts).train(&train.set("--steps", losses.len().to_string()).with(flags)).succeeded();
        assert_close(&run.column("loss"), &losses, |_| 2e-5, flags);
        assert_close(&run.column("grad_norm"), &norms, |norm| 2e-5 * norm, flags);
        assert!(distance(&load(run.weights_file()), &wanted) <= 1e-4 * moved, "{flags}");
        run
    });
    default.assert_same_bits(&local, "local reduction, by default and when asked for");
}

#[test]
fn bad_input_is_one_message_and_status_2() {
    let (scratch, hosts) = (Scratch::new(), Hosts::new(&[2, 2]));
    let data = scratch.file("data.jsonl", "{\"input_ids\": [1, 2]}\nnot JSON\n");
    for site in [Site::Here(3)].into_iter().chain(hosts.iter().map(Site::On)) {
        site.train(&scratch.train().set("--data", &data)).failed(2, &["data.jsonl", "line 2"]);
        site.train(&scratch.train().with("--ranks 7")).failed(2, &["--ranks is 7"]);
        site.train(&scratch.train().with("--restarts 1")).failed(2, &["--restarts", "loop with --resume"]);
    }
}

#[test]
fn a_rank_that_stops_in_training_is_named_with_status_1() {
    let (scratch, files) = (Scratch::new(), TempDir::new().unwrap());
    let train = scratch.train().with("--steps 100000 --timeout 5 --transport mpi");
    let (zero, pid) = (train.command(), scratch.fresh("pid"));
    let mut noted = Command::new("sh");
    noted.args(["-c", r#"[ "$OMPI_COMM_WORLD_RANK" = 1 ] && echo $$ > "$0"; exec "$@""#]).arg(&pid);
    let mut job = Site::Here(3).start(noted.arg(zero.get_program()).args(zero.get_args()), &files);
    job.until(|_| fs::metadata(train.out().join("metrics.jsonl")).is_ok_and(|file| file.len() > 0));
    let pid = fs::read_to_string(pid).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::STOP).unwrap();

    let (status, log) = job.finish();
    Run { out: train.out(), status: status.code(), log }.failed(1, &["waited 5s", "stopped: rank 1;"]);
}

#[test]
fn the_doctor_checks_each_transport() {
    let (scratch, hosts) = (TempDir::new().unwrap(), Hosts::new(&[1, 2]));
    let across =
        hosts.iter().map(|hosts| (Site::On(hosts), "shared memory within machines, MPI between them"));
    for (site, first) in [(Site::Here(2), "shared memory")].into_iter().chain(across) {
        let (status, report) =
            site.start(Command::new(env!("CARGO_BIN_EXE_zero")).arg("doctor"), &scratch).finish();
        let checked: Vec<_> = report.lines().filter_map(|line| line.strip_prefix("transport: ")).collect();
        assert!(status.success() && checked == [first, "MPI"], "{report}");
        assert_eq!(report.matches("latency of a gather").count(), 2, "{report}");
    }
}
