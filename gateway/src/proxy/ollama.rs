//! The routes of Ollama's API that reach no engine: its list of models, what it shows of each, and those that are refused.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, StatusCode};
use serde_json::{Value, json};
use tacho_core::api::capability::Capability;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::wire::json;

use super::lookups::listed_models;
use super::{Body, ClientRequest, Response, authenticate};
use crate::app::Gateway;
use crate::config::sha256_hex;
use crate::upstream::Model;
use crate::{auth, response};

/// The release of Ollama whose API is served. Clients compare it with the least that they need.
const VERSION: &str = "0.24.0";

/// What stands for a model's architecture, which the gateway does not know. Clients find the context under this name.
const ARCHITECTURE: &str = "tacho";

#[derive(Clone, Copy)]
pub(super) enum OllamaRoute {
    Root,
    Version,
    Tags,
    Running,
    Show,
    /// Pulling, creating, copying or deleting a model.
    Management,
}

impl OllamaRoute {
    pub fn from_path(path: &str) -> Option<OllamaRoute> {
        let Some(rest) = path.strip_prefix("/v1").unwrap_or(path).strip_prefix("/api/") else {
            return (path == "/").then_some(OllamaRoute::Root);
        };
        Some(match rest.split('/').next()? {
            "version" => OllamaRoute::Version,
            "tags" => OllamaRoute::Tags,
            "ps" => OllamaRoute::Running,
            "show" => OllamaRoute::Show,
            "pull" | "push" | "create" | "copy" | "delete" | "blobs" => OllamaRoute::Management,
            _ => return None,
        })
    }

    pub async fn answer(
        self,
        gateway: &Gateway,
        client: &mut ClientRequest,
    ) -> Result<Response, ApiError> {
        let is_read = matches!(client.head.method, Method::GET | Method::HEAD);
        let answer = match self {
            // Clients ask for these two to find a server, before they have a key to send.
            OllamaRoute::Root if is_read => {
                let mut response = Response::new(
                    Bytes::from_static(b"Tacho is running, and speaks Ollama's API.\n").into(),
                );
                response
                    .headers_mut()
                    .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
                return Ok(response);
            }
            OllamaRoute::Version if is_read => json!({"version": VERSION}),
            OllamaRoute::Root | OllamaRoute::Version => {
                return Err(response::no_such_route(&client.head.method, client.head.uri.path()));
            }
            OllamaRoute::Tags => {
                let caller = authenticate(gateway, Method::GET, client).await?;
                let mut models = listed_models(gateway, &caller).await;
                // Such as those for speech, which no route of this API could use.
                models.retain(|model| !capabilities(model).is_empty());
                json!({"models": models.iter().map(|model| tag(gateway, model)).collect::<Vec<_>>()})
            }
            // Which models other engines have in memory is their own affair, and may differ between them.
            OllamaRoute::Running => {
                let caller = authenticate(gateway, Method::GET, client).await?;
                let mut models = listed_models(gateway, &caller).await;
                models.retain(|model| {
                    model.upstreams.iter().any(|upstream| upstream.has_model_loaded())
                });
                json!({"models": models.iter().map(|model| tag(gateway, model)).collect::<Vec<_>>()})
            }
            OllamaRoute::Show => {
                let caller = authenticate(gateway, Method::POST, client).await?;
                let name = model_named_in(&client.read_body(gateway).await?)?;
                show(gateway, &*auth::find_model(&gateway.setup().registry, &caller, &name).await?)
            }
            OllamaRoute::Management => {
                authenticate(gateway, client.head.method.clone(), client).await?;
                let message = "Models cannot be pulled, created, copied or deleted through the gateway. Its operator configures them.";
                return Err(ApiError::new(Code::NotPermitted, message));
            }
        };
        Ok(response::json(StatusCode::OK, &answer).map(Body::from))
    }
}

/// Older clients call it `name`.
fn model_named_in(body: &[u8]) -> Result<String, ApiError> {
    if body.len() > 1 << 20 {
        return Err(ApiError::new(Code::RequestTooLarge, "The request body is larger than 1 MiB."));
    }
    let names = json::Value::object_in(body)?.pick(["model", "name"]);
    let name = names.into_iter().filter_map(json::Value::as_str).find(|name| !name.is_empty());
    name.map(Into::into)
        .ok_or_else(|| ApiError::in_field(Code::MissingField, "model", "is required"))
}

fn tag(gateway: &Gateway, model: &Model) -> Value {
    let name = &model.config.name;
    json!({
        "name": name, "model": name, "modified_at": gateway.started_at, "size": 0,
        "digest": sha256_hex(name.as_bytes()), "details": details(), "capabilities": capabilities(model),
    })
}

fn show(gateway: &Gateway, model: &Model) -> Value {
    let mut info =
        json!({"general.architecture": ARCHITECTURE, "general.basename": model.config.name});
    if let Some(tokens) = model.context() {
        info[format!("{ARCHITECTURE}.context_length")] = tokens.into();
    }
    json!({
        "modelfile": "", "parameters": "", "template": "", "modified_at": gateway.started_at,
        "details": details(), "model_info": info, "capabilities": capabilities(model),
    })
}

fn details() -> Value {
    json!({
        "parent_model": "", "format": "", "family": ARCHITECTURE, "families": [ARCHITECTURE],
        "parameter_size": "", "quantization_level": "",
    })
}

/// Clients offer a model only for what it is said to do, so one of which nothing is known is given the benefit of the doubt.
fn capabilities(model: &Model) -> Vec<&'static str> {
    let known = model.capabilities().unwrap_or([Capability::Chat, Capability::Tools].into());
    known.into_iter().filter_map(Capability::ollama_name).collect()
}
