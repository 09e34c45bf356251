//! Ranks that share sequences, with NCCL carrying the exchanges.

use zero_simulator::Simulator;

use crate::rounding::{Uneven, assert_agree};
use crate::train::{on_gpus, on_one_rank};

#[test]
fn sequence_ranks_train_as_one_rank_does() {
    let uneven = Uneven::new();
    // Short, since the simulator is slow. Seven positions divide among neither two ranks nor four.
    let train = |flags| uneven.train(flags).with("--steps 2 --seq-len 8");
    let alone = on_one_rank(&train("--ranks 1"));
    for (seed, flags) in
        [(1, "--ranks 4 --sequence-ranks 2 --mlp-tile 3"), (2, "--ranks 4 --sequence-ranks 4 --pack")]
    {
        let train = train(flags).with("--transport nccl");
        assert_agree(
            &on_gpus(Simulator::new().seed(seed), &train, train.command()).succeeded(),
            &alone,
            flags,
        );
    }
}
