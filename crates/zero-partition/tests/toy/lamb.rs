//! LAMB, as a user of the crate would write it. Its trust ratio needs a whole parameter's norms.

use anyhow::{Context, Result};
use zero_partition::{Config, Device, Optimizer, ParamSpec, Update};

const BETAS: (f32, f32) = (0.9, 0.999);
const EPS: f32 = 1e-6;

pub struct Lamb {
    /// The largest trust ratio.
    max_coeff: f64,
}

impl Lamb {
    /// `None` unless the config names an optimizer that is not built in.
    pub fn new(config: &Config) -> Option<Self> {
        Some(Self { max_coeff: config.foreign_optimizer()?["params"]["max_coeff"].as_f64().unwrap_or(10.0) })
    }
}

fn norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

impl Optimizer for Lamb {
    fn state(&self) -> &[&str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn needs_whole(&self, _: &ParamSpec) -> bool {
        true
    }

    fn update(&mut self, _: &Device, updates: Vec<Update<'_>>) -> Result<()> {
        for update in updates {
            let [means, variances] = update.state.try_into().ok().context("two states")?;
            let (means, variances) = (means.typed::<f32>()?, variances.typed::<f32>()?);
            let weights = update.master.typed::<f32>()?;
            let corrected = |moment: f32, beta: f32| moment / (1.0 - beta.powi(update.count as i32));
            let mut direction = Vec::new();
            for (i, gradient) in update.gradient.typed::<f32>()?.iter().enumerate() {
                let gradient = gradient * update.gradient_scale as f32;
                means[i] = BETAS.0 * means[i] + (1.0 - BETAS.0) * gradient;
                variances[i] = BETAS.1 * variances[i] + (1.0 - BETAS.1) * gradient * gradient;
                let adam = corrected(means[i], BETAS.0) / (corrected(variances[i], BETAS.1).sqrt() + EPS);
                direction.push(adam + update.weight_decay as f32 * weights[i]);
            }
            let (size, length) = (norm(weights), norm(&direction));
            let trust = if size > 0.0 && length > 0.0 { (size / length).min(self.max_coeff) } else { 1.0 };
            weights
                .iter_mut()
                .zip(direction)
                .for_each(|(weight, step)| *weight -= (update.lr * trust) as f32 * step);
        }
        Ok(())
    }
}
