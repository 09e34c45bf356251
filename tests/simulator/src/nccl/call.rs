//! One collective, send or receive: what it sends when it starts, and what it does with what arrives.

use std::ops::Range;

use super::communicator::Communicator;
use super::link::{Channel, Message};
use super::reduce::{Dtype, Reduction};
use crate::driver::Handle;
use crate::finding::{Result, found};
use crate::gpu::{Actor, Contents, Memory};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    AllGather,
    ReduceScatter(Reduction),
    AllReduce(Reduction),
    Broadcast { root: usize },
    Send { peer: usize },
    Recv { peer: usize },
}

pub(super) struct Call {
    pub operation: Operation,
    pub communicator: Handle,
    pub stream: usize,
    pub count: usize,
    pub dtype: Dtype,
    pub input: Range<u64>,
    pub output: Range<u64>,
}

fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

impl Call {
    /// Gives the buffers, which so far have only their starts, their lengths, and checks them.
    pub fn size_buffers(&mut self, communicator: &Communicator, memory: &mut Memory) -> Result {
        let Communicator { rank, size, .. } = *communicator;
        let (shares, named_rank) = match self.operation {
            Operation::AllGather => ([1, size], rank),
            Operation::ReduceScatter(_) => ([size, 1], rank),
            Operation::AllReduce(_) => ([1, 1], rank),
            Operation::Broadcast { root } => ([usize::from(root == rank), 1], root),
            Operation::Send { peer } => ([1, 0], peer),
            Operation::Recv { peer } => ([0, 1], peer),
        };
        if named_rank >= size {
            return Err(found!(Misuse, "there is no rank {} among {size}", named_rank as i32));
        }
        let share = self.count.saturating_mul(self.dtype.size());
        for (buffer, shares) in [&mut self.input, &mut self.output].into_iter().zip(shares) {
            let bytes = share.saturating_mul(shares);
            memory.check(buffer.start, bytes)?;
            buffer.end = buffer.start + bytes as u64;
            if bytes > 0 && !buffer.start.is_multiple_of(self.dtype.size() as u64) {
                return Err(found!(Misaligned, "{:#x} is no place for a {:?}", buffer.start, self.dtype));
            }
            if bytes > 0 {
                memory.check_reach(buffer.start, communicator.origin.lane.0)?;
            }
        }
        let (input, output) = (&self.input, &self.output);
        let own_share = (rank * share) as u64;
        let in_place = match self.operation {
            Operation::AllGather => input.start == output.start + own_share,
            Operation::ReduceScatter(_) => output.start == input.start + own_share,
            _ => input.start == output.start,
        };
        if input.start.max(output.start) < input.end.min(output.end) && !in_place {
            return Err(found!(
                Misuse,
                "the buffers overlap, but not as an in-place {:?} needs",
                self.operation
            ));
        }
        Ok(())
    }

    /// What it adds to [`Counts::nccl_bytes`](crate::counts::Counts::nccl_bytes).
    pub fn bytes_sent(&self) -> u64 {
        let (input, output) = (length(&self.input), length(&self.output));
        match self.operation {
            Operation::Send { .. } | Operation::AllGather | Operation::ReduceScatter(_) => {
                input.abs_diff(output) as u64
            }
            _ => 0,
        }
    }

    /// What both ends of a transfer must agree on.
    fn signature(&self) -> String {
        match self.operation {
            Operation::Send { .. } | Operation::Recv { .. } => {
                format!("a transfer of {} {:?}", self.count, self.dtype)
            }
            _ => self.to_string(),
        }
    }

    pub fn start(&self, communicator: &mut Communicator, actor: &Actor, memory: &mut Memory) -> Result {
        let reduces = matches!(self.operation, Operation::ReduceScatter(_) | Operation::AllReduce(_));
        let read = if reduces { Memory::read_written } else { Memory::read };
        let input = read(memory, self.input.start, length(&self.input), actor)?;
        let message = |contents| Message { number: 0, text: self.signature(), contents };
        match self.operation {
            Operation::Recv { .. } => {}
            Operation::Send { peer } => communicator.links[peer].send(Channel::Data, message(input)),
            Operation::ReduceScatter(_) => {
                let share = length(&self.output);
                for (peer, link) in communicator.links.iter_mut().enumerate() {
                    link.send(
                        Channel::Collective,
                        message(input.bytes[peer * share..][..share].to_vec().into()),
                    );
                }
            }
            _ => communicator
                .links
                .iter_mut()
                .for_each(|link| link.send(Channel::Collective, message(input.clone()))),
        }
        Ok(())
    }

    /// The ranks from which it needs a message, and on which channel.
    fn needs(&self, size: usize) -> (Range<usize>, Channel) {
        match self.operation {
            Operation::Send { peer } => (peer..peer + 1, Channel::Receipt),
            Operation::Recv { peer } => (peer..peer + 1, Channel::Data),
            _ => (0..size, Channel::Collective),
        }
    }

    /// The ranks that it still waits for.
    pub fn awaited(&self, communicator: &mut Communicator) -> Vec<usize> {
        let (peers, channel) = self.needs(communicator.size);
        peers.filter(|&peer| !communicator.has(peer, channel)).collect()
    }

    /// Uses the messages, which have all arrived.
    pub fn finish(&self, communicator: &mut Communicator, actor: &Actor, memory: &mut Memory) -> Result {
        let (peers, channel) = self.needs(communicator.size);
        let mut parts = Vec::new();
        for peer in peers {
            let Message { text, contents, .. } =
                communicator.links[peer].take(channel).expect("none is awaited");
            if channel != Channel::Receipt && text != self.signature() {
                return Err(found!(Mismatch, "{} calls {self}, but rank {peer} {text}", communicator.name()));
            }
            parts.push(contents);
        }
        let output = match self.operation {
            Operation::Send { .. } => return Ok(()),
            Operation::Recv { peer } => {
                communicator.links[peer].send(Channel::Receipt, Message::default());
                parts.remove(0)
            }
            Operation::Broadcast { root } => parts.swap_remove(root),
            Operation::AllGather => {
                let (bytes, written): (Vec<_>, Vec<_>) =
                    parts.into_iter().map(|part| (part.bytes, part.written)).unzip();
                Contents { bytes: bytes.concat(), written: written.concat() }
            }
            Operation::ReduceScatter(reduction) | Operation::AllReduce(reduction) => {
                // A ring's order, not that of the ranks: a sum starts at the rank after its owner.
                let owner =
                    if matches!(self.operation, Operation::AllReduce(_)) { 0 } else { communicator.rank };
                parts.rotate_left(owner + 1);
                let mut total = parts.remove(0);
                parts.iter().for_each(|part| reduction.fold(self.dtype, &mut total.bytes, &part.bytes));
                total
            }
        };
        memory.write(self.output.start, &output, actor)
    }

    /// Ends a call whose communicator was aborted, with rubbish for a result.
    pub fn abandon(&self, actor: &Actor, memory: &mut Memory) -> Result {
        // An abort stops the kernel before it returns, so the buffer may be gone by now.
        if memory.check(self.output.start, length(&self.output)).is_err() {
            return Ok(());
        }
        memory.write(self.output.start, &vec![0xFF; length(&self.output)].into(), actor)
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} of {} {:?}", self.operation, self.count, self.dtype)
    }
}
