//! A plain candle loop in one process. `main.rs` beside it is the same loop, sharded.

mod model;

use anyhow::Result;
use candle_core::{DType, Device, Module};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};
use model::{Block, DEPTH, Head, ROWS, STEPS, batch};

fn main() -> Result<()> {
    model::report(&train()?)
}

fn train() -> Result<Vec<f64>> {
    let (vars, mut blocks) = (VarMap::new(), Vec::new());
    let vb = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    for index in 0..DEPTH {
        blocks.push(Block::new(vb.pp(format!("blocks.{index}")))?);
    }
    let head = Head::new(vb.pp("head"))?;
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 0.01)?;
    let mut losses = Vec::new();
    for step in 0..STEPS {
        let (x, y) = batch(step)?;
        let x = blocks.iter().try_fold(x, |x, block| block.forward(&x))?;
        let loss = (head.loss(&x, &y)? / ROWS as f64)?;
        optimizer.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?.into());
    }
    Ok(losses)
}
