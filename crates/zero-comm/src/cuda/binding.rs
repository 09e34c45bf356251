//! The part of NCCL's C interface that is used here, loaded at run time.
//!
//! Communicators are non-blocking where NCCL does that soundly: no call then waits for a peer, so another thread can
//! always abort one. On older releases they block while they connect or close.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use libloading::Library;
use parking_lot::Mutex;
use zero_device::cuda::{Span, Stream};

use super::IMPLICIT_ORDER;

/// As `ncclGetVersion` counts. This is the first release for CUDA 12.1, which the kernels need anyway.
const OLDEST_VERSION: c_int = 21_800;

/// Before this release, a thread's non-blocking calls share one job, which NCCL can run twice or lose.
const OLDEST_NON_BLOCKING: c_int = 22_703;
/// The first release that reads [`IMPLICIT_ORDER`].
const OLDEST_IMPLICIT_ORDER: c_int = 22_600;
/// How long an abort waits for a blocking call to return, before it takes that call for stuck.
const STUCK: Duration = Duration::from_secs(2);

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const UINT8: c_int = 1;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Handle = *mut c_void;
type Address = u64;

/// NCCL's words for what went wrong.
pub(super) type Outcome<T = ()> = Result<T, String>;

/// What the ranks of a new communicator find each other by.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of 2.17. Later releases tell by its size and version which fields it lacks.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    tuning: [c_int; 3],
    net_name: *const c_char,
}

macro_rules! functions {
    ($($field:ident = $name:literal: fn($($argument:ty),*) -> $output:ty;)*) => {
        pub(super) struct Nccl {
            $($field: unsafe extern "C" fn($($argument),*) -> $output,)*
            /// Whether its communicators are made in blocking mode.
            pub blocking: bool,
            /// Whether it keeps the calls of different communicators in one order by itself.
            pub orders_launches: bool,
            _library: Library,
        }

        impl Nccl {
            fn bind(library: Library, version: c_int) -> Result<Self, libloading::Error> {
                let blocking = version < OLDEST_NON_BLOCKING;
                let orders_launches =
                    version >= OLDEST_IMPLICIT_ORDER && std::env::var_os(IMPLICIT_ORDER).is_some_and(|value| value == "1");
                // SAFETY: the types are those of nccl.h, and the library is kept beside its functions.
                unsafe { Ok(Self { $($field: *library.get($name)?,)* blocking, orders_launches, _library: library }) }
            }
        }
    };
}

functions! {
    error_string = "ncclGetErrorString": fn(c_int) -> *const c_char;
    last_error = "ncclGetLastError": fn(Handle) -> *const c_char;
    unique_id = "ncclGetUniqueId": fn(*mut UniqueId) -> c_int;
    init = "ncclCommInitRankConfig": fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int;
    async_error = "ncclCommGetAsyncError": fn(Handle, *mut c_int) -> c_int;
    finalize = "ncclCommFinalize": fn(Handle) -> c_int;
    destroy = "ncclCommDestroy": fn(Handle) -> c_int;
    abort = "ncclCommAbort": fn(Handle) -> c_int;
    group_start = "ncclGroupStart": fn() -> c_int;
    group_end = "ncclGroupEnd": fn() -> c_int;
    all_gather = "ncclAllGather": fn(Address, Address, usize, c_int, Handle, Handle) -> c_int;
    reduce_scatter = "ncclReduceScatter": fn(Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    send = "ncclSend": fn(Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    receive = "ncclRecv": fn(Address, usize, c_int, c_int, Handle, Handle) -> c_int;
}

impl Nccl {
    pub fn load() -> Outcome<&'static Self> {
        static NCCL: OnceLock<Outcome<Nccl>> = OnceLock::new();
        NCCL.get_or_init(Self::open).as_ref().map_err(String::clone)
    }

    fn open() -> Outcome<Self> {
        let describe =
            |error: libloading::Error| std::error::Error::source(&error).unwrap_or(&error).to_string();
        let mut version = 0;
        // SAFETY: opening NCCL runs only its own initialisers, and the function has nccl.h's type.
        let library = unsafe {
            let library = Library::new("libnccl.so.2").map_err(describe)?;
            library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion").map_err(describe)?(
                &mut version,
            );
            library
        };
        if version < OLDEST_VERSION {
            // Releases up to 2.8 count majors in thousands.
            let name = |code: c_int| format!("2.{}", code % if code < 10_000 { 1000 } else { 10_000 } / 100);
            std::mem::forget(library);
            return Err(format!("its version is {}, and {} is needed", name(version), name(OLDEST_VERSION)));
        }
        Self::bind(library, version).map_err(describe)
    }

    /// Whether the call is over, as opposed to in progress.
    fn status(&self, code: c_int) -> Outcome<bool> {
        if code == SUCCESS || code == IN_PROGRESS {
            return Ok(code == SUCCESS);
        }
        // SAFETY: both return C strings that NCCL keeps, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.error_string)(code), (self.last_error)(ptr::null_mut())].map(|text| CStr::from_ptr(text))
        };
        let [kind, detail] = [kind, detail].map(CStr::to_string_lossy);
        Err(if detail.is_empty() { kind.into() } else { format!("{kind} ({})", detail.trim()) })
    }

    pub fn unique_id(&self) -> Outcome<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the call writes one id.
        self.status(unsafe { (self.unique_id)(&mut id) }).map(|_| id)
    }
}

/// One of the calls in a group.
pub(super) enum Transfer {
    /// Every rank's `part`, in rank order, as bytes.
    AllGather {
        part: Span,
        whole: Span,
    },
    /// This rank's `part` of the sum of every rank's `whole`, as fp32.
    ReduceScatter {
        whole: Span,
        part: Span,
    },
    Send(usize, Span),
    Receive(usize, Span),
}

struct Live(Handle);

// SAFETY: any thread may use a communicator, if no two do at once.
unsafe impl Send for Live {}
// SAFETY: `Communicator` sees to that.
unsafe impl Sync for Live {}

/// One rank's communicator. Each call may leave it busy, until [`is_idle`](Self::is_idle) says otherwise.
pub(super) struct Communicator {
    nccl: &'static Nccl,
    ranks: usize,
    handle: Live,
    /// Held during each call to NCCL.
    calling: Mutex<()>,
    ended: AtomicBool,
}

impl Communicator {
    /// Starts joining, on the GPU whose context is the calling thread's. In blocking mode it waits for all ranks.
    pub fn open(nccl: &'static Nccl, id: UniqueId, rank: usize, ranks: usize) -> Outcome<Self> {
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21_700,
            blocking: nccl.blocking.into(),
            tuning: [c_int::MIN; 3],
            net_name: ptr::null(),
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the call writes the handle and copies the rest before it returns.
        let code = unsafe { (nccl.init)(&mut handle, ranks as c_int, id, rank as c_int, &mut config) };
        nccl.status(code).map(|_| Self {
            nccl,
            ranks,
            handle: Live(handle),
            calling: Mutex::new(()),
            ended: false.into(),
        })
    }

    fn with<T>(&self, call: impl FnOnce(Handle) -> Outcome<T>) -> Outcome<T> {
        let _calling = self.calling.lock();
        self.live().and_then(call)
    }

    fn live(&self) -> Outcome<Handle> {
        if self.ended.load(Ordering::SeqCst) {
            Err("the communicator was aborted".into())
        } else {
            Ok(self.handle.0)
        }
    }

    /// Whether the last call has reached its stream. Fails with any error that has come up since.
    pub fn is_idle(&self) -> Outcome<bool> {
        // The watchdog asks too, and must not wait behind a call that blocks.
        let Some(_calling) = self.calling.try_lock() else { return Ok(false) };
        let (handle, mut state) = (self.live()?, SUCCESS);
        // SAFETY: the handle is live, and the call writes one code.
        self.nccl.status(unsafe { (self.nccl.async_error)(handle, &mut state) })?;
        self.nccl.status(state)
    }

    /// Starts adding `transfers` to `stream` as one operation. Empty ones are left out.
    ///
    /// # Safety
    /// The spans must be free for the stream, and the peers must make matching calls.
    pub unsafe fn issue(&self, stream: Stream<'_>, transfers: &[Transfer]) -> Outcome {
        let (nccl, stream) = (self.nccl, stream.raw().cu_stream().cast());
        for transfer in transfers {
            if let Transfer::AllGather { part, whole } | Transfer::ReduceScatter { whole, part } = transfer {
                assert_eq!(part.size() * self.ranks, whole.size(), "NCCL checks no lengths");
            }
        }
        // SAFETY: the handle is live, each count is its span's own, and the caller vouches for the rest.
        self.with(|handle| unsafe {
            nccl.status((nccl.group_start)())?;
            let added = transfers.iter().try_for_each(|transfer| {
                let code = match *transfer {
                    Transfer::AllGather { part, whole } if !part.is_empty() => {
                        (nccl.all_gather)(part.address(), whole.address(), part.size(), UINT8, handle, stream)
                    }
                    Transfer::ReduceScatter { whole, part } if !part.is_empty() => {
                        let count = part.size() / size_of::<f32>();
                        (nccl.reduce_scatter)(
                            whole.address(),
                            part.address(),
                            count,
                            FLOAT32,
                            SUM,
                            handle,
                            stream,
                        )
                    }
                    Transfer::Send(peer, data) if !data.is_empty() => {
                        (nccl.send)(data.address(), data.size(), UINT8, peer as c_int, handle, stream)
                    }
                    Transfer::Receive(peer, data) if !data.is_empty() => {
                        (nccl.receive)(data.address(), data.size(), UINT8, peer as c_int, handle, stream)
                    }
                    _ => SUCCESS,
                };
                nccl.status(code).map(drop)
            });
            // The group is closed whatever happened, or the thread's later calls would join it.
            added.and(nccl.status((nccl.group_end)()).map(drop))
        })
    }

    /// Starts flushing what was sent. Wait until it is idle before finalising another.
    pub fn finalize(&self) -> Outcome {
        // SAFETY: the handle is live.
        self.with(|handle| self.nccl.status(unsafe { (self.nccl.finalize)(handle) }).map(drop))
    }

    /// Frees a communicator that has been finalised and is idle.
    pub fn destroy(&self) {
        self.end(self.nccl.destroy);
    }

    /// Frees the communicator and stops its kernels, which leaves their outputs undefined.
    pub fn abort(&self) {
        self.end(self.nccl.abort);
    }

    fn end(&self, function: unsafe extern "C" fn(Handle) -> c_int) {
        // Held throughout, so that whoever finds the communicator ended knows that its kernels are too.
        let _calling =
            if self.nccl.blocking { self.calling.try_lock_for(STUCK) } else { Some(self.calling.lock()) };
        if !self.ended.swap(true, Ordering::SeqCst) {
            // SAFETY: the handle is live, and no call starts after this one. A blocking call that is stuck on a peer
            // may still be inside NCCL: an abort from another thread is the only thing that makes it return.
            unsafe { function(self.handle.0) };
        }
    }
}
