//! Who started this process, as its environment tells.

use std::env;
use std::path::PathBuf;

use crate::launch::{JOB_VARIABLE, RANK_VARIABLE};
use crate::{Error, Result};

/// The variables in which MPI launchers give a job's size. An `mpirun` inside a Slurm job inherits Slurm's, so
/// that comes last. `SLURM_NTASKS` would not do: a batch script has it too, and is no rank.
const MPI_VARIABLES: [&str; 4] =
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

pub(crate) enum Origin {
    /// Started by itself, or as the only task of an MPI launcher, such as the shell of `srun --pty`.
    Alone,
    /// Started by [`Job::launch`](crate::Job::launch).
    Launcher { board: PathBuf, rank: usize },
    /// One of `size` processes, as `variable` says.
    Mpi { variable: &'static str, size: usize },
}

fn number(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.trim().parse().ok()
}

impl Origin {
    pub fn detect() -> Result<Self> {
        if let Some(board) = env::var_os(JOB_VARIABLE) {
            let unset = || Error::Join(format!("{JOB_VARIABLE} is set, but not {RANK_VARIABLE}"));
            return Ok(Self::Launcher {
                board: board.into(),
                rank: number(RANK_VARIABLE).ok_or_else(unset)?,
            });
        }
        Ok(match MPI_VARIABLES.into_iter().find_map(|variable| Some((variable, number(variable)?))) {
            Some((variable, size @ 2..)) => Self::Mpi { variable, size },
            _ => Self::Alone,
        })
    }
}
