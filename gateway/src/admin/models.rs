//! `GET /admin/v1/models` and `/admin/v1/keys/{id}/models`: the models, and whether each can be served now.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::routing::Trigger;
use tacho_store::{ANONYMOUS_KEY_ID, Caller, DirectoryError};

use super::access::VisibleTenants;
use super::extract::Path;
use super::paging::List;
use super::reply::JsonResult;
use crate::app::Gateway;
use crate::auth::allowed_targets;
use crate::upstream::{Model, ModelRegistry};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Model")]
pub(super) struct ModelState {
    name: Arc<str>,
    /// Whether the name is a pattern, which a client cannot ask for as it stands.
    is_pattern: bool,
    /// Whether one of its upstreams is neither down nor drained.
    in_service: bool,
    /// The fallback that takes its requests while it is not in service.
    served_by_fallback: Option<Arc<str>>,
}

/// Someone with roles in some tenants is shown the models that those may use.
pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    visible: Option<Extension<VisibleTenants>>,
) -> Json<List<ModelState>> {
    let of_tenant =
        |name: &String| gateway.store.directory.caller_without_key(name, ANONYMOUS_KEY_ID, None);
    let callers: Option<Vec<_>> = visible
        .map(|Extension(VisibleTenants(names))| names.iter().filter_map(of_tenant).collect());
    Json(states(&gateway.setup().registry, callers.as_deref()))
}

pub(super) async fn of_key(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
) -> JsonResult<List<ModelState>> {
    let caller = gateway.store.directory.caller_with_key(&id).ok_or(DirectoryError::NoSuchKey)?;
    Ok(Json(states(&gateway.setup().registry, Some(&[caller]))))
}

/// With `callers`, only the models and the upstreams that one of them may use count.
fn states(registry: &ModelRegistry, callers: Option<&[Caller]>) -> List<ModelState> {
    let targets = |model: &Model| -> Vec<usize> {
        match callers {
            None => (0..model.upstreams.len()).collect(),
            Some(callers) => callers
                .iter()
                .filter_map(|caller| allowed_targets(caller, model).ok())
                .flatten()
                .collect(),
        }
    };
    let is_in_service = |model: &Model| {
        targets(model).into_iter().any(|target| model.upstreams[target].view().state.is_usable())
    };
    let state = |model: &Arc<Model>| {
        let in_service = is_in_service(model);
        let falls_back = !in_service && model.config.fallback_on.contains(&Trigger::Unavailable);
        let fallbacks = model.config.fallbacks.iter().filter(|_| falls_back);
        let mut fallbacks = fallbacks.filter_map(|name| registry.lookup(name));
        ModelState {
            name: model.config.name.clone(),
            is_pattern: model.is_pattern(),
            in_service,
            served_by_fallback: fallbacks
                .find(|fallback| is_in_service(fallback))
                .map(|fallback| fallback.config.name.clone()),
        }
    };
    let models = registry.models();
    let data = models.iter().filter(|model| !targets(model).is_empty()).map(state).collect();
    List { data, next: None }
}
