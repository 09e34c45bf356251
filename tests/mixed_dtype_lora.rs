//! Mixed dtypes under ZeRO-3, over shared memory on 1 to 5 ranks.

#[path = "support/mixed_dtype.rs"]
mod mixed_dtype;

use anyhow::Result;
use zero_partition::{Comm, Job};

fn on_one_to_five_ranks(check: fn(&Comm) -> Result<()>) -> Result<()> {
    (1..=5).try_for_each(|ranks| Job::new().threads(ranks, |comm| check(&comm)).map(drop))
}

#[test]
fn gathers_keep_dtypes_and_bits_in_every_order() -> Result<()> {
    on_one_to_five_ranks(mixed_dtype::gathers_keep_dtypes_and_bits)
}

#[test]
fn adapters_stay_fp32_over_a_bf16_base() -> Result<()> {
    on_one_to_five_ranks(mixed_dtype::adapters_stay_fp32)
}

#[test]
fn three_dtypes_train_in_one_unit() -> Result<()> {
    on_one_to_five_ranks(mixed_dtype::three_dtypes_train_in_one_unit)
}
