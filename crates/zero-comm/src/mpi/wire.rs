//! What ranks send each other over MPI: envelopes, and the payloads that they announce.
//!
//! Every envelope has label 0, so those from one rank arrive in the order sent, and is small enough that
//! sending it never waits for its reader. A payload has a label of its own, which its envelope gives. It is
//! received only once the envelope has been checked, so ranks that disagree never take each other's data.

use std::collections::HashMap;
use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use zero_device::Buffer;

use super::link::{Link, Piece, Region, Transfer};
use crate::tag::Tag;
use crate::{Call, Result};

/// The most bytes of text in an envelope, and of metadata that travels in it.
const MOST_INLINE: usize = 1900;

/// An envelope that belongs to no call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Notice {
    /// The sender has failed, and knew of no other failure. The text is the cause.
    Claim = 1,
    /// The sender has heard a claim, so it makes none after this.
    Heard,
    /// Asks for an answer.
    Question,
    /// The text is the call that the sender waits in, if any.
    Answer,
    /// Asks for a heartbeat.
    Ping,
    Heartbeat,
    /// Asks to be told when the receiver has left.
    Follow,
    /// The sender starts no more calls, and has done its part of all its collectives.
    Left,
    /// The sender has printed the cause that it claimed.
    Closed,
    /// The sender and all ranks below it are in the next of the barriers that end the job.
    Report,
    /// All ranks are in that barrier.
    Release,
}

impl Notice {
    const ALL: [Self; 11] = [
        Self::Claim,
        Self::Heard,
        Self::Question,
        Self::Answer,
        Self::Ping,
        Self::Heartbeat,
        Self::Follow,
        Self::Left,
        Self::Closed,
        Self::Report,
        Self::Release,
    ];
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    sender: usize,
    /// A [`Notice`], or 0.
    notice: usize,
    tag: Tag,
    fingerprint: u64,
    label: usize,
    text: usize,
    metadata: usize,
}

/// A call's envelope, as received.
pub(super) struct Envelope {
    pub fingerprint: u64,
    pub text: String,
    pub metadata: Metadata,
    /// The payload's.
    pub label: c_int,
}

pub(super) enum Metadata {
    Inline(Vec<u8>),
    /// This many bytes come ahead of the payload, under its label.
    Follows(usize),
}

pub(super) struct Wire {
    pub link: Link,
    inbox: Transfer<Vec<Buffer>>,
    arrived: HashMap<(usize, Tag), Envelope>,
    /// The label of the last payload to each rank.
    labels: Vec<c_int>,
}

fn listen(link: &mut Link, inbox: Vec<Buffer>) -> Result<Transfer<Vec<Buffer>>> {
    let ranges = vec![(0, 0..inbox[0].len())];
    link.transfer(inbox, &[], &[Region { peer: None, label: 0, ranges }])
}

fn bytes(bytes: Vec<u8>) -> Vec<Piece> {
    vec![Piece::whole(Buffer::from_vec(bytes))]
}

impl Wire {
    pub fn new(mut link: Link) -> Result<Self> {
        let inbox =
            listen(&mut link, vec![Buffer::from_vec(vec![0u8; size_of::<Header>() + 2 * MOST_INLINE])])?;
        Ok(Self { inbox, arrived: HashMap::new(), labels: vec![0; link.size], link })
    }

    fn write(&mut self, peer: usize, header: Header, text: &str, metadata: &[u8]) -> Result<()> {
        let text = &text.as_bytes()[..text.floor_char_boundary(MOST_INLINE)];
        let header = Header { sender: self.link.rank, text: text.len(), ..header };
        self.link.send(peer, 0, bytes([bytemuck::bytes_of(&header), text, metadata].concat())).map(drop)
    }

    pub fn notify(&mut self, peer: usize, notice: Notice, text: &str) -> Result<()> {
        self.write(peer, Header { notice: notice as usize, ..Header::zeroed() }, text, &[])
    }

    /// Sends a call's envelope, and returns the label for its payload.
    pub fn post(&mut self, peer: usize, tag: Tag, call: &Call, metadata: &[u8]) -> Result<c_int> {
        let label = self.labels[peer] % self.link.last_label + 1;
        self.labels[peer] = label;
        let (fingerprint, fits) = (call.fingerprint, metadata.len() <= MOST_INLINE);
        let header =
            Header { tag, fingerprint, label: label as usize, metadata: metadata.len(), ..Header::zeroed() };
        self.write(peer, header, &call.text, if fits { metadata } else { &[] })?;
        if !fits {
            self.link.send(peer, label, bytes(metadata.to_vec()))?;
        }
        Ok(label)
    }

    pub fn take(&mut self, peer: usize, tag: Tag) -> Option<Envelope> {
        self.arrived.remove(&(peer, tag))
    }

    /// Lets MPI work, and adds the notices that came to `notices`. Returns whether any message finished.
    pub fn poll(&mut self, notices: &mut Vec<(usize, Notice, String)>) -> Result<bool> {
        let mut moved = self.link.test()?;
        while let Some(inbox) = self.inbox.take() {
            let (header, rest) = inbox[0].as_slice::<u8>()?.split_at(size_of::<Header>());
            let header: Header = bytemuck::pod_read_unaligned(header);
            let (text, metadata) = rest.split_at(header.text);
            let text = String::from_utf8_lossy(text).into_owned();
            if let Some(notice) = Notice::ALL.into_iter().find(|&notice| notice as usize == header.notice) {
                notices.push((header.sender, notice, text));
            } else {
                let metadata = match header.metadata {
                    len @ ..=MOST_INLINE => Metadata::Inline(metadata[..len].to_vec()),
                    len => Metadata::Follows(len),
                };
                let envelope = Envelope {
                    fingerprint: header.fingerprint,
                    text,
                    metadata,
                    label: header.label as c_int,
                };
                self.arrived.insert((header.sender, header.tag), envelope);
            }
            self.inbox = listen(&mut self.link, inbox)?;
            moved |= self.link.test()?;
        }
        Ok(moved)
    }
}
