//! What keeps the shared counters true, apart from any request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::{HoldRecord, Scope, Spend};
use tacho_store::ledger::Shipped;
use tokio::sync::mpsc;

use super::scripts::{Kind, OtherParts};
use super::{Counters, RELOADED_AT_ONCE};
use crate::cluster::valkey::ValkeyUnavailable;

/// A script holds up all of Valkey, so none is given more than takes a millisecond or two.
const REQUESTS_AT_ONCE: usize = 250;
const CALLS_AT_ONCE: usize = 16;
const RECEIPTS_IN_A_PAGE: u32 = 2_000;

const RELOAD_INTERVAL: Duration = Duration::from_millis(250);

/// While a reload is in the way. Any that wait for longer are left to a later one.
const FORGET_ATTEMPTS: u32 = 20;
const FORGET_BACKOFF: Duration = Duration::from_millis(25);

impl Counters {
    /// Enters what Valkey has lost or never had: running requests, and receipts that cannot be shipped yet.
    /// `unheard_since` is from when it may lack them, or `None` if this process cannot know.
    pub(in crate::cluster) async fn restore_holds(
        &self,
        unheard_since: Option<Timestamp>,
    ) -> Result<(), ValkeyUnavailable> {
        self.renew().await?;
        if self.ledger.catch_up().await {
            return Ok(());
        }
        self.ledger.store_now().await;
        let kind = unheard_since.map_or(Kind::PerhapsRepeated, |_| Kind::Budgeted);
        let since = unheard_since.unwrap_or_default();
        let mut after = 0;
        // An outbox that cannot be read has been reported by its shipper.
        while let Ok(page) = self.ledger.unshipped(since, after, RECEIPTS_IN_A_PAGE).await {
            let is_last = page.len() < RECEIPTS_IN_A_PAGE as usize;
            let mut by_tenant = HashMap::<_, Vec<_>>::new();
            for (receipt, seq) in page {
                after = seq;
                if let Some(used) = self.budgeted_use(&receipt) {
                    by_tenant.entry(receipt.tenant).or_default().push(used);
                }
            }
            join_bounded(
                in_parts(&by_tenant)
                    .map(|(tenant, used)| self.settle(tenant, used, kind))
                    .collect::<Vec<_>>(),
            )
            .await?;
            if is_last {
                break;
            }
        }
        Ok(())
    }

    /// This loop and the next two never end.
    pub(in crate::cluster) async fn keep_holds_alive(&self) {
        loop {
            tokio::time::sleep(self.lease / 4).await;
            let _ = self.renew().await;
        }
    }

    pub(in crate::cluster) async fn follow_shipments(
        &self,
        mut shipped_batch: mpsc::Receiver<Vec<Shipped>>,
    ) {
        while let Some(batch) = shipped_batch.recv().await {
            let mut by_tenant = HashMap::<_, Vec<_>>::new();
            for request in batch {
                let scopes = self.budgeted_scopes(&request);
                if !scopes.is_empty() {
                    self.charged
                        .lock()
                        .extend(scopes.into_iter().map(|scope| (request.tenant.clone(), scope)));
                    by_tenant.entry(request.tenant.clone()).or_default().push(request);
                }
            }
            let calls = in_parts(&by_tenant)
                .map(|(tenant, part)| self.forget(tenant, part))
                .collect::<Vec<_>>();
            stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).collect::<()>().await;
        }
    }

    pub(in crate::cluster) async fn reload_uncertain(self: &Arc<Self>) {
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            if self.valkey.link().is_err() || self.membership.outage().is_some() {
                continue;
            }
            let doubtful = std::mem::take(&mut *self.doubtful.lock());
            for (tenant, scopes) in doubtful {
                let Some(zone) = self.directory.zone_of(&tenant) else { continue };
                let mut scopes = Vec::from_iter(scopes);
                scopes.retain(|scope| self.directory.has_budgets(&tenant, scope));
                for some in scopes.chunks(RELOADED_AT_ONCE) {
                    if !matches!(
                        self.reload(&tenant, &zone, some.into(), OtherParts::Unaffected).await,
                        Ok(true)
                    ) {
                        self.mark_uncertain(&tenant, some.iter().cloned());
                    }
                }
            }
        }
    }

    /// Has every budget loaded, so that a key that is seldom used is not first missed when PostgreSQL is away.
    pub(in crate::cluster) fn mark_all_uncertain(&self) {
        for holder in self.directory.holders_with_budgets() {
            self.mark_uncertain(&holder.tenant.name, [holder.scope]);
        }
    }

    async fn renew(&self) -> Result<(), ValkeyUnavailable> {
        let mut by_tenant = HashMap::<_, Vec<_>>::new();
        for request in &self.running {
            let hold_records = by_tenant.entry(request.tenant.clone()).or_default();
            hold_records.push((request.hold_record.clone(), request.expected_tokens));
        }
        join_bounded(
            in_parts(&by_tenant)
                .map(|(tenant, part)| self.renew_some(tenant, part))
                .collect::<Vec<_>>(),
        )
        .await
    }

    async fn renew_some(
        &self,
        tenant: &Arc<str>,
        hold_records: &[(HoldRecord, u64)],
    ) -> Result<(), ValkeyUnavailable> {
        self.scripts(tenant).renew(hold_records).await?;
        // A request that ended meanwhile may just have been entered again.
        let ended = hold_records
            .iter()
            .filter(|(hold_record, _)| !self.running.contains_key(&hold_record.id));
        let unused = ended
            .map(|(hold_record, _)| HoldRecord { amount: Spend::default(), ..hold_record.clone() })
            .collect::<Vec<_>>();
        if unused.is_empty() {
            Ok(())
        } else {
            self.settle(tenant, &unused, Kind::Unbudgeted).await
        }
    }

    async fn forget(&self, tenant: &Arc<str>, shipped: &[Shipped]) {
        let ids = shipped.iter().map(|receipt| receipt.id.as_str()).collect::<Vec<_>>();
        let mut unsettled = (0..shipped.len()).collect::<Vec<_>>();
        for _ in 0..FORGET_ATTEMPTS {
            match self.scripts(tenant).forget(&ids).await {
                Ok(None) => tokio::time::sleep(FORGET_BACKOFF).await,
                Ok(Some(positions)) => {
                    unsettled = positions;
                    unsettled.retain(|id| shipped.get(*id).is_some_and(|receipt| !receipt.is_free));
                    break;
                }
                Err(ValkeyUnavailable) => break,
            }
        }
        for position in unsettled {
            self.mark_uncertain(tenant, self.budgeted_scopes(&shipped[position]));
        }
    }

    fn budgeted_scopes(&self, shipped: &Shipped) -> Vec<Scope> {
        self.directory.budgeted_scopes(&shipped.tenant, &shipped.labels())
    }
}

fn in_parts<T>(by_tenant: &HashMap<Arc<str>, Vec<T>>) -> impl Iterator<Item = (&Arc<str>, &[T])> {
    by_tenant
        .iter()
        .flat_map(|(tenant, all)| all.chunks(REQUESTS_AT_ONCE).map(move |part| (tenant, part)))
}

async fn join_bounded(
    calls: Vec<impl Future<Output = Result<(), ValkeyUnavailable>>>,
) -> Result<(), ValkeyUnavailable> {
    stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).try_collect().await
}
