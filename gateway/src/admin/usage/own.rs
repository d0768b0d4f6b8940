//! A caller's own usage: the admin report, narrowed to its key.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use bytes::Bytes;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Response, Uri};
use tacho_core::api::error::{ApiError, Code};
use tacho_store::{ANONYMOUS_KEY_ID, Caller};

use super::{Search, report};
use crate::admin::extract::Query;
use crate::app::Gateway;

const MAX_WAIT: Duration = Duration::from_secs(10);

/// The report is read whole, so that a slow client does not keep others waiting.
const MAX_BYTES: usize = 16 << 20;

pub async fn own_usage(
    gateway: &Arc<Gateway>,
    caller: &Caller,
    uri: &Uri,
) -> Result<Response<Bytes>, ApiError> {
    if *caller.key.id == *ANONYMOUS_KEY_ID {
        return Err(ApiError::new(
            Code::NotPermitted,
            "This needs a key, since the usage with none is many people's.",
        ));
    }
    let Query(mut search) = Query::<Search>::of(uri).map_err(|error| error.0)?;
    narrow(&mut search.tenant, "tenant", &caller.tenant.name)?;
    narrow(&mut search.key_id, "key_id", &caller.key.id)?;
    if let Some(name) = caller.distinguishing_end_user() {
        narrow(&mut search.end_user, "end_user", name)?;
    }
    let gateway = gateway.clone();
    let busy =
        |_| ApiError::new(Code::Overloaded, "Too many reports of usage are being asked for.");
    let permit = tokio::time::timeout(MAX_WAIT, gateway.own_reports.clone().acquire_owned())
        .await
        .map_err(busy)?;
    // The store goes on with a report whose client has left, so the permit is kept in a task of its own.
    let read = tokio::spawn(async move {
        let _permit = permit;
        let written = report(State(gateway), Query(search)).await.map_err(|error| error.0)?;
        let (mut head, body) = written.into_response().into_parts();
        head.headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        let too_long = |_| {
            ApiError::in_field(
                Code::InvalidValue,
                "group_by",
                "asks too much. Narrow the report by time",
            )
        };
        Ok(Response::from_parts(
            head,
            axum::body::to_bytes(body, MAX_BYTES).await.map_err(too_long)?,
        ))
    });
    read.await.map_err(|_| ApiError::new(Code::InternalError, "The report did not finish."))?
}

fn narrow(filter: &mut Option<String>, name: &'static str, own: &str) -> Result<(), ApiError> {
    match filter.replace(own.into()) {
        Some(given) if given != own => Err(ApiError::in_field(
            Code::NotPermitted,
            name,
            "must be the caller's own, or left out",
        )),
        _ => Ok(()),
    }
}
