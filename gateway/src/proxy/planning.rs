//! Builds the route plan of a request.

use std::sync::Arc;

use smallvec::SmallVec;
use tacho_core::api::dialect::COMPATIBLE;
use tacho_core::api::error::ApiError;
use tacho_core::api::extras::Asked;
use tacho_core::api::request::Request;
use tacho_core::api::route::Route;
use tacho_core::api::translate::{self, Destination};
use tacho_store::Caller;

use super::access::open_targets;
use super::route_plan::{ModelTargets, RoutePlan};
use crate::config::Config;
use crate::upstream::{Catalog, Model};

/// Everywhere that the request may go. A fallback that it may not use is left out.
pub(super) fn route_plan(
    catalog: &Catalog,
    caller: &Caller,
    model: Arc<Model>,
    request: &Request,
) -> Result<RoutePlan, ApiError> {
    let has_cost_budget = || caller.holders().iter().any(|it| it.limits().has_cost_budget());
    let fallback = |name: &Arc<str>| {
        let mut model_targets = model_targets(caller, catalog.lookup(name)?, request).ok()?;
        let targets = &model_targets.model.config.targets;
        model_targets.open.retain(|target| targets[*target].price.is_some() || !has_cost_budget());
        Some(model_targets).filter(|model_targets| !model_targets.open.is_empty())
    };
    let first = model_targets(caller, model.clone(), request)?;
    let fallbacks = model.config.fallbacks.iter().filter_map(fallback);
    Ok(RoutePlan::new([first].into_iter().chain(fallbacks).collect()))
}

/// Where upstreams differ in protocol, takes out those that the request cannot be translated for. Where they
/// do not, the first attempt finds that out, and the request is translated only once.
pub(super) fn leave_untranslatable(
    route_plan: &mut RoutePlan,
    request: &Request,
    config: &Config,
) -> Result<(), ApiError> {
    let wires = route_plan
        .all_targets()
        .iter()
        .flat_map(ModelTargets::upstreams)
        .map(|it| it.wire_for(request.route));
    let wires = SmallVec::<[Route; 8]>::from_iter(wires);
    let is_one_of_several =
        |wire: &Route| wires.contains(wire) && wires.iter().any(|other| other != wire);
    for route in [Route::Chat, Route::Messages, Route::Responses]
        .into_iter()
        .filter(|&it| it != request.route)
        .filter(is_one_of_several)
    {
        let to = Destination::new(route, &COMPATIBLE, 1, config.limits.json_depth);
        if let Err(error) = translate::request(request, to) {
            route_plan
                .retain(|model, target| model.upstreams[target].wire_for(request.route) != route);
            if route_plan.model_targets().open.is_empty() {
                return Err(error);
            }
        }
    }
    Ok(())
}

/// Of the targets that are open to the caller, those that allow all that the request asks for.
///
/// A translation may leave out what is not allowed, and is checked again once it is written. So where no target
/// allows something, those that need a translation stay, and a refusal comes only if `allow` is really in the way.
fn model_targets(
    caller: &Caller,
    model: Arc<Model>,
    request: &Request,
) -> Result<ModelTargets, ApiError> {
    let mut open = open_targets(caller, &model)?;
    for asked @ Asked(extra, _) in request.extras() {
        let allows = |target: usize| model.upstreams[target].allows(extra);
        let is_translated =
            |target: usize| model.upstreams[target].wire_for(request.route) != request.route;
        let keeps_translated = asked.is_a_declared_tool() || !open.iter().copied().any(allows);
        open.retain(|target| allows(*target) || (keeps_translated && is_translated(*target)));
        if open.is_empty() {
            return Err(asked.refusal());
        }
    }
    Ok(ModelTargets::new(model, open))
}
