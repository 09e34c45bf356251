//! The conformance suite, however a job is started.

use zero_comm::HostTransport::{Auto, Mpi};
use zero_comm::{Reduction, conformance};

use crate::stage::{Start, play, role, succeeds};

/// The case is the ranks on each machine.
fn conform(starts: impl IntoIterator<Item = Start>, largest_message: usize) {
    if let Some((case, job)) = role() {
        play(job.largest_message(largest_message), |comm| {
            let hosts = case.split(' ').map(|ranks| ranks.parse::<usize>().unwrap());
            let places: Vec<_> = hosts.flat_map(|ranks| (0..ranks).map(move |rank| (rank, ranks))).collect();
            assert_eq!(
                (comm.size(), (comm.local_rank(), comm.local_size())),
                (places.len(), places[comm.rank()])
            );
            assert_eq!(comm.default_reduction() == Reduction::Local, case.contains(' '));
            conformance::check(comm, 10 + comm.size() as u64)
        });
    }
    for start in starts {
        let case = match start {
            Start::Launcher(ranks) | Start::Mpirun(ranks, _) => ranks.to_string(),
            Start::Hosts(hosts, _) => hosts.iter().map(usize::to_string).collect::<Vec<_>>().join(" "),
        };
        succeeds(start, &case);
    }
}

#[test]
fn one_machine_conforms_on_one_to_five_ranks() {
    conform(
        (1..=5).flat_map(|ranks| {
            [Start::Launcher(ranks), Start::Mpirun(ranks, Auto), Start::Mpirun(ranks, Mpi)]
        }),
        1 << 30,
    );
}

#[test]
#[cfg(feature = "mpi")]
fn several_hosts_conform() {
    let layouts: [&[usize]; 5] = [&[1, 1], &[1, 2], &[2, 2], &[3, 2], &[2, 1, 2]];
    conform(
        layouts.map(|hosts| Start::Hosts(hosts, Auto)).into_iter().chain([Start::Hosts(&[2, 2], Mpi)]),
        1 << 30,
    );
}

/// Each rank of plain MPI counts as a machine, and more than eight need a second round.
#[test]
#[cfg(feature = "mpi")]
fn data_that_is_forwarded_conforms() {
    conform([Start::Mpirun(10, Mpi)], 1 << 30);
}

#[test]
#[cfg(feature = "mpi")]
fn messages_longer_than_mpi_can_count_go_in_pieces() {
    conform([Start::Mpirun(3, Mpi), Start::Hosts(&[2, 1], Auto)], 1001);
}
