//! The bytes that one launch uses, as a bit for each byte and kind of use.

use std::collections::BTreeMap;
use std::ops::Range;

use super::history::Use;

const WORD: u64 = u64::BITS as u64;
const WORDS_PER_PAGE: usize = 64;
const PAGE: u64 = WORD * WORDS_PER_PAGE as u64;

/// The bits of 64 bytes, for each [`Use`].
type Word = [u64; 4];

pub(crate) struct Footprint {
    pages: Vec<[Word; WORDS_PER_PAGE]>,
    /// Indices into `pages`, by page number.
    index: BTreeMap<u64, usize>,
    /// A direct-mapped cache of `index`.
    recent: [(u64, usize); 256],
}

impl Default for Footprint {
    fn default() -> Self {
        Self { pages: Vec::new(), index: BTreeMap::new(), recent: [(u64::MAX, 0); 256] }
    }
}

fn union(word: &Word, kinds: &[Use]) -> u64 {
    kinds.iter().fold(0, |bits, &kind| bits | word[kind as usize])
}

impl Footprint {
    #[inline]
    fn page(&mut self, number: u64) -> &mut [Word; WORDS_PER_PAGE] {
        let slot = &mut self.recent[(number.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as usize];
        if slot.0 != number {
            let index = *self.index.entry(number).or_insert_with(|| {
                self.pages.push([[0; 4]; WORDS_PER_PAGE]);
                self.pages.len() - 1
            });
            *slot = (number, index);
        }
        &mut self.pages[slot.1]
    }

    /// Calls `visit` with each word that `range` touches, its first address, and the bits inside `range`.
    #[inline]
    fn visit(&mut self, range: &Range<u64>, mut visit: impl FnMut(&mut Word, u64, u64)) {
        let mut at = range.start;
        while at < range.end {
            let (page, end) = (self.page(at / PAGE), range.end.min((at | (PAGE - 1)) + 1));
            while at < end {
                let (skipped, length) = (at % WORD, (end - at).min(WORD - at % WORD));
                visit(
                    &mut page[(at % PAGE / WORD) as usize],
                    at - skipped,
                    u64::MAX >> (WORD - length) << skipped,
                );
                at += length;
            }
        }
    }

    #[inline]
    pub fn insert(&mut self, kind: Use, range: &Range<u64>) {
        self.visit(range, |word, _, bits| word[kind as usize] |= bits);
    }

    /// A byte of `range`, and a use of it so far that conflicts with `kind`.
    #[inline]
    pub fn conflict(&mut self, kind: Use, range: &Range<u64>) -> Option<(u64, Use)> {
        let conflicting = Use::ALL.map(|other| if other.conflicts_with(kind) { u64::MAX } else { 0 });
        let mut found = None;
        self.visit(range, |word, start, bits| {
            let common: Word = std::array::from_fn(|other| word[other] & conflicting[other] & bits);
            if union(&common, &Use::ALL) != 0 {
                let (other, bits) =
                    Use::ALL.into_iter().zip(common).find(|&(_, bits)| bits != 0).unwrap_or((kind, 0));
                found.get_or_insert((start + u64::from(bits.trailing_zeros()), other));
            }
        });
        found
    }

    /// All words with their first addresses, in order.
    fn words(&self) -> impl Iterator<Item = (u64, &Word)> {
        self.index.iter().flat_map(|(&number, &index)| {
            self.pages[index].iter().zip(0..).map(move |(word, at)| (number * PAGE + at * WORD, word))
        })
    }

    /// A byte that is both written and read through the non-coherent cache.
    pub fn stale_read(&self) -> Option<u64> {
        self.words().find_map(|(start, word)| {
            let both = word[Use::CachedRead as usize] & union(word, &[Use::Write, Use::Atomic]);
            (both != 0).then(|| start + u64::from(both.trailing_zeros()))
        })
    }

    /// The longest ranges whose bytes all have one of these `kinds` of use.
    pub fn ranges(&self, kinds: &[Use]) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        self.words().for_each(|(address, word)| {
            let mut bits = union(word, kinds);
            while bits != 0 {
                let first = bits.trailing_zeros();
                let end = first + (bits >> first).trailing_ones();
                bits &= u64::MAX.unbounded_shl(end);
                let range = address + u64::from(first)..address + u64::from(end);
                match ranges.last_mut() {
                    Some(last) if last.end == range.start => last.end = range.end,
                    _ => ranges.push(range),
                }
            }
        });
        ranges
    }
}
