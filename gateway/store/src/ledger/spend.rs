//! What budgets are read from.

use std::sync::Arc;

use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::totals::Totals;
use tacho_core::quota::calendar::{Windows, Zone};
use tokio::runtime::Handle;

use super::usage::{self, Entry, Scope};
use super::{Ledger, outbox, search};
use crate::sql::{Connection, Result};
use crate::wall_clock;

/// What is stored of some owners' spending, at one moment.
pub struct SpendSnapshot {
    /// The totals for each owner, in each of the windows.
    pub spent: Vec<[Totals; 4]>,
    /// The requests, of those that were asked about, that are part of these totals.
    pub counted: Vec<String>,
}

impl Ledger {
    /// Gives `take` what a tenant or a key has spent in the present periods, with nothing recorded in between.
    pub async fn read_spend(
        self: &Arc<Self>,
        (tenant, key_id): (Arc<str>, Option<Arc<str>>),
        zone: Zone,
        take: impl FnOnce(Windows, [Totals; 4]) + Send + 'static,
    ) -> Result<()> {
        let ledger = self.clone();
        let scope = scope(&tenant, &key_id);
        let read = move |connection: &Connection| loop {
            let _still = ledger.pause_writes();
            let windows = zone.windows_at(wall_clock::now());
            let mut sums = stored(&*connection.snapshot()?, &scope, &windows)?;
            let mut add = |receipt: &Receipt| {
                let entry = Some(Entry::of(receipt)).filter(|entry| entry.is_in(&scope));
                for (sum, window) in sums.iter_mut().zip(windows.each) {
                    for entry in entry.iter().filter(|entry| window.contains(entry.at)) {
                        sum.add(&entry.sums.totals);
                    }
                }
            };
            let _outbox_still = ledger.outbox.as_ref().map(|_| ledger.commit_lock.lock());
            if let Some(replica) = &ledger.outbox {
                replica.database.with(|local| outbox::each_of(local, &tenant, &mut add))?;
            }
            let backlog = ledger.backlog.lock();
            // If midnight has passed meanwhile, the new day's first receipts would be missed.
            if zone.windows_at(wall_clock::now()).each != windows.each {
                continue;
            }
            for receipt in backlog.receipts.iter().filter(|receipt| receipt.tenant == tenant) {
                add(receipt);
            }
            take(windows, sums);
            return Ok(());
        };
        self.primary_database.run(read).await
    }

    /// `owners` are keys of the tenant, or `None` for itself. `requests` is awaited only once the moment is
    /// fixed, so it misses none that the statement counts. If it gives none, there is no statement.
    pub async fn spend_snapshot(
        &self,
        tenant: Arc<str>,
        owners: Vec<Option<Arc<str>>>,
        windows: Windows,
        requests: impl Future<Output = Option<Vec<String>>> + Send + 'static,
    ) -> Result<Option<SpendSnapshot>> {
        let runtime = Handle::current();
        let read = move |connection: &Connection| {
            let snapshot = connection.snapshot()?;
            let spent =
                owners.iter().map(|owner| stored(&snapshot, &scope(&tenant, owner), &windows));
            let spent = spent.collect::<Result<_>>()?;
            let Some(requests) = runtime.block_on(requests) else { return Ok(None) };
            Ok(Some(SpendSnapshot { spent, counted: search::stored(&snapshot, &requests)? }))
        };
        self.primary_database.run(read).await
    }
}

fn scope(tenant: &str, key_id: &Option<Arc<str>>) -> Scope {
    Scope {
        tenant: Some(tenant.into()),
        key_id: key_id.as_deref().map(Into::into),
        ..Scope::default()
    }
}

fn stored(snapshot: &Connection, scope: &Scope, windows: &Windows) -> Result<[Totals; 4]> {
    let mut sums = [Totals::default(); 4];
    for (sum, window) in sums.iter_mut().zip(windows.each) {
        *sum = usage::total(snapshot, scope, window)?;
    }
    Ok(sums)
}
