//! Chains under the engine and in pipelines, against plain candle in one process.

mod chain;
mod encoder_decoder;
mod experts;
mod gpt2;
mod preference;
mod sequences;
mod split;
mod statistics;
mod traps;
mod twins;
