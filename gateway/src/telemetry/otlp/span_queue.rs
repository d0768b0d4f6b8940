//! The receipts that wait to be exported as spans.
//!
//! The SDK's batch processor queues finished spans, which the request's thread would have to build, and it does not
//! tell how many it drops. This queue holds receipts, and the exporter's thread builds the spans.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::trace::SpanExporter as _;
use tokio::sync::{Notify, mpsc, watch};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::collector::Collector;
use super::spans::Finished;
use crate::config::TraceExport;

/// Spans lost to a full queue or a failed export, or turned down by the collector.
static DROPPED_SPANS: AtomicU64 = AtomicU64::new(0);

pub(super) struct SpanQueue {
    sender: mpsc::Sender<Finished>,
    batch_size: usize,
    has_batch: Arc<Notify>,
}

/// Counts the spans that a collector turns down, which the SDK tells only by a `tracing` event.
pub struct RejectedSpans;

pub fn dropped_spans() -> u64 {
    DROPPED_SPANS.load(Ordering::Relaxed)
}

impl SpanQueue {
    /// The future exports what is pushed. Once the sender of `stopped` is dropped, it exports the rest and ends.
    pub fn new(
        settings: &TraceExport,
        collector: Arc<Collector>,
        exporter: SpanExporter,
        mut stopped: watch::Receiver<()>,
    ) -> (SpanQueue, impl Future<Output = ()> + use<>) {
        let (sender, mut receiver) = mpsc::channel::<Finished>(settings.queue);
        let queue = SpanQueue { sender, batch_size: settings.batch, has_batch: Arc::default() };
        let delay = settings.delay;
        let batch_size = settings.batch;
        let has_batch = queue.has_batch.clone();
        let export = async move {
            loop {
                if receiver.len() < batch_size {
                    tokio::select! {
                        _ = tokio::time::timeout(delay, stopped.changed()) => {}
                        () = has_batch.notified() => {}
                    }
                }
                let is_stopped = stopped.has_changed().is_err();
                let batch: Vec<Finished> =
                    std::iter::from_fn(|| receiver.try_recv().ok()).take(batch_size).collect();
                if batch.is_empty() {
                    if is_stopped {
                        return;
                    }
                    continue;
                }
                let start = || {
                    let mut spans = Vec::new();
                    for finished in &batch {
                        finished.write_spans(&mut spans);
                    }
                    exporter.export(spans)
                };
                if collector.export(start).await.is_err() {
                    DROPPED_SPANS
                        .fetch_add(batch.iter().map(Finished::span_count).sum(), Ordering::Relaxed);
                }
            }
        };
        (queue, export)
    }

    pub fn push(&self, finished: Finished) {
        if let Err(refused) = self.sender.try_send(finished) {
            DROPPED_SPANS.fetch_add(refused.into_inner().span_count(), Ordering::Relaxed);
        } else if self.sender.max_capacity() - self.sender.capacity() >= self.batch_size {
            self.has_batch.notify_one();
        }
    }
}

impl RejectedSpans {
    /// How the targets of the SDK's own events begin.
    pub const TARGET: &str = "opentelemetry";
}

impl<S: Subscriber> Layer<S> for RejectedSpans {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().target().starts_with(RejectedSpans::TARGET) {
            event.record(&mut RejectedSpans);
        }
    }
}

impl Visit for RejectedSpans {
    fn record_i64(&mut self, field: &Field, count: i64) {
        if field.name() == "rejected_spans" {
            DROPPED_SPANS.fetch_add(u32::try_from(count).unwrap_or(0).into(), Ordering::Relaxed);
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}
