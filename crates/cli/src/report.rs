//! Messages on standard error.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::status;

/// Prints the program's own notes, and its libraries' warnings, as plain lines.
pub fn start_log() {
    // A target matches by prefix, and the longest match wins.
    let ours = Targets::new().with_target("zero", Level::INFO).with_target("zero_", Level::WARN);
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false).event_format(Plain);
    tracing_subscriber::registry().with(lines.with_writer(io::stderr)).with(ours).init();
}

/// Prints `text` and a line break in one write, so that ranks' lines do not mix.
pub fn line(text: fmt::Arguments<'_>) {
    // A closed log is no reason to lose the run.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// A command's exit status, after printing its error if it has one.
pub fn exit(outcome: anyhow::Result<u8>) -> ExitCode {
    ExitCode::from(outcome.unwrap_or_else(|error| {
        line(format_args!("error: {error:#}"));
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
