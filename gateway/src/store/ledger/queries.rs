//! Reading the ledger, up to the last receipt that was recorded.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rusqlite::Connection;

use super::usage::{self, Entry, Question, Report, ReportError, Scope};
use super::{Cursor, Filter, Ledger, Page, search};
use crate::meter::id::RequestId;
use crate::meter::receipt::Receipt;
use crate::meter::time::Timestamp;
use crate::meter::totals::Totals;
use crate::quota::calendar::{Windows, Zone};
use crate::store::StoreError;

/// How long a listing waits for the latest receipts before it shows what the database has.
const LISTING_PATIENCE: Duration = Duration::from_secs(2);

impl Ledger {
    pub async fn get(&self, id: RequestId) -> Result<Option<Arc<Receipt>>, StoreError> {
        // A receipt leaves the backlog only once it is in the database, so this order misses none.
        if let Some(receipt) = self.backlog.lock().receipts.iter().rfind(|receipt| receipt.id == id)
        {
            return Ok(Some(receipt.clone()));
        }
        Ok(self
            .database
            .query(move |connection| search::by_id(connection, id))
            .await?
            .map(Arc::new))
    }

    /// Receipts, newest first.
    pub async fn list(
        &self,
        filter: Filter,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<Option<Cursor>>, StoreError> {
        self.catch_up().await;
        self.database.query(move |connection| search::page(connection, &filter, after, limit)).await
    }

    /// Gathers about the `most` latest receipts. If there are more, it tells when the oldest of those began.
    pub async fn fold<T: Send + 'static>(
        &self,
        filter: Filter,
        most: usize,
        mut gathered: T,
        gather: impl Fn(&mut T, &Receipt) + Send + 'static,
    ) -> Result<(T, Option<Timestamp>), StoreError> {
        const PAGE: u32 = 1_000;
        self.catch_up().await;
        let read = move |connection: &Connection| {
            let mut after = None;
            for _ in 0..most.div_ceil(PAGE as usize) {
                let page = search::page(connection, &filter, after, PAGE)?;
                page.receipts.iter().for_each(|receipt| gather(&mut gathered, receipt));
                after = page.next;
                if after.is_none() {
                    break;
                }
            }
            Ok((gathered, after.map(|it| Timestamp::from_unix_us(it.started_at))))
        };
        self.database.query(read).await
    }

    /// Receipts in the order in which they were stored, from after the one numbered `after`.
    pub async fn feed(
        &self,
        filter: Filter,
        after: i64,
        limit: u32,
    ) -> Result<Page<i64>, StoreError> {
        self.catch_up().await;
        self.database.query(move |connection| search::feed(connection, &filter, after, limit)).await
    }

    pub async fn report(&self, question: Question) -> Result<Report, ReportError> {
        // A bill that is short of its latest receipts would look no different from a whole one.
        if !self.catch_up().await {
            return Err(StoreError::Behind.into());
        }
        self.database.run(|connection| usage::answer(&*connection.transaction()?, question)).await
    }

    /// Gives `take` what has been spent in the present periods, with nothing recorded in between.
    pub async fn read_spend(
        self: &Arc<Self>,
        scope: Scope,
        zone: Zone,
        take: impl FnOnce(Windows, [Totals; 4]) + Send + 'static,
    ) -> Result<(), StoreError> {
        let ledger = self.clone();
        let read = move |connection: &mut Connection| loop {
            let _still = ledger.moving.lock();
            let windows = zone.windows_at(SystemTime::now().into());
            let (snapshot, mut sums) = (connection.transaction()?, [Totals::default(); 4]);
            for (sum, window) in sums.iter_mut().zip(windows.each) {
                *sum = usage::total(&snapshot, &scope, window)?;
            }
            let backlog = ledger.backlog.lock();
            // If midnight has passed meanwhile, the new day's first receipts would be missed.
            if zone.windows_at(SystemTime::now().into()).each != windows.each {
                continue;
            }
            let may_count = |it: &&Arc<Receipt>| scope.tenant.as_deref() == Some(&it.tenant);
            let entries = backlog.receipts.iter().filter(may_count).map(|it| Entry::of(it));
            for entry in entries.filter(|entry| entry.is_in(&scope)) {
                let sums = sums.iter_mut().zip(windows.each).filter(|it| it.1.contains(entry.at));
                sums.for_each(|(sum, _)| sum.add(&entry.totals));
            }
            take(windows, sums);
            return Ok(());
        };
        self.database.run(read).await
    }

    /// Waits, though not for long, until all that has been recorded is in the database, and tells if it is.
    pub async fn catch_up(&self) -> bool {
        let recorded = self.backlog.lock().recorded;
        self.hurry(|progress| progress.in_database >= recorded, LISTING_PATIENCE).await
    }
}
