//! Quantising and dequantising on a stream.

use zero_kernels::cuda::{Decode, Encode, Operand, Table};

use super::{Gpu, Span, Stream};
use crate::{Codec, DType, DecodeJob, EncodeJob, Result};

/// The address of `bytes`, which must be the blocks of `len` elements.
fn blocks(codec: Codec, len: usize, bytes: Span) -> u64 {
    let fits = bytes.dtype() == DType::U8 && bytes.len() == codec.bytes(len);
    assert!(fits && bytes.address().is_multiple_of(4), "{bytes:?} is not {len} elements in {codec:?}");
    bytes.address()
}

fn encode_row(codec: Codec, from: Span, magnitudes: Option<Span>, to: Span) -> Encode {
    Encode {
        codec: codec.into(),
        from: from.operand(),
        elements: from.len(),
        magnitudes: magnitudes.map_or(0, Span::address),
        to: blocks(codec, from.len(), to),
        len: codec.blocks(from.len()),
    }
}

impl Stream<'_> {
    /// Does what [`EncodeJob`]s describe, in one launch. Each job is a codec, the values and their blocks.
    ///
    /// # Errors
    /// If the driver fails.
    ///
    /// # Panics
    /// If a job has a dtype, length or alignment that [`EncodeJob::new`] rules out.
    ///
    /// # Safety
    /// The spans must be free for this stream, and no destination may overlap another span.
    pub unsafe fn encode(&self, jobs: impl IntoIterator<Item = (Codec, Span, Span)>) -> Result<()> {
        let table = jobs.into_iter().map(|(codec, from, to)| encode_row(codec, from, None, to)).collect();
        // SAFETY: the rows stay inside the spans, which the caller vouches for.
        unsafe { self.launch::<Encode>(&table, u64::MAX, None) }
    }

    /// Does what [`DecodeJob`]s describe, in one launch. Each job is the arguments of [`DecodeJob::sum`].
    ///
    /// # Errors
    /// If the driver fails.
    ///
    /// # Panics
    /// If a job has a dtype, length or alignment that [`EncodeJob::new`] rules out.
    ///
    /// # Safety
    /// The spans must be free for this stream, and no destination may overlap another span.
    pub unsafe fn decode(
        &self,
        jobs: impl IntoIterator<Item = (Codec, Vec<Span>, Span, bool)>,
    ) -> Result<()> {
        let mut table = Table::default();
        for (codec, terms, to, fresh) in jobs {
            let terms =
                table.terms(terms.into_iter().map(|term| Operand::bytes(blocks(codec, to.len(), term))));
            table.push(Decode {
                codec: codec.into(),
                to: to.operand(),
                len: to.len(),
                fresh: fresh.into(),
                terms,
            });
        }
        // SAFETY: the rows stay inside the spans, which the caller vouches for.
        unsafe { self.launch(&table, u64::MAX, None) }
    }
}

pub(crate) fn encode(gpu: &Gpu, jobs: Vec<EncodeJob<'_>>) -> Result<()> {
    let row = |job: &EncodeJob<'_>| {
        let magnitudes = job.magnitudes.map(|view| gpu.span(view)).transpose()?;
        Ok(encode_row(job.codec, gpu.span(job.from)?, magnitudes, gpu.span(job.to.as_view())?))
    };
    let table = jobs.iter().map(row).collect::<Result<Table<_>>>()?;
    // SAFETY: `EncodeJob::check` compared the lengths and dtypes, and the jobs' borrows do the rest, as in `jobs`.
    unsafe { gpu.compute().launch(&table, u64::MAX, None) }
}

pub(crate) fn decode(gpu: &Gpu, jobs: Vec<DecodeJob<'_>>) -> Result<()> {
    let spans = |job: &DecodeJob<'_>| {
        let terms = job.terms.iter().map(|&term| gpu.span(term)).collect::<Result<_>>()?;
        Ok((job.codec, terms, gpu.span(job.to.as_view())?, job.fresh))
    };
    let jobs = jobs.iter().map(spans).collect::<Result<Vec<_>>>()?;
    // SAFETY: the jobs' borrows keep the spans free, as in `jobs`.
    unsafe { gpu.compute().decode(jobs) }
}
