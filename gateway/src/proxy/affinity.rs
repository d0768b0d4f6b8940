//! Which upstream last had a request's conversation, by what any replica remembers.

use tacho_core::api::conversation::PrefixHashes;
use tacho_core::api::request::Request;
use tacho_core::routing::Policy;

use super::Gateway;
use super::route_plan::ModelTargets;
use crate::config::Config;

pub(super) fn policy(config: &Config, model_targets: &ModelTargets) -> Policy {
    model_targets.model.config.policy.unwrap_or(config.routing.policy)
}

/// There are none where there is nothing to choose by them.
pub(super) fn prefix_hashes(
    config: &Config,
    model_targets: &ModelTargets,
    tenant: &str,
    request: &Request,
) -> PrefixHashes {
    if policy(config, model_targets) != Policy::Affinity || model_targets.model.upstreams.len() < 2
    {
        return PrefixHashes::default();
    }
    let scope = [tenant, &model_targets.model.config.name];
    request.outline.prefix_hashes(&request.body, scope, request.estimated_input_tokens)
}

/// Has this replica remember what the cluster does. Without Valkey, its own memory has to do.
pub(super) async fn recall(
    gateway: &Gateway,
    model_targets: &ModelTargets,
    prefix_hashes: &PrefixHashes,
) {
    let Some(cluster) = &gateway.cluster else { return };
    let digests = Vec::from_iter(prefix_hashes.longest_first().map(|mark| mark.digest));
    if let Some((digest, name)) = cluster.affinities.find(&digests).await
        && let Some(affinity) = model_targets.model.upstreams.iter().find(|it| **it.name() == *name)
    {
        gateway.setup().catalog.dispatcher.remember([digest], affinity.backend);
    }
}
