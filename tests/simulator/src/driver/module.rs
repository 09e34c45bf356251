//! Modules, their functions, and launches.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use super::{Handle, Out, call, put, stale, status};
use crate::finding::{Fault, Result, found};
use crate::gpu::{Machine, Origin, Work};
use crate::ptx::{self, Kernel, Launch};
use crate::settings::SETTINGS;

pub(super) const MAX_THREADS: u32 = 1024;
pub(super) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(super) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub(super) const MAX_SHARED_BYTES: usize = 48 << 10;

pub(super) struct Module {
    pub gpu: usize,
    kernels: Vec<Arc<Kernel>>,
}

pub(super) struct Function {
    module: Handle,
    kernel: Arc<Kernel>,
}

impl Machine {
    /// A function's GPU and code, while its module is loaded.
    fn function(&self, handle: Handle) -> Result<(usize, Arc<Kernel>)> {
        let function = self.objects.functions.get(&handle);
        let loaded =
            function.and_then(|it| Some((self.objects.modules.get(&it.module)?.gpu, it.kernel.clone())));
        loaded.ok_or_else(|| stale("function", handle))
    }
}

/// # Safety
/// `text` is null, or a C string that outlives the result.
unsafe fn string<'a>(text: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.and_then(|text| text.to_str().ok()).ok_or_else(|| found!(Misuse, "expected text"))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(out: Out<'_, Handle>, image: *const c_char) -> i32 {
    call("cuModuleLoadData", |machine| {
        let gpu = machine.current()?;
        // SAFETY: PTX is passed as a C string.
        let module = ptx::parse(unsafe { string(image) }?, |bytes| {
            let address = machine.memory.allocate(gpu, bytes.len(), Origin::Module);
            machine.memory.store(address, bytes.len()).expect("it was just allocated").copy_from_slice(bytes);
            address
        })?;
        // PTX ISA 7.0 came with CUDA 11.0, and the two have been numbered in step since.
        let (major, minor) = module.version;
        if SETTINGS.driver_version < (major + 4) * 1000 + minor * 10 {
            return Err(Fault::Refused(status::UNSUPPORTED_PTX_VERSION));
        }
        let limit = if module.version >= (8, 1) { 32764 } else { 4096 };
        if let Some(kernel) =
            module.kernels.iter().find(|kernel| kernel.parameters.last().is_some_and(|last| last.end > limit))
        {
            return Err(found!(InvalidPtx, "{} has more than {limit} bytes of parameters", kernel.name));
        }
        let handle = machine.objects.new_handle();
        machine
            .objects
            .modules
            .insert(handle, Module { gpu, kernels: module.kernels.into_iter().map(Arc::new).collect() });
        put(out, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> i32 {
    call("cuModuleUnload", |machine| {
        machine.objects.functions.retain(|_, function| function.module != module);
        machine.objects.modules.remove(&module).map(drop).ok_or_else(|| stale("module", module))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(out: Out<'_, Handle>, module: Handle, name: *const c_char) -> i32 {
    call("cuModuleGetFunction", |machine| {
        // SAFETY: the name is a C string.
        let name = unsafe { string(name) }?;
        let kernels = &machine.objects.modules.get(&module).ok_or_else(|| stale("module", module))?.kernels;
        let kernel = kernels
            .iter()
            .find(|kernel| kernel.name == name)
            .ok_or(Fault::Refused(status::NOT_FOUND))?
            .clone();
        let handle = machine.objects.new_handle();
        machine.objects.functions.insert(handle, Function { module, kernel });
        put(out, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<'_, u32>,
    function: Handle,
    threads: u32,
    _: usize,
) -> i32 {
    call("cuOccupancyMaxActiveBlocksPerMultiprocessor", |machine| {
        machine.function(function)?;
        put(blocks, (2 * MAX_THREADS / threads.max(1)).min(32))
    })
}

fn check_shape(kernel: &Kernel, grid: [u32; 3], block: [u32; 3], dynamic_shared_bytes: usize) -> Result {
    let within = |size: [u32; 3], limits: [u32; 3]| {
        size.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size))
    };
    let threads = kernel.max_threads.unwrap_or(u64::MAX).min(MAX_THREADS.into());
    if !within(grid, MAX_GRID)
        || !within(block, MAX_BLOCK)
        || u64::from(block.iter().product::<u32>()) > threads
    {
        return Err(found!(
            Misuse,
            "{} cannot run as a grid of {grid:?} blocks of {block:?} threads",
            kernel.name
        ));
    }
    if kernel.static_shared_bytes() + dynamic_shared_bytes > MAX_SHARED_BYTES {
        return Err(found!(
            Misuse,
            "{} needs more than {MAX_SHARED_BYTES} bytes of shared memory",
            kernel.name
        ));
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const *const u8,
) -> i32 {
    call("cuLaunchKernel", |machine| {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let ((gpu, kernel), stream) = (machine.function(function)?, machine.stream(stream)?);
        if gpu != machine.current()? || gpu != machine.streams.gpu(stream) {
            return Err(found!(
                Misuse,
                "{}, its stream and this thread are not all in one context",
                kernel.name
            ));
        }
        let dynamic_shared_bytes = dynamic_shared_bytes as usize;
        check_shape(&kernel, grid, block, dynamic_shared_bytes)?;
        if !extra.is_null() || (arguments.is_null() && !kernel.parameters.is_empty()) {
            return Err(found!(Misuse, "arguments must come in `kernelParams`"));
        }
        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        for (index, range) in kernel.parameters.iter().enumerate() {
            // SAFETY: the caller passes a pointer to a value of the right size for each parameter.
            let argument = unsafe { std::slice::from_raw_parts(*arguments.add(index), range.len()) };
            parameters[range.clone()].copy_from_slice(argument);
        }
        machine.counts.launches += 1;
        let (name, seed) = (format!("kernel {}", kernel.name), machine.rng.u64(..));
        machine.streams.push(
            stream,
            &name,
            Work::Kernel(Launch { kernel, grid, block, dynamic_shared_bytes, parameters, seed }),
        );
        Ok(())
    })
}
