//! Chains under the engine and in pipelines, against plain candle in one process.

mod chain;
mod encoder_decoder;
mod experts;
mod preference;
mod statistics;
mod twins;
