//! Asks an upstream for one token, to learn what it reports. This is `tacho check --probe`.

use std::time::Instant;

use bytes::Bytes;
use http::HeaderMap;
use serde_json::{Value, json};

use super::Upstream;
use crate::meter::receipt::Flag;
use crate::meter::{Clock, Meter};
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::dialect::{ContextSource, Dialect};
use crate::protocol::fault::Fault;
use crate::protocol::plan::Plan;
use crate::protocol::reader::Reader;
use crate::protocol::request::Request;
use crate::protocol::route::Route;
use crate::protocol::sse::Framer;

const MAX_REPLY_BYTES: usize = 4 << 20;

/// A first token may have no text, as `<think>` has none. So many get past those.
const TOKENS_TO_SEE_TEXT: u32 = 16;

/// What one call showed.
#[derive(Debug, Default)]
pub struct Findings {
    pub route: &'static str,
    pub context_window: Option<u64>,
    pub usage: bool,
    pub timings: bool,
    pub cached_count: bool,
    pub running_count: bool,
    has_output: bool,
    /// Whether the reply would have passed, and not been rejected.
    pub valid_count: bool,
}

/// Tries chat first, then the routes of models that do not chat.
pub async fn probe(
    upstream: &Upstream,
    dialect: &'static Dialect,
    model: &str,
) -> Result<Findings, ApiError> {
    let messages = json!([{"role": "user", "content": "Say a word."}]);
    let route = upstream.wire_for(Route::Chat);
    let cap: &str = if route == Route::Chat { dialect.chat_caps[0].into() } else { "max_tokens" };
    let chat = |mut body: Value| {
        (body["model"], body["messages"]) = (model.into(), messages.clone());
        call(upstream, dialect, route, body)
    };
    let mut result = chat(json!({cap: 1})).await;
    // A running count shows only beside text.
    if dialect.running_count.is_some() && result.as_ref().is_ok_and(|it| !it.has_output) {
        result = chat(json!({cap: TOKENS_TO_SEE_TEXT, "temperature": 0})).await;
    }
    let others = [
        (Route::Embeddings, json!({"model": model, "input": "word"})),
        (Route::Rerank, json!({"model": model, "query": "word", "documents": ["word"]})),
        (Route::Completions, json!({"model": model, "prompt": "A word:", "max_tokens": 1})),
    ];
    for (route, body) in others {
        if result.as_ref().is_err_and(|error| error.code == Code::UpstreamError) {
            result = call(upstream, dialect, route, body).await.or(result);
        }
    }
    // Asked last, because Ollama knows it only once the model is loaded.
    Ok(Findings { context_window: context_window(upstream, dialect, model).await, ..result? })
}

async fn call(
    upstream: &Upstream,
    dialect: &'static Dialect,
    route: Route,
    body: Value,
) -> Result<Findings, ApiError> {
    let request = Request::inspect(route, Bytes::from(body.to_string()), 8)?;
    let plan = Plan::new(&request, &request.model, dialect, upstream.config.liberties, None)?;
    let started = Instant::now();
    let limit = upstream.config.timeouts.first_token;
    let reply = tokio::time::timeout(limit, fetch(upstream, route, plan.body)).await;
    let reply = reply.map_err(|_| {
        upstream.error(Code::FirstTokenTimeout, format_args!("gave no token within {limit:?}"))
    })??;

    let mut meter = Meter::new((&request).into(), dialect.on(route));
    let mut reader = Reader::new(route.protocol());
    let mut findings = Findings { route: route.path(), ..Findings::default() };
    for (json, is_chunk) in documents(&reply) {
        let Ok(reply) = reader.event(&json) else { continue };
        if reply.error.is_some() {
            return Err(failure(upstream, "an error", &json));
        }
        findings.has_output |= reply.has_output();
        findings.usage |= reply.usage.is_some();
        findings.timings |= reply.timings.is_some() || reply.times != Default::default();
        findings.running_count |= is_chunk
            && dialect.running_count.is_some()
            && reply.has_output()
            && (reply.usage.is_some() || reply.timings.is_some());
        if is_chunk {
            meter.observe_chunk(&reply, Instant::now())
        } else {
            meter.observe_whole(&reply)
        }
    }
    let reading = meter.complete(Clock { started, sent: started, ended: Instant::now() });
    findings.valid_count = reading.is_some();
    findings.cached_count = route.generates()
        && reading.is_some_and(|reading| !reading.flags.contains(&Flag::CachedUnknown));
    Ok(findings)
}

async fn fetch(upstream: &Upstream, route: Route, body: Vec<Bytes>) -> Result<Vec<u8>, ApiError> {
    let sent =
        upstream.connect().await?.send(upstream.request(route, HeaderMap::new(), body)).await;
    let mut answer = sent.map_err(|error| {
        upstream.error(Code::UpstreamStreamCut, format_args!("did not answer: {}", error.cause))
    })?;
    let reply = answer
        .body
        .collect(MAX_REPLY_BYTES)
        .await
        .map_err(|error| upstream.error(Code::UpstreamStreamCut, error))?;
    if answer.status.is_success() {
        Ok(reply)
    } else {
        Err(failure(upstream, answer.status.as_str(), &reply))
    }
}

pub(super) fn failure(upstream: &Upstream, answer: &str, body: &[u8]) -> ApiError {
    let message =
        Fault::read(&upstream.redactor.body(body)).message.map(|message| format!(": {message}"));
    upstream.error(
        Code::UpstreamError,
        format_args!("answered {answer}{}", message.unwrap_or_default()),
    )
}

/// The JSON documents in a reply, each with whether it is a chunk of a stream.
fn documents(reply: &[u8]) -> Vec<(Vec<u8>, bool)> {
    if reply.trim_ascii_start().starts_with(b"{") {
        return vec![(reply.to_vec(), false)];
    }
    let mut framer = Framer::new(MAX_REPLY_BYTES);
    framer.push(reply);
    framer.push(b"\n\n");
    let mut chunks = Vec::new();
    while let Ok(Some(frame)) = framer.next_frame() {
        chunks.extend(frame.data().map(|data| (data.into_owned(), true)));
    }
    chunks
}

async fn context_window(upstream: &Upstream, dialect: &Dialect, model: &str) -> Option<u64> {
    match dialect.context_source {
        ContextSource::ModelList | ContextSource::Props => upstream.context_of(model),
        ContextSource::LoadedModels => {
            let loaded = upstream.fetch_native("/api/ps").await?;
            let is_model = |entry: &&Value| {
                entry["name"] == model || entry["name"] == format!("{model}:latest")
            };
            loaded["models"].as_array()?.iter().find(is_model)?["context_length"].as_u64()
        }
    }
}
