//! The exported NCCL API. Its callers are bound by the contracts in `nccl.h`.
#![allow(unsafe_code, non_snake_case)]

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::time::SystemTime;
use std::{env, process, thread};

use super::State;
use super::call::{Call, Operation};
use super::communicator::{Communicator, Origin, Setup, Split, digest};
use super::reduce::{Dtype, Reduction};
use super::status::{self, IN_PROGRESS, SUCCESS};
use crate::Finding;
use crate::driver::{Handle, Out, put};
use crate::finding::{self, Fault, Result, found};
use crate::gpu::{Machine, Progress, block_on, machine};
use crate::settings::SETTINGS;

const ID_PREFIX: &[u8] = b"zero-simulator";
const NO_COLOR: i32 = -1;
const SOUND_NON_BLOCKING: u64 = 22_703;

#[repr(C)]
struct UniqueId([u8; 128]);

/// The start of `ncclConfig_t`, which all versions share.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

impl Config {
    fn is_blocking(&self) -> Result<bool> {
        match self.blocking {
            _ if self.magic != 0xCAFE_BEEF || self.size < size_of::<Self>() || self.version == 0 => {
                Err(found!(Misuse, "the config was not made by NCCL_CONFIG_INITIALIZER"))
            }
            0 if SETTINGS.nccl_version < SOUND_NON_BLOCKING => Err(found!(
                Misuse,
                "before NCCL 2.27.3, non-blocking communicators can crash or hang: make this one blocking"
            )),
            0 => Ok(false),
            1 | i32::MIN => Ok(true),
            other => Err(found!(Misuse, "`blocking` is {other}")),
        }
    }
}

/// What a thread has asked for since its outermost `ncclGroupStart`.
#[derive(Default)]
struct OpenGroup {
    depth: usize,
    calls: Vec<Call>,
    /// Communicators that are being created, split or finalized.
    setups: Vec<Handle>,
}

thread_local!(static GROUP: RefCell<OpenGroup> = RefCell::default());

fn code(name: &str, result: Result) -> i32 {
    match result.map_err(|fault| fault.within(name)).inspect_err(Fault::publish) {
        Ok(()) => SUCCESS,
        Err(Fault::Refused(code)) => code,
        Err(Fault::Found(kind, text)) => {
            machine().network.last_error = text;
            let ours = matches!(kind, Finding::Misuse | Finding::Mismatch | Finding::Deadlock);
            if ours { status::INVALID_USAGE } else { status::CUDA_ERROR }
        }
    }
}

/// Runs a call that never waits.
fn call(name: &str, body: impl FnOnce(&mut Machine) -> Result) -> i32 {
    let result = finding::none_so_far().and_then(|()| body(&mut machine()));
    code(name, result)
}

/// Runs a call that adds to the thread's group. Outside any group, it is a group by itself.
fn grouped(name: &str, body: impl FnOnce(&mut Machine, &mut OpenGroup) -> Result) -> i32 {
    match call(name, |machine| GROUP.with_borrow_mut(|group| body(machine, group))) {
        SUCCESS => code(name, end_if_outermost()),
        error => error,
    }
}

fn end_if_outermost() -> Result {
    let Some(OpenGroup { calls, setups, .. }) =
        GROUP.with_borrow_mut(|group| (group.depth == 0).then(|| std::mem::take(group)))
    else {
        return Ok(());
    };
    let mut in_progress = issue(&mut machine(), calls)?;
    for handle in setups {
        if machine().network.get(handle)?.origin.blocking {
            settle(handle)?;
        } else {
            in_progress = true;
        }
    }
    if in_progress { Err(Fault::Refused(IN_PROGRESS)) } else { Ok(()) }
}

/// Returns whether the calls were put off, as those of a non-blocking communicator may be. Its first always
/// are, for that is when NCCL connects to the peers.
fn issue(machine: &mut Machine, calls: Vec<Call>) -> Result<bool> {
    let (unlucky, mut put_off) = (machine.rng.bool(), false);
    for call in &calls {
        let communicator = machine.network.get(call.communicator)?;
        put_off |= !communicator.origin.blocking && (unlucky || !communicator.used);
        communicator.used = true;
    }
    if put_off {
        machine.network.deferred.push(calls)
    } else {
        machine.launch_group(calls)?
    }
    Ok(put_off)
}

/// Whether the communicator is ready; if a split of it has just finished, hands over the result.
fn is_ready(machine: &mut Machine, handle: Handle) -> Result<bool> {
    let State::Ready(result) = machine.poll(handle)? else { return Ok(false) };
    if let Some((out, child)) = result {
        // SAFETY: the caller of `ncclCommSplit` keeps `newcomm` valid until the split has finished.
        unsafe { (out as *mut Handle).write(child) };
    }
    Ok(true)
}

fn settle(handle: Handle) -> Result {
    block_on(|machine| Ok(if is_ready(machine, handle)? { Progress::Done } else { Progress::Stuck }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<'_, i32>) -> i32 {
    code("ncclGetVersion", put(version, SETTINGS.nccl_version as i32))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    status::describe(code).as_ptr()
}

/// The text is leaked, so that it stays valid whatever other threads do.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: Handle) -> *const c_char {
    CString::new(machine().network.last_error.as_str()).unwrap_or_default().into_raw()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(out: Out<'_, UniqueId>) -> i32 {
    call("ncclGetUniqueId", |machine| {
        let mut id = [0; 128];
        let unique = digest((process::id(), SystemTime::now(), machine.objects.new_handle()));
        // Random to the last byte, so that an id that loses its tail on the way matches no other.
        fastrand::Rng::with_seed(unique).fill(&mut id);
        id[..ID_PREFIX.len()].copy_from_slice(ID_PREFIX);
        put(out, UniqueId(id))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: Out<'_, Handle>, size: i32, id: UniqueId, rank: i32) -> i32 {
    ncclCommInitRankConfig(out, size, id, rank, None)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    out: Out<'_, Handle>,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: Option<&Config>,
) -> i32 {
    let host = env::var("NCCL_HOSTID").unwrap_or_else(|_| "this machine".into());
    let may_share_gpu = SETTINGS.nccl_version >= 23000
        && env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|value| value == "1");
    grouped("ncclCommInitRank", |machine, group| {
        if !(0..size).contains(&rank) || !id.0.starts_with(ID_PREFIX) {
            return Err(found!(
                Misuse,
                "there is no rank {rank} among {size}, or the id is not from ncclGetUniqueId"
            ));
        }
        let gpu = machine.current()?;
        let origin = Origin {
            lane: (gpu, may_share_gpu.then(|| thread::current().id())),
            gpu_id: format!("GPU {} of {host}", machine.physical(gpu)),
            may_share_gpu,
            blocking: config.map_or(Ok(true), Config::is_blocking)?,
        };
        let handle = machine.objects.new_handle();
        machine
            .network
            .communicators
            .insert(handle, Communicator::new(digest(id.0), rank as usize, size as usize, origin)?);
        group.setups.push(handle);
        put(out, handle)
    })
}

/// `out` holds null until the parent's state says that the split has finished.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    parent: Handle,
    color: i32,
    key: i32,
    out: *mut Handle,
    config: Option<&Config>,
) -> i32 {
    grouped("ncclCommSplit", |machine, group| {
        if color < NO_COLOR || out.is_null() {
            return Err(found!(Misuse, "the color, {color}, is negative, or `newcomm` is null"));
        }
        // SAFETY: the caller passes a place for a handle.
        unsafe { out.write(0) };
        let child = machine.objects.new_handle();
        let communicator = machine.network.usable(parent)?;
        let blocking = config.map_or(Ok(communicator.origin.blocking), Config::is_blocking)?;
        communicator.begin_split(Split { color, blocking, out: out as usize, child }, key);
        group.setups.push(parent);
        Ok(())
    })
}

/// A thread finalizes one communicator at a time, or several as one group.
#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(handle: Handle) -> i32 {
    grouped("ncclCommFinalize", |machine, group| {
        let me = thread::current().id();
        let unfinished = machine.network.communicators.iter().find(|(other, communicator)| {
            matches!(communicator.setup, Some((Setup::Finalizing(by), _)) if by == me)
                && !group.setups.contains(other)
        });
        if let Some((_, other)) = unfinished {
            let name = other.name();
            return Err(found!(
                Misuse,
                "this thread is still finalizing {name}: poll ncclCommGetAsyncError first"
            ));
        }
        let communicator = machine.network.usable(handle)?;
        communicator.begin(Setup::Finalizing(me));
        communicator.finalized = true;
        group.setups.push(handle);
        Ok(())
    })
}

/// Waits for the communicator's work, even if that can never finish.
#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: Handle) -> i32 {
    let destroyed = block_on(|machine| {
        if handle == 0 {
            return Ok(Progress::Done);
        }
        if machine.network.get(handle)?.error.is_none() && !machine.network.get(handle)?.finalized {
            machine.network.usable(handle)?;
        }
        if machine.network.has_work(handle) {
            return Ok(if machine.step_unasked()? { Progress::Moving } else { Progress::Stuck });
        }
        machine.network.remove(handle).map(|()| Progress::Done)
    });
    code("ncclCommDestroy", destroyed)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: Handle) -> i32 {
    call("ncclCommAbort", |machine| if handle == 0 { Ok(()) } else { machine.network.remove(handle) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(handle: Handle, state: Out<'_, i32>) -> i32 {
    let name = "ncclCommGetAsyncError";
    let current =
        call(
            name,
            |machine| if is_ready(machine, handle)? { Ok(()) } else { Err(Fault::Refused(IN_PROGRESS)) },
        );
    code(name, put(state, current))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(handle: Handle, count: Out<'_, i32>) -> i32 {
    call("ncclCommCount", |machine| put(count, machine.network.usable(handle)?.size as i32))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(handle: Handle, rank: Out<'_, i32>) -> i32 {
    call("ncclCommUserRank", |machine| put(rank, machine.network.usable(handle)?.rank as i32))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> i32 {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> i32 {
    grouped("ncclGroupEnd", |_, group| {
        group.depth = group.depth.checked_sub(1).ok_or_else(|| found!(Misuse, "no group is open"))?;
        Ok(())
    })
}

fn transfer(
    name: &str,
    operation: Result<Operation>,
    [input, output]: [u64; 2],
    count: usize,
    dtype: u32,
    handle: Handle,
    stream: Handle,
) -> i32 {
    grouped(name, |machine, group| {
        let (operation, dtype, stream) = (operation?, Dtype::from_code(dtype)?, machine.stream(stream)?);
        let communicator = machine.network.usable(handle)?;
        if communicator.origin.lane.0 != machine.streams.gpu(stream) {
            return Err(found!(Misuse, "the stream and the communicator are on different GPUs"));
        }
        let mut call = Call {
            operation,
            communicator: handle,
            stream,
            count,
            dtype,
            input: input..input,
            output: output..output,
        };
        call.size_buffers(communicator, &mut machine.memory)?;
        group.calls.push(call);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    input: u64,
    output: u64,
    count: usize,
    dtype: u32,
    comm: Handle,
    stream: Handle,
) -> i32 {
    transfer("ncclAllGather", Ok(Operation::AllGather), [input, output], count, dtype, comm, stream)
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduceScatter(
    input: u64,
    output: u64,
    count: usize,
    dtype: u32,
    op: u32,
    comm: Handle,
    stream: Handle,
) -> i32 {
    let operation = Reduction::from_code(op).map(Operation::ReduceScatter);
    transfer("ncclReduceScatter", operation, [input, output], count, dtype, comm, stream)
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    input: u64,
    output: u64,
    count: usize,
    dtype: u32,
    op: u32,
    comm: Handle,
    stream: Handle,
) -> i32 {
    let operation = Reduction::from_code(op).map(Operation::AllReduce);
    transfer("ncclAllReduce", operation, [input, output], count, dtype, comm, stream)
}

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    input: u64,
    output: u64,
    count: usize,
    dtype: u32,
    root: u32,
    comm: Handle,
    stream: Handle,
) -> i32 {
    transfer(
        "ncclBroadcast",
        Ok(Operation::Broadcast { root: root as usize }),
        [input, output],
        count,
        dtype,
        comm,
        stream,
    )
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(input: u64, count: usize, dtype: u32, peer: u32, comm: Handle, stream: Handle) -> i32 {
    transfer("ncclSend", Ok(Operation::Send { peer: peer as usize }), [input, 0], count, dtype, comm, stream)
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    output: u64,
    count: usize,
    dtype: u32,
    peer: u32,
    comm: Handle,
    stream: Handle,
) -> i32 {
    transfer("ncclRecv", Ok(Operation::Recv { peer: peer as usize }), [0, output], count, dtype, comm, stream)
}
