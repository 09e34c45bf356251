//! NCCL, among the processes and threads of one machine.

mod api;
mod call;
mod communicator;
mod group;
mod link;
mod reduce;
mod status;

use std::collections::BTreeMap;

use self::call::Call;
use self::communicator::{Communicator, Setup};
use self::group::Group;
use self::link::{Channel, Message};
use crate::driver::{Handle, stale};
use crate::finding::{self, Fault, Result, found};
use crate::gpu::Machine;

/// This process's part of all communicators.
#[derive(Default)]
pub(crate) struct Network {
    communicators: BTreeMap<Handle, Communicator>,
    /// Queued and running groups, in the order of issue.
    groups: BTreeMap<u64, Group>,
    /// Groups of non-blocking communicators that are not on their streams yet.
    deferred: Vec<Vec<Call>>,
    /// For `ncclGetLastError`.
    last_error: String,
    told_peers: bool,
}

/// Where a communicator stands.
enum State {
    InProgress,
    /// With the address and value of a split's result, if one has just finished.
    Ready(Option<(usize, Handle)>),
}

impl Network {
    /// Whether a peer may be waiting for this process.
    pub fn is_busy(&self) -> bool {
        !self.groups.is_empty()
    }

    /// Keeps up this process's end of every link, whatever the program is doing.
    pub fn progress(&mut self) {
        if let Err(Fault::Found(_, text)) = finding::none_so_far() {
            // The peers would otherwise wait for calls that will now never be made.
            let news = (!std::mem::replace(&mut self.told_peers, true)).then_some(text);
            for link in self.communicators.values_mut().flat_map(|communicator| &mut communicator.links) {
                news.iter().for_each(|text| {
                    link.send(Channel::Finding, Message { text: text.clone(), ..Message::default() })
                });
                link.pump();
            }
        } else if let Err(fault) = self.move_messages() {
            fault.publish();
        }
    }

    fn move_messages(&mut self) -> Result {
        let children: Result<Vec<_>> = self.communicators.values_mut().map(Communicator::progress).collect();
        self.communicators.extend(children?.into_iter().flatten());
        Ok(())
    }

    fn get(&mut self, handle: Handle) -> Result<&mut Communicator> {
        self.communicators.get_mut(&handle).ok_or_else(|| stale("communicator", handle))
    }

    /// The communicator, unless it has an asynchronous error.
    fn healthy(&mut self, handle: Handle) -> Result<&mut Communicator> {
        if let Some((code, text)) = self.get(handle)?.error.clone() {
            self.last_error = text;
            return Err(Fault::Refused(code));
        }
        self.get(handle)
    }

    /// The communicator, if it may be given work.
    fn usable(&mut self, handle: Handle) -> Result<&mut Communicator> {
        let deferred = self.deferred_with(handle).is_some();
        let communicator = self.healthy(handle)?;
        if deferred || communicator.setup.is_some() {
            return Err(found!(
                Misuse,
                "the communicator is still in progress: poll ncclCommGetAsyncError first"
            ));
        }
        if communicator.finalized {
            Err(found!(Misuse, "the communicator is finalized"))
        } else {
            Ok(communicator)
        }
    }

    fn deferred_with(&self, handle: Handle) -> Option<usize> {
        self.deferred.iter().position(|calls| calls.iter().any(|call| call.communicator == handle))
    }

    fn has_work(&self, handle: Handle) -> bool {
        self.groups.values().any(|group| group.communicators.contains(&handle))
    }

    fn remove(&mut self, handle: Handle) -> Result {
        let communicator = self.communicators.remove(&handle).ok_or_else(|| stale("communicator", handle))?;
        self.deferred.retain(|calls| calls.iter().all(|call| call.communicator != handle));
        match communicator.setup {
            Some((Setup::Split { child: Some(child), .. }, _)) => self.remove(child),
            _ => Ok(()),
        }
    }
}

impl Machine {
    /// What `ncclCommGetAsyncError` reports. An operation is over only once this has said so.
    fn poll(&mut self, handle: Handle) -> Result<State> {
        self.network.move_messages()?;
        if self.network.is_busy() {
            self.step_unasked()?;
        }
        if let Some(index) = self.network.deferred_with(handle) {
            if self.rng.bool() {
                return Ok(State::InProgress);
            }
            let calls = self.network.deferred.remove(index);
            self.launch_group(calls)?;
        }
        let has_work = self.network.has_work(handle);
        let result = match self.network.healthy(handle)?.setup {
            Some((Setup::Joining { .. } | Setup::Splitting(_), _)) => return Ok(State::InProgress),
            Some((Setup::Finalizing(_), _)) if has_work => return Ok(State::InProgress),
            Some((Setup::Split { child: Some(child), out }, _)) => match self.poll(child)? {
                State::InProgress => return Ok(State::InProgress),
                State::Ready(_) => Some((out, child)),
            },
            _ => None,
        };
        self.network.get(handle)?.setup = None;
        Ok(State::Ready(result))
    }
}
