//! What needs no ranks.

use serde_json::Value;
use zero_partition::Result;
use zero_partition::stage::{Direction, Placement};
use zero_pipe::ScheduleKind::{GPipe, Interleaved, OneFOneB, ZeroBubble, ZeroBubbleV};
use zero_pipe::{Schedule, ScheduleKind, Split};

use crate::{field, recorded};

#[test]
fn passes_run_in_deepspeeds_order() -> Result<()> {
    for (key, build) in
        [("train", Schedule::training as fn(_, _, _) -> _), ("inference", Schedule::inference)]
    {
        for case in recorded("schedule.json", key) {
            let steps: Vec<Vec<Value>> = field(&case, "steps");
            let want = steps.iter().flatten().filter_map(|instruction| match instruction["name"].as_str() {
                Some("ForwardPass") => Some(Direction::Forward),
                Some("BackwardPass") => Some(Direction::Backward),
                _ => None,
            });
            let schedule = build(OneFOneB, field(&case, "stages"), field(&case, "micro_batches"))?;
            assert!(schedule.passes(field(&case, "stage_id")).map(|pass| pass.direction).eq(want), "{case}");
        }
    }
    Ok(())
}

#[test]
fn every_size_passes_the_check_with_the_known_bubble() -> Result<()> {
    for (stages, micro_batches) in (1..=6).flat_map(|stages| (1..=12).map(move |micro| (stages, micro))) {
        for (kind, chunks) in
            [(OneFOneB, 1), (GPipe, 1), (Interleaved(1), 1), (Interleaved(2), 2), (Interleaved(3), 3)]
        {
            Schedule::inference(kind, stages, micro_batches)?;
            let schedule = Schedule::training(kind, stages, micro_batches);
            if matches!(kind, Interleaved(_)) && micro_batches % stages != 0 {
                assert!(schedule.unwrap_err().to_string().contains(&format!("a multiple of {stages}")));
                continue;
            }
            let bubble = (stages - 1) as f64 / (chunks * micro_batches + stages - 1) as f64;
            assert_eq!(schedule?.idle_share(), bubble, "{kind:?} {stages} {micro_batches}");
        }
    }
    Ok(())
}

/// In passes of equal length, both wait `stages - 1` on each stage once the pipeline fills: a third of 1F1B's wait, and
/// a sixth, since a V's passes are half as long.
#[test]
fn zero_bubble_schedules_of_every_size_pass_the_check_within_1f1bs_memory() -> Result<()> {
    for (stages, micro_batches) in (1..=8).flat_map(|stages| (0..=18).map(move |micro| (stages, micro))) {
        let usual = Schedule::training(OneFOneB, stages, micro_batches)?.idle_share();
        for (kind, chunks, filled) in [(ZeroBubble, 1, stages), (ZeroBubbleV, 2, 2 * stages - 1)] {
            let case = format!("{kind:?} {stages} {micro_batches}");
            Schedule::inference(kind, stages, micro_batches)?;
            let schedule = Schedule::training(kind, stages, micro_batches)?;
            assert!(schedule.idle_share() <= usual, "{case}");
            if micro_batches >= filled {
                let bubble = (stages - 1) as f64 / (3 * chunks * micro_batches + stages - 1) as f64;
                assert_eq!(schedule.idle_share(), bubble, "{case}");
            }
            for stage in 0..stages {
                let mut held = 0;
                for pass in schedule.passes(stage) {
                    held += usize::from(pass.direction == Direction::Forward);
                    held -= usize::from(pass.direction == Direction::Weights);
                    assert!(held <= chunks * stages, "{case}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_table_of_stages_must_cover_the_chunks_and_the_stages() {
    for table in [vec![0], vec![0, 2], vec![1, 1], vec![0, 1, 0]] {
        let error = Placement::with_stages(vec![0, 1, 2], table).unwrap_err().to_string();
        assert!(error.contains("a stage to each of 2 chunks"), "{error}");
    }
}

/// The forward passes before a stage's first backward pass set its peak of activations. The interleaved
/// counts are Megatron-LM's warm-up, 2 (stages - stage - 1) + (chunks - 1) stages, and one more.
#[test]
fn forwards_run_no_further_ahead_than_needed() -> Result<()> {
    for (kind, want) in [(OneFOneB, [4, 3, 2, 1]), (GPipe, [8; 4]), (Interleaved(2), [11, 9, 7, 5])] {
        let schedule = Schedule::training(kind, 4, 8)?;
        let ahead =
            |stage| schedule.passes(stage).take_while(|pass| pass.direction == Direction::Forward).count();
        assert_eq!([0, 1, 2, 3].map(ahead), want, "{kind:?}");
    }
    Ok(())
}

#[test]
fn a_schedule_prints_as_a_timeline() -> Result<()> {
    let want = "stage 0 | F0 F1 .  .  B0--- F2 B1--- .  B2---\n\
                stage 1 | .  F0 B0--- F1 B1--- F2 B2--- .  .\n\
                idle 25.0%";
    assert_eq!(Schedule::training("1F1B".parse()?, 2, 3)?.to_string(), want);
    let split = "stage 0 | F0 F1 .  B0 W0 F2 B1 W1 B2 W2\n\
                 stage 1 | .  F0 B0 F1 B1 W0 F2 B2 W1 W2\n\
                 idle 10.0%";
    assert_eq!(Schedule::training("zero-bubble".parse()?, 2, 3)?.to_string(), split);
    assert_eq!("zero-bubble-v".parse::<ScheduleKind>()?, ZeroBubbleV);
    let chunked = "stage 0 | F0c0 F0c1 B0c1----- B0c0-----\nidle 0.0%";
    assert_eq!(Schedule::training(Interleaved(2), 1, 1)?.to_string(), chunked);
    assert_eq!("interleaved:3".parse::<ScheduleKind>()?, Interleaved(3));
    assert!("zigzag".parse::<ScheduleKind>().unwrap_err().to_string().contains("use 1f1b, gpipe"));
    assert!(Schedule::training(Interleaved(0), 2, 2).is_err() && Schedule::training(GPipe, 0, 2).is_err());
    Ok(())
}

#[test]
fn even_splits_are_deepspeeds() {
    for case in recorded("stages.json", "uniform") {
        let (units, parts) = (field(&case, "num_items"), field(&case, "num_parts"));
        let want = (parts <= units).then(|| field::<Vec<usize>>(&case, "bounds"));
        assert_eq!(Split::Even.bounds(&vec![1; units], parts).ok(), want, "{case}");
    }
}

#[test]
fn given_bounds_must_make_as_many_parts_as_asked() -> Result<()> {
    let split = Split::At(vec![0, 1, 4]);
    assert_eq!(split.bounds(&[1; 4], 2)?, [0, 1, 4]);
    assert!(split.bounds(&[1; 4], 3).unwrap_err().to_string().contains("3 parts need 4 bounds"));
    Ok(())
}

#[test]
fn the_parts_beside_the_heaviest_are_even() -> Result<()> {
    assert_eq!(Split::Parameters.bounds(&[9, 1, 1, 1, 1], 3)?, [0, 1, 3, 5]);
    Ok(())
}

fn heaviest(weights: &[usize], bounds: &[usize]) -> usize {
    bounds.windows(2).map(|part| weights[part[0]..part[1]].iter().sum()).max().unwrap()
}

/// By trying every cut.
fn lightest(weights: &[usize], parts: usize) -> usize {
    if parts == 1 {
        return weights.iter().sum();
    }
    let cut_at = |at| lightest(&weights[..at], 1).max(lightest(&weights[at..], parts - 1));
    (1..=weights.len() + 1 - parts).map(cut_at).min().unwrap()
}

#[test]
fn balanced_splits_minimise_the_heaviest_part() -> Result<()> {
    for case in recorded("stages.json", "balanced") {
        let (weights, parts): (Vec<usize>, usize) = (field(&case, "weights"), field(&case, "num_parts"));
        if parts <= weights.len() {
            let theirs = heaviest(&weights, &field::<Vec<usize>>(&case, "bounds"));
            assert!(heaviest(&weights, &Split::Parameters.bounds(&weights, parts)?) <= theirs, "{case}");
        }
    }
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let weights: Vec<_> = (0..rng.usize(1..10)).map(|_| rng.usize(..3) * rng.usize(..50)).collect();
        let parts = rng.usize(1..=weights.len());
        let bounds = Split::Parameters.bounds(&weights, parts)?;
        assert!(
            bounds.len() == parts + 1 && bounds.is_sorted_by(|a, b| a < b) && bounds[parts] == weights.len()
        );
        assert_eq!(heaviest(&weights, &bounds), lightest(&weights, parts), "{weights:?}");
    }
    Ok(())
}
