//! A bare binding of NCCL, as `nccl.h` declares it.

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::sync::LazyLock;
use std::{fs, thread};

use libloading::Library;

use crate::cuda::Gpu;

pub const INVALID_USAGE: i32 = 5;
pub const REMOTE_ERROR: i32 = 6;
pub const IN_PROGRESS: i32 = 7;
pub const U8: i32 = 1;
pub const F32: i32 = 7;
pub const BF16: i32 = 9;
pub const SUM: i32 = 0;
pub const MAX: i32 = 2;

// SAFETY: loading the simulator runs no code.
static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libnccl.so.2") }.unwrap());

macro_rules! nccl {
    ($name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {
        // SAFETY: the types are those of nccl.h, and pointers outlive the operation.
        unsafe { LIBRARY.get::<unsafe extern "C" fn($($type),*) $(-> $result)?>(stringify!($name)).unwrap()($($argument),*) }
    };
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id([u8; 128]);

impl Id {
    pub fn new() -> Self {
        let mut id = Self([0; 128]);
        assert_eq!(nccl!(ncclGetUniqueId(&mut id => &mut Self) -> i32), 0);
        id
    }

    /// One id for all the processes of this run: rank 0 hands each of the others a file.
    pub fn shared(rank: usize, ranks: usize) -> Self {
        let test = thread::current().name().unwrap().to_owned();
        let path = |rank| {
            Path::new(env!("CARGO_TARGET_TMPDIR"))
                .join(format!("{test}-{}-{rank}", std::os::unix::process::parent_id()))
        };
        if rank == 0 {
            let id = Self::new();
            (1..ranks).for_each(|other| fs::write(path(other), id.0).unwrap());
            return id;
        }
        loop {
            if let Ok(Ok(id)) = fs::read(path(rank)).map(TryInto::try_into) {
                fs::remove_file(path(rank)).unwrap();
                return Self(id);
            }
            thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

pub fn group(calls: impl FnOnce()) -> i32 {
    assert_eq!(nccl!(ncclGroupStart() -> i32), 0);
    calls();
    nccl!(ncclGroupEnd() -> i32)
}

pub fn last_error() -> String {
    let text = nccl!(ncclGetLastError(0 => usize) -> *const c_char);
    // SAFETY: NCCL returns a C string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

pub struct Comm {
    handle: usize,
    stream: usize,
}

impl Comm {
    /// The communicator, and the result of the call.
    pub fn start(gpu: &Gpu, id: Id, rank: usize, ranks: usize, blocking: bool) -> (Self, i32) {
        #[repr(C)]
        struct Config(usize, u32, u32, i32, [i32; 3]);
        let config = Config(size_of::<Config>(), 0xCAFE_BEEF, 21700, blocking.into(), [i32::MIN; 3]);
        let mut handle = 0;
        let code = nccl!(ncclCommInitRankConfig(&mut handle => &mut usize, ranks as i32 => i32, id => Id, rank as i32 => i32, &config => &Config) -> i32);
        (Self { handle, stream: gpu.stream.cu_stream() as usize }, code)
    }

    /// A blocking communicator of this run's processes, each on a GPU of its own.
    pub fn world(rank: usize, ranks: usize) -> (Gpu, Self) {
        let gpu = Gpu::new(rank);
        let (comm, code) = Self::start(&gpu, Id::shared(rank, ranks), rank, ranks, true);
        assert_eq!(code, 0);
        (gpu, comm)
    }

    /// The same communicator, used on `gpu`'s stream.
    pub fn on(&self, gpu: &Gpu) -> Self {
        Self { handle: self.handle, stream: gpu.stream.cu_stream() as usize }
    }

    pub fn state(&self) -> i32 {
        let mut state = 0;
        assert_eq!(nccl!(ncclCommGetAsyncError(self.handle => usize, &mut state => &mut i32) -> i32), 0);
        state
    }

    /// The outcome of a call that returned `code`.
    pub fn settle(&self, mut code: i32) -> i32 {
        while code == IN_PROGRESS {
            thread::yield_now();
            code = self.state();
        }
        code
    }

    pub fn split(&self, color: i32, key: i32) -> Option<Self> {
        let mut handle = 0;
        let code = nccl!(ncclCommSplit(self.handle => usize, color => i32, key => i32, &raw mut handle => *mut usize, 0 => usize) -> i32);
        assert_eq!(self.settle(code), 0);
        (handle != 0).then_some(Self { handle, stream: self.stream })
    }

    pub fn rank_and_count(&self) -> [i32; 2] {
        let [mut rank, mut count] = [0; 2];
        assert_eq!(nccl!(ncclCommUserRank(self.handle => usize, &mut rank => &mut i32) -> i32), 0);
        assert_eq!(nccl!(ncclCommCount(self.handle => usize, &mut count => &mut i32) -> i32), 0);
        [rank, count]
    }

    pub fn finalize(&self) -> i32 {
        nccl!(ncclCommFinalize(self.handle => usize) -> i32)
    }

    pub fn close(self) {
        assert_eq!(self.settle(self.finalize()), 0);
        assert_eq!(nccl!(ncclCommDestroy(self.handle => usize) -> i32), 0);
    }

    pub fn abort(self) {
        assert_eq!(nccl!(ncclCommAbort(self.handle => usize) -> i32), 0);
    }
}

macro_rules! transfers {
    ($($method:ident = $name:ident($($argument:ident: $type:ty),*);)*) => {
        impl Comm {$(
            pub fn $method(&self, $($argument: $type),*) -> i32 {
                nccl!($name($($argument => $type,)* self.handle => usize, self.stream => usize) -> i32)
            }
        )*}
    };
}

transfers! {
    all_gather = ncclAllGather(input: u64, output: u64, count: usize, dtype: i32);
    reduce_scatter = ncclReduceScatter(input: u64, output: u64, count: usize, dtype: i32, op: i32);
    all_reduce = ncclAllReduce(input: u64, output: u64, count: usize, dtype: i32, op: i32);
    broadcast = ncclBroadcast(input: u64, output: u64, count: usize, dtype: i32, root: i32);
    send = ncclSend(input: u64, count: usize, dtype: i32, peer: i32);
    receive = ncclRecv(output: u64, count: usize, dtype: i32, peer: i32);
}
