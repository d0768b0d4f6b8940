//! Decides what a request's ending means: its outcome, its charge, and the client's last bytes.

use std::time::{Duration, Instant};

use http::StatusCode;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::receipt::{Failure, Flag, Outcome, Receipt, Speed, TokenSource};
use tacho_core::meter::time::milliseconds;
use tacho_core::meter::{Clock, Reading};

use super::Exchange;
use crate::config::OnMissingUsage;
use crate::proxy::deadlines::cancelled;
use crate::proxy::gateway::ledger_unavailable;
use crate::proxy::proxy_error::ProxyError;
use crate::proxy::relay::{Ending, LastBytes};
use crate::telemetry::Refusal;

impl Exchange {
    /// Records the receipt, and only then lets the client see the end of its reply.
    pub(super) async fn settle(mut self: Box<Self>, ending: Result<Ending, ProxyError>) {
        let ended = Instant::now();
        self.end_attempt(ended, ending.as_ref().err().map(|proxy_error| proxy_error.error.code));
        let (proxy_error, reading) = match ending {
            Err(proxy_error) if self.is_refusal(&proxy_error.error) => {
                return self.refuse(proxy_error).await;
            }
            Err(proxy_error) => (proxy_error, None),
            Ok(_) if self.deadlines.has_read_on() => {
                let reading = self
                    .final_reading(ended)
                    .map(|reading| Reading { speed: Speed::default(), ..reading });
                (cancelled(Code::ClientDisconnected).into(), reading)
            }
            Ok(ending) => match self
                .reading_if_finished(ended)
                .and_then(|reading| Ok((ending.with_counts(&reading.tokens)?, reading)))
            {
                Ok((ending, reading)) => return self.succeed(ending, reading, ended).await,
                Err(error) => {
                    let proxy_error = error.into();
                    self.report(&proxy_error);
                    (proxy_error, None)
                }
            },
        };
        let reading = reading.unwrap_or_else(|| self.reading_after(proxy_error.outcome(), ended));
        let status = self.downstream.status_with(&proxy_error.error);
        let failure = Failure::new(proxy_error.error.code, self.upstream_status());
        let fill = self.filler();
        self.guard.settle(
            |receipt| fill(receipt, proxy_error.outcome(), status, Some(failure), reading),
            |_| {},
        );
        self.guard.await_settlement().await;
        self.downstream.fail(proxy_error);
    }

    async fn succeed(mut self: Box<Self>, ending: LastBytes, mut reading: Reading, ended: Instant) {
        if self.was_truncated(&reading) {
            reading.flags.push(Flag::PromptTruncated);
        }
        self.learn_from_reply(&reading, ended);
        if let Some(call) = self
            .call
            .as_ref()
            .filter(|_| reading.flags.contains(&Flag::CachedUnknown) && !reading.is_estimate())
        {
            self.deadlines.upstream.warn_of_missing_cached_count(call.dialect);
        }
        self.setup
            .catalog
            .dispatcher
            .learn_of_success(self.deadlines.upstream.backend, self.prefill(&reading));
        let fill = self.filler();
        let (downstream, upstream_status) = (&self.downstream, self.upstream_status());
        let had_output = self.downstream.has_sent_output();
        let call = self.call.as_ref().filter(|_| had_output);
        let partial = || {
            call.map(|call| {
                call.meter.partial(Clock { started: self.started, sent: call.sent, ended })
            })
        };
        let recorded = self.guard.settle(
            |receipt| fill(receipt, Outcome::Ok, StatusCode::OK, None, reading),
            |receipt| {
                let error = ledger_unavailable();
                (receipt.outcome, receipt.status) =
                    (Outcome::Failed, Some(downstream.status_with(&error).as_u16()));
                receipt.error = Some(Failure::new(error.code, upstream_status));
                receipt.speed = Default::default();
                receipt.charge(partial().unwrap_or_default().tokens);
            },
        );
        self.guard.await_settlement().await;
        match (recorded, ending) {
            (Some(recorded), ending) if self.gateway.store.ledger.wait_durable(&recorded).await => {
                match ending {
                    LastBytes::Stream(last_event) => self.downstream.end_stream(&last_event),
                    LastBytes::Whole(json) => self.downstream.end_whole(json, &recorded.receipt),
                }
            }
            _ => self.downstream.fail(ledger_unavailable().into()),
        }
    }

    /// Whether it was turned away before any upstream had it. Whether a request can be translated, or counted
    /// truly, depends on the engine, and so is known only once it has one.
    fn is_refusal(&self, error: &ApiError) -> bool {
        let is_unsent = !self.has_failed_attempt && self.attempts.len() <= 1 && self.call.is_none();
        is_unsent
            && (400..499).contains(&error.status.as_u16())
            && error.code != Code::StoppedByOperator
    }

    /// How many tokens of the prompt were computed, and in what time.
    fn prefill(&self, reading: &Reading) -> Option<(u64, Duration)> {
        let waited = milliseconds(self.call.as_ref()?.sent - self.started);
        let ms = reading.engine.prefill_ms.or(reading.ttft.map(|(ms, _)| ms - waited))?;
        let computed = reading.tokens.input?.saturating_sub(reading.tokens.cached_input?);
        Some((computed, Duration::try_from_secs_f64(ms / 1000.0).ok()?))
    }

    async fn refuse(mut self: Box<Self>, proxy_error: ProxyError) {
        self.gateway.telemetry.refuse(&Refusal {
            id: self.guard.withdraw(),
            route: Some(self.route.path()),
            key: Some(&self.key),
            error: &proxy_error.error,
        });
        self.guard.await_settlement().await;
        self.downstream.fail(proxy_error);
    }

    /// The figures of a reply that has ended, if it has valid counts.
    pub(super) fn final_reading(&self, ended: Instant) -> Option<Reading> {
        let call = self.call.as_ref()?;
        call.meter.complete(Clock { started: self.started, sent: call.sent, ended })
    }

    fn reading_if_finished(&self, ended: Instant) -> Result<Reading, ApiError> {
        let upstream = &self.deadlines.upstream;
        let reading = self.final_reading(ended).or_else(|| {
            let call = self
                .call
                .as_ref()
                .filter(|_| upstream.config.on_missing_usage == OnMissingUsage::Estimate)?;
            Some(as_estimate(call.meter.partial(Clock {
                started: self.started,
                sent: call.sent,
                ended,
            })))
        });
        let problem =
            "gave no valid token count, in 'usage' or in 'timings', so its reply is rejected";
        reading.ok_or_else(|| upstream.error(Code::InvalidTokenCount, problem))
    }

    /// A hang-up is always charged. A failure is charged only for output that the client had.
    fn reading_after(&self, outcome: Outcome, ended: Instant) -> Reading {
        let Some(call) = &self.call else { return Reading::default() };
        let mut partial =
            call.meter.partial(Clock { started: self.started, sent: call.sent, ended });
        if outcome == Outcome::Cancelled {
            partial.raise_output_by_time(self.output_by_time(call, ended));
        }
        match (outcome, self.downstream.has_sent_output()) {
            (Outcome::Rejected, true) => {
                Reading { tokens: partial.tokens, flags: partial.flags, ..Reading::default() }
            }
            (Outcome::Rejected, false) => Reading::default(),
            (Outcome::Cancelled, _) | (_, true) => partial,
            (_, false) => {
                Reading { ttft: partial.ttft, itl_ms: partial.itl_ms, ..Reading::default() }
            }
        }
    }

    pub(super) fn upstream_status(&self) -> Option<u16> {
        self.call.as_ref()?.status.map(u16::from)
    }

    /// Something that writes an ending into the receipt, along with its attempts.
    fn filler(
        &mut self,
    ) -> impl FnOnce(&mut Receipt, Outcome, StatusCode, Option<Failure>, Reading) + use<> {
        let (attempts, queue_ms) = (std::mem::take(&mut self.attempts), milliseconds(self.queued));
        let held_output = self.held_output.unwrap_or(u64::MAX);
        move |receipt, outcome, status, error, mut reading| {
            // An estimate leans high, and a cut stream has gone one event too far. Neither may break a budget.
            if outcome != Outcome::Ok || reading.is_estimate() {
                reading.tokens.output = reading.tokens.output.map(|output| output.min(held_output));
            }
            (receipt.outcome, receipt.status, receipt.error) =
                (outcome, Some(status.as_u16()), error);
            (receipt.attempts, receipt.latency.queue_ms) = (attempts, Some(queue_ms));
            reading.write_into(receipt);
        }
    }
}

fn as_estimate(mut reading: Reading) -> Reading {
    reading.tokens.source = Some(TokenSource::Estimated);
    reading.flags.push(Flag::UsageMissing);
    reading
}
