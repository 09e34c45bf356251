//! Copies between the host and the GPU. Small ones are packed together, so their number does not matter.

use std::ops::Range;
use std::sync::Arc;

use super::pinned::CHUNK;
use super::{Gpu, Span};
use crate::{Buffer, DType, Result};

/// Some of one span's bytes, in a chunk.
struct Piece {
    /// Which span.
    index: usize,
    bytes: Range<usize>,
    in_chunk: Range<usize>,
}

/// Lays the spans' bytes end to end, and cuts them into chunks.
fn chunks(spans: &[Span]) -> Vec<Vec<Piece>> {
    let (mut chunks, mut filled) = (Vec::<Vec<_>>::new(), CHUNK);
    for (index, span) in spans.iter().enumerate() {
        let mut start = 0;
        while start < span.size() {
            if filled == CHUNK {
                chunks.push(Vec::new());
                filled = 0;
            }
            let len = (span.size() - start).min(CHUNK - filled);
            let piece = Piece { index, bytes: start..start + len, in_chunk: filled..filled + len };
            chunks.last_mut().expect("one was just started").push(piece);
            (start, filled) = (start + len, filled + len);
        }
    }
    chunks
}

/// A chunk as one range of GPU memory.
struct Landing {
    span: Span,
    /// Each piece's own place and its place in `span`. Empty if the chunk is one piece, which needs no packing.
    places: Vec<(Span, Span)>,
    _slab: Option<Buffer>,
}

impl Landing {
    fn new(gpu: &Arc<Gpu>, spans: &[Span], pieces: &[Piece]) -> Result<Self> {
        let place = |piece: &Piece| spans[piece.index].carve(piece.bytes.start, DType::U8, piece.bytes.len());
        if let [piece] = pieces {
            return Ok(Self { span: place(piece), places: Vec::new(), _slab: None });
        }
        let slab = gpu.allocate(DType::U8, pieces.iter().map(|piece| piece.bytes.len()).sum())?;
        let span = gpu.span(slab.view())?;
        let places = pieces.iter().map(|piece| (place(piece), span.range(piece.in_chunk.clone()))).collect();
        Ok(Self { span, places, _slab: Some(slab) })
    }
}

/// Starts copying each of `from` to its span.
///
/// # Safety
/// The spans must be disjoint, and free for the compute stream.
pub(super) unsafe fn upload(gpu: &Arc<Gpu>, from: &[&[u8]], to: &[Span]) -> Result<()> {
    for pieces in chunks(to) {
        let landing = Landing::new(gpu, to, &pieces)?;
        let fill = |chunk: &mut [u8]| {
            for piece in pieces {
                chunk[piece.in_chunk].copy_from_slice(&from[piece.index][piece.bytes]);
            }
        };
        // SAFETY: the slab is new and lives to the end of the round, and the caller vouches for the rest.
        unsafe {
            gpu.compute().upload(landing.span.address(), landing.span.size(), fill)?;
            gpu.compute().copy(landing.places.iter().map(|&(own, packed)| (Some(packed), own)))?;
        }
    }
    Ok(())
}

/// Copies each span to its part of `to`, and waits for that.
///
/// # Safety
/// The spans must be free for the compute stream.
pub(super) unsafe fn download(gpu: &Arc<Gpu>, from: &[Span], to: &mut [&mut [u8]]) -> Result<()> {
    for pieces in chunks(from) {
        let landing = Landing::new(gpu, from, &pieces)?;
        let read = |chunk: &[u8]| {
            for piece in pieces {
                to[piece.index][piece.bytes].copy_from_slice(&chunk[piece.in_chunk]);
            }
        };
        // SAFETY: the slab is new and lives to the end of the round, and the caller vouches for the rest.
        unsafe {
            gpu.compute().copy(landing.places.iter().map(|&(own, packed)| (Some(own), packed)))?;
            gpu.compute().download(landing.span, read)?;
        }
    }
    Ok(())
}
