//! The command under launchers that are not ours, played by their variables.

use crate::support::*;

#[test]
fn no_process_of_torchrun_trains_alone() {
    let scratch = Scratch::new();
    for flags in ["", "--ranks 2"] {
        let train = scratch.train().with(flags);
        let variables = [("WORLD_SIZE", "2"), ("RANK", "0"), ("LOCAL_RANK", "0")];
        train.run_as(train.command().envs(variables)).failed(2, &["torchrun", "`mpirun -n 2`", "Kubernetes"]);
        assert!(!train.out().exists());
    }
}

#[test]
fn ranks_can_be_started_from_the_shell_of_a_slurm_step_with_several_tasks() {
    let scratch = Scratch::new();
    let train = scratch.train().with("--ranks 2");
    let variables = [("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PROCID", "0"), ("SLURM_PTY_PORT", "40405")];
    let run = train.run_as(train.command().envs(variables)).succeeded();
    assert!(run.log.contains("ranks: 2"), "{}", run.log);
}
