//! Which models a caller may use, and on which upstreams.

use std::sync::Arc;

use smallvec::SmallVec;
use tacho_core::api::error::{ApiError, Code};
use tacho_store::Caller;

use crate::upstream::{Model, ModelRegistry};

/// The model of that name, if the caller may use it.
pub async fn find_model(
    registry: &ModelRegistry,
    caller: &Caller,
    name: &str,
) -> Result<Arc<Model>, ApiError> {
    let model = registry.find(name, |model| allowed_targets(caller, model).is_ok()).await?;
    allowed_targets(caller, &model)?;
    Ok(model)
}

/// The models that the caller may use, in order of name. A pattern is no name that a client could choose.
pub fn usable_models(registry: &ModelRegistry, caller: &Caller) -> Vec<Arc<Model>> {
    let mut models = registry.models();
    models.retain(|model| !model.is_pattern() && allowed_targets(caller, model).is_ok());
    models
}

/// The indexes of the model's targets that the caller may use. It is an error if there are none.
pub fn allowed_targets(caller: &Caller, model: &Model) -> Result<SmallVec<[usize; 4]>, ApiError> {
    let name = &model.config.name;
    let refuse = |code, message| {
        Err(ApiError { param: Some("model".into()), ..ApiError::new(code, message) })
    };
    // A list may name a pattern, or only some of the names that it matches.
    if !caller.may_use(&[name, model.config.requested_name()]) {
        return refuse(Code::ModelNotAllowed, format!("This key may not use the model '{name}'."));
    }
    let is_allowed = |&target: &usize| {
        caller.tenant.settings.allow_external || !model.upstreams[target].is_external()
    };
    let allowed: SmallVec<_> = (0..model.upstreams.len()).filter(is_allowed).collect();
    if allowed.is_empty() {
        let message = format!(
            "The model '{name}' is served only externally, which this tenant's 'allow_external' forbids."
        );
        return refuse(Code::ExternalNotAllowed, message);
    }
    Ok(allowed)
}

/// The error of a request whose tenant lost `allow_external` while it waited.
pub fn external_revoked_error() -> ApiError {
    let message = "This request was bound for an external upstream, which this tenant's 'allow_external' now forbids.";
    ApiError::new(Code::ExternalNotAllowed, message)
}
