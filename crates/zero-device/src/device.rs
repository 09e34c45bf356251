//! Where buffers live and kernels run.

use std::fmt;
use std::sync::Arc;

#[cfg(feature = "cuda")]
use crate::cuda::{self, Gpu};
use crate::pool::Pool;
use crate::{
    AdamJob, Buffer, CopyJob, DType, DecodeJob, EncodeJob, MomentumJob, Result, SliceMut, SumJob, Survey,
    View, ViewMut, host, memory,
};

/// A place to keep buffers and compute on them. Clones share one pool.
///
/// Calls take effect in the order they are made. Every method fails, before it writes anything, on a view
/// of the wrong dtype, length or device, and when memory runs out.
#[derive(Clone)]
pub struct Device {
    pool: Arc<Pool>,
    /// Whether pooled buffers start on a page.
    paged: bool,
    #[cfg(feature = "cuda")]
    gpu: Option<Arc<Gpu>>,
}

/// Returns `$value` from the method if the device is a GPU.
macro_rules! on_gpu {
    ($device:expr, $gpu:pat => $value:expr) => {
        #[cfg(feature = "cuda")]
        if let Some($gpu) = &$device.gpu {
            return $value;
        }
    };
}

impl Device {
    /// The CPU, with a pool of its own. Large jobs use as many threads as rayon has.
    pub fn host() -> Self {
        Self {
            pool: Arc::default(),
            paged: false,
            #[cfg(feature = "cuda")]
            gpu: None,
        }
    }

    /// The CPU, with a pool whose buffers start on a page, as direct I/O needs. A framework cannot adopt them, so
    /// [`Buffer::into_vec`] copies.
    pub fn paged_host() -> Self {
        Self { paged: true, ..Self::host() }
    }

    /// The GPU with this number, with a pool and streams of its own. Its calls return before their work is
    /// done; only those that bring values to the host wait.
    ///
    /// # Errors
    /// Without the `cuda` feature, a recent driver, or such a GPU.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return Ok(Self { pool: Arc::default(), paged: false, gpu: Some(Arc::new(Gpu::open(ordinal)?)) });
        #[cfg(not(feature = "cuda"))]
        {
            let _ = ordinal;
            Err(crate::Error::NoCuda)
        }
    }

    /// The GPU, if this is one.
    #[cfg(feature = "cuda")]
    pub fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.gpu.as_ref()
    }

    /// Whether this is the CPU.
    pub fn is_host(&self) -> bool {
        on_gpu!(self, _ => false);
        true
    }

    fn holds(&self, buffer: &Buffer) -> bool {
        on_gpu!(self, gpu => gpu.span(buffer.view()).is_ok());
        buffer.is_on_host()
    }

    /// Waits until all calls so far have taken effect. Only a timing needs this.
    pub fn synchronize(&self) -> Result<()> {
        on_gpu!(self, gpu => gpu.synchronize());
        Ok(())
    }

    /// A new buffer whose contents are about to be written.
    fn blank(&self, dtype: DType, len: usize) -> Result<Buffer> {
        on_gpu!(self, gpu => gpu.allocate(dtype, len));
        memory::zeroed(dtype, len).map(Buffer::on_host)
    }

    /// Runs `allocate`, and once more after emptying the pool if the GPU was full.
    fn insist(&self, allocate: impl Fn() -> Result<Buffer>) -> Result<Buffer> {
        match allocate() {
            #[cfg(feature = "cuda")]
            Err(crate::Error::GpuMemory { .. }) => {
                self.trim();
                self.synchronize().and_then(|()| allocate())
            }
            outcome => outcome,
        }
    }

    /// A new buffer of zeros, outside the pool.
    pub fn zeros(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let buffer = self.insist(|| self.blank(dtype, len))?;
        on_gpu!(self, gpu => gpu.cleared(buffer));
        Ok(buffer)
    }

    /// A buffer from the pool, with whatever its last user left in it.
    pub fn scratch(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let allocate = || match self.paged {
            true => memory::paged(dtype, len).map(Buffer::on_host),
            false => self.blank(dtype, len),
        };
        self.insist(|| self.pool.take(dtype, len, allocate))
    }

    /// Returns to the pool memory that was taken from it and passed through a framework.
    pub fn recycle(&self, buffer: Buffer) {
        if self.holds(&buffer) {
            self.pool.put(buffer);
        }
    }

    /// Bytes that lie idle in the pool.
    pub fn idle_bytes(&self) -> usize {
        self.pool.idle_bytes()
    }

    /// Frees the pool's idle buffers, after a phase that needed more of them than training does.
    ///
    /// ```
    /// let device = zero_device::Device::host();
    /// drop(device.scratch(zero_device::DType::F32, 1024)?);
    /// device.trim();
    /// assert_eq!(device.idle_bytes(), 0);
    /// # Ok::<(), zero_device::Error>(())
    /// ```
    pub fn trim(&self) {
        self.pool.trim();
    }

    /// A buffer as one of this device's, moved here if it is elsewhere.
    pub fn upload(&self, buffer: Buffer) -> Result<Buffer> {
        if self.holds(&buffer) {
            return Ok(buffer);
        }
        let buffer = self.download(buffer)?;
        if self.is_host() { Ok(buffer) } else { self.cast(&buffer, buffer.dtype()) }
    }

    /// One of this device's buffers in host memory, moved there if it is elsewhere.
    pub fn download(&self, buffer: Buffer) -> Result<Buffer> {
        Ok(buffer.fetch()?.unwrap_or(buffer))
    }

    /// Has `fill` write all of `to` from the host: in place if it is host memory.
    pub fn write<E: From<crate::Error>>(
        &self,
        to: ViewMut<'_>,
        fill: impl FnOnce(SliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if to.buffer.is_on_host() {
            return fill(to.host()?);
        }
        let mut staged = Buffer::on_host(memory::zeroed(to.dtype(), to.len())?);
        fill(staged.host_mut()?)?;
        Ok(self.copy(vec![CopyJob { from: staged.view(), to }])?)
    }

    /// A new buffer with `from`'s values rounded to `dtype`: a plain copy if that is their dtype.
    pub fn cast(&self, from: &Buffer, dtype: DType) -> Result<Buffer> {
        let mut to = self.insist(|| self.blank(dtype, from.len()))?;
        self.copy(vec![CopyJob { from: from.view(), to: to.view_mut() }])?;
        Ok(to)
    }

    /// Copies and casts. A GPU also copies to and from host buffers, though without casting.
    pub fn copy(&self, jobs: Vec<CopyJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(CopyJob::check)?;
        on_gpu!(self, gpu => cuda::jobs::copy(gpu, jobs));
        host::copy(jobs)
    }

    /// Adds terms to fp32 sums, in order.
    pub fn accumulate(&self, jobs: Vec<SumJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(SumJob::check)?;
        on_gpu!(self, gpu => cuda::jobs::accumulate(gpu, jobs));
        host::accumulate(jobs)
    }

    /// Quantises values into blocks. [`EncodeJob`] has an example.
    pub fn encode(&self, jobs: Vec<EncodeJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(EncodeJob::check)?;
        on_gpu!(self, gpu => cuda::codec::encode(gpu, jobs));
        host::encode(jobs)
    }

    /// Dequantises blocks, or adds them to sums.
    pub fn decode(&self, jobs: Vec<DecodeJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(DecodeJob::check)?;
        on_gpu!(self, gpu => cuda::codec::decode(gpu, jobs));
        host::decode(jobs)
    }

    /// Sums the squares of fp32 `gradients` and fetches one-element fp32 `scalars`, in one read.
    pub fn survey(&self, gradients: &[View<'_>], scalars: &[View<'_>]) -> Result<Survey> {
        Survey::check(gradients, scalars)?;
        on_gpu!(self, gpu => cuda::jobs::survey(gpu, gradients, scalars));
        host::survey(gradients, scalars)
    }

    /// Unscales, clips, updates and casts, in one pass.
    pub fn adam(&self, jobs: Vec<AdamJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(AdamJob::check)?;
        on_gpu!(self, gpu => cuda::jobs::adam(gpu, jobs));
        host::adam(jobs)
    }

    /// As [`adam`](Self::adam), for SGD and Lion.
    pub fn momentum(&self, jobs: Vec<MomentumJob<'_>>) -> Result<()> {
        jobs.iter().try_for_each(MomentumJob::check)?;
        on_gpu!(self, gpu => cuda::jobs::momentum(gpu, jobs));
        host::momentum(jobs)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        on_gpu!(self, gpu => gpu.fmt(f));
        f.write_str("cpu")
    }
}
