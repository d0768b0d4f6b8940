//! Everything that can cut a wait short: the client, an operator, and the time-outs. A wait also sends a stream's
//! keep-alive comments when they are due.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tacho_core::api::error::{ApiError, Code};
use tokio::task::coop::has_budget_remaining;
use tokio::time::Sleep;

use super::downstream::Downstream;
use crate::app::shutting_down;
use crate::clock;
use crate::upstream::{Slot, Upstream};

const NEVER: Duration = Duration::from_secs(3 * 366 * 24 * 3600);

/// How long a client that reads nothing may keep a slot that others are waiting for.
const MAX_STALL_WHILE_OTHERS_WAIT: Duration = Duration::from_secs(5);

/// How long the upstream's reply is still read after the client disconnects, to get its final usage.
const USAGE_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Deadlines {
    /// The upstream of the latest attempt, whose time-outs apply.
    upstream: Arc<Upstream>,
    /// The timer is moved only when it fires or must fire sooner, so an event costs no timer work.
    timer: Pin<Box<Sleep>>,
    /// When the timer will wake the task. Until then it is not touched, which saves a cache miss.
    wakes_at: Option<Instant>,
    started: Instant,
    phase: Phase,
    keep_alive: Option<KeepAlive>,
    /// Set once the answer is complete and only its usage is still to come.
    pub ignores_disconnect: bool,
    /// Whether only the final usage can tell what the reply has cost, so that it is worth a short wait.
    pub drains_for_usage: bool,
    /// When the client left, if the reply is being read on for its usage.
    client_left_at: Option<Instant>,
    /// Whether the model may be at work on reasoning that it does not send. That is timed like the wait for a
    /// first token, except that any byte shows the upstream to be alive.
    pub may_be_reasoning: bool,
}

#[derive(Clone, Copy)]
enum Phase {
    /// Between attempts. The waits for a slot and for a model's load have time-outs of their own.
    Queued,
    BeforeOutput {
        since: Instant,
    },
    Flowing {
        last_byte_at: Instant,
    },
}

#[derive(Clone, Copy)]
struct KeepAlive {
    due: Instant,
    interval: Duration,
}

impl Deadlines {
    /// `keep_alive` is how long a streaming client is left with nothing before the first output.
    pub fn new(
        upstream: Arc<Upstream>,
        started: Instant,
        keep_alive: Option<Duration>,
    ) -> Deadlines {
        Deadlines {
            timer: Box::pin(tokio::time::sleep_until(
                (started + upstream.config.timeouts.first_token).into(),
            )),
            wakes_at: None,
            upstream,
            started,
            phase: Phase::Queued,
            keep_alive: keep_alive.map(|interval| KeepAlive { due: started + interval, interval }),
            ignores_disconnect: false,
            drains_for_usage: false,
            client_left_at: None,
            may_be_reasoning: false,
        }
    }

    pub fn begin_attempt(&mut self, upstream: Arc<Upstream>, now: Instant) {
        self.upstream = upstream;
        self.phase = Phase::BeforeOutput { since: now };
    }

    /// Stops the time-outs of an attempt that has failed, or that must first wait for its model.
    pub fn end_attempt(&mut self) {
        self.phase = Phase::Queued;
        self.ignores_disconnect = false;
        self.drains_for_usage = false;
        self.may_be_reasoning = false;
    }

    /// Whether the client disconnected mid-answer, and the upstream's reply is being read only for its usage.
    pub fn is_draining_for_usage(&self) -> bool {
        self.client_left_at.is_some()
    }

    /// From here the idle time-out applies, in place of the one for the first token.
    pub fn output_began(&mut self) {
        if !self.is_flowing() {
            self.phase = Phase::Flowing { last_byte_at: clock::now() };
        }
    }

    /// Notes that bytes came. The deadlines are checked here too, since an upstream that never
    /// pauses never lets the timer be looked at.
    pub fn reset_idle(
        &mut self,
        downstream: &mut Downstream,
        now: Instant,
    ) -> Result<(), ApiError> {
        match &mut self.phase {
            Phase::Flowing { last_byte_at } => *last_byte_at = now,
            Phase::BeforeOutput { since } if self.may_be_reasoning => *since = now,
            _ => {}
        }
        self.act_on_deadlines(downstream, now)
    }

    /// A translation may withhold a tool call for minutes, which a proxy in front would take for a stall.
    pub fn keep_alive_if_silent(&mut self, downstream: &mut Downstream, now: Instant) {
        let Some(KeepAlive { due, interval }) = &mut self.keep_alive else { return };
        if !downstream.has_sent_output() || (downstream.unsent.is_empty() && now < *due) {
            return;
        } else if downstream.unsent.is_empty() {
            downstream.keep_alive();
        }
        *due = now + *interval;
    }

    /// Runs `work`, unless something ends the request first.
    pub fn run_within<T>(
        &mut self,
        downstream: &mut Downstream,
        mut work: impl Future<Output = T> + Unpin,
    ) -> impl Future<Output = Result<T, ApiError>> {
        poll_fn(move |cx| {
            self.check_interruption(downstream, cx)?;
            if let Poll::Ready(result) = Pin::new(&mut work).poll(cx) {
                return Poll::Ready(Ok(result));
            }
            self.poll_timer(downstream, cx).map(Err)
        })
    }

    /// Waits until a slow client has taken what it was sent. The upstream is not idle meanwhile.
    pub async fn wait_for_room(
        &mut self,
        downstream: &Downstream,
        slot: &Slot,
        max_wait: Duration,
    ) -> Result<(), ApiError> {
        let mut room = poll_fn(|cx| {
            self.check_interruption(downstream, cx)?;
            if downstream.has_room() { Poll::Ready(Ok::<_, ApiError>(())) } else { Poll::Pending }
        });
        let mut waited = Duration::ZERO;
        loop {
            let step = MAX_STALL_WHILE_OTHERS_WAIT.min(max_wait - waited);
            if let Ok(result) = tokio::time::timeout(step, &mut room).await {
                break result?;
            }
            waited += step;
            if waited >= max_wait || slot.has_waiters() {
                let message = format!("The client read nothing for {waited:?}.");
                return Err(ApiError::new(Code::ClientStalled, message));
            }
        }
        if let Phase::Flowing { last_byte_at } = &mut self.phase {
            *last_byte_at = clock::now();
        }
        Ok(())
    }

    fn check_interruption(
        &mut self,
        downstream: &Downstream,
        cx: &Context<'_>,
    ) -> Result<(), ApiError> {
        match downstream.interruption(cx) {
            None => Ok(()),
            Some(Code::ClientDisconnected) if self.ignores_disconnect => Ok(()),
            Some(Code::ClientDisconnected) if self.drains_for_usage => {
                self.client_left_at.get_or_insert_with(Instant::now);
                Ok(())
            }
            Some(Code::ShuttingDown) => Err(shutting_down()),
            Some(code @ Code::StoppedByOperator) => {
                Err(ApiError::new(code, "An operator stopped the request."))
            }
            Some(code) => Err(cancelled(code)),
        }
    }

    fn poll_timer(&mut self, downstream: &mut Downstream, cx: &mut Context<'_>) -> Poll<ApiError> {
        loop {
            let deadline = self.deadline().0;
            let due = self
                .keep_alive
                .filter(|_| !self.is_flowing())
                .map_or(deadline, |keep_alive| keep_alive.due.min(deadline));
            if self.wakes_at.is_some_and(|at| at <= due && clock::now() < at) {
                return Poll::Pending;
            }
            if self.timer.is_elapsed() || self.timer.deadline() > due.into() {
                self.timer.as_mut().reset(due.into());
            }
            // Once Tokio's cooperative budget is spent, polling does not register the timer; the task is polled again instead.
            self.wakes_at = has_budget_remaining().then(|| self.timer.deadline().into());
            let has_fired = self.timer.as_mut().poll(cx).is_ready();
            // A task that spends its cooperative budget on every poll never sees the timer fire, so deadlines are checked directly.
            if (has_fired || self.wakes_at.is_none())
                && let Err(error) = self.act_on_deadlines(downstream, clock::now())
            {
                return Poll::Ready(error);
            } else if !has_fired {
                return Poll::Pending;
            }
        }
    }

    fn is_flowing(&self) -> bool {
        matches!(self.phase, Phase::Flowing { .. })
    }

    fn deadline(&self) -> (Instant, Code, Duration) {
        let timeouts = &self.upstream.config.timeouts;
        let of_phase = match self.phase {
            Phase::Queued => (self.started + NEVER, Code::TotalTimeout, NEVER),
            Phase::BeforeOutput { since } => {
                (since + timeouts.first_token, Code::FirstTokenTimeout, timeouts.first_token)
            }
            Phase::Flowing { last_byte_at } => {
                let limit = if self.may_be_reasoning {
                    timeouts.idle.max(timeouts.first_token)
                } else {
                    timeouts.idle
                };
                (last_byte_at + limit, Code::IdleTimeout, limit)
            }
        };
        if let Some(left_at) =
            self.client_left_at.filter(|&at| at + USAGE_DRAIN_TIMEOUT < of_phase.0)
        {
            return (left_at + USAGE_DRAIN_TIMEOUT, Code::ClientDisconnected, USAGE_DRAIN_TIMEOUT);
        }
        let total = timeouts.total.map(|total| (self.started + total, Code::TotalTimeout, total));
        total.filter(|total| total.0 < of_phase.0).unwrap_or(of_phase)
    }

    fn act_on_deadlines(
        &mut self,
        downstream: &mut Downstream,
        now: Instant,
    ) -> Result<(), ApiError> {
        let (deadline, code, limit) = self.deadline();
        if now >= deadline {
            let what = match code {
                Code::ClientDisconnected => return Err(cancelled(code)),
                Code::FirstTokenTimeout => "sent no first token within",
                Code::IdleTimeout => "stalled, sending nothing for",
                _ => "did not finish within",
            };
            return Err(self.upstream.error(code, format_args!("{what} {limit:?}")));
        }
        if !self.is_flowing()
            && let Some(keep_alive) =
                self.keep_alive.as_mut().filter(|keep_alive| now >= keep_alive.due)
        {
            keep_alive.due = now + keep_alive.interval;
            downstream.keep_alive();
        }
        Ok(())
    }
}

pub(super) fn cancelled(code: Code) -> ApiError {
    ApiError::new(code, "The request was cancelled.")
}
