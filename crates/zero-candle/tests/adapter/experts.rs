//! A mixture of experts: an auxiliary loss passes beside the activations, and the data decides which weights are used.

use anyhow::Result;
use candle_core::{Module, Tensor};
use candle_nn::VarBuilder;
use zero_candle::layers::Linear;
use zero_candle::ops;

use crate::twins::{Blueprint, CPU, Sample, Unit, assert_close, uniform};

const WIDTH: usize = 4;
/// More than a step has rows, so some expert gets none.
const EXPERTS: usize = 12;

fn unit(index: usize, vb: VarBuilder) -> candle_core::Result<Unit> {
    if index == 2 {
        let head = Linear::new(WIDTH, 1, vb)?;
        return Ok(Box::new(move |x, _, _| {
            Ok(vec![(head.forward(&x[0])?.sqr()?.sum_all()? + (&x[1] * 0.1)?)?, x[1].clone()])
        }));
    }
    let router = Linear::no_bias(WIDTH, EXPERTS, vb.pp("router"))?;
    let experts = (0..EXPERTS).map(|expert| Linear::new(WIDTH, WIDTH, vb.pp("experts").pp(expert)));
    let experts = experts.collect::<candle_core::Result<Vec<_>>>()?;
    Ok(Box::new(move |x, _, _| {
        let shares = ops::softmax(&router.forward(&x[0])?, 1)?;
        let mut rows = Vec::new();
        for (row, expert) in shares.argmax(1)?.to_vec1::<u32>()?.into_iter().enumerate() {
            let (input, share) = (x[0].narrow(0, row, 1)?, shares.get(row)?.get(expert as usize)?);
            rows.push((experts[expert as usize].forward(&input)?.tanh()?.broadcast_mul(&share)? + input)?);
        }
        Ok(vec![Tensor::cat(&rows, 0)?, (&x[1] + shares.sum(0)?.sqr()?.sum_all()?)?])
    }))
}

fn sample(index: usize) -> Sample {
    let rows = 1 + index;
    Sample {
        weight: rows,
        inputs: vec![uniform(index, rows, WIDTH), Tensor::new(0f32, CPU).unwrap()],
        labels: vec![],
    }
}

#[test]
fn experts_that_some_ranks_never_use_have_the_unsharded_gradients() -> Result<()> {
    let model = Blueprint {
        units: 3,
        build: unit,
        declare: |spec| if spec.name().contains("experts") { spec.optional() } else { spec },
    };
    let (plain, loss) = model.check_gradients(sample)?;

    let (mut users, mut auxiliary) = ([0; EXPERTS], Tensor::new(0f32, CPU)?);
    for index in 0..4 {
        let outputs = plain.forward(&sample(index), true)?;
        let gradients = outputs[0].backward()?;
        for (expert, count) in users.iter_mut().enumerate() {
            *count +=
                usize::from(gradients.get(&plain.vars[&format!("u0.experts.{expert}.weight")]).is_some());
        }
        auxiliary = (auxiliary + &outputs[1])?;
    }
    assert!(users.contains(&0) && users.contains(&1), "{users:?}");
    assert_close("the auxiliary loss", &Tensor::new(loss.metrics()[0] as f32, CPU)?, &auxiliary);
    Ok(())
}
