//! Whether an upstream is external, and what it may be asked for and sent as a result.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tacho_core::api::extras::Extra;
use tacho_core::api::rewrite::RewriteOptions;

use super::Upstream;
use crate::config::is_private_address;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);

/// An engine's container may get its name only after the gateway has started.
const LOOKUP_INTERVAL_WHILE_UNKNOWN: Duration = Duration::from_secs(1);

/// What the latest lookup of an upstream's host name showed. It outlives reloads.
#[derive(Default)]
pub(super) struct Lookup {
    has_resolved: AtomicBool,
    is_private: AtomicBool,
}

impl Upstream {
    /// A host name is external until it has resolved to private addresses alone.
    pub fn is_external(&self) -> bool {
        self.config.external.unwrap_or_else(|| !self.lookup.is_private.load(Ordering::Relaxed))
    }

    /// An engine of one's own sends no bill, and keeps no account that tenants would share.
    pub fn allows(&self, extra: Extra) -> bool {
        self.config
            .allow
            .as_ref()
            .map_or_else(|| !self.is_external(), |allowed| allowed.contains(&extra))
    }

    pub fn rewrite_options(&self) -> RewriteOptions {
        RewriteOptions {
            stream_blocking: self.config.stream_blocking,
            include_usage: self.config.include_usage,
            running_counts: self.config.running_counts,
            forbid_storing: !self.allows(Extra::Store),
        }
    }

    pub(super) fn is_health_checked(&self) -> bool {
        self.config.health_check.unwrap_or_else(|| !self.is_external())
    }

    pub(super) fn is_scraped(&self) -> bool {
        self.config.scrape.unwrap_or_else(|| !self.is_external())
    }

    /// Resolves the host name at intervals. It returns at once if the configuration leaves nothing to look up, and
    /// otherwise never.
    pub(super) async fn keep_looking_up(&self) {
        while self.config.external.is_none() {
            let is_known = self.lookup.has_resolved.load(Ordering::Relaxed);
            tokio::time::sleep(if is_known {
                LOOKUP_INTERVAL
            } else {
                LOOKUP_INTERVAL_WHILE_UNKNOWN
            })
            .await;
            self.look_up().await;
        }
    }

    /// A lookup that fails leaves the last answer standing.
    pub async fn look_up(&self) {
        let endpoint = &self.config.endpoint;
        if self.config.external.is_some() {
            return;
        }
        let lookup = tokio::net::lookup_host((endpoint.host(), endpoint.port));
        let Ok(Ok(addresses)) = tokio::time::timeout(self.config.timeouts.connect, lookup).await
        else {
            return;
        };
        let verdicts = addresses.map(|address| is_private_address(address.ip()));
        let Some(is_private) = verdicts.reduce(|all, this| all && this) else { return };
        let was_known = self.lookup.has_resolved.swap(true, Ordering::Relaxed);
        let was_private = self.lookup.is_private.swap(is_private, Ordering::Relaxed);
        if !is_private && (was_private || !was_known) {
            tracing::info!(
                "upstream '{}' has a public address, so it is external; `external` overrides that",
                self.name()
            );
        }
    }
}
