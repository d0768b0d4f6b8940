//! `POST /v1/messages/count_tokens`. Nothing is generated, so it has no receipt, and counts against rates but not budgets.

use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, StatusCode};
use serde_json::json;
use tacho_core::api::dialect::COMPATIBLE;
use tacho_core::api::endpoint::Route;
use tacho_core::api::error::ApiError;
use tacho_core::api::headers;
use tacho_core::api::request::Request;
use tacho_core::api::rewrite::{Rewrite, RewriteOptions, RewriteTarget};
use tacho_core::api::translate::Destination;
use tacho_core::meter::id::RequestId;
use tacho_core::quota::{Purpose, QuotaRequest};
use tacho_core::routing::State;
use tacho_store::{Caller, wall_clock};

use super::admit::Admission;
use super::inspect::{label, with_presets};
use super::parse::parse;
use super::rebuild::translate_on_worker;
use super::{Body, ClientRequest, Response, authenticate};
use crate::app::{Gateway, Work};
use crate::upstream::Model;
use crate::{auth, response};

const TIMEOUT: Duration = Duration::from_secs(10);

const NO_EDITS: RewriteOptions = RewriteOptions {
    stream_blocking: false,
    include_usage: false,
    running_counts: false,
    forbid_storing: false,
};

pub(super) async fn serve(
    gateway: &Gateway,
    client: &mut ClientRequest,
) -> Result<Response, ApiError> {
    let caller = authenticate(gateway, Method::POST, client).await?;
    let body = client.read_body(gateway).await?;
    let setup = gateway.setup();
    let config = &setup.config;
    let max_depth = config.limits.json_depth;
    let request = parse(gateway, Route::CountTokens, &client.head.headers, body, max_depth).await?;
    let caller = auth::refresh(&gateway.store, &caller, None)?;
    let (_, model) = label(&setup, &caller, &request, client).await?;
    let request = with_presets(gateway, &model, request).await?;
    let head = &client.head;
    let now = wall_clock::now();
    let unbilled =
        || QuotaRequest::new(RequestId::new(now, rand::random()), now, Purpose::Unbilled);
    let admission =
        Admission { gateway, config, labels: &client.labels, body_bytes: request.body.len() };
    let (_slot, permit) = admission.enter(&caller, unbilled).await?;
    let response = count(gateway, &caller, &model, request, &head.headers, max_depth).await;
    if let Some(permit) = permit {
        permit.release().await;
    }
    response
}

async fn count(
    gateway: &Gateway,
    caller: &Caller,
    model: &Model,
    request: Request,
    client_headers: &HeaderMap,
    max_depth: u32,
) -> Result<Response, ApiError> {
    let eligible = auth::allowed_targets(caller, model)?;
    let up =
        eligible.iter().copied().find(|&target| model.upstreams[target].view().state == State::Up);
    let target = up.unwrap_or(eligible[0]);
    let upstream = &model.upstreams[target];
    let name = model.config.targets[target].upstream_model.clone();
    let upstream_route = model.route_at(target, Route::CountTokens);
    let dialect = upstream.known_dialect().unwrap_or(&COMPATIBLE).when_called_on(upstream_route);

    let to = Destination::new(Route::Chat, dialect, 1, max_depth);
    let is_native = upstream_route == Route::CountTokens;
    // `allow` applies to counting too, since the provider reads stored files and calls MCP servers to count.
    let is_allowed = !is_native
        || request.extras().all(|asked| asked.is_a_declared_tool() || upstream.allows(asked.0));
    let sent =
        if is_native { request } else { translate_on_worker(gateway, &request, to).await?.request };
    let (estimate, has_attachments) = (sent.estimated_input_tokens, sent.has_attachments());
    let work = Work::Scan(sent.body.len());
    let rewrite =
        move || Ok(Rewrite::new(&sent, &RewriteTarget::new(&name, dialect, NO_EDITS))?.body);
    let body = gateway.workers.run(work, rewrite).await?;
    let count = async {
        let _permit =
            gateway.token_counts.try_acquire().ok().filter(|_| up.is_some() && is_allowed)?;
        if is_native {
            upstream
                .count_messages(
                    headers::for_upstream(client_headers, &upstream.config.forward_headers, true),
                    body,
                )
                .await
        } else {
            // An engine's count of the rendered template omits images, so a request with attachments is estimated instead.
            upstream.count_chat(dialect.counter.filter(|_| !has_attachments)?, body).await
        }
    };
    let (tokens, basis) = match tokio::time::timeout(TIMEOUT, count).await.ok().flatten() {
        Some(tokens) => (tokens.into(), "exact"),
        None => (estimate, "estimated"),
    };
    let mut response = response::json(StatusCode::OK, &json!({"input_tokens": tokens}));
    response.headers_mut().insert(response::COUNT, HeaderValue::from_static(basis));
    Ok(response.map(Body::from))
}
