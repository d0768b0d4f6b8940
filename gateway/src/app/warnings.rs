//! Warns of budgets that have passed a share. It works apart from requests, which only leave it a note.

use std::sync::Arc;
use std::time::Duration;

use tacho_core::api::error::ApiError;
use tacho_store::{Holder, Warning};

use super::Gateway;
use crate::config::WarningSettings;
use crate::telemetry::Webhook;

const INTERVAL: Duration = Duration::from_millis(500);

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
        .filter_map(|(tenant, key_id)| gateway.store.directory.holder(tenant, key_id.as_deref()));
    if warn_of(gateway, settings, holders.collect()).await.is_err() {
        for (tenant, key_id) in due.into_iter() {
            gateway.limiter.review(&tenant, key_id);
        }
    }
}

async fn warn_of(
    gateway: &Gateway,
    settings: &WarningSettings,
    holders: Vec<Holder>,
) -> Result<(), ApiError> {
    let mut warnings = Vec::new();
    for holder in holders.iter().filter(|holder| holder.limits().has_budgets()) {
        let passed = gateway.limiter.passed(holder, settings.warn_at).await?;
        let warning =
            |budget| Warning::new(holder.tenant.name.clone(), holder.key_id().cloned(), budget);
        warnings.extend(passed.into_iter().map(warning));
    }
    if !warnings.is_empty() {
        let new = gateway.store.warnings.keep_new(warnings, settings.webhook.is_some()).await?;
        for warning in new.iter() {
            gateway.telemetry.warn(warning);
        }
    }
    Ok(())
}
