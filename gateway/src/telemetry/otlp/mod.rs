//! Export by OTLP. A request only leaves its receipt here; a thread of its own encodes and sends.

mod channel;
mod export;
mod instruments;
mod names;
mod spans;
mod trace;

use std::sync::Arc;
use std::thread::JoinHandle;

use http::HeaderMap;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tacho_core::meter::receipt::Receipt;
use tokio::sync::{Notify, mpsc, watch};

use self::channel::{Channel, Signal};
use self::instruments::Instruments;
pub use self::trace::Trace;
use crate::config::{Otlp, TraceExport};

pub struct Exporter {
    spans: Option<Spans>,
    instruments: Option<Arc<Instruments>>,
    dropped_spans: Counter,
    /// Dropping the first has the thread send what is left, and end.
    thread: Mutex<Option<(watch::Sender<()>, JoinHandle<()>)>>,
}

struct Spans {
    settings: TraceExport,
    queue: mpsc::Sender<Finished>,
    has_batch: Arc<Notify>,
}

struct Finished {
    receipt: Arc<Receipt>,
    trace: Box<Trace>,
}

/// What Prometheus shows of the export.
#[derive(Clone, Default)]
pub struct Losses {
    pub spans: Counter,
    pub failed_exports: Counter,
}

impl Exporter {
    /// `None` if nothing is to be exported.
    pub fn start(
        settings: &Otlp,
        currency: &str,
        losses: &Losses,
    ) -> anyhow::Result<Option<Exporter>> {
        if settings.traces.is_none() && settings.metrics.is_none() {
            return Ok(None);
        }
        let (stop, stopped) = watch::channel(());
        let outbox = |signal, to| {
            let channel = Channel::new(signal, to).map_err(|why| anyhow::anyhow!("OTLP: {why}"))?;
            anyhow::Ok(export::Outbox::new(
                channel,
                resource(settings),
                losses.clone(),
                stopped.clone(),
            ))
        };
        let (mut spans, mut sending_spans) = (None, None);
        if let Some(traces) = &settings.traces {
            let ((queue, waiting), has_batch) =
                (mpsc::channel(traces.queue), Arc::new(Notify::new()));
            sending_spans = Some(outbox(Signal::Traces, &traces.to)?.send_spans(
                traces.clone(),
                waiting,
                has_batch.clone(),
            ));
            spans = Some(Spans { settings: traces.clone(), queue, has_batch });
        }
        let (mut instruments, mut sending_metrics) = (None, None);
        if let Some(metrics) = &settings.metrics {
            let all = instruments.insert(Arc::new(Instruments::new(currency, metrics.is_delta)));
            sending_metrics = Some(
                outbox(Signal::Metrics, &metrics.to)?.send_metrics(metrics.interval, all.clone()),
            );
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = std::thread::Builder::new().name("otlp".into()).spawn(move || {
            runtime.block_on(export::until_stopped(sending_spans, sending_metrics, stopped));
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
        })?;
        let thread = Mutex::new(Some((stop, thread)));
        Ok(Some(Exporter { spans, instruments, dropped_spans: losses.spans.clone(), thread }))
    }

    pub fn begin(&self, headers: &HeaderMap, started: std::time::Instant) -> Box<Trace> {
        Box::new(Trace::new(headers, started, self.spans.as_ref().map(|it| &it.settings)))
    }

    pub fn record(&self, receipt: &Arc<Receipt>, trace: Box<Trace>) {
        self.instruments.iter().for_each(|it| it.record(receipt, &trace));
        let Some(Spans { settings, queue, has_batch }) =
            self.spans.as_ref().filter(|_| trace.is_sampled())
        else {
            return;
        };
        let finished = Finished { receipt: receipt.clone(), trace };
        if let Err(refused) = queue.try_send(finished) {
            self.dropped_spans.inc_by(refused.into_inner().span_count());
        } else if settings.queue - queue.capacity() >= settings.batch {
            has_batch.notify_one();
        }
    }

    pub fn refuse(&self, tenant: Option<&Arc<str>>, code: &'static str) {
        self.instruments.iter().for_each(|it| it.refuse(tenant, code));
    }

    /// Blocks, though not for long, while what is left is sent.
    pub fn close(&self) {
        if let Some((stop, thread)) = self.thread.lock().take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Each process has an id of its own, so that the counters of two are not taken for one.
fn resource(settings: &Otlp) -> Resource {
    static INSTANCE: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| format!("{:032x}", rand::random::<u128>()));
    const KEY: &str = "service.instance.id";
    let mut attributes = names::Attributes::default();
    settings.resource.iter().for_each(|(key, value)| _ = attributes.text(key, value));
    if settings.resource.iter().all(|(key, _)| key != KEY) {
        attributes.text(KEY, &INSTANCE);
    }
    Resource { attributes: attributes.0, ..Resource::default() }
}

fn scope() -> Option<InstrumentationScope> {
    Some(InstrumentationScope {
        name: "tacho".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    })
}
