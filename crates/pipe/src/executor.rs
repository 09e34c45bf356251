//! The one executor of every schedule.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use zero_partition::comm::{Call, Message};
use zero_partition::stage::{Pass, Run};
use zero_partition::{Model, Pending, Result, Shaped, Topology};

use crate::schedule::{Action, Named, Schedule};
use crate::wire;

/// How a rank spent the passes of a batch, as its host saw them. The optimizer step is not part of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    busy: Duration,
    elapsed: Duration,
}

impl Timing {
    /// Time in passes.
    pub fn busy(&self) -> Duration {
        self.busy
    }

    /// Time from the start of the batch to the end of this rank's last pass and message.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }
}

/// Runs this stage's actions on the micro-batches from `first` on. A group of messages is started where the schedule
/// has it, and waited for only when a pass needs it, so messages travel while passes run.
pub(crate) fn execute<M: Model>(
    run: &mut Run<'_, M>,
    schedule: &Schedule,
    first: usize,
    topology: &Topology,
    timing: &mut Timing,
) -> Result<()> {
    let start = Instant::now();
    let shape = schedule.shape;
    // Results, by the pass that takes them.
    let mut ready: HashMap<Pass, Vec<Option<Shaped>>> = HashMap::new();
    let mut in_flight: VecDeque<(&[Pass], Pending<Vec<Message>>)> = VecDeque::new();
    let rank_of = |pass: Pass| topology.rank_at(shape.stage_of(pass));
    let call = |pass: Pass| Call::new(format!("the input of {}", Named(pass)));

    run.plan(schedule.passes(topology.stage()).map(|pass| Pass { micro: first + pass.micro, ..pass }));
    for action in &schedule.actions[topology.stage()] {
        match action {
            Action::Compute(pass) => {
                while shape.source(*pass).is_some()
                    && !ready.contains_key(pass)
                    && let Some((passes, pending)) = in_flight.pop_front()
                {
                    for (pass, message) in passes.iter().zip(pending.wait()?) {
                        ready.insert(*pass, wire::unpack(message)?);
                    }
                }
                let began = Instant::now();
                let results = run.advance(ready.remove(pass).unwrap_or_default())?;
                timing.busy += began.elapsed();
                ready.extend(shape.target(*pass).map(|target| (target, results)));
            }
            Action::Exchange { sends, receives } => {
                let mut send = |pass| {
                    Ok((rank_of(pass), call(pass), wire::pack(ready.remove(&pass).unwrap_or_default())?))
                };
                let sends = sends.iter().map(|&pass| send(pass)).collect::<Result<_>>()?;
                let sources =
                    receives.iter().filter_map(|&pass| Some((rank_of(shape.source(pass)?), call(pass))));
                in_flight.push_back((receives, topology.world().send_receive(sends, sources.collect())?));
            }
        }
    }
    in_flight.into_iter().try_for_each(|(_, sends)| sends.wait().map(drop))?;
    timing.elapsed += start.elapsed();
    Ok(())
}
