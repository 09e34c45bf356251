//! An ordinary candle model and its data. Nothing here knows of sharding.

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder, linear};

pub const DEPTH: usize = 3;
pub const ROWS: usize = 32;
pub const STEPS: usize = 100;
const WIDTH: usize = 8;

/// A residual block.
pub struct Block {
    up: Linear,
    down: Linear,
}

impl Block {
    pub fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            up: linear(WIDTH, 4 * WIDTH, vb.pp("up"))?,
            down: linear(4 * WIDTH, WIDTH, vb.pp("down"))?,
        })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + self.down.forward(&self.up.forward(x)?.tanh()?)?
    }
}

/// A regression head.
pub struct Head(Linear);

impl Head {
    pub fn new(vb: VarBuilder) -> Result<Self> {
        linear(WIDTH, 1, vb).map(Self)
    }

    /// The squared error, summed over rows.
    pub fn loss(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        (self.0.forward(x)? - y)?.sqr()?.sum_all()
    }
}

/// Random rows and their targets.
pub fn batch(seed: usize) -> Result<(Tensor, Tensor)> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let values = (0..ROWS * WIDTH).map(|_| 2.0 * rng.f32() - 1.0).collect();
    let x = Tensor::from_vec(values, (ROWS, WIDTH), &Device::Cpu)?;
    let y = x.sin()?.sum_keepdim(1)?;
    Ok((x, y))
}

/// Prints how the loss fell, and fails if it did not.
pub fn report(losses: &[f64]) -> anyhow::Result<()> {
    let (first, last) = (losses[0], losses[STEPS - 1]);
    println!("the loss went from {first:.3} to {last:.3}");
    anyhow::ensure!(last < first / 4.0, "the model did not learn");
    Ok(())
}
