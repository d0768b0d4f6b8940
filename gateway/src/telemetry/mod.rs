//! What the gateway tells about itself: Prometheus metrics, OTLP, the rings of `/metrics/cache`, and the log.

mod cluster;
mod labels;
pub mod log;
mod otlp;
mod prometheus;
mod refusals;
mod rings;
mod upstreams;
mod webhook;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::{Outcome, Receipt};
use tacho_store::{Key, Warning};

pub use self::cluster::ReplicaFigures;
use self::log::{Level, Line};
use self::otlp::Exporter;
pub use self::otlp::Trace;
pub use self::prometheus::{Metrics, classic};
use self::refusals::Refusals;
pub use self::refusals::Refused;
use self::rings::Rings;
pub use self::rings::Snapshot;
pub use self::webhook::Webhook;
use crate::config::Config;

pub struct Telemetry {
    pub metrics: Metrics,
    pub refusals: Refusals,
    pub otlp: Option<Exporter>,
    rings: Rings,
    log_requests: AtomicBool,
}

/// A request that was turned away before it was routed, and so has no receipt.
pub struct Refusal<'a> {
    pub id: RequestId,
    /// `None` for a path that is not a route; what a client wrote there is not repeated.
    pub route: Option<&'static str>,
    pub key: Option<&'a Key>,
    pub error: &'a ApiError,
}

impl Telemetry {
    pub fn start(config: &Config) -> anyhow::Result<Telemetry> {
        let metrics = Metrics::new(&config.currency);
        Ok(Telemetry {
            otlp: Exporter::start(&config.telemetry.otlp, &config.currency, &metrics.otlp)?,
            metrics,
            refusals: Refusals::default(),
            rings: Rings::default(),
            log_requests: true.into(),
        })
    }

    pub fn set_log_requests(&self, is_on: bool) {
        self.log_requests.store(is_on, Ordering::Relaxed);
    }

    pub fn record(&self, receipt: &Arc<Receipt>, trace: Option<Box<Trace>>) {
        self.metrics.record(receipt);
        if let Some((exporter, trace)) = self.otlp.as_ref().zip(trace) {
            exporter.record(receipt, trace);
        }
        self.rings.record(receipt);
        if self.log_requests.load(Ordering::Relaxed) {
            log_receipt(receipt);
        }
    }

    pub fn refuse(&self, refusal: &Refusal<'_>) {
        let code = refusal.error.code.as_str();
        let tenant = refusal.key.map(|key| &key.tenant);
        self.metrics.refuse(tenant, code);
        self.otlp.iter().for_each(|it| it.refuse(tenant, code));
        self.rings.count_error(code);
        self.refusals.record(refusal);
        if self.log_requests.load(Ordering::Relaxed) {
            Line::new(Level::Info, "refused")
                .field("id", refusal.id.as_str())
                .field("tenant", refusal.key.map(|key| &*key.tenant))
                .field("key_id", refusal.key.map(|key| &*key.id))
                .field("route", refusal.route)
                .field("status", refusal.error.status.as_u16())
                .field("error", code)
                .emit();
        }
    }

    /// The upstream's own message is left out, since it may quote a prompt.
    pub fn log_failed_attempt(
        &self,
        id: RequestId,
        upstream: &str,
        code: Code,
        status: Option<u16>,
    ) {
        if self.log_requests.load(Ordering::Relaxed) {
            Line::new(Level::Warn, "attempt failed")
                .field("id", id.as_str())
                .field("upstream", upstream)
                .field("upstream_status", status)
                .field("error", code.as_str())
                .emit();
        }
    }

    pub fn warn(&self, warning: &Warning) {
        self.metrics.count_warning(warning);
        Line::new(Level::Warn, "budget")
            .field("id", &warning.id)
            .field("tenant", &*warning.tenant)
            .field("key_id", warning.key_id.as_deref())
            .field("share", warning.passed.share)
            .field("standing", &warning.passed.message)
            .emit();
    }

    pub fn snapshot(&self) -> Snapshot {
        self.rings.snapshot()
    }
}

fn log_receipt(receipt: &Receipt) {
    let level = if matches!(receipt.outcome, Outcome::Ok | Outcome::Cancelled) {
        Level::Info
    } else {
        Level::Warn
    };
    Line::new(level, "request")
        .field("id", receipt.id.as_str())
        .field("tenant", &*receipt.tenant)
        .field("key_id", &*receipt.key_id)
        .field("model", &*receipt.model)
        .field("upstream", &*receipt.upstream)
        .field("route", &*receipt.route)
        .field("stream", receipt.stream)
        .field("outcome", receipt.outcome)
        .field("status", receipt.status)
        .field("error", receipt.error.as_ref().map(|error| &*error.code))
        .field("input_tokens", receipt.tokens.input)
        .field("output_tokens", receipt.tokens.output)
        .field("token_source", receipt.tokens.source)
        .field("ttft_ms", receipt.latency.ttft_ms)
        .field("itl_ms", receipt.latency.itl_ms.mean)
        .field("total_ms", receipt.latency.total_ms)
        .field("cost", receipt.cost)
        .emit();
}
