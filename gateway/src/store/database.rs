//! Connections to the SQLite database.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode};
use tokio::sync::Semaphore;

use super::{StoreError, migrations};

pub(super) const FILE_NAME: &str = "tacho.db";
const MAX_QUERIES_AT_ONCE: usize = 4;
pub(super) const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Database {
    path: PathBuf,
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
}

impl Database {
    pub fn open(folder: &Path) -> Result<Database, StoreError> {
        let permits = Arc::new(Semaphore::new(MAX_QUERIES_AT_ONCE));
        let database = Database { path: folder.join(FILE_NAME), idle: Mutex::default(), permits };
        database.with(|connection| {
            migrations::check_format(connection)?;
            enable_write_ahead_log(connection)?;
            migrations::run(connection)
        })?;
        Ok(database)
    }

    pub fn connect(&self) -> Result<Connection, StoreError> {
        let connection = Connection::open(&self.path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        connection.set_prepared_statement_cache_capacity(64);
        // Commits are few, since receipts go in batches, so each can afford to reach the disk.
        connection.execute_batch(
            "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 67108864;",
        )?;
        Ok(connection)
    }

    /// Runs `work` on this thread.
    pub fn with<T, E: From<StoreError>>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        let idle = self.idle.lock().pop();
        let mut connection = idle.map_or_else(|| self.connect(), Ok)?;
        let result = work(&mut connection);
        self.idle.lock().push(connection);
        result
    }

    /// Runs `work` on a thread that may block. It finishes even if the caller stops waiting.
    pub async fn run<T, E>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Connection) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<StoreError> + Send + 'static,
    {
        let permit = self.permits.clone().acquire_owned().await;
        let database = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            database.with(work)
        });
        task.await.map_err(|_| StoreError::Abandoned)?
    }

    /// [`Database::run`], for work that only SQLite can fail.
    pub async fn query<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.run(|connection| Ok(work(connection)?)).await
    }
}

/// SQLite does not apply its busy time-out here, and two processes may start at once.
fn enable_write_ahead_log(connection: &Connection) -> Result<(), StoreError> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match connection.pragma_update(None, "journal_mode", "WAL") {
            Err(error) if is_busy(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(10))
            }
            result => return Ok(result?),
        }
    }
}

pub(super) fn is_busy(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_linked_sqlite_is_free_of_the_wal_reset_race() {
        assert!(rusqlite::version_number() >= 3_051_003, "{}", rusqlite::version());
    }
}
