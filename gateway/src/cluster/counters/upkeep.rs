//! What keeps the shared counters true, apart from any request. None of these loops returns.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::Counters;
use crate::cluster::valkey::Away;
use crate::quota::{Holding, Spend};
use crate::store::ledger::Shipped;

/// A script holds up all of Valkey, so none is given more than takes a millisecond or two.
const REQUESTS_AT_ONCE: usize = 250;
const OWNERS_AT_ONCE: usize = 16;

const RELOAD_INTERVAL: Duration = Duration::from_millis(250);

/// While a reload is in the way. Any that wait for longer are left to a later one.
const FORGET_ATTEMPTS: u32 = 20;
const FORGET_PAUSE: Duration = Duration::from_millis(25);

impl Counters {
    /// It begins with a renewal, which enters again what Valkey has lost or never had.
    pub(in crate::cluster) async fn keep_holds_alive(&self) {
        loop {
            let _ = self.renew().await;
            tokio::time::sleep(self.lease / 4).await;
        }
    }

    pub(in crate::cluster) async fn follow_shipments(
        &self,
        mut news: mpsc::Receiver<Vec<Shipped>>,
    ) {
        while let Some(batch) = news.recv().await {
            let mut by_tenant = HashMap::<_, Vec<_>>::new();
            for it in batch.into_iter().filter(|it| self.has_budgets(it)) {
                let owners = [None, Some(it.key_id.clone())];
                self.charged.lock().extend(owners.map(|owner| (it.tenant.clone(), owner)));
                by_tenant.entry(it.tenant.clone()).or_default().push(it);
            }
            let chunks = by_tenant.iter().flat_map(|(tenant, all)| {
                all.chunks(REQUESTS_AT_ONCE).map(move |shipped| self.forget(tenant, shipped))
            });
            futures_util::future::join_all(Vec::from_iter(chunks)).await;
        }
    }

    pub(in crate::cluster) async fn settle_doubts(&self) {
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            if self.valkey.link().is_err() || self.membership.outage().is_some() {
                continue;
            }
            let doubtful = std::mem::take(&mut *self.doubtful.lock());
            for (tenant, owners) in doubtful {
                let Some(zone) = self.directory.zone_of(&tenant) else { continue };
                let mut owners = Vec::from_iter(owners);
                owners.retain(|it| self.owner_has_budgets(&tenant, it.as_deref()));
                for some in owners.chunks(OWNERS_AT_ONCE) {
                    if !matches!(self.reload(&tenant, &zone, some.into()).await, Ok(true)) {
                        self.doubt(&tenant, some.iter().cloned());
                    }
                }
            }
        }
    }

    /// So that a key that is seldom used does not first be missed when PostgreSQL is away.
    pub(in crate::cluster) fn doubt_all(&self) {
        for holder in self.directory.tenants_with_budgets() {
            self.doubt(&holder.tenant.name, [None]);
        }
        for (tenant, key_id) in self.directory.keys_with_budgets() {
            self.doubt(&tenant, [Some(key_id)]);
        }
    }

    async fn renew(&self) -> Result<(), Away> {
        let mut by_tenant = HashMap::<_, Vec<_>>::new();
        for it in &self.running {
            let holdings = by_tenant.entry(it.tenant.clone()).or_default();
            holdings.push((it.holding.clone(), it.estimated_input));
        }
        for (tenant, holdings) in by_tenant {
            for some in holdings.chunks(REQUESTS_AT_ONCE) {
                self.scripts(&tenant).renew(some).await?;
                // One that ended meanwhile may just have been entered again.
                let ended = some.iter().filter(|(it, _)| !self.running.contains_key(&it.id));
                for (holding, _) in Vec::from_iter(ended) {
                    let unused = Holding { amount: Spend::default(), ..holding.clone() };
                    self.scripts(&tenant).settle(&unused, false).await?;
                }
            }
        }
        Ok(())
    }

    async fn forget(&self, tenant: &Arc<str>, shipped: &[Shipped]) {
        let ids = Vec::from_iter(shipped.iter().map(|it| it.id.as_str()));
        let mut unsettled = Vec::from_iter(0..shipped.len());
        for _ in 0..FORGET_ATTEMPTS {
            match self.scripts(tenant).forget(&ids).await {
                Ok(None) => tokio::time::sleep(FORGET_PAUSE).await,
                Ok(Some(positions)) => {
                    unsettled = positions;
                    unsettled.retain(|it| shipped.get(*it).is_some_and(|it| !it.is_free));
                    break;
                }
                Err(Away) => break,
            }
        }
        for position in unsettled {
            self.doubt(tenant, [None, Some(shipped[position].key_id.clone())]);
        }
    }

    fn has_budgets(&self, Shipped { tenant, key_id, .. }: &Shipped) -> bool {
        [None, Some(&**key_id)].into_iter().any(|owner| self.owner_has_budgets(tenant, owner))
    }

    fn owner_has_budgets(&self, tenant: &str, key_id: Option<&str>) -> bool {
        self.directory.holder(tenant, key_id).is_some_and(|it| !it.limits().budgets.is_empty())
    }
}
