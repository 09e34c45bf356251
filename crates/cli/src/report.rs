//! Messages on standard error.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};

use indicatif::{ProgressBar, WeakProgressBar};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::{monitor, ranks, status};

static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Prints the program's own notes, and its libraries' warnings, as plain lines. Spans are switched off, and
/// then cost a comparison each, unless the command `traces`.
pub fn start_log(traces: bool) {
    // A target matches by prefix, and the longest match wins.
    let ours = Targets::new().with_target("zero", Level::INFO).with_target("zero_", Level::WARN);
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false).event_format(Plain);
    let lines = lines.with_writer(|| AboveBar).with_filter(ours);
    tracing_subscriber::registry().with(lines).with(traces.then(monitor::layer)).init();
}

/// Has messages appear above `bar` for as long as it lives.
pub fn keep_below(bar: &ProgressBar) {
    *BAR.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.downgrade());
}

/// Standard error, with the progress bar out of the way.
struct AboveBar;

impl Write for AboveBar {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let bar =
            BAR.lock().unwrap_or_else(PoisonError::into_inner).as_ref().and_then(WeakProgressBar::upgrade);
        let write = || io::stderr().write_all(line).map(|()| line.len());
        bar.map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A size, shown to about three digits in binary units.
#[derive(Clone, Copy)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1024);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let size = self.0 as f64 / 1024u64.pow(power) as f64;
        let decimals = if power == 0 { 0 } else { usize::from(size < 9.995) + usize::from(size < 99.95) };
        f.pad(&format!("{size:.decimals$} {unit}"))
    }
}

/// Prints `text` and a line break in one write, so that ranks' lines do not mix.
pub fn line(text: fmt::Arguments<'_>) {
    // A closed log is no reason to lose the run.
    let _ = AboveBar.write_all(format!("{text}\n").as_bytes());
}

/// A command's exit status, after printing its error if it has one.
pub fn exit(outcome: anyhow::Result<u8>) -> ExitCode {
    ExitCode::from(outcome.unwrap_or_else(|error| {
        line(format_args!("error: {error:#}{}", ranks::limits::note(&error)));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_three_digits() {
        let shown = [0, 1023, 1536, 10_239, 300 << 20, u64::MAX].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.50 KiB", "10.0 KiB", "300 MiB", "16.0 EiB"]);
    }
}
