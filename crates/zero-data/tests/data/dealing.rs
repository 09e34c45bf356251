//! The order of samples, and each rank's share.

use serde_json::{Value, json};
use zero_data::{Dataset, Dealer, Error, Loader};

use crate::support::*;

/// Samples whose second token is their index.
fn numbered(model: &Model, count: usize) -> Dataset {
    model.open(&(0..count).map(|index| json!({"input_ids": [0, index]})).collect()).unwrap()
}

#[test]
fn micro_batches_go_to_the_ranks_in_turn_until_they_run_out() {
    let mut dealer = Dealer::new(9, 8, 2, None);
    assert_eq!([dealer.deal(1, 0, 2), dealer.deal(1, 1, 2)], [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]);
    assert_eq!([dealer.deal(2, 0, 2), dealer.deal(2, 1, 2)], [vec![vec![8]], vec![]]);
    assert_eq!(dealer.deal(3, 0, 2), [[0, 1], [4, 5]]);
}

#[test]
fn any_number_of_ranks_gets_the_same_micro_batches() {
    let mut dealer = Dealer::new(23, 7, 2, Some(3));
    for (step, ranks) in (1..9).flat_map(|step| (2..7).map(move |ranks| (step, ranks))) {
        let shares: Vec<_> = (0..ranks).map(|rank| dealer.deal(step, rank, ranks)).collect();
        let in_turn = (0..shares.concat().len()).map(|at| shares[at % ranks][at / ranks].clone());
        assert_eq!(Vec::from_iter(in_turn), dealer.deal(step, 0, 1));
    }
}

/// Saved runs go on in this order.
#[test]
fn each_epoch_and_seed_has_its_own_fixed_order() {
    let epoch = |seed, step| Dealer::new(8, 8, 8, Some(seed)).deal(step, 0, 1).concat();
    assert_eq!(
        [epoch(0, 1), epoch(0, 2), epoch(1, 1)],
        [[6, 3, 7, 5, 0, 2, 1, 4], [5, 2, 6, 7, 0, 4, 1, 3], [2, 5, 3, 7, 6, 1, 4, 0]]
    );
}

#[test]
fn the_loader_gives_each_step_what_was_dealt_and_an_error_in_its_place() {
    let model = Model::new(Value::Null);
    let (data, mut dealer) = (numbered(&model, 9), Dealer::new(9, 4, 1, Some(0)));
    let loaded: Vec<_> = Loader::start(&data, &dealer, 1, 3, 2..=7).unwrap().map(Result::unwrap).collect();
    let read = |batch: Vec<usize>| Vec::from_iter(batch.into_iter().map(|index| data.sample(index).unwrap()));
    let dealt = (2..=7).map(|step| Vec::from_iter(dealer.deal(step, 1, 3).into_iter().map(read)));
    assert!(loaded == Vec::from_iter(dealt) && loaded[1].is_empty());

    let text = std::fs::read_to_string(model.path().join("data.jsonl")).unwrap();
    model.file("data.jsonl", text.replace('5', "6"));
    let mut loader = Loader::start(&data, &Dealer::new(9, 4, 1, None), 0, 1, 1..=u64::MAX).unwrap();
    assert!(matches!([loader.next(), loader.next()], [Some(Ok(_)), Some(Err(Error::Changed(_)))]));
}

#[test]
fn a_held_out_fraction_is_apart_from_the_rest() {
    let model = Model::new(Value::Null);
    let indices = |data: Dataset| Vec::from_iter(samples(&data).iter().map(|sample| sample.ids()[1]));
    for (fraction, count) in [(0.25, 10), (0.001, 1)] {
        let (kept, held) = numbered(&model, 40).hold_out(fraction).unwrap();
        let (kept, held) = (indices(kept), indices(held));
        assert!(held.len() == count && held.is_sorted() && held != Vec::from_iter(0..count as u32));
        assert_eq!(kept, Vec::from_iter((0..40).filter(|index| !held.contains(index))));
    }
    for (count, fraction) in [(1, 0.5), (40, 0.999), (40, 0.0), (40, f64::NAN)] {
        assert!(numbered(&model, count).hold_out(fraction).is_err(), "{fraction} of {count}");
    }
}
