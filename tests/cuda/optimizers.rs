//! The optimizers besides AdamW, on the simulator.

use zero_simulator::Simulator;

use crate::support::*;
use crate::train::on_one_rank;

#[test]
fn sgd_and_lion_give_one_ranks_bits() {
    let scratch = Scratch::new();
    let data = scratch.data(&uneven_lines(4));
    for flags in [
        "--optimizer SGD",
        "--optimizer SGD --momentum 0.9 --weight-decay 0.1",
        "--optimizer Lion --lr-scheduler OneCycle --weight-decay 0.1",
    ] {
        let train = || {
            let train = scratch.train().set("--data", &data).with(flags);
            train.with("--lora 1 --lr 0.01 --batch-size 2 --micro-batch 1 --reduction ordered")
        };
        let on_gpus = train().with("--device cuda --ranks 2");
        let run = on_gpus.run_as(Simulator::new().apply(&mut on_gpus.command())).succeeded();
        run.assert_same_bits(&on_one_rank(&train()), flags);
    }
}

#[test]
fn muon_trains_a_llama_to_the_same_bits_on_any_ranks_and_threads() {
    let scratch = Scratch::new();
    let data = scratch.data(&uneven_lines(4));
    let train = |flags| {
        let train = scratch.train().set("--data", &data).with("--optimizer Muon --lr 0.001 --muon-lr 0.02");
        train.with("--batch-size 2 --micro-batch 1 --reduction ordered").with(flags)
    };
    // On the host too under the simulator, since a build with candle's CUDA back end needs a driver to start.
    for device in ["--device cpu", "--device cuda --lora 2"] {
        let [one, two] = ["--ranks 1", "--ranks 2"].map(|ranks| {
            let train = train(ranks).with(device);
            train.run_as(Simulator::new().apply(&mut train.command())).succeeded()
        });
        two.assert_same_bits(&one, device);
    }
}
