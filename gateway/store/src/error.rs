//! Why the store failed, and what a client is told of it.

use std::path::PathBuf;

use tacho_core::api::error::{ApiError, Code};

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
    NewerSchema { found: usize, known: usize },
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

impl From<StoreError> for ApiError {
    /// The cause goes to the log, since it may name paths that a client has no business with.
    fn from(error: StoreError) -> ApiError {
        // The outage is in the log already.
        if let StoreError::Unreachable(_) = error {
            let message = "PostgreSQL cannot be reached, so this cannot be done now.";
            return ApiError::new(Code::StoreUnavailable, message);
        }
        // Being behind is usual for a while after an outage.
        if let StoreError::Behind = error {
            let message = format!("This cannot be told yet: {error}.");
            return ApiError::new(Code::LedgerUnavailable, message);
        }
        tracing::error!("the store failed: {error}");
        ApiError::new(Code::LedgerUnavailable, "The gateway's store failed. Its log has the cause.")
    }
}
