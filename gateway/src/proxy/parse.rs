//! Reads a request's body, whatever its form, as the one kind of request that the rest of the path takes.

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use tacho_core::api::capability::Capability;
use tacho_core::api::endpoint::{BodyKind, Route};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::request::Request;
use tacho_core::api::{adapt, form};
use tacho_core::wire::json::{Fields, quoted};
use tacho_store::Caller;

use super::rebuild::{rebuild, rebuild_on_worker};
use crate::app::{Gateway, Work};
use crate::auth;
use crate::upstream::ModelRegistry;

pub(super) async fn parse(
    gateway: &Gateway,
    route: Route,
    headers: &HeaderMap,
    body: Bytes,
    max_depth: u32,
) -> Result<Request, ApiError> {
    let bytes = body.len();
    let content_type =
        || headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    match route.endpoint().body {
        // OpenAI takes the images to edit in JSON too.
        BodyKind::Form if route != Route::ImageEdits || form::is_form(content_type()) => {
            let (memory, content_type) = (gateway.memory.clone(), content_type().to_owned());
            let read = move || {
                rebuild(
                    &memory,
                    bytes / 2,
                    || form::read(route, &content_type, &body, max_depth),
                    |request| request,
                )
            };
            Box::pin(gateway.workers.run(Work::Decoding, read)).await
        }
        BodyKind::Foreign => {
            Box::pin(rebuild_on_worker(gateway, bytes, move || {
                adapt::request(route, &body, max_depth)
            }))
            .await
        }
        _ => {
            gateway
                .workers
                .run(Work::Scan(bytes), move || Request::inspect(route, body, max_depth))
                .await
        }
    }
}

/// Whether it came on a route of llama.cpp's, whose clients name no model where the server has one, and names none.
pub(super) fn lacks_a_model(request: &Request) -> bool {
    request.model.is_empty() && matches!(request.client_route(), Route::Infill | Route::Tokenize)
}

/// Gives such a request the only model that its caller could mean.
pub(super) async fn with_the_only_model(
    gateway: &Gateway,
    registry: &ModelRegistry,
    caller: &Caller,
    request: Request,
) -> Result<Request, ApiError> {
    if registry.models().is_empty() {
        registry.refresh_lists().await;
    }
    let mut models = auth::usable_models(registry, caller);
    if models.len() > 1 && request.client_route() == Route::Infill {
        models
            .retain(|model| model.capabilities().is_some_and(|can| can.contains(&Capability::Fim)));
    }
    let [model] = &models[..] else {
        return Err(ApiError::in_field(
            Code::MissingField,
            "model",
            "is required, unless this key has only one that could be meant",
        ));
    };
    let name = quoted(&model.config.name);
    let write = move |request: Request| {
        let mut fields = Fields::parse(&request.body)?;
        fields.set("model", name);
        request.edited(&fields)
    };
    rebuild_on_worker(gateway, request.body.len(), move || write(request)).await
}
