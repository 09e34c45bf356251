//! Where to cut a model's units.

use zero_partition::{Error, Result};

/// How units are divided into consecutive parts: one for each stage, or several under a schedule with chunks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// The same number of units in each part, and one more in the first parts if some are left over.
    Even,
    /// The fewest parameters in the heaviest part.
    #[default]
    Parameters,
    /// Part `p` is the units `bounds[p]..bounds[p + 1]`.
    At(Vec<usize>),
}

impl Split {
    /// The bounds of `parts` parts, for units with these numbers of parameters.
    ///
    /// ```
    /// assert_eq!(zero_pipe::Split::Parameters.bounds(&[9, 1, 4, 4], 2)?, [0, 1, 4]);
    /// # Ok::<(), zero_partition::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are fewer units than parts, or given bounds make another number of parts.
    pub fn bounds(&self, weights: &[usize], parts: usize) -> Result<Vec<usize>> {
        let units = weights.len();
        if !(1..=units).contains(&parts) {
            return Err(Error::Layout(format!(
                "a model of {units} units cannot be cut into {parts} parts; use 1 to {units} stages, \
                 counting each chunk of an interleaved or zero-bubble-v stage"
            )));
        }
        match self {
            Self::Even => {
                Ok((0..=parts).map(|part| part * (units / parts) + part.min(units % parts)).collect())
            }
            Self::Parameters => Ok(balanced(weights, parts)),
            Self::At(bounds) if bounds.len() == parts + 1 => Ok(bounds.clone()),
            Self::At(bounds) => Err(Error::Layout(format!(
                "{parts} parts need {} bounds, from 0 to {units}, but {bounds:?} were given",
                parts + 1
            ))),
        }
    }
}

/// Among the cuts with the lightest heaviest part, the most even one.
fn balanced(weights: &[usize], parts: usize) -> Vec<usize> {
    let (heaviest, _) = cheapest(weights, parts, |cost, part| Some(cost.max(part)));
    cheapest(weights, parts, |cost, part| (part <= heaviest).then(|| cost + part * part)).1
}

/// The cut into non-empty parts with the least cost, where `extend` adds a part's weight to a cost or forbids it.
fn cheapest(
    weights: &[usize],
    parts: usize,
    extend: impl Fn(u128, u128) -> Option<u128>,
) -> (u128, Vec<usize>) {
    let mut before = vec![0];
    weights.iter().for_each(|&weight| before.push(before[before.len() - 1] + weight as u128));
    // By the number of units covered: the best cut into as many parts as there have been rounds.
    let mut best: Vec<Option<(u128, Vec<usize>)>> = vec![Some((0, vec![0]))];
    for _ in 0..parts {
        let cut_at = |end: usize| {
            let starts =
                best.iter().enumerate().take(end).filter_map(|(start, cut)| Some((start, cut.as_ref()?)));
            let cuts =
                starts.filter_map(|(start, cut)| Some((extend(cut.0, before[end] - before[start])?, &cut.1)));
            cuts.rev().min_by_key(|cut| cut.0).map(|(cost, bounds)| (cost, [bounds, &[end][..]].concat()))
        };
        best = (0..=weights.len()).map(cut_at).collect();
    }
    best.pop().flatten().expect("there are at least as many units as parts")
}
