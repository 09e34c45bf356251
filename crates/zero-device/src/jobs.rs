//! What a device is asked to compute, and the checks that every device shares.

use crate::{AdamStep, DType, Error, MomentumStep, Result, SquareSum, View, ViewMut};

/// A copy, which rounds to nearest even where the dtypes differ.
#[derive(Debug)]
pub struct CopyJob<'a> {
    /// The source.
    pub from: View<'a>,
    /// The destination, of the same length.
    pub to: ViewMut<'a>,
}

/// An fp32 sum whose terms are added one after another.
#[derive(Debug)]
pub struct SumJob<'a> {
    /// The fp32 sum.
    pub sum: ViewMut<'a>,
    /// Whether the sum starts from zero, whatever it holds.
    pub fresh: bool,
    /// Terms of any trainable dtype, each as long as the sum.
    pub terms: Vec<View<'a>>,
}

/// One Adam update. All views have the same length, and all but `weight` are fp32.
#[derive(Debug)]
pub struct AdamJob<'a> {
    /// The coefficients.
    pub step: AdamStep,
    /// The summed gradient, still scaled.
    pub gradient: View<'a>,
    /// The master weights.
    pub master: ViewMut<'a>,
    /// The first moment.
    pub mean: ViewMut<'a>,
    /// The second moment.
    pub variance: ViewMut<'a>,
    /// The half-precision weights, which receive the rounded master.
    pub weight: Option<ViewMut<'a>>,
}

/// One update by SGD or Lion. All views have the same length, and all but `weight` are fp32.
#[derive(Debug)]
pub struct MomentumJob<'a> {
    /// The coefficients.
    pub step: MomentumStep,
    /// The summed gradient, still scaled.
    pub gradient: View<'a>,
    /// The master weights.
    pub master: ViewMut<'a>,
    /// The moment, if the rule keeps one.
    pub moment: Option<ViewMut<'a>>,
    /// The half-precision weights, which receive the rounded master.
    pub weight: Option<ViewMut<'a>>,
}

/// All that the host reads from a device in a step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Survey {
    /// The sum of the gradients' squares.
    pub squares: SquareSum,
    /// The scalars, in the order asked for.
    pub scalars: Vec<f32>,
}

pub(crate) fn same_length(wanted: usize, found: usize) -> Result<()> {
    if wanted == found { Ok(()) } else { Err(Error::WrongLength { wanted, found }) }
}

pub(crate) fn trainable(dtype: DType) -> Result<()> {
    if dtype.is_trainable() { Ok(()) } else { Err(Error::NoArithmetic(dtype)) }
}

pub(crate) fn fp32(found: DType) -> Result<()> {
    if found == DType::F32 { Ok(()) } else { Err(Error::WrongDType { wanted: DType::F32, found }) }
}

impl CopyJob<'_> {
    pub(crate) fn check(&self) -> Result<()> {
        if self.from.dtype() != self.to.dtype() {
            trainable(self.from.dtype())?;
            trainable(self.to.dtype())?;
        }
        same_length(self.to.len(), self.from.len())
    }
}

impl SumJob<'_> {
    pub(crate) fn check(&self) -> Result<()> {
        fp32(self.sum.dtype())?;
        self.terms
            .iter()
            .try_for_each(|term| trainable(term.dtype()).and(same_length(self.sum.len(), term.len())))
    }
}

fn check_update<'a, 'b: 'a>(
    gradient: View<'_>,
    parts: impl IntoIterator<Item = &'a ViewMut<'b>>,
    weight: Option<&ViewMut<'_>>,
) -> Result<()> {
    fp32(gradient.dtype())?;
    for part in parts {
        fp32(part.dtype()).and(same_length(gradient.len(), part.len()))?;
    }
    weight.map_or(Ok(()), |weight| trainable(weight.dtype()).and(same_length(gradient.len(), weight.len())))
}

impl AdamJob<'_> {
    pub(crate) fn check(&self) -> Result<()> {
        check_update(self.gradient, [&self.master, &self.mean, &self.variance], self.weight.as_ref())
    }
}

impl MomentumJob<'_> {
    pub(crate) fn check(&self) -> Result<()> {
        check_update(self.gradient, self.moment.iter().chain([&self.master]), self.weight.as_ref())
    }
}

impl Survey {
    pub(crate) fn check(gradients: &[View<'_>], scalars: &[View<'_>]) -> Result<()> {
        gradients.iter().chain(scalars).try_for_each(|view| fp32(view.dtype()))?;
        scalars.iter().try_for_each(|scalar| same_length(1, scalar.len()))
    }
}
