//! What is kept of a running request for its spans, beyond what its receipt will have.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use http::{HeaderMap, HeaderValue};
use opentelemetry::Context;
use opentelemetry::trace::{
    SpanContext, SpanId, SpanKind, TraceContextExt, TraceFlags, TraceState,
};
use opentelemetry_sdk::trace::{
    IdGenerator, RandomIdGenerator, Sampler, SamplingDecision, ShouldSample,
};
use tacho_core::api::dialect::{COMPATIBLE, Dialect};
use tacho_core::wire::traceparent::Traceparent;

use super::names;
use crate::clock;
use crate::upstream::Upstream;

/// W3C's advice for the most that must be passed on.
const MAX_STATE_BYTES: usize = 512;

pub struct Trace {
    /// `None` if only metrics are exported.
    pub(super) server_span: Option<SpanContext>,
    /// The caller's span.
    pub(super) parent: Option<SpanId>,
    pub(super) started_at: SystemTime,
    started: Instant,
    /// A span for each of the receipt's attempts.
    pub(super) attempts: Vec<AttemptSpan>,
}

pub(super) struct AttemptSpan {
    pub id: SpanId,
    pub began_after: Duration,
    pub provider: &'static str,
    pub model: Arc<str>,
    pub server: Option<(String, u16)>,
}

impl Trace {
    pub(super) fn new(headers: &HeaderMap, started: Instant, sampler: Option<&Sampler>) -> Trace {
        let parent = Traceparent::of(headers).map(|parent| {
            let state = headers.get("tracestate").filter(|state| state.len() <= MAX_STATE_BYTES);
            let state = state.and_then(|state| state.to_str().ok()?.parse().ok());
            let flags = TraceFlags::default().with_sampled(parent.is_sampled);
            SpanContext::new(
                parent.trace.into(),
                parent.span.into(),
                flags,
                true,
                state.unwrap_or(TraceState::NONE),
            )
        });
        Trace {
            parent: parent.as_ref().map(SpanContext::span_id),
            server_span: sampler.map(|sampler| server_span(parent, sampler)),
            started_at: SystemTime::now() - clock::since(started),
            started,
            attempts: Vec::with_capacity(1),
        }
    }

    pub(super) fn is_sampled(&self) -> bool {
        self.server_span.as_ref().is_some_and(SpanContext::is_sampled)
    }

    /// `None` if it will have no spans.
    pub fn id(&self) -> Option<String> {
        self.server_span
            .as_ref()
            .filter(|span| span.is_sampled())
            .map(|span| span.trace_id().to_string())
    }

    pub fn begin_attempt(&mut self, upstream: &Upstream, model: &Arc<str>, now: Instant) {
        let config = &upstream.config;
        let is_shown = self.is_sampled() && config.engine.is_none();
        self.attempts.push(AttemptSpan {
            id: RandomIdGenerator::default().new_span_id(),
            began_after: now.saturating_duration_since(self.started),
            provider: names::provider(upstream.known_dialect().unwrap_or(&COMPATIBLE).name),
            model: model.clone(),
            server: is_shown.then(|| (config.endpoint.host().into(), config.endpoint.port)),
        });
    }

    /// Sets the `traceparent` of the latest attempt's call, which puts the upstream's spans under the attempt's.
    pub fn propagate(&mut self, dialect: &Dialect, headers: &mut HeaderMap) {
        let Some(attempt) = self.attempts.last_mut() else { return };
        attempt.provider = names::provider(dialect.name);
        let Some(span) = &self.server_span else { return };
        let traceparent =
            format!("00-{}-{}-{:02x}", span.trace_id(), attempt.id, span.trace_flags());
        if let Ok(value) = HeaderValue::try_from(traceparent) {
            headers.insert("traceparent", value);
        }
        if self.parent.is_none() {
            headers.remove("tracestate");
        }
    }
}

fn server_span(parent: Option<SpanContext>, sampler: &Sampler) -> SpanContext {
    let ids = RandomIdGenerator::default();
    let trace_id = parent.as_ref().map_or_else(|| ids.new_trace_id(), SpanContext::trace_id);
    let parent = parent.map(|parent| Context::new().with_remote_span_context(parent));
    let sampling =
        sampler.should_sample(parent.as_ref(), trace_id, "", &SpanKind::Server, &[], &[]);
    let flags =
        TraceFlags::default().with_sampled(sampling.decision == SamplingDecision::RecordAndSample);
    SpanContext::new(trace_id, ids.new_span_id(), flags, false, sampling.trace_state)
}
