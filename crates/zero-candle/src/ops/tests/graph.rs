//! Gradients that bypass candle arrive as if they had not.

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor};
use fastrand::Rng;

use super::behaviour::Swap;
use super::{FP32_SUMS, assert_close, numbers, random, variable, weighted};
use crate::ops;

/// A random graph over `leaves`, in which `ours` decides for each node who makes it.
fn graph(seed: u64, leaves: &[Tensor], mut ours: impl FnMut() -> bool) -> Result<Vec<Tensor>> {
    let (mut rng, mut nodes) = (Rng::with_seed(seed), leaves.to_vec());
    for _ in 0..10 {
        let [a, b] = [(); 2].map(|()| nodes[rng.usize(..nodes.len())].clone());
        nodes.push(match (rng.u8(..3), ours()) {
            (0, true) => ops::add(&a, &b)?,
            (0, false) => (a + b)?,
            (1, true) => ops::linear(&a, &b, None, None)?,
            (1, false) => a.matmul(&b.t()?)?,
            (_, true) => ops::swiglu(&a, &b)?,
            (_, false) => (a.silu()? * b)?,
        });
    }
    Ok(nodes)
}

#[test]
fn any_mix_of_our_ops_and_candles_gives_candles_gradients() -> Result<()> {
    let mut rng = Rng::with_seed(2);
    for seed in 0..200 {
        let mut leaves = [(); 3].map(|()| variable(&random(&mut rng, &[3, 3], 0.6)));
        leaves[2] = leaves[2].detach();
        let exact = leaves.each_ref().map(|leaf| variable(&leaf.to_dtype(DType::F64).unwrap()));
        let (mixed, plain) = (graph(seed, &leaves, || rng.u8(..4) > 0)?, graph(seed, &exact, || false)?);
        let seeds = [0, 1, 7, 11, 12, 12].map(|node| (node, random(&mut rng, &[3, 3], 1.0)));
        let total = |nodes: &[Tensor]| {
            let terms =
                seeds.iter().map(|(node, seed)| &nodes[*node] * seed.to_dtype(nodes[*node].dtype())?);
            Tensor::stack(&terms.collect::<Result<Vec<_>>>()?, 0)?.sum_all()
        };
        let (want, loss) = (total(&plain)?.backward()?, total(&mixed)?);
        let pairs = seeds.each_ref().map(|(node, seed)| (&mixed[*node], seed));
        for got in [loss.backward()?, ops::backward(&loss)?, ops::backward_from(&pairs)?] {
            for (leaf, exact) in leaves.iter().zip(&exact).take(2) {
                assert_close(
                    got.get(leaf).unwrap(),
                    want.get(exact).unwrap(),
                    FP32_SUMS,
                    &format!("graph {seed}"),
                );
            }
        }
    }
    Ok(())
}

#[test]
fn failed_and_concurrent_passes_do_not_disturb_others() -> Result<()> {
    let mut rng = Rng::with_seed(3);
    let [x, first, second] = [(); 3].map(|()| variable(&random(&mut rng, &[9, 9], 1.0)));
    let hidden = ops::linear(&x, &first, None, None)?;
    let loss = weighted(&ops::add(&ops::linear(&hidden, &second, None, None)?, &hidden)?);
    let gradient = |gradients: Result<GradStore>| numbers(gradients.unwrap().get(&x).unwrap());
    let (want, partial) = (gradient(loss.backward()), gradient(hidden.backward()));

    let swap = Swap::freed();
    second.inplace_op1(&swap)?;
    assert!(loss.backward().is_err() && ops::backward(&loss).is_err());
    second.inplace_op1(&swap)?;
    assert_eq!(gradient(ops::backward(&hidden)), partial);
    assert_eq!(gradient(loss.backward()), want);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..200).for_each(|_| assert_eq!(gradient(loss.backward()), want)));
        }
    });
    Ok(())
}

#[test]
fn every_gradient_owns_its_storage() -> Result<()> {
    let mut rng = Rng::with_seed(4);
    let [a, b, c] = [(); 3].map(|()| variable(&random(&mut rng, &[5], 1.0)));
    let seed = random(&mut rng, &[5], 1.0);
    let want = numbers(&seed);
    let gradients = ops::backward_from(&[(&ops::add(&a, &b)?, &seed), (&c, &seed)])?;
    for variable in [&a, &b, &c] {
        assert_eq!(numbers(gradients.get(variable).unwrap()), want);
        gradients.get(variable).unwrap().zero_set()?;
    }
    assert_eq!(numbers(&seed), want);
    assert!(ops::backward_from(&[(&a, &seed.narrow(0, 0, 4)?)]).is_err());
    Ok(())
}

#[test]
fn a_split_pass_leaves_the_weights_products_for_later_and_frozen_ones_undone() -> candle_core::Result<()> {
    use crate::ops::{Lora, Weights, backward_deferring, embedding, linear, with_frozen};
    let ones =
        |rows: usize| candle_core::Var::ones((rows, 2), candle_core::DType::F32, &candle_core::Device::Cpu);
    let weights = [ones(3)?, ones(2)?, ones(2)?, ones(2)?].map(candle_core::Var::into_inner);
    let [table, weight, a, b] = &weights;
    let ids = candle_core::Tensor::new(&[0_u32, 2], table.device())?;
    let waiting = || {
        let y = linear(&embedding(table, &ids)?, weight, None, Some(Lora::new(a, b, 1.0)))?;
        let (done, waiting) = backward_deferring(&[(&y, &y.ones_like()?)], Weights::new(&weights))?;
        assert_eq!(done.get_ids().count(), 0);
        candle_core::Result::Ok(
            weights.each_ref().map(|weight| waiting.iter().any(|(id, _)| *id == weight.id())),
        )
    };
    assert_eq!(waiting()?, [true; 4]);
    assert_eq!(
        with_frozen(&std::sync::Arc::new([table.id(), weight.id()].into()), waiting)?,
        [false, false, true, true]
    );
    Ok(())
}
