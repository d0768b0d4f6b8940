//! Everything that outlives the process: the ledger, tenants and keys, in one SQLite database.

mod admin_token;
mod backup;
mod benchmarks;
mod columns;
mod database;
mod directory;
mod facts;
pub mod ledger;
mod migrations;
mod secrets;
mod warnings;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::admin_token::AdminTokens;
pub use self::backup::back_up;
pub use self::benchmarks::{Benchmark, Benchmarks};
use self::database::Database;
pub use self::directory::{
    Actor, AuditEntry, Caller, Directory, DirectoryError, Holder, Key, KeySettings, Metadata,
    NewKey, Priority, Tenant, TenantSettings, Weight,
};
use self::ledger::Ledger;
pub use self::secrets::Digest;
pub use self::warnings::{StoredWarning, Warning, Warnings};
use crate::config::Config;

pub struct Store {
    pub ledger: Arc<Ledger>,
    pub directory: Directory,
    pub warnings: Warnings,
    pub benchmarks: Benchmarks,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Sqlite(rusqlite::Error),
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
    #[error("the latest receipts are not in the database yet; another program may hold its lock")]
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
    /// Opens the store in `folder`, making or migrating it, and recovers what dead processes left.
    pub fn open(folder: &Path, config: &Config) -> Result<Store, StoreError> {
        make_private_folder(folder)?;
        let database = Arc::new(Database::open(folder)?);
        let former_currency = config.ledger.former_currency.as_ref().map(|code| &*code.0);
        database.with(|it| facts::keep_currency(it, &config.currency, former_currency))?;
        Ok(Store {
            directory: Directory::load(database.clone())?,
            warnings: Warnings(database.clone()),
            benchmarks: Benchmarks(database.clone()),
            ledger: Ledger::open(folder, database, &config.ledger)?,
        })
    }
}

pub fn make_private_folder(path: &Path) -> Result<(), StoreError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

/// Names the file in an I/O error.
fn at(path: &Path) -> impl FnOnce(std::io::Error) -> StoreError {
    move |cause| StoreError::File { path: path.to_owned(), cause }
}
