//! Ranks that share sequences, with MPI carrying the exchanges.

use crate::cluster::{Running, mpirun};
use crate::rounding::{Uneven, assert_agree};
use crate::support::Run;

#[test]
fn sequence_ranks_train_as_one_rank_does() {
    let (uneven, files) = (Uneven::new(), tempfile::tempdir().unwrap());
    let alone = uneven.train("--ranks 1").succeeds();
    for flags in ["--sequence-ranks 2 --pack", "--sequence-ranks 4"] {
        let train = uneven.train(flags).with("--transport mpi");
        let (zero, mut mpirun) = (train.command(), mpirun(4, files.path()));
        mpirun.envs(zero.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let (status, log) = Running::start(mpirun.arg(zero.get_program()).args(zero.get_args())).finish();
        assert_agree(&Run { out: train.out(), status: status.code(), log }.succeeded(), &alone, flags);
    }
}
