//! This rank's `tracing` spans, as events in Chrome's trace format.
//!
//! A span that is entered is work on a thread, and becomes a slice. One that is never entered is an operation in
//! flight, which overlaps that work, and becomes an asynchronous slice on a track of its own.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

/// The subscriber is the process's, and so is what it records.
static RECORDING: Mutex<Option<Recording>> = Mutex::new(None);

struct Recording {
    rank: usize,
    /// A moment, and its time on the job's timeline.
    origin: (Instant, Duration),
    /// JSON objects, each after a comma.
    events: String,
}

impl Recording {
    /// Nanoseconds on the job's timeline.
    fn time(&self, moment: Instant) -> f64 {
        (moment.saturating_duration_since(self.origin.0) + self.origin.1).as_nanos() as f64
    }

    fn push(&mut self, mut event: Value) {
        event["pid"] = self.rank.into();
        self.events += &format!(",\n{event}");
    }
}

fn recording() -> MutexGuard<'static, Option<Recording>> {
    RECORDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts recording, `elapsed` into the job's timeline.
pub(crate) fn start(rank: usize, name: &str, elapsed: Duration) {
    let mut new = Recording { rank, origin: (Instant::now(), elapsed), events: String::new() };
    new.push(json!({"ph": "M", "name": "process_name", "args": {"name": name}}));
    new.push(json!({"ph": "M", "name": "process_sort_index", "args": {"sort_index": rank}}));
    *recording() = Some(new);
}

/// The events since the last call.
pub(crate) fn take() -> String {
    recording().as_mut().map(|recording| std::mem::take(&mut recording.events)).unwrap_or_default()
}

pub(crate) fn stop() {
    *recording() = None;
}

/// The `tracing` layer that records spans, down to the debug level, while a [`Trace`](crate::Trace) is open.
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    let is_recorded = |about: &Metadata<'_>| about.is_span() && *about.level() <= Level::DEBUG;
    Recorder.with_filter(filter_fn(is_recorded).with_max_level_hint(Level::DEBUG))
}

struct Recorder;

/// What is known of a span until it closes.
struct Open {
    fields: Map<String, Value>,
    /// When it was made, or last entered.
    since: Instant,
    entered: bool,
}

impl Visit for Open {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.insert(field.name().to_owned(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name().to_owned(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            let mut open = Open { fields: Map::new(), since: Instant::now(), entered: false };
            attributes.record(&mut open);
            span.extensions_mut().insert(open);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(open) = span.extensions_mut().get_mut::<Open>()
        {
            (open.since, open.entered) = (Instant::now(), true);
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(open) = span.extensions().get::<Open>()
            && let Some(recording) = recording().as_mut()
        {
            let (start, end) = (recording.time(open.since), recording.time(Instant::now()));
            recording.push(json!({
                "ph": "X", "name": span.name(), "tid": thread(recording.rank),
                "ts": start / 1e3, "dur": (end - start) / 1e3, "args": open.fields,
            }));
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        static FLIGHTS: AtomicU64 = AtomicU64::new(0);
        if let Some(span) = context.span(&id)
            && let Some(open) = span.extensions().get::<Open>().filter(|open| !open.entered)
            && let Some(recording) = recording().as_mut()
        {
            let flight = format!("{:#x}", FLIGHTS.fetch_add(1, Ordering::Relaxed));
            for (phase, moment, fields) in
                [("b", open.since, &open.fields), ("e", Instant::now(), &Map::new())]
            {
                recording.push(json!({
                    "ph": phase, "name": span.name(), "cat": "in flight", "id2": {"local": flight},
                    "tid": thread(recording.rank), "ts": recording.time(moment) / 1e3, "args": fields,
                }));
            }
        }
    }
}

/// A number for this thread that no other in the job has, since viewers take equal numbers for one thread.
fn thread(rank: usize) -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
    rank as u64 * 1000 + NUMBER.with(|number| *number)
}
