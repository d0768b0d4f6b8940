//! What is kept of a running request for its spans, beyond what its receipt will have.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use http::{HeaderMap, HeaderValue};
use tacho_core::api::dialect::{COMPATIBLE, Dialect};
use tacho_core::wire::traceparent::Traceparent;

use super::names;
use crate::config::TraceExport;
use crate::upstream::Upstream;

/// W3C's advice for the most that must be passed on.
const MAX_STATE_BYTES: usize = 512;

pub struct Trace {
    /// The server's span. `None` if only metrics are exported.
    pub(super) own: Option<Traceparent>,
    pub(super) parent: Option<u64>,
    pub(super) state: String,
    pub(super) started_at: SystemTime,
    started: Instant,
    /// One for each of the receipt's attempts.
    pub(super) hops: Vec<Hop>,
}

pub(super) struct Hop {
    pub span: u64,
    pub began_after: Duration,
    pub provider: &'static str,
    pub model: Arc<str>,
    pub server: Option<(String, u16)>,
}

impl Trace {
    pub(super) fn new(
        headers: &HeaderMap,
        started: Instant,
        settings: Option<&TraceExport>,
    ) -> Trace {
        let parent = Traceparent::of(headers);
        let own = settings.map(|settings| {
            let trace = parent.map_or_else(|| rand::random::<u128>().max(1), |it| it.trace);
            // By the id's random end, so that every service with this ratio picks the same traces.
            let is_drawn = ((trace as u64) << 8) as f64 <= settings.sample_ratio * u64::MAX as f64
                && settings.sample_ratio > 0.0;
            let is_sampled =
                parent.filter(|_| settings.follows_parent).map_or(is_drawn, |it| it.is_sampled);
            Traceparent { trace, span: new_span(), is_sampled }
        });
        let state = parent.and_then(|_| headers.get("tracestate")?.to_str().ok());
        Trace {
            own,
            parent: parent.map(|it| it.span),
            state: state.filter(|it| it.len() <= MAX_STATE_BYTES).unwrap_or_default().into(),
            started_at: SystemTime::now() - started.elapsed(),
            started,
            hops: Vec::with_capacity(1),
        }
    }

    pub(super) fn is_sampled(&self) -> bool {
        self.own.is_some_and(|it| it.is_sampled)
    }

    /// `None` if it will have no spans.
    pub fn id(&self) -> Option<String> {
        self.own.filter(|_| self.is_sampled()).map(|it| it.trace_id())
    }

    pub fn begin_attempt(&mut self, upstream: &Upstream, model: &Arc<str>, now: Instant) {
        let config = &upstream.config;
        let is_shown = self.is_sampled() && config.engine.is_none();
        self.hops.push(Hop {
            span: new_span(),
            began_after: now.saturating_duration_since(self.started),
            provider: names::provider(upstream.known_dialect().unwrap_or(&COMPATIBLE).name),
            model: model.clone(),
            server: is_shown.then(|| (config.endpoint.host().into(), config.endpoint.port)),
        });
    }

    /// Puts the upstream's spans under the latest attempt's.
    pub fn call(&mut self, dialect: &Dialect, headers: &mut HeaderMap) {
        let Some(hop) = self.hops.last_mut() else { return };
        hop.provider = names::provider(dialect.name);
        let Some(own) = self.own else { return };
        if let Ok(value) = HeaderValue::try_from(Traceparent { span: hop.span, ..own }.to_string())
        {
            headers.insert("traceparent", value);
        }
        if self.parent.is_none() {
            headers.remove("tracestate");
        }
    }
}

fn new_span() -> u64 {
    rand::random::<u64>().max(1)
}
