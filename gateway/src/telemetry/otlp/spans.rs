//! A receipt as spans: the server's, and a client's for each attempt.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status};
use opentelemetry_sdk::trace::SpanData;
use tacho_core::meter::receipt::{AttemptRecord, Outcome, Receipt, TokenSource, TtftSource, Word};

use super::Trace;
use super::names::{self, Attributes};
use super::trace::AttemptSpan;

pub(super) struct Finished {
    pub receipt: Arc<Receipt>,
    pub trace: Box<Trace>,
}

impl Finished {
    pub fn span_count(&self) -> u64 {
        1 + self.receipt.attempts.len().min(self.trace.attempts.len()) as u64
    }

    pub fn write_spans(&self, spans: &mut Vec<SpanData>) {
        let Finished { receipt, trace } = self;
        let Some(server) = &trace.server_span else { return };
        let duration = |ms: f64| Duration::try_from_secs_f64(ms / 1000.0).unwrap_or_default();
        // A client that hangs up is no error of the request's.
        let has_failed = receipt.outcome != Outcome::Cancelled;
        let server_span = SpanData {
            span_context: server.clone(),
            parent_span_id: trace.parent.unwrap_or(SpanId::INVALID),
            parent_span_is_remote: trace.parent.is_some(),
            span_kind: SpanKind::Server,
            name: format!("POST {}", receipt.route).into(),
            start_time: trace.started_at,
            end_time: trace.started_at + duration(receipt.latency.total_ms.unwrap_or(0.0)),
            attributes: of_the_server(receipt).0,
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: status(receipt.error.as_ref().map(|error| &error.code).filter(|_| has_failed)),
            instrumentation_scope: super::scope(),
        };
        spans.push(server_span);
        for (number, (attempt, span)) in receipt.attempts.iter().zip(&trace.attempts).enumerate() {
            let is_last = number + 1 == receipt.attempts.len();
            let attributes = of_an_attempt(receipt, attempt, span);
            let start_time = trace.started_at + span.began_after;
            let state = server.trace_state().clone();
            spans.push(SpanData {
                span_context: SpanContext::new(
                    server.trace_id(),
                    span.id,
                    server.trace_flags(),
                    false,
                    state,
                ),
                parent_span_id: server.span_id(),
                parent_span_is_remote: false,
                span_kind: SpanKind::Client,
                name: format!("{} {}", names::operation(&receipt.route), span.model).into(),
                start_time,
                end_time: start_time + duration(attempt.ms),
                // Usage is on one span only, or whoever sums a trace would count it twice.
                attributes: if is_last {
                    with_usage(attributes, receipt, span)
                } else {
                    attributes
                }
                .0,
                dropped_attributes_count: 0,
                events: Default::default(),
                links: Default::default(),
                status: status(attempt.error.as_ref().filter(|_| has_failed || !is_last)),
                instrumentation_scope: super::scope(),
            });
        }
    }
}

/// An error is its code alone, since an upstream's message may quote a prompt.
fn status(error_code: Option<&Word>) -> Status {
    error_code.map_or(Status::Unset, |code| Status::error(code.clone()))
}

fn of_the_server(receipt: &Receipt) -> Attributes {
    let attributes = Attributes::default()
        .with("http.request.method", "POST")
        .with("http.route", receipt.route.clone())
        .with_count("http.response.status_code", receipt.status)
        .with_some(names::ERROR, receipt.error.as_ref().map(|error| error.code.clone()))
        .with("tacho.request_id", receipt.id.as_str().to_owned())
        .with("tacho.tenant", receipt.tenant.clone())
        .with("tacho.key_id", receipt.key_id.clone())
        .with("tacho.model", receipt.model.clone())
        .with("tacho.upstream", receipt.upstream.clone())
        .with("tacho.outcome", <&str>::from(receipt.outcome))
        .with_some("tacho.queue_ms", receipt.latency.queue_ms)
        .with_some("tacho.budget_wait_ms", receipt.latency.budget_wait_ms)
        .with_some(
            "tacho.inferred.cache_cause",
            receipt.cache.as_ref().map(|cache| cache.cause.clone()),
        )
        .with_some(
            "tacho.inferred.stalled_ms",
            receipt.stalls.as_ref().and_then(|stalls| stalls.ms),
        )
        .with_some("tacho.cost", receipt.cost.map(|cost| cost.to_string()))
        .with_some("tacho.provider_cost", receipt.provider_cost.map(|cost| cost.to_string()))
        .with_some("tacho.price_source", receipt.price_source.map(<&str>::from))
        .with_some("tacho.service_tier", receipt.service_tier.clone())
        .with_some(
            "tacho.lines",
            serde_json::to_string(&receipt.lines).ok().filter(|_| !receipt.lines.is_empty()),
        );
    with_speed(attributes, receipt)
}

fn of_an_attempt(receipt: &Receipt, attempt: &AttemptRecord, span: &AttemptSpan) -> Attributes {
    let (address, port) = span.server.clone().unzip();
    Attributes::default()
        .with(names::OPERATION, names::operation(&receipt.route))
        .with(names::PROVIDER, span.provider)
        .with(names::MODEL, span.model.clone())
        .with(names::STREAM, receipt.stream)
        .with_some(names::CONVERSATION, receipt.session.clone())
        .with_some("server.address", address)
        .with_count("server.port", port)
        .with_count("http.response.status_code", attempt.status)
        .with_some(names::ERROR, attempt.error.clone())
        .with("tacho.tenant", receipt.tenant.clone())
        .with("tacho.upstream", attempt.upstream.clone())
        .with("tacho.reason", attempt.reason.clone())
}

fn with_usage(attributes: Attributes, receipt: &Receipt, span: &AttemptSpan) -> Attributes {
    let Receipt { tokens, latency, .. } = receipt;
    let mut attributes =
        attributes.with_some("tacho.tokens.source", tokens.source.map(<&str>::from));
    if tokens.source != Some(TokenSource::Estimated) {
        attributes = attributes
            .with_count(names::INPUT, receipt.counted_input())
            .with_count(names::CACHE_READ, tokens.cached_input)
            .with_count(names::CACHE_WRITE, tokens.cache_write)
            .with_count(names::OUTPUT, tokens.output)
            .with_count(names::REASONING, tokens.reasoning);
    }
    let ttft_ms = latency.ttft_ms.filter(|_| latency.ttft_source == Some(TtftSource::Gateway));
    let since_the_attempt = ttft_ms.map(|ms| ms / 1000.0 - span.began_after.as_secs_f64());
    let attributes = attributes
        .with_some(names::FIRST_CHUNK, since_the_attempt.filter(|&seconds| seconds >= 0.0));
    with_speed(attributes, receipt)
}

fn with_speed(attributes: Attributes, receipt: &Receipt) -> Attributes {
    if !receipt.is_performance_sample() {
        return attributes;
    }
    attributes
        .with_some("tacho.ttft_ms", receipt.latency.ttft_ms)
        .with_some("tacho.itl_ms", receipt.latency.itl_ms.mean)
        .with_some("tacho.method", receipt.speed.method.map(<&str>::from))
        .with_some("tacho.tokens_per_second", receipt.speed.tokens_per_second)
}
