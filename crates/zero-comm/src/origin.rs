//! Who started this process, as its environment tells.
//!
//! Launchers run inside each other, and each inherits the variables of the one around it. So the innermost is looked
//! for first: ours, then PyTorch's, then an MPI's, then Slurm's.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs, process};

use crate::{Error, Result};

/// The path of the job's shared file.
pub(crate) const JOB_VARIABLE: &str = "ZERO_JOB";
/// The process's rank.
pub(crate) const RANK_VARIABLE: &str = "ZERO_RANK";

/// `SLURM_NTASKS` would not do: a batch script has it too, and is no rank.
const SLURM_TASKS: &str = "SLURM_STEP_NUM_TASKS";

#[derive(Debug, PartialEq)]
pub(crate) enum Origin {
    /// Started by itself, as the only task of a launcher, or from the shell of `srun --pty`.
    Alone,
    /// Started by [`Job::launch`](crate::Job::launch).
    Launcher { control: PathBuf, rank: usize },
    /// Started by a launcher that MPI may be able to reach.
    Mpi(Launched),
}

/// What a launcher's variable says of the job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Launched {
    Size(&'static str, usize),
    /// Some give only a rank, or the ranks of one machine.
    AtLeast(&'static str, usize),
}

impl Launched {
    /// An MPI that cannot reach the launcher makes each process a world of one. So where the launcher gives no
    /// size, such a world proves nothing, even to rank 0.
    #[cfg(feature = "mpi")]
    pub fn check(self, ranks: usize) -> Result<()> {
        match self {
            Self::Size(_, size) if ranks == size => Ok(()),
            Self::AtLeast(_, least) if ranks >= least.max(2) => Ok(()),
            _ => Err(self.refusal(&format!(
                "MPI sees {ranks}; use the mpirun of the MPI that this program was built with, or give srun a \
                 matching `--mpi`, such as `--mpi=pmix`"
            ))),
        }
    }

    /// The error for a job that cannot be joined, given `why` and its remedy.
    pub fn refusal(self, why: &str) -> Error {
        Error::Join(match self {
            Self::Size(variable, size) => format!("{variable} says {size} ranks, but {why}"),
            Self::AtLeast(variable, 1) => format!(
                "{variable} says that this is one of a launcher's ranks, but {why}; if it is the only one, start it \
                 without the launcher"
            ),
            Self::AtLeast(variable, least) => format!("{variable} says {least} or more ranks, but {why}"),
        })
    }
}

/// Looks up a variable.
struct Environment<F>(F);

impl<F: Fn(&str) -> Option<OsString>> Environment<F> {
    fn has(&self, variable: &str) -> bool {
        self.0(variable).is_some()
    }

    fn number(&self, variable: &str) -> Option<usize> {
        self.0(variable)?.to_str()?.trim().parse().ok()
    }

    fn size(&self, variable: &'static str) -> Option<Launched> {
        self.number(variable).map(|size| Launched::Size(variable, size))
    }

    /// Whether this process was started from the shell of `srun --pty`. That shell is the step's first task, and
    /// its other tasks run no copy of what is typed there.
    fn is_in_slurm_shell(&self) -> bool {
        // An `srun` that is typed there passes the port on, but its tasks read from pipes.
        let is_shell = |task: usize| {
            let input = fs::read_link(format!("/proc/{task}/fd/0"));
            task != process::id() as usize && input.ok().is_none_or(|input| input.starts_with("/dev/pts"))
        };
        self.has("SLURM_PTY_PORT")
            && self.number("SLURM_PROCID").is_none_or(|task| task == 0)
            && self.number("SLURM_TASK_PID").is_none_or(is_shell)
    }

    /// `prterun` and `mpiexec -pmi-port` give a process its rank, and leave the size for MPI to ask.
    fn rank_alone(&self) -> Option<Launched> {
        let namespace = self.0("PMIX_NAMESPACE");
        let is_slurms =
            self.has(SLURM_TASKS) && namespace.is_none_or(|name| name.to_string_lossy().starts_with("slurm"));
        let variable = match (self.has("PMI_PORT"), self.has("PMIX_RANK")) {
            (true, _) => "PMI_PORT",
            (_, true) if !is_slurms => "PMIX_RANK",
            _ => return None,
        };
        let ranks = ["PMI_ID", "PMIX_RANK"].map(|rank| self.number(rank).map(|rank| rank.saturating_add(1)));
        let least = ranks.into_iter().chain([self.number("MPI_LOCALNRANKS")]).flatten().max();
        Some(Launched::AtLeast(variable, least.unwrap_or(1).max(1)))
    }

    fn mpi_launcher(&self) -> Option<Launched> {
        let in_shell = self.is_in_slurm_shell();
        // Slurm's PMI-2 sets the size too. Only MPICH's own launcher sets the other variable.
        let pmi = self.size("PMI_SIZE").filter(|_| !in_shell || self.has("MPI_LOCALNRANKS"));
        (self.size("OMPI_COMM_WORLD_SIZE").or(pmi).or(self.size("MV2_COMM_WORLD_SIZE")))
            .or(self.rank_alone())
            .or(self.size(SLURM_TASKS).filter(|_| !in_shell))
            .filter(|launched| !matches!(launched, Launched::Size(_, ..=1)))
    }

    fn origin(&self) -> Result<Origin> {
        if let Some(control) = self.0(JOB_VARIABLE) {
            let unset = || Error::Join(format!("{JOB_VARIABLE} is set, but not {RANK_VARIABLE}"));
            let rank = self.number(RANK_VARIABLE).ok_or_else(unset)?;
            return Ok(Origin::Launcher { control: control.into(), rank });
        }
        // torchrun and deepspeed set both. A pod or a job script may set the size alone, around an `mpirun`.
        let (world, by_torch) = (self.number("WORLD_SIZE").filter(|&size| size > 1), self.has("LOCAL_RANK"));
        match (self.mpi_launcher(), world) {
            (None, None) => Ok(Origin::Alone),
            (Some(Launched::Size(_, size)), Some(world)) if by_torch && size != world => Err(foreign(world)),
            (Some(Launched::AtLeast(..)), Some(world)) if by_torch => {
                Ok(Origin::Mpi(Launched::Size("WORLD_SIZE", world)))
            }
            (Some(launched), _) => Ok(Origin::Mpi(launched)),
            (None, Some(world)) => Err(foreign(world)),
        }
    }
}

fn foreign(size: usize) -> Error {
    Error::Join(format!(
        "WORLD_SIZE says that torchrun, deepspeed or a PyTorchJob started {size} processes, which MPI cannot \
         connect, so each would train alone; start them with `mpirun -n {size}` or `srun` instead (on Kubernetes, \
         as an MPIJob), or on one machine unset WORLD_SIZE and start one process that launches the ranks \
         (`--ranks {size}`, or `Job::launch`)"
    ))
}

impl Origin {
    /// # Errors
    /// Under a launcher whose processes cannot reach each other.
    pub fn detect() -> Result<Self> {
        Environment(|variable: &str| env::var_os(variable)).origin()
    }
}

#[cfg(test)]
mod tests {
    use super::Launched::{AtLeast, Size};
    use super::*;

    fn origin(variables: &str) -> Result<Origin> {
        let value = |name: &str| {
            variables.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        };
        Environment(|name: &str| value(name).map(OsString::from)).origin()
    }

    #[test]
    fn the_innermost_launcher_decides() {
        let shell = "SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=40405 SLURM_PROCID=0";
        let cases = [
            ("WORLD_SIZE=1 LOCAL_RANK=0".into(), None),
            ("SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0".into(), None),
            ("OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 SLURM_STEP_NUM_TASKS=2".into(), None),
            (shell.into(), None),
            (format!("{shell} PMI_SIZE=4"), None),
            (format!("{shell} PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0"), None),
            (format!("{shell} SLURM_TASK_PID={}", process::id()), Some(Size(SLURM_TASKS, 4))),
            (shell.replace("PROCID=0", "PROCID=1"), Some(Size(SLURM_TASKS, 4))),
            (format!("{shell} OMPI_COMM_WORLD_SIZE=2"), Some(Size("OMPI_COMM_WORLD_SIZE", 2))),
            (format!("{shell} PMI_SIZE=2 MPI_LOCALNRANKS=2"), Some(Size("PMI_SIZE", 2))),
            (format!("{shell} PMIX_RANK=2 PMIX_NAMESPACE=prterun-a-7@1"), Some(AtLeast("PMIX_RANK", 3))),
            ("PMIX_RANK=0".into(), Some(AtLeast("PMIX_RANK", 1))),
            ("PMI_PORT=a:1 PMI_ID=0 MPI_LOCALNRANKS=2".into(), Some(AtLeast("PMI_PORT", 2))),
            ("PMI_PORT=a:1 PMI_ID=5 MPI_LOCALNRANKS=2".into(), Some(AtLeast("PMI_PORT", 6))),
            ("SLURM_STEP_NUM_TASKS=8 WORLD_SIZE=8 LOCAL_RANK=1".into(), Some(Size(SLURM_TASKS, 8))),
            ("PMI_SIZE=8 WORLD_SIZE=2".into(), Some(Size("PMI_SIZE", 8))),
            ("PMIX_RANK=0 WORLD_SIZE=8 LOCAL_RANK=0".into(), Some(Size("WORLD_SIZE", 8))),
        ];
        for (variables, launched) in cases {
            assert_eq!(
                origin(&variables).unwrap(),
                launched.map_or(Origin::Alone, Origin::Mpi),
                "{variables}"
            );
        }
    }

    #[test]
    fn processes_that_mpi_cannot_connect_are_refused() {
        for around in ["", "LOCAL_RANK=0 SLURM_STEP_NUM_TASKS=1", "LOCAL_RANK=0 SLURM_STEP_NUM_TASKS=2"] {
            let error = origin(&format!("WORLD_SIZE=16 {around}")).unwrap_err().to_string();
            assert!(error.contains("`mpirun -n 16`") && error.contains("Kubernetes"), "{error}");
        }
    }
}
