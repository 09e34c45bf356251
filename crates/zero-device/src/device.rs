//! Where buffers live and kernels run.

use std::fmt;
use std::sync::Arc;

use crate::pool::Pool;
use crate::{AdamJob, Buffer, CopyJob, DType, Result, SliceMut, SumJob, Survey, View, ViewMut, host, memory};

/// A place to keep buffers and compute on them. Clones share one pool.
///
/// Calls take effect in the order they are made. Every method fails, before it writes anything, on a view
/// of the wrong dtype, length or device, and when memory runs out.
#[derive(Clone)]
pub struct Device {
    pool: Arc<Pool>,
}

impl Device {
    /// The CPU, with a pool of its own. Large jobs are shared among rayon's threads.
    pub fn host() -> Self {
        Self { pool: Arc::default() }
    }

    /// A new buffer of zeros, outside the pool.
    pub fn zeros(&self, dtype: DType, len: usize) -> Result<Buffer> {
        memory::zeroed(dtype, len).map(Buffer::on_host)
    }

    /// A buffer from the pool, with whatever its last user left in it.
    pub fn scratch(&self, dtype: DType, len: usize) -> Result<Buffer> {
        self.pool.take(dtype, len, || self.zeros(dtype, len))
    }

    /// Returns to the pool memory that was taken from it and passed through a framework.
    pub fn recycle(&self, buffer: Buffer) {
        self.pool.put(buffer);
    }

    /// Bytes that lie idle in the pool.
    pub fn idle_bytes(&self) -> usize {
        self.pool.idle_bytes()
    }

    /// A buffer as one of this device's, moved here if it is elsewhere.
    pub fn upload(&self, buffer: Buffer) -> Result<Buffer> {
        Ok(buffer)
    }

    /// One of this device's buffers in host memory, moved there if it is elsewhere.
    pub fn download(&self, buffer: Buffer) -> Result<Buffer> {
        Ok(buffer)
    }

    /// Has `fill` write all of `to` from the host: in place if it is host memory.
    pub fn write<E: From<crate::Error>>(
        &self,
        to: ViewMut<'_>,
        fill: impl FnOnce(SliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        fill(to.host()?)
    }

    /// A new buffer with `from`'s values rounded to `dtype`: a plain copy if that is their dtype.
    pub fn cast(&self, from: &Buffer, dtype: DType) -> Result<Buffer> {
        let mut to = self.zeros(dtype, from.len())?;
        self.copy(vec![CopyJob { from: from.view(), to: to.view_mut() }])?;
        Ok(to)
    }

    /// Copies and casts.
    pub fn copy(&self, jobs: Vec<CopyJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(CopyJob::check)?;
        host::copy(jobs)
    }

    /// Adds terms to fp32 sums, in order.
    pub fn accumulate(&self, jobs: Vec<SumJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(SumJob::check)?;
        host::accumulate(jobs)
    }

    /// Sums the squares of fp32 `gradients` and fetches one-element fp32 `scalars`, in one read.
    pub fn survey(&self, gradients: &[View<'_>], scalars: &[View<'_>]) -> Result<Survey> {
        Survey::check(gradients, scalars)?;
        host::survey(gradients, scalars)
    }

    /// Unscales, clips, updates and casts, in one pass.
    pub fn adam(&self, jobs: Vec<AdamJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(AdamJob::check)?;
        host::adam(jobs)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cpu")
    }
}
