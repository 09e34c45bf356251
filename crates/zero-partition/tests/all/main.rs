//! Both levels of the API, on ranks that are threads.

mod buckets;
mod checkpoints;
mod contract;
mod divergence;
mod engine;
mod files;
mod folders;
mod layers;
mod offload;
mod optimizers;
mod own_loop;
mod own_optimizer;
mod partition;
mod quantised;
mod resident;
mod steps;
#[path = "../toy/mod.rs"]
mod toy;

/// A job that fails a test, and does not hang it, if ranks deadlock.
fn job() -> zero_partition::Job {
    zero_partition::Job::new().timeout(std::time::Duration::from_secs(60))
}
