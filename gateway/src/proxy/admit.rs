//! Admit: holds what the request may spend against its caller's limits, waiting for room if need be.

use futures_util::future::join;
use http::HeaderMap;
use tacho_core::api::error::ApiError;
use tacho_core::api::request::Request;
use tacho_core::pricing::Price;
use tacho_core::quota::QuotaRequest;
use tacho_core::routing::RoutePlan;

use super::inspect::Inspected;
use super::route::affinity;
use crate::app::{Gateway, shutting_down};
use crate::auth;
use crate::limits::{Permit, WaitLimit, effective_limits};
use crate::upstream::Model;

/// The fraction of the memory for bodies that one tenant's waiting requests may take.
const TENANT_QUEUE_MEMORY_FRACTION: f64 = 1.0 / 8.0;

pub(super) struct Admitted {
    pub inspected: Box<Inspected>,
    /// `None` if the caller has no limits.
    pub permit: Option<Permit>,
}

pub(super) async fn admit(
    gateway: &Gateway,
    mut inspected: Box<Inspected>,
    headers: &HeaderMap,
) -> Result<Admitted, ApiError> {
    let Inspected { setup, caller, request, plan, .. } = &*inspected;
    let permit = if gateway.cluster.is_some() {
        // The permit and the conversation's affinity are both in Valkey, so the two calls share one wait.
        let prefix_hashes =
            affinity::prefix_hashes(&setup.config, plan.requested(), &caller.key.tenant, request);
        let fetch_from_cluster =
            affinity::fetch_from_cluster(gateway, plan.requested(), &prefix_hashes);
        Box::pin(join(obtain_permit(gateway, &inspected, headers), fetch_from_cluster)).await.0?
    } else {
        obtain_permit(gateway, &inspected, headers).await?
    };
    if permit.as_ref().is_some_and(|permit| !permit.waited.is_zero())
        && let Err(error) = recheck_rights(gateway, &mut inspected, headers)
    {
        // The hold is released before the refusal, so that the client's next request finds it gone.
        if let Some(release) = permit.and_then(|permit| permit.settle(None)) {
            let _ = release.await;
        }
        return Err(error);
    }
    Ok(Admitted { inspected, permit })
}

async fn obtain_permit(
    gateway: &Gateway,
    inspected: &Inspected,
    headers: &HeaderMap,
) -> Result<Option<Permit>, ApiError> {
    let Inspected { id, started_at, setup, caller, request, plan, .. } = inspected;
    // During an upgrade only one process admits requests, so that budgets hold.
    let check_open = || if gateway.handover.is_underway() { Err(shutting_down()) } else { Ok(()) };
    check_open()?;
    gateway.require_serving()?;
    gateway.require_request_capacity(&setup.config.limits)?;
    if effective_limits(caller).is_unlimited() {
        return Ok(None);
    }
    let quota_request = QuotaRequest {
        id: *id,
        started_at: *started_at,
        estimated_input: request.estimated_input_tokens,
        generations: request.generations(),
        cap: wanted_cap(request, plan.requested()),
        price: highest_price(plan),
    };
    let room = setup.config.limits.bodies_in_memory as f64 * TENANT_QUEUE_MEMORY_FRACTION;
    let wait = WaitLimit {
        max_wait: setup.config.timeouts.queue,
        queue_fraction: request.body.len() as f64 / room,
    };
    let refresh_caller =
        || gateway.require_serving().and_then(|()| auth::refresh(&gateway.store, headers));
    Box::pin(gateway.limiter.admit(caller, quota_request, wait, refresh_caller, check_open))
        .await
        .map(Some)
}

/// Removes from the route plan the targets that the caller lost access to while its request waited.
fn recheck_rights(
    gateway: &Gateway,
    inspected: &mut Inspected,
    headers: &HeaderMap,
) -> Result<(), ApiError> {
    let Inspected { caller, plan, .. } = inspected;
    *caller = auth::refresh(&gateway.store, headers)?;
    auth::allowed_targets(caller, plan.requested())?;
    plan.retain(|model, target| {
        auth::allowed_targets(caller, model).is_ok_and(|allowed| allowed.contains(&target))
    });
    if plan.current().eligible.is_empty() { Err(auth::external_revoked_error()) } else { Ok(()) }
}

/// The worst-case price: any target may serve the request, and any input may be written to the cache. `None` if a
/// target has no price.
fn highest_price(plan: &RoutePlan<Model>) -> Option<Price> {
    let prices = plan.open_targets().map(|(model, target)| model.config.targets[target].price);
    let prices: Vec<Price> = prices.collect::<Option<_>>()?;
    let input_rates =
        |price: &Price| [price.input, price.cached_input].into_iter().chain(price.cache_write);
    let input = prices.iter().flat_map(input_rates).max()?;
    let output = prices.iter().map(|price| price.output).max()?;
    Some(Price { input, cached_input: input, cache_write: None, output })
}

/// The cap of each generation if no budget lowers it: the request's own, or else the model's.
pub(super) fn wanted_cap(request: &Request, model: &Model) -> u64 {
    request.cap_or(model.config.max_output_tokens.into())
}
