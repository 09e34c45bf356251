//! Allocation, copies and memsets. Each call blocks the host only where the driver's page on "API
//! synchronization behavior" says that it does.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, OnceLock};

use super::{Handle, Out, POOLS, call, device, driver, entry, put, stale, status, stream};
use crate::finding::{Fault, Result, found};
use crate::gpu::{Machine, Memory, Origin, Pinned, Work};
use crate::settings::SETTINGS;

const LEGACY_STREAM: Handle = 1;

/// Appends a line to the file that `ZERO_SIM_PEAKS` names, for a test that watches another process.
fn log_peak(bytes: u64) {
    if let Some(path) = std::env::var_os("ZERO_SIM_PEAKS") {
        let file = File::options().create(true).append(true).open(path);
        // In one write, since several ranks may share the file.
        file.and_then(|mut file| file.write_all(format!("{bytes}\n").as_bytes()))
            .expect("ZERO_SIM_PEAKS names a file");
    }
}

impl Machine {
    fn allocate(&mut self, gpu: usize, length: usize, origin: Origin) -> Result<u64> {
        if self.memory.used(gpu).saturating_add(length as u64) > SETTINGS.memory {
            return Err(Fault::Refused(status::OUT_OF_MEMORY));
        }
        self.counts.allocations += 1;
        let address = self.memory.allocate(gpu, length, origin);
        if self.memory.used(gpu) > self.counts.peak_bytes {
            self.counts.peak_bytes = self.memory.used(gpu);
            log_peak(self.counts.peak_bytes);
        }
        Ok(address)
    }

    /// Frees memory at once: the host must already have waited for all of its uses.
    fn free_now(&mut self, address: u64, origin: Origin) -> Result {
        self.memory.release(address, &[origin])?;
        self.memory.free(address, &self.streams.host)
    }

    fn check_pool(&self, pool: Handle) -> Result {
        if (POOLS..POOLS + self.objects.devices.len()).contains(&pool) {
            Ok(())
        } else {
            Err(stale("pool", pool))
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<'_, u64>, total: Out<'_, u64>) -> i32 {
    call("cuMemGetInfo", |machine| {
        put(free, SETTINGS.memory.saturating_sub(machine.memory.used(machine.current()?)))?;
        put(total, SETTINGS.memory)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<'_, u64>, length: usize) -> i32 {
    call("cuMemAlloc", |machine| match length {
        0 => Err(found!(Misuse, "the size is 0")),
        _ => put(address, machine.allocate(machine.current()?, length, Origin::Plain)?),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(out: Out<'_, u64>, length: usize, stream: Handle) -> i32 {
    call("cuMemAllocAsync", |machine| {
        let stream = machine.stream(stream)?;
        if length == 0 {
            return put(out, 0);
        }
        let address = machine.allocate(machine.streams.gpu(stream), length, Origin::StreamOrdered)?;
        machine.streams.push(stream, "cuMemAllocAsync", Work::Allocate { address, length });
        put(out, address)
    })
}

/// Waits for the GPU first, unless the memory came from `cuMemAllocAsync`.
#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> i32 {
    entry("cuMemFree", || {
        if address == 0 {
            return Ok(());
        }
        if driver()?.memory.release(address, &[Origin::Plain, Origin::StreamOrdered])? == Origin::Plain {
            device::synchronize()?;
        }
        let Machine { memory, streams, .. } = &mut *driver()?;
        memory.free(address, &streams.host)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> i32 {
    call("cuMemFreeAsync", |machine| {
        let stream = machine.stream(stream)?;
        if address != 0 {
            machine.memory.release(address, &[Origin::Plain, Origin::StreamOrdered])?;
            machine.streams.push(stream, "cuMemFreeAsync", Work::Free { address });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(pool: Out<'_, Handle>, device: i32) -> i32 {
    call("cuDeviceGetDefaultMemPool", |machine| {
        machine.device(device).and_then(|_| put(pool, POOLS + device as usize))
    })
}

/// The policies of reuse, and the threshold of release, change only speed: our pools keep nothing back.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: usize) -> i32 {
    call("cuMemPoolSetAttribute", |machine| match (attribute, value) {
        (1..=4, 1..) => machine.check_pool(pool),
        _ => Err(found!(Misuse, "attribute {attribute} is not simulated, or its value is null")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(pool: Handle, _bytes_to_keep: usize) -> i32 {
    call("cuMemPoolTrimTo", |machine| machine.check_pool(pool))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<'_, u64>, length: usize, flags: u32) -> i32 {
    call("cuMemHostAlloc", |machine| {
        let gpu = machine.current()?;
        if flags > 7 {
            return Err(found!(Misuse, "unknown flags {flags:#x}"));
        }
        if length == 0 {
            return put(address, 0);
        }
        machine.counts.allocations += 1;
        put(
            address,
            machine.memory.adopt(gpu, Pinned::allocate(length).ok_or(Fault::Refused(status::OUT_OF_MEMORY))?),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<'_, u64>, length: usize) -> i32 {
    cuMemHostAlloc(address, length, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> i32 {
    call(
        "cuMemFreeHost",
        |machine| if address == 0 { Ok(()) } else { machine.free_now(address, Origin::Pinned) },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemHostRegister_v2(address: u64, length: usize, _flags: u32) -> i32 {
    call("cuMemHostRegister", |machine| {
        if length == 0
            || ![address, address + length as u64 - 1].iter().all(|&end| machine.memory.is_pageable(end))
        {
            return Err(found!(Misuse, "{length} bytes at {address:#x} are not pageable host memory"));
        }
        // SAFETY: the caller keeps the memory until it unregisters it.
        machine.memory.adopt(machine.current()?, unsafe { Pinned::register(address as usize, length) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(address: u64) -> i32 {
    call("cuMemHostUnregister", |machine| machine.free_now(address, Origin::Registered))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(on_device: Out<'_, u64>, address: u64, _flags: u32) -> i32 {
    call("cuMemHostGetDevicePointer", |machine| {
        machine.memory.check(address, 1).and_then(|()| put(on_device, address))
    })
}

/// Whether the destination and the source must be on the device; `None` goes by their addresses.
type Direction = Option<[bool; 2]>;
const TO_DEVICE: Direction = Some([true, false]);
const TO_HOST: Direction = Some([false, true]);
const ON_DEVICE: Direction = Some([true, true]);

/// Issues a copy, which is synchronous if it has no `stream`.
///
/// # Safety
/// A pageable address must be valid for `length` bytes.
unsafe fn copy(
    name: &str,
    direction: Direction,
    [to, from]: [u64; 2],
    length: usize,
    stream: Option<Handle>,
) -> Result {
    let handle = stream.unwrap_or(LEGACY_STREAM);
    let mut machine = driver()?;
    let queue = machine.current().and_then(|_| machine.stream(handle))?;
    if length == 0 {
        return Ok(());
    }
    let sides = [to, from].map(Memory::is_device);
    if direction.is_some_and(|expected| expected != sides)
        || to == 0
        || from == 0
        || to.abs_diff(from) < length as u64
    {
        return Err(found!(
            Misuse,
            "{to:#x} and {from:#x} are null, overlap, or are not on the sides that the call names"
        ));
    }
    let pageable = [to, from].map(|address| machine.memory.is_pageable(address));
    let known: Vec<u64> =
        [to, from].into_iter().filter(|&address| !machine.memory.is_pageable(address)).collect();
    known.iter().try_for_each(|&address| machine.memory.check(address, length))?;
    let downloaded = Arc::new(OnceLock::new());
    // SAFETY: the caller vouches for a pageable source.
    let stage = || unsafe { std::slice::from_raw_parts(from as *const u8, length) }.to_vec();
    let work = match pageable {
        [false, false] => Work::Copy { to, from, length },
        [false, true] => Work::Upload { to, staged: stage().into() },
        [true, false] => Work::Download { staged: downloaded.clone(), from, length },
        [true, true] => return Err(found!(Misuse, "copies between pageable buffers are not simulated")),
    };
    machine.counts.copies += 1;
    machine.counts.pageable_uploads += u64::from(pageable[1]);
    let stamp = machine.streams.push(queue, name, work);
    known.iter().try_for_each(|&address| machine.memory.watch(address, length, &stamp))?;
    drop(machine);
    // Even a synchronous copy may return early if it is within the device, or once it has staged its source.
    let uses_pinned = known.iter().any(|&address| !Memory::is_device(address));
    if pageable[0] || sides == [false, false] || (stream.is_none() && uses_pinned) {
        stream::synchronize(handle)?;
    }
    if let Some(bytes) = downloaded.get() {
        // SAFETY: the caller vouches for a pageable destination.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), length) };
    }
    Ok(())
}

macro_rules! copies {
    ($($blocking:ident, $queued:ident: $direction:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(to: u64, from: u64, length: usize) -> i32 {
            let name = stringify!($blocking);
            // SAFETY: the caller's contract is that of `copy`.
            entry(name, || unsafe { copy(name, $direction, [to, from], length, None) })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $queued(to: u64, from: u64, length: usize, stream: Handle) -> i32 {
            let name = stringify!($queued);
            // SAFETY: the caller's contract is that of `copy`.
            entry(name, || unsafe { copy(name, $direction, [to, from], length, Some(stream)) })
        }
    )*};
}

copies! {
    cuMemcpy, cuMemcpyAsync: None;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: TO_DEVICE;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: TO_HOST;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: ON_DEVICE;
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    _: Handle,
    from: u64,
    _: Handle,
    length: usize,
    stream: Handle,
) -> i32 {
    // SAFETY: `copy` refuses host addresses in this direction.
    unsafe { cuMemcpyDtoDAsync_v2(to, from, length, stream) }
}

/// Issues a memset. One without a `stream` blocks the host only if its target is pinned memory.
fn fill(name: &str, to: u64, pattern: &[u8], count: usize, stream: Option<Handle>) -> Result {
    let handle = stream.unwrap_or(LEGACY_STREAM);
    let mut machine = driver()?;
    let queue = machine.current().and_then(|_| machine.stream(handle))?;
    if !to.is_multiple_of(pattern.len() as u64) {
        return Err(found!(Misaligned, "{to:#x} is not a multiple of {}", pattern.len()));
    }
    machine.memory.check(to, count.saturating_mul(pattern.len()))?;
    machine.counts.copies += u64::from(count > 0);
    machine.streams.push(queue, name, Work::Upload { to, staged: pattern.repeat(count).into() });
    drop(machine);
    if stream.is_none() && count > 0 && !Memory::is_device(to) { stream::synchronize(handle) } else { Ok(()) }
}

macro_rules! memsets {
    ($($blocking:ident, $queued:ident: $value:ty;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $blocking(to: u64, value: $value, count: usize) -> i32 {
            let name = stringify!($blocking);
            entry(name, || fill(name, to, &value.to_le_bytes(), count, None))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $queued(to: u64, value: $value, count: usize, stream: Handle) -> i32 {
            let name = stringify!($queued);
            entry(name, || fill(name, to, &value.to_le_bytes(), count, Some(stream)))
        }
    )*};
}

memsets! {
    cuMemsetD8_v2, cuMemsetD8Async: u8;
    cuMemsetD16_v2, cuMemsetD16Async: u16;
    cuMemsetD32_v2, cuMemsetD32Async: u32;
}
