//! A few connections to one database, and the threads on which they may block.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::folder::DatabaseFile;
use super::migrations::Schema;
use super::sql::postgres::{CallTimeout, Server};
use super::sql::{Connection, Result, sqlite};
use super::{StoreError, ledger};

pub(super) const FILE_NAME: &str = "tacho.db";
const MAX_QUERIES_AT_ONCE: usize = 4;
const LONGEST_QUERY: Duration = Duration::from_secs(60);

pub(super) struct Database {
    source: Source,
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
}

enum Source {
    File(DatabaseFile),
    Postgres(Arc<Server>),
}

impl Database {
    /// Makes or migrates the file in `folder`.
    pub fn open(folder: &Path, schema: Schema) -> Result<Arc<Database>> {
        let is_used = ledger::has_journal_folder(folder);
        let database =
            Database::on(Source::File(DatabaseFile::open(folder.join(FILE_NAME), is_used)?));
        database.with(|connection| {
            if schema.format_of(connection)? == 0 && is_used {
                return Err(DatabaseFile::LOST);
            }
            sqlite::enable_write_ahead_log(connection)?;
            schema.migrate(connection)
        })?;
        Ok(database)
    }

    pub fn at(server: Arc<Server>) -> Arc<Database> {
        Database::on(Source::Postgres(server))
    }

    fn on(source: Source) -> Arc<Database> {
        let permits = Arc::new(Semaphore::new(MAX_QUERIES_AT_ONCE));
        Arc::new(Database { source, idle: Mutex::default(), permits })
    }

    pub fn connect(&self) -> Result<Connection> {
        match &self.source {
            Source::File(file) => sqlite::connect(&file.path),
            Source::Postgres(server) => server.connect(CallTimeout::WhileUp(LONGEST_QUERY)),
        }
    }

    /// Fails if its file has been removed, replaced or emptied.
    pub fn require_in_place(&self) -> Result<()> {
        match &self.source {
            Source::File(file) => file.require_in_place(),
            Source::Postgres(_) => Ok(()),
        }
    }

    /// Closes the idle connections. After an outage they may lead nowhere, with nothing to show it.
    pub fn close_idle(&self) {
        self.idle.lock().clear();
    }

    /// Runs `work` on this thread.
    pub fn with<T, E: From<StoreError>>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(Connection::is_sound);
        let connection = idle.map_or_else(|| self.connect(), Ok)?;
        let result = work(&connection);
        self.idle.lock().push(connection);
        result
    }

    /// Runs `work` on a thread that may block. It finishes even if the caller stops waiting.
    pub async fn run<T, E>(
        self: &Arc<Self>,
        work: impl FnOnce(&Connection) -> Result<T, E> + Send + 'static,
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
}
