//! The order of samples, and each rank's share.

use serde_json::{Value, json};
use zero_data::{Dataset, Dealer, Encoder, Error, Loader, Options, Packing, Size};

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

#[test]
fn rows_that_were_packed_in_advance_keep_their_documents() {
    let model = Model::new(Value::Null);
    let (ids, padded, mask) = ([1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 6, 0], [0, 1, 1, 1, 1, 1, 1, 0]);
    let rows = json!([
        {"input_ids": ids, "position_ids": [0, 1, 0, 0, 1, 2]},
        {"input_ids": ids, "seq_lengths": [2, 1, 3]},
        {"input_ids": ids, "seq_lens": [2, 0, 1, 3], "position_ids": [0, 1, 0, 0, 1, 2]},
        {"input_ids": ids, "cu_seqlens": [0, 2, 3, 6]},
        {"input_ids": padded, "attention_mask": mask, "position_ids": [1, 0, 1, 0, 0, 1, 2, 1]},
        {"input_ids": padded, "attention_mask": mask, "seq_lengths": [2, 1, 3]},
        {"input_ids": padded, "attention_mask": mask, "seq_lengths": [1, 2, 1, 4]},
    ]);
    for sample in samples(&model.open(&rows).unwrap()) {
        assert_eq!(Vec::from_iter(sample.documents()), [2, 1, 3]);
        assert_eq!((sample.labels(), sample.predictions()), (&[1, 2, -100, -100, 5, 6][..], 3));
    }
    let cut =
        Dataset::open(&[model.path().join("data.jsonl")], &Options::new(), &Encoder::new(model.path(), 9, 3));
    assert_eq!(Vec::from_iter(cut.unwrap().sample(0).unwrap().documents()), [2, 1]);
}

const ROW: usize = 256;

fn cost(len: usize) -> u64 {
    (len * (400 + len)) as u64
}

/// Mostly short, with a long tail that reaches a whole row.
fn uneven(seed: u64, count: usize) -> (Vec<usize>, Packing) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut length = || (4.0 * 90_f64.powf(rng.f64().midpoint(rng.f64()))) as usize;
    let lengths: Vec<_> = (0..count).map(|_| length().min(ROW)).collect();
    let data = Model::new(Value::Null);
    let data = data.open(&lengths.iter().map(|&len| json!({"input_ids": vec![1; len]})).collect()).unwrap();
    (lengths, Packing::new(samples(&data).iter().map(|sample| Size::of(sample, cost)).collect(), ROW))
}

fn sorted(mut samples: Vec<usize>) -> Vec<usize> {
    samples.sort_unstable();
    samples
}

#[test]
fn packed_rows_hold_the_steps_samples_and_give_ranks_the_same_work() {
    for (seed, ranks) in (1..=8).map(|ranks| (ranks as u64, ranks)) {
        let (lengths, packing) = uneven(seed, 16 * ranks * 3 + 1);
        let mut plain = Dealer::new(lengths.len(), 16 * ranks, 8, Some(seed));
        let mut packed = plain.clone().packed(packing).unwrap();
        for step in 1..=5 {
            let shares: Vec<_> = (0..ranks).map(|rank| packed.deal(step, rank, ranks)).collect();
            let tokens = |row: &Vec<usize>| row.iter().map(|&sample| lengths[sample]).sum::<usize>();
            assert_eq!(sorted(shares.concat().concat()), sorted(plain.deal(step, 0, 1).concat()));
            assert!(shares.iter().flatten().all(|row| (1..=ROW).contains(&tokens(row))));
            // The epoch's last step has one sample.
            if step != 4 {
                let work =
                    |rows: &Vec<Vec<usize>>| rows.concat().iter().map(|&at| cost(lengths[at])).sum::<u64>();
                let work = shares.iter().map(work);
                let (least, most) = (work.clone().min().unwrap(), work.max().unwrap());
                assert!(most * 100 <= least * 102, "{ranks} ranks, step {step}: {least} to {most}");
                let fullest = shares.iter().map(|rows| rows.iter().map(tokens).sum::<usize>()).max().unwrap();
                assert!(shares.iter().all(|rows| rows.len() == shares[0].len()));
                assert!(shares[0].len() <= fullest.div_ceil(ROW) + 1);
            }
        }
    }
}

#[test]
fn samples_above_a_limit_have_rows_of_their_own() {
    let (lengths, packing) = uneven(1, 60);
    let mut dealer = Dealer::new(60, 60, 1, None).packed(packing.alone_above(Some(50))).unwrap();
    for ranks in 1..=3 {
        let rows: Vec<_> = (0..ranks).flat_map(|rank| dealer.deal(1, rank, ranks)).collect();
        let (long, short): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| row.iter().any(|&at| lengths[at] > 50));
        assert!(long.len() > ranks && long.iter().all(|row| row.len() == 1));
        assert!(short.iter().any(|row| row.len() > 1) && sorted(rows.concat()) == Vec::from_iter(0..60));
    }
}

#[test]
fn steps_by_tokens_are_full_and_every_epoch_has_each_sample_once() {
    let ((lengths, packing), limit) = (uneven(0, 200), 700);
    let dealer = Dealer::new(200, 1, 1, Some(4));
    let mut packed = dealer.clone().packed(packing.clone().batch_tokens(limit).pipeline(2, 3)).unwrap();
    let (steps, fresh) = (packed.steps_per_epoch(), packed.clone());
    let epochs = [0, 1, 2].map(|epoch| {
        let step = |step| {
            sorted((0..3).flat_map(|rank| packed.deal(epoch * steps + step, rank, 3)).flatten().collect())
        };
        Vec::from_iter((1..=steps).map(step))
    });
    for epoch in &epochs {
        assert_eq!(sorted(epoch.concat()), Vec::from_iter(0..200));
        let tokens = epoch.iter().map(|step| step.iter().map(|&sample| lengths[sample]).sum::<usize>());
        assert!(tokens.clone().all(|tokens| tokens <= limit));
        assert!(tokens.filter(|tokens| tokens + ROW <= limit).count() <= 1);
    }
    assert!(epochs[1].iter().filter(|step| epochs[0].contains(step)).count() < epochs[0].len() / 2);
    // A resumed run starts anywhere, on any ranks.
    let rows = fresh.clone().deal(2 * steps + 3, 0, 1);
    assert!(rows.len() >= 4 && sorted(rows.concat()) == epochs[2][2]);

    let refusal = dealer.packed(packing.batch_tokens(20)).unwrap_err().to_string();
    assert!(refusal.contains("a step of 20 tokens cannot hold the longest sample"), "{refusal}");
}
