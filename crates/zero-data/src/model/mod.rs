//! A Hugging Face model's folder, as far as it decides tokens.

mod class;
pub mod files;
pub mod tokenizer;

use std::sync::OnceLock;

/// What `cell` holds, loading it at its first use. A failure is not kept.
pub fn once<T, E>(cell: &OnceLock<T>, load: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
    match cell.get() {
        Some(value) => Ok(value),
        None => load().map(|value| cell.get_or_init(|| value)),
    }
}
