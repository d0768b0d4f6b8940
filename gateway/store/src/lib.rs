//! Everything that outlives the process: the ledger, tenants and keys, in one SQLite database
//! or in a cluster's PostgreSQL.

mod admin_token;
mod backup;
mod benchmarks;
pub mod cluster;
mod database;
mod directory;
mod error;
mod facts;
mod folder;
mod foreign;
pub mod ledger;
mod migrations;
mod name_search;
mod prices;
mod queue_refusals;
mod replicas;
mod secrets;
mod sessions;
mod settings;
mod sql;
pub mod wall_clock;
mod warnings;

use std::path::Path;
use std::sync::Arc;

pub use self::admin_token::AdminTokens;
pub use self::backup::back_up;
pub use self::benchmarks::{Benchmark, Benchmarks};
use self::cluster::Membership;
use self::database::Database;
pub use self::directory::{
    ANONYMOUS_KEY_ID, Actor, AuditEntry, AuditFilter, Caller, Directory, DirectoryError,
    EndUserSettings, Holder, JWT_KEY_ID, Key, KeyFilter, KeyOrder, KeySettings, KeyState, Metadata,
    NewKey, Priority, Tenant, TenantSettings, Weight, apply, trimmed_name,
};
pub use self::error::StoreError;
pub use self::folder::make_private_folder;
pub use self::foreign::query_foreign_database;
use self::ledger::Ledger;
use self::ledger::traffic::RefusalCounts;
pub use self::name_search::NameSearch;
pub use self::prices::{CatalogVersion, Prices, StoredCatalog, TargetPrice, ValueChange};
pub use self::queue_refusals::{QueueRefusal, QueueRefusals};
pub use self::replicas::Replica;
pub use self::secrets::Digest;
pub use self::sessions::{Person, Sessions};
pub use self::settings::{
    Currency, Durability, LedgerSettings, PostgresSettings, ReplicaSettings, Settings,
};
pub use self::warnings::{StoredWarning, Warning, Warnings};

pub struct Store {
    pub ledger: Arc<Ledger>,
    pub directory: Directory,
    pub warnings: Warnings,
    pub benchmarks: Benchmarks,
    pub queue_refusals: QueueRefusals,
    pub refusal_counts: RefusalCounts,
    pub sessions: Sessions,
    pub prices: Prices,
    /// `None` on a single node.
    pub membership: Option<Arc<Membership>>,
}

impl Store {
    /// Opens the store in `folder`, making or migrating it, and recovers what dead processes left. It blocks.
    pub fn open(folder: &Path, settings: &Settings) -> Result<Store, StoreError> {
        make_private_folder(folder)?;
        if let Some(replica) = &settings.replica {
            return cluster::join(folder, settings, replica);
        }
        // Two processes would each spend the whole of a budget. Those of an upgrade share their holds.
        let _starting =
            (!settings.is_upgrade).then(|| folder::lock_for_start(folder)).transpose()?;
        cluster::require_fit_for_a_single_node(folder)?;
        let database = Database::open(folder, migrations::SINGLE)?;
        let directory = Directory::new(database.clone());
        database.with(|connection| {
            facts::keep_currency(connection, &settings.currency)?;
            directory.catch_up_on(connection)
        })?;
        let ledger = Ledger::open(folder, database.clone(), None, &settings.ledger)?;
        Ok(Store::on(database, None, ledger, directory, None))
    }

    fn on(
        database: Arc<Database>,
        local: Option<Arc<Database>>,
        ledger: Arc<Ledger>,
        directory: Directory,
        membership: Option<Arc<Membership>>,
    ) -> Store {
        let warnings = Warnings(database.clone());
        let benchmarks = Benchmarks(database.clone());
        Store {
            ledger,
            directory,
            warnings,
            benchmarks,
            queue_refusals: QueueRefusals::new(database.clone()),
            refusal_counts: RefusalCounts::new(database.clone()),
            sessions: Sessions(database.clone()),
            prices: Prices { database, local },
            membership,
        }
    }

    /// Takes in the tenants and keys that another process has changed. A replica that cannot goes on without.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        match &self.membership {
            Some(membership) => membership.refresh().await,
            None => self.directory.catch_up().await?,
        }
        Ok(())
    }

    /// Whether more than the requests' own path can be expected to work.
    pub fn is_reachable(&self) -> bool {
        self.require_reachable().is_ok()
    }

    pub fn require_reachable(&self) -> Result<(), StoreError> {
        let outage = self.membership.as_ref().and_then(|membership| membership.outage());
        outage.map_or(Ok(()), |cause| Err(StoreError::Unreachable(cause)))
    }
}

/// Names the file in an I/O error.
fn at(path: &Path) -> impl FnOnce(std::io::Error) -> StoreError {
    move |cause| StoreError::File { path: path.to_owned(), cause }
}
