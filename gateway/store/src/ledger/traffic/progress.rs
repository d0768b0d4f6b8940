//! What the rollups of traffic hold. It is stored in the transaction that changes them, so each receipt counts once.

use serde::{Deserialize, Serialize};

use super::spans::Horizons;
use crate::facts::{self, Fact};
use crate::sql::{Connection, Json, Result};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Progress {
    /// The `seq` up to which receipts have been added, but for those that `backfill` has yet to reach.
    pub added: i64,
    pub backfill: Option<Backfill>,
    /// Retention had deleted receipts from before this time when there were no rollups yet.
    pub lost_before: i64,
    pub horizons: Horizons,
}

/// The receipts from before the migration. They are added from the latest back, so that recent periods are whole first.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Backfill {
    /// The last `seq` when the store was migrated.
    pub last: i64,
    /// The place of the oldest receipt that has been added.
    pub started_at: i64,
    pub seq: i64,
}

impl Progress {
    pub fn read(connection: &Connection) -> Result<Progress> {
        Ok(facts::get_json(connection, Fact::Traffic)?.unwrap_or_default())
    }

    pub fn write(&self, connection: &Connection) -> Result<()> {
        facts::set(connection, Fact::Traffic, Json(self))
    }

    /// The time from which no receipt is missing.
    pub fn complete_from(&self) -> i64 {
        self.backfill.map_or(self.lost_before, |backfill| backfill.started_at + 1)
    }
}
