//! The simulator as a program sees it: right answers, and each planted fault caught beside its correct twin.
#![allow(unsafe_code)]

mod collectives;
mod cublas;
mod cuda;
mod driver;
mod instructions;
mod kernels;
mod nccl;
mod numbers;
mod streams;
mod triton;

use zero_simulator::{Finding, Simulator};

/// Runs `body(false)`, which must pass, and `body(true)`, which must be caught, in several orders.
fn twins(finding: Finding, body: impl Fn(bool)) {
    for seed in 0..4 {
        let simulator = Simulator::new().seed(seed);
        simulator.run(|| body(false));
        simulator.expect(finding, || body(true));
    }
}
