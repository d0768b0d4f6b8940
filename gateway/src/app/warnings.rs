//! Warns of budgets that have passed a share. It works apart from requests, which only leave it a note.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tacho_core::api::error::ApiError;
use tacho_store::{Holder, Warning};

use super::Gateway;
use crate::config::WarningSettings;
use crate::telemetry::Webhook;

const INTERVAL: Duration = Duration::from_millis(500);
/// On a replica, each is a call to Valkey.
const REVIEWS_AT_ONCE: usize = 32;

/// Never returns.
pub async fn watch(gateway: Arc<Gateway>) {
    let review = async {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let settings = gateway.setup().config.warnings.clone();
            review_all(&gateway, &settings).await;
        }
    };
    let deliver = async {
        let mut settings = None;
        let mut webhook = None;
        loop {
            let by_now = gateway.setup().config.warnings.webhook.clone();
            if by_now != settings {
                webhook = by_now.clone().map(Webhook::new);
                settings = by_now;
            }
            // A process that is on its way out leaves that to its successor.
            if let Some(webhook) = webhook.as_ref().filter(|_| !gateway.handover.is_underway()) {
                webhook.deliver_due(&gateway.store.warnings, &gateway.telemetry.metrics).await;
            }
            tokio::time::sleep(INTERVAL).await;
        }
    };
    tokio::join!(review, deliver);
}

async fn review_all(gateway: &Gateway, settings: &WarningSettings) {
    // While the store fails the notes wait, and the log is spared a line for every round.
    if !gateway.store.ledger.is_available() || !gateway.store.is_reachable() {
        return;
    }
    let due = gateway.limiter.take_reviews();
    let holders = due
        .iter()
        .filter_map(|(tenant, scope)| gateway.store.directory.holder(tenant, scope.clone()));
    if warn_of(gateway, settings, holders.collect()).await.is_err() {
        for (tenant, scope) in due {
            gateway.limiter.review(&tenant, scope);
        }
    }
}

async fn warn_of(
    gateway: &Gateway,
    settings: &WarningSettings,
    mut holders: Vec<Holder>,
) -> Result<(), ApiError> {
    let mut warnings = Vec::new();
    holders.retain(|holder| holder.limits().has_budgets());
    for some in holders.chunks(REVIEWS_AT_ONCE) {
        let reviews = some.iter().map(|holder| gateway.limiter.passed(holder, settings.warn_at));
        for (holder, passed) in some.iter().zip(try_join_all(reviews).await?) {
            let warning = |budget| Warning::new(holder.tenant.name.clone(), &holder.scope, budget);
            warnings.extend(passed.into_iter().map(warning));
        }
        // The thread has other work, and a crowd of end users may be due at once.
        tokio::task::yield_now().await;
    }
    if !warnings.is_empty() {
        let new = gateway.store.warnings.keep_new(warnings, settings.webhook.is_some()).await?;
        for warning in new.iter() {
            gateway.telemetry.warn(warning);
        }
    }
    Ok(())
}
