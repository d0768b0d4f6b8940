//! When to send, and when to try again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::metrics::v1::{ResourceMetrics, ScopeMetrics};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};
use prost::Message;
use tokio::sync::{Notify, mpsc, watch};

use super::channel::{Channel, Failure};
use super::instruments::Instruments;
use super::{Finished, Losses, scope};
use crate::config::TraceExport;

/// A gRPC server takes 4 MiB by default.
const MESSAGE_BYTES: usize = 2 << 20;

const TRIES: u32 = 5;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// How long a collector may hold up the end of the process.
const LAST_CALL: Duration = Duration::from_secs(2);

pub(super) struct Outbox {
    channel: Channel,
    resource: Resource,
    losses: Losses,
    stopped: watch::Receiver<()>,
    is_failing: bool,
}

pub(super) async fn until_stopped(
    spans: Option<impl Future<Output = ()>>,
    metrics: Option<impl Future<Output = ()>>,
    mut stopped: watch::Receiver<()>,
) {
    let both = async { tokio::join!(OptionFuture::from(spans), OptionFuture::from(metrics)) };
    let deadline = async {
        let _ = stopped.changed().await;
        tokio::time::sleep(LAST_CALL).await;
    };
    tokio::select! {
        _ = both => {}
        () = deadline => {}
    }
}

impl Outbox {
    pub fn new(
        channel: Channel,
        resource: Resource,
        losses: Losses,
        stopped: watch::Receiver<()>,
    ) -> Outbox {
        Outbox { channel, resource, losses, stopped, is_failing: false }
    }

    pub async fn send_spans(
        mut self,
        settings: TraceExport,
        mut queue: mpsc::Receiver<Finished>,
        has_batch: Arc<Notify>,
    ) {
        loop {
            if queue.len() < settings.batch {
                tokio::select! {
                    _ = self.pause(settings.delay) => {}
                    () = has_batch.notified() => {}
                }
            }
            let (mut spans, is_last_round) = (Vec::new(), self.is_stopped());
            let batch = std::iter::from_fn(|| queue.try_recv().ok()).take(settings.batch);
            batch.for_each(|finished| finished.write_spans(&mut spans));
            let count = spans.len() as u64;
            if count == 0 && is_last_round {
                return;
            } else if count > 0 {
                let scope_spans = vec![ScopeSpans { scope: scope(), spans, ..Default::default() }];
                let all = ResourceSpans {
                    resource: Some(self.resource.clone()),
                    scope_spans,
                    ..Default::default()
                };
                let lost =
                    self.deliver(ExportTraceServiceRequest { resource_spans: vec![all] }).await;
                self.losses.spans.inc_by(lost.unwrap_or(count).min(count));
            }
        }
    }

    pub async fn send_metrics(mut self, interval: Duration, instruments: Arc<Instruments>) {
        loop {
            let is_last_round = !self.pause(interval).await;
            let mut parts = instruments.collect().into_iter().peekable();
            while let Some(first) = parts.next() {
                let (mut size, mut metrics) = (first.encoded_len(), vec![first]);
                while let Some(part) = parts.next_if(|it| {
                    size + it.encoded_len() <= MESSAGE_BYTES
                        && metrics.iter().all(|other| other.name != it.name)
                }) {
                    size += part.encoded_len();
                    metrics.push(part);
                }
                let scope_metrics =
                    vec![ScopeMetrics { scope: scope(), metrics, ..Default::default() }];
                let all = ResourceMetrics {
                    resource: Some(self.resource.clone()),
                    scope_metrics,
                    ..Default::default()
                };
                self.deliver(ExportMetricsServiceRequest { resource_metrics: vec![all] }).await;
            }
            if is_last_round {
                return;
            }
        }
    }

    /// How many of its items the collector turned down, if it took the message at all.
    async fn deliver(&mut self, message: impl Message) -> Option<u64> {
        let body = Bytes::from({ message }.encode_to_vec());
        for number in 1..=TRIES {
            let Failure { cause, is_passing, wait } = match self.channel.send(body.clone()).await {
                Ok(rejected) => {
                    if std::mem::take(&mut self.is_failing) {
                        log::info!("{} takes them again", self.channel);
                    }
                    return Some(rejected);
                }
                Err(failure) => failure,
            };
            self.losses.failed_exports.inc();
            if !std::mem::replace(&mut self.is_failing, true) {
                log::warn!("{} does not take them: {cause}", self.channel);
            }
            if !is_passing || number == TRIES || self.is_stopped() {
                break;
            }
            let backoff =
                (FIRST_BACKOFF * (1 << (number - 1))).mul_f64(0.5 + rand::random::<f64>());
            self.pause(wait.unwrap_or(backoff).min(LONGEST_WAIT)).await;
        }
        None
    }

    fn is_stopped(&self) -> bool {
        self.stopped.has_changed().is_err()
    }

    /// False if the process is ending, which cuts it short.
    async fn pause(&mut self, time: Duration) -> bool {
        tokio::time::timeout(time, self.stopped.changed()).await.is_err()
    }
}
