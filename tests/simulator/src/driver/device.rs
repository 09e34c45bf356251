//! Initialisation, devices and their primary contexts.

use super::module::{MAX_BLOCK, MAX_GRID, MAX_SHARED_BYTES, MAX_SHARED_BYTES_OPT_IN, MAX_THREADS};
use super::{CONTEXTS, CURRENT, Handle, Out, call, driver, entry, put, stale, status};
use crate::finding::{Fault, Result, found};
use crate::gpu::{self, Machine};
use crate::settings::SETTINGS;

pub(super) struct Device {
    /// Its index before `CUDA_VISIBLE_DEVICES` is applied.
    physical: u64,
    /// References to its primary context.
    pub retained: usize,
}

fn uuid(physical: u64) -> [u8; 16] {
    (u128::from(physical + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15_F39C_C060_5CED_C835)).to_be_bytes()
}

/// The GPUs that `CUDA_VISIBLE_DEVICES` names, by index or by the start of a UUID. The list ends at the
/// first entry that names none.
fn visible() -> Vec<u64> {
    let all = 0..SETTINGS.gpus;
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return all.collect() };
    let named = |entry: &str| match entry.strip_prefix("GPU-") {
        Some(prefix) => {
            let prefix = prefix.replace('-', "");
            all.clone().find(|&gpu| format!("{:032x}", u128::from_be_bytes(uuid(gpu))).starts_with(&prefix))
        }
        None => entry.parse().ok().filter(|gpu| all.contains(gpu)),
    };
    list.split(',').map_while(|entry| named(entry.trim())).collect()
}

impl Machine {
    pub(super) fn device(&mut self, ordinal: i32) -> Result<&mut Device> {
        let device = usize::try_from(ordinal).ok().and_then(|ordinal| self.objects.devices.get_mut(ordinal));
        device.ok_or(Fault::Refused(status::INVALID_DEVICE))
    }

    fn context(&self, handle: Handle) -> Result<usize> {
        let live = |gpu: &usize| self.objects.devices.get(*gpu).is_some_and(|device| device.retained > 0);
        handle.checked_sub(CONTEXTS).filter(live).ok_or_else(|| stale("context", handle))
    }

    /// The number by which all processes know `gpu`.
    pub fn physical(&self, gpu: usize) -> u64 {
        self.objects.devices[gpu].physical
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> i32 {
    entry("cuInit", || {
        if flags != 0 {
            return Err(found!(Misuse, "the flags must be 0"));
        }
        let devices = &mut gpu::machine().objects.devices;
        if devices.is_empty() {
            devices.extend(visible().into_iter().map(|physical| Device { physical, retained: 0 }));
        }
        if devices.is_empty() { Err(Fault::Refused(status::NO_DEVICE)) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<'_, i32>) -> i32 {
    entry("cuDriverGetVersion", || put(version, SETTINGS.driver_version as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<'_, i32>) -> i32 {
    call("cuDeviceGetCount", |machine| put(count, machine.objects.devices.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<'_, i32>, ordinal: i32) -> i32 {
    call("cuDeviceGet", |machine| machine.device(ordinal).and_then(|_| put(device, ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) -> i32 {
    call("cuDeviceGetName", |machine| {
        machine.device(device)?;
        if name.is_null() || capacity < 1 {
            return Err(found!(Misuse, "there is no room for the name"));
        }
        let text: Vec<u8> = "Simulated GPU".bytes().take(capacity as usize - 1).chain([0]).collect();
        // SAFETY: the caller provides `capacity` bytes, and the text is no longer.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<'_, [u8; 16]>, device: i32) -> i32 {
    call("cuDeviceGetUuid", |machine| put(out, uuid(machine.device(device)?.physical)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(out: Out<'_, [u8; 16]>, device: i32) -> i32 {
    cuDeviceGetUuid_v2(out, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<'_, u64>, device: i32) -> i32 {
    call("cuDeviceTotalMem", |machine| machine.device(device).and_then(|_| put(bytes, SETTINGS.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<'_, u32>, attribute: u32, device: i32) -> i32 {
    call("cuDeviceGetAttribute", |machine| {
        let physical = machine.device(device)?.physical;
        let answer = match attribute {
            1 => MAX_THREADS,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => MAX_SHARED_BYTES as u32,
            97 => MAX_SHARED_BYTES_OPT_IN as u32,
            81 => MAX_SHARED_BYTES_OPT_IN as u32 + 1024, // shared memory of a multiprocessor
            10 => 32,                                    // warp size
            13 | 36 => 1_000_000,                        // core and memory clocks, in kHz
            16 => 2,                   // multiprocessors: few, so that grids sized by them are quick
            18 | 20 | 34 | 50 => 0,    // integrated; compute mode; PCI device and domain
            19 | 31 | 41 | 99 => 1, // mapped host memory; concurrent kernels; unified addresses; host register
            33 => physical as u32 + 1, // PCI bus
            37 => 4096,             // memory bus, in bits
            38 => 1 << 20,          // L2 cache, in bytes
            39 => 2048,             // threads per multiprocessor
            75 => 8,                // compute capability, major
            76 => 0,                // and minor
            115 => (SETTINGS.driver_version >= 11020).into(), // memory pools
            _ => return Err(found!(Misuse, "attribute {attribute} is not simulated")),
        };
        put(value, answer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<'_, Handle>, device: i32) -> i32 {
    call("cuDevicePrimaryCtxRetain", |machine| {
        machine.device(device)?.retained += 1;
        put(context, CONTEXTS + device as usize)
    })
}

/// The last release resets the context, and with it all that was made in it.
#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> i32 {
    entry("cuDevicePrimaryCtxRelease", || {
        let gpu = device as usize;
        if driver()?.device(device)?.retained == 1 {
            let issued = driver()?.streams.issued(gpu);
            gpu::wait_for(&issued)?;
        }
        let mut machine = driver()?;
        let retained = &mut machine.device(device)?.retained;
        *retained = retained.checked_sub(1).ok_or_else(|| found!(Misuse, "the context is not retained"))?;
        if *retained > 0 {
            return Ok(());
        }
        let Machine { objects, streams, memory, .. } = &mut *machine;
        objects.events.retain(|_, event| event.gpu != gpu);
        objects.modules.retain(|_, module| module.gpu != gpu);
        streams.destroy_all(gpu);
        memory.free_all(gpu, &streams.host)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<'_, Handle>) -> i32 {
    let current = CURRENT.with_borrow(|stack| stack.last().copied());
    call("cuCtxGetCurrent", |_| put(context, current.map_or(0, |gpu| CONTEXTS + gpu)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> i32 {
    call("cuCtxSetCurrent", |machine| {
        let gpu = (context != 0).then(|| machine.context(context)).transpose()?;
        CURRENT.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(gpu);
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> i32 {
    call("cuCtxPushCurrent", |machine| {
        machine.context(context).map(|gpu| CURRENT.with_borrow_mut(|stack| stack.push(gpu)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<'_, Handle>) -> i32 {
    call("cuCtxPopCurrent", |_| {
        let gpu = CURRENT
            .with_borrow_mut(|stack| stack.pop())
            .ok_or_else(|| found!(Misuse, "this thread has no current context"))?;
        if context.is_some() { put(context, CONTEXTS + gpu) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<'_, i32>) -> i32 {
    call("cuCtxGetDevice", |machine| put(device, machine.current()? as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> i32 {
    entry("cuCtxSynchronize", synchronize)
}

/// Waits for everything issued to the current context.
pub(super) fn synchronize() -> Result {
    let issued = driver().and_then(|machine| Ok(machine.streams.issued(machine.current()?)))?;
    gpu::wait_for(&issued)
}
