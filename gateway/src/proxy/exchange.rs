//! One admitted request, from the choice of an upstream to the end of its reply.

mod settle;

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};

use super::Gateway;
use super::attribution::Attribution;
use super::downstream::{self, Downstream};
use super::guard::Guard;
use super::link::link;
use super::quotas::Permit;
use super::relay::{Ending, Relay};
use super::response::Response;
use super::trouble::Trouble;
use super::watch::Watch;
use crate::meter::Meter;
use crate::meter::id::RequestId;
use crate::meter::receipt::{Attempt, Failure, Flag, Latency, Outcome, Receipt, Tokens};
use crate::meter::time::{Timestamp, milliseconds};
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::dialect::Dialect;
use crate::protocol::headers;
use crate::protocol::plan::{Plan, Unasked};
use crate::protocol::request::Request;
use crate::protocol::route::Route;
use crate::store::Key;
use crate::upstream::{Answer, AnswerBody, Choice, Connection, Load, Model, SendError};

/// How long the end of an HTTP body is awaited after `[DONE]`, so that its connection can serve again.
const BODY_END_PATIENCE: Duration = Duration::from_secs(1);

/// What is known of a request when it is admitted.
pub(super) struct Opening {
    pub id: RequestId,
    pub started: Instant,
    pub started_at: Timestamp,
    pub key: Arc<Key>,
    pub model: Arc<Model>,
    /// Positions in the model's targets that this caller may not use.
    pub barred: Vec<usize>,
    pub permit: Option<Permit>,
    pub is_cap_lowered: bool,
    pub attribution: Attribution,
}

pub(super) struct Exchange {
    // Fields drop in order, so after a panic the receipt exists before the client is told.
    guard: Guard,
    downstream: Downstream,
    watch: Watch,
    gateway: Arc<Gateway>,
    key: Arc<Key>,
    model: Arc<Model>,
    route: Route,
    started: Instant,
    /// A position in the model's targets.
    target: usize,
    /// Those that are barred, or have been tried.
    ruled_out: Vec<usize>,
    /// Under a budget: the cap of each generation, and the output that is held for all of them.
    cap: Option<u64>,
    held_output: Option<u64>,
    load: Option<Load>,
    attempts: Vec<Attempt>,
    attempt_began: Instant,
    /// How long the request was held while an upstream was asked what it is.
    queued: Duration,
    /// There is none until an upstream may have seen the request.
    call: Option<Call>,
}

struct Call {
    dialect: &'static Dialect,
    unasked: Unasked,
    meter: Meter,
    sent: Instant,
    status: Option<StatusCode>,
}

impl Exchange {
    /// Chooses an upstream and opens the request's account. The future is the client's response.
    pub fn open(
        gateway: Arc<Gateway>,
        mut opening: Opening,
        request: &Request,
    ) -> Result<(Box<Exchange>, impl Future<Output = Response> + use<>), ApiError> {
        let (started, key, model) = (opening.started, opening.key.clone(), opening.model.clone());
        let ruled_out = std::mem::take(&mut opening.barred);
        let choice = gateway.catalog.choose(&model, &ruled_out);
        let choice = choice
            .ok_or_else(|| ApiError::new(Code::ModelNotFound, "The model has no upstream."))?;
        let permit = opening.permit.take();
        let cap = permit.as_ref().and_then(|permit| permit.grant.cap);
        let receipt = opening.into_receipt_if_interrupted(request, &choice, permit.as_ref());
        let (outlet, inlet, stopper) = link();
        let reason =
            if model.config.targets.len() - ruled_out.len() == 1 { "only" } else { "least_loaded" };
        let mut exchange = Box::new(Exchange {
            downstream: Downstream::new(outlet, receipt.id),
            guard: Guard::open(gateway.clone(), receipt, started, stopper, permit),
            watch: Watch::new(
                choice.upstream.clone(),
                started,
                request.stream.then_some(gateway.timeouts.keep_alive),
            ),
            gateway,
            key,
            model,
            started,
            route: request.route,
            target: choice.target,
            ruled_out,
            cap,
            held_output: cap.map(|cap| cap.saturating_mul(request.generations())),
            load: None,
            attempts: Vec::with_capacity(1),
            attempt_began: started,
            queued: Duration::ZERO,
            call: None,
        });
        exchange.begin_attempt(choice, reason);
        Ok((exchange, downstream::reply(inlet)))
    }

    pub async fn run(mut self: Box<Self>, request: Box<Request>, client_headers: HeaderMap) {
        let streaming = request.stream;
        let answer = self.obtain_answer(&request, &client_headers).await;
        // No retry can need them now, and a stream may last for minutes.
        drop((request, client_headers));

        let (ending, body): (Result<Ending, Trouble>, _) = match (answer, &mut self.call) {
            (Ok(answer), Some(call)) => {
                call.status = Some(answer.status);
                self.downstream.headers = headers::for_client(&answer.headers);
                self.watch.upstream.redactor.headers(&mut self.downstream.headers);
                let Answer { status, mut body, .. } = { answer };
                let relay = Relay {
                    gateway: &self.gateway,
                    watch: &mut self.watch,
                    downstream: &mut self.downstream,
                    meter: &mut call.meter,
                    body: &mut body,
                    route: self.route,
                    dialect: call.dialect,
                    held_output: self.held_output,
                };
                let ending = relay.run(status, streaming.then_some(call.unasked)).await;
                // Otherwise the body is dropped here, which stops the engine before anything else is done.
                let is_worth_keeping = ending.is_ok() || body.has_ended();
                (ending, is_worth_keeping.then_some(body))
            }
            (Err(error), _) => (Err(error.into()), None),
            (Ok(_), None) => (
                Err(ApiError::new(Code::InternalError, "An answer came without a call.").into()),
                None,
            ),
        };
        let upstream = self.watch.upstream.clone();
        self.settle(ending).await;
        if let Some(body) = body {
            upstream.recycle(read_to_end(body).await);
        }
    }

    /// Tries the model's upstreams in turn, for as long as they cannot be connected to.
    async fn obtain_answer(
        &mut self,
        request: &Request,
        client_headers: &HeaderMap,
    ) -> Result<Answer, ApiError> {
        loop {
            match self.call_upstream(request, client_headers).await {
                Err(error)
                    if matches!(error.code, Code::UpstreamUnreachable | Code::ConnectTimeout) =>
                {
                    self.ruled_out.push(self.target);
                    let next =
                        self.gateway.catalog.choose(&self.model, &self.ruled_out).ok_or(error)?;
                    self.guard.reroute(next.upstream.name().clone());
                    self.begin_attempt(next, "failover");
                }
                other => return other,
            }
        }
    }

    async fn call_upstream(
        &mut self,
        request: &Request,
        client_headers: &HeaderMap,
    ) -> Result<Answer, ApiError> {
        let upstream = self.watch.upstream.clone();
        let dialect = match upstream.known_dialect() {
            Some(dialect) => dialect,
            None => {
                let waiting_since = Instant::now();
                let detected = self
                    .watch
                    .over(&mut self.downstream, Box::pin(upstream.detect_dialect()))
                    .await;
                self.queued += waiting_since.elapsed();
                detected??
            }
        };
        let upstream_model = self.model.config.targets[self.target].upstream_model.clone();
        let cap = self.cap;
        let plan = || Plan::new(request, &upstream_model, dialect, upstream.config.liberties, cap);

        let mut first_plan = Some(plan()?);
        let mut idle = upstream.idle_connection();
        loop {
            let is_reused = idle.is_some();
            let connection: Connection = match idle.take() {
                Some(connection) => connection,
                None => {
                    self.watch.over(&mut self.downstream, Box::pin(upstream.connect())).await??
                }
            };
            let Plan { body, unasked } = first_plan.take().map_or_else(plan, Ok)?;
            let mut headers = headers::for_upstream(client_headers, upstream.config.external);
            upstream.scope_cache(dialect, &self.key.tenant, &mut headers);
            let outgoing = upstream.request(request.route, headers, body);
            let send = async {
                let meter = Meter::new(request.into(), dialect);
                self.call =
                    Some(Call { dialect, unasked, meter, sent: Instant::now(), status: None });
                connection.send(outgoing).await
            };
            match self.watch.over(&mut self.downstream, send).await? {
                Ok(answer) => return Ok(answer),
                // The upstream closed an idle connection just as it was taken. Whether it saw the
                // request cannot be known, so the second try is on the receipt.
                Err(SendError { silent: true, .. }) if is_reused => {
                    self.begin_attempt(
                        Choice { target: self.target, upstream: upstream.clone() },
                        "stale_connection",
                    );
                }
                Err(SendError { is_not_http: true, .. }) => {
                    return Err(
                        upstream.error(Code::UpstreamInvalidResponse, "did not answer in HTTP")
                    );
                }
                Err(SendError { cause, .. }) => {
                    return Err(upstream
                        .error(Code::UpstreamStreamCut, format_args!("did not answer: {cause}")));
                }
            }
        }
    }

    fn begin_attempt(&mut self, Choice { target, upstream }: Choice, reason: &'static str) {
        let now = Instant::now();
        self.end_attempt(now);
        let in_flight = upstream.in_flight();
        self.attempts.push(Attempt {
            upstream: upstream.name().clone(),
            reason: reason.into(),
            in_flight,
            status: None,
            ms: 0.0,
        });
        (self.target, self.load, self.attempt_began, self.call) =
            (target, Some(upstream.take_load()), now, None);
        self.watch.turn_to(upstream, now);
    }

    fn end_attempt(&mut self, now: Instant) {
        self.load = None;
        if let Some(attempt) = self.attempts.last_mut() {
            attempt.status = self.call.as_ref().and_then(|call| call.status).map(u16::from);
            attempt.ms = milliseconds(now.saturating_duration_since(self.attempt_began));
        }
    }
}

impl Opening {
    fn into_receipt_if_interrupted(
        self,
        request: &Request,
        choice: &Choice,
        permit: Option<&Permit>,
    ) -> Receipt {
        let Opening { id, started_at, key, model, attribution, is_cap_lowered, .. } = self;
        let mut receipt = Receipt {
            id,
            started_at: permit.map_or(started_at, |permit| permit.grant.counted_at),
            trace_id: attribution.trace_id,
            tenant: key.tenant.clone(),
            key_id: key.id.clone(),
            end_user: attribution.end_user,
            session: attribution.session,
            tags: attribution.tags,
            model: model.config.name.clone(),
            served_model: model.config.name.clone(),
            upstream: choice.upstream.name().clone(),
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
            price: model.config.targets[choice.target].price,
            cost: None,
            flags: Vec::new(),
        };
        receipt.charge(Tokens::default());
        if is_cap_lowered {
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
