//! Inspect: reads the body, checks it, and plans where the request may go.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use smallvec::SmallVec;
use tacho_core::api::dialect::COMPATIBLE;
use tacho_core::api::endpoint::Route;
use tacho_core::api::error::ApiError;
use tacho_core::api::request::Request;
use tacho_core::api::translate::Destination;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::time::Timestamp;
use tacho_core::routing::{ModelTargets, RoutePlan};
use tacho_store::Caller;
use tacho_store::wall_clock;

use super::ClientRequest;
use super::attribution::Attribution;
use super::translate::translate_on_worker;
use crate::app::{Gateway, Setup, Work};
use crate::upstream::{Model, ModelRegistry};
use crate::{auth, clock};

pub(super) struct Inspected {
    pub id: RequestId,
    /// When the last byte of the body reached this machine, by the monotonic clock and by the wall clock.
    pub started: Instant,
    pub started_at: Timestamp,
    /// The configuration that the request keeps through a reload.
    pub setup: Arc<Setup>,
    pub caller: Caller,
    pub attribution: Attribution,
    pub request: Request,
    pub plan: RoutePlan<Model>,
}

/// The result is boxed because every future that holds it would otherwise have a copy.
pub(super) async fn inspect(
    gateway: &Gateway,
    route: Route,
    caller: &Caller,
    client: &mut ClientRequest,
) -> Result<Box<Inspected>, ApiError> {
    let body = client.read_body(gateway).await?;
    let waited = client.socket_buffer_delay();
    let started = clock::now() - waited;
    let started_at = wall_clock::now().before(waited);
    let setup = gateway.setup();
    // A body may take any time to come, and the key may have been revoked meanwhile.
    let caller = auth::refresh(&gateway.store, caller, None)?;

    let max_depth = setup.config.limits.json_depth;
    let request = parse(gateway, route, body, max_depth).await?;
    let (attribution, model) = label(&setup, &caller, &request, client).await?;
    let has_cost_budget = || caller.limits(&client.labels.for_limits()).has_cost_budget();
    let mut plan = route_plan(&setup.registry, &caller, model, &request, has_cost_budget)?;
    close_untranslatable(gateway, &mut plan, &request, max_depth).await?;
    let id = RequestId::new(started_at, rand::random());
    Ok(Box::new(Inspected { id, started, started_at, setup, caller, attribution, request, plan }))
}

/// Finds whom the request is for and the model that it asks for, and notes both in `client`.
pub(super) async fn label(
    setup: &Setup,
    caller: &Caller,
    request: &Request,
    client: &mut ClientRequest,
) -> Result<(Attribution, Arc<Model>), ApiError> {
    let attribution = Attribution::read(
        caller,
        &client.head.headers,
        request.user.as_deref(),
        &setup.config.attribution,
    );
    client.labels = attribution.labels();
    let model = auth::find_model(&setup.registry, caller, &request.model).await;
    // A model that the caller may not use is named in the refusal too.
    let known = model.as_ref().ok().cloned().or_else(|| setup.registry.lookup(&request.model));
    client.labels.model = known.map(|model| model.config.name.clone());
    auth::require_enabled(caller, attribution.end_user.as_deref())?;
    Ok((attribution, model?))
}

pub(super) async fn parse(
    gateway: &Gateway,
    route: Route,
    body: Bytes,
    max_depth: u32,
) -> Result<Request, ApiError> {
    gateway
        .workers
        .run(Work::Scan(body.len()), move || Request::inspect(route, body, max_depth))
        .await
}

/// Everywhere that the request may go. A fallback that it may not use is left out.
fn route_plan(
    registry: &ModelRegistry,
    caller: &Caller,
    model: Arc<Model>,
    request: &Request,
    has_cost_budget: impl Fn() -> bool,
) -> Result<RoutePlan<Model>, ApiError> {
    let fallback = |name: &Arc<str>| {
        let mut targets = usable_targets(caller, registry.lookup(name)?, request).ok()?;
        let model = &targets.model;
        targets.eligible.retain(|target| {
            model.card_for(*target, request.route).is_some() || !has_cost_budget()
        });
        (!targets.eligible.is_empty()).then_some(targets)
    };
    let requested = usable_targets(caller, model.clone(), request)?;
    Ok(RoutePlan::new(requested, model.config.fallbacks.iter().filter_map(fallback)))
}

/// Of the targets that the caller may use, those whose `allow` or price covers all that the request asks for.
///
/// A translation may leave out what is not allowed, and is checked again once it is written. So where no target
/// allows something, those that need a translation stay, and a refusal comes only if `allow` is really in the way.
fn usable_targets(
    caller: &Caller,
    model: Arc<Model>,
    request: &Request,
) -> Result<ModelTargets<Model>, ApiError> {
    let mut eligible = auth::allowed_targets(caller, &model)?;
    for asked in request.extras() {
        let allows = |target: usize| model.accepts(target, request, asked);
        let is_translated =
            |target: usize| model.upstreams[target].route_for(request.route) != request.route;
        let keeps_translated = asked.is_a_declared_tool() || !eligible.iter().copied().any(allows);
        eligible.retain(|target| allows(*target) || (keeps_translated && is_translated(*target)));
        if eligible.is_empty() {
            return Err(asked.refusal());
        }
    }
    Ok(ModelTargets::new(model, eligible))
}

/// Where upstreams differ in protocol, closes those that the request cannot be translated for. Where they do not,
/// the first attempt finds that out, and the request is translated only once.
async fn close_untranslatable(
    gateway: &Gateway,
    plan: &mut RoutePlan<Model>,
    request: &Request,
    max_depth: u32,
) -> Result<(), ApiError> {
    let route_at = |model: &Model, target: usize| model.upstreams[target].route_for(request.route);
    let upstream_routes: SmallVec<[Route; 8]> =
        plan.open_targets().map(|(model, target)| route_at(model, target)).collect();
    if upstream_routes.iter().all(|&upstream_route| upstream_route == upstream_routes[0]) {
        return Ok(());
    }
    for &upstream_route in Route::ALL {
        if upstream_route == request.route || !upstream_routes.contains(&upstream_route) {
            continue;
        }
        let to = Destination::new(upstream_route, &COMPATIBLE, 1, max_depth);
        if let Err(error) = Box::pin(translate_on_worker(gateway, request, to)).await {
            plan.retain(|model, target| route_at(model, target) != upstream_route);
            if plan.current().eligible.is_empty() {
                return Err(error);
            }
        }
    }
    Ok(())
}
