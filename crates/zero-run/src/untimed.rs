//! Slow work at a run's start, which the job's timeout should not count.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use zero_partition::{Comm, share};

use crate::error::Error;
use crate::stop;

/// How often a busy rank tells the others that it is alive.
const HEARTBEAT: Duration = Duration::from_millis(50);

/// Collective: runs `work` on each rank, for however long it takes. The ranks keep meeting meanwhile, so no call
/// reaches the timeout, and one that dies is still noticed at once. So is a request to [stop].
///
/// # Errors
/// That of `work` or of the job, or [`Error::StoppedBeforeTraining`].
pub fn untimed<T: Send + 'static, E: From<Error> + Send + 'static>(
    comm: &Comm,
    call: &'static str,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    let (finish, finished) = mpsc::channel();
    // Not scoped: when the job fails, the process must end without waiting for the work.
    thread::spawn(move || finish.send(work()).is_ok());
    let mut result = None;
    loop {
        if result.is_none() {
            match finished.recv_timeout(HEARTBEAT) {
                Ok(outcome) => result = Some(outcome?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(Error::Panicked(call).into()),
            }
        }
        let (done, asked): (Vec<_>, Vec<_>) = share(comm, call, &(result.is_some(), stop::is_asked()))
            .map_err(Error::from)?
            .into_iter()
            .unzip();
        let all_done = !done.contains(&false);
        if !all_done && asked.contains(&true) {
            return Err(Error::StoppedBeforeTraining.into());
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
            untimed(&comm, "working", move || {
                thread::sleep(timeout * 5 / 4 * rank);
                Ok::<_, Error>(rank)
            })
        });
        assert_eq!(ranks.unwrap(), [0, 1]);
    }
}
