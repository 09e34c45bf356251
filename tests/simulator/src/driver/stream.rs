//! Streams and events.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::{Handle, Out, STREAMS, call, driver, entry, put, stale, status};
use crate::finding::{Fault, Result, found};
use crate::gpu::{self, Clock, Machine, StreamKind, Work};

const DISABLE_TIMING: u32 = 2;

pub(super) struct Event {
    pub gpu: usize,
    timed: bool,
    /// What it was last recorded after. An event that was never recorded is complete.
    clock: Clock,
    time: Option<Arc<OnceLock<Instant>>>,
}

impl Machine {
    fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        self.objects.events.get_mut(&handle).ok_or_else(|| stale("event", handle))
    }

    /// Polling moves the work along a little, so that a loop of queries ends soon but seldom at once.
    fn query(&mut self, target: &Clock) -> Result {
        if self.observe(target)? {
            return Ok(());
        }
        while self.step_towards(target)? && self.rng.u8(..8) != 0 {}
        Err(Fault::Refused(status::NOT_READY))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<'_, Handle>, flags: u32) -> i32 {
    call("cuStreamCreate", |machine| {
        let kind = match flags {
            0 => StreamKind::Blocking,
            1 => StreamKind::NonBlocking,
            _ => return Err(found!(Misuse, "unknown flags {flags:#x}")),
        };
        put(stream, STREAMS + machine.streams.create(machine.current()?, kind))
    })
}

/// A priority is a hint, and promises no order.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<'_, Handle>, flags: u32, _priority: i32) -> i32 {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<'_, i32>, greatest: Out<'_, i32>) -> i32 {
    call("cuCtxGetStreamPriorityRange", |machine| {
        machine.current()?;
        [(least, 0), (greatest, -5)]
            .into_iter()
            .filter(|(out, _)| out.is_some())
            .try_for_each(|(out, value)| put(out, value))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(handle: Handle) -> i32 {
    call("cuStreamDestroy", |machine| {
        if handle < STREAMS {
            return Err(found!(Misuse, "a default stream cannot be destroyed"));
        }
        machine.stream(handle).map(|stream| machine.streams.destroy(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> i32 {
    entry("cuStreamSynchronize", || synchronize(stream))
}

pub(super) fn synchronize(stream: Handle) -> Result {
    let frontier = driver()
        .and_then(|mut machine| machine.stream(stream).map(|stream| machine.streams.frontier(stream)))?;
    gpu::wait_for(&frontier)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> i32 {
    call("cuStreamQuery", |machine| {
        let frontier = machine.stream(stream).map(|stream| machine.streams.frontier(stream))?;
        machine.query(&frontier)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> i32 {
    call("cuStreamWaitEvent", |machine| {
        if flags != 0 {
            return Err(found!(Misuse, "flags {flags:#x} are only for stream capture"));
        }
        let (stream, event) = (machine.stream(stream)?, machine.event(event)?.clock.clone());
        machine.streams.wait(stream, &event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<'_, Handle>, flags: u32) -> i32 {
    call("cuEventCreate", |machine| {
        if flags > 3 {
            return Err(found!(Misuse, "flags {flags:#x} are not simulated"));
        }
        let event = Event {
            gpu: machine.current()?,
            timed: flags & DISABLE_TIMING == 0,
            clock: Clock::default(),
            time: None,
        };
        let handle = machine.objects.new_handle();
        machine.objects.events.insert(handle, event);
        put(out, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> i32 {
    call("cuEventDestroy", |machine| {
        machine.objects.events.remove(&event).map(drop).ok_or_else(|| stale("event", event))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(handle: Handle, stream: Handle) -> i32 {
    call("cuEventRecord", |machine| {
        let stream = machine.stream(stream)?;
        let Event { gpu, timed, .. } = *machine.event(handle)?;
        if gpu != machine.streams.gpu(stream) {
            return Err(found!(Misuse, "the event and the stream are of different contexts"));
        }
        let time = timed.then(Arc::<OnceLock<Instant>>::default);
        if let Some(time) = &time {
            machine.streams.push(stream, "cuEventRecord", Work::Timestamp(time.clone()));
        }
        *machine.event(handle)? = Event { gpu, timed, clock: machine.streams.frontier(stream), time };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> i32 {
    call("cuEventQuery", |machine| {
        let recorded = machine.event(event)?.clock.clone();
        machine.query(&recorded)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> i32 {
    entry("cuEventSynchronize", || {
        let recorded = driver()?.event(event)?.clock.clone();
        gpu::wait_for(&recorded)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> i32 {
    call("cuEventElapsedTime", |machine| {
        let mut time = |event| -> Result<Instant> {
            let time = machine.event(event)?.time.as_ref();
            let time =
                time.ok_or_else(|| found!(Misuse, "an event was never recorded, or has timing disabled"))?;
            time.get().copied().ok_or(Fault::Refused(status::NOT_READY))
        };
        let (start, end) = (time(start)?, time(end)?);
        put(milliseconds, ((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> i32 {
    cuEventElapsedTime_v2(milliseconds, start, end)
}

/// Graphs are not simulated, so no stream is ever capturing.
#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, capture_status: Out<'_, u32>) -> i32 {
    call("cuStreamIsCapturing", |machine| machine.stream(stream).and_then(|_| put(capture_status, 0)))
}
