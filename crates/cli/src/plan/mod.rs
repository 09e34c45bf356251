//! `zero plan`: the memory, traffic and time of a run, worked out from the model's `config.json` alone.

mod args;
mod print;
mod workload;

use anyhow::Result;

pub use self::args::Args;
use self::workload::Workload;
use crate::report;

pub fn run(args: &Args) -> Result<()> {
    report::print(&print::report(args, &Workload::read(args)?)?)
}
