//! What a key may do that is not billed: read the models, its quota, and its own receipts and responses, and delete a session.

use std::sync::Arc;

use http::request::Parts;
use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tacho_core::api::endpoint::Protocol;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::quota::Scope;
use tacho_store::Caller;

use super::attribution::Attribution;
use super::{Body, Response, continuation};
use crate::app::Gateway;
use crate::upstream::{Model, Released, SessionDigest};
use crate::{auth, response};

pub(super) enum Lookup {
    Models,
    Model(String),
    Receipt(String),
    Response(String),
    Quota,
    Session(String),
}

impl Lookup {
    pub fn from_path(path: &str) -> Option<Lookup> {
        // A base URL may leave out `/v1`.
        let path = path.strip_prefix("/v1").unwrap_or(path);
        let below = |prefix| {
            path.strip_prefix(prefix)
                .map(|rest| percent_decode_str(rest).decode_utf8_lossy().into_owned())
        };
        match path {
            "/quota" => Some(Lookup::Quota),
            "/models" | "/models/" => Some(Lookup::Models),
            _ => below("/models/")
                .map(Lookup::Model)
                .or_else(|| below("/receipts/").map(Lookup::Receipt))
                .or_else(|| below("/sessions/").filter(|id| !id.is_empty()).map(Lookup::Session))
                .or_else(|| {
                    below("/responses/").filter(|id| !id.contains('/')).map(Lookup::Response)
                }),
        }
    }

    /// The method that it takes, which is `asked` if it takes that.
    pub fn method(&self, asked: &Method) -> Method {
        match self {
            Lookup::Response(_) if asked == Method::DELETE => Method::DELETE,
            Lookup::Session(_) => Method::DELETE,
            _ => Method::GET,
        }
    }

    pub async fn answer(
        self,
        gateway: &Gateway,
        caller: &Caller,
        head: &Parts,
    ) -> Result<Response, ApiError> {
        let protocol = response::protocol_of(head);
        let setup = gateway.setup();
        let response = match self {
            Lookup::Models => {
                let models = listed_models(gateway, caller).await;
                let views: Vec<_> =
                    models.iter().map(|model| view(gateway, model, protocol)).collect();
                let [first, last] =
                    [views.first(), views.last()].map(|end| end.map(|view| &view["id"]));
                let list = match protocol {
                    Protocol::Messages => {
                        json!({"data": views, "has_more": false, "first_id": first, "last_id": last})
                    }
                    _ => json!({"object": "list", "data": views}),
                };
                response::json(StatusCode::OK, &list)
            }
            Lookup::Model(name) => {
                let model = auth::find_model(&setup.registry, caller, &name).await?;
                response::json(StatusCode::OK, &view(gateway, &model, protocol))
            }
            Lookup::Response(id) => {
                return continuation::serve(gateway, caller, &head.method, id).await;
            }
            Lookup::Session(id) => {
                let Released { deleted, released_tokens } =
                    gateway.delete_session(&caller.key.tenant, SessionDigest::of(&id)).await?;
                let view = json!({"id": id, "object": "session", "deleted": deleted, "released_tokens": released_tokens});
                response::json(StatusCode::OK, &view)
            }
            Lookup::Quota => {
                let attribution =
                    Attribution::read(caller, &head.headers, None, &setup.config.attribution);
                let end_user = Some(attribution.end_user.as_deref().unwrap_or_default());
                let tenant = gateway
                    .limiter
                    .quota_status_with_parts(&caller.holder(Scope::tenant()), end_user)
                    .await?;
                let key = gateway
                    .limiter
                    .quota_status_with_parts(&caller.holder(Scope::key(&caller.key.id)), end_user)
                    .await?;
                response::json(StatusCode::OK, &json!({"tenant": tenant, "key": key}))
            }
            Lookup::Receipt(id) => {
                // Another key's receipt is reported as missing, so that ids cannot be probed.
                let receipt =
                    gateway.receipt(&id).await?.filter(|receipt| caller.has_made(receipt));
                let missing =
                    || ApiError::new(Code::NotFound, "This key has no receipt with that id.");
                response::json(StatusCode::OK, &receipt.ok_or_else(missing)?)
            }
        };
        Ok(response.map(Body::from))
    }
}

/// The models that the caller may use, as upstreams list them now.
pub(super) async fn listed_models(gateway: &Gateway, caller: &Caller) -> Vec<Arc<Model>> {
    let registry = &gateway.setup().registry;
    registry.refresh_lists().await;
    auth::usable_models(registry, caller)
}

fn view(gateway: &Gateway, model: &Model, protocol: Protocol) -> Value {
    let name = model.config.requested_name();
    let context = model.context();
    let created = gateway.started_at;
    if protocol == Protocol::Messages {
        return json!({
            "type": "model", "id": name, "display_name": name, "created_at": created,
            "lifecycle": "active", "max_input_tokens": context,
        });
    }
    let created = created.unix_us() / 1_000_000;
    let mut view = json!({"id": name, "object": "model", "created": created, "owned_by": "tacho"});
    if let Some(tokens) = context {
        view["context_window"] = tokens.into();
    }
    if let Some(capabilities) = model.capabilities() {
        view["capabilities"] = json!(capabilities);
    }
    view
}
