//! Getting ranks to one starting point: slow work that the timeout should not count.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zero_partition::Comm;

use crate::stop::{self, Stopped};

/// How often a busy rank tells the others that it is alive.
const HEARTBEAT: Duration = Duration::from_millis(50);

/// Collective: every rank's `value`, in rank order.
pub fn gather<T: Serialize + DeserializeOwned>(comm: &Comm, call: &'static str, value: &T) -> Result<Vec<T>> {
    let all = comm.exchange(call, &serde_json::to_vec(value)?)?;
    all.iter().map(|bytes| Ok(serde_json::from_slice(bytes)?)).collect()
}

/// Collective: runs `work` on each rank, for however long it takes. The ranks keep meeting meanwhile, so no call
/// reaches the timeout, and one that dies is still noticed at once. So is a request to stop.
pub fn off_the_clock<T: Send + 'static>(
    comm: &Comm,
    call: &'static str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (finish, finished) = mpsc::channel();
    // Not scoped: when the job fails, the process must end without waiting for the work.
    thread::spawn(move || finish.send(work()).is_ok());
    let mut result = None;
    loop {
        if result.is_none() {
            match finished.recv_timeout(HEARTBEAT) {
                Ok(outcome) => result = Some(outcome?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("panicked while {call}"),
            }
        }
        let (done, asked): (Vec<_>, Vec<_>) =
            gather(comm, call, &(result.is_some(), stop::is_asked()))?.into_iter().unzip();
        let all_done = !done.contains(&false);
        if !all_done && asked.contains(&true) {
            return Err(Stopped::BeforeTraining.into());
        }
        if let Some(value) = result.take_if(|_| all_done) {
            return Ok(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use zero_partition::Job;

    use super::*;

    #[test]
    fn slow_work_on_one_rank_outlasts_the_timeout() {
        let timeout = Duration::from_secs(4);
        let ranks = Job::new().timeout(timeout).threads(2, |comm| {
            let rank = comm.rank() as u32;
            off_the_clock(&comm, "working", move || {
                thread::sleep(timeout * 5 / 4 * rank);
                Ok(rank)
            })
        });
        assert_eq!(ranks.unwrap(), [0, 1]);
    }
}
