//! What follows a failure: another upstream, another model, the same again, or the end.

use std::pin::pin;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use http::HeaderMap;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::headers::retry_after;
use tacho_core::api::route::Route;
use tacho_core::routing::{HealthEvent, State, Trigger};

use super::place::Placed;
use super::{Call, Exchange, ReplayableRequest};
use crate::proxy::proxy_error::ProxyError;
use crate::proxy::route_plan::ModelTargets;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);

/// How long a request that finds every upstream down waits to hear whether one is back.
const RECHECK_TIMEOUT: Duration = Duration::from_millis(500);

/// A failed attempt, kept in case it turns out to be the last.
pub(super) struct FailedAttempt {
    proxy_error: ProxyError,
    headers: HeaderMap,
    call: Option<Call>,
}

impl Exchange {
    /// Tells the log, the operator and the upstream's backend what a failure says of the upstream.
    pub(super) fn report(&self, proxy_error: &ProxyError) {
        let code = proxy_error.error.code;
        let is_its_fault = code == Code::InvalidTokenCount
            || proxy_error.trigger().is_some_and(|trigger| trigger != Trigger::ContextOverflow);
        if is_its_fault || proxy_error.trigger().is_some() || proxy_error.fault().is_some() {
            self.log_failure(proxy_error);
        }
        if is_its_fault {
            self.deadlines.upstream.note_error(
                self.id,
                code,
                self.upstream_status(),
                proxy_error.description().into(),
            );
        } else if code == Code::OutputOverCap {
            self.learn_of_overrun(Instant::now());
        }
        // A model that cannot embed or rerank is refused with these statuses too, and is in good health.
        let may_lack_the_route = code == Code::UpstreamAccountError
            && matches!(self.route, Route::Completions | Route::Embeddings | Route::Rerank)
            && matches!(self.upstream_status(), Some(403 | 404));
        if !is_its_fault || may_lack_the_route {
            return;
        }
        let (earlier, name) = (self.attempts.iter().rev().skip(1), self.deadlines.upstream.name());
        let is_repeated = earlier.filter(|it| it.status.is_some()).any(|it| it.upstream == *name);
        self.deadlines.upstream.learn(match proxy_error.trigger() {
            Some(Trigger::Unavailable) => {
                HealthEvent::Unreachable(proxy_error.error.message.clone())
            }
            // An upstream's own message may quote a prompt, and a cause is logged.
            None | Some(Trigger::Error | Trigger::Timeout) if !is_repeated => {
                HealthEvent::Failed { cause: code.as_str().into(), tenant: self.key.tenant.clone() }
            }
            Some(Trigger::RateLimited) => match self.asked_pause() {
                Some(pause) => HealthEvent::AskedForPause(pause),
                None => return,
            },
            _ => return,
        });
    }

    pub(super) fn log_failure(&self, proxy_error: &ProxyError) {
        let (upstream, status) = (self.deadlines.upstream.name(), self.upstream_status());
        self.gateway.telemetry.log_failed_attempt(
            self.id,
            upstream,
            proxy_error.error.code,
            status,
        );
    }

    /// Ends a failed attempt, and rules out what it shows to be of no use.
    pub(super) fn fail_attempt(
        &mut self,
        proxy_error: ProxyError,
        trigger: Trigger,
    ) -> Box<FailedAttempt> {
        let (now, upstream) = (Instant::now(), self.deadlines.upstream.clone());
        self.end_attempt(now, Some(proxy_error.error.code));
        // A refused key costs its upstream nothing and will be refused again, so leaving it is no retry.
        let is_about_account = proxy_error.error.code == Code::UpstreamAccountError;
        let is_retry =
            matches!(trigger, Trigger::Error | Trigger::RateLimited) && !is_about_account;
        let backoff = FIRST_BACKOFF * (1 << self.route_plan.retries.min(5));
        let pause = backoff
            .mul_f64(0.5 + rand::random::<f64>())
            .max(self.asked_pause().unwrap_or_default());
        // An upstream that talks nonsense would only do so again.
        let may_pass = is_retry && proxy_error.error.code != Code::UpstreamInvalidResponse;
        self.route_plan.note_failure(self.target, trigger, may_pass.then_some(now + pause));

        // Leaving an upstream that is out of service moves load, and adds none.
        let is_free = || {
            upstream.view().state != State::Up || self.route_plan.model_targets().open.is_empty()
        };
        let may_retry = match trigger {
            Trigger::Timeout => false,
            _ if !is_retry => true,
            _ if self.route_plan.retries >= self.setup.config.routing.retries => false,
            _ => is_free() || self.setup.catalog.dispatcher.pay_for_retry(upstream.backend),
        };
        self.route_plan.retries = self.route_plan.retries.saturating_add(is_retry.into());
        if !may_retry {
            self.route_plan.close_model();
        }
        self.deadlines.wait_in_line();
        self.has_failed_attempt = true;
        let headers =
            Some(self.downstream.start_over()).filter(|_| !is_about_account).unwrap_or_default();
        Box::new(FailedAttempt { proxy_error, headers, call: self.call.take() })
    }

    /// Begins the next attempt, or gives the error that ends the request.
    pub(super) async fn next_attempt(
        &mut self,
        replayable: &ReplayableRequest,
        failed_attempt: Option<Box<FailedAttempt>>,
    ) -> Result<(), ProxyError> {
        let mut why = failed_attempt.as_ref().map(|failed_attempt| {
            match failed_attempt.proxy_error.trigger() {
                Some(Trigger::ContextOverflow) => "context_overflow",
                _ => "failover",
            }
        });
        let mut has_rechecked = !self.attempts.is_empty();
        let obstacle = loop {
            let obstacle = match self.route_plan.model_targets().open.is_empty() {
                true => None,
                false => match self.acquire_slot(replayable).await? {
                    Ok(Placed { target, slot, reason }) => {
                        self.begin_attempt(target, slot, why.unwrap_or(reason.into()));
                        return Ok(());
                    }
                    Err(obstacle) => Some(obstacle),
                },
            };
            if let Some(trigger) = self.route_plan.fall_back(obstacle) {
                why = Some(fallback_reason(trigger));
            } else if Box::pin(self.backoff()).await? {
                why = Some("retry");
            } else if obstacle == Some(Trigger::Unavailable) && !has_rechecked {
                has_rechecked = true;
                Box::pin(self.recheck_health()).await?;
            } else {
                break obstacle;
            }
        };
        Err(self.give_up(failed_attempt, obstacle))
    }

    /// Waits until an upstream that has failed may be tried again, and tells whether one may.
    async fn backoff(&mut self) -> Result<bool, ApiError> {
        let earliest = self.route_plan.next_after_backoff(self.setup.config.routing.retry_wait);
        let Some((target, time)) = earliest else { return Ok(false) };
        if !self
            .setup
            .catalog
            .dispatcher
            .pay_for_retry(self.route_plan.model_targets().model.upstreams[target].backend)
        {
            return Ok(false);
        }
        self.deadlines
            .over(&mut self.downstream, pin!(tokio::time::sleep_until(time.into())))
            .await?;
        self.route_plan.reopen(target);
        Ok(true)
    }

    /// So that an engine which has just come back need not wait for its next check.
    async fn recheck_health(&mut self) -> Result<(), ApiError> {
        let upstreams = self.route_plan.all_targets().iter().flat_map(ModelTargets::upstreams);
        let down = upstreams.filter(|it| it.view().state == State::Down).map(|it| it.check());
        let checks = tokio::time::timeout(RECHECK_TIMEOUT, join_all(down));
        let _ = self.deadlines.over(&mut self.downstream, pin!(checks)).await?;
        Ok(())
    }

    fn give_up(
        &mut self,
        failed_attempt: Option<Box<FailedAttempt>>,
        obstacle: Option<Trigger>,
    ) -> ProxyError {
        let Some(failed_attempt) = failed_attempt else { return self.blocked_by(obstacle).into() };
        let has_others = obstacle.is_some() || self.attempts.len() > 1;
        if failed_attempt.proxy_error.trigger() == Some(Trigger::Unavailable) && has_others {
            return self.blocked_by(obstacle).into();
        }
        (self.downstream.headers, self.call) = (failed_attempt.headers, failed_attempt.call);
        failed_attempt.proxy_error
    }

    fn blocked_by(&self, obstacle: Option<Trigger>) -> ApiError {
        let model = self.route_plan.asked();
        let name = &model.config.name;
        let error = if obstacle == Some(Trigger::QueueFull) {
            let message = format!(
                "The model '{name}' is busy: its queue is full, or the wait passed timeouts.queue."
            );
            ApiError::new(Code::QueueFull, message)
        } else {
            let describe = |view: tacho_core::routing::BackendView| match (view.state, view.cause) {
                (State::Down, Some(cause)) => format!(" {cause}"),
                (state, _) => format!(" Upstream '{}' is {}.", view.name, <&str>::from(state)),
            };
            let states =
                String::from_iter(model.upstreams.iter().take(8).map(|it| describe(it.view())));
            let message =
                format!("Every upstream of the model '{name}' is down or unavailable.{states}");
            ApiError::new(Code::NoUpstreamAvailable, message)
        };
        ApiError { retry_after: Some(Duration::from_secs(1)), ..error }
    }

    fn asked_pause(&self) -> Option<Duration> {
        retry_after(&self.downstream.headers, SystemTime::now())
    }
}

fn fallback_reason(trigger: Trigger) -> &'static str {
    match trigger {
        Trigger::Unavailable => "fallback_unavailable",
        Trigger::Error => "fallback_error",
        Trigger::RateLimited => "fallback_rate_limited",
        Trigger::Timeout => "fallback_timeout",
        Trigger::ContextOverflow => "fallback_context_overflow",
        Trigger::QueueFull => "fallback_queue_full",
    }
}
