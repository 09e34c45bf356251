//! One GPU: its context, its streams, and whether its results can still be trusted.

use std::any::Any;
use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute, CUmemPool_attribute};
use cudarc::driver::{CudaContext, CudaStream, result};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use zero_kernels::cuda::OLDEST_GPU;

use super::driver::{Doing, Kernels, gpu_count};
use super::pinned::Pinned;
use super::stream::{Lane, Queue, Stream};
use crate::{Error, Result};

/// The GPU behind a [`Device`](crate::Device).
///
/// ```no_run
/// use zero_device::{DType, Device};
///
/// let device = Device::cuda(0)?;
/// let gpu = device.gpu().expect("it was opened as one");
/// // Memory goes to a framework as cudarc's slice, and comes back to the pool.
/// let slice = gpu.release::<f32>(device.scratch(DType::F32, 1024)?)?;
/// device.recycle(gpu.adopt(slice)?);
/// # Ok::<(), zero_device::Error>(())
/// ```
pub struct Gpu {
    // First, because dropping it waits for all work.
    pub(super) kernels: Kernels,
    pub(super) pinned: Pinned,
    pub(super) multiprocessors: usize,
    own: Queue,
    /// Takes the place of `own` once there is a framework, which is kept beside it.
    framework: OnceLock<(Queue, Box<dyn Any + Send + Sync>)>,
    /// Read while work is added to `own`, and written while the framework's stream takes its place.
    handover: RwLock<()>,
    /// Held by the one thread that opens the framework.
    opening: Mutex<()>,
    lanes: [Queue; 4],
    failure: OnceLock<String>,
    name: String,
    uuid: [u8; 16],
    pub(super) context: Arc<CudaContext>,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let count = gpu_count()?;
        if ordinal >= count {
            return Err(Error::NoSuchGpu { ordinal, count });
        }
        let context = CudaContext::new(ordinal).doing("open the GPU")?;
        // SAFETY: the rule in the module's documentation orders the streams.
        unsafe { context.disable_event_tracking() };

        let query = "query the GPU";
        let name = context.name().doing(query)?;
        let capability = context.compute_capability().doing(query)?;
        if capability < OLDEST_GPU {
            return Err(Error::OldGpu { name, found: capability, needed: OLDEST_GPU });
        }
        let multiprocessors = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let mut uuid = MaybeUninit::zeroed();
        // SAFETY: any bytes are a UUID. Only this version of the call tells a GPU's MIG instances apart.
        let uuid = unsafe {
            sys::cuDeviceGetUuid_v2(uuid.as_mut_ptr(), context.cu_device()).result().doing(query)?;
            bytemuck::cast(uuid.assume_init().bytes)
        };
        keep_freed_memory(&context)?;

        let create = "create a stream";
        // Communication goes ahead of waiting arithmetic, or it would not overlap with it.
        let (_, urgent) = result::stream::get_priority_range().doing(create)?;
        let lane = || context.new_stream_with_priority(urgent).map(Queue::new).doing(create);
        Ok(Self {
            kernels: Kernels::load(&context)?,
            pinned: Pinned::default(),
            multiprocessors: context.attribute(multiprocessors).doing(query)? as usize,
            own: Queue::new(context.new_stream().doing(create)?),
            framework: OnceLock::new(),
            handover: RwLock::default(),
            opening: Mutex::default(),
            lanes: [lane()?, lane()?, lane()?, lane()?],
            failure: OnceLock::new(),
            name,
            uuid,
            context,
        })
    }

    /// Its number among the GPUs that this process can see.
    pub fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    /// Its model, such as `NVIDIA H100 80GB HBM3`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What identifies it, whichever number a process knows it by.
    pub fn uuid(&self) -> [u8; 16] {
        self.uuid
    }

    /// Its free and its total bytes.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.context.mem_get_info().doing("query the GPU")
    }

    /// Makes its context the calling thread's, as other libraries need it to be.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn bind(&self) -> Result<()> {
        self.context.bind_to_thread().doing("use the GPU")
    }

    /// Waits until the compute stream has done all that it was given. Fails if that work did, or was abandoned.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.compute().raw().synchronize().doing("wait for the GPU")?;
        self.check()
    }

    /// Makes every later read fail with `cause`. Call it before cutting short work whose results others await.
    pub fn abandon(&self, cause: &str) {
        self.failure.get_or_init(|| cause.to_owned());
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(Error::Abandoned(cause.clone())))
    }

    /// The framework that computes on this GPU. The first call gets it from `open`, together with its stream,
    /// which becomes the compute stream. So buffers change hands with no copy and no event. Other threads may be
    /// using the device meanwhile: the stream starts behind all that they have added.
    ///
    /// # Errors
    /// If `open` or the driver fails, if the stream is a default one or another context's, or if the GPU already
    /// serves a framework of another type.
    ///
    /// # Safety
    /// The framework must use the memory that it is [given](Self::release) in that stream's order.
    pub unsafe fn framework<T: Any + Send + Sync, E: From<Error>>(
        &self,
        open: impl FnOnce() -> Result<(T, Arc<CudaStream>), E>,
    ) -> Result<&T, E> {
        if self.framework.get().is_none() {
            let _opening = self.opening.lock();
            if self.framework.get().is_none() {
                let (framework, stream) = open()?;
                self.hand_over(Box::new(framework), stream)?;
            }
        }
        Ok(self
            .framework
            .get()
            .and_then(|(_, framework)| framework.downcast_ref())
            .ok_or(Error::Frameworks)?)
    }

    fn hand_over(&self, framework: Box<dyn Any + Send + Sync>, stream: Arc<CudaStream>) -> Result<()> {
        // The handles of the default streams: null, legacy and per-thread. The last is another stream on each thread.
        let is_default = stream.cu_stream().addr() <= 2;
        if is_default || stream.context().cu_ctx() != self.context.cu_ctx() {
            return Err(Error::ForeignStream);
        }
        let _alone = self.handover.write();
        let own = Stream { gpu: self, queue: &self.own };
        stream.join(own.raw()).doing("move to the framework's stream")?;
        self.framework.get_or_init(|| (Queue::new(stream), framework));
        Ok(())
    }

    /// The compute stream. Add work to it only while the result lives.
    pub(super) fn compute(&self) -> Compute<'_> {
        let _handover = self.framework.get().is_none().then(|| self.handover.read_recursive());
        let queue = self.framework.get().map_or(&self.own, |(queue, _)| queue);
        Compute { stream: Stream { gpu: self, queue }, _handover }
    }

    pub(super) fn lane(&self, lane: Lane) -> Stream<'_> {
        Stream { gpu: self, queue: &self.lanes[lane as usize] }
    }
}

/// The compute stream, which stays that while this lives.
pub(super) struct Compute<'a> {
    stream: Stream<'a>,
    _handover: Option<RwLockReadGuard<'a, ()>>,
}

impl<'a> Deref for Compute<'a> {
    type Target = Stream<'a>;

    fn deref(&self) -> &Stream<'a> {
        &self.stream
    }
}

/// By default the driver's allocator gives freed memory back to the system whenever the host waits, and the
/// next step would pay to map it again.
fn keep_freed_memory(context: &CudaContext) -> Result<()> {
    if !context.has_async_alloc() {
        return Ok(());
    }
    let (attribute, mut all) = (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
    // SAFETY: the device is the context's, and this attribute is a 64-bit count.
    let set = unsafe {
        result::device::get_default_mem_pool(context.cu_device())
            .and_then(|pool| result::mem_pool::set_attribute(pool, attribute, (&raw mut all).cast()))
    };
    set.doing("set up the GPU's allocator")
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.ordinal())
    }
}
