//! A group of GPU ranks: sends each operation over NCCL, through the host, or nowhere if the rank is alone.

use std::sync::Arc;

use zero_device::{Buffer, CopyJob, DType, Device, SumJob};

use super::link::Link;
use super::staged::Staged;
use super::watchdog::Watchdog;
use crate::transport::{HostGroup, Transport};
use crate::watch::Watch;
use crate::{Call, Gradient, Message, Pending, Reduce, Reduction, Result, Shard};

pub(super) struct Group {
    link: Option<Link>,
    /// Set throughout a job that uses NCCL.
    watchdog: Option<Arc<Watchdog>>,
    device: Device,
    // Last, because closing NCCL needs the job to be there still.
    host: Arc<dyn Transport>,
}

impl Group {
    /// Collective: all of `host`'s ranks, over NCCL if there is a `watchdog`.
    pub fn whole(
        host: Arc<dyn Transport>,
        device: Device,
        watchdog: Option<Arc<Watchdog>>,
    ) -> Result<Arc<dyn Transport>> {
        let link = watchdog
            .clone()
            .map(|watchdog| Link::connect(host.clone(), device.clone(), watchdog))
            .transpose()?;
        Ok(Arc::new(Self { link, watchdog, device, host }))
    }

    fn staged(&self) -> Staged<'_> {
        Staged { host: &*self.host, device: &self.device }
    }

    fn gather_alone(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        self.host.exchange(call, &[])?;
        let device = self.device.clone();
        Ok(Pending::new(move || {
            let outputs = shards.iter().map(|shard| device.scratch(shard.buffer.dtype(), shard.numel));
            let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
            let jobs = shards.iter().zip(&mut outputs);
            device.copy(
                jobs.map(|(shard, to)| CopyJob { from: shard.buffer.view(), to: to.view_mut() }).collect(),
            )?;
            Ok(outputs)
        }))
    }

    fn reduce_alone(&self, call: Call, mut parts: Vec<Reduce>) -> Result<Pending<Vec<Buffer>>> {
        self.host.exchange(call, &[])?;
        let jobs = parts.iter_mut().map(|part| {
            let terms = match &part.gradient {
                Gradient::Full(full) => vec![full.view()],
                Gradient::Zeros(_) => Vec::new(),
            };
            SumJob { sum: part.sum.view_mut(), fresh: part.fresh, terms }
        });
        self.device.accumulate(jobs.collect())?;
        let sums = parts.into_iter().map(|part| part.sum).collect();
        Ok(Pending::new(move || Ok(sums)))
    }
}

impl Transport for Group {
    fn rank(&self) -> usize {
        self.host.rank()
    }

    fn size(&self) -> usize {
        self.host.size()
    }

    fn local(&self) -> (usize, usize) {
        self.host.local()
    }

    fn core_sharers(&self) -> usize {
        self.host.core_sharers()
    }

    fn machine_of(&self, member: usize) -> usize {
        self.link.as_ref().map_or_else(|| self.host.machine_of(member), |link| link.layout.machine_of(member))
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn host(&self) -> &dyn HostGroup {
        self.host.host()
    }

    fn default_reduction(&self) -> Reduction {
        if self.watchdog.is_some() { Reduction::Local } else { self.host.default_reduction() }
    }

    fn alloc_shards(&self, shards: &[(DType, usize)]) -> Result<Vec<Buffer>> {
        shards.iter().map(|&(dtype, len)| Ok(self.device.zeros(dtype, len)?)).collect()
    }

    /// No peer reads a shard in place, and this rank's own gathers let go of it when they are waited for.
    fn reclaim(&self, _: &Arc<Buffer>) -> Result<()> {
        Ok(())
    }

    fn exchange(&self, call: Call, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.host.exchange(call, bytes)
    }

    fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        match &self.link {
            Some(link) => link.all_gather(call, shards),
            None if self.size() == 1 => self.gather_alone(call, shards),
            None => self.staged().all_gather(call, shards),
        }
    }

    fn reduce_scatter(
        &self,
        call: Call,
        parts: Vec<Reduce>,
        order: Reduction,
    ) -> Result<Pending<Vec<Buffer>>> {
        match &self.link {
            Some(link) => link.reduce_scatter(call, parts, order),
            None if self.size() == 1 => self.reduce_alone(call, parts),
            None => self.staged().reduce_scatter(call, parts, order),
        }
    }

    fn all_to_all(&self, call: Call, parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>> {
        match &self.link {
            Some(link) => link.all_to_all(call, parts),
            None if self.size() == 1 => self.host.exchange(call, &[]).map(|_| Pending::new(|| Ok(parts))),
            None => self.staged().all_to_all(call, parts),
        }
    }

    fn all_to_all_sized(
        &self,
        call: Call,
        parts: Vec<Buffer>,
        dtype: DType,
        lens: &[Vec<usize>],
    ) -> Result<Pending<Vec<Buffer>>> {
        match &self.link {
            Some(link) => link.all_to_all_sized(call, parts, dtype, lens),
            None => self.all_to_all(call, parts),
        }
    }

    fn send_receive(
        &self,
        sends: Vec<(usize, Call, Message)>,
        receives: Vec<(usize, Call)>,
    ) -> Result<Pending<Vec<Message>>> {
        match &self.link {
            Some(link) => link.send_receive(sends, receives),
            None => self.staged().send_receive(sends, receives),
        }
    }

    fn split(&self, members: &[usize]) -> Result<Arc<dyn Transport>> {
        let (host, device, watchdog) =
            (self.host.split(members)?, self.device.clone(), self.watchdog.clone());
        if members.len() == 1 {
            return Ok(Arc::new(Self { link: None, watchdog, device, host }));
        }
        Self::whole(host, device, watchdog)
    }

    fn watch(&self) -> &dyn Watch {
        self.host.watch()
    }

    fn abort(&self, cause: &str) -> bool {
        self.watchdog.as_ref().map_or_else(|| self.host.abort(cause), |watchdog| watchdog.abort(cause))
    }
}
