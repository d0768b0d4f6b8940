//! `POST /admin/v1/keys/{id}/chat`: a streamed chat under a key, for someone who could give that key a new secret anyway.
//!
//! It takes the proxy's whole path, so it is limited, charged and given a receipt like any request.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Method, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tacho_core::api::endpoint::Route;
use tacho_core::wire::strict::{Object, Whole};
use tacho_store::DirectoryError;

use super::error::AdminError;
use super::extract::{Input, Operator, Path};
use super::fields::Name;
use super::openapi::{Describe, Operation};
use crate::app::Gateway;
use crate::auth;
use crate::proxy::{self, ClientRequest};

/// Tells these requests from the key's others in receipts and reports.
const TAGS: &str = "source=playground";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Chat {
    model: Name,
    #[schemars(with = "Vec<Message>")]
    messages: Vec<Object<Message>>,
    /// The most output tokens.
    max_tokens: Option<Whole<1, { u32::MAX as i64 }>>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Message {
    role: String,
    content: String,
}

pub(super) struct Events(Response);

pub(super) async fn chat(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Path(id): Path,
    Input(chat): Input<Chat>,
) -> Result<Events, AdminError> {
    let directory = &gateway.store.directory;
    let caller = directory.caller_with_key(&id).ok_or(DirectoryError::NoSuchKey)?;
    // The receipt names only the key and its owner, so anyone else who spends from it is recorded.
    let is_owner = actor.is_verified && caller.key.settings.owner.as_ref() == Some(&actor.name);
    if !is_owner && auth::require_valid(&caller).is_ok() {
        directory.record_action(actor, "key.chat", id).await?;
    }
    let mut request = http::Request::new(chat.into_body().into());
    *request.method_mut() = Method::POST;
    *request.uri_mut() = Uri::from_static(Route::Chat.path());
    request.headers_mut().insert("x-tacho-tags", HeaderValue::from_static(TAGS));
    request.extensions_mut().insert(caller);
    let mut client = ClientRequest::already_read(request);
    let mut response = match proxy::serve(&gateway, &mut client).await {
        Ok(response) => response,
        Err(error) => proxy::refuse(&gateway, client, &error),
    };
    *response.headers_mut() = own_headers(response.headers());
    Ok(Events(response.map(Body::new)))
}

impl Chat {
    fn into_body(self) -> String {
        let messages: Vec<_> = self.messages.into_iter().map(|message| message.0).collect();
        let mut body = json!({"model": self.model.0, "messages": messages, "stream": true});
        if let Some(cap) = self.max_tokens {
            body["max_tokens"] = cap.0.into();
        }
        body.to_string()
    }
}

/// An upstream's other headers would speak for the dashboard's origin.
fn own_headers(headers: &HeaderMap) -> HeaderMap {
    let own = headers.iter().filter(|(name, _)| {
        [CONTENT_TYPE, RETRY_AFTER].contains(name)
            || name.as_str().starts_with("x-tacho-")
            || name.as_str() == "x-accel-buffering"
    });
    own.map(|(name, value)| (name.clone(), value.clone())).collect()
}

impl IntoResponse for Events {
    fn into_response(self) -> Response {
        self.0
    }
}

impl Describe for Events {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<String>(200, "text/event-stream", "The chunks of a chat completion");
        operation.fails(429, "A limit of the key or of its tenant refuses it");
        operation.fails(502, "The upstream failed");
        operation.fails(504, "The upstream took too long");
    }
}
