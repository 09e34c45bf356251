//! The copies of one [`Offloaded`](crate::Offloaded) buffer, which owns both the memory and this record of them.
//!
//! They outlive the borrow of the host memory that they are started with. That is sound because its owner shows
//! the memory to nobody before [`Copies::settle`], and pinned memory is freed only after all work has ended.

use std::sync::Arc;

use cudarc::driver::CudaEvent;
use cudarc::driver::sys::{self, CUresult, CUstream};
use parking_lot::Mutex;

use super::driver::Doing;
use super::{Flight, Gpu, Lane};
use crate::{Buffer, Result, View, ViewMut};

/// The end of the latest copy. They share a lane, so it is the end of them all.
#[derive(Default)]
pub(crate) struct Copies(Mutex<Option<Arc<CudaEvent>>>);

impl Copies {
    pub fn settle(&self, gpu: &Gpu) -> Result<()> {
        let mut latest = self.0.lock();
        if let Some(event) = latest.as_ref().filter(|event| !event.is_complete()) {
            event.synchronize().doing("wait for a copy")?;
        }
        *latest = None;
        gpu.check()
    }

    pub fn fetch(&self, gpu: &Arc<Gpu>, from: View<'_>, to: Buffer) -> Result<Flight<Buffer>> {
        let (host, span) = (from.host()?.bytes().as_ptr(), gpu.span(to.view())?);
        // SAFETY: both sides have the span's size, and the flight owns the span. See the module for the rest.
        self.start(gpu, to, |stream| unsafe {
            sys::cuMemcpyHtoDAsync_v2(span.address(), host.cast(), span.size(), stream)
        })
    }

    pub fn store(&self, gpu: &Arc<Gpu>, from: Buffer, to: ViewMut<'_>) -> Result<Flight<Buffer>> {
        let (host, span) = (to.host()?.bytes().as_mut_ptr(), gpu.span(from.view())?);
        // SAFETY: as above.
        self.start(gpu, from, |stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(host.cast(), span.address(), span.size(), stream)
        })
    }

    fn start(
        &self,
        gpu: &Arc<Gpu>,
        cargo: Buffer,
        copy: impl FnOnce(CUstream) -> CUresult,
    ) -> Result<Flight<Buffer>> {
        let (mut latest, empty) = (self.0.lock(), cargo.is_empty());
        let flight = gpu.fork(Lane::Offload, cargo, |stream| match empty {
            true => Ok(()),
            false => {
                gpu.bind().and_then(|()| copy(stream.raw().cu_stream()).result().doing("copy offloaded data"))
            }
        })?;
        *latest = Some(flight.done().clone());
        Ok(flight)
    }
}
