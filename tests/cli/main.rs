//! Drives the `zero` binary as a user would.

mod bad_input;
#[cfg(feature = "mpi")]
#[path = "../../crates/zero-comm/tests/jobs/cluster.rs"]
#[allow(dead_code, reason = "only `mpirun` is needed")]
mod cluster;
mod configs;
mod damage;
mod data;
mod diverged;
mod doctor;
mod endless;
mod export;
mod flags;
mod hub;
mod import;
mod job;
mod layouts;
mod manual;
mod models;
mod monitor;
mod out;
mod plan;
mod quantize;
mod reference;
mod resume;
#[path = "../support/rounding.rs"]
mod rounding;
mod sequences;
mod signals;
mod support;
