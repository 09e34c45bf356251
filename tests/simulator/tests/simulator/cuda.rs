//! The driver through cudarc, with raw addresses and no event tracking, so that tests can plant faults.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    module: sys::CUmodule,
}

impl Gpu {
    pub fn new(ordinal: usize) -> Self {
        Self::with_ptx(ordinal, include_str!("kernels.ptx"))
    }

    pub fn with_ptx(ordinal: usize, ptx: &str) -> Self {
        let context = CudaContext::new(ordinal).unwrap();
        Self { stream: context.new_stream().unwrap(), module: load(ptx).unwrap(), context }
    }

    /// The same GPU, on a stream of its own.
    pub fn fork(&self) -> Self {
        Self {
            context: self.context.clone(),
            stream: self.context.new_stream().unwrap(),
            module: self.module,
        }
    }

    pub fn wait_for(&self, other: &Self) {
        self.stream.wait(&other.stream.record_event(None).unwrap()).unwrap();
    }

    pub fn allocate(&self, bytes: usize) -> u64 {
        // SAFETY: the context is current.
        unsafe { result::malloc_sync(bytes) }.unwrap()
    }

    /// A new buffer, which every stream may use at once.
    pub fn buffer<T>(&self, values: &[T]) -> u64 {
        let address = self.allocate(size_of_val(values));
        self.upload(address, values);
        self.stream.synchronize().unwrap();
        address
    }

    pub fn pinned(&self, count: usize) -> &'static mut [f32] {
        // SAFETY: the driver returns that many bytes, which are never freed.
        unsafe { std::slice::from_raw_parts_mut(result::malloc_host(count * 4, 0).unwrap().cast(), count) }
    }

    pub fn upload<T>(&self, to: u64, values: &[T]) {
        // SAFETY: the simulator checks the device's side, and pinned sources are never freed early.
        unsafe { result::memcpy_htod_async(to, values, self.stream.cu_stream()) }.unwrap();
    }

    pub fn download_into<T>(&self, values: &mut [T], from: u64) {
        // SAFETY: as for `upload`.
        unsafe { result::memcpy_dtoh_async(values, from, self.stream.cu_stream()) }.unwrap();
    }

    pub fn download<T: Default + Clone>(&self, from: u64, count: usize) -> Vec<T> {
        let mut values = vec![T::default(); count];
        self.download_into(&mut values, from);
        values
    }

    pub fn copy(&self, to: u64, from: u64, bytes: usize) {
        // SAFETY: the simulator checks both sides.
        unsafe { result::memcpy_dtod_async(to, from, bytes, self.stream.cu_stream()) }.unwrap();
    }

    pub fn free(&self, address: u64) {
        // SAFETY: the simulator checks the address.
        unsafe { result::free_async(address, self.stream.cu_stream()) }.unwrap();
    }

    /// A parameter narrower than 64 bits takes the low bits of its argument, and a struct takes several.
    pub fn launch(&self, name: &str, [columns, rows]: [u32; 2], threads: u32, arguments: &[u64]) {
        self.launch_with_shared(name, [columns, rows], threads, 64, arguments);
    }

    pub fn function(&self, name: &str) -> sys::CUfunction {
        // SAFETY: the module is loaded.
        unsafe { result::module::get_function(self.module, CString::new(name).unwrap()) }.unwrap()
    }

    pub fn launch_with_shared(
        &self,
        name: &str,
        [columns, rows]: [u32; 2],
        threads: u32,
        shared_bytes: u32,
        arguments: &[u64],
    ) {
        let mut pointers: Vec<*mut c_void> =
            (0..arguments.len()).map(|at| arguments[at..].as_ptr().cast_mut().cast()).collect();
        // SAFETY: the arguments cover the parameters, and the simulator checks what the kernel does.
        unsafe {
            result::launch_kernel(
                self.function(name),
                (columns, rows, 1),
                (threads, 1, 1),
                shared_bytes,
                self.stream.cu_stream(),
                &mut pointers,
            )
            .unwrap();
        }
    }

    pub fn add_one(&self, to: u64, from: u64, count: u64) {
        self.launch("add_one", [count.div_ceil(64) as u32, 1], 64, &[to, from, count]);
    }

    /// The same GPU, on the legacy default stream.
    pub fn legacy(&self) -> Self {
        Self { stream: self.context.default_stream(), ..self.fork() }
    }

    /// The same GPU, on the calling thread's default stream.
    pub fn per_thread(&self) -> Self {
        Self { stream: self.context.per_thread_stream(), ..self.fork() }
    }
}

pub fn free_pinned(values: &'static mut [f32]) -> sys::CUresult {
    // SAFETY: the slice came from `Gpu::pinned`, and is given up here.
    unsafe { sys::cuMemFreeHost(values.as_mut_ptr().cast::<c_void>()) }
}

pub fn load(ptx: &str) -> Result<sys::CUmodule, DriverError> {
    let text = CString::new(ptx).unwrap();
    // SAFETY: the image is a C string.
    unsafe { result::module::load_data(text.as_ptr().cast()) }
}
