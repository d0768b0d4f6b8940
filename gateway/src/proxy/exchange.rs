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

use super::admission::wanted_cap;
use super::attribution::Attribution;
use super::downstream::{self, Downstream};
use super::guard::Guard;
use super::intake::Held;
use super::itinerary::Itinerary;
use super::link::link;
use super::quotas::Permit;
use super::relay::{Ending, Relay};
use super::response::{self, Response};
use super::trouble::Trouble;
use super::watch::{Watch, cancelled};
use super::{Gateway, Setup};
use crate::meter::Meter;
use crate::meter::id::RequestId;
use crate::meter::receipt::{Attempt, Failure, Flag, Latency, Outcome, Receipt, Tokens};
use crate::meter::time::{Timestamp, milliseconds};
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::counts::Usage;
use crate::protocol::dialect::Dialect;
use crate::protocol::fit_check::PromptFit;
use crate::protocol::headers;
use crate::protocol::plan::Unasked;
use crate::protocol::request::Request;
use crate::protocol::route::Route;
use crate::protocol::translate::Translation;
use crate::protocol::workarounds::{Sent, Shape};
use crate::store::{Caller, Key};
use crate::telemetry::Trace;
use crate::upstream::{Answer, AnswerBody, Lessons, Model, Slot};

/// How long the end of an HTTP body is awaited after `[DONE]`, so that its connection can serve again.
const BODY_END_PATIENCE: Duration = Duration::from_secs(1);

/// What is known of a request when it is admitted.
pub(super) struct Opening {
    pub id: RequestId,
    pub started: Instant,
    pub started_at: Timestamp,
    pub caller: Caller,
    pub itinerary: Itinerary,
    pub permit: Option<Permit>,
    pub lowered_cap: Option<u64>,
    pub attribution: Attribution,
    pub trace: Option<Box<Trace>>,
}

pub(super) struct Exchange {
    // Fields drop in order, so after a panic the receipt exists before the client is told.
    guard: Guard,
    downstream: Downstream,
    watch: Watch,
    id: RequestId,
    gateway: Arc<Gateway>,
    /// It keeps the settings that it began with.
    setup: Arc<Setup>,
    key: Arc<Key>,
    weight: u32,
    route: Route,
    started: Instant,
    itinerary: Itinerary,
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
    attempts: Vec<Attempt>,
    attempt_began: Instant,
    has_had_a_setback: bool,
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
    unasked: Unasked,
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
        let Opening { id, started, caller, itinerary, trace, .. } = opening;
        let (model, target) = (itinerary.asked().clone(), itinerary.leg().open[0]);
        let most_output = wanted_cap(request, &model).saturating_mul(request.generations());
        let (outlet, inlet, stopper) = link(gateway.memory.reservation());
        let keep_alive = request.stream.then_some(setup.config.timeouts.keep_alive);
        let exchange = Box::new(Exchange {
            downstream: Downstream::new(outlet, receipt.id, request.route.protocol()),
            guard: Guard::open(gateway.clone(), receipt, started, stopper, permit, trace),
            watch: Watch::new(model.upstreams[target].clone(), started, keep_alive),
            weight: caller.tenant.settings.weight.size() as u32,
            key: caller.key,
            id,
            gateway,
            setup,
            itinerary,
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
            has_had_a_setback: false,
            queued: Duration::ZERO,
            call: None,
        });
        (exchange, downstream::reply(inlet))
    }

    /// Tries again for as long as that may help, and the client has had no output.
    pub async fn run(mut self: Box<Self>, held: Box<Held>) {
        let (mut held, mut setback, mut is_resending) = (Some(held), None, false);
        let (ending, body) = loop {
            let Some(request) = &held else { unreachable!("it is kept until there is output") };
            if !is_resending && let Err(trouble) = self.go_on(request, setback.take()).await {
                break (Err(trouble), None);
            }
            let (ending, body) = match self.call_upstream(request).await {
                Ok(answer) => self.relay(answer, &mut held).await,
                Err(error) => (Err(error.into()), None),
            };
            let trouble = match ending.and_then(|ending| self.require_whole_prompt(ending)) {
                Ok(ending) => break (Ok(ending), body),
                // Whatever became of the reply afterwards, it was the client that ended it.
                Err(_) if self.watch.has_read_on() => {
                    break (Err(cancelled(Code::ClientDisconnected).into()), None);
                }
                Err(trouble) => trouble,
            };
            let is_awaited = held.is_some()
                && !self.downstream.has_client_left()
                && !self.downstream.is_past_return();
            is_resending = is_awaited && self.work_around(&trouble);
            if is_resending {
                body.into_iter().for_each(|body| self.watch.upstream.recycle(body));
                continue;
            }
            self.report(&trouble);
            let Some(trigger) = trouble.trigger().filter(|_| is_awaited) else {
                break (Err(trouble), body);
            };
            body.into_iter().for_each(|body| self.watch.upstream.recycle(body));
            setback = Some(self.set_back(trouble, trigger));
        };
        drop(held);
        let upstream = self.watch.upstream.clone();
        self.settle(ending).await;
        if let Some(body) = body {
            upstream.recycle(read_to_end(body).await);
        }
    }

    /// It gives the answer's body back if its connection may serve again.
    async fn relay(
        &mut self,
        answer: Answer,
        held: &mut Option<Box<Held>>,
    ) -> (Result<Ending, Trouble>, Option<AnswerBody>) {
        let (Some(call), Some(slot)) = (&mut self.call, &self.slot) else {
            let error = ApiError::new(Code::InternalError, "An answer came without a call.");
            return (Err(error.into()), None);
        };
        call.status = Some(answer.status);
        self.downstream.headers = headers::for_client(&answer.headers);
        self.watch.upstream.redactor.headers(&mut self.downstream.headers);
        if !call.ignored.is_empty() {
            self.downstream
                .headers
                .extend(call.ignored.join(",").parse().map(|it| (response::IGNORED, it)));
        }
        if !Arc::ptr_eq(&self.model, self.itinerary.asked()) {
            let name = HeaderValue::from_bytes(self.model.config.name.as_bytes());
            self.downstream.headers.extend(name.map(|name| (response::SERVED_MODEL, name)));
        }
        let header_usage =
            (!call.wire.generates()).then(|| Usage::of_headers(&answer.headers)).flatten();
        let Answer { status, mut body, .. } = { answer };
        let streaming = held.as_ref().is_some_and(|held| held.request.stream);
        let relay = Relay {
            gateway: &self.gateway,
            config: &self.setup.config,
            watch: &mut self.watch,
            downstream: &mut self.downstream,
            meter: &mut call.meter,
            body: &mut body,
            route: call.wire,
            dialect: call.dialect,
            header_usage,
            forces_one_tool: call.forces_one_tool,
            translation: call.translation.take(),
            held_output: self.held_output,
            until_output: held,
            slot,
        };
        let ending = relay.run(status, streaming.then_some(call.unasked)).await;
        // Otherwise the body is dropped here, which stops the engine before anything else is done.
        let is_worth_keeping = ending.is_ok() || body.has_ended();
        (ending, is_worth_keeping.then_some(body))
    }

    fn begin_attempt(&mut self, target: usize, slot: Slot, reason: &'static str) {
        let model = &self.itinerary.leg().model;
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
        self.attempts.push(Attempt {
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
        self.watch.turn_to(upstream, now);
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
        let (model, target) = (self.itinerary.asked(), self.itinerary.leg().open[0]);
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

async fn read_to_end(mut body: AnswerBody) -> AnswerBody {
    let _ = tokio::time::timeout(BODY_END_PATIENCE, body.collect(1024)).await;
    body
}
