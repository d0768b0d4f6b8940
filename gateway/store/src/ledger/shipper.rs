//! The thread that moves receipts from a replica's outbox into PostgreSQL.
//!
//! A receipt is marked as shipped only after its commit there, and PostgreSQL ignores an id that it has. So whatever
//! fails, each arrives once. If PostgreSQL goes back, as in a failover to a standby that lags, so does the mark.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tacho_core::quota::Spend;

use super::outbox::{self, Outbox, Shipped};
use super::outbox_erasure::OutboxErasure;
use super::outbox_marks;
use super::partitions::Width;
use super::retention::Retention;
use super::traffic::Follower;
use super::usage::Backfill;
use super::{Ledger, rows, shipments};
use crate::sql::{AdvisoryLock, Result};
use crate::{StoreError, wall_clock};

const BATCH: u32 = 2_000;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

/// The shipper's longest sleep. The ledger's writer normally wakes it sooner, after each commit.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub(super) struct Shipper {
    pub ledger: Arc<Ledger>,
    pub outbox: Arc<Outbox>,
    pub woken: Receiver<()>,
    pub partition_width: Width,
    pub retention: Retention,
    pub erasure: OutboxErasure,
    pub backfill: Backfill,
    pub traffic: Follower,
}

impl Shipper {
    /// Runs until the process ends.
    pub fn run(mut self) {
        let mut is_failing = false;
        loop {
            let shipped = self.outbox.server.is_up().then(|| self.ship_all());
            match (&shipped, is_failing) {
                (Some(Err(error)), false) => tracing::warn!("receipts wait in the outbox: {error}"),
                (Some(Ok(())), true) => tracing::info!("the outbox has been emptied"),
                _ => {}
            }
            is_failing = !matches!(shipped, Some(Ok(())));
            match shipped {
                Some(Err(_)) => std::thread::sleep(PAUSE_AFTER_FAILURE),
                _ => drop(self.woken.recv_timeout(LONGEST_SLEEP)),
            }
        }
    }

    fn ship_all(&mut self) -> Result<()> {
        loop {
            let stored = self.ledger.progress.borrow().in_database;
            let began = Instant::now();
            self.check_database()?;
            let count = self.ship_batch()?;
            let is_erasing = self.ledger.primary_database.with(|primary| {
                self.outbox.database.with(|local| self.erasure.advance(primary, local))
            })?;
            if count < BATCH as usize {
                self.ledger.progress.send_modify(|progress| {
                    progress.shipped = Some(stored);
                    progress.checked_at = Some(began);
                });
            }
            self.ledger.primary_database.with(|connection| {
                self.traffic.advance(connection, count);
                if self.backfill.advance(connection) {
                    self.retention.prune_some(connection, count, self.traffic.deletable_through());
                }
                Ok::<_, StoreError>(())
            })?;
            if count < BATCH as usize && !is_erasing {
                return Ok(());
            }
        }
    }

    /// Rewinds the outbox if PostgreSQL lacks receipts that it once had.
    fn check_database(&self) -> Result<()> {
        let Outbox { database: local, replica_id, .. } = &*self.outbox;
        let marks = local.with(outbox_marks::read)?;
        let database = &self.ledger.primary_database;
        let shipped =
            database.with(|connection| shipments::check(connection, replica_id, marks))?;
        if shipped >= marks.shipped {
            return Ok(());
        }
        let shipping = self.outbox.shipping.lock();
        local.with(|connection| outbox_marks::rewind(connection, shipped))?;
        drop(shipping);
        tracing::warn!(
            "PostgreSQL has gone back, as after a failover or a restore, so the receipts that it lacks are shipped again"
        );
        if marks.discarded > shipped {
            let most = marks.discarded - shipped;
            tracing::error!("up to {most} receipts that it lacks are no longer kept, and are lost");
        }
        Ok(())
    }

    fn ship_batch(&self) -> Result<usize> {
        let Outbox { database: local, replica_id, .. } = &*self.outbox;
        // One snapshot, since another process on this folder may be shipping too.
        let (marks, batch) = local.with(|connection| {
            let snapshot = connection.snapshot()?;
            let batch = outbox::page(&snapshot, Default::default(), 0, BATCH)?;
            Ok::<_, StoreError>((outbox_marks::read(&snapshot)?, batch))
        })?;
        // With nothing left to ship again, the mark must still reach where it was, or budgets would wait for ever.
        let last = batch.last().map_or(marks.highest, |(_, seq)| *seq);
        if last <= marks.shipped {
            local.with(|connection| outbox_marks::discard_old(connection, wall_clock::now()))?;
            return Ok(0);
        }
        let shipping = self.outbox.shipping.lock();
        self.ledger.primary_database.with(|connection| {
            let transaction = connection.write_with_shared_lock(AdvisoryLock::Numbering)?;
            let receipts: Vec<_> = batch.iter().map(|(receipt, _)| receipt).collect();
            rows::insert_partitioned(&transaction, &receipts, self.partition_width)?;
            if !shipments::advance(&transaction, replica_id, marks.shipped, last)? {
                return Err(StoreError::Postgres("another server has taken over".into()));
            }
            transaction.commit()
        })?;
        local.with(|connection| outbox_marks::note_shipped(connection, last, wall_clock::now()))?;
        drop(shipping);
        let count = batch.len();
        let shipped_batch = batch.into_iter().map(|(receipt, _)| Shipped {
            is_free: Spend::of(&receipt) == Spend::default(),
            id: receipt.id,
            tenant: receipt.tenant,
            key_id: receipt.key_id,
            end_user: receipt.end_user.unwrap_or_default(),
            model: receipt.model,
            tags: receipt.tags,
        });
        let _ = self.outbox.shipped_batch.try_send(shipped_batch.collect());
        Ok(count)
    }
}
