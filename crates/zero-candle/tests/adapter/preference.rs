//! A DPO step: two live forwards of the policy, two of a frozen reference on the same ranks, and one loss outside both.

use anyhow::Result;
use candle_core::{Module, Tensor};
use candle_nn::VarBuilder;
use zero_candle::layers::{Embedding, Linear};
use zero_candle::ops;
use zero_partition::testing::on_ranks;
use zero_partition::{Content, Error, ParamSpec, Setup};

use crate::twins::{Blueprint, Sample, Unit, config, read, tokens, values};

const WIDTH: usize = 5;
const VOCABULARY: usize = 7;
const PAIRS: usize = 6;

/// The last unit gives the log-probability of the labels.
fn unit(index: usize, vb: VarBuilder) -> candle_core::Result<Unit> {
    Ok(match index {
        0 => {
            let embedding = Embedding::new(VOCABULARY, WIDTH, vb)?;
            Box::new(move |x, _, _| Ok(vec![embedding.forward(&x[0])?]))
        }
        1 => {
            let linear = Linear::new(WIDTH, WIDTH, vb)?;
            Box::new(move |x, _, _| Ok(vec![linear.forward(&x[0])?.tanh()?]))
        }
        _ => {
            let head = Linear::no_bias(WIDTH, VOCABULARY, vb)?;
            Box::new(move |x, labels, _| {
                Ok(vec![ops::cross_entropy(&x[0], head.weight(), &labels[0], false)?.neg()?])
            })
        }
    })
}

const POLICY: Blueprint = Blueprint { units: 3, build: unit, declare: |spec| spec };
const REFERENCE: Blueprint = Blueprint { declare: ParamSpec::frozen, ..POLICY };

/// The chosen answer and the rejected one.
fn pair(index: usize) -> [Sample; 2] {
    [2 * index, 2 * index + 1].map(|seed| {
        let [input, label] = [seed, 100 + seed].map(|draw| tokens(draw, 2 + seed % 3, VOCABULARY));
        Sample { weight: 1, inputs: vec![input], labels: vec![label] }
    })
}

/// One pair's share of the mean of `-log sigmoid(β × margin)`.
fn loss(policy: [&Tensor; 2], reference: [&Tensor; 2]) -> candle_core::Result<Tensor> {
    let margin = ((policy[0] - policy[1])? - (reference[0] - reference[1])?)?;
    ((margin * -0.5)?.exp()? + 1.0)?.log()? / PAIRS as f64
}

#[test]
fn a_dpo_step_has_the_unsharded_gradients() -> Result<()> {
    for (ranks, recompute) in [(1, false), (2, false), (3, true)] {
        let mut results = on_ranks(ranks, |comm| {
            let config = config();
            let mut policy = Setup::new(&comm, &config).recompute(recompute).engine(POLICY.chain()?)?;
            let mut reference = Setup::new(&comm, &config).seed(1).engine(REFERENCE.chain()?)?;
            let starts =
                [read(policy.partition(), Content::Weights)?, read(reference.partition(), Content::Weights)?];
            for index in (comm.rank()..PAIRS).step_by(ranks) {
                let batches = pair(index).map(Sample::micro_batch);
                let (chosen, first) = policy.forward(&batches[0])?;
                let (rejected, second) = policy.forward(&batches[1])?;
                let fixed = reference.predict_batch(&batches)?;
                let gradients = loss([&chosen[0], &rejected[0]], [&fixed[0][0], &fixed[1][0]])?.backward()?;
                policy.backward(first, vec![gradients.get(&chosen[0]).cloned()])?;
                policy.backward(second, vec![gradients.get(&rejected[0]).cloned()])?;
            }
            assert!(!policy.step()?.skipped());
            anyhow::Ok((starts, read(policy.partition(), Content::Gradient)?))
        })?;
        let ([start, fixed], got) = results.remove(0);
        assert_ne!(values(&start["u1.weight"]), values(&fixed["u1.weight"]));
        let (policy, reference) = (POLICY.plain(&start)?, REFERENCE.plain(&fixed)?);
        let losses = (0..PAIRS).map(pair).map(|[chosen, rejected]| {
            let [a, b] = [&policy, &reference].map(|model| {
                [&chosen, &rejected].map(|answer| model.forward(answer, true).unwrap().remove(0))
            });
            loss(a.each_ref(), b.each_ref())
        });
        policy.assert_gradients(&got, &losses.reduce(|sum, loss| sum? + loss?).unwrap()?.backward()?);
    }
    Ok(())
}

#[test]
fn a_handle_serves_only_its_own_engine_and_step() -> Result<()> {
    let (comm, config) = (zero_partition::Job::new().join()?, config());
    let [mut one, mut other] =
        [0, 1].map(|_| Setup::new(&comm, &config).engine(POLICY.chain().unwrap()).unwrap());
    let [batch, _] = pair(0).map(Sample::micro_batch);
    let [(_, foreign), (_, stale), (outputs, live)] = [0; 3].map(|_| one.forward(&batch).unwrap());
    assert!(
        matches!(other.backward(foreign, vec![]), Err(Error::Misuse(text)) if text.contains("another engine"))
    );
    one.backward(live, vec![Some(outputs[0].ones_like()?)])?;
    one.step()?;
    assert!(
        matches!(one.backward(stale, vec![]), Err(Error::Misuse(text)) if text.contains("weights have changed"))
    );
    Ok(())
}
