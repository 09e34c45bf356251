//! How calls are numbered, so that what a peer sent is matched with the call that expects it.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Call, Error, Result};

/// A call's place in the order of its group's collectives, or of the messages between two ranks.
#[derive(Clone, Copy, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Tag {
    pub channel: u64,
    pub sequence: u64,
}

impl Tag {
    /// The tag of what a gateway passes on within its machine at the end of this collective.
    #[cfg(feature = "mpi")]
    pub fn relay(self) -> Self {
        Self { channel: self.channel ^ (1 << 63), ..self }
    }

    /// Checks that `peer`'s call with this tag, given by its fingerprint and text, is `rank`'s call.
    pub fn compare(self, rank: usize, mine: &Call, peer: usize, theirs: (u64, &str)) -> Result<()> {
        if mine.fingerprint == theirs.0 {
            return Ok(());
        }
        let (mine, theirs) = (mine.text.clone(), theirs.1.to_owned());
        Err(Error::Mismatch { sequence: self.sequence + 1, rank, mine, peer, theirs })
    }
}

/// One member's count of its calls in a group.
pub(crate) struct Numbering {
    /// Collectives use this channel, and messages its complement.
    channel: u64,
    collectives: AtomicU64,
    splits: AtomicU64,
    /// Messages so far, by member.
    sent: Vec<AtomicU64>,
    received: Vec<AtomicU64>,
}

fn next(count: &AtomicU64) -> u64 {
    count.fetch_add(1, Ordering::Relaxed)
}

impl Numbering {
    pub fn new(channel: u64, members: usize) -> Self {
        let counts = || (0..members).map(|_| AtomicU64::new(0)).collect();
        Self { channel, collectives: 0.into(), splits: 0.into(), sent: counts(), received: counts() }
    }

    pub fn collective(&self) -> Tag {
        Tag { channel: self.channel, sequence: next(&self.collectives) }
    }

    pub fn send(&self, member: usize) -> Tag {
        Tag { channel: !self.channel, sequence: next(&self.sent[member]) }
    }

    pub fn receive(&self, member: usize) -> Tag {
        Tag { channel: !self.channel, sequence: next(&self.received[member]) }
    }

    /// The channel of the next groups split from this one. They share no rank, so they can share it.
    pub fn split(&self) -> u64 {
        Call::new("").about((self.channel, next(&self.splits))).fingerprint
    }
}
