//! Launches on a stream, and work that runs beside the compute stream.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtr, result};
use parking_lot::Mutex;
use zero_kernels::cuda::{Accumulate, Cast, Pack, Row, THREADS, Table};

use super::driver::Doing;
use super::{Gpu, Span};
use crate::{DType, Error, Result};

const SMALLEST_TABLE: usize = 64 << 10;

/// A stream that runs beside the compute stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lane {
    /// For gathers of parameters.
    Gather,
    /// For reductions of gradients.
    Reduce,
    /// For sends and receives, which may wait long for a peer and would hold up a prefetch.
    Message,
    /// For copies to and from offloaded memory.
    Offload,
}

pub(super) struct Queue {
    stream: Arc<CudaStream>,
    /// Where kernels find their table. The stream's order lets each launch overwrite the last one's.
    table: Mutex<Option<CudaSlice<u8>>>,
}

impl Queue {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self { stream, table: Mutex::new(None) }
    }
}

/// One of a GPU's streams.
///
/// A span is *free* for it if the memory is allocated, and no other stream writes to it or reads what this
/// one writes, until this one is done. The spans of a [`Flight`]'s cargo are free for its lane.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) queue: &'a Queue,
}

impl<'a> Stream<'a> {
    /// The stream, for other libraries to add work to.
    pub fn raw(&self) -> &'a Arc<CudaStream> {
        &self.queue.stream
    }

    /// Runs `table` on at most `blocks` blocks. `output` is the argument that only some kernels take.
    ///
    /// # Safety
    /// All that the kernel touches must be free for this stream.
    pub(super) unsafe fn launch<R: Row>(
        &self,
        table: &Table<R>,
        blocks: u64,
        output: Option<Span>,
    ) -> Result<()> {
        if table.rows() == 0 {
            return Ok(());
        }
        let bytes = table.to_bytes();
        let mut home = self.queue.table.lock();
        let home = match &mut *home {
            Some(home) if home.len() >= bytes.len() => home,
            home => home.insert(self.allocate(bytes.len().next_power_of_two().max(SMALLEST_TABLE))?),
        };
        let (address, _order) = home.device_ptr(self.raw());
        let mut arguments = [address, table.rows(), table.tiles(), output.map_or(0, Span::address)];
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast::<c_void>());
        let grid = (table.tiles().min(blocks).min(i32::MAX as u64) as u32, 1, 1);
        let (kernel, stream) = (self.gpu.kernels.get(R::KERNEL), self.raw().cu_stream());
        // SAFETY: only this stream uses its table, and the lock keeps the copy and the launch together. The
        // arguments are those that `Kernel` documents, and the caller vouches for the rows.
        unsafe {
            self.upload(address, bytes.len(), |to| to.copy_from_slice(&bytes))?;
            result::launch_kernel(kernel, grid, (THREADS, 1, 1), 0, stream, &mut pointers)
                .doing("launch a kernel")
        }
    }

    /// Copies or casts each source to its destination, or clears that if there is none: in one launch, and
    /// one more if there are casts.
    ///
    /// # Errors
    /// If the driver fails.
    ///
    /// # Panics
    /// If a pair's lengths differ, or its dtypes differ and one is not trainable.
    ///
    /// # Safety
    /// The spans must be free for this stream, and no destination may overlap another span.
    pub unsafe fn copy(&self, jobs: impl IntoIterator<Item = (Option<Span>, Span)>) -> Result<()> {
        let (mut packs, mut casts) = (Table::default(), Table::default());
        for (from, to) in jobs {
            assert!(from.is_none_or(|from| from.len() == to.len()), "a copy keeps the length");
            match from.filter(|from| from.dtype() != to.dtype()) {
                Some(from) => casts.push(Cast { from: from.operand(), to: to.operand(), len: to.len() }),
                None => {
                    packs.push(Pack { from: from.map_or(0, Span::address), to: to.address(), len: to.size() })
                }
            }
        }
        // SAFETY: the rows stay inside the spans, which the caller vouches for.
        unsafe { self.launch(&packs, u64::MAX, None).and_then(|()| self.launch(&casts, u64::MAX, None)) }
    }

    /// Does what [`SumJob`](crate::SumJob)s describe, in one launch. Each job is a sum, whether it is fresh,
    /// and its terms.
    ///
    /// # Errors
    /// If the driver fails.
    ///
    /// # Panics
    /// If a sum is not fp32, or a term has another length or is not trainable.
    ///
    /// # Safety
    /// The spans must be free for this stream, and no sum may overlap another span.
    pub unsafe fn accumulate(&self, jobs: impl IntoIterator<Item = (Span, bool, Vec<Span>)>) -> Result<()> {
        let mut table = Table::default();
        for (sum, fresh, terms) in jobs {
            assert!(sum.dtype() == DType::F32 && terms.iter().all(|term| term.len() == sum.len()));
            let terms = table.terms(terms.into_iter().map(Span::operand));
            table.push(Accumulate { sum: sum.address(), len: sum.len(), fresh: fresh.into(), terms });
        }
        // SAFETY: the rows stay inside the spans, which the caller vouches for.
        unsafe { self.launch(&table, u64::MAX, None) }
    }
}

/// Work on a lane, with the buffers that it uses. Dropping it is [landing](Self::land) it and dropping those.
#[must_use = "call `land` to get the buffers back"]
pub struct Flight<T> {
    gpu: Arc<Gpu>,
    done: Arc<CudaEvent>,
    cargo: Option<T>,
}

impl Gpu {
    /// The compute stream, in whose order every buffer is allocated, used and freed. It changes once, when a
    /// [framework](Self::framework) takes over.
    pub fn stream(&self) -> Arc<CudaStream> {
        self.compute().raw().clone()
    }

    /// The [compute stream](Self::stream) as a `CUstream` or `cudaStream_t`, for a framework that does not use cudarc.
    /// It makes the GPU's primary context current on this thread. The handle is valid while the GPU lives.
    ///
    /// Work on that stream may read and write [buffers' memory](crate::View::as_ptr) with no event and no wait.
    ///
    /// ```no_run
    /// # fn launch_my_kernel(_: *mut std::ffi::c_void, _: usize, _: *mut std::ffi::c_void) {}
    /// use zero_device::{DType, Device};
    ///
    /// let device = Device::cuda(0)?;
    /// let mut gradient = device.scratch(DType::BF16, 1024)?;
    /// let stream = device.gpu().expect("it was opened as one").stream_ptr()?;
    /// launch_my_kernel(gradient.view_mut().as_mut_ptr(), 1024, stream);
    /// # Ok::<(), zero_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the driver fails.
    pub fn stream_ptr(&self) -> Result<*mut c_void> {
        self.bind().map(|()| self.stream().cu_stream().cast())
    }

    /// Has `work` add to `lane`, behind all that the compute stream has been given so far.
    ///
    /// `cargo` must own every buffer that the work uses.
    ///
    /// # Errors
    /// If `work` or the driver fails.
    pub fn fork<T, E: From<Error>>(
        self: &Arc<Self>,
        lane: Lane,
        cargo: T,
        work: impl FnOnce(Stream<'_>) -> Result<(), E>,
    ) -> Result<Flight<T>, E> {
        let stream = self.lane(lane);
        stream.raw().join(self.compute().raw()).doing("order streams")?;
        let done = Arc::new(self.context.new_event(None).doing("order streams")?);
        let flight = Flight { gpu: self.clone(), done, cargo: Some(cargo) };
        let outcome = work(stream);
        // Work that failed may have started something too.
        flight.done.record(stream.raw()).doing("order streams")?;
        outcome.map(|()| flight)
    }
}

impl<T> Flight<T> {
    /// The event that follows the work.
    pub fn done(&self) -> &Arc<CudaEvent> {
        &self.done
    }

    /// Has the compute stream wait for the work, which the host does not, and returns the cargo.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn land(mut self) -> Result<T> {
        self.rejoin().map(|()| self.cargo.take().expect("only landing takes the cargo"))
    }

    fn rejoin(&self) -> Result<()> {
        self.gpu.compute().raw().wait(&self.done).doing("order streams")
    }
}

impl<T> Drop for Flight<T> {
    fn drop(&mut self) {
        if self.cargo.is_some() && self.rejoin().is_err() {
            // Nothing says that the lane is done with it.
            std::mem::forget(self.cargo.take());
        }
    }
}
