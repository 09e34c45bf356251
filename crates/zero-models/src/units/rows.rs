//! A micro-batch's rows as a unit sees them: whole, or shared between ranks.

use candle_core::{D, DType, Result, Tensor, bail};
use zero_candle::Context;
use zero_candle::ops::{self, IGNORED_LABEL};
use zero_partition::{Axis, Comm};

use crate::batch::DOCUMENTS;

/// What a unit must know of a micro-batch's whole rows, of which it may have only a share.
pub(super) struct Rows<'a> {
    pub len: usize,
    labels: Option<&'a Tensor>,
    pub documents: Option<&'a Tensor>,
    /// Those that share each row.
    pub ranks: Option<&'a Comm>,
}

impl<'a> Rows<'a> {
    pub fn of(inputs: &[Tensor], context: &'a Context<'_>) -> Result<Self> {
        let (labels, ranks) = (context.labels().first(), context.group(Axis::Sequence));
        let len = match (inputs, ranks, labels) {
            ([x], None, _) => x.dim(D::Minus2)?,
            ([_], Some(_), Some(whole)) | ([_, whole], Some(_), None) => whole.dim(1)?,
            _ => bail!(
                "a unit got {} inputs; give every stage the same micro-batches, with their labels",
                inputs.len()
            ),
        };
        Ok(Self { len, labels, documents: context.side(DOCUMENTS), ranks })
    }

    /// The tokens of the longest sample. With labels, its last one is not in the row, since it predicts nothing.
    pub fn longest(&self) -> Result<usize> {
        let len = match self.documents {
            Some(bounds) => {
                let bounds = bounds.flatten_all()?.to_vec1::<u32>()?;
                bounds
                    .chunks_exact(2)
                    .map(|bounds| bounds[1].saturating_sub(bounds[0]) as usize)
                    .max()
                    .unwrap_or(0)
            }
            None => self.len,
        };
        Ok(len + usize::from(self.labels.is_some()))
    }

    pub fn own_labels(&self) -> Result<Option<Tensor>> {
        let own = |labels: &Tensor| match self.ranks {
            Some(ranks) => ops::sequence_share(&labels.to_dtype(DType::I64)?, ranks, IGNORED_LABEL as f64),
            None => Ok(labels.clone()),
        };
        self.labels.map(own).transpose()
    }

    /// Drops the positions of this rank's share that lie past the rows' end.
    pub fn without_padding(&self, x: Tensor) -> Result<Tensor> {
        let Some(ranks) = self.ranks else { return Ok(x) };
        let share = x.dim(1)?;
        x.narrow(1, 0, share.min(self.len.saturating_sub(ranks.rank() * share)))
    }
}
