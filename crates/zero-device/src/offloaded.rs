//! Host memory that stands in for device memory, and copies between the two that run beside computation.

use std::ops::Range;

#[cfg(feature = "cuda")]
use crate::cuda;
use crate::{Buffer, CopyJob, DType, Device, Result};

/// A host buffer that a device fetches from and stores to. For a GPU it is pinned, and the copies have a stream
/// of their own. They happen in the order they are started, and the host sees the buffer only after them.
///
/// ```
/// use zero_device::{Buffer, DType, Device};
///
/// let device = Device::host();
/// let mut state = device.offloaded(DType::F32, 4)?;
/// state.store(1, device.upload(Buffer::from_vec(vec![5.0f32, 6.0]))?)?.wait()?;
/// assert_eq!(state.fetch(0..3)?.wait()?.to_vec::<f32>()?, [0.0, 5.0, 6.0]);
/// # Ok::<(), zero_device::Error>(())
/// ```
pub struct Offloaded {
    device: Device,
    buffer: Buffer,
    #[cfg(feature = "cuda")]
    copies: cuda::Copies,
}

/// A copy in flight, which owns the device's buffer.
#[must_use = "the device's later work waits for the copy when this is waited for or dropped"]
pub struct Transfer(Progress);

enum Progress {
    Done(Buffer),
    #[cfg(feature = "cuda")]
    Running(cuda::Flight<Buffer>),
}

impl Transfer {
    /// The device's buffer, ready for its next call. The host does not wait.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn wait(self) -> Result<Buffer> {
        match self.0 {
            Progress::Done(buffer) => Ok(buffer),
            #[cfg(feature = "cuda")]
            Progress::Running(flight) => flight.land(),
        }
    }
}

impl Device {
    /// Zeroed host memory to keep this device's data in.
    ///
    /// # Errors
    /// If memory runs out, or cannot be pinned.
    pub fn offloaded(&self, dtype: DType, len: usize) -> Result<Offloaded> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu() {
            return Ok(Offloaded {
                device: self.clone(),
                buffer: gpu.pin(dtype, len)?,
                copies: Default::default(),
            });
        }
        Ok(Offloaded {
            device: self.clone(),
            buffer: self.zeros(dtype, len)?,
            #[cfg(feature = "cuda")]
            copies: Default::default(),
        })
    }
}

impl Offloaded {
    /// Waits for the copies so far, and returns the memory.
    ///
    /// # Errors
    /// If a copy failed.
    pub fn buffer(&self) -> Result<&Buffer> {
        #[cfg(feature = "cuda")]
        self.device.gpu().map_or(Ok(()), |gpu| self.copies.settle(gpu))?;
        Ok(&self.buffer)
    }

    /// Like [`buffer`](Self::buffer), to write to. Keep the buffer in place: another would not be pinned.
    ///
    /// # Errors
    /// If a copy failed.
    pub fn buffer_mut(&mut self) -> Result<&mut Buffer> {
        self.buffer()?;
        Ok(&mut self.buffer)
    }

    /// Starts copying `range` into a buffer from the device's pool.
    ///
    /// # Errors
    /// If the device's memory runs out.
    ///
    /// # Panics
    /// If the range is out of bounds.
    pub fn fetch(&self, range: Range<usize>) -> Result<Transfer> {
        let mut to = self.device.scratch(self.buffer.dtype(), range.len())?;
        let from = self.buffer.view().range(range);
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.device.gpu() {
            return self.copies.fetch(gpu, from, to).map(|flight| Transfer(Progress::Running(flight)));
        }
        self.device.copy(vec![CopyJob { from, to: to.view_mut() }])?;
        Ok(Transfer(Progress::Done(to)))
    }

    /// Starts copying one of the device's buffers to the elements from `start` on.
    ///
    /// # Errors
    /// If it has another dtype, or is on another device.
    ///
    /// # Panics
    /// If it does not fit.
    pub fn store(&mut self, start: usize, from: Buffer) -> Result<Transfer> {
        if from.dtype() != self.buffer.dtype() {
            return Err(crate::Error::WrongDType { wanted: self.buffer.dtype(), found: from.dtype() });
        }
        let range = start..start + from.len();
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.device.gpu() {
            let flight = self.copies.store(gpu, from, self.buffer.view_mut().range(range))?;
            return Ok(Transfer(Progress::Running(flight)));
        }
        self.device.copy(vec![CopyJob { from: from.view(), to: self.buffer.view_mut().range(range) }])?;
        Ok(Transfer(Progress::Done(from)))
    }
}
