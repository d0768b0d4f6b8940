//! An event as a line of JSON, or of `name=value` text.
//!
//! `tracing-subscriber`'s own formats have other keys than the documented ones, and leave out a field that is unknown.

use std::fmt::Debug;
use std::io::Write;
use std::time::SystemTime;

use serde::Serialize;
use tacho_core::meter::time::Timestamp;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_appender::non_blocking::NonBlocking;
use tracing_subscriber::layer::{Context, Layer};

use super::RejectedSpans;

pub(super) struct LineWriter {
    pub queue: NonBlocking,
    pub as_text: bool,
}

/// Values are written as JSON in either format, so text stays text.
struct Line {
    bytes: Vec<u8>,
    as_text: bool,
    /// The event's fields that have not been written. One that is `None` is never visited.
    unwritten: tracing::field::Iter,
}

impl<S: Subscriber> Layer<S> for LineWriter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        // The SDK warns of every failed export. `otlp` says when failures begin and end.
        if !event.metadata().target().starts_with(RejectedSpans::TARGET) {
            let _ = self.queue.clone().write_all(&format(event, self.as_text));
        }
    }
}

fn format(event: &Event<'_>, as_text: bool) -> Vec<u8> {
    let level = match *event.metadata().level() {
        Level::ERROR => "error",
        Level::WARN => "warn",
        Level::INFO => "info",
        _ => "debug",
    };
    let mut line = Line { bytes: Vec::with_capacity(512), as_text, unwritten: event.fields() };
    line.write("time", Timestamp::from(SystemTime::now()));
    line.write("level", level);
    event.record(&mut line);
    line.write_nulls_until(None);
    line.bytes.extend_from_slice(if as_text { b"\n" } else { b"}\n" });
    line.bytes
}

impl Line {
    fn record(&mut self, field: &Field, value: impl Serialize) {
        self.write_nulls_until(Some(field));
        self.write(field.name(), value);
    }

    fn write_nulls_until(&mut self, until: Option<&Field>) {
        while let Some(skipped) = self.unwritten.next().filter(|field| Some(field) != until) {
            if !self.as_text {
                self.write(skipped.name(), ());
            }
        }
    }

    fn write(&mut self, name: &str, value: impl Serialize) {
        // A record of the `log` crate has its file and line in such fields.
        if name.starts_with("log.") {
            return;
        }
        let (before, after) = match (self.as_text, self.bytes.is_empty()) {
            (true, true) => ("", "="),
            (true, false) => (" ", "="),
            (false, true) => ("{\"", "\":"),
            (false, false) => (",\"", "\":"),
        };
        for piece in [before, name, after] {
            self.bytes.extend_from_slice(piece.as_bytes());
        }
        let start = self.bytes.len();
        serde_json::to_writer(&mut self.bytes, &value)
            .expect("a number or a string can be written");
        if self.as_text
            && matches!(&self.bytes[start..], [b'"', word @ .., b'"'] if is_bare_word(word))
        {
            self.bytes.pop();
            self.bytes.remove(start);
        }
    }
}

fn is_bare_word(text: &[u8]) -> bool {
    !text.is_empty()
        && text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:".contains(byte))
}

impl Visit for Line {
    fn record_f64(&mut self, field: &Field, value: f64) {
        self.record(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.record(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.record(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.record(field, value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.record(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record(field, format_args!("{value:?}"));
    }
}
