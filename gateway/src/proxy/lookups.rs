//! What a key may read without reaching an engine: the models, its quota and its own receipts.

use http::StatusCode;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::json;

use super::response::{self, Body, Response};
use super::{Gateway, access};
use crate::protocol::api_error::{ApiError, Code};
use crate::store::Caller;
use crate::upstream::Model;

pub(super) enum Lookup {
    Models,
    Model(String),
    Receipt(String),
    Quota,
}

#[derive(Serialize)]
struct ModelView<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    context_window: Option<u64>,
}

impl Lookup {
    pub fn from_path(path: &str) -> Option<Lookup> {
        let below = |prefix| {
            path.strip_prefix(prefix)
                .map(|rest| percent_decode_str(rest).decode_utf8_lossy().into_owned())
        };
        match path {
            "/v1/quota" => Some(Lookup::Quota),
            "/v1/models" | "/v1/models/" => Some(Lookup::Models),
            _ => below("/v1/models/")
                .map(Lookup::Model)
                .or_else(|| below("/v1/receipts/").map(Lookup::Receipt)),
        }
    }

    pub async fn answer(self, gateway: &Gateway, caller: &Caller) -> Result<Response, ApiError> {
        let setup = gateway.setup();
        let response = match self {
            Lookup::Models => {
                setup.catalog.refresh_lists().await;
                let models = setup.catalog.models();
                let views: Vec<_> = models
                    .iter()
                    .filter(|model| access::open_targets(caller, model).is_ok())
                    .map(|model| view(gateway, model))
                    .collect();
                response::json(StatusCode::OK, &json!({"object": "list", "data": views}))
            }
            Lookup::Model(name) => response::json(
                StatusCode::OK,
                &view(gateway, &*access::model(&setup.catalog, caller, &name).await?),
            ),
            Lookup::Quota => {
                let [tenant, key] = &caller.holders();
                let (tenant, key) = (gateway.standing(tenant).await?, gateway.standing(key).await?);
                response::json(StatusCode::OK, &json!({"tenant": tenant, "key": key}))
            }
            Lookup::Receipt(id) => {
                // Another key's receipt is reported as missing, so that ids cannot be probed.
                let receipt =
                    gateway.receipt(&id).await?.filter(|receipt| receipt.key_id == caller.key.id);
                let missing =
                    || ApiError::new(Code::NotFound, "This key has no receipt with that id.");
                response::json(StatusCode::OK, &receipt.ok_or_else(missing)?)
            }
        };
        Ok(response.map(Body::from))
    }
}

fn view<'a>(gateway: &Gateway, model: &'a Model) -> ModelView<'a> {
    ModelView {
        id: &model.config.name,
        object: "model",
        created: gateway.started_at.unix_us() / 1_000_000,
        owned_by: "tacho",
        // `None` is the least, so one upstream with an unknown window makes the whole unknown.
        context_window: model
            .config
            .targets
            .iter()
            .map(|target| target.context_window)
            .min()
            .flatten(),
    }
}
