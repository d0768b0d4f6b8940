//! One admitted request, from the choice of an upstream to the end of its reply.

mod call;
mod failover;
mod learning;
mod place;
mod settle;
mod truncation;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderValue, StatusCode};
use tacho_core::api::counts::Usage;
use tacho_core::api::dialect::Dialect;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::fit_check::PromptFit;
use tacho_core::api::headers;
use tacho_core::api::plan::InjectedFields;
use tacho_core::api::request::Request;
use tacho_core::api::route::Route;
use tacho_core::api::translate::Translation;
use tacho_core::api::workarounds::{Sent, Shape};
use tacho_core::meter::Meter;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::{AttemptRecord, Failure, Flag, Latency, Outcome, Receipt, Tokens};
use tacho_core::meter::time::{Timestamp, milliseconds};
use tacho_store::{Caller, Key};

use super::admission::wanted_cap;
use super::attribution::Attribution;
use super::body_reader::ReplayableRequest;
use super::deadlines::{Deadlines, cancelled};
use super::downstream::{self, Downstream};
use super::guard::Guard;
use super::link::link;
use super::proxy_error::ProxyError;
use super::quotas::Permit;
use super::relay::{Ending, Relay};
use super::response::{self, Response};
use super::route_plan::RoutePlan;
use super::{Gateway, Setup};
use crate::telemetry::Trace;
use crate::upstream::{Lessons, Model, Slot, UpstreamBody, UpstreamResponse};

/// How long the end of an HTTP body is awaited after `[DONE]`, so that its connection can serve again.
const BODY_END_TIMEOUT: Duration = Duration::from_secs(1);

/// What is known of a request when it is admitted.
pub(super) struct Opening {
    pub id: RequestId,
    pub started: Instant,
    pub started_at: Timestamp,
    pub caller: Caller,
    pub route_plan: RoutePlan,
    pub permit: Option<Permit>,
    pub lowered_cap: Option<u64>,
    pub attribution: Attribution,
    pub trace: Option<Box<Trace>>,
}

pub(super) struct Exchange {
    // Fields drop in order, so after a panic the receipt exists before the client is told.
    guard: Guard,
    downstream: Downstream,
    deadlines: Deadlines,
    id: RequestId,
    gateway: Arc<Gateway>,
    /// It keeps the settings that it began with.
    setup: Arc<Setup>,
    key: Arc<Key>,
    weight: u32,
    route: Route,
    started: Instant,
    route_plan: RoutePlan,
    /// Those of the latest attempt. The target is a position in the model's.
    model: Arc<Model>,
    target: usize,
    /// Under a budget: the cap of each generation, and the output that is held for all of them.
    cap: Option<u64>,
    held_output: Option<u64>,
    /// The most output that the request can have, over all its generations, and how many of those there are.
    most_output: u64,
    generations: u64,
    shape: Shape,
    /// What earlier requests have shown of the latest attempt's target, and what this one has since.
    lessons: Lessons,
    /// Whether that target would read all of the prompt, if it is one that cuts prompts.
    prompt_fit: Option<PromptFit>,
    slot: Option<Slot>,
    attempts: Vec<AttemptRecord>,
    attempt_began: Instant,
    has_failed_attempt: bool,
    /// How long the request waited for a place, or while an upstream was asked what it is.
    queued: Duration,
    /// There is none until an upstream may have seen the request.
    call: Option<Call>,
}

struct Call {
    dialect: &'static Dialect,
    /// The route that the upstream was sent.
    wire: Route,
    translation: Option<Box<Translation>>,
    /// What the translation left out.
    ignored: Vec<Cow<'static, str>>,
    injected: InjectedFields,
    edits: Sent,
    forces_one_tool: bool,
    meter: Meter,
    sent: Instant,
    status: Option<StatusCode>,
}

impl Exchange {
    /// Opens the request's account. The future is the client's response.
    pub fn open(
        gateway: Arc<Gateway>,
        setup: Arc<Setup>,
        mut opening: Opening,
        request: &Request,
    ) -> (Box<Exchange>, impl Future<Output = Response> + use<>) {
        let permit = opening.permit.take();
        let cap = permit.as_ref().and_then(|permit| permit.grant.cap);
        let receipt = opening.receipt_if_interrupted(request, permit.as_ref());
        let Opening { id, started, caller, route_plan, trace, .. } = opening;
        let (model, target) = (route_plan.asked().clone(), route_plan.model_targets().open[0]);
        let most_output = wanted_cap(request, &model).saturating_mul(request.generations());
        let (sender, receiver, cancel_handle) = link(gateway.memory.reservation());
        let keep_alive = request.stream.then_some(setup.config.timeouts.keep_alive);
        let exchange = Box::new(Exchange {
            downstream: Downstream::new(sender, receipt.id, request.route.protocol()),
            guard: Guard::open(gateway.clone(), receipt, started, cancel_handle, permit, trace),
            deadlines: Deadlines::new(model.upstreams[target].clone(), started, keep_alive),
            weight: caller.tenant.settings.weight.size() as u32,
            key: caller.key,
            id,
            gateway,
            setup,
            route_plan,
            model,
            target,
            started,
            route: request.route,
            cap,
            held_output: cap.map(|cap| cap.saturating_mul(request.generations())),
            most_output,
            generations: request.generations(),
            shape: Shape::of(request),
            lessons: Lessons::default(),
            prompt_fit: None,
            slot: None,
            attempts: Vec::with_capacity(1),
            attempt_began: started,
            has_failed_attempt: false,
            queued: Duration::ZERO,
            call: None,
        });
        (exchange, downstream::reply(receiver))
    }

    /// Tries again for as long as that may help, and the client has had no output.
    pub async fn run(mut self: Box<Self>, replayable: Box<ReplayableRequest>) {
        let (mut replayable, mut failed_attempt, mut is_resending) =
            (Some(replayable), None, false);
        let (ending, body) = loop {
            let Some(request) = &replayable else {
                unreachable!("it is kept until there is output")
            };
            if !is_resending
                && let Err(proxy_error) = self.next_attempt(request, failed_attempt.take()).await
            {
                break (Err(proxy_error), None);
            }
            let (ending, body) = match self.call_upstream(request).await {
                Ok(answer) => self.relay(answer, &mut replayable).await,
                Err(error) => (Err(error.into()), None),
            };
            let proxy_error = match ending.and_then(|ending| self.require_whole_prompt(ending)) {
                Ok(ending) => break (Ok(ending), body),
                // Whatever became of the reply afterwards, it was the client that ended it.
                Err(_) if self.deadlines.has_read_on() => {
                    break (Err(cancelled(Code::ClientDisconnected).into()), None);
                }
                Err(proxy_error) => proxy_error,
            };
            let is_awaited = replayable.is_some()
                && !self.downstream.has_client_left()
                && !self.downstream.is_past_return();
            is_resending = is_awaited && self.work_around(&proxy_error);
            if is_resending {
                body.into_iter().for_each(|body| self.deadlines.upstream.recycle(body));
                continue;
            }
            self.report(&proxy_error);
            let Some(trigger) = proxy_error.trigger().filter(|_| is_awaited) else {
                break (Err(proxy_error), body);
            };
            body.into_iter().for_each(|body| self.deadlines.upstream.recycle(body));
            failed_attempt = Some(self.fail_attempt(proxy_error, trigger));
        };
        drop(replayable);
        let upstream = self.deadlines.upstream.clone();
        self.settle(ending).await;
        if let Some(body) = body {
            upstream.recycle(read_to_end(body).await);
        }
    }

    /// It gives the answer's body back if its connection may serve again.
    async fn relay(
        &mut self,
        answer: UpstreamResponse,
        replayable: &mut Option<Box<ReplayableRequest>>,
    ) -> (Result<Ending, ProxyError>, Option<UpstreamBody>) {
        let (Some(call), Some(slot)) = (&mut self.call, &self.slot) else {
            let error = ApiError::new(Code::InternalError, "An answer came without a call.");
            return (Err(error.into()), None);
        };
        call.status = Some(answer.status);
        self.downstream.headers = headers::for_client(&answer.headers);
        self.deadlines.upstream.redactor.headers(&mut self.downstream.headers);
        if !call.ignored.is_empty() {
            self.downstream
                .headers
                .extend(call.ignored.join(",").parse().map(|it| (response::IGNORED, it)));
        }
        if !Arc::ptr_eq(&self.model, self.route_plan.asked()) {
            let name = HeaderValue::from_bytes(self.model.config.name.as_bytes());
            self.downstream.headers.extend(name.map(|name| (response::SERVED_MODEL, name)));
        }
        let header_usage =
            (!call.wire.generates()).then(|| Usage::of_headers(&answer.headers)).flatten();
        let UpstreamResponse { status, mut body, .. } = { answer };
        let streaming = replayable.as_ref().is_some_and(|replayable| replayable.request.stream);
        let relay = Relay {
            gateway: &self.gateway,
            config: &self.setup.config,
            deadlines: &mut self.deadlines,
            downstream: &mut self.downstream,
            meter: &mut call.meter,
            body: &mut body,
            route: call.wire,
            dialect: call.dialect,
            header_usage,
            forces_one_tool: call.forces_one_tool,
            translation: call.translation.take(),
            held_output: self.held_output,
            until_output: replayable,
            slot,
        };
        let ending = relay.run(status, streaming.then_some(call.injected)).await;
        // Otherwise the body is dropped here, which stops the engine before anything else is done.
        let is_worth_keeping = ending.is_ok() || body.has_ended();
        (ending, is_worth_keeping.then_some(body))
    }

    fn begin_attempt(&mut self, target: usize, slot: Slot, reason: &'static str) {
        let model = &self.route_plan.model_targets().model;
        if target != self.target || !Arc::ptr_eq(model, &self.model) {
            (self.model, self.target) = (model.clone(), target);
            self.guard.reroute(|receipt| {
                receipt.served_model = model.config.name.clone();
                receipt.upstream = model.upstreams[target].name().clone();
                receipt.price = model.config.targets[target].price;
                receipt.charge(Tokens::default());
            });
        }
        self.slot = Some(slot);
        self.lessons = self.model.experience[target].of(self.shape, Instant::now());
        self.prompt_fit = None;
        self.note_attempt(reason);
    }

    fn note_attempt(&mut self, reason: &'static str) {
        let (now, upstream) = (Instant::now(), self.model.upstreams[self.target].clone());
        self.attempts.push(AttemptRecord {
            upstream: upstream.name().clone(),
            reason: reason.into(),
            in_flight: self.slot.as_ref().map_or(0, |slot| slot.place.in_flight.into()),
            status: None,
            ms: 0.0,
            error: None,
        });
        self.guard.stake = Some(upstream.stake());
        if let Some(trace) = &mut self.guard.trace {
            trace.begin_attempt(
                &upstream,
                &self.model.config.targets[self.target].upstream_model,
                now,
            );
        }
        (self.attempt_began, self.call) = (now, None);
        self.deadlines.turn_to(upstream, now);
    }

    /// Nothing happens if none is under way.
    fn end_attempt(&mut self, now: Instant, error: Option<Code>) {
        if self.slot.take().is_some() {
            self.end_attempt_but_keep_place(now, error);
        }
    }

    fn end_attempt_but_keep_place(&mut self, now: Instant, error: Option<Code>) {
        if let Some(attempt) = self.attempts.last_mut() {
            attempt.status = self.call.as_ref().and_then(|call| call.status).map(u16::from);
            attempt.ms = milliseconds(now.saturating_duration_since(self.attempt_began));
            attempt.error = error.map(|code| code.as_str().into());
        }
    }
}

impl Opening {
    fn receipt_if_interrupted(&mut self, request: &Request, permit: Option<&Permit>) -> Receipt {
        let (attribution, key) = (std::mem::take(&mut self.attribution), &self.caller.key);
        let Opening { id, started_at, .. } = *self;
        let (model, target) = (self.route_plan.asked(), self.route_plan.model_targets().open[0]);
        let mut receipt = Receipt {
            id,
            started_at: permit.map_or(started_at, |permit| permit.grant.counted_at),
            trace_id: attribution.trace_id.or_else(|| self.trace.as_ref()?.id()),
            tenant: key.tenant.clone(),
            key_id: key.id.clone(),
            end_user: attribution.end_user,
            session: attribution.session,
            tags: attribution.tags,
            model: model.config.name.clone(),
            served_model: model.config.name.clone(),
            upstream: model.upstreams[target].name().clone(),
            route: request.route.path().into(),
            stream: request.stream,
            outcome: Outcome::Interrupted,
            status: None,
            error: Some(Failure::new(Code::GatewayDied, None)),
            attempts: Vec::new(),
            tokens: Tokens::default(),
            latency: Latency {
                budget_wait_ms: Some(permit.map_or(0.0, |permit| milliseconds(permit.waited))),
                ..Latency::default()
            },
            speed: Default::default(),
            engine: Default::default(),
            price: model.config.targets[target].price,
            cost: None,
            flags: Vec::new(),
        };
        receipt.charge(Tokens::default());
        if self.lowered_cap.is_some() {
            receipt.raise(Flag::CapLowered);
        }
        if attribution.truncated {
            receipt.raise(Flag::AttributionTruncated);
        }
        receipt
    }
}

async fn read_to_end(mut body: UpstreamBody) -> UpstreamBody {
    let _ = tokio::time::timeout(BODY_END_TIMEOUT, body.collect(1024)).await;
    body
}
