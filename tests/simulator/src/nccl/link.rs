//! The connection between two ranks of a communicator. It never blocks.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use crate::gpu::Contents;

/// Messages keep their order within a channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    /// A rank's share of a collective.
    Collective,
    /// What `ncclSend` sends.
    Data,
    /// That `ncclRecv` took it.
    Receipt,
    Hello,
    Split,
    /// Part of the search for a deadlock.
    Probe,
    Finding,
}

const CHANNELS: usize = Channel::Finding as usize + 1;
/// A message starts with its channel, its number, and the lengths of its text and its contents.
const HEADER: usize = 4 * size_of::<u64>();

/// Whether a channel's messages can let a waiting group finish.
fn is_traffic(channel: usize) -> bool {
    channel <= Channel::Receipt as usize
}

#[derive(Clone, Default)]
pub(super) struct Message {
    pub number: u64,
    pub text: String,
    pub contents: Contents,
}

/// The default is a rank's link to itself.
#[derive(Default)]
pub(super) struct Link {
    socket: Option<UnixStream>,
    outgoing: VecDeque<u8>,
    incoming: Vec<u8>,
    queues: [VecDeque<Message>; CHANNELS],
    /// Whether the peer has gone. All that it sent before is in the queues.
    pub closed: bool,
    /// Messages of traffic so far; when the two ends agree, none is on its way.
    pub sent: u64,
    pub received: u64,
}

impl Link {
    pub fn new(socket: UnixStream) -> Self {
        socket.set_nonblocking(true).expect("a new socket can be made non-blocking");
        Self { socket: Some(socket), ..Self::default() }
    }

    pub fn send(&mut self, channel: Channel, message: Message) {
        self.sent += u64::from(is_traffic(channel as usize));
        if self.socket.is_none() {
            return self.deliver(channel as usize, message);
        }
        let Message { number, text, contents: Contents { bytes, written } } = &message;
        let header = [channel as u64, *number, text.len() as u64, bytes.len() as u64].map(u64::to_le_bytes);
        for part in [header.as_flattened(), text.as_bytes(), bytes, written] {
            self.outgoing.extend(part);
        }
        self.flush();
    }

    pub fn peek(&self, channel: Channel) -> Option<&Message> {
        self.queues[channel as usize].front()
    }

    pub fn take(&mut self, channel: Channel) -> Option<Message> {
        self.queues[channel as usize].pop_front()
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Moves what can be moved, in both directions.
    pub fn pump(&mut self) {
        self.flush();
        let Some(socket) = self.socket.as_mut().filter(|_| !self.closed) else { return };
        // On an error, `read_to_end` keeps what it has read.
        self.closed =
            !socket.read_to_end(&mut self.incoming).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        while let Some((channel, message)) = self.next_message() {
            self.deliver(channel, message);
        }
    }

    fn flush(&mut self) {
        let Some(socket) = &mut self.socket else { return };
        while !self.outgoing.is_empty() {
            match socket.write(self.outgoing.as_slices().0) {
                Ok(length) => drop(self.outgoing.drain(..length)),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return;
                }
                Err(_) => self.outgoing.clear(),
            }
        }
    }

    fn next_message(&mut self) -> Option<(usize, Message)> {
        let (header, body) = self.incoming.split_at_checked(HEADER)?;
        let [channel, number, text, length] =
            std::array::from_fn(|field| u64::from_le_bytes(header.as_chunks().0[field]));
        let (text, body) = body.split_at_checked(text as usize)?;
        let (bytes, body) = body.split_at_checked(length as usize)?;
        let (written, rest) = body.split_at_checked(length as usize)?;
        let contents = Contents { bytes: bytes.to_vec(), written: written.to_vec() };
        let message = Message { number, text: String::from_utf8_lossy(text).into(), contents };
        let used = self.incoming.len() - rest.len();
        self.incoming.drain(..used);
        Some((channel as usize, message))
    }

    fn deliver(&mut self, channel: usize, message: Message) {
        self.received += u64::from(is_traffic(channel));
        self.queues[channel].push_back(message);
    }
}
