//! Modules, their functions, and launches.

use std::collections::HashMap;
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
/// What a kernel can ask for on every GPU from `sm_80` on. Some allow more.
pub(super) const MAX_SHARED_BYTES_OPT_IN: usize = 99 << 10;

pub(super) struct Module {
    pub gpu: usize,
    code: ptx::Module,
    /// The kernels that have been asked for.
    functions: HashMap<String, Handle>,
}

pub(super) struct Function {
    module: Handle,
    kernel: Arc<Kernel>,
    max_dynamic_shared_bytes: usize,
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
        let module = ptx::Module::parse(unsafe { string(image) }?, |bytes| {
            let address = machine.memory.allocate(gpu, bytes.len(), Origin::Module);
            machine.memory.store(address, bytes.len()).expect("it was just allocated").copy_from_slice(bytes);
            address
        })?;
        // PTX ISA 7.0 came with CUDA 11.0, and the two have been numbered in step since.
        let (major, minor) = module.version;
        if SETTINGS.driver_version < (major + 4) * 1000 + minor * 10 {
            return Err(Fault::Refused(status::UNSUPPORTED_PTX_VERSION));
        }
        let handle = machine.objects.new_handle();
        machine.objects.modules.insert(handle, Module { gpu, code: module, functions: HashMap::new() });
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
        let handle = machine.objects.new_handle();
        let loaded = machine.objects.modules.get_mut(&module).ok_or_else(|| stale("module", module))?;
        if let Some(&known) = loaded.functions.get(name) {
            return put(out, known);
        }
        let kernel = loaded.code.kernel(name)?.ok_or(Fault::Refused(status::NOT_FOUND))?;
        let limit = if loaded.code.version >= (8, 1) { 32764 } else { 4096 };
        if kernel.parameters.last().is_some_and(|last| last.end > limit) {
            return Err(found!(InvalidPtx, "{name} has more than {limit} bytes of parameters"));
        }
        let Some(max_dynamic_shared_bytes) = MAX_SHARED_BYTES.checked_sub(kernel.static_shared_bytes())
        else {
            return Err(found!(
                InvalidPtx,
                "{name} has more than {MAX_SHARED_BYTES} bytes of static shared memory"
            ));
        };
        loaded.functions.insert(name.into(), handle);
        machine
            .objects
            .functions
            .insert(handle, Function { module, kernel: kernel.into(), max_dynamic_shared_bytes });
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

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> i32 {
    call("cuFuncSetAttribute", |machine| {
        let room = MAX_SHARED_BYTES_OPT_IN - machine.function(function)?.1.static_shared_bytes();
        match (attribute, machine.objects.functions.get_mut(&function)) {
            (8, Some(function)) if (0..=room as i32).contains(&value) => {
                function.max_dynamic_shared_bytes = value as usize;
            }
            (8, _) => return Err(Fault::Refused(status::INVALID_VALUE)),
            // The preferred split between shared memory and the L1 cache is a hint.
            (9, _) if (-1..=100).contains(&value) => {}
            _ => return Err(found!(Misuse, "attribute {attribute} cannot be set to {value}")),
        }
        Ok(())
    })
}

fn check_shape(function: &Function, grid: [u32; 3], block: [u32; 3], dynamic_shared_bytes: usize) -> Result {
    let kernel = &function.kernel;
    let within = |size: [u32; 3], limits: [u32; 3]| {
        size.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size))
    };
    let threads = kernel.max_threads.unwrap_or(u64::MAX).min(MAX_THREADS.into());
    if !within(grid, MAX_GRID)
        || !within(block, MAX_BLOCK)
        || u64::from(block.iter().product::<u32>()) > threads
        || kernel.required_block.is_some_and(|required| required != block)
    {
        return Err(found!(
            Misuse,
            "{} cannot run as a grid of {grid:?} blocks of {block:?} threads",
            kernel.name
        ));
    }
    if dynamic_shared_bytes > function.max_dynamic_shared_bytes {
        return Err(found!(
            Misuse,
            "{} asks for {dynamic_shared_bytes} bytes of dynamic shared memory, and its limit is {}; cuFuncSetAttribute raises it",
            kernel.name,
            function.max_dynamic_shared_bytes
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
        check_shape(&machine.objects.functions[&function], grid, block, dynamic_shared_bytes)?;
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
