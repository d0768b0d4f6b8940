//! What a caller may do.

use std::sync::Arc;
use std::time::SystemTime;

use http::request::Parts;
use http::{HeaderMap, Method};
use smallvec::SmallVec;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::headers::presented_key;
use tacho_store::Caller;

use super::Gateway;
use super::route_plan::RoutePlan;
use crate::upstream::{Catalog, Model};

/// Whose key the request has, if anyone's.
pub(super) fn identify(gateway: &Gateway, headers: &HeaderMap) -> Option<Caller> {
    gateway.store.directory.identify(presented_key(headers)?)
}

/// Another replica may have made the key a moment ago.
pub(super) async fn identify_if_new(gateway: &Gateway, headers: &HeaderMap) -> Option<Caller> {
    let (membership, presented) = (gateway.store.membership.as_ref()?, presented_key(headers)?);
    membership.refresh().await;
    gateway.store.directory.identify(presented)
}

/// The caller, if it has a key that may be used now and has asked with the right method.
pub(super) fn permit<'a>(
    head: &Parts,
    method: &Method,
    caller: Option<&'a Caller>,
) -> Result<&'a Caller, ApiError> {
    if head.method != method {
        return Err(ApiError::new(
            Code::MethodNotAllowed,
            format!("This route takes {method} only."),
        ));
    }
    usable(&head.headers, caller)
}

/// The caller as it is by now, after a wait during which its rights may have changed.
pub(super) fn current(gateway: &Gateway, headers: &HeaderMap) -> Result<Caller, ApiError> {
    usable(headers, identify(gateway, headers).as_ref()).cloned()
}

fn usable<'a>(headers: &HeaderMap, caller: Option<&'a Caller>) -> Result<&'a Caller, ApiError> {
    let problem = match caller.map(|caller| (caller, caller.objection(|| SystemTime::now().into())))
    {
        Some((caller, None)) => return Ok(caller),
        Some((_, Some(objection))) => objection,
        None if presented_key(headers).is_some() => "is not valid",
        None => "is missing. Send it as 'Authorization: Bearer KEY', 'x-api-key' or 'api-key'",
    };
    Err(ApiError::new(Code::InvalidApiKey, format!("The API key {problem}.")))
}

/// The model of that name, if the caller may use it.
pub(super) async fn model(
    catalog: &Catalog,
    caller: &Caller,
    name: &str,
) -> Result<Arc<Model>, ApiError> {
    let model = catalog.find(name, |model| open_targets(caller, model).is_ok()).await?;
    open_targets(caller, &model).map(|_| model)
}

/// Takes out what the caller has lost the right to while its request waited for a budget.
pub(super) fn narrow(route_plan: &mut RoutePlan, caller: &Caller) -> Result<(), ApiError> {
    open_targets(caller, route_plan.asked())?;
    route_plan
        .retain(|model, target| open_targets(caller, model).is_ok_and(|it| it.contains(&target)));
    if route_plan.model_targets().open.is_empty() { Err(no_longer_external()) } else { Ok(()) }
}

fn no_longer_external() -> ApiError {
    let message = "This request was bound for an external upstream, which this tenant's 'allow_external' now forbids.";
    ApiError::new(Code::ExternalNotAllowed, message)
}

/// That the caller has kept the right to a target while its request waited.
pub(super) fn confirm(
    gateway: &Gateway,
    headers: &HeaderMap,
    model: &Model,
    target: usize,
) -> Result<(), ApiError> {
    let is_open = open_targets(&current(gateway, headers)?, model)?.contains(&target);
    if is_open { Ok(()) } else { Err(no_longer_external()) }
}

/// Positions in the model's targets. It is an error if there are none.
pub(super) fn open_targets(
    caller: &Caller,
    model: &Model,
) -> Result<SmallVec<[usize; 4]>, ApiError> {
    let name = &model.config.name;
    let refuse = |code, message| {
        Err(ApiError { param: Some("model".into()), ..ApiError::new(code, message) })
    };
    if !caller.may_use(name) {
        return refuse(Code::ModelNotAllowed, format!("This key may not use the model '{name}'."));
    }
    let is_open = |&target: &usize| {
        caller.tenant.settings.allow_external || !model.upstreams[target].is_external()
    };
    let open = SmallVec::from_iter((0..model.upstreams.len()).filter(is_open));
    if open.is_empty() {
        let message = format!(
            "The model '{name}' is served only externally, which this tenant's 'allow_external' forbids."
        );
        return refuse(Code::ExternalNotAllowed, message);
    }
    Ok(open)
}
