//! Asks an upstream for one token, to learn what it reports. This is `tacho check --probe`.

use std::time::Duration;

use serde_json::{Value, json};
use tacho_core::api::dialect::Dialect;
use tacho_core::api::endpoint::Route;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::reply::Reply;
use tacho_core::meter::Clock;
use tacho_core::meter::receipt::Flag;

use super::Upstream;
use super::own_call::OwnCall;
use crate::clock;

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
    let _lease = upstream.load_model().await?;
    let chat = |cap| upstream.chat_of(dialect, model, "Say a word.", cap);
    let (route, body) = chat(1);
    let mut result = call(upstream, dialect, route, body).await;
    // A running count shows only beside text.
    if dialect.running_count.is_some() && result.as_ref().is_ok_and(|findings| !findings.has_output)
    {
        let (route, mut body) = chat(TOKENS_TO_SEE_TEXT);
        body["temperature"] = 0.into();
        result = call(upstream, dialect, route, body).await;
    }
    let documents = if dialect.reranks_texts { "texts" } else { "documents" };
    let others = [
        (Route::Embeddings, json!({"model": model, "input": "word"})),
        (Route::Rerank, json!({"model": model, "query": "word", documents: ["word"]})),
        (Route::Completions, json!({"model": model, "prompt": "A word:", "max_tokens": 1})),
    ];
    for (route, body) in others {
        if result.as_ref().is_err_and(|error| error.code == Code::UpstreamError) {
            result = call(upstream, dialect, route, body).await.or(result);
        }
    }
    // Asked last, because Ollama and llama.cpp's router know it only once the model is loaded.
    upstream.discover(Duration::ZERO).await;
    Ok(Findings { context_window: upstream.context_of(model), ..result? })
}

async fn call(
    upstream: &Upstream,
    dialect: &'static Dialect,
    route: Route,
    body: Value,
) -> Result<Findings, ApiError> {
    let mut call = OwnCall::new(upstream, dialect, route, &body)?;
    let mut findings = Findings { route: route.path(), ..Findings::default() };
    let notice = |reply: &Reply<'_>, is_chunk: bool| {
        findings.has_output |= reply.has_output();
        findings.usage |= reply.usage.is_some();
        findings.timings |= reply.timings.is_some() || reply.times != Default::default();
        findings.running_count |= is_chunk
            && dialect.running_count.is_some()
            && reply.has_output()
            && (reply.usage.is_some() || reply.timings.is_some());
    };
    let started = clock::now();
    let limit = upstream.config.timeouts.first_token;
    tokio::time::timeout(limit, call.run(upstream.connect().await?, notice)).await.map_err(
        |_| upstream.error(Code::FirstTokenTimeout, format_args!("gave no token within {limit:?}")),
    )??;
    let reading = call.meter.complete(Clock { started, sent: started, ended: clock::now() });
    findings.valid_count = reading.is_some();
    findings.cached_count = route.generates()
        && reading.is_some_and(|reading| !reading.flags.contains(&Flag::CachedUnknown));
    Ok(findings)
}
