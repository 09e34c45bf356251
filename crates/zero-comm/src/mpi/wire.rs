//! What ranks send each other over MPI: postcards, and the parcels that they announce.
//!
//! Every postcard has label 0, so those from one rank arrive in the order sent, and is small enough that
//! sending it never waits for its reader. A parcel has a label of its own, which its postcard gives. It is
//! received only once the postcard has been checked, so ranks that disagree never take each other's data.

use std::collections::HashMap;
use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use zero_device::Buffer;

use super::link::{Landing, Link, Piece, Transfer};
use crate::tag::Tag;
use crate::{Call, Result};

/// The most bytes of text on a postcard, and of a note that travels on it.
const ROOM: usize = 1900;

/// A postcard that belongs to no call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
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
    /// The sender starts no more calls. From here on, each notice is a stage that implies those before it.
    Left,
    /// The sender needs nothing more from anyone.
    Closed,
    /// The sender knows that all have closed.
    Done,
}

impl Notice {
    const ALL: [Self; 9] = [
        Self::Claim,
        Self::Heard,
        Self::Question,
        Self::Answer,
        Self::Ping,
        Self::Heartbeat,
        Self::Left,
        Self::Closed,
        Self::Done,
    ];
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Head {
    sender: usize,
    /// A [`Notice`], or 0.
    notice: usize,
    tag: Tag,
    fingerprint: u64,
    label: usize,
    text: usize,
    note: usize,
}

/// A call's postcard, as received.
pub(super) struct Postcard {
    pub fingerprint: u64,
    pub text: String,
    pub note: Note,
    /// The parcel's.
    pub label: c_int,
}

pub(super) enum Note {
    Here(Vec<u8>),
    /// This many bytes come ahead of the parcel, under its label.
    Follows(usize),
}

pub(super) struct Wire {
    pub link: Link,
    inbox: Transfer<Vec<Buffer>>,
    arrived: HashMap<(usize, Tag), Postcard>,
    /// The label of the last parcel to each rank.
    labels: Vec<c_int>,
}

fn listen(link: &mut Link, inbox: Vec<Buffer>) -> Result<Transfer<Vec<Buffer>>> {
    let places = vec![(0, 0..inbox[0].len())];
    link.receive(inbox, &[Landing { peer: None, label: 0, places }])
}

fn bytes(bytes: Vec<u8>) -> Vec<Piece> {
    vec![Piece::whole(Buffer::from_vec(bytes))]
}

impl Wire {
    pub fn new(mut link: Link) -> Result<Self> {
        let inbox = listen(&mut link, vec![Buffer::from_vec(vec![0u8; size_of::<Head>() + 2 * ROOM])])?;
        Ok(Self { inbox, arrived: HashMap::new(), labels: vec![0; link.size], link })
    }

    fn write(&mut self, peer: usize, head: Head, text: &str, note: &[u8]) -> Result<()> {
        let text = &text.as_bytes()[..text.floor_char_boundary(ROOM)];
        let head = Head { sender: self.link.rank, text: text.len(), ..head };
        self.link.send(peer, 0, bytes([bytemuck::bytes_of(&head), text, note].concat())).map(drop)
    }

    pub fn notify(&mut self, peer: usize, notice: Notice, text: &str) -> Result<()> {
        self.write(peer, Head { notice: notice as usize, ..Head::zeroed() }, text, &[])
    }

    /// Sends a call's postcard, and returns the label for its parcel.
    pub fn post(&mut self, peer: usize, tag: Tag, call: &Call, note: &[u8]) -> Result<c_int> {
        let label = self.labels[peer] % self.link.last_label + 1;
        self.labels[peer] = label;
        let (fingerprint, fits) = (call.fingerprint, note.len() <= ROOM);
        let head = Head { tag, fingerprint, label: label as usize, note: note.len(), ..Head::zeroed() };
        self.write(peer, head, &call.text, if fits { note } else { &[] })?;
        if !fits {
            self.link.send(peer, label, bytes(note.to_vec()))?;
        }
        Ok(label)
    }

    pub fn take(&mut self, peer: usize, tag: Tag) -> Option<Postcard> {
        self.arrived.remove(&(peer, tag))
    }

    /// Lets MPI work, and adds the notices that came to `notices`. Returns whether any message finished.
    pub fn poll(&mut self, notices: &mut Vec<(usize, Notice, String)>) -> Result<bool> {
        let mut moved = self.link.test()?;
        while let Some(inbox) = self.inbox.take() {
            let (head, rest) = inbox[0].as_slice::<u8>()?.split_at(size_of::<Head>());
            let head: Head = bytemuck::pod_read_unaligned(head);
            let (text, note) = rest.split_at(head.text);
            let text = String::from_utf8_lossy(text).into_owned();
            if let Some(notice) = Notice::ALL.into_iter().find(|&notice| notice as usize == head.notice) {
                notices.push((head.sender, notice, text));
            } else {
                let note = match head.note {
                    len @ ..=ROOM => Note::Here(note[..len].to_vec()),
                    len => Note::Follows(len),
                };
                let postcard =
                    Postcard { fingerprint: head.fingerprint, text, note, label: head.label as c_int };
                self.arrived.insert((head.sender, head.tag), postcard);
            }
            self.inbox = listen(&mut self.link, inbox)?;
            moved |= self.link.test()?;
        }
        Ok(moved)
    }
}
