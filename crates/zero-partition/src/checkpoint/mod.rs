//! A checkpoint on disk, which resumes on any layout: its format, its folder, and how it is written and read.

mod data;
mod fingerprint;
pub(crate) mod folder;
mod identify;
mod imported;
pub(crate) mod manifest;
mod read;
mod table;
mod write;

pub(crate) use fingerprint::fingerprint;
pub(crate) use imported::Imported;
pub use read::Checkpoint;
pub(crate) use table::Item;
pub(crate) use write::{Sink, write};
