//! `GET /admin/v1/cluster`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;
use tacho_store::{Replica, StoreError};

use super::reply::JsonResult;
use crate::app::Gateway;

/// On a single node all is null or empty.
#[derive(Default, Serialize, JsonSchema)]
pub(super) struct Cluster {
    /// The one that answers.
    replica: Option<String>,
    postgres: Option<StoreState>,
    valkey: Option<StoreState>,
    /// The replicas, in order of name. It is empty while PostgreSQL is down.
    replicas: Vec<Replica>,
}

/// A store's state, as this replica finds it.
#[derive(Serialize, JsonSchema)]
struct StoreState {
    up: bool,
    cause: Option<String>,
}

pub(super) async fn read(State(gateway): State<Arc<Gateway>>) -> JsonResult<Cluster> {
    let Some(cluster) = &gateway.cluster else { return Ok(Json(Cluster::default())) };
    let (replicas, outage) = match cluster.membership.replicas().await {
        Err(StoreError::Unreachable(cause)) => (Vec::new(), Some(cause)),
        replicas => (replicas?, None),
    };
    let state = |cause: Option<String>| Some(StoreState { up: cause.is_none(), cause });
    Ok(Json(Cluster {
        replica: Some(cluster.membership.name.clone()),
        postgres: state(outage),
        valkey: state(cluster.outage()),
        replicas,
    }))
}
