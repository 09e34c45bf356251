//! Which job a process joins, and the jobs that are refused.

use std::env;
use std::process::Command;

use zero_comm::{HostTransport, Job};

use crate::cluster::Running;
use crate::stage::{CASE, Start, TestJob, play, role, say, this_test};

/// Runs the calling test as one process, with the `variables` of a launcher.
fn with_variables(variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(this_test()).env(CASE, "").envs(variables.iter().copied());
    let (status, output) = Running::start(&mut command).finish();
    (status.code(), output)
}

#[test]
fn a_batch_script_or_a_lone_task_is_a_job_of_one() {
    if let Some((_, job)) = role() {
        play(job, |comm| {
            say(format!("launched: {}, ranks: {}", Job::is_launched(), comm.size()));
            Ok(())
        });
    }
    let (batch, lone) = ([("SLURM_NTASKS", "8"), ("SLURM_PROCID", "0")], [("SLURM_STEP_NUM_TASKS", "1")]);
    let shell = [("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PTY_PORT", "40405"), ("SLURM_PROCID", "0")];
    for variables in [&[][..], &batch, &lone, &shell] {
        let (status, output) = with_variables(variables);
        assert!(status == Some(0) && output.contains("launched: false, ranks: 1"), "{output}");
    }
}

#[test]
fn the_processes_of_torchrun_are_refused() {
    if let Some((_, job)) = role() {
        assert!(Job::is_launched());
        play(job, |_| Ok(()));
    }
    let (status, output) = with_variables(&[("WORLD_SIZE", "2"), ("RANK", "0"), ("LOCAL_RANK", "0")]);
    assert!(
        status == Some(2) && output.contains("`mpirun -n 2`") && output.contains("Kubernetes"),
        "{output}"
    );
}

#[test]
fn our_launcher_refuses_the_mpi_transport() {
    if let Some((_, job)) = role() {
        play(job.transport(HostTransport::Mpi), |_| Ok(()));
    }
    let (status, output) = TestJob::start(Start::Launcher(2), "").unwrap().finish();
    assert!(!status.success() && output.contains("start them with `mpirun -n N`"), "{output}");
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_says_how_to_rebuild() {
    if let Some((_, job)) = role() {
        assert!(Job::is_launched());
        play(job, |_| Ok(()));
    }
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "PMIX_RANK", "PMI_PORT"] {
        let (status, output) = with_variables(&[(variable, "4")]);
        assert!(status == Some(2) && output.contains("rebuild it with `--features mpi`"), "{output}");
    }
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use mpi::Threading;
    use mpi::topology::Color;
    use mpi::traits::{Communicator, CommunicatorCollectives};
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    use zero_comm::HostTransport::{Auto, Mpi, Shm};
    use zero_comm::conformance;

    use super::*;
    use crate::stage::succeeds;

    fn refused(start: Start, why: &str) {
        if let Some((status, output)) = TestJob::start(start, "").map(TestJob::finish) {
            assert!(status.code() == Some(2) && output.contains(why), "{output}");
        }
    }

    #[test]
    fn shared_memory_is_refused_across_hosts() {
        if let Some((_, job)) = role() {
            play(job.transport(Shm), |_| Ok(()));
        }
        succeeds(Start::Mpirun(2, Auto), "");
        refused(Start::Hosts(&[2, 1], Auto), "rank 2 is on another machine");
    }

    #[test]
    fn ranks_must_ask_for_one_transport() {
        if let Some((_, job)) = role() {
            play(
                job.transport(if env::var("OMPI_COMM_WORLD_RANK").unwrap() == "0" { Auto } else { Mpi }),
                |_| Ok(()),
            );
        }
        refused(Start::Mpirun(2, Auto), "rank 1 asks for another transport");
    }

    /// As when the launcher is of another MPI, and each process finds itself alone.
    #[test]
    fn a_world_of_another_size_than_the_launcher_says_is_refused() {
        if let Some((_, job)) = role() {
            if env::var_os("PMI_SIZE").is_none() {
                let mut again = Command::new(env::current_exe().unwrap());
                again.args(this_test()).env_remove("OMPI_COMM_WORLD_SIZE").env("PMI_SIZE", "4");
                panic!("{}", std::os::unix::process::CommandExt::exec(&mut again));
            }
            play(job, |_| Ok(()));
        }
        refused(Start::Mpirun(1, Auto), "PMI_SIZE says 4 ranks, but MPI sees 1");
    }

    /// As under `prterun`.
    #[test]
    fn a_launcher_that_gives_no_size_is_joined_unless_mpi_finds_no_peer() {
        if let Some((_, job)) = role() {
            if env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
                let mut again = Command::new(env::current_exe().unwrap());
                again.args(this_test()).env_remove("OMPI_COMM_WORLD_SIZE");
                panic!("{}", std::os::unix::process::CommandExt::exec(&mut again));
            }
            play(job, |comm| comm.exchange("all", &[]).map(|all| assert_eq!(all.len(), 2)));
        }
        succeeds(Start::Mpirun(2, Auto), "");
        // This is what rank 0 sees under the launcher of another MPI.
        refused(
            Start::Mpirun(1, Auto),
            "PMIX_RANK says that this is one of a launcher's ranks, but MPI sees 1",
        );
    }

    #[test]
    fn finalising_mpi_closes_an_adopted_job_first() {
        if let Some((case, job)) = role() {
            let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
            let world = universe.world();
            let comm = job.adopt(&world).unwrap();
            let shard = comm.alloc_shards(&[(zero_device::DType::F32, 1 << 20)]).unwrap().remove(0);
            // The communication thread is then busy inside MPI.
            drop(comm.all_gather("unfinished", &[&shard]).unwrap());
            let kept = (case == "all" || comm.rank() == 0).then_some(comm);
            drop(universe);
            let threads = || std::fs::read_dir("/proc/self/task").unwrap().flatten();
            let name = |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm")).ok();
            while threads().filter_map(name).any(|name| name.trim() == "zero-mpi") {
                std::thread::yield_now();
            }
            let late = kept.iter().map(|comm| comm.barrier("late")).chain([job.adopt(&world).map(drop)]);
            return late.for_each(|late| assert!(late.unwrap_err().to_string().contains("finalised")));
        }
        ["all", "one"].into_iter().for_each(|case| succeeds(Start::Mpirun(3, Mpi), case));
    }

    #[test]
    fn a_rank_has_the_cores_that_it_is_bound_to_and_shares_the_others() {
        let cores = std::thread::available_parallelism().unwrap().get();
        if let Some((case, job)) = role() {
            let allowed = sched_getaffinity(None).unwrap();
            let rank: usize = env::var("OMPI_COMM_WORLD_RANK").unwrap().parse().unwrap();
            // The first rank keeps one core for itself, and the second has all the others.
            let mut bound = CpuSet::new();
            let all = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).enumerate();
            all.filter(|(at, _)| case != "bound" || rank == (*at).min(1))
                .for_each(|(_, core)| bound.set(core));
            sched_setaffinity(None, &bound).unwrap();
            play(job, |comm| {
                let wanted = if case == "bound" { cores.min(bound.count() as usize) } else { cores / 2 };
                assert_eq!(comm.split("alone", rank)?.cores(), wanted);
                Ok(())
            });
        }
        if cores > 1 {
            ["bound", "free"].into_iter().for_each(|case| succeeds(Start::Mpirun(2, Auto), case));
        }
    }

    #[test]
    fn a_process_can_join_on_each_transport() {
        if let Some((_, job)) = role() {
            let plain = job.clone().transport(Mpi).join().unwrap();
            play(job, |comm| conformance::check(comm, 1).and_then(|()| conformance::check(&plain, 2)));
        }
        succeeds(Start::Mpirun(2, Auto), "");
    }

    #[test]
    fn a_program_hands_over_its_own_communicator() {
        if let Some((_, job)) = role() {
            let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
            let world = universe.world();
            let part = world.split_by_color(Color::with_value(world.rank().min(1))).unwrap();
            let comm = job.adopt(&part).unwrap();
            assert_eq!((comm.rank(), comm.size()), (part.rank() as usize, part.size() as usize));
            part.barrier();
            conformance::check(&comm, 3).unwrap();
            let whole = job.join().unwrap();
            assert_eq!(whole.exchange("all", &[]).unwrap().len(), 4);
            return;
        }
        succeeds(Start::Mpirun(4, Mpi), "");
        succeeds(Start::Hosts(&[2, 2], Auto), "");
    }

    #[test]
    fn a_panic_in_an_adopted_job_does_not_hang_its_finalising() {
        if let Some((_, job)) = role() {
            let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
            let comm = job.adopt(&universe.world()).unwrap();
            assert_ne!(comm.rank(), 1, "planted");
            return say(comm.barrier("all").unwrap_err());
        }
        let (status, output) = TestJob::start(Start::Mpirun(3, Mpi), "").unwrap().finish();
        assert!(!status.success() && output.matches("ended by rank 1: it panicked").count() == 2, "{output}");
    }

    #[test]
    fn mpi_without_threads_is_refused() {
        if role().is_some() {
            let universe = mpi::initialize().unwrap();
            let error = Job::new().adopt(&universe.world()).unwrap_err().to_string();
            return assert!(error.contains("Threading::Multiple"), "{error}");
        }
        succeeds(Start::Mpirun(2, Auto), "");
    }
}
