//! What is kept of end users' names, and for how long.

use std::time::Duration;

use tacho_core::quota::Labels;
use tacho_store::ledger::CautiousClock;
use tacho_store::{Actor, StoreError};

use super::Gateway;
use crate::clock;

const TICK: Duration = Duration::from_secs(1);
const LONGEST_FORGET_INTERVAL: Duration = Duration::from_secs(3_600);

impl Gateway {
    pub async fn erase_end_user(
        &self,
        actor: Actor,
        tenant: String,
        name: String,
    ) -> Result<(), StoreError> {
        self.store.require_reachable()?;
        self.forget_name_anywhere(tenant.clone(), name.clone()).await;
        self.gather_all_receipts().await?;
        self.store.ledger.erase_end_user(actor, tenant.clone(), name.clone()).await?;
        self.store.catch_up().await?;
        self.recount(&tenant, &Labels { end_user: Some(&name), ..Labels::of_owner(None) }).await;
        Ok(())
    }

    /// Tells the store the bounds of `[attribution]`, and returns whether it could.
    pub async fn store_label_bounds(&self) -> bool {
        self.store.is_reachable()
            && self
                .store
                .ledger
                .set_label_bounds(self.setup().config.attribution.bounds())
                .await
                .is_ok()
    }

    /// Follows `[attribution]`: its bounds, and `forget_end_users_after`. It never returns.
    pub async fn maintain_end_users(&self) {
        let mut stored_bounds = None;
        let mut wall_clock = CautiousClock::default();
        let mut last_round = None;
        loop {
            tokio::time::sleep(TICK).await;
            let (bounds, kept_for) = {
                let settings = &self.setup().config.attribution;
                (Some(settings.bounds()), settings.forget_end_users_after)
            };
            if stored_bounds != bounds && self.store_label_bounds().await {
                stored_bounds = bounds;
            }
            let now = wall_clock.now();
            let Some(kept_for) = kept_for else { continue };
            if last_round
                .is_some_and(|last| clock::since(last) < LONGEST_FORGET_INTERVAL.min(kept_for / 4))
            {
                continue;
            }
            last_round = Some(clock::now());
            let horizon = now.before(kept_for);
            self.telemetry.refusals.forget_end_users_before(horizon);
            // Someone whose latest receipts are still on their way must not pass for gone.
            if self.gather_all_receipts().await.is_err() || !self.store.ledger.catch_up().await {
                continue;
            }
            match self
                .store
                .ledger
                .forget_end_users(horizon, self.store.directory.starts_of_end_user_budgets(now))
                .await
            {
                Ok(tenants) => {
                    for tenant in tenants {
                        self.recount(
                            &tenant,
                            &Labels { end_user: Some(""), ..Labels::of_owner(None) },
                        )
                        .await;
                    }
                }
                Err(error) => tracing::warn!("idle end users cannot be forgotten yet: {error}"),
            }
        }
    }
}
