//! ZeRO-3 sharded training for any Rust framework.
