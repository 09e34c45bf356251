//! The start of the shared file: who is in the job, its first failure, and a ring between each two ranks.

#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::{Duration, UNIX_EPOCH};

use rustix::thread::futex;

use super::file::{Extent, Mapping, Shared, SharedFile};
use crate::watch::Party;
use crate::{Error, Result};

/// Rings grow with the square of this.
const MOST_RANKS: usize = 512;
/// Changes with the layout, so that two versions of the library refuse each other.
const MAGIC: u64 = u64::from_le_bytes(*b"zeroshm2");
const RING_SLOTS: usize = 32;

/// What travels through a ring: a message's tag, and the extent of its segment.
pub(super) type Descriptor = [u64; 4];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Expected,
    Joined,
    Left,
}

/// A string with one writer, cut to fit.
#[repr(C)]
struct Text<const N: usize> {
    len: AtomicU32,
    bytes: [AtomicU8; N],
}

impl<const N: usize> Text<N> {
    fn set(&self, text: &str) {
        let text = &text.as_bytes()[..text.floor_char_boundary(N)];
        self.bytes.iter().zip(text).for_each(|(slot, &byte)| slot.store(byte, Relaxed));
        self.len.store(text.len() as u32, Release);
    }

    fn get(&self) -> String {
        let len = self.len.load(Acquire) as usize;
        let bytes: Vec<u8> = self.bytes.iter().take(len).map(|byte| byte.load(Relaxed)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

#[repr(C, align(64))]
struct Header {
    magic: AtomicU64,
    ranks: AtomicU64,
    next_offset: AtomicU64,
    /// The longest timeout of the ranks that have joined, in milliseconds, for the launcher.
    timeout: AtomicU64,
    /// 0, or 1 + the index of the rank state that holds the first failure's cause.
    failed: AtomicU32,
}

/// One per rank, and a last one for the launcher.
#[repr(C, align(64))]
struct RankState {
    /// A futex word that changes whenever something happens that this rank may be waiting for.
    wakeups: AtomicU32,
    sleepers: AtomicU32,
    presence: AtomicU32,
    heartbeats: AtomicU64,
    /// When the rank was last seen waiting, in milliseconds since the epoch.
    waited_at: AtomicU64,
    waiting_in: Text<252>,
    cause: Text<2044>,
}

/// A queue with one writer and one reader.
#[repr(C, align(64))]
struct Ring {
    pushed: AtomicU64,
    popped: AtomicU64,
    slots: [[AtomicU64; 4]; RING_SLOTS],
}

// SAFETY: its fields are atomics.
unsafe impl Shared for Header {}
// SAFETY: its fields are atomics.
unsafe impl Shared for RankState {}
// SAFETY: its fields are atomics.
unsafe impl Shared for Ring {}

/// A job's shared state, as one process sees it.
pub(crate) struct ControlBlock {
    pub(super) file: Arc<SharedFile>,
    mapping: Mapping,
    ranks: usize,
}

fn whole_pages(bytes: usize) -> u64 {
    bytes.max(1).next_multiple_of(rustix::param::page_size()) as u64
}

fn rings_at(ranks: usize) -> usize {
    size_of::<Header>() + (ranks + 1) * size_of::<RankState>()
}

fn extent(ranks: usize) -> Extent {
    Extent { offset: 0, len: whole_pages(rings_at(ranks) + ranks * ranks * size_of::<Ring>()) }
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl ControlBlock {
    pub(crate) fn create(ranks: usize) -> Result<Self> {
        if !(1..=MOST_RANKS).contains(&ranks) {
            return Err(Error::RankCount { ranks, most: MOST_RANKS });
        }
        let control = Self::map(SharedFile::create(extent(ranks).len as usize)?, ranks)?;
        control.header().ranks.store(ranks as u64, Relaxed);
        control.header().next_offset.store(extent(ranks).len, Relaxed);
        control.header().magic.store(MAGIC, Release);
        Ok(control)
    }

    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = SharedFile::open(path)?;
        if file.len()? >= extent(1).len {
            let start = Mapping::open(&file, extent(1))?;
            let header = &start.atomics::<Header>(0, 1)[0];
            if header.magic.load(Acquire) == MAGIC {
                return Self::map(file, header.ranks.load(Relaxed) as usize);
            }
        }
        Err(Error::Join(format!(
            "{} is not a job of this version; start every rank from one build",
            path.display()
        )))
    }

    fn map(file: SharedFile, ranks: usize) -> Result<Self> {
        Ok(Self { mapping: Mapping::open(&file, extent(ranks))?, file: Arc::new(file), ranks })
    }

    /// Where ranks open the control block, while `self` lives.
    pub(crate) fn path(&self) -> PathBuf {
        self.file.path()
    }

    pub(super) fn ranks(&self) -> usize {
        self.ranks
    }

    fn header(&self) -> &Header {
        &self.mapping.atomics(0, 1)[0]
    }

    fn state(&self, index: usize) -> &RankState {
        &self.mapping.atomics(size_of::<Header>(), self.ranks + 1)[index]
    }

    fn ring(&self, from: usize, to: usize) -> &Ring {
        &self.mapping.atomics(rings_at(self.ranks), self.ranks * self.ranks)[to * self.ranks + from]
    }

    /// A new zeroed segment of at least `bytes`.
    pub(super) fn allocate(&self, bytes: usize) -> Result<Mapping> {
        let len = whole_pages(bytes);
        Mapping::allocate(
            &self.file,
            Extent { offset: self.header().next_offset.fetch_add(len, Relaxed), len },
        )
    }

    pub(super) fn presence(&self, rank: usize) -> Presence {
        [Presence::Expected, Presence::Joined, Presence::Left]
            [self.state(rank).presence.load(Acquire) as usize]
    }

    pub(crate) fn has_joined(&self, rank: usize) -> bool {
        matches!(self.presence(rank), Presence::Joined)
    }

    /// `None` until a rank has joined.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.header().timeout.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }

    pub(super) fn enter(&self, rank: usize, timeout: Duration) {
        self.header().timeout.fetch_max(timeout.as_millis().clamp(1, u64::MAX.into()) as u64, Relaxed);
        self.state(rank).presence.store(Presence::Joined as u32, Release);
    }

    pub(crate) fn leave(&self, rank: usize) {
        self.state(rank).presence.store(Presence::Left as u32, Release);
        (0..self.ranks).for_each(|peer| self.wake(peer));
    }

    /// Records a failure unless there is one, and returns whether the job's failure is `party`'s.
    pub(crate) fn fail(&self, party: Party, cause: &str) -> bool {
        let index = if let Party::Rank(rank) = party { rank } else { self.ranks };
        let failed = &self.header().failed;
        if failed.load(Acquire) == 0 {
            self.state(index).cause.set(cause);
            let _ = failed.compare_exchange(0, index as u32 + 1, SeqCst, SeqCst);
            (0..self.ranks).for_each(|peer| self.wake(peer));
        }
        failed.load(Acquire) == index as u32 + 1
    }

    pub(crate) fn failure(&self) -> Option<(Party, String)> {
        let index = self.header().failed.load(Acquire).checked_sub(1)? as usize;
        Some((
            if index < self.ranks { Party::Rank(index) } else { Party::Launcher },
            self.state(index).cause.get(),
        ))
    }

    pub(super) fn beat(&self, rank: usize) {
        self.state(rank).heartbeats.fetch_add(1, Relaxed);
    }

    pub(super) fn heartbeats(&self, rank: usize) -> u64 {
        self.state(rank).heartbeats.load(Relaxed)
    }

    /// Says that `rank` is waiting in `call`.
    pub(super) fn announce_wait(&self, rank: usize, call: &str) {
        self.state(rank).waiting_in.set(call);
        self.state(rank).waited_at.store(now(), Release);
    }

    /// The call that `rank` was seen waiting in no longer ago than `within`.
    pub(super) fn waiting_in(&self, rank: usize, within: Duration) -> Option<String> {
        let state = self.state(rank);
        let age = now().saturating_sub(state.waited_at.load(Acquire));
        (u128::from(age) <= within.as_millis()).then(|| state.waiting_in.get())
    }

    /// Read this before looking for an event, and pass it to [`sleep`](Self::sleep) if there was none.
    pub(super) fn wakeups(&self, rank: usize) -> u32 {
        self.state(rank).wakeups.load(SeqCst)
    }

    pub(super) fn wake(&self, rank: usize) {
        let state = self.state(rank);
        state.wakeups.fetch_add(1, SeqCst);
        if state.sleepers.load(SeqCst) > 0 {
            let _ = futex::wake(&state.wakeups, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Sleeps until the count of wakeups differs from `seen`, for `most` at the longest. It may wake early.
    pub(super) fn sleep(&self, rank: usize, seen: u32, most: Duration) {
        let state = self.state(rank);
        let most = futex::Timespec { tv_sec: most.as_secs() as _, tv_nsec: most.subsec_nanos().into() };
        state.sleepers.fetch_add(1, SeqCst);
        let _ = futex::wait(&state.wakeups, futex::Flags::empty(), seen, Some(&most));
        state.sleepers.fetch_sub(1, SeqCst);
    }

    /// Returns false if the ring is full.
    pub(super) fn push(&self, from: usize, to: usize, descriptor: Descriptor) -> bool {
        let ring = self.ring(from, to);
        let pushed = ring.pushed.load(Relaxed);
        if pushed - ring.popped.load(SeqCst) == RING_SLOTS as u64 {
            return false;
        }
        let slot = &ring.slots[pushed as usize % RING_SLOTS];
        slot.iter().zip(descriptor).for_each(|(slot, word)| slot.store(word, Relaxed));
        ring.pushed.store(pushed + 1, SeqCst);
        self.wake(to);
        true
    }

    pub(super) fn pop(&self, from: usize, to: usize) -> Option<Descriptor> {
        let ring = self.ring(from, to);
        let popped = ring.popped.load(Relaxed);
        if ring.pushed.load(SeqCst) == popped {
            return None;
        }
        let descriptor = ring.slots[popped as usize % RING_SLOTS].each_ref().map(|word| word.load(Relaxed));
        ring.popped.store(popped + 1, SeqCst);
        if ring.pushed.load(SeqCst) - popped >= RING_SLOTS as u64 {
            self.wake(from);
        }
        Some(descriptor)
    }
}
