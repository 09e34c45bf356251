//! Collectives and messages without NCCL: down through pinned memory, over the host transport, and up again.
//!
//! Each direction is one call of the device, whatever the number of tensors.

use zero_device::{Buffer, CopyJob, Device, View};

use crate::transport::Transport;
use crate::{Call, Gradient, Message, Pending, Reduce, Reduction, Result, Shard, shard_range};

pub(super) struct Staged<'a> {
    pub host: &'a dyn Transport,
    pub device: &'a Device,
}

/// Copies each view to the start of its buffer.
fn copy<'a>(device: &Device, pairs: impl Iterator<Item = (View<'a>, &'a mut Buffer)>) -> Result<()> {
    let jobs = pairs.map(|(from, to)| CopyJob { from, to: to.view_mut().range(0..from.len()) });
    Ok(device.copy(jobs.collect())?)
}

/// Buffers like `models`, from `device`'s pool.
fn alike<'a>(device: &Device, models: impl IntoIterator<Item = &'a Buffer>) -> Result<Vec<Buffer>> {
    models.into_iter().map(|model| Ok(device.scratch(model.dtype(), model.len())?)).collect()
}

impl Staged<'_> {
    /// The number of this rank's elements of a tensor, without padding.
    fn owned(&self, numel: usize) -> usize {
        shard_range(numel, self.host.size(), self.host.rank()).len()
    }

    pub fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        let mut copies = alike(self.host.device(), shards.iter().map(Shard::buffer))?;
        let elements = shards.iter().map(|shard| shard.buffer.view().range(0..self.owned(shard.numel)));
        copy(self.device, elements.zip(&mut copies))?;
        let copies = copies.into_iter().zip(&shards).map(|(copy, shard)| Shard::new(copy, shard.numel));
        let (gather, device) = (self.host.all_gather(call, copies.collect())?, self.device.clone());
        Ok(Pending::new(move || {
            // Held so that a write to one is refused, as on every other transport.
            let _shards = shards;
            let gathered = gather.wait()?;
            let mut outputs = alike(&device, &gathered)?;
            copy(&device, gathered.iter().map(Buffer::view).zip(&mut outputs))?;
            Ok(outputs)
        }))
    }

    pub fn reduce_scatter(
        &self,
        call: Call,
        parts: Vec<Reduce>,
        order: Reduction,
    ) -> Result<Pending<Vec<Buffer>>> {
        let stand_in = |buffer: &Buffer| self.host.device().scratch(buffer.dtype(), buffer.len());
        let mut copies = Vec::with_capacity(parts.len());
        for Reduce { gradient, numel, sum, fresh } in &parts {
            let gradient = match gradient {
                Gradient::Full(full) => Gradient::Full(stand_in(full)?),
                Gradient::Zeros(dtype) => Gradient::Zeros(*dtype),
            };
            copies.push(Reduce { gradient, numel: *numel, sum: stand_in(sum)?, fresh: *fresh });
        }
        let mut pairs = Vec::new();
        for (part, copy) in parts.iter().zip(&mut copies) {
            if let (Gradient::Full(from), Gradient::Full(to)) = (&part.gradient, &mut copy.gradient) {
                pairs.push((from.view(), to));
            }
            if !part.fresh {
                pairs.push((part.sum.view().range(0..self.owned(part.numel)), &mut copy.sum));
            }
        }
        copy(self.device, pairs.into_iter())?;

        let (reduction, device) = (self.host.reduce_scatter(call, copies, order)?, self.device.clone());
        let (lens, mut sums): (Vec<_>, Vec<_>) =
            parts.into_iter().map(|part| (self.owned(part.numel), part.sum)).unzip();
        Ok(Pending::new(move || {
            let reduced = reduction.wait()?;
            copy(
                &device,
                reduced.iter().zip(lens).map(|(sum, len)| sum.view().range(0..len)).zip(&mut sums),
            )?;
            Ok(sums)
        }))
    }

    pub fn all_to_all(&self, call: Call, mut parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>> {
        relocate(self.device, self.host.device(), parts.iter_mut().collect())?;
        let (pending, device) = (self.host.all_to_all(call, parts)?, self.device.clone());
        Ok(Pending::new(move || {
            let mut parts = pending.wait()?;
            relocate(&device, &device, parts.iter_mut().collect()).map(|()| parts)
        }))
    }

    pub fn send_receive(
        &self,
        mut sends: Vec<(usize, Call, Message)>,
        receives: Vec<(usize, Call)>,
    ) -> Result<Pending<Vec<Message>>> {
        let outgoing = sends.iter_mut().flat_map(|(_, _, message)| &mut message.buffers);
        relocate(self.device, self.host.device(), outgoing.collect())?;
        let (pending, device) = (self.host.send_receive(sends, receives)?, self.device.clone());
        Ok(Pending::new(move || {
            let mut messages = pending.wait()?;
            relocate(
                &device,
                &device,
                messages.iter_mut().flat_map(|message| &mut message.buffers).collect(),
            )?;
            Ok(messages)
        }))
    }
}

/// Replaces `buffers` with copies on `target`, outside its pool, because a framework keeps what it receives.
fn relocate(device: &Device, target: &Device, buffers: Vec<&mut Buffer>) -> Result<()> {
    let copies = buffers.iter().map(|buffer| target.zeros(buffer.dtype(), buffer.len()));
    let mut copies = copies.collect::<Result<Vec<_>, _>>()?;
    copy(device, buffers.iter().map(|buffer| buffer.view()).zip(&mut copies))?;
    buffers.into_iter().zip(copies).for_each(|(buffer, copy)| *buffer = copy);
    Ok(())
}
