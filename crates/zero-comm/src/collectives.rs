//! The collectives that a training loop needs beside ZeRO's own.
//!
//! All-reduce and broadcast each spread the data over the ranks as shards and then gather those, so no rank sends
//! much more than the data twice, however many ranks there are.

use zero_device::{Buffer, CopyJob, DType};

use crate::comm::expect_len;
use crate::{Call, Comm, Error, Gradient, Pending, Reduce, Reduction, Result, Shard, shard_len, shard_range};

impl Comm {
    /// Collective: the sum of every rank's `term`, which is on this rank's device. It is added and returned in
    /// fp32, and has the same bits on every rank.
    ///
    /// ```
    /// use zero_comm::{Error, Job, Reduction};
    /// use zero_device::Buffer;
    ///
    /// let sums = Job::new().threads(3, |comm| {
    ///     let counts = Buffer::from_vec(vec![1.0f32, comm.rank() as f32]);
    ///     Ok::<_, Error>(comm.all_reduce("counts", counts, Reduction::Ordered)?.to_vec::<f32>()?)
    /// })?;
    /// assert_eq!(sums, [[3.0, 3.0]; 3]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// If `term` is not of a trainable dtype, if the ranks' dtypes or lengths differ, and as a collective does.
    pub fn all_reduce(&self, call: impl Into<Call>, term: Buffer, order: Reduction) -> Result<Buffer> {
        let (call, numel) = (call.into().of("all-reduce", ()), term.len());
        let sum = self.device().zeros(DType::F32, shard_len(numel, self.size()))?;
        let part = Reduce { gradient: Gradient::Full(term), numel, sum, fresh: true };
        let sum = self.reduce_scatter(call.clone(), vec![part], order)?.wait()?.remove(0);
        self.gather_one(call, Shard::new(sum, numel))
    }

    /// Collective: replaces every rank's `buffer`, which is on its device, with a copy of rank `root`'s.
    ///
    /// ```
    /// use zero_comm::{Error, Job};
    /// use zero_device::Buffer;
    ///
    /// let tokens = Job::new().threads(3, |comm| {
    ///     let mut tokens = Buffer::from_vec(vec![10 * comm.rank() as i64, 7]);
    ///     comm.broadcast("sampled tokens", 2, &mut tokens)?;
    ///     Ok::<_, Error>(tokens.to_vec::<i64>()?)
    /// })?;
    /// assert_eq!(tokens, [[20, 7]; 3]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// If `root` is not in the group, if the ranks' roots, dtypes or lengths differ, and as a collective does.
    pub fn broadcast(&self, call: impl Into<Call>, root: usize, buffer: &mut Buffer) -> Result<()> {
        let (device, size, dtype, numel) = (self.device(), self.size(), buffer.dtype(), buffer.len());
        if root >= size {
            return Err(Error::NoSuchPeer { peer: root, size });
        }
        let call = call.into().of("broadcast", (root, dtype, numel));
        let len = if self.rank() == root { shard_len(numel, size) } else { 0 };
        let mut shards = (0..size).map(|_| device.zeros(dtype, len)).collect::<Result<Vec<_>, _>>()?;
        if self.rank() == root {
            let jobs = shards.iter_mut().enumerate().map(|(owner, shard)| {
                let range = shard_range(numel, size, owner);
                CopyJob { to: shard.view_mut().range(0..range.len()), from: buffer.view().range(range) }
            });
            device.copy(jobs.collect())?;
        }
        let shard = self.all_to_all(call.clone(), shards)?.wait()?.swap_remove(root);
        let whole = self.gather_one(call, Shard::new(shard, numel))?;
        Ok(device.copy(vec![CopyJob { from: whole.view(), to: buffer.view_mut() }])?)
    }

    /// Collective: starts sending `parts[peer]` to each rank. The result is what each rank sent to this one, in
    /// rank order and on this rank's device. Parts may have any dtypes and lengths.
    ///
    /// ```
    /// use zero_comm::{Error, Job};
    /// use zero_device::Buffer;
    ///
    /// let received = Job::new().threads(2, |comm| {
    ///     let parts = (0..2).map(|peer| Buffer::from_vec(vec![comm.rank() as u8; 1 + peer])).collect();
    ///     let parts = comm.all_to_all("heads", parts)?.wait()?;
    ///     Ok::<_, Error>([parts[0].to_vec::<u8>()?, parts[1].to_vec::<u8>()?].concat())
    /// })?;
    /// assert_eq!(received, [vec![0, 1], vec![0, 0, 1, 1]]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless there is one part for each rank, and as a collective does.
    pub fn all_to_all(&self, call: impl Into<Call>, parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>> {
        let parts = self.upload_parts(parts)?;
        let call = self.collective(call, "all-to-all", ());
        traced(call, parts, |call, parts| self.transport.all_to_all(call, parts))
    }

    /// Collective: an [`all_to_all`](Self::all_to_all) in which every rank knows that the part from one rank to
    /// another is `len(from, to)` elements of `dtype`. Over NCCL no sizes then go by the host, so a step that repeats
    /// it sends no host message.
    ///
    /// ```
    /// use zero_comm::{Error, Job};
    /// use zero_device::{Buffer, DType};
    ///
    /// let received = Job::new().threads(2, |comm| {
    ///     let parts = (0..2).map(|peer| Buffer::from_vec(vec![comm.rank() as u8; 1 + peer])).collect();
    ///     let parts = comm.all_to_all_sized("heads", parts, DType::U8, |_, to| 1 + to)?.wait()?;
    ///     Ok::<_, Error>(parts[1 - comm.rank()].to_vec::<u8>()?)
    /// })?;
    /// assert_eq!(received, [vec![1], vec![0, 0]]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// If a part has another dtype or length, and as `all_to_all` does.
    pub fn all_to_all_sized(
        &self,
        call: impl Into<Call>,
        parts: Vec<Buffer>,
        dtype: DType,
        len: impl Fn(usize, usize) -> usize,
    ) -> Result<Pending<Vec<Buffer>>> {
        let (parts, ranks) = (self.upload_parts(parts)?, 0..self.size());
        let lens: Vec<Vec<_>> =
            ranks.clone().map(|from| ranks.clone().map(|to| len(from, to)).collect()).collect();
        for (part, &wanted) in parts.iter().zip(&lens[self.rank()]) {
            if part.dtype() != dtype {
                return Err(zero_device::Error::WrongDType { wanted: dtype, found: part.dtype() }.into());
            }
            expect_len(part, wanted)?;
        }
        let call = self.collective(call, "all-to-all", (dtype, &lens));
        traced(call, parts, |call, parts| self.transport.all_to_all_sized(call, parts, dtype, &lens))
    }

    fn upload_parts(&self, parts: Vec<Buffer>) -> Result<Vec<Buffer>> {
        if parts.len() != self.size() {
            return Err(Error::PartCount { parts: parts.len(), size: self.size() });
        }
        parts.into_iter().map(|part| Ok(self.device().upload(part)?)).collect()
    }

    /// Collective: every rank's `bytes` in rank order, on rank `root` alone. They may differ in length, and never
    /// touch the device.
    ///
    /// ```
    /// let tables = zero_comm::Job::new().threads(2, |comm| comm.gather_bytes("tables", 1, &[comm.rank() as u8]))?;
    /// assert_eq!(tables, [None, Some(vec![vec![0], vec![1]])]);
    /// # Ok::<(), zero_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `root` is not in the group, if the ranks' roots differ, and as a collective does.
    pub fn gather_bytes(
        &self,
        call: impl Into<Call>,
        root: usize,
        bytes: &[u8],
    ) -> Result<Option<Vec<Vec<u8>>>> {
        if root >= self.size() {
            return Err(Error::NoSuchPeer { peer: root, size: self.size() });
        }
        let call = self.collective(call, "gather", root);
        let _span = tracing::debug_span!("wait for ranks", %call).entered();
        let part = |rank| Buffer::from_vec(if rank == root { bytes.to_vec() } else { Vec::new() });
        let parts = self.transport.host().all_to_all(call, (0..self.size()).map(part).collect())?.wait()?;
        (self.rank() == root)
            .then(|| parts.into_iter().map(|part| Ok(part.into_vec()?)).collect())
            .transpose()
    }

    fn gather_one(&self, call: Call, shard: Shard) -> Result<Buffer> {
        Ok(self.all_gather(call, &[&shard])?.wait()?.remove(0))
    }
}

/// Has `start` begin an all-to-all, inside its span of the timeline.
fn traced(
    call: Call,
    parts: Vec<Buffer>,
    start: impl FnOnce(Call, Vec<Buffer>) -> Result<Pending<Vec<Buffer>>>,
) -> Result<Pending<Vec<Buffer>>> {
    let sent = || parts.iter().map(Buffer::size).sum::<usize>();
    let flight = tracing::debug_span!(parent: None, "all-to-all", %call, bytes = sent());
    Ok(start(call, parts)?.traced(flight, || tracing::debug_span!("wait for messages")))
}
