//! Responses that continue: writes out what a request refers to, keeps its response, and serves `/v1/responses/{id}`.

use bytes::Bytes;
use http::{Method, StatusCode};
use serde_json::json;
use tacho_core::api::endpoint::Route;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::request::Request;
use tacho_core::api::responses::continuation::{self, Kept, Reference};
use tacho_store::Caller;

use super::attempt::Attempt;
use super::exchange::Exchange;
use super::rebuild::rebuild_on_worker;
use super::relay::LastBytes;
use super::{Body, Response};
use crate::app::{Gateway, LookupError, Owner, Work};
use crate::config::Config;
use crate::response;
use crate::upstream::Model;

/// What is needed of a request to keep its response.
pub(super) struct ToKeep {
    owner: Owner,
    input: Bytes,
}

/// A request of Responses with what it refers to in its `input`, and marked if its own response is to be kept.
pub(super) async fn resolve(
    gateway: &Gateway,
    config: &Config,
    caller: &Caller,
    model: &Model,
    mut request: Request,
) -> Result<Request, ApiError> {
    if request.continues_a_response() {
        let given = request.clone();
        let references = gateway
            .workers
            .run(Work::Scan(given.body.len()), move || continuation::references(&given))
            .await?;
        let owner = Owner::of(caller);
        let room = config.limits.request_body.saturating_sub(request.body.len());
        let found = match gateway.find_kept(&owner, &references, room).await {
            Ok(found) => found,
            Err(LookupError::TooLarge) => {
                let message =
                    "With what it refers to, the request is larger than limits.request_body.";
                return Err(ApiError::new(Code::RequestTooLarge, message));
            }
            // The upstream may have stored it, and then stores the next response too.
            Err(_) if (0..model.upstreams.len()).any(|target| model.may_have_stored(target)) => {
                return Ok(request);
            }
            Err(LookupError::Missing(missing)) => return Err(missing.not_found()),
        };
        let bytes = found.iter().map(Bytes::len).sum::<usize>() + request.body.len();
        let expand = move || {
            let found =
                owner.open_all(&references, &found).map_err(|missing| missing.not_found())?;
            continuation::expand(&request, &found)
        };
        request = rebuild_on_worker(gateway, bytes, expand).await?;
    }
    if config.responses.keep && request.asks_to_be_stored() {
        request.origin_mut().is_kept = true;
    }
    Ok(request)
}

impl ToKeep {
    pub fn of(request: &Request, caller: &Caller) -> Option<Box<ToKeep>> {
        request
            .origin()
            .is_kept
            .then(|| Box::new(ToKeep { owner: Owner::of(caller), input: request.input() }))
    }
}

impl Exchange {
    /// It must be kept before the client has its end, since the next turn may come at once.
    pub(super) async fn keep_response(&mut self, attempt: &Attempt, last_bytes: &LastBytes) {
        let Some(to_keep) = self.to_keep.take() else { return };
        let target = attempt.target();
        // A provider's own copy lasts longer, and has reasoning that it never sends. The next turn cannot use
        // a fallback's copy, since it goes to the model that was asked for.
        if !self.plan.is_on_fallback()
            && attempt.upstream_route == Route::Responses
            && attempt.dialect.hosted
            && target.model.may_have_stored(target.index)
        {
            return;
        }
        let (last_bytes, gateway) = (last_bytes.clone(), self.gateway.clone());
        let bytes = to_keep.input.len() + last_bytes.len();
        let keep = move || {
            let response = match last_bytes {
                LastBytes::Whole(json) => Some(json),
                LastBytes::Stream(events) => {
                    continuation::response_in_events(&events).map(Bytes::from)
                }
            };
            if let Some(response) = response {
                gateway.keep_response(&to_keep.owner, &to_keep.input, &response);
            }
            Ok(())
        };
        // A response that could not be kept is still served. The next turn is told that it is gone.
        let _ = self.gateway.workers.run(Work::Translation(bytes), keep).await;
    }
}

/// `GET` or `DELETE /v1/responses/{id}`.
pub(super) async fn serve(
    gateway: &Gateway,
    caller: &Caller,
    method: &Method,
    id: String,
) -> Result<Response, ApiError> {
    let owner = Owner::of(caller);
    let references = [Reference { kind: Kept::Response, id }];
    let sealed = gateway.find_kept(&owner, &references, usize::MAX).await.ok();
    let found = sealed.and_then(|sealed| owner.open_all(&references, &sealed).ok());
    let id = &references[0].id;
    let missing = || {
        let message = "No response with that id is kept for this key. One that a provider has stored is not fetched.";
        ApiError::new(Code::NotFound, message)
    };
    let json = found.and_then(|mut found| found.pop()).ok_or_else(missing)?;
    if method == Method::DELETE {
        gateway.forget_response(&owner, &json).await;
        let deleted = json!({"id": id, "object": "response", "deleted": true});
        return Ok(response::json(StatusCode::OK, &deleted).map(Body::from));
    }
    let mut reservation = gateway.memory.reservation();
    reservation.resize(json.len())?;
    Ok(response::json_bytes(StatusCode::OK, reservation.attach(json)).map(Body::from))
}
