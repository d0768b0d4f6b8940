//! The log: `tracing` events, one structured line each, on standard error.
//!
//! Lines wait in a bounded queue for a thread that writes them, so a reader that stalls costs lines and never holds
//! up a request.

mod line;

use std::io::{self, BufWriter, IsTerminal, Stderr, Write};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Registry, reload};

use self::line::LineWriter;
use super::otlp::RejectedSpans;
use crate::config::{LogFormat, LogLevels};

/// About 4 MiB of requests' lines.
const MAX_QUEUED_LINES: usize = 8_192;

/// After a write, lines gather for this long, so that they share the next one and do not each wake the thread.
const GATHER: Duration = Duration::from_millis(20);

/// How long a reader that stalls may hold up the end of the process.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(1_500);

static LOG: OnceLock<Log> = OnceLock::new();

struct Log {
    filter: reload::Handle<Targets, Registry>,
    dropped_lines: ErrorCounter,
    /// Dropping it waits for the queue to be written.
    writer_thread: Mutex<Option<WorkerGuard>>,
}

struct GatheringStderr(BufWriter<Stderr>);

/// Only the first call has any effect.
pub fn start(format: LogFormat, levels: &LogLevels) {
    LOG.get_or_init(|| {
        let as_text =
            format == LogFormat::Text || (format == LogFormat::Auto && io::stderr().is_terminal());
        let (queue, writer_thread) = NonBlockingBuilder::default()
            .thread_name("log")
            .buffered_lines_limit(MAX_QUEUED_LINES)
            .finish(GatheringStderr(BufWriter::with_capacity(64 << 10, io::stderr())));
        let dropped_lines = queue.error_counter();
        let (filter_layer, filter) = reload::Layer::new(targets(levels));
        let subscriber = Registry::default()
            .with(filter_layer)
            .with(LineWriter { queue, as_text })
            .with(RejectedSpans);
        let _ = tracing::subscriber::set_global_default(subscriber);
        // pingora and the PostgreSQL client use the `log` crate.
        let _ = tracing_log::LogTracer::init_with_filter(tracing_log::log::LevelFilter::Warn);
        Log { filter, dropped_lines, writer_thread: Mutex::new(Some(writer_thread)) }
    });
}

pub fn set_levels(levels: &LogLevels) {
    if let Some(log) = LOG.get() {
        let _ = log.filter.reload(targets(levels));
        // A reload also raises the `log` crate's level to the highest of ours.
        tracing_log::log::set_max_level(tracing_log::log::LevelFilter::Warn);
    }
}

/// Waits, though not for long, until every line has been written. Later lines are lost.
pub fn close() {
    let Some(guard) = LOG.get().and_then(|log| log.writer_thread.lock().take()) else { return };
    // With a full queue, the guard prints a complaint to standard output, which may be the same stalled pipe.
    let (done, is_done) = mpsc::channel::<()>();
    let _ = std::thread::Builder::new().spawn(move || drop((guard, done)));
    let _ = is_done.recv_timeout(CLOSE_TIMEOUT);
}

pub(super) fn dropped_lines() -> u64 {
    LOG.get().map_or(0, |log| log.dropped_lines.dropped_lines() as u64)
}

/// Libraries never log below `warn`, whatever the levels: their debug lines hold headers, bodies and SQL parameters.
fn targets(levels: &LogLevels) -> Targets {
    Targets::new()
        .with_default(levels.default.min(LevelFilter::WARN))
        // pingora calls it an error that sockets which are on their way have not come yet.
        .with_target("pingora_core::server::transfer_fd", LevelFilter::OFF)
        // The clouds' SDKs quote what token services answer. The gateway logs each failure itself, with no secrets.
        .with_targets(
            ["aws_", "azure_", "typespec", "reqsign"].map(|name| (name, LevelFilter::OFF)),
        )
        .with_target(RejectedSpans::TARGET, LevelFilter::WARN)
        .with_target("tacho_", levels.default)
        .with_targets(levels.targets.iter().cloned())
}

impl Write for GatheringStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    /// The writer's thread calls this each time that it has emptied the queue.
    fn flush(&mut self) -> io::Result<()> {
        let flushed = self.0.flush();
        std::thread::sleep(GATHER);
        flushed
    }
}
