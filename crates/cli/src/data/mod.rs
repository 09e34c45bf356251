//! The command's side of `zero_data`: the flags that choose the data, and `zero data`.

mod show;
mod sources;

pub use self::show::{Args, run};
pub use self::sources::{Data, Sources, change, seq_len};
