//! Groups of calls as tasks of a stream, and the search for deadlocks among them.
//!
//! All calls of a group progress together, and its stream waits for the last. A group that is stuck sends
//! probes to the ranks that it waits for. A rank whose own group is stuck, and that has nothing on its way
//! to the sender, passes the probe on. If it comes back to a group on its path, none of them can ever finish.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Network;
use super::call::Call;
use super::communicator::{Lane, check_patience};
use super::link::{Channel, Message};
use crate::driver::Handle;
use crate::finding::{Result, found};
use crate::gpu::{Actor, Machine, Memory, Work};
use crate::settings::SETTINGS;

const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// Whether NCCL has been asked to run all communicators' groups in the order of issue, which it can from 2.26.
fn orders_implicitly() -> bool {
    SETTINGS.nccl_version >= 22_600
        && std::env::var("NCCL_LAUNCH_ORDER_IMPLICIT").is_ok_and(|value| value == "1")
}

pub(super) struct Group {
    /// The calls that have not finished.
    calls: Vec<Call>,
    pub communicators: Vec<Handle>,
    lanes: Vec<Lane>,
    started: Option<Instant>,
    probes: u32,
}

impl Machine {
    /// Queues `calls`, as one task on each GPU. That task joins all the streams that they name.
    ///
    /// NCCL orders the groups of one communicator. The program must order those of a rank's different communicators.
    pub(super) fn launch_group(&mut self, mut calls: Vec<Call>) -> Result {
        while let Some(stream) = calls.first().map(|call| call.stream) {
            let Self { streams, network, counts, .. } = self;
            let calls: Vec<Call> =
                calls.extract_if(.., |call| streams.gpu(call.stream) == streams.gpu(stream)).collect();
            for call in &calls {
                let frontier = streams.frontier(call.stream);
                streams.wait(stream, &frontier);
            }
            let mut communicators: Vec<Handle> = calls.iter().map(|call| call.communicator).collect();
            communicators.dedup();
            let lanes: Vec<Lane> = communicators
                .iter()
                .filter_map(|handle| Some(network.communicators.get(handle)?.origin.lane))
                .collect();
            let before = streams.frontier(stream);
            let mut others = network.communicators.iter().filter(|(handle, other)| {
                !communicators.contains(handle) && lanes.contains(&other.origin.lane) && !orders_implicitly()
            });
            let unordered = others.find_map(|(_, other)| {
                other
                    .last_group
                    .as_ref()
                    .filter(|(_, end)| !before.covers(end))
                    .map(|(last, _)| (other, last))
            });
            if let Some((other, last)) = unordered {
                return Err(found!(
                    Misuse,
                    "nothing orders {} behind {last}, a call as {}; GPUs that start them in different orders deadlock",
                    calls[0],
                    other.name()
                ));
            }
            counts.nccl_groups += 1;
            counts.nccl_bytes += calls.iter().map(Call::bytes_sent).sum::<u64>();
            let more = if calls.len() > 1 { format!(" and {} more", calls.len() - 1) } else { String::new() };
            let name = format!("NCCL {}{more}", calls[0]);
            streams.push(stream, &name, Work::Exchange(counts.nccl_groups));
            let after = streams.frontier(stream);
            calls.iter().for_each(|call| streams.wait(call.stream, &after));
            for handle in &communicators {
                network.get(*handle)?.last_group = Some((name.clone(), after.clone()));
            }
            network
                .groups
                .insert(counts.nccl_groups, Group { calls, communicators, lanes, started: None, probes: 0 });
        }
        Ok(())
    }
}

impl Network {
    /// Takes group `number` as far as it can go, and returns whether it has finished.
    pub fn advance(&mut self, number: u64, actor: &Actor, memory: &mut Memory) -> Result<bool> {
        let lanes = &self.groups[&number].lanes;
        if self
            .groups
            .range(..number)
            .any(|(_, earlier)| earlier.lanes.iter().any(|lane| lanes.contains(lane)))
        {
            return Ok(false);
        }
        self.move_messages()?;
        let Self { groups, communicators, .. } = self;
        let group = groups.get_mut(&number).expect("the task has not finished");
        if group.started.is_none() {
            group.started = Some(Instant::now());
            for call in &group.calls {
                communicators
                    .get_mut(&call.communicator)
                    .map_or(Ok(()), |it| call.start(it, actor, memory))?;
            }
        }
        for call in std::mem::take(&mut group.calls) {
            let Some(communicator) = communicators.get_mut(&call.communicator) else {
                call.abandon(actor, memory)?;
                continue;
            };
            if call.awaited(communicator).is_empty() {
                call.finish(communicator, actor, memory)?;
            } else {
                group.calls.push(call);
            }
        }
        let mut links = group
            .communicators
            .iter()
            .filter_map(|handle| communicators.get(handle))
            .flat_map(|it| &it.links);
        if group.calls.is_empty() && links.all(|link| link.is_flushed()) {
            groups.remove(&number);
            return Ok(true);
        }
        self.probe(number)?;
        Ok(false)
    }

    /// Sends probes for a stuck group, and passes on those of others.
    fn probe(&mut self, number: u64) -> Result {
        let Self { groups, communicators, .. } = self;
        let group = groups.get_mut(&number).expect("the group is stuck");
        let (Some(call), Some(started)) = (group.calls.first(), group.started) else { return Ok(()) };
        let name = format!("group {number} of process {}", std::process::id());
        let step = format!("\n  {name}: {} waits in {call}", communicators[&call.communicator].name());
        check_patience(started, || format!("a call has had no answer:{step}"))?;
        let mut paths = Vec::new();
        if started.elapsed() > PROBE_INTERVAL * (group.probes + 1) {
            group.probes += 1;
            paths.push(String::new());
        }
        let mine =
            communicators.values_mut().filter(|communicator| group.lanes.contains(&communicator.origin.lane));
        for link in mine.flat_map(|communicator| &mut communicator.links) {
            while let Some(probe) = link.take(Channel::Probe) {
                if probe.number == link.sent && !link.closed {
                    paths.push(probe.text);
                }
            }
        }
        let mut awaited = BTreeSet::new();
        for call in &group.calls {
            let peers =
                call.awaited(communicators.get_mut(&call.communicator).expect("the call was not abandoned"));
            awaited.extend(peers.into_iter().map(|peer| (call.communicator, peer)));
        }
        for path in paths {
            if let Some(start) = path.find(&format!("\n  {name}:")) {
                return Err(found!(
                    Deadlock,
                    "each of these waits for the next, and the last for the first:{}",
                    &path[start..]
                ));
            }
            for (handle, peer) in &awaited {
                let link = &mut communicators.get_mut(handle).expect("a call waits on it").links[*peer];
                link.send(
                    Channel::Probe,
                    Message { number: link.received, text: format!("{path}{step}"), ..Message::default() },
                );
            }
        }
        Ok(())
    }
}
