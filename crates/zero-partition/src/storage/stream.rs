//! Working through arrays wherever they are, reading ahead and writing behind.

use std::collections::VecDeque;
use std::ops::Range;

use zero_device::{Buffer, Device, View, ViewMut};

use super::array::Reading;
use super::{Array, Storage};
use crate::error::Result;

/// Elements of each array that are brought to the worker at a time. Pieces start at multiples of it.
pub(crate) const PIECE: usize = 1 << 19;
/// Batches that are read while one is worked on: enough to keep a disk busy when a row has a single array.
const READ_AHEAD: usize = 2;
/// Small rows share a batch, but each costs a read.
const MOST_ROWS: usize = 64;

/// What the work does with an array.
pub(crate) enum Access<'a> {
    Read(&'a Array),
    /// Overwrites it without looking.
    Write(&'a mut Array),
    Update(&'a mut Array),
}

impl Access<'_> {
    fn array(&self) -> &Array {
        match self {
            Self::Read(array) => array,
            Self::Write(array) | Self::Update(array) => array,
        }
    }
}

/// Arrays whose first `len` elements are worked on together. What follows those is padding.
pub(crate) struct Row<'a, T> {
    pub tag: T,
    pub len: usize,
    pub arrays: Vec<Access<'a>>,
}

/// A range of a row on the worker: the arrays that are only read, and the others, each in the row's order.
pub(crate) struct Piece<'a, T> {
    pub tag: &'a T,
    pub start: usize,
    pub inputs: Vec<View<'a>>,
    pub outputs: Vec<ViewMut<'a>>,
}

/// One range of each of some consecutive rows.
struct Batch {
    first: usize,
    ranges: Vec<Range<usize>>,
}

/// For each array of each row of a batch, a stand-in on the worker if the array is not at hand.
type Staged<B> = Vec<Vec<Option<B>>>;

fn batches(lens: impl Iterator<Item = usize>) -> Vec<Batch> {
    let (mut batches, mut filled) = (Vec::<Batch>::new(), 0);
    for (row, len) in lens.enumerate() {
        for start in (0..len.max(1)).step_by(PIECE) {
            let range = start..len.min(start + PIECE);
            filled += range.len();
            match batches.last_mut() {
                Some(batch) if start == 0 && filled <= PIECE && batch.ranges.len() < MOST_ROWS => {
                    batch.ranges.push(range)
                }
                _ => {
                    filled = range.len();
                    batches.push(Batch { first: row, ranges: vec![range] });
                }
            }
        }
    }
    batches
}

impl Storage {
    /// Has `work` go through every row in order, empty ones too: in one call if `worker` has all arrays at hand.
    pub fn stream<T>(
        &self,
        worker: &Device,
        mut rows: Vec<Row<'_, T>>,
        mut work: impl FnMut(Vec<Piece<'_, T>>) -> Result<()>,
    ) -> Result<()> {
        let batches = match rows
            .iter()
            .flat_map(|row| &row.arrays)
            .all(|access| access.array().is_at_hand(self, worker))
        {
            true => vec![Batch { first: 0, ranges: rows.iter().map(|row| 0..row.len).collect() }],
            false => batches(rows.iter().map(|row| row.len)),
        };
        let (mut unread, mut reading) = (batches.iter(), VecDeque::new());
        for batch in &batches {
            for upcoming in unread.by_ref().take(1 + READ_AHEAD - reading.len()) {
                reading.push_back(self.start(worker, &rows, upcoming)?);
            }
            let arrive = |row: Vec<Option<Reading>>| {
                row.into_iter().map(|read| read.map(|read| read.wait(worker)).transpose()).collect()
            };
            let mut staged: Staged<Buffer> =
                reading.pop_front().into_iter().flatten().map(arrive).collect::<Result<_>>()?;

            let rows = &mut rows[batch.first..];
            let pieces = rows
                .iter_mut()
                .zip(&batch.ranges)
                .zip(&mut staged)
                .map(|((row, range), staged)| piece(row, range, staged));
            work(pieces.collect::<Result<_>>()?)?;

            for ((row, range), staged) in rows.iter_mut().zip(&batch.ranges).zip(staged) {
                for (access, staged) in row.arrays.iter_mut().zip(staged) {
                    if let (Access::Write(array) | Access::Update(array), Some(changed)) = (access, staged) {
                        array.write(self, range.start, changed)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn start<T>(&self, worker: &Device, rows: &[Row<'_, T>], batch: &Batch) -> Result<Staged<Reading>> {
        let stage = |access: &Access<'_>, range: &Range<usize>| match access {
            _ if access.array().is_at_hand(self, worker) => Ok(None),
            Access::Write(array) => Ok(Some(Reading::done(worker.scratch(array.dtype(), range.len())?))),
            _ => access.array().start_read(self, range.clone(), worker).map(Some),
        };
        let row =
            |(row, range): (&Row<'_, T>, _)| row.arrays.iter().map(|access| stage(access, range)).collect();
        rows[batch.first..].iter().zip(&batch.ranges).map(row).collect()
    }
}

fn piece<'a, T>(
    row: &'a mut Row<'_, T>,
    range: &Range<usize>,
    staged: &'a mut [Option<Buffer>],
) -> Result<Piece<'a, T>> {
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for (access, staged) in row.arrays.iter_mut().zip(staged) {
        match (access, staged) {
            (Access::Read(_), Some(staged)) => inputs.push(staged.view()),
            (Access::Read(array), None) => inputs.push(array.buffer()?.view().range(range.clone())),
            (_, Some(staged)) => outputs.push(staged.view_mut()),
            (Access::Write(array) | Access::Update(array), None) => {
                outputs.push(array.buffer_mut()?.view_mut().range(range.clone()))
            }
        }
    }
    Ok(Piece { tag: &row.tag, start: range.start, inputs, outputs })
}
