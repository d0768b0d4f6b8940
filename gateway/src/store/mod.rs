//! Everything that outlives the process: the ledger, tenants and keys, in one SQLite database
//! or in a cluster's PostgreSQL.

mod admin_token;
mod backup;
mod benchmarks;
pub mod cluster;
mod database;
mod directory;
mod facts;
pub mod ledger;
mod migrations;
mod replicas;
mod secrets;
mod sql;
mod warnings;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::admin_token::AdminTokens;
pub use self::backup::back_up;
pub use self::benchmarks::{Benchmark, Benchmarks};
use self::cluster::Membership;
use self::database::Database;
pub use self::directory::{
    Actor, AuditEntry, Caller, Directory, DirectoryError, Holder, Key, KeySettings, Metadata,
    NewKey, Priority, Tenant, TenantSettings, Weight,
};
use self::facts::Currency;
use self::ledger::Ledger;
pub use self::replicas::Replica;
pub use self::secrets::Digest;
pub use self::warnings::{StoredWarning, Warning, Warnings};
use crate::config::Config;

pub struct Store {
    pub ledger: Arc<Ledger>,
    pub directory: Directory,
    pub warnings: Warnings,
    pub benchmarks: Benchmarks,
    /// Of a replica.
    pub membership: Option<Arc<Membership>>,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Sqlite(rusqlite::Error),
    #[error("PostgreSQL: {0}")]
    Postgres(String),
    #[error("PostgreSQL cannot be reached: {0}")]
    Unreachable(String),
    #[error("column {0} of a row has a value that this release cannot read")]
    Unreadable(usize),
    /// The data folder is not what the configuration takes it for.
    #[error("{0}")]
    Misplaced(&'static str),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: std::io::Error },
    #[error(
        "the database has format {found}, but this release knows only up to {known}; run a newer Tacho"
    )]
    FromTheFuture { found: usize, known: usize },
    #[error("the database was not made by Tacho; choose another data folder")]
    Foreign,
    #[error(
        "its costs are in {stored}, but `currency` is {configured}; set that back, or, if they were in {configured} all along, set `former_currency = \"{stored}\"` under [ledger]"
    )]
    OtherCurrency { stored: String, configured: String },
    #[error(
        "the latest receipts are not in the database yet; another program may hold its lock, or a replica may be catching up"
    )]
    Behind,
    #[error("the query did not finish")]
    Abandoned,
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        StoreError::Sqlite(error)
    }
}

impl Store {
    /// Opens the store in `folder`, making or migrating it, and recovers what dead processes left. It blocks.
    pub fn open(folder: &Path, config: &Config) -> Result<Store, StoreError> {
        make_private_folder(folder)?;
        if let Some(settings) = &config.cluster {
            return cluster::join(folder, config, settings);
        }
        cluster::require_fit_for_a_single_node(folder)?;
        let database = Database::open(folder, migrations::SINGLE)?;
        let directory = Directory::new(database.clone());
        database.with(|connection| {
            facts::keep_currency(connection, &Currency::of(config))?;
            directory.catch_up_on(connection)
        })?;
        let ledger = Ledger::open(folder, database.clone(), None, &config.ledger)?;
        Ok(Store::on(database, ledger, directory, None))
    }

    fn on(
        database: Arc<Database>,
        ledger: Arc<Ledger>,
        directory: Directory,
        membership: Option<Arc<Membership>>,
    ) -> Store {
        let (warnings, benchmarks) = (Warnings(database.clone()), Benchmarks(database));
        Store { ledger, directory, warnings, benchmarks, membership }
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
        let outage = self.membership.as_ref().and_then(|it| it.outage());
        outage.map_or(Ok(()), |cause| Err(StoreError::Unreachable(cause)))
    }
}

pub fn make_private_folder(path: &Path) -> Result<(), StoreError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

/// Names the file in an I/O error.
fn at(path: &Path) -> impl FnOnce(std::io::Error) -> StoreError {
    move |cause| StoreError::File { path: path.to_owned(), cause }
}
