//! What a caller may do.

use std::sync::Arc;
use std::time::SystemTime;

use http::request::Parts;
use http::{HeaderMap, Method};

use super::Gateway;
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::extras::Asked;
use crate::protocol::headers::presented_key;
use crate::protocol::request::Request;
use crate::store::Caller;
use crate::upstream::Model;

/// Whose key the request has, if anyone's.
pub(super) fn identify(gateway: &Gateway, headers: &HeaderMap) -> Option<Caller> {
    gateway.store.directory.identify(presented_key(headers)?)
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

/// The model of that name, and the positions of those of its targets that the caller must keep off.
pub(super) async fn model(
    gateway: &Gateway,
    caller: &Caller,
    name: &str,
) -> Result<(Arc<Model>, Vec<usize>), ApiError> {
    let model =
        gateway.catalog.find(name, |model| barred_targets(gateway, caller, model).is_ok()).await?;
    let barred = barred_targets(gateway, caller, &model)?;
    Ok((model, barred))
}

/// Adds to `barred` the targets that the caller has lost the right to while its request waited.
pub(super) fn bar_again(
    gateway: &Gateway,
    headers: &HeaderMap,
    model: &Model,
    barred: &mut Vec<usize>,
) -> Result<(), ApiError> {
    let by_now = barred_targets(gateway, &current(gateway, headers)?, model)?;
    barred.extend(Vec::from_iter(by_now.into_iter().filter(|position| !barred.contains(position))));
    if barred.len() == model.config.targets.len() {
        let message = "Only an external upstream can serve this request, which this tenant's 'allow_external' forbids.";
        return Err(ApiError::new(Code::ExternalNotAllowed, message));
    }
    Ok(())
}

/// Adds to `barred` the targets that do not allow all that the request asks for. Some must be left.
pub(super) fn bar_by_extras(
    gateway: &Gateway,
    model: &Model,
    request: &Request,
    barred: &mut Vec<usize>,
) -> Result<(), ApiError> {
    let targets = &model.config.targets;
    for asked @ Asked(extra, _) in request.extras() {
        for (position, target) in targets.iter().enumerate() {
            let allowed = &gateway.catalog.upstreams[target.upstream].config.allow;
            if !allowed.contains(&extra) && !barred.contains(&position) {
                barred.push(position);
            }
        }
        if barred.len() == targets.len() {
            return Err(asked.refusal());
        }
    }
    Ok(())
}

/// It is an error if that would be all of them.
pub(super) fn barred_targets(
    gateway: &Gateway,
    caller: &Caller,
    model: &Model,
) -> Result<Vec<usize>, ApiError> {
    let (name, targets) = (&model.config.name, &model.config.targets);
    let refuse = |code, message| {
        Err(ApiError { param: Some("model".into()), ..ApiError::new(code, message) })
    };
    if !caller.may_use(name) {
        return refuse(Code::ModelNotAllowed, format!("This key may not use the model '{name}'."));
    } else if caller.tenant.settings.allow_external {
        return Ok(Vec::new());
    }
    let is_external =
        |&position: &usize| gateway.catalog.upstreams[targets[position].upstream].config.external;
    let barred: Vec<usize> = (0..targets.len()).filter(is_external).collect();
    if barred.len() == targets.len() {
        let message = format!(
            "The model '{name}' is served only externally, which this tenant's 'allow_external' forbids."
        );
        return refuse(Code::ExternalNotAllowed, message);
    }
    Ok(barred)
}
