//! Gradients against finite differences of the loss.

use super::broken;
use super::by_hand::{Answer, Drive, Rig};
use crate::{Buffer, DType, Init, Initialiser, Model, ParamId, ParamSpec, Result, source};

/// A long step suffers from kinks and curvature, and a short one from rounding, so any of these may agree.
const STEPS: [f64; 3] = [1e-2, 3e-3, 1e-3];
/// The share of the gradient's norm that curvature may take.
const CURVATURE: f64 = 0.02;
/// The share of the loss that its rounding may take: a few units in the last place of fp32.
const ROUNDING: f64 = 5e-7;

/// Moves each trainable parameter along its gradient, which finds a wrong size, and along a random direction, which
/// finds a missing part. Half precision is too coarse for it.
pub(super) fn check<M: Model>(rig: &mut Rig<M>, mut weights: Vec<Buffer>, answer: &Answer) -> Result<()> {
    let specs = rig.model().params().to_vec();
    if specs.iter().any(|spec| matches!(spec.dtype(), DType::F16 | DType::BF16)) {
        return Ok(());
    }
    for (id, spec) in specs.iter().enumerate().filter(|(_, spec)| spec.is_trainable()) {
        let gradient = answer.gradients.get(&ParamId(id)).cloned().unwrap_or_else(|| vec![0.0; spec.numel()]);
        let start = weights[id].to_vec::<f32>()?;
        for direction in [gradient.clone(), random(spec, u64::MAX)?] {
            let length = dot(&direction, &direction).sqrt();
            if length == 0.0 {
                continue;
            }
            let claimed = dot(&gradient, &direction) / length;
            let mut loss_at = |step: f64| {
                let moved = start.iter().zip(&direction).map(|(w, d)| w + d * (step / length) as f32);
                weights[id] = Buffer::from_vec(moved.collect());
                rig.run(&weights, Drive::Untaped).map(|moved| f64::from(moved.loss))
            };
            let (mut measured, mut agrees) = (f64::NAN, false);
            for step in STEPS {
                measured = (loss_at(step)? - loss_at(-step)?) / (2.0 * step);
                let allowed = CURVATURE * dot(&gradient, &gradient).sqrt()
                    + ROUNDING * f64::from(answer.loss.abs()) / step;
                agrees = (measured - claimed).abs() <= allowed;
                if agrees {
                    break;
                }
            }
            if !agrees {
                return Err(broken(format!(
                    "the gradient of `{}` gives a slope of {claimed:.3e} where the loss has {measured:.3e}; \
                     look for a wrong or missing backward pass after it",
                    spec.name()
                )));
            }
        }
        weights[id] = Buffer::from_vec(start);
    }
    Ok(())
}

pub(super) fn random(spec: &ParamSpec, seed: u64) -> Result<Vec<f32>> {
    let mut values = Buffer::from_vec(vec![0f32; spec.numel()]);
    let normal = spec.clone().init(Init::Normal { mean: 0.0, std: 1.0 });
    source::fill(&Initialiser::new(seed), &normal, 0, values.host_mut()?)?;
    Ok(values.into_vec()?)
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
