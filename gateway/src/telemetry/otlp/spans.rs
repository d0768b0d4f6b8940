//! A receipt as spans: the server's, and a client's for each attempt.

use std::time::{Duration, UNIX_EPOCH};

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};
use tacho_core::meter::receipt::{Attempt, Outcome, Receipt, TokenSource, TtftSource};

use super::Finished;
use super::names::{self, Attributes};
use super::trace::Hop;

impl Finished {
    pub fn span_count(&self) -> u64 {
        1 + self.receipt.attempts.len().min(self.trace.hops.len()) as u64
    }

    pub fn write_spans(&self, spans: &mut Vec<Span>) {
        let Finished { receipt, trace } = self;
        let Some(own) = trace.own else { return };
        let start = trace.started_at.duration_since(UNIX_EPOCH).unwrap_or_default();
        let span = |id: u64, parent: Option<u64>, after: Duration, ms: f64, error: Option<&str>| {
            let start_time_unix_nano = (start + after).as_nanos() as u64;
            Span {
                trace_id: own.trace.to_be_bytes().into(),
                span_id: id.to_be_bytes().into(),
                parent_span_id: parent.map(|id| id.to_be_bytes().into()).unwrap_or_default(),
                trace_state: trace.state.clone(),
                flags: 1,
                start_time_unix_nano,
                end_time_unix_nano: start_time_unix_nano.saturating_add((ms * 1e6) as u64),
                // The code alone: an upstream's message may quote a prompt.
                status: error
                    .map(|code| Status { code: StatusCode::Error.into(), message: code.into() }),
                ..Span::default()
            }
        };
        let is_a_fault = receipt.outcome != Outcome::Cancelled;
        let error = receipt.error.as_ref().map(|it| &*it.code).filter(|_| is_a_fault);
        let total_ms = receipt.latency.total_ms.unwrap_or(0.0);
        spans.push(Span {
            name: format!("POST {}", receipt.route),
            kind: SpanKind::Server.into(),
            attributes: of_the_server(receipt).0,
            ..span(own.span, trace.parent, Duration::ZERO, total_ms, error)
        });
        for (number, (attempt, hop)) in receipt.attempts.iter().zip(&trace.hops).enumerate() {
            let is_last = number + 1 == receipt.attempts.len();
            let mut attributes = of_an_attempt(receipt, attempt, hop);
            // On one span only, or whoever sums a trace would count twice.
            if is_last {
                add_usage(receipt, hop, &mut attributes);
            }
            let error = attempt.error.as_deref().filter(|_| is_a_fault || !is_last);
            spans.push(Span {
                name: format!("{} {}", names::operation(&receipt.route), hop.model),
                kind: SpanKind::Client.into(),
                attributes: attributes.0,
                ..span(hop.span, Some(own.span), hop.began_after, attempt.ms, error)
            });
        }
    }
}

fn of_the_server(receipt: &Receipt) -> Attributes {
    let (mut attributes, latency) = (Attributes::default(), receipt.latency);
    (attributes.text("http.request.method", "POST"))
        .text("http.route", &receipt.route)
        .count("http.response.status_code", receipt.status)
        .some_text(names::ERROR, receipt.error.as_ref().map(|it| &*it.code))
        .text("tacho.request_id", receipt.id.as_str())
        .text("tacho.tenant", &receipt.tenant)
        .text("tacho.key_id", &receipt.key_id)
        .text("tacho.model", &receipt.model)
        .text("tacho.upstream", &receipt.upstream)
        .text("tacho.outcome", receipt.outcome.into())
        .number("tacho.queue_ms", latency.queue_ms)
        .number("tacho.budget_wait_ms", latency.budget_wait_ms)
        .some_text("tacho.cost", receipt.cost.map(|it| it.to_string()).as_deref());
    add_speed(receipt, &mut attributes);
    attributes
}

fn of_an_attempt(receipt: &Receipt, attempt: &Attempt, hop: &Hop) -> Attributes {
    let mut attributes = Attributes::default();
    (attributes.text(names::OPERATION, names::operation(&receipt.route)))
        .text(names::PROVIDER, hop.provider)
        .text(names::MODEL, &hop.model)
        .add(names::STREAM, Some(Value::BoolValue(receipt.stream)))
        .some_text(names::CONVERSATION, receipt.session.as_deref())
        .some_text("server.address", hop.server.as_ref().map(|it| &*it.0))
        .count("server.port", hop.server.as_ref().map(|it| it.1))
        .count("http.response.status_code", attempt.status)
        .some_text(names::ERROR, attempt.error.as_deref())
        .text("tacho.tenant", &receipt.tenant)
        .text("tacho.upstream", &attempt.upstream)
        .text("tacho.reason", &attempt.reason);
    attributes
}

fn add_usage(receipt: &Receipt, hop: &Hop, attributes: &mut Attributes) {
    let Receipt { tokens, latency, .. } = receipt;
    attributes.some_text("tacho.tokens.source", tokens.source);
    if tokens.source != Some(TokenSource::Estimated) {
        (attributes.count(names::INPUT, receipt.counted_input()))
            .count(names::CACHE_READ, tokens.cached_input)
            .count(names::CACHE_WRITE, tokens.cache_write)
            .count(names::OUTPUT, tokens.output)
            .count(names::REASONING, tokens.reasoning);
    }
    let ttft = latency.ttft_ms.filter(|_| latency.ttft_source == Some(TtftSource::Gateway));
    let since_the_attempt = ttft.map(|ms| ms / 1000.0 - hop.began_after.as_secs_f64());
    attributes.number(names::FIRST_CHUNK, since_the_attempt.filter(|&it| it >= 0.0));
    add_speed(receipt, attributes);
}

fn add_speed(receipt: &Receipt, attributes: &mut Attributes) {
    if receipt.is_performance_sample() {
        (attributes.number("tacho.ttft_ms", receipt.latency.ttft_ms))
            .number("tacho.itl_ms", receipt.latency.itl_ms.mean)
            .some_text("tacho.method", receipt.speed.method)
            .number("tacho.tokens_per_second", receipt.speed.tokens_per_second);
    }
}
