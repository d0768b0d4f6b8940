//! Keeps a replica, and the cluster's counters, in line with what is changed elsewhere.

use std::sync::Arc;
use std::time::Duration;

use super::Gateway;

const DRAIN_INTERVAL: Duration = Duration::from_millis(250);

/// How often budgets that go on locally are read from the ledger, to count what other replicas have spent.
const LOCAL_RELOAD_INTERVAL: Duration = Duration::from_secs(1);

impl Gateway {
    /// After a budget or an adjustment has been stored, brings the counters and the warnings in line.
    pub async fn recount(&self, tenant: &str, key_id: Option<&str>) {
        let holders = [None].into_iter().chain(key_id.map(Some));
        let holders = holders.filter_map(|owner| self.store.directory.holder(tenant, owner));
        let holders = holders.filter(|holder| holder.limits().has_budgets()).collect::<Vec<_>>();
        let owners = holders.iter().map(|holder| holder.key_id().cloned()).collect::<Vec<_>>();
        if let Some((cluster, first)) = self.cluster.as_ref().zip(holders.first()) {
            // Valkey has not heard of what was spent while there was no budget.
            tokio::join!(self.gather_receipts(), self.store.ledger.catch_up());
            let name = &first.tenant.name;
            let zone = &first.tenant.settings.timezone;
            cluster.counters.recount(name, zone, owners.clone()).await;
        }
        for owner in owners.into_iter() {
            self.limiter.review(tenant, owner);
        }
    }

    /// Answers the other replicas, and follows what they change. On a replica it never returns.
    pub async fn serve_peers(self: Arc<Self>) {
        let Some(cluster) = &self.cluster else { return };
        let follow_drains = async {
            loop {
                tokio::time::sleep(DRAIN_INTERVAL).await;
                self.apply_drains();
            }
        };
        let follow_spend = async {
            loop {
                tokio::time::sleep(LOCAL_RELOAD_INTERVAL).await;
                if cluster.outage().is_some() && self.store.is_reachable() {
                    self.store.ledger.invalidate_spend().await;
                }
            }
        };
        tokio::join!(self.answer_peers(cluster), follow_drains, follow_spend);
    }
}
