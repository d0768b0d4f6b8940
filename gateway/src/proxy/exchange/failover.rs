//! What follows a failure: another upstream, another model, the same again, or the end.

use std::pin::pin;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use http::HeaderMap;

use super::place::Placed;
use super::{Call, Exchange, Held};
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::headers::retry_after;
use crate::protocol::route::Route;
use crate::proxy::itinerary::Leg;
use crate::proxy::trouble::Trouble;
use crate::routing::{Evidence, State, Trigger};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);

/// How long a request that finds every upstream down waits to hear whether one is back.
const LAST_LOOK: Duration = Duration::from_millis(500);

/// A failed attempt, kept in case it turns out to be the last.
pub(super) struct Setback {
    trouble: Trouble,
    headers: HeaderMap,
    call: Option<Call>,
}

impl Exchange {
    /// Tells the log, the operator and the upstream's lane what a failure says of the upstream.
    pub(super) fn report(&self, trouble: &Trouble) {
        let code = trouble.error.code;
        let is_its_fault = code == Code::InvalidTokenCount
            || trouble.trigger().is_some_and(|trigger| trigger != Trigger::ContextOverflow);
        if is_its_fault || trouble.trigger().is_some() || trouble.fault().is_some() {
            self.log_failure(trouble);
        }
        if is_its_fault {
            self.watch.upstream.note_error(
                self.id,
                code,
                self.upstream_status(),
                trouble.description().into(),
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
        let (earlier, name) = (self.attempts.iter().rev().skip(1), self.watch.upstream.name());
        let is_repeated = earlier.filter(|it| it.status.is_some()).any(|it| it.upstream == *name);
        self.watch.upstream.learn(match trouble.trigger() {
            Some(Trigger::Unavailable) => Evidence::Unreachable(trouble.error.message.clone()),
            // An upstream's own message may quote a prompt, and a cause is logged.
            None | Some(Trigger::Error | Trigger::Timeout) if !is_repeated => {
                Evidence::Failed { cause: code.as_str().into(), tenant: self.key.tenant.clone() }
            }
            Some(Trigger::RateLimited) => match self.asked_pause() {
                Some(pause) => Evidence::AskedForPause(pause),
                None => return,
            },
            _ => return,
        });
    }

    pub(super) fn log_failure(&self, trouble: &Trouble) {
        let (upstream, status) = (self.watch.upstream.name(), self.upstream_status());
        self.gateway.telemetry.log_failed_attempt(self.id, upstream, trouble.error.code, status);
    }

    /// Ends a failed attempt, and rules out what it shows to be of no use.
    pub(super) fn set_back(&mut self, trouble: Trouble, trigger: Trigger) -> Box<Setback> {
        let (now, upstream) = (Instant::now(), self.watch.upstream.clone());
        self.end_attempt(now, Some(trouble.error.code));
        // A refused key costs its upstream nothing and will be refused again, so leaving it is no retry.
        let is_about_account = trouble.error.code == Code::UpstreamAccountError;
        let is_retry =
            matches!(trigger, Trigger::Error | Trigger::RateLimited) && !is_about_account;
        let backoff = FIRST_BACKOFF * (1 << self.itinerary.retries.min(5));
        let pause = backoff
            .mul_f64(0.5 + rand::random::<f64>())
            .max(self.asked_pause().unwrap_or_default());
        // An upstream that talks nonsense would only do so again.
        let may_pass = is_retry && trouble.error.code != Code::UpstreamInvalidResponse;
        self.itinerary.note_failure(self.target, trigger, may_pass.then_some(now + pause));

        // Leaving an upstream that is out of service moves load, and adds none.
        let is_free = || upstream.view().state != State::Up || self.itinerary.leg().open.is_empty();
        let may_go_on = match trigger {
            Trigger::Timeout => false,
            _ if !is_retry => true,
            _ if self.itinerary.retries >= self.setup.config.routing.retries => false,
            _ => is_free() || self.setup.catalog.dispatcher.pay_for_retry(upstream.lane),
        };
        self.itinerary.retries = self.itinerary.retries.saturating_add(is_retry.into());
        if !may_go_on {
            self.itinerary.close_leg();
        }
        self.watch.wait_in_line();
        self.has_had_a_setback = true;
        let headers =
            Some(self.downstream.start_over()).filter(|_| !is_about_account).unwrap_or_default();
        Box::new(Setback { trouble, headers, call: self.call.take() })
    }

    /// Begins the next attempt, or gives the error that ends the request.
    pub(super) async fn go_on(
        &mut self,
        held: &Held,
        setback: Option<Box<Setback>>,
    ) -> Result<(), Trouble> {
        let mut why = setback.as_ref().map(|setback| match setback.trouble.trigger() {
            Some(Trigger::ContextOverflow) => "context_overflow",
            _ => "failover",
        });
        let mut has_looked = !self.attempts.is_empty();
        let obstacle = loop {
            let obstacle = match self.itinerary.leg().open.is_empty() {
                true => None,
                false => match self.take_place(held).await? {
                    Ok(Placed { target, slot, reason }) => {
                        self.begin_attempt(target, slot, why.unwrap_or(reason.into()));
                        return Ok(());
                    }
                    Err(obstacle) => Some(obstacle),
                },
            };
            if let Some(trigger) = self.itinerary.fall_back(obstacle) {
                why = Some(fallback_reason(trigger));
            } else if Box::pin(self.rest()).await? {
                why = Some("retry");
            } else if obstacle == Some(Trigger::Unavailable) && !has_looked {
                has_looked = true;
                Box::pin(self.look_again()).await?;
            } else {
                break obstacle;
            }
        };
        Err(self.give_up(setback, obstacle))
    }

    /// Waits until an upstream that has failed may be tried again, and tells whether one may.
    async fn rest(&mut self) -> Result<bool, ApiError> {
        let rested = self.itinerary.next_rested(self.setup.config.routing.retry_wait);
        let Some((target, time)) = rested else { return Ok(false) };
        if !self
            .setup
            .catalog
            .dispatcher
            .pay_for_retry(self.itinerary.leg().model.upstreams[target].lane)
        {
            return Ok(false);
        }
        self.watch.over(&mut self.downstream, pin!(tokio::time::sleep_until(time.into()))).await?;
        self.itinerary.reopen(target);
        Ok(true)
    }

    /// So that an engine which has just come back need not wait for its next check.
    async fn look_again(&mut self) -> Result<(), ApiError> {
        let upstreams = self.itinerary.legs().iter().flat_map(Leg::upstreams);
        let down = upstreams.filter(|it| it.view().state == State::Down).map(|it| it.check());
        let checks = tokio::time::timeout(LAST_LOOK, join_all(down));
        let _ = self.watch.over(&mut self.downstream, pin!(checks)).await?;
        Ok(())
    }

    fn give_up(&mut self, setback: Option<Box<Setback>>, obstacle: Option<Trigger>) -> Trouble {
        let Some(setback) = setback else { return self.blocked_by(obstacle).into() };
        let has_others = obstacle.is_some() || self.attempts.len() > 1;
        if setback.trouble.trigger() == Some(Trigger::Unavailable) && has_others {
            return self.blocked_by(obstacle).into();
        }
        (self.downstream.headers, self.call) = (setback.headers, setback.call);
        setback.trouble
    }

    fn blocked_by(&self, obstacle: Option<Trigger>) -> ApiError {
        let model = self.itinerary.asked();
        let name = &model.config.name;
        let error = if obstacle == Some(Trigger::QueueFull) {
            let message = format!(
                "The model '{name}' is busy: its queue is full, or the wait passed timeouts.queue."
            );
            ApiError::new(Code::QueueFull, message)
        } else {
            let describe = |view: crate::routing::LaneView| match (view.state, view.cause) {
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
