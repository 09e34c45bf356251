//! Jobs of real processes: under our launcher and, with the `mpi` feature, under `mpirun` on one host or several.

mod cluster;
mod failures;
mod joining;
mod results;
mod skipping;
mod stage;
mod suspension;
#[cfg(feature = "mpi")]
mod traffic;
