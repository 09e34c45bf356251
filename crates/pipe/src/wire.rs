//! Tensors as a message between stages. A boundary never casts, and shapes travel with every message.

use zero_partition::comm::Message;
use zero_partition::{Error, Result, Shaped};

/// The header has an entry for each tensor: its shape and whether it is differentiable, or null if it is absent.
type Header = Vec<Option<(Vec<usize>, bool)>>;

const GARBLED: Error =
    Error::Misuse("a stage sent a message that this one cannot read; start every rank from one build");

pub(crate) fn pack(tensors: Vec<Option<Shaped>>) -> Result<Message> {
    let (mut header, mut buffers) = (Header::new(), Vec::new());
    for tensor in tensors {
        header.push(tensor.map(|tensor| {
            buffers.push(tensor.buffer);
            (tensor.shape, tensor.differentiable)
        }));
    }
    Ok(Message { header: serde_json::to_vec(&header).map_err(|_| GARBLED)?, buffers })
}

pub(crate) fn unpack(message: Message) -> Result<Vec<Option<Shaped>>> {
    let header: Header = serde_json::from_slice(&message.header).map_err(|_| GARBLED)?;
    let mut buffers = message.buffers.into_iter();
    let mut tensor =
        |(shape, differentiable)| Ok(Shaped::new(buffers.next().ok_or(GARBLED)?, shape, differentiable));
    header.into_iter().map(|entry| entry.map(&mut tensor).transpose()).collect()
}
