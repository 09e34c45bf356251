//! A function's backward pass against its central differences, in any precision.
//!
//! All elements of the argument move at once, each up or down at random, and the outputs' change is then used as
//! their gradient. Its product with the change over a shorter move must equal the product of that move with the
//! gradient that backward gives. Every output adds to these sums with the same sign, while its rounding errors do not,
//! so they average out even in bf16. The difference between the two moves says how far the result can be trusted.

use std::fmt;

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zero_device::{Buffer, DType, Device};

use super::slopes::dot;
use crate::error::Result;

/// How far each element moves, as a share of its size.
const MOVES: [f32; 7] = [1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001];
/// The longer move of each pair that is tried, the likeliest to confirm a gradient first.
const PAIRS: &[usize] = &[4, 5, 3, 2, 1, 0];
const HALF_PAIRS: &[usize] = &[2, 3, 1, 0];
/// The share of the change that backward may miss.
const TOLERANCE: f64 = 0.01;
const HALF_TOLERANCE: f64 = 0.03;
/// A function with fewer outputs than this is moved in several directions, up to the second number.
const OUTPUTS: usize = 64;
const DIRECTIONS: usize = 8;
/// Masks are minus infinity, a dtype's least value, or this.
const MASKED: f32 = -1e4;

/// A function of one flat tensor.
pub(super) trait Function {
    fn forward(&mut self, x: &[f32]) -> Result<Vec<f32>>;
    /// The gradient of the argument at the point under test, given the outputs'.
    fn backward(&mut self, dy: &[f32]) -> Result<Vec<f32>>;
}

/// The point at which a function is tested.
pub(super) struct Point<'a> {
    pub x: &'a [f32],
    /// What `x` is rounded to.
    pub dtype: DType,
    /// Whether anything on the way is in half precision.
    pub half: bool,
}

/// What is wrong with a gradient.
pub(super) enum Fault {
    /// It accounts for this share of the outputs' change, which is beyond doubt not all of it.
    Explains(f64),
    NotFinite,
    /// No two moves gave outputs that could be compared.
    Unchecked,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Explains(share) => write!(f, "explains {:.0}% of its effect", 100.0 * share),
            Self::NotFinite => f.write_str("is not finite"),
            Self::Unchecked => f.write_str(
                "could not be checked, because the unit's outputs overflow or change their length when it moves",
            ),
        }
    }
}

/// Whether an element takes part. One that is masked is not moved or compared, since it would drown all the others.
fn counts(value: f32) -> bool {
    value > MASKED && value.is_finite()
}

/// Tests the gradient at `point`.
///
/// The elements whose gradient is zero are also tried on their own, which shows a part that is cut off however little
/// it weighs beside the rest.
pub(super) fn fault(function: &mut dyn Function, point: &Point<'_>) -> Result<Option<Fault>> {
    let y = function.forward(point.x)?;
    if !y.iter().copied().any(counts) {
        return Ok(Some(Fault::Unchecked));
    }
    let dy = y.iter().enumerate().map(|(index, &y)| if counts(y) { noise(index, DIRECTIONS) } else { 0.0 });
    let dy: Vec<_> = dy.collect();
    let gradient = scaled_backward(function, &dy)?;
    let sizes = point.x.iter().filter(|x| counts(**x)).map(|x| f64::from(x.abs()));
    let size = sizes.clone().sum::<f64>() / sizes.count().max(1) as f64;
    // What starts as zeros, such as a bias or LoRA's `b`, has no size of its own.
    let size = if size == 0.0 { 0.1 } else { size as f32 };
    let mut probe = Probe { function, point, y, dy, gradient, size, only_zeros: false };
    let found = probe.judge()?;
    if found.is_some() || !probe.gradient.contains(&0.0) {
        return Ok(found);
    }
    Probe { only_zeros: true, ..probe }.judge()
}

/// Uniform over 0.5 to 1.5, with either sign.
fn noise(index: usize, direction: usize) -> f32 {
    let bits = xxh3_64_with_seed(&index.to_le_bytes(), direction as u64);
    (0.5 + (bits >> 40) as f32 / (1 << 24) as f32) * if bits & 1 == 0 { 1.0 } else { -1.0 }
}

/// Runs backward at a scale at which fp16 neither loses `dy` nor overflows.
fn scaled_backward(function: &mut dyn Function, dy: &[f32]) -> Result<Vec<f32>> {
    let norm = dot(dy, dy).sqrt().max(f32::MIN_POSITIVE.into());
    let (mut scale, mut gradient) = (((dy.len() as f64).powf(0.25) / norm) as f32, Vec::new());
    for _ in 0..3 {
        gradient = function.backward(&dy.iter().map(|dy| dy * scale).collect::<Vec<_>>())?;
        gradient.iter_mut().for_each(|element| *element /= scale);
        if gradient.iter().all(|element| element.is_finite()) {
            break;
        }
        scale /= 64.0;
    }
    Ok(gradient)
}

struct Probe<'a> {
    function: &'a mut dyn Function,
    point: &'a Point<'a>,
    y: Vec<f32>,
    /// Random gradients for the outputs, and the argument's that follows from them.
    dy: Vec<f32>,
    gradient: Vec<f32>,
    /// The usual size of the argument's elements.
    size: f32,
    only_zeros: bool,
}

/// Over one length of move, for each output in each direction.
#[derive(Default)]
struct Change {
    slopes: Vec<f32>,
    /// Half the difference between the slopes on the two sides, which a kink keeps large however short the move.
    bends: Vec<f32>,
}

/// What a pair of moves shows, as shares of the measured change.
struct Finding {
    accounted: f64,
    /// The standard error that rounding and kinks give it.
    noise: f64,
    /// How far curvature and kinks may have moved it, or infinity if the two moves have too little in common.
    bias: f64,
}

impl Probe<'_> {
    fn directions(&self) -> usize {
        OUTPUTS.div_ceil(self.y.len()).min(DIRECTIONS)
    }

    fn moved(&self, direction: usize, by: f32) -> Result<Vec<f32>> {
        let moved = self.point.x.iter().zip(&self.gradient).enumerate().map(|(index, (&x, &gradient))| {
            let stays = !counts(x) || self.only_zeros && gradient != 0.0;
            if stays { x } else { x + by * noise(index, direction) * (x.abs() + self.size) / 2.0 }
        });
        let rounded = Device::host().cast(&Buffer::from_vec(moved.collect()), self.point.dtype)?;
        Ok(Device::host().cast(&rounded, DType::F32)?.into_vec()?)
    }

    fn change(&mut self, by: f32) -> Result<Change> {
        let mut change = Change::default();
        for direction in 0..self.directions() {
            let ahead = self.function.forward(&self.moved(direction, by)?)?;
            let behind = self.function.forward(&self.moved(direction, -by)?)?;
            for ((ahead, behind), y) in ahead.iter().zip(&behind).zip(&self.y) {
                let [slope, bend] =
                    if counts(*y) { [ahead - behind, (ahead - y) + (behind - y)] } else { [0.0; 2] };
                change.slopes.push(slope / (2.0 * by));
                change.bends.push(bend / (2.0 * by));
            }
        }
        Ok(change)
    }

    /// What backward says of the product of `weights` and the slopes over a move `by`.
    fn claimed(&mut self, weights: &[f32], by: f32) -> Result<f64> {
        let mut claimed = 0.0;
        for (direction, weights) in weights.chunks(self.y.len()).enumerate() {
            let sides = [self.moved(direction, by)?, self.moved(direction, -by)?];
            let step = sides[0].iter().zip(&sides[1]);
            let step: Vec<_> =
                step.map(|(ahead, behind)| if ahead == behind { 0.0 } else { ahead - behind }).collect();
            claimed += match weights {
                [weight] => f64::from(weight / self.dy[0]) * dot(&self.gradient, &step),
                _ => dot(&scaled_backward(self.function, weights)?, &step),
            };
        }
        Ok(claimed / f64::from(2.0 * by))
    }

    fn compare(&mut self, longer: &Change, shorter: &Change, by: f32) -> Result<Finding> {
        let (weights, slopes) = (&longer.slopes, &shorter.slopes);
        let (measured, claimed) = (dot(weights, slopes), self.claimed(weights, by)?);
        let variance = weights.iter().zip(slopes).zip(&shorter.bends).map(|((&weight, &slope), &bend)| {
            f64::from(weight).powi(2) * (f64::from(weight - slope).powi(2) + f64::from(bend).powi(2) / 4.0)
        });
        let (of_longer, of_shorter) = (dot(weights, weights), dot(slopes, slopes));
        let alike = measured > 0.7 * (of_longer * of_shorter).sqrt();
        let bias = 2.0 * (of_longer - measured).abs() + 1.5 * dot(&shorter.bends, &shorter.bends);
        Ok(Finding {
            accounted: claimed / measured,
            noise: variance.sum::<f64>().sqrt() / measured.abs(),
            bias: if alike { bias / measured } else { f64::INFINITY },
        })
    }

    fn judge(&mut self) -> Result<Option<Fault>> {
        if self.gradient.iter().any(|element| !element.is_finite()) {
            return Ok(Some(Fault::NotFinite));
        }
        let (pairs, tolerance) =
            if self.point.half { (HALF_PAIRS, HALF_TOLERANCE) } else { (PAIRS, TOLERANCE) };
        let mut changes: [Option<Change>; MOVES.len()] = Default::default();
        let (mut findings, mut idle_from) = (Vec::new(), MOVES.len());
        for &pair in pairs {
            for index in [pair, pair + 1] {
                if index < idle_from && changes[index].is_none() {
                    let change = self.change(MOVES[index])?;
                    if change.slopes.iter().all(|&slope| slope == 0.0) {
                        idle_from = index;
                    }
                    changes[index] = Some(change);
                }
            }
            let (Some(longer), Some(shorter)) = (&changes[pair], &changes[pair + 1]) else { continue };
            if longer.slopes.iter().chain(&shorter.slopes).any(|slope| !slope.is_finite()) {
                continue;
            }
            let finding = self.compare(longer, shorter, MOVES[pair + 1])?;
            if finding.error() + finding.noise <= tolerance {
                return Ok(None);
            }
            findings.push((pair, finding));
        }
        if findings.is_empty() && idle_from == MOVES.len() {
            return Ok(Some(Fault::Unchecked));
        }
        // Over a long move the slope may well be another, so a shorter one can speak for the gradient.
        let overruled = |pair: usize, error: f64| {
            findings
                .iter()
                .any(|(other, finding)| *other > pair && finding.error() + finding.noise < error / 2.0)
        };
        let wrong = findings.iter().find(|(pair, finding)| {
            finding.error() > tolerance + finding.bias + 4.0 * finding.noise
                && !overruled(*pair, finding.error())
        });
        let fault = |share: f64| if share.is_finite() { Fault::Explains(share) } else { Fault::NotFinite };
        Ok(wrong.map(|(_, finding)| fault(finding.accounted)))
    }
}

impl Finding {
    fn error(&self) -> f64 {
        (self.accounted - 1.0).abs()
    }
}
