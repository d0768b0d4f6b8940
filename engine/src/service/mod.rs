//! The engine as a service: OpenAI's routes, for whatever serves HTTP.

mod chat;
mod counts;
mod embeddings;
mod error;
mod fields;
mod generation;
mod messages;
mod options;
mod pending;
mod places;
mod prompts;
mod reply;
mod submit;
mod tools;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, Method, Request, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited, StreamBody};
use serde_json::json;
use tacho_kernels::PAGE_TOKENS;

use self::error::{Refusal, Result};
use self::places::{Places, Reservation};
use self::reply::Reply;
use crate::checkpoint::Defaults;
use crate::load::{Loaded, load};
use crate::place::Placed;
use crate::schedule::{
    EngineFailure, EngineMetrics, InputBatcher, InputJob, Runner, Scheduler, Sequence, TenantId,
};
use crate::text::{Grammars, Templates, Vocabulary};
use crate::{LoadError, Metrics, Pooling, Settings, Summary, Task};

/// Requests share cached prefixes only if this header is the same in both. A gateway names the tenant in it.
pub const CACHE_SCOPE: HeaderName = HeaderName::from_static("x-tacho-cache-scope");

/// The engine is shared equally between the tenants that this header names. Without it, [`CACHE_SCOPE`] names them.
pub const TENANT: HeaderName = HeaderName::from_static("x-tacho-tenant");

/// The `owned_by` of its model, by which a gateway knows it.
pub const OWNER: &str = "tacho-engine";

const MAX_BODY_BYTES: usize = 16 << 20;

/// The routes that some model serves.
const POSTED: [&str; 5] = [
    "/v1/chat/completions",
    "/v1/chat/completions/input_tokens",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
];

type Response = http::Response<UnsyncBoxBody<Bytes, Infallible>>;
type AnyError = Box<dyn std::error::Error + Send + Sync>;

pub struct Engine {
    pub summary: Summary,
    /// The `engine` label of its metrics.
    pub number: u64,
    vocabulary: Arc<Vocabulary>,
    templates: Templates,
    grammars: Grammars,
    defaults: Defaults,
    worker: Worker,
    places: Arc<Places>,
    max_unread: usize,
    metrics: Arc<Metrics>,
    meters: Arc<EngineMetrics>,
}

enum Worker {
    Sequences(Runner<Vec<Sequence>>),
    Inputs(Runner<InputJob>),
}

impl Engine {
    /// Blocks until the model is downloaded and loaded.
    pub fn start(
        settings: &Settings,
        metrics: &Arc<Metrics>,
    ) -> std::result::Result<Arc<Engine>, LoadError> {
        Engine::with_model(load(settings)?, settings, metrics)
    }

    fn with_model(
        Loaded { placed: Placed { model, capacity, summary }, vocabulary, templates, defaults }: Loaded,
        settings: &Settings,
        metrics: &Arc<Metrics>,
    ) -> std::result::Result<Arc<Engine>, LoadError> {
        let (number, meters) = metrics.add_engine(&summary, settings.draft_tokens);
        meters.cache_expiry.set(settings.cache_expiry.as_secs_f64());
        let vocabulary = Arc::new(vocabulary);
        let meters = Arc::new(meters);
        let pooling = match summary.task {
            Task::Generate => None,
            Task::Embed(pooling) => Some(pooling),
            Task::Rerank { .. } => Some(Pooling::First),
        };
        let worker = match pooling {
            None => {
                let scheduler =
                    Scheduler::new(settings, capacity, vocabulary.clone(), meters.clone());
                Runner::start(scheduler, model, meters.clone()).map(Worker::Sequences)
            }
            Some(pooling) => {
                let batcher = InputBatcher::new(pooling, capacity, meters.clone());
                Runner::start(batcher, model, meters.clone()).map(Worker::Inputs)
            }
        };
        let queue_capacity =
            usize::from(settings.max_sequences.get()) + usize::from(settings.queue);
        Ok(Arc::new(Engine {
            summary,
            number,
            grammars: Grammars::new(vocabulary.clone()),
            vocabulary,
            templates,
            defaults,
            worker: worker
                .map_err(|cause| LoadError(format!("no thread can be started: {cause}")))?,
            places: Places::new(queue_capacity),
            max_unread: settings.max_unread.get() as usize,
            metrics: metrics.clone(),
            meters,
        }))
    }

    /// Why it can serve no more, until its process starts again.
    pub fn failure(&self) -> Option<&str> {
        self.worker.failure().map(EngineFailure::cause)
    }

    /// Its entry in `/v1/models`.
    pub fn entry(&self) -> serde_json::Value {
        model_entry(&self.summary.name, self.summary.task, Some(self.summary.context))
    }

    /// The most of the machine's memory that its caches are still to take. Pages that hold nothing count in it,
    /// though they may have been used before.
    pub fn untouched_bytes(&self) -> u64 {
        let Summary { cache_bytes, kv_tokens, is_dedicated, .. } = self.summary;
        let cached = self.meters.cached_pages.get() as f64 * PAGE_TOKENS as f64 / kv_tokens as f64;
        let empty = 1.0 - self.meters.usage.get() - cached;
        if is_dedicated { 0 } else { (cache_bytes as f64 * empty) as u64 }
    }

    /// Blocks until its threads have ended and its memory is free. Dropping it does the same without the wait.
    pub fn stop(self) {
        match self.worker {
            Worker::Sequences(runner) => runner.stop(),
            Worker::Inputs(runner) => runner.stop(),
        }
    }

    fn require_health(&self) -> Result<()> {
        let Some(failure) = self.worker.failure() else { return Ok(()) };
        let code = match failure {
            EngineFailure::Device(_) => "device_failed",
            EngineFailure::Internal(_) => "engine_failed",
        };
        let message = format!("The engine must be restarted: {}.", failure.cause());
        Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, code, message))
    }

    /// Answers a request. It needs a Tokio runtime. Dropping the future, or the response, ends the request's work.
    pub async fn handle<B: http_body::Body<Error: Into<AnyError>>>(
        self: Arc<Self>,
        request: Request<B>,
    ) -> Response {
        self.route(request).await.unwrap_or_else(|refusal| {
            let mut response = whole("application/json", refusal.to_json().to_string());
            *response.status_mut() = refusal.status;
            if refusal.status == StatusCode::TOO_MANY_REQUESTS {
                response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
            }
            response
        })
    }

    async fn route<B: http_body::Body<Error: Into<AnyError>>>(
        self: Arc<Self>,
        request: Request<B>,
    ) -> Result<Response> {
        let Summary { name, task, .. } = &self.summary;
        let (_, routes) = abilities(*task);
        let model = || self.entry();
        let json = |value: serde_json::Value| Ok(whole("application/json", value.to_string()));
        let method = request.method().clone();
        let takes = |methods: &[Method]| {
            if methods.contains(&method) {
                Ok(())
            } else {
                Err(Refusal::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "method_not_allowed",
                    "This route does not take that method.",
                ))
            }
        };
        let post = || takes(&[Method::POST]);
        let read = || takes(&[Method::GET, Method::HEAD]);
        let is_own = |id: &str| id.replace("%2F", "/") == *name;
        match request.uri().path() {
            path if POSTED.contains(&path)
                && !routes.iter().any(|route| path.starts_with(route)) =>
            {
                post()?;
                let problem = format!(
                    "cannot serve this route, since {name} is for {}",
                    routes.join(" and ")
                );
                Err(Refusal::unsupported("model", problem))
            }
            path @ ("/v1/embeddings" | "/v1/rerank") => {
                post().and(self.require_health())?;
                let submit = if path == "/v1/rerank" {
                    Engine::submit_ranking
                } else {
                    Engine::submit_embeddings
                };
                let submitted =
                    self.clone().prepare(request, move |engine, _, body, (place, _)| {
                        submit(engine, body, place)
                    });
                Ok(whole("application/json", submitted.await?.reply(self.clone()).await?))
            }
            path @ ("/v1/chat/completions" | "/v1/completions") => {
                let is_chat = post().map(|()| path.contains("chat"))?;
                self.generate(request, is_chat).await
            }
            "/v1/chat/completions/input_tokens" => {
                post()?;
                let count = self.clone().prepare(request, |engine, _, body, _| engine.count(body));
                json(json!({"input_tokens": count.await?}))
            }
            "/v1/models" => read().and(json(json!({"object": "list", "data": [model()]}))),
            path if path.strip_prefix("/v1/models/").is_some_and(is_own) => {
                read().and(json(model()))
            }
            "/health" => read().and(self.require_health()).and(json(json!({"status": "ok"}))),
            "/metrics" => read().map(|()| whole(Metrics::CONTENT_TYPE, self.metrics.render())),
            _ => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "not_found",
                format!("This engine has no such route. It serves {}.", routes.join(" and ")),
            )),
        }
    }

    async fn generate<B: http_body::Body<Error: Into<AnyError>>>(
        self: Arc<Self>,
        request: Request<B>,
        is_chat: bool,
    ) -> Result<Response> {
        self.require_health()?;
        let submit = move |engine: &Engine, scope: &[u8], body: &[u8], arrival| {
            engine.submit(body, is_chat, scope, arrival)
        };
        let (generation, stream) = self.clone().prepare(request, submit).await?;
        let reply = Reply::new(self, generation, is_chat);
        let Some(options) = stream else {
            return Ok(whole("application/json", reply.whole().await?));
        };
        let mut response =
            typed("text/event-stream", StreamBody::new(reply.stream(options)).boxed_unsync());
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        Ok(response)
    }

    /// Reads the body, and gives it to `work` on a thread that may block, after the cache's scope.
    async fn prepare<B: http_body::Body<Error: Into<AnyError>>, T: Send + 'static>(
        self: Arc<Self>,
        request: Request<B>,
        work: impl FnOnce(&Engine, &[u8], &[u8], (Reservation, Instant)) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (head, body) = request.into_parts();
        let tenant = head.headers.get(TENANT).or(head.headers.get(CACHE_SCOPE));
        let tenant = TenantId::named(tenant.map(HeaderValue::as_bytes).unwrap_or_default());
        // Taken before the body is read, so that bodies in memory are bounded too.
        let place = self.reserve_places(tenant, 1)?;
        let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(|error| {
            if error.is::<LengthLimitError>() {
                Refusal::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "request_too_large",
                    "The request body is over 16 MiB.",
                )
            } else {
                Refusal::new(
                    StatusCode::BAD_REQUEST,
                    "incomplete_body",
                    "The request body was cut short.",
                )
            }
        });
        let body = body?.to_bytes();
        let arrived = Instant::now();

        let permits = place.wait_to_prepare().await;
        let prepared = tokio::task::spawn_blocking(move || {
            let _permits = permits;
            let scope = head.headers.get(CACHE_SCOPE).map(HeaderValue::as_bytes);
            work(&self, scope.unwrap_or_default(), &body, (place, arrived))
        });
        prepared.await.map_err(|_| Refusal::internal("the request could not be prepared"))?
    }
}

impl Worker {
    fn failure(&self) -> Option<&EngineFailure> {
        match self {
            Worker::Sequences(runner) => runner.failure(),
            Worker::Inputs(runner) => runner.failure(),
        }
    }
}

pub(crate) fn model_entry(name: &str, task: Task, context: Option<usize>) -> serde_json::Value {
    let (capabilities, _) = abilities(task);
    json!({"id": name, "object": "model", "created": 0, "owned_by": OWNER, "max_model_len": context, "capabilities": capabilities})
}

/// What `/v1/models` says that a model can do, and the routes that it serves.
fn abilities(task: Task) -> (&'static [&'static str], &'static [&'static str]) {
    match task {
        Task::Generate => (&["chat", "tools"], &["/v1/chat/completions", "/v1/completions"]),
        Task::Embed(_) => (&["embeddings"], &["/v1/embeddings"]),
        Task::Rerank { .. } => (&["rerank"], &["/v1/rerank"]),
    }
}

fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    typed(content_type, Full::new(body.into()).boxed_unsync())
}

fn typed(content_type: &'static str, body: UnsyncBoxBody<Bytes, Infallible>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn random_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}

#[cfg(test)]
mod tests;
