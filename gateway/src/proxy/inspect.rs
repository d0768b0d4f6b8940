//! Inspect: reads the body, checks it, and plans where the request may go.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;
use tacho_core::api::dialect::COMPATIBLE;
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::request::Request;
use tacho_core::api::translate::Destination;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::time::Timestamp;
use tacho_core::routing::{ModelTargets, RoutePlan};
use tacho_store::Caller;
use tacho_store::wall_clock;

use super::attribution::Attribution;
use super::parse::{lacks_a_model, parse, with_the_only_model};
use super::rebuild::{rebuild_on_worker, translate_on_worker};
use super::{ClientRequest, continuation};
use crate::app::{Gateway, Setup};
use crate::upstream::Model;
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
    /// With the presets of the model that it asks for.
    pub request: Request,
    pub for_fallbacks: FallbackRequests,
    pub plan: RoutePlan<Model>,
}

/// The request as each fallback model gets it, where its presets or the first model's make that differ.
pub(super) type FallbackRequests = Vec<(Arc<Model>, Request)>;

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
    let mut request = parse(gateway, route, &client.head.headers, body, max_depth).await?;
    if lacks_a_model(&request) {
        request = Box::pin(with_the_only_model(gateway, &setup.registry, &caller, request)).await?;
    }
    let (attribution, model) = label(&setup, &caller, &request, client).await?;
    if request.route.protocol() == Protocol::Responses {
        request = Box::pin(continuation::resolve(gateway, &setup.config, &caller, &model, request))
            .await?;
    }
    let fallbacks: Vec<_> =
        model.config.fallbacks.iter().filter_map(|name| setup.registry.lookup(name)).collect();
    let mut for_fallbacks = FallbackRequests::new();
    if fallbacks.iter().chain([&model]).any(|model| !model.config.presets.is_empty()) {
        for fallback in &fallbacks {
            for_fallbacks.push((
                fallback.clone(),
                Box::pin(with_presets(gateway, fallback, request.clone())).await?,
            ));
        }
        request = Box::pin(with_presets(gateway, &model, request)).await?;
    }
    let has_cost_budget = || caller.limits(&client.labels.for_limits()).has_cost_budget();
    let fallbacks = fallbacks.into_iter().enumerate();
    let fallbacks = fallbacks.map(|(position, model)| {
        (model, for_fallbacks.get(position).map_or(&request, |(_, request)| request))
    });
    let mut plan = route_plan(&caller, (model, &request), fallbacks, has_cost_budget)?;
    close_untranslatable(gateway, &mut plan, &request, max_depth).await?;
    let id = RequestId::new(started_at, rand::random());
    Ok(Box::new(Inspected {
        id,
        started,
        started_at,
        setup,
        caller,
        attribution,
        request,
        for_fallbacks,
        plan,
    }))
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

/// The request with the model's `defaults`, `overrides` and `drop`. It is checked again, and admitted as it then is.
pub(super) async fn with_presets(
    gateway: &Gateway,
    model: &Model,
    request: Request,
) -> Result<Request, ApiError> {
    let presets = model.config.presets.clone();
    if presets.is_empty() || request.route == Route::Tokenize {
        return Ok(request);
    }
    rebuild_on_worker(gateway, request.body.len(), move || presets.apply(&request)).await
}

/// Everywhere that the request may go. Each model comes with the request as it gets it. A fallback that the request may
/// not use is left out.
fn route_plan<'a>(
    caller: &Caller,
    (model, request): (Arc<Model>, &Request),
    fallbacks: impl Iterator<Item = (Arc<Model>, &'a Request)>,
    has_cost_budget: impl Fn() -> bool,
) -> Result<RoutePlan<Model>, ApiError> {
    let fallback = |(model, request): (Arc<Model>, &Request)| {
        let mut targets = usable_targets(caller, model, request).ok()?;
        let model = &targets.model;
        targets.eligible.retain(|target| {
            model.card_for(*target, request.route).is_some() || !has_cost_budget()
        });
        (!targets.eligible.is_empty()).then_some(targets)
    };
    Ok(RoutePlan::new(usable_targets(caller, model, request)?, fallbacks.filter_map(fallback)))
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
    eligible.retain(|target| model.has_route(*target, request.route));
    if eligible.is_empty() {
        let problem = format!("has no upstream that serves {}", request.route.path());
        return Err(ApiError::in_field(Code::UnsupportedParameter, "model", problem));
    }
    for asked in request.extras() {
        let allows = |target: usize| model.accepts(target, request, asked);
        let is_translated = |target: usize| model.route_at(target, request.route) != request.route;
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
    let route_at = |model: &Model, target: usize| model.route_at(target, request.route);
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
