//! `/admin/v1/upstreams` and `/admin/v1/reload`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::oneshot;

use super::extract::{Path, Query};
use super::paging::{ByName, List, hex};
use super::reply::Answer;
use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::{Gateway, Reload};
use crate::routing::LaneView;
use crate::store::Actor;
use crate::upstream::{self, Catalog, EngineTelemetry};

#[derive(Serialize, JsonSchema)]
pub(super) struct Upstream {
    #[serde(flatten)]
    lane: LaneView,
    /// Null until it has been detected.
    kind: Option<&'static str>,
    /// Null for an engine in this process.
    url: Option<String>,
    external: bool,
    models: Vec<Arc<str>>,
    /// Null if the engine has told nothing of itself.
    telemetry: Option<EngineTelemetry>,
}

/// What is in force now.
#[derive(Serialize, JsonSchema)]
pub(super) struct Reloaded {
    upstreams: usize,
    models: usize,
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(page): Query<ByName>,
) -> Answer<List<Upstream>> {
    let (catalog, after) = (&gateway.setup().catalog, page.after()?);
    let later = catalog.upstreams.iter().filter(|it| **it.name() > *after);
    let mut found = Vec::from_iter(later.map(|it| describe(catalog, it)));
    found.sort_by(|a, b| a.lane.name.cmp(&b.lane.name));
    Ok(Json(page.limit.page(found, |it| hex(it.lane.name.as_bytes()))))
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    Path(name): Path,
) -> Answer<Upstream> {
    let catalog = &gateway.setup().catalog;
    Ok(Json(describe(catalog, find(catalog, &name)?)))
}

pub(super) async fn drain(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Path(name): Path,
) -> Answer<Upstream> {
    set_drained(gateway, actor, name, true).await
}

pub(super) async fn resume(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Path(name): Path,
) -> Answer<Upstream> {
    set_drained(gateway, actor, name, false).await
}

pub(super) async fn reload(State(gateway): State<Arc<Gateway>>, actor: Actor) -> Answer<Reloaded> {
    let (outcome, told) = oneshot::channel();
    let _ = gateway.reloads.send(Reload { actor, outcome }).await;
    let told =
        told.await.map_err(|_| ApiError::new(Code::ShuttingDown, "The gateway is shutting down."));
    told?.map_err(|cause| {
        let message = format!("The reload is refused, and the former settings stay: {cause}.");
        ApiError::new(Code::InvalidConfiguration, message)
    })?;
    let catalog = &gateway.setup().catalog;
    Ok(Json(Reloaded { upstreams: catalog.upstreams.len(), models: catalog.models().len() }))
}

async fn set_drained(
    gateway: Arc<Gateway>,
    actor: Actor,
    name: String,
    is_drained: bool,
) -> Answer<Upstream> {
    let catalog = &gateway.setup().catalog;
    let upstream = find(catalog, &name)?;
    // In a task of its own, so that routing follows the store even if the caller hangs up.
    let change = tokio::spawn(async move {
        let stored = gateway.store.directory.set_drained(actor, name, is_drained).await;
        gateway.apply_drains();
        stored
    });
    change
        .await
        .map_err(|_| ApiError::new(Code::InternalError, "The change did not finish."))??;
    Ok(Json(describe(catalog, upstream)))
}

fn find<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<upstream::Upstream>, ApiError> {
    let missing = || ApiError::new(Code::NotFound, "There is no upstream of that name.");
    catalog.upstream(name).ok_or_else(missing)
}

fn describe(catalog: &Catalog, upstream: &Arc<upstream::Upstream>) -> Upstream {
    let (config, mut models) = (&upstream.config, catalog.models());
    models.retain(|model| model.upstreams.iter().any(|it| Arc::ptr_eq(it, upstream)));
    Upstream {
        lane: upstream.view(),
        kind: upstream.known_dialect().map(|dialect| dialect.name),
        url: config.engine.is_none().then(|| config.endpoint.to_string()),
        external: config.external,
        telemetry: upstream.telemetry(),
        models: models.iter().map(|model| model.config.name.clone()).collect(),
    }
}
