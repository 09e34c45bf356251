//! What the command prints.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use zero_monitor::AboveProgress;

use crate::status;

/// Prints the program's own notes, and its libraries' warnings, as plain lines. Spans are switched off, and
/// then cost a comparison each, unless the command `traces`.
pub fn start_log(traces: bool) {
    // A target matches by prefix, and the longest match wins.
    let ours = Targets::new().with_target("zero", Level::INFO).with_target("zero_", Level::WARN);
    let ours = ours.with_target("zero_run", Level::INFO).with_target("zero_models::hub", Level::INFO);
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false).event_format(Plain);
    let lines = lines.with_writer(|| AboveProgress).with_filter(ours);
    tracing_subscriber::registry().with(lines).with(traces.then(zero_monitor::layer)).init();
}

/// Prints a command's result.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// A command's exit status, after printing its error if it has one.
pub fn exit(outcome: Result<u8>) -> ExitCode {
    ExitCode::from(outcome.unwrap_or_else(|error| {
        let text = format!("{error:#}");
        // In one write, so that ranks' lines do not mix.
        let _ =
            AboveProgress.write_all(format!("error: {text}{}\n", zero_run::limits::note(&text)).as_bytes());
        status::of(&error)
    }))
}

struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if *event.metadata().level() <= Level::WARN {
            line.write_str("warning: ")?;
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
