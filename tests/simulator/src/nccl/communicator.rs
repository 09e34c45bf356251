//! One rank's view of a communicator, and how its ranks find each other.
//!
//! Each rank listens on an abstract Unix socket that is named after the communicator, and connects to the
//! lower ranks. Such a socket is no file and no network port, and it goes when its process goes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread::ThreadId;
use std::time::Instant;

use super::link::{Channel, Link, Message};
use super::status::{INVALID_USAGE, REMOTE_ERROR};
use crate::driver::Handle;
use crate::finding::{Result, found};
use crate::gpu::Clock;
use crate::settings::SETTINGS;

/// The communicators of one rank, of which only one group runs at a time, in the order of issue: NCCL
/// promises no more. A rank is a GPU; where ranks may share one, it is also the thread that made them.
pub(super) type Lane = (usize, Option<ThreadId>);

/// What a communicator passes on to those that are split from it.
#[derive(Clone)]
pub(super) struct Origin {
    pub lane: Lane,
    /// The host and the physical GPU, which no two ranks may share.
    pub gpu_id: String,
    pub may_share_gpu: bool,
    pub blocking: bool,
}

/// An operation on the communicator itself, which the program has not yet seen finish.
pub(super) enum Setup {
    Joining {
        listener: UnixListener,
        unidentified: Vec<Link>,
        links: Vec<Option<Link>>,
    },
    Joined,
    Splitting(Split),
    /// The new communicator, if this rank has one, is to be written to the address `out`.
    Split {
        child: Option<Handle>,
        out: usize,
    },
    /// By this thread.
    Finalizing(ThreadId),
}

pub(super) struct Split {
    pub color: i32,
    pub blocking: bool,
    pub out: usize,
    /// The handle that the new communicator will have.
    pub child: Handle,
}

pub(super) struct Communicator {
    id: u64,
    pub rank: usize,
    pub size: usize,
    pub origin: Origin,
    /// One for each rank, once all have joined.
    pub links: Vec<Link>,
    pub setup: Option<(Setup, Instant)>,
    /// The asynchronous error, and what `ncclGetLastError` says about it.
    pub error: Option<(i32, String)>,
    pub finalized: bool,
    /// Whether it has been given any call yet.
    pub used: bool,
    /// Its last group to reach a stream, and that stream's clock behind it.
    pub last_group: Option<(String, Clock)>,
    splits: u64,
}

fn address(id: u64, rank: usize) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("zero-simulator/{id:x}/{rank}")).expect("the name is short")
}

pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Fails once a wait for peers has lasted too long.
pub(super) fn check_patience(since: Instant, what: impl FnOnce() -> String) -> Result {
    let waited = since.elapsed();
    if waited.as_millis() > SETTINGS.patience_ms.into() {
        return Err(found!(Deadlock, "after {waited:.1?}, {}", what()));
    }
    Ok(())
}

impl Communicator {
    pub fn new(id: u64, rank: usize, size: usize, origin: Origin) -> Result<Self> {
        let listener = UnixListener::bind_addr(&address(id, rank));
        let listener =
            listener.map_err(|error| found!(Mismatch, "rank {rank} seems to be taken: {error}"))?;
        listener.set_nonblocking(true).expect("a new socket can be made non-blocking");
        let joining =
            Setup::Joining { listener, unidentified: Vec::new(), links: (0..size).map(|_| None).collect() };
        let setup = Some((joining, Instant::now()));
        Ok(Self {
            id,
            rank,
            size,
            origin,
            links: Vec::new(),
            setup,
            error: None,
            finalized: false,
            used: false,
            last_group: None,
            splits: 0,
        })
    }

    /// A short name that all ranks agree on.
    pub fn name(&self) -> String {
        format!("rank {} of communicator {:04x}", self.rank, self.id >> 48)
    }

    pub fn begin(&mut self, setup: Setup) {
        self.setup = Some((setup, Instant::now()));
    }

    pub fn begin_split(&mut self, split: Split, key: i32) {
        let choice = u64::from(split.color as u32) << 32 | u64::from(key as u32);
        self.links
            .iter_mut()
            .for_each(|link| link.send(Channel::Split, Message { number: choice, ..Message::default() }));
        self.splits += 1;
        self.begin(Setup::Splitting(split));
    }

    /// Whether `peer`'s next message on `channel` is here. If it can never come, that is an error.
    pub fn has(&mut self, peer: usize, channel: Channel) -> bool {
        let arrived = self.links[peer].peek(channel).is_some();
        if !arrived && self.links[peer].closed {
            self.error.get_or_insert_with(|| (REMOTE_ERROR, format!("rank {peer} closed its connection")));
        }
        arrived
    }

    /// Moves messages and the setup along. Returns a communicator that a split has just made.
    pub fn progress(&mut self) -> Result<Option<(Handle, Self)>> {
        for link in &mut self.links {
            link.pump();
            if let Some(report) = link.take(Channel::Finding) {
                return Err(found!(InPeer, "{}", report.text));
            }
        }
        if let (Some((Setup::Joining { .. } | Setup::Splitting(_), since)), None) = (&self.setup, &self.error)
        {
            check_patience(*since, || {
                format!("{} still waits for the others to create or split it", self.name())
            })?;
        }
        self.join()?;
        self.split()
    }

    fn join(&mut self) -> Result {
        let Some((Setup::Joining { listener, unidentified, links }, _)) = &mut self.setup else {
            return Ok(());
        };
        let (rank, size) = (self.rank, self.size);
        let greet = |mut link: Link| {
            let hello = Message {
                number: (size << 32 | rank) as u64,
                text: self.origin.gpu_id.clone(),
                ..Message::default()
            };
            link.send(Channel::Hello, hello);
            link
        };
        links[rank].get_or_insert_with(|| greet(Link::default()));
        for (lower, link) in links[..rank].iter_mut().enumerate().filter(|(_, link)| link.is_none()) {
            *link = UnixStream::connect_addr(&address(self.id, lower)).ok().map(Link::new).map(greet);
        }
        unidentified.extend(listener.incoming().map_while(|socket| socket.ok()).map(Link::new).map(greet));
        unidentified.iter_mut().chain(links.iter_mut().flatten()).for_each(Link::pump);
        let mut hellos =
            unidentified.iter().chain(links.iter().flatten()).filter_map(|link| link.peek(Channel::Hello));
        if let Some(hello) = hellos.find(|hello| hello.number >> 32 != size as u64) {
            return Err(found!(
                Mismatch,
                "rank {rank} expects {size} ranks, and a peer {}",
                hello.number >> 32
            ));
        }
        for link in std::mem::take(unidentified) {
            match link.peek(Channel::Hello).map(|hello| hello.number as u32 as usize) {
                Some(peer) => links[peer] = Some(link),
                None => unidentified.push(link),
            }
        }
        let gpu_ids = links.iter().map(|link| Some(link.as_ref()?.peek(Channel::Hello)?.text.clone()));
        let Some(gpu_ids) = gpu_ids.collect::<Option<Vec<String>>>() else {
            if links.iter().flatten().any(|link| link.closed && link.peek(Channel::Hello).is_none()) {
                self.error.get_or_insert((REMOTE_ERROR, "a rank left before all had joined".into()));
            }
            return Ok(());
        };
        self.links = links.drain(..).flatten().collect();
        self.begin(Setup::Joined);
        let clash =
            (0..size).flat_map(|a| (0..a).map(move |b| (b, a))).find(|&(a, b)| gpu_ids[a] == gpu_ids[b]);
        if let Some((a, b)) = clash.filter(|_| !self.origin.may_share_gpu) {
            self.error = Some((
                INVALID_USAGE,
                format!("Duplicate GPU detected: ranks {a} and {b} are both on {}", gpu_ids[a]),
            ));
        }
        Ok(())
    }

    fn split(&mut self) -> Result<Option<(Handle, Self)>> {
        let Some((Setup::Splitting(Split { color, blocking, out, child }), _)) = self.setup else {
            return Ok(None);
        };
        if (0..self.size).filter(|&peer| !self.has(peer, Channel::Split)).count() > 0 {
            return Ok(None);
        }
        let choices = self.links.iter_mut().filter_map(|link| link.take(Channel::Split)).enumerate();
        let members = choices.filter(|(_, choice)| (choice.number >> 32) as i32 == color);
        let mut members: Vec<(i32, usize)> =
            members.map(|(rank, choice)| (choice.number as i32, rank)).collect();
        members.sort_unstable();
        let rank = members.iter().position(|&(_, rank)| rank == self.rank).filter(|_| color >= 0);
        self.begin(Setup::Split { child: rank.map(|_| child), out });
        let origin = Origin { blocking, ..self.origin.clone() };
        rank.map(|rank| {
            Ok((child, Self::new(digest((self.id, self.splits, color)), rank, members.len(), origin)?))
        })
        .transpose()
    }
}
