//! Any range of an encoded parameter from a source, which holds either its values or its blocks.

mod files;

use std::ops::Range;

use zero_device::{Buffer, DType, DecodeJob, Device, EncodeJob, Slice, SliceMut};

use crate::error::{Error, Result};
use crate::param::{self, Layout, ParamSpec};
use crate::source::{self, Source};
use crate::storage::PIECE;

/// Elements that are quantised at a time.
const STEP: usize = 1 << 18;

/// Cuts `blocks` into steps. An empty range is one step, as a source is asked even for that.
fn steps(layout: Layout, blocks: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let step = (STEP / layout.codec.block_len()).max(1);
    (blocks.start..blocks.end.max(blocks.start + 1))
        .step_by(step)
        .map(move |at| at..blocks.end.min(at + step))
}

fn held_encoded(source: &dyn Source, spec: &ParamSpec, first: usize, out: &mut [u8]) -> Result<bool> {
    source.fill_encoded(spec, first, out).map_err(Error::callback(|| format!("loading `{}`", spec.name())))
}

fn values(source: &dyn Source, spec: &ParamSpec, elements: Range<usize>) -> Result<Buffer> {
    let mut values = Device::host().zeros(spec.dtype(), elements.len())?;
    source::fill(source, spec, elements.start, values.host_mut()?).map(|()| values)
}

/// The largest magnitudes under some consecutive scales that blocks share. It is empty where they share none.
#[derive(Default)]
pub(crate) struct Magnitudes {
    first: usize,
    /// As bits, which order as the numbers do, and travel exactly.
    bits: Vec<u32>,
}

impl Magnitudes {
    /// Those among the elements of `blocks`.
    pub fn scan(source: &dyn Source, spec: &ParamSpec, layout: Layout, blocks: Range<usize>) -> Result<Self> {
        if !layout.shares_scales() || held_encoded(source, spec, blocks.start, &mut [])? {
            return Ok(Self::default());
        }
        let scales = layout.scales(&blocks);
        let mut bits = vec![0; scales.len()];
        for step in steps(layout, blocks) {
            let elements = layout.elements(&step);
            let wide = Device::host().cast(&values(source, spec, elements.clone())?, DType::F32)?;
            for block in step {
                let own = layout.elements(&(block..block + 1));
                let own = &wide.as_slice::<f32>()?[own.start - elements.start..][..own.len()];
                let most = &mut bits[layout.scale_of(block) - scales.start];
                *most = own.iter().fold(*most, |most, value| most.max(value.abs().to_bits()));
            }
        }
        Ok(Self { first: scales.start, bits })
    }

    /// Those of the first and the last band, which other ranks may have part of, each after the place of its first.
    pub fn edges(&self, layout: Layout) -> Vec<(usize, Vec<u32>)> {
        let mut bands = self.bits.chunks(layout.across).enumerate();
        let edges = [bands.next(), bands.next_back()].into_iter().flatten();
        edges.map(|(band, bits)| (self.first + band * layout.across, bits.to_vec())).collect()
    }

    /// Takes in one of another rank's [`edges`](Self::edges).
    pub fn merge(&mut self, (first, bits): (usize, Vec<u32>)) {
        let own = first.checked_sub(self.first).and_then(|at| self.bits.get_mut(at..));
        own.into_iter().flatten().zip(bits).for_each(|(own, other)| *own = other.max(*own));
    }
}

/// The encoded `blocks`. Those that come as they are must decode to finite values, like any weights.
fn encoded(
    source: &dyn Source,
    spec: &ParamSpec,
    layout: Layout,
    shared: &Magnitudes,
    blocks: Range<usize>,
) -> Result<Buffer> {
    let (host, codec, elements) = (Device::host(), layout.codec.skip(blocks.start), layout.elements(&blocks));
    let mut bytes = host.zeros(DType::U8, blocks.len() * codec.block_bytes())?;
    if held_encoded(source, spec, blocks.start, bytes.as_mut_slice()?)? {
        let decoded = decoded(spec, layout, &blocks, &bytes)?;
        return source::check_finite(spec, elements.start, decoded.host()?.bytes()).map(|()| bytes);
    }
    let magnitude =
        |block| shared.bits.get(layout.scale_of(block) - shared.first).copied().map(f32::from_bits);
    let magnitudes = layout.shares_scales().then(|| {
        let all = blocks.map(magnitude).collect::<Option<_>>().map(Buffer::from_vec);
        all.ok_or_else(|| spec.error("is encoded in only part of its source; supply all of it one way"))
    });
    let (magnitudes, values) = (magnitudes.transpose()?, values(source, spec, elements)?);
    let job = EncodeJob::new(codec, values.view(), bytes.view_mut());
    host.encode(vec![match &magnitudes {
        Some(magnitudes) => job.with_magnitudes(magnitudes.view()),
        None => job,
    }])?;
    Ok(bytes)
}

fn decoded(spec: &ParamSpec, layout: Layout, blocks: &Range<usize>, bytes: &Buffer) -> Result<Buffer> {
    let host = Device::host();
    let mut values = host.zeros(spec.dtype(), layout.elements(blocks).len())?;
    host.decode(vec![DecodeJob::new(layout.codec.skip(blocks.start), bytes.view(), values.view_mut())])?;
    Ok(values)
}

/// Copies what `from`, whose first element is number `from_start`, has in common with `to`.
fn copy_overlap(from: Slice<'_>, from_start: usize, to: SliceMut<'_>, to_start: usize) {
    let (start, end) = (from_start.max(to_start), (from_start + from.len()).min(to_start + to.len()));
    if start < end {
        let from = from.range(start - from_start..end - from_start);
        to.range(start - to_start..end - to_start).bytes().copy_from_slice(from.bytes());
    }
}

/// Writes the stored bytes from `start` on. It reads only the blocks that they are part of.
pub(crate) fn fill_blocks(
    source: &dyn Source,
    spec: &ParamSpec,
    layout: Layout,
    shared: &Magnitudes,
    start: usize,
    mut out: SliceMut<'_>,
) -> Result<()> {
    let size = layout.codec.block_bytes();
    for step in steps(layout, start / size..(start + out.len()).div_ceil(size)) {
        let bytes = encoded(source, spec, layout, shared, step.clone())?;
        copy_overlap(bytes.host()?, step.start * size, out.reborrow(), start);
    }
    Ok(())
}

/// Shows `look` all of a parameter as it would be [stored](ParamSpec::stored), a piece at a time, each with the index
/// of its first element.
pub(crate) fn for_each_stored_piece(
    source: &dyn Source,
    spec: &ParamSpec,
    mut look: impl FnMut(usize, Slice<'_>) -> Result<()>,
) -> Result<()> {
    let Some(layout) = spec.layout() else { return source::for_each_piece(source, spec, look) };
    let (shared, len) = (Magnitudes::scan(source, spec, layout, 0..layout.blocks())?, spec.stored().numel());
    let mut bytes = vec![0u8; len.min(PIECE)];
    for start in (0..len).step_by(PIECE) {
        let piece = &mut bytes[..PIECE.min(len - start)];
        fill_blocks(source, spec, layout, &shared, start, SliceMut::new(piece))?;
        look(start, Slice::new(piece))?;
    }
    Ok(())
}

impl ParamSpec {
    /// Writes the values that a partition would compute with, from element `start` on, with no ranks: those of
    /// `source`, after any encoding. They are rounded to its dtype, and then to that of `out`.
    ///
    /// ```
    /// use zero_partition::device::SliceMut;
    /// use zero_partition::{DType, Encoding, Init, Initialiser, ParamSpec};
    ///
    /// let spec = ParamSpec::new("w", [64], DType::F32).init(Init::Uniform { low: -1.0, high: 1.0 }).frozen();
    /// let mut seen = vec![0f32; 64];
    /// spec.encoded(Encoding::NF4).fill_decoded(&Initialiser::new(0), 0, SliceMut::new(&mut seen))?;
    /// seen.sort_by(f32::total_cmp);
    /// seen.dedup();
    /// assert!(seen.len() <= 16);
    /// # Ok::<(), zero_partition::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the declaration is impossible, the range is outside the parameter, or the source fails or gives a value
    /// that is not finite.
    pub fn fill_decoded(&self, source: &dyn Source, start: usize, mut out: SliceMut<'_>) -> Result<()> {
        param::check(std::slice::from_ref(self))?;
        let (end, dtype) = (start.saturating_add(out.len()), out.dtype());
        if end > self.numel() {
            return Err(self.error(format!("has no elements {start} to {end}; ask for a range inside it")));
        }
        let mut write = |first, values: Buffer| {
            copy_overlap(Device::host().cast(&values, dtype)?.host()?, first, out.reborrow(), start);
            Ok::<_, Error>(())
        };
        let Some(layout) = self.layout().filter(|_| start < end) else {
            let step = |at: usize| write(at, values(source, self, at..end.min(at + STEP))?);
            return (start..end).step_by(STEP).try_for_each(step);
        };
        let blocks = layout.codec.block_of(start)..layout.codec.blocks(end);
        let (bands, band) = (layout.bands(&blocks), layout.across * layout.down);
        let shared = Magnitudes::scan(
            source,
            self,
            layout,
            bands.start * band..layout.blocks().min(bands.end * band),
        )?;
        for step in steps(layout, blocks) {
            let bytes = encoded(source, self, layout, &shared, step.clone())?;
            write(layout.elements(&step).start, decoded(self, layout, &step, &bytes)?)?;
        }
        Ok(())
    }
}
