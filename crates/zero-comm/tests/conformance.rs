//! The conformance suite over shared memory.

use std::time::Duration;

use zero_comm::{Job, Result, conformance};

#[test]
fn threads_conform_on_one_to_five_ranks() -> Result<()> {
    let job = Job::new().timeout(Duration::from_secs(30));
    (1..=5).try_for_each(|ranks| job.threads(ranks, |comm| conformance::check(&comm, ranks as u64)).map(drop))
}
