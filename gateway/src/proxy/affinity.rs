//! Where a request's conversation is at home, by what any replica remembers.

use super::Gateway;
use super::route_plan::ModelTargets;
use crate::config::Config;
use crate::protocol::conversation::Marks;
use crate::protocol::request::Request;
use crate::routing::Policy;

pub(super) fn policy(config: &Config, model_targets: &ModelTargets) -> Policy {
    model_targets.model.config.policy.unwrap_or(config.routing.policy)
}

/// There are none where there is nothing to choose by them.
pub(super) fn marks(
    config: &Config,
    model_targets: &ModelTargets,
    tenant: &str,
    request: &Request,
) -> Marks {
    if policy(config, model_targets) != Policy::Affinity || model_targets.model.upstreams.len() < 2
    {
        return Marks::default();
    }
    let scope = [tenant, &model_targets.model.config.name];
    request.outline.marks(&request.body, scope, request.estimated_input_tokens)
}

/// Has this replica remember what the cluster does. Without Valkey, its own memory has to do.
pub(super) async fn recall(gateway: &Gateway, model_targets: &ModelTargets, marks: &Marks) {
    let Some(cluster) = &gateway.cluster else { return };
    let digests = Vec::from_iter(marks.longest_first().map(|mark| mark.digest));
    if let Some((digest, name)) = cluster.homes.find(&digests).await
        && let Some(home) = model_targets.model.upstreams.iter().find(|it| **it.name() == *name)
    {
        gateway.setup().catalog.dispatcher.remember([digest], home.lane);
    }
}
