//! Reads a tenant's counters from the ledger into Valkey.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tacho_core::quota::Scope;
use tacho_core::quota::calendar::{Windows, Zone};

use tacho_store::wall_clock;

use super::scripts::OtherParts;
use super::{Counters, Unavailable};
use crate::cluster::valkey::ValkeyUnavailable;

/// A third of the time for which `lock.lua` gives the lock.
const LOCK_RENEWAL: Duration = Duration::from_secs(1);

impl Counters {
    /// Tells whether it was done. If not, another reload was in the way. It goes on even if the caller stops
    /// waiting, so that a slow PostgreSQL is waited for once.
    pub(super) async fn reload(
        self: &Arc<Self>,
        tenant: &Arc<str>,
        zone: &Zone,
        scopes: Vec<Scope>,
        other_parts: OtherParts,
    ) -> Result<bool, Unavailable> {
        if self.membership.outage().is_some() {
            return Err(Unavailable::Ledger);
        }
        let counters = self.clone();
        let tenant = tenant.clone();
        let windows = zone.windows_at(wall_clock::now());
        let task = self.runtime.spawn(async move {
            let scripts = counters.scripts(&tenant);
            let token = rand::random();
            if !scripts.lock(token, false).await? {
                return Ok(false);
            }
            let keep_lock = async {
                loop {
                    tokio::time::sleep(LOCK_RENEWAL).await;
                    if !scripts.lock(token, true).await? {
                        return Ok(false);
                    }
                }
            };
            tokio::select! {
                biased;
                result = counters.reload_under(token, &tenant, windows, scopes, other_parts) => result,
                lost = keep_lock => lost,
            }
        });
        task.await.unwrap_or(Err(Unavailable::Ledger))
    }

    async fn reload_under(
        self: &Arc<Self>,
        token: u64,
        tenant: &Arc<str>,
        windows: Windows,
        scopes: Vec<Scope>,
        other_parts: OtherParts,
    ) -> Result<bool, Unavailable> {
        let counters = self.clone();
        let name = tenant.clone();
        let entries = async move { counters.scripts(&name).entries().await.ok() };
        let statement =
            self.ledger.spend_snapshot(tenant.clone(), scopes.clone(), windows.clone(), entries);
        let statement = statement.await.map_err(|error| {
            tracing::warn!("a budget cannot be read from the ledger: {error}");
            Unavailable::Ledger
        })?;
        let statement = statement.ok_or(ValkeyUnavailable)?;
        let spent = scopes.into_iter().zip(statement.spent).collect::<Vec<_>>();
        let is_done = self
            .scripts(tenant)
            .reload(token, &windows, wall_clock::now(), other_parts, &spent, &statement.counted)
            .await?;
        self.reloads.fetch_add(is_done.into(), Ordering::Relaxed);
        Ok(is_done)
    }
}
