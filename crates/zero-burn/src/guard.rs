//! Running the user's burn code: repeatably, and with an error in place of a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use burn::tensor::Device;
use parking_lot::ReentrantMutex;

/// A backend has one random generator for the whole process, so ranks that are threads take turns with it.
static GENERATOR: ReentrantMutex<()> = ReentrantMutex::new(());

/// Runs `work` as [`caught`] does, with burn's generator to itself.
pub(crate) fn alone<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _turn = GENERATOR.lock();
    caught(work)
}

/// Runs `work` [`alone`], with the generator starting from `seed`.
pub(crate) fn seeded<T>(device: &Device, seed: u64, work: impl FnOnce() -> Result<T>) -> Result<T> {
    alone(|| {
        device.seed(seed);
        work()
    })
}

/// burn reports a wrong shape or dtype by panicking. As an error, it gains the unit's name and reaches all ranks.
pub(crate) fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text =
            text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("a panic with no message");
        Err(anyhow!("{}", text.split_whitespace().collect::<Vec<_>>().join(" ")))
    })
}
