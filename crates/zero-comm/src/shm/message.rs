//! Messages: what one rank shows to others in shared memory. Ranks are numbered as on their machine.
//!
//! A message fills the start of one of the sender's segments: an acknowledgement flag per rank, a [`Header`], a
//! table of [`Part`]s, the call's text, some metadata, and then the parts that had to be copied. A part that already
//! lies in shared memory, such as a shard, is only pointed to. From posting until every reader has acknowledged it,
//! the sender changes none of this; that is the rule that makes the readers' buffers sound.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use zero_device::{Buffer, DType, Device, View};

use super::control::{ControlBlock, Presence};
use super::file::{Extent, Mapping};
use crate::transport::{dtype_code, dtype_of};
use crate::{Call, Message, Result};

/// Parts start on cache lines.
const ALIGN: usize = 64;
/// Spare segments kept for later messages.
const MOST_SPARE: usize = 64;
/// Peers' segments kept mapped. Most of any excess are holes by now.
const MOST_MAPPED: usize = 4096;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    fingerprint: u64,
    parts: usize,
    text: usize,
    metadata: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Part {
    /// Empty for the message's own segment.
    segment: Extent,
    at: usize,
    len: usize,
    dtype: usize,
}

/// A buffer to put in a message.
pub(crate) enum Payload<'a> {
    Copy(View<'a>),
    /// Read in place if it is in shared memory, and held until then so that nobody can write to it.
    Loan(&'a Arc<Buffer>),
}

/// A posted message, as its sender keeps it.
pub(super) struct Outgoing {
    segment: Arc<Mapping>,
    readers: Vec<usize>,
    loans: Vec<Arc<Buffer>>,
}

impl Outgoing {
    pub fn extent(&self) -> Extent {
        self.segment.extent
    }

    /// The readers that may yet read it: they have neither set their acknowledgements nor left.
    pub fn awaited(&self, control: &ControlBlock) -> impl Iterator<Item = usize> {
        let unread = self
            .readers
            .iter()
            .copied()
            .filter(|&rank| acknowledgement(&self.segment, rank).load(Acquire) == 0);
        unread.filter(|&rank| control.presence(rank) != Presence::Left)
    }

    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    pub fn loans_of(&self, buffer: &Arc<Buffer>) -> usize {
        self.loans.iter().filter(|loan| Arc::ptr_eq(loan, buffer)).count()
    }
}

fn acknowledgement(segment: &Mapping, rank: usize) -> &AtomicU8 {
    &segment.atomics(rank, 1)[0]
}

fn header_at(control: &ControlBlock) -> usize {
    control.ranks().next_multiple_of(ALIGN)
}

/// A message being read. Dropping it sets the acknowledgement.
pub(crate) struct Incoming {
    pub fingerprint: u64,
    pub text: String,
    pub metadata: Vec<u8>,
    parts: Vec<Buffer>,
    segment: Arc<Mapping>,
    control: Arc<ControlBlock>,
    sender: usize,
    reader: usize,
}

impl Incoming {
    pub fn parts(&self) -> &[Buffer] {
        &self.parts
    }

    /// A copy of the metadata and the parts.
    pub fn into_message(mut self, device: &Device) -> Result<Message> {
        let buffers =
            self.parts.iter().map(|part| device.cast(part, part.dtype())).collect::<Result<_, _>>()?;
        Ok(Message { header: std::mem::take(&mut self.metadata), buffers })
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        acknowledgement(&self.segment, self.reader).store(1, Release);
        self.control.wake(self.sender);
    }
}

/// One rank's segments and its mappings of its peers'.
pub(super) struct Segments {
    control: Arc<ControlBlock>,
    /// Segments that hold shards, by address.
    shard_segments: BTreeMap<usize, Weak<Mapping>>,
    /// Oldest first.
    spare: Vec<Arc<Mapping>>,
    mapped: HashMap<Extent, Arc<Mapping>>,
}

impl Segments {
    pub fn new(control: Arc<ControlBlock>) -> Self {
        Self { control, shard_segments: BTreeMap::new(), spare: Vec::new(), mapped: HashMap::new() }
    }

    /// Zeroed buffers in one new segment, which messages can lend.
    pub fn alloc(&mut self, buffers: &[(DType, usize)]) -> Result<Vec<Buffer>> {
        let room = |&(dtype, len): &(DType, usize)| (len * dtype.size()).next_multiple_of(ALIGN);
        let holder = Arc::new(self.control.allocate(buffers.iter().map(room).sum())?);
        self.shard_segments.retain(|_, holder| holder.strong_count() > 0);
        self.shard_segments.insert(holder.address(), Arc::downgrade(&holder));
        let mut end = 0;
        let carve = |buffer: &(DType, usize)| {
            let at = end;
            end += room(buffer);
            // SAFETY: the ranges are disjoint. Peers read one only while a message holds its buffer's `Arc`,
            // and then nobody can borrow it mutably.
            unsafe { holder.buffer(at, buffer.0, buffer.1) }
        };
        Ok(buffers.iter().map(carve).collect())
    }

    /// The segment that holds `bytes`, and their place in it. It is most often the `last` one found.
    fn segment_of(&self, bytes: &[u8], last: &mut Option<Arc<Mapping>>) -> Option<(Extent, usize)> {
        let address = bytes.as_ptr() as usize;
        let place = |holder: &Arc<Mapping>| {
            let at = address.checked_sub(holder.address())?;
            (at + bytes.len() <= holder.extent.len as usize).then_some((holder.extent, at))
        };
        last.as_ref().and_then(place).or_else(|| {
            *last = self.shard_segments.range(..=address).next_back()?.1.upgrade();
            last.as_ref().and_then(place)
        })
    }

    /// The smallest spare segment that fits without much waste, or a new one with room to be reused.
    fn segment(&mut self, bytes: usize) -> Result<Arc<Mapping>> {
        let fits = bytes as u64..=(bytes as u64 * 2).max(1 << 16);
        let spare = self.spare.iter().map(|segment| segment.extent.len).enumerate();
        match spare.filter(|(_, len)| fits.contains(len)).min_by_key(|&(_, len)| len) {
            Some((index, _)) => Ok(self.spare.remove(index)),
            None => {
                Ok(Arc::new(self.control.allocate(bytes.next_multiple_of(bytes.next_power_of_two() / 16))?))
            }
        }
    }

    pub fn write(
        &mut self,
        readers: &[usize],
        call: &Call,
        metadata: &[u8],
        payloads: &[Payload<'_>],
    ) -> Result<Outgoing> {
        let header = Header {
            fingerprint: call.fingerprint,
            parts: payloads.len(),
            text: call.text.len(),
            metadata: metadata.len(),
        };
        let start = header_at(&self.control);
        let mut end =
            start + size_of::<Header>() + header.parts * size_of::<Part>() + header.text + header.metadata;
        let (mut parts, mut loans, mut copies) = (Vec::with_capacity(header.parts), Vec::new(), Vec::new());
        let mut holder = None;
        for payload in payloads {
            let (data, loan) = match payload {
                Payload::Copy(view) => (view.host()?, None),
                Payload::Loan(buffer) => (buffer.host()?, Some(*buffer)),
            };
            let (segment, at) =
                match loan.and_then(|loan| Some((loan, self.segment_of(data.bytes(), &mut holder)?))) {
                    Some((loan, place)) => {
                        loans.push(loan.clone());
                        place
                    }
                    None => {
                        let at = end.next_multiple_of(ALIGN);
                        end = at + data.bytes().len();
                        copies.push((at, data.bytes()));
                        (Extent::zeroed(), at)
                    }
                };
            parts.push(Part { segment, at, len: data.len(), dtype: dtype_code(data.dtype()) });
        }

        let segment = self.segment(end)?;
        // SAFETY: the segment is new, or every reader of its last message has set its acknowledgement.
        let mut page = unsafe { segment.buffer(start, DType::U8, end - start) };
        let page = page.as_mut_slice::<u8>()?;
        let front =
            [bytemuck::bytes_of(&header), bytemuck::cast_slice(&parts), call.text.as_bytes(), metadata]
                .concat();
        for (at, bytes) in [(start, &front[..])].into_iter().chain(copies) {
            page[at - start..][..bytes.len()].copy_from_slice(bytes);
        }
        readers.iter().for_each(|&rank| acknowledgement(&segment, rank).store(0, Relaxed));
        Ok(Outgoing { segment, readers: readers.to_vec(), loans })
    }

    /// Takes back a message that all have read.
    pub fn recycle(&mut self, sent: Outgoing) {
        self.spare.push(sent.segment);
        if self.spare.len() > MOST_SPARE {
            self.spare.remove(0);
        }
    }

    fn map(&mut self, extent: Extent) -> Result<Arc<Mapping>> {
        if let Some(mapping) = self.mapped.get(&extent) {
            return Ok(mapping.clone());
        }
        if self.mapped.len() >= MOST_MAPPED {
            self.mapped.clear();
        }
        let mapping = Arc::new(Mapping::open(&self.control.file, extent)?);
        self.mapped.insert(extent, mapping.clone());
        Ok(mapping)
    }

    /// Opens the message that `sender` posted to `reader` in the segment at `extent`.
    pub fn read(&mut self, sender: usize, reader: usize, extent: Extent) -> Result<Incoming> {
        let segment = self.map(extent)?;
        let start = header_at(&self.control);
        // SAFETY: the sender leaves the segment alone until the acknowledgement, which only the `Incoming` sets.
        let page = unsafe { segment.buffer(start, DType::U8, extent.len as usize - start) };
        let (header, rest) = page.as_slice::<u8>()?.split_at(size_of::<Header>());
        let header: Header = *bytemuck::from_bytes(header);
        let (table, rest) = rest.split_at(header.parts * size_of::<Part>());
        let (text, rest) = rest.split_at(header.text);

        let mut parts = Vec::with_capacity(header.parts);
        let mut holder = segment.clone();
        for part in bytemuck::cast_slice::<u8, Part>(table) {
            let wanted = if part.segment.len == 0 { extent } else { part.segment };
            if holder.extent != wanted {
                holder = self.map(wanted)?;
            }
            // SAFETY: the sender leaves its loans alone until the acknowledgement too, and the `Incoming` lends the
            // buffers only to be read and only while it lives.
            parts.push(unsafe { holder.buffer(part.at, dtype_of(part.dtype), part.len) });
        }
        let (text, metadata) = (String::from_utf8_lossy(text).into_owned(), rest[..header.metadata].to_vec());
        let control = self.control.clone();
        Ok(Incoming {
            fingerprint: header.fingerprint,
            text,
            metadata,
            parts,
            segment,
            control,
            sender,
            reader,
        })
    }
}
