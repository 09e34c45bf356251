//! ZeRO-3 sharded training for any Rust framework.

pub mod config;
mod lr;
mod scaler;
