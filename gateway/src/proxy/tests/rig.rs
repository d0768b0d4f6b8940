//! A gateway with a real store, whose upstreams `a` and `b` follow scripts.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tacho_store::{Actor, Caller, KeySettings, Store, TenantSettings};
use tempfile::TempDir;
use tokio::io::DuplexStream;
use tokio::time::{Instant, sleep};

use crate::app::{Gateway, Setup};
use crate::config::Config;
use crate::net::Connector;
use crate::proxy::{self, ClientRequest, Response};
use crate::telemetry::Telemetry;
use crate::upstream::ModelRegistry;

pub const HOUR_MS: u64 = 3_600_000;

pub struct Rig {
    pub gateway: Arc<Gateway>,
    pub a: Arc<Scripted>,
    pub b: Arc<Scripted>,
    key: String,
    caller: Caller,
    _data_dir: TempDir,
}

/// An upstream that gives each call the next of its replies.
#[derive(Default)]
pub struct Scripted {
    replies: Mutex<VecDeque<Reply>>,
    pub refuses_connections: AtomicBool,
    calls: Mutex<Vec<Instant>>,
    open_connections: AtomicUsize,
}

#[derive(Clone)]
pub struct Reply {
    status: u16,
    retry_after: Option<u64>,
    /// Each piece of the body, with the milliseconds before it.
    pieces: Vec<(u64, String)>,
}

/// What the client saw.
pub struct Seen {
    pub status: u16,
    pub body: String,
    pub after_ms: u64,
    pub receipt: Value,
}

impl Reply {
    pub fn error(status: u16) -> Reply {
        Reply {
            status,
            retry_after: None,
            pieces: vec![(0, json!({"error": {"message": "no"}}).to_string())],
        }
    }

    pub fn retry_after(self, seconds: u64) -> Reply {
        Reply { retry_after: Some(seconds), ..self }
    }

    /// A stream with a token after each of these gaps. It ends there unless it is given an ending.
    pub fn tokens(gaps_ms: &[u64]) -> Reply {
        let token = json!({"choices": [{"index": 0, "delta": {"content": "word "}}]});
        gaps_ms
            .iter()
            .fold(Reply { status: 200, retry_after: None, pieces: Vec::new() }, |reply, &gap| {
                reply.event(gap, &token)
            })
    }

    /// A whole stream with these gaps, and an input of 5 tokens.
    pub fn complete(gaps_ms: &[u64]) -> Reply {
        let usage = json!({"prompt_tokens": 5, "completion_tokens": gaps_ms.len()});
        Reply::tokens(gaps_ms)
            .finish()
            .event(0, json!({"choices": [], "usage": usage}))
            .event(0, "[DONE]")
    }

    pub fn finish(self) -> Reply {
        self.event(0, json!({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}))
    }

    pub fn event(mut self, after_ms: u64, data: impl std::fmt::Display) -> Reply {
        self.pieces.push((after_ms, format!("data: {data}\n\n")));
        self
    }
}

impl Scripted {
    pub fn replies(&self, replies: impl IntoIterator<Item = Reply>) {
        self.replies.lock().extend(replies);
    }

    pub fn call_count(&self) -> usize {
        self.calls.lock().len()
    }

    /// The milliseconds from each call to the next.
    pub fn gaps_ms(&self) -> Vec<u64> {
        self.calls.lock().windows(2).map(|pair| (pair[1] - pair[0]).as_millis() as u64).collect()
    }

    pub fn open_connections(&self) -> usize {
        self.open_connections.load(Ordering::Relaxed)
    }

    fn accept(self: &Arc<Self>) -> io::Result<DuplexStream> {
        if self.refuses_connections.load(Ordering::Relaxed) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        let upstream = self.clone();
        self.open_connections.fetch_add(1, Ordering::Relaxed);
        tokio::spawn(async move {
            let service = service_fn(|request| upstream.answer(request));
            let _ = http1::Builder::new().serve_connection(TokioIo::new(theirs), service).await;
            upstream.open_connections.fetch_sub(1, Ordering::Relaxed);
        });
        Ok(ours)
    }

    async fn answer(
        &self,
        request: http::Request<Incoming>,
    ) -> http::Result<http::Response<crate::net::RequestBody>> {
        if request.method() == http::Method::GET {
            return http::Response::builder().body(Bytes::from("{}").into());
        }
        request.into_body().collect().await.unwrap();
        self.calls.lock().push(Instant::now());
        let reply = self.replies.lock().pop_front().expect("the script has a reply left");
        let frames = stream::iter(reply.pieces).then(async |(after_ms, piece)| {
            if after_ms > 0 {
                sleep(Duration::from_millis(after_ms)).await;
            }
            io::Result::Ok(Frame::data(Bytes::from(piece)))
        });
        let mut response = http::Response::builder().status(reply.status);
        if let Some(seconds) = reply.retry_after {
            response = response.header("retry-after", seconds);
        }
        response.body(crate::net::RequestBody::stream(StreamBody::new(frames)))
    }
}

impl Rig {
    /// The model `one` is on `a`, `both` on `a` and then `b`, and `backed` on `a` with a fallback to `b`.
    pub async fn new(settings: &str) -> Rig {
        Rig::with_limits(settings, json!({})).await
    }

    /// `settings` may add keys to the table of `a`, and then tables of its own. The test's clock must be paused.
    pub async fn with_limits(settings: &str, limits: Value) -> Rig {
        let file = format!(
            r#"
            models = [
                {{ name = "one", upstreams = ["a"] }},
                {{ name = "both", upstreams = ["a", "b"] }},
                {{ name = "backed", upstreams = ["a"], fallbacks = ["spare"], fallback_on = ["timeout", "queue_full"] }},
                {{ name = "spare", upstreams = ["b"] }},
            ]
            [[upstreams]]
            name = "b"
            url = "http://127.0.0.2:9"
            kind = "vllm"
            [[upstreams]]
            name = "a"
            url = "http://127.0.0.1:9"
            kind = "vllm"
            {settings}"#
        );
        let config = Config::parse(file.as_bytes(), &|_| None).unwrap();
        let (a, b) = (Arc::<Scripted>::default(), Arc::<Scripted>::default());
        let registry = ModelRegistry::with_connectors(&config, None, &|upstream| {
            let scripted = if &*upstream.name == "a" { a.clone() } else { b.clone() };
            Ok(Connector::in_memory(upstream.endpoint.origin(), move || scripted.accept()))
        });
        let data_dir = tempfile::tempdir().unwrap();
        let store = Store::open(data_dir.path(), &config.for_store().unwrap()).unwrap();
        let actor = || Actor::named("test");
        let tenant = TenantSettings {
            limits: serde_json::from_value(limits).unwrap(),
            ..Default::default()
        };
        store.directory.create_tenant(actor(), "team".into(), tenant).await.unwrap();
        let key =
            store.directory.create_key(actor(), "team".into(), KeySettings::default(), None).await;
        let key = key.unwrap().secret.unwrap();
        let caller = store.directory.identify(key.as_bytes()).unwrap();
        let telemetry = Telemetry::start(&config).unwrap();
        let setup = Setup::new(config, registry.unwrap());
        let gateway = Arc::new(Gateway::new(
            setup,
            data_dir.path(),
            store,
            None,
            telemetry,
            tokio::sync::mpsc::channel(1).0,
        ));
        let rig = Rig { gateway, a, b, key, caller, _data_dir: data_dir };
        // Loads what has been spent, so that no request waits for the ledger's thread.
        rig.budget().await;
        rig
    }

    /// The response to a request for at most 100 tokens, once it has its status.
    pub async fn send(&self, model: &str, stream: bool) -> Response {
        let body = json!({"model": model, "messages": [{"role": "user", "content": "Hi"}], "stream": stream, "max_tokens": 100});
        let request = http::Request::post("/v1/chat/completions")
            .header("authorization", format!("Bearer {}", self.key));
        let mut client =
            ClientRequest::already_read(request.body(body.to_string().into()).unwrap());
        match proxy::serve(&self.gateway, &mut client).await {
            Ok(response) => response,
            Err(error) => proxy::refuse(&self.gateway, client, &error),
        }
    }

    pub async fn ask(&self, model: &str, stream: bool) -> Seen {
        let started = Instant::now();
        let (head, body) = self.send(model, stream).await.into_parts();
        let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        let after_ms = started.elapsed().as_millis() as u64;
        Seen {
            status: head.status.as_u16(),
            body,
            after_ms,
            receipt: self.receipt(&head.headers).await,
        }
    }

    /// Null for a request that has none.
    pub async fn receipt(&self, headers: &http::HeaderMap) -> Value {
        let id = headers["x-tacho-request-id"].to_str().unwrap();
        json!(self.in_real_time(self.gateway.receipt(id)).await.unwrap())
    }

    /// The status of the tenant's first budget.
    pub async fn budget(&self) -> Value {
        let tenant = &self.caller.holder(tacho_core::quota::Scope::tenant());
        json!(self.in_real_time(self.gateway.limiter.quota_status(tenant)).await.unwrap())["budgets"][0].clone()
    }

    /// A paused clock leaps to the next timer whenever the runtime is idle, as it is while it waits for the store's
    /// threads. A blocking task that is still running holds the clock still.
    async fn in_real_time<T>(&self, work: impl Future<Output = T>) -> T {
        let (_hold, released) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv());
        work.await
    }
}

impl Seen {
    /// Each attempt as `upstream reason error`.
    pub fn attempts(&self) -> Vec<String> {
        let words = |attempt: &Value| {
            ["upstream", "reason", "error"]
                .map(|key| attempt[key].as_str().unwrap_or("ok"))
                .join(" ")
        };
        self.receipt["attempts"].as_array().unwrap().iter().map(words).collect()
    }

    pub fn error_code(&self) -> &Value {
        &self.receipt["error"]["code"]
    }
}
