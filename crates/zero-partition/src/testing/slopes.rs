//! Gradients against finite differences of the loss.
//!
//! A step along the gradient finds a wrong size, but is blind to what the gradient leaves out. For that, all the
//! parameter's elements move at once, each up or down at random. The mean square of the slopes' errors over such
//! directions is the squared norm of the gradient's error, wherever in the parameter that lies.

use zero_device::{Buffer, DType, Device};

use super::broken;
use super::by_hand::{Answer, Drive, Rig};
use crate::engine::Model;
use crate::error::Result;
use crate::param::{Init, ParamId, ParamSpec};
use crate::source::{self, Initialiser};

/// Along the gradient. A long step suffers from kinks and curvature, and a short one from rounding, so any may agree.
const STEPS: [f64; 3] = [1e-2, 3e-3, 1e-3];
/// How far each element moves in a random direction, as a share of the parameter's usual size, from the longest down.
const MOVES: [f64; 9] = [3.0, 1.0, 0.3, 0.1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4];
/// The order in which they are tried: those first that most often confirm a right gradient.
const ORDER: [usize; 9] = [4, 5, 3, 6, 2, 7, 1, 8, 0];
/// Half precision loses moves after these in its rounding.
const HALF_MOVES: usize = 6;
/// With six, an error as large as the gradient looks smaller than the tolerance about once in a billion checks.
const DIRECTIONS: usize = 6;
/// The share of the gradient's norm that its error may have, in fp32 and in half precision.
const TOLERANCE: f64 = 0.02;
const HALF_TOLERANCE: f64 = 0.2;
/// The share of the loss that its rounding may take: a few units in the last place of fp32.
const ROUNDING: f64 = 5e-7;

pub(super) fn check<M: Model>(rig: &mut Rig<M>, mut weights: Vec<Buffer>, answer: &Answer) -> Result<()> {
    let specs = rig.model().params().to_vec();
    let half = specs.iter().any(|spec| matches!(spec.dtype(), DType::F16 | DType::BF16));
    let (moves, tolerance) = if half { (HALF_MOVES, HALF_TOLERANCE) } else { (MOVES.len(), TOLERANCE) };
    for (id, spec) in specs.iter().enumerate().filter(|(_, spec)| spec.is_trainable() && spec.numel() > 0) {
        let gradient = answer.gradients.get(&ParamId(id)).cloned().unwrap_or_else(|| vec![0.0; spec.numel()]);
        let start = Device::host().cast(&weights[id], DType::F32)?.into_vec()?;
        let mut probe =
            Probe { rig, weights: &mut weights, id, spec, start, gradient, loss: answer.loss.into() };
        if !half {
            probe.along_the_gradient()?;
        }
        probe.in_random_directions(|_| true, moves, tolerance)?;
        // On their own, so that even one element that was dropped from a large gradient shows.
        probe.in_random_directions(|claimed| claimed == 0.0, moves, tolerance)?;
    }
    Ok(())
}

/// One parameter under test.
struct Probe<'a, M: Model> {
    rig: &'a mut Rig<M>,
    weights: &'a mut [Buffer],
    id: usize,
    spec: &'a ParamSpec,
    start: Vec<f32>,
    gradient: Vec<f32>,
    loss: f64,
}

/// The loss's slopes in the random directions at one length of move. The rest are root mean squares over them.
struct Measurement {
    slopes: Vec<f64>,
    /// From the slopes that the gradient claims.
    error: f64,
    /// Half the difference between the slopes on the two sides, which a kink keeps large however short the move.
    bend: f64,
    rounding: f64,
}

impl<M: Model> Probe<'_, M> {
    /// The loss's slopes over a `step` forwards and a `step` backwards in `direction`.
    fn slopes(&mut self, direction: &[f32], step: f64) -> Result<[f64; 2]> {
        let mut slope = |step: f64| {
            let moved = self.start.iter().zip(direction).map(|(weight, along)| weight + along * step as f32);
            let moved = Device::host().cast(&Buffer::from_vec(moved.collect()), self.spec.dtype())?;
            let original = std::mem::replace(&mut self.weights[self.id], moved);
            let answer = self.rig.run(self.weights, Drive::Untaped);
            self.weights[self.id] = original;
            answer.map(|answer| (f64::from(answer.loss) - self.loss) / step)
        };
        Ok([slope(step)?, slope(-step)?])
    }

    fn along_the_gradient(&mut self) -> Result<()> {
        let claimed = dot(&self.gradient, &self.gradient).sqrt();
        if claimed == 0.0 {
            return Ok(());
        }
        let direction: Vec<_> =
            self.gradient.iter().map(|&element| (f64::from(element) / claimed) as f32).collect();
        let mut measured = f64::NAN;
        for step in STEPS {
            measured = self.slopes(&direction, step)?.iter().sum::<f64>() / 2.0;
            if (measured - claimed).abs() <= TOLERANCE * claimed + ROUNDING * self.loss.abs() / step {
                return Ok(());
            }
        }
        self.fail(format!("gives a slope of {claimed:.3e} where the loss has {measured:.3e}"))
    }

    /// Moves the elements whose gradient is `chosen` by the first `moves` of [`MOVES`].
    fn in_random_directions(&mut self, chosen: fn(f32) -> bool, moves: usize, tolerance: f64) -> Result<()> {
        if !self.gradient.iter().any(|&claimed| chosen(claimed)) {
            return Ok(());
        }
        let direction = |seed: usize| {
            let signs = random(self.spec, u64::MAX - seed as u64)?.into_iter().zip(&self.gradient);
            Ok(signs.map(|(noise, &claimed)| if chosen(claimed) { noise.signum() } else { 0.0 }).collect())
        };
        let directions = (0..DIRECTIONS).map(direction).collect::<Result<Vec<Vec<f32>>>>()?;
        let claimed: Vec<_> = directions.iter().map(|direction| dot(&self.gradient, direction)).collect();
        let size = rms(self.start.iter().map(|&weight| weight.into()));

        let mut all = Vec::new();
        for index in ORDER.into_iter().filter(|&index| index < moves) {
            let step = MOVES[index] * size;
            let sides = directions.iter().map(|direction| self.slopes(direction, step));
            let sides = sides.collect::<Result<Vec<_>>>()?;
            let slopes: Vec<_> = sides.iter().map(|[ahead, behind]| (ahead + behind) / 2.0).collect();
            let bend = rms(sides.iter().map(|[ahead, behind]| (ahead - behind) / 2.0));
            let (error, rounding) = (distance(&slopes, &claimed), ROUNDING * self.loss.abs() / step);
            if error + rounding <= tolerance * rms(claimed.iter().copied()) {
                return Ok(());
            }
            all.push((index, Measurement { slopes, error, bend, rounding }));
        }
        all.sort_by_key(|(index, _)| *index);

        // The gradient is wrong where two lengths of move agree on another, unless a shorter one speaks for it.
        for (at, ((_, longer), (_, shorter))) in all.iter().zip(&all[1..]).enumerate() {
            let closest =
                all[at + 1..].iter().map(|(_, at)| at.error + at.rounding).fold(f64::INFINITY, f64::min);
            let norm = rms(shorter.slopes.iter().copied());
            let doubt = distance(&longer.slopes, &shorter.slopes) + shorter.rounding;
            let beyond_doubt = shorter.error > tolerance * norm + (2.0 * doubt).max(1.5 * shorter.bend);
            if doubt < norm / 4.0 && beyond_doubt && closest > shorter.error / 2.0 {
                return self.fail(if claimed.iter().all(|&slope| slope == 0.0) {
                    format!("is zero in elements where the loss has slopes of norm {norm:.3e}")
                } else {
                    format!("is off by about {:.0}% of the loss's slopes", 100.0 * shorter.error / norm)
                });
            }
        }
        Ok(())
    }

    fn fail(&self, finding: String) -> Result<()> {
        let name = self.spec.name();
        Err(broken(format!(
            "the gradient of `{name}` {finding}; look for a wrong or missing backward pass after it"
        )))
    }
}

fn rms(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| value * value).sum::<f64>() / count).sqrt()
}

fn distance(left: &[f64], right: &[f64]) -> f64 {
    rms(left.iter().zip(right).map(|(left, right)| left - right))
}

pub(super) fn random(spec: &ParamSpec, seed: u64) -> Result<Vec<f32>> {
    let mut values = Buffer::from_vec(vec![0f32; spec.numel()]);
    let normal = spec.clone().with_dtype(DType::F32).init(Init::Normal { mean: 0.0, std: 1.0 });
    source::fill(&Initialiser::new(seed), &normal, 0, values.host_mut()?)?;
    Ok(values.into_vec()?)
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
