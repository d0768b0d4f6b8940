//! The log: one structured line per event, on standard error.
//!
//! Lines gather in a bounded buffer that a thread writes out, so a reader that stalls costs lines
//! and never holds up a request.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

pub use ::log::Level;
use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use tacho_core::meter::time::Timestamp;

use crate::config::LogFormat;

const MAX_BUFFERED_BYTES: usize = 4 << 20;

/// Lines that come within this time share one write.
const GATHER: Duration = Duration::from_millis(20);

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static SINK: Sink = Sink {
    state: Mutex::new(State { lines: Vec::new(), writing: false }),
    changed: Condvar::new(),
    as_text: AtomicBool::new(false),
    dropped: AtomicU64::new(0),
};

struct Sink {
    state: Mutex<State>,
    changed: Condvar,
    as_text: AtomicBool,
    dropped: AtomicU64,
}

struct State {
    lines: Vec<u8>,
    writing: bool,
}

pub fn start(format: LogFormat) -> std::io::Result<()> {
    let as_text =
        format == LogFormat::Text || (format == LogFormat::Auto && std::io::stderr().is_terminal());
    SINK.as_text.store(as_text, Ordering::Relaxed);
    if ::log::set_logger(&SINK).is_ok() {
        ::log::set_max_level(::log::LevelFilter::Info);
        std::thread::Builder::new().name("log".into()).spawn(|| SINK.write_forever())?;
    }
    Ok(())
}

/// Waits, though not for long, until every line has been written.
pub fn flush() {
    let is_behind = |state: &mut State| state.writing || !state.lines.is_empty();
    SINK.changed.wait_while_for(&mut SINK.state.lock(), is_behind, FLUSH_TIMEOUT);
}

pub(super) fn dropped_lines() -> u64 {
    SINK.dropped.load(Ordering::Relaxed)
}

/// A line being put together. Values are written as JSON in either format, so text stays text.
#[must_use]
pub struct Line {
    bytes: Vec<u8>,
    as_text: bool,
}

impl Line {
    pub fn new(level: Level, message: &str) -> Line {
        let level = match level {
            Level::Error => "error",
            Level::Warn => "warn",
            _ => "info",
        };
        let line =
            Line { bytes: Vec::with_capacity(512), as_text: SINK.as_text.load(Ordering::Relaxed) };
        line.field("time", Timestamp::from(SystemTime::now()))
            .field("level", level)
            .field("message", message)
    }

    pub fn field(mut self, name: &str, value: impl Serialize) -> Line {
        let field_start = self.bytes.len();
        let (before, after): (&[u8], &[u8]) = match (self.as_text, field_start) {
            (true, 0) => (b"", b"="),
            (true, _) => (b" ", b"="),
            (false, 0) => (b"{\"", b"\":"),
            (false, _) => (b",\"", b"\":"),
        };
        [before, name.as_bytes(), after]
            .into_iter()
            .for_each(|piece| self.bytes.extend_from_slice(piece));
        let value_start = self.bytes.len();
        let written = serde_json::to_writer(&mut self.bytes, &value);
        match &self.bytes[value_start..] {
            _ if written.is_err() => self.bytes.truncate(field_start),
            b"null" if self.as_text => self.bytes.truncate(field_start),
            [b'"', word @ .., b'"'] if self.as_text && is_bare_word(word) => {
                self.bytes.pop();
                self.bytes.remove(value_start);
            }
            _ => {}
        }
        self
    }

    pub fn emit(mut self) {
        self.bytes.extend_from_slice(if self.as_text { b"\n" } else { b"}\n" });
        let mut state = SINK.state.lock();
        if state.lines.len() >= MAX_BUFFERED_BYTES {
            SINK.dropped.fetch_add(1, Ordering::Relaxed);
            return;
        }
        if state.lines.is_empty() {
            SINK.changed.notify_all();
        }
        state.lines.extend_from_slice(&self.bytes);
    }
}

fn is_bare_word(text: &[u8]) -> bool {
    !text.is_empty()
        && text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:".contains(byte))
}

impl Sink {
    fn write_forever(&self) {
        let mut lines = Vec::new();
        loop {
            self.changed.wait_while(&mut self.state.lock(), |state| state.lines.is_empty());
            std::thread::sleep(GATHER);
            let mut state = self.state.lock();
            std::mem::swap(&mut state.lines, &mut lines);
            state.writing = true;
            drop(state);
            // There is nowhere to report that the log cannot be written.
            let _ = std::io::stderr().write_all(&lines);
            lines.clear();
            self.state.lock().writing = false;
            self.changed.notify_all();
        }
    }
}

impl ::log::Log for Sink {
    fn enabled(&self, metadata: &::log::Metadata<'_>) -> bool {
        // pingora calls it an error that sockets which are on their way have not come yet.
        let is_noise = metadata.target().ends_with("::transfer_fd");
        (metadata.level() <= Level::Warn && !is_noise) || metadata.target().starts_with("tacho_")
    }

    fn log(&self, record: &::log::Record<'_>) {
        if self.enabled(record.metadata()) {
            Line::new(record.level(), &record.args().to_string()).emit();
        }
    }

    fn flush(&self) {
        flush();
    }
}
