//! `zero doctor --device cuda`. The speeds that it prints here are the simulator's, and mean nothing.

use std::process::{Command, Output};

use zero_simulator::Simulator;

use crate::LAYERS_ON_GPU;

fn doctor(simulator: Simulator, flags: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    command.env_clear().args(["doctor", "--device", "cuda"]).args(flags);
    // It sizes its timed buffers by the free memory.
    simulator.memory(12 << 20).apply(&mut command).output().unwrap()
}

#[test]
fn it_checks_and_times_everything_on_one_gpu_and_on_two() {
    let jobs = [
        (Simulator::new().gpus(1).without_nccl(), &[][..], "rank 0: cuda:0"),
        (Simulator::new().seed(1), &["--ranks", "2", "--transport", "nccl"], "rank 1: cuda:1"),
    ];
    // The fused ops are slow to simulate, and the same in both jobs.
    for (simulator, flags, last_rank) in jobs.into_iter().skip(LAYERS_ON_GPU.into()) {
        let Output { status, stdout, stderr } = doctor(simulator, flags);
        let [report, log] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(status.success() && log.is_empty(), "{report}{log}");
        let parts =
            [last_rank, "device-to-device copy", "every operation", "training: as", "two ranks on cuda:0"];
        assert!(parts.iter().all(|part| report.contains(part)), "{report}");
        let rates = ["% of the copy", "TFLOP/s"].map(|unit| report.matches(unit).count());
        assert_eq!(rates, if LAYERS_ON_GPU { [6 + 15, 7] } else { [6, 0] }, "{report}");
        assert!(report.ends_with("all results are right\n"), "{report}");
    }
}

// With candle's CUDA back end, the program links to the driver and does not start without one.
#[cfg(not(feature = "candle-cuda"))]
#[test]
fn it_says_what_a_machine_lacks() {
    let Output { status, stderr, .. } = doctor(Simulator::new().without_driver(), &[]);
    assert_eq!(status.code(), Some(2));
    assert!(String::from_utf8(stderr).unwrap().starts_with("error: there is no usable NVIDIA driver"));
}
