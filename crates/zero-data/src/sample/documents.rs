//! Rows that were packed in advance, and where their documents start.

use std::ops::Range;

use super::fields::{Fields, numbers, token};
use crate::error::{Checked, bail, ensure};
use crate::names::PACKING;

/// Where each document but the first starts, counted within the `kept` part of a row of `len` tokens.
pub fn starts(fields: &mut Fields, len: usize, kept: &Range<usize>) -> Checked<Vec<usize>> {
    let mut found: Option<(&str, Vec<usize>)> = None;
    for name in PACKING {
        if !fields.has(name) {
            continue;
        }
        let list = numbers(fields, name, token)?.unwrap_or_default();
        let starts = match name {
            "position_ids" => from_positions(&list, len, kept)?,
            "seq_lengths" | "seq_lens" => from_lengths(name, &list, len, kept)?,
            _ => {
                ensure!(list.first() == Some(&0), "`{name}` must start with 0");
                let lengths: Vec<_> = list.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
                from_lengths(name, &lengths, len, kept)?
            }
        };
        if let Some((other, _)) = found.filter(|(_, theirs)| *theirs != starts) {
            bail!(
                "`{other}` and `{name}` disagree on where the documents start; pass --columns {name}= to drop one"
            );
        }
        found = Some((name, starts));
    }
    Ok(found.map(|(_, starts)| starts).unwrap_or_default())
}

fn from_positions(positions: &[i64], len: usize, kept: &Range<usize>) -> Checked<Vec<usize>> {
    ensure!(
        positions.len() == len,
        "`position_ids` has {} entries, but `input_ids` has {len}",
        positions.len()
    );
    let (mut starts, mut next) = (Vec::new(), 0);
    for (at, &position) in positions[kept.clone()].iter().enumerate() {
        ensure!(
            position == next || position == 0,
            "`position_ids` has {position} for token {}, but must count 0, 1, 2, … in each document; pass --columns \
             position_ids= to number the tokens from 0",
            kept.start + at + 1
        );
        starts.extend((position == 0 && at > 0).then_some(at));
        next = position + 1;
    }
    Ok(starts)
}

/// The lengths may count the row's padding, or leave it out.
fn from_lengths(name: &str, lengths: &[i64], len: usize, kept: &Range<usize>) -> Checked<Vec<usize>> {
    let mut ends = Vec::new();
    for &length in lengths {
        let Ok(length) = usize::try_from(length) else { bail!("`{name}` gives a document {length} tokens") };
        ends.push(length.saturating_add(ends.last().copied().unwrap_or(0)));
    }
    let total = ends.last().copied().unwrap_or(0);
    ensure!(
        total == len || total == kept.len(),
        "`{name}` accounts for {total} tokens, but `input_ids` has {len}; pack the samples again"
    );
    let skipped = if total == kept.len() { 0 } else { kept.start };
    ends.dedup();
    let ends = ends.into_iter().map(|end| end.saturating_sub(skipped));
    Ok(ends.filter(|end| (1..kept.len()).contains(end)).collect())
}
