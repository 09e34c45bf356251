//! The `zero` command.

fn main() {}
