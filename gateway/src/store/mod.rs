//! Everything that outlives the process: the ledger, tenants and keys, in one SQLite database.

mod admin_token;
mod columns;
mod database;
mod directory;
pub mod ledger;
mod migrations;
mod secrets;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::admin_token::AdminTokens;
use self::database::Database;
pub use self::directory::{
    Actor, AuditEntry, Caller, Directory, DirectoryError, Key, KeySettings, Metadata, NewKey,
    Tenant, TenantSettings,
};
use self::ledger::Ledger;
pub use self::secrets::Digest;
use crate::config::Durability;

pub struct Store {
    pub ledger: Arc<Ledger>,
    pub directory: Directory,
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
    pub fn open(folder: &Path, durability: Durability) -> Result<Store, StoreError> {
        make_private_folder(folder)?;
        let database = Arc::new(Database::open(folder)?);
        Ok(Store {
            directory: Directory::load(database.clone())?,
            ledger: Ledger::open(folder, database, durability)?,
        })
    }
}

fn make_private_folder(path: &Path) -> Result<(), StoreError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

/// Names the file in an I/O error.
fn at(path: &Path) -> impl FnOnce(std::io::Error) -> StoreError {
    move |cause| StoreError::File { path: path.to_owned(), cause }
}
