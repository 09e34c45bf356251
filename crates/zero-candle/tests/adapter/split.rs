//! The split backward pass, weights that are frozen on the way, and ops of the user's own.

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use zero_candle::ops::{self, Lora};
use zero_candle::{Chain, Context};
use zero_partition::testing::{check_model, on_ranks};
use zero_partition::{Content, MicroBatch, Model, Setup, Trainer};
use zero_pipe::{Pipeline, ScheduleKind, Stages};

use crate::twins::{CPU, RANDOM, config, read, tokens, values};

/// Weights that our ops use once or several times, that candle's ops use too, and that are an op's input.
fn chain(dtype: DType) -> Result<Chain> {
    let mut chain = Chain::new(dtype, CPU);
    chain.unit("embedding", |vb| {
        let table = vb.root().get_with_hints((7, 4), "table", RANDOM)?;
        Ok(move |x: &[Tensor], _: &Context| Ok(vec![ops::embedding(&table, &x[0])?]))
    })?;
    chain.unit("ours", |vb| {
        let (weight, bias) =
            (vb.get_with_hints((4, 4), "weight", RANDOM)?, vb.get_with_hints(4, "bias", RANDOM)?);
        let fp32 = vb.to_dtype(DType::F32);
        let (a, b) = (fp32.get_with_hints((2, 4), "a", RANDOM)?, fp32.get_with_hints((4, 2), "b", RANDOM)?);
        Ok(move |x: &[Tensor], context: &Context| {
            let lora = Lora::new(&a, &b, 2.0).dropout(0.2, context.seed());
            let once =
                |x: &Tensor| ops::gelu(&ops::linear(x, &weight, Some(&bias), Some(lora))?, ops::Gelu::Tanh);
            Ok(vec![once(&once(&once(&x[0])?)?)?])
        })
    })?;
    chain.unit("mixed", |vb| {
        let (weight, queries) =
            (vb.get_with_hints((4, 4), "weight", RANDOM)?, vb.get_with_hints((6, 4), "queries", RANDOM)?);
        Ok(move |x: &[Tensor], _: &Context| {
            let first = ops::linear(&x[0].matmul(&weight)?.tanh()?, &weight, None, None)?;
            let from_a_weight = ops::linear(&queries.narrow(0, 1, 5)?, &weight, None, None)?;
            let by_the_input = ops::linear(&first, &x[0], None, None)?.narrow(1, 0, 4)?;
            Ok(vec![ops::linear(&(from_a_weight + by_the_input)?.tanh()?, &weight, None, None)?])
        })
    })?;
    chain.unit("head", |vb| {
        let table = vb.root().get_with_hints((7, 4), "table", RANDOM)?;
        Ok(move |x: &[Tensor], context: &Context| {
            Ok(vec![ops::cross_entropy(&x[0], &table, &context.labels()[0], context.records())?])
        })
    })?;
    Ok(chain)
}

fn batch(index: usize) -> MicroBatch<Tensor> {
    MicroBatch::new(5.0).input("ids", tokens(index, 5, 7)).label(tokens(10 + index, 5, 7))
}

#[test]
fn a_split_backward_pass_has_the_bits_of_a_whole_one() -> Result<()> {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        check_model(|| chain(dtype), |index| Ok(batch(index)))?;
    }
    Ok(ops::with_portable(|| check_model(|| chain(DType::F32), |index| Ok(batch(index))))?)
}

/// The master weights after each of three steps, in the second of which `frozen` are.
fn train(stages: Stages, ranks: usize, frozen: &[&str]) -> Result<Vec<BTreeMap<String, Vec<f32>>>> {
    let mut results = on_ranks(ranks, |comm| {
        let mut pipeline = Pipeline::new(Setup::new(&comm, &config()), chain(DType::BF16)?, stages.clone())?;
        let ids: Vec<_> = frozen.iter().map(|name| pipeline.partition().find(name).unwrap()).collect();
        let step = |step| {
            pipeline.engine_mut().with_partition(|partition| partition.set_trainable(&ids, step != 1))?;
            let topology = pipeline.partition().topology();
            let mine: Vec<_> = (topology.data_rank()..4).step_by(topology.data_ranks()).map(batch).collect();
            pipeline.train_batch(&mine)?;
            let weights = read(pipeline.partition(), Content::Master)?;
            Ok(weights.into_iter().map(|(name, weight)| (name, values(&weight))).collect())
        };
        (0..3).map(step).collect::<Result<Vec<_>>>()
    })?;
    Ok(results.remove(0))
}

#[test]
fn weights_freeze_and_thaw_with_the_same_bits_under_a_zero_bubble_schedule() -> Result<()> {
    assert!(chain(DType::F32)?.splits_backward());
    let frozen = ["table", "ours.weight", "ours.b", "mixed.weight"];
    let (whole, never_frozen) = (train(Stages::new(1), 1, &frozen)?, train(Stages::new(1), 1, &[])?);
    for name in whole[0].keys() {
        assert_eq!(whole[1][name] == whole[0][name], frozen.contains(&name.as_str()), "{name}");
        assert_ne!(whole[2][name], whole[1][name], "{name}");
        // The gradients of the others pass through the frozen ones as before.
        assert_eq!(whole[1][name] == never_frozen[1][name], !frozen.contains(&name.as_str()), "{name}");
    }
    for schedule in [ScheduleKind::ZeroBubble, ScheduleKind::ZeroBubbleV] {
        assert_eq!(train(Stages::new(2).schedule(schedule), 4, &frozen)?, whole);
    }
    Ok(())
}

#[test]
fn a_custom_op_may_return_what_it_was_given() -> Result<()> {
    let (x, y) = (Var::new(&[1f32, 2.0], CPU)?, Var::new(&[3f32, 4.0], CPU)?);
    let first = ops::custom_op(
        "first",
        [&x, &y],
        |[x, _]| Ok(x.clone()),
        |[x, _], _, _, _| Ok([Some(x.clone()), Some(x.clone())]),
    )?;
    let gradients = ops::backward(&first)?;
    x.set(&y)?;
    for tensor in [&first, gradients.get(&x).unwrap(), gradients.get(&y).unwrap()] {
        assert_eq!(tensor.to_vec1::<f32>()?, [1.0, 2.0]);
    }

    let wrong = ops::custom_op("wrong", [&x], |[x]| x.sqr(), |_, _, dy, _| Ok([Some(dy.sum_all()?)]))?;
    let text = ops::backward(&wrong).unwrap_err().to_string();
    assert!(text.contains("wrong: argument 0") && text.contains("make them match"), "{text}");
    let hidden = ops::custom_op("hidden", [&x], |[x]| x * y.as_tensor(), |_, _, _, _| Ok([None]));
    assert!(hidden.unwrap_err().to_string().contains("pass that as one of its arguments"));
    Ok(())
}
