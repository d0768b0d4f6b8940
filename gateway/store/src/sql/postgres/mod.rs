//! Connections to PostgreSQL. No call waits for ever, even on a server that has frozen.

mod wire;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, NoTls, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Connection, Result, Row, Value};
use crate::{PostgresSettings, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_STATEMENTS: usize = 256;

/// How many statements may be on their way at once.
const PIPELINE: usize = 256;

/// A replica that freezes in a transaction must not hold up the others. A commit is what lets a receipt leave
/// its outbox, so it must have reached the disk. Queries are short, so compiling them would be most of their time.
const SESSION_SETTINGS: &str = "
    SET idle_in_transaction_session_timeout = '15s';
    SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub struct Server {
    config: Config,
    tls: Option<MakeRustlsConnect>,
    /// This runtime drives the sockets. A runtime cannot be dropped from within another, so it lasts as long as the
    /// process.
    runtime: &'static Runtime,
    /// Why it cannot be used, while that is so.
    pub outage: watch::Sender<Option<String>>,
}

/// How long a call may wait for an answer.
#[derive(Clone, Copy)]
pub enum CallTimeout {
    /// Waits this long, whatever is known of the server.
    Alone(Duration),
    /// Waits this long, and not at all during an outage.
    WhileUp(Duration),
}

pub struct Session {
    server: Arc<Server>,
    client: Client,
    driver: AbortHandle,
    max_wait: CallTimeout,
    statements: RefCell<HashMap<String, Statement>>,
    is_broken: Cell<bool>,
}

impl Server {
    pub fn new(settings: &PostgresSettings) -> Result<Arc<Server>> {
        let tls = settings.tls.clone().map(MakeRustlsConnect::new);
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("postgres").enable_all().build();
        let runtime = runtime.map_err(|error| StoreError::Postgres(error.to_string()))?;
        Ok(Arc::new(Server {
            config: settings.client.clone(),
            tls,
            runtime: Box::leak(Box::new(runtime)),
            outage: watch::Sender::new(None),
        }))
    }

    pub fn is_up(&self) -> bool {
        self.outage.borrow().is_none()
    }

    pub fn connect(self: &Arc<Self>, max_wait: CallTimeout) -> Result<Connection> {
        let connect = async {
            Ok(match self.tls.clone() {
                Some(tls) => self
                    .config
                    .connect(tls)
                    .await
                    .map(|(client, connection)| (client, tokio::spawn(connection)))?,
                None => self
                    .config
                    .connect(NoTls)
                    .await
                    .map(|(client, connection)| (client, tokio::spawn(connection)))?,
            })
        };
        let (CallTimeout::Alone(limit) | CallTimeout::WhileUp(limit)) = max_wait;
        let to_connect = match max_wait {
            CallTimeout::Alone(_) => CallTimeout::Alone(CONNECT_TIMEOUT),
            CallTimeout::WhileUp(_) => CallTimeout::WhileUp(CONNECT_TIMEOUT),
        };
        let (client, driver) = self.runtime.block_on(self.within(to_connect, connect))?;
        let session = Session {
            server: self.clone(),
            client,
            driver: driver.abort_handle(),
            max_wait,
            statements: RefCell::default(),
            is_broken: false.into(),
        };
        let ms = limit.as_millis();
        session.script(&format!("SET statement_timeout = {ms}; {SESSION_SETTINGS}"))?;
        Ok(Connection::Postgres(session))
    }

    async fn within<T>(
        &self,
        max_wait: CallTimeout,
        call: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        let (CallTimeout::Alone(limit) | CallTimeout::WhileUp(limit)) = max_wait;
        let mut outage = self.outage.subscribe();
        let cause = async { outage.wait_for(Option::is_some).await.ok()?.clone() };
        tokio::select! {
            biased;
            Some(cause) = cause, if matches!(max_wait, CallTimeout::WhileUp(_)) => Err(StoreError::Unreachable(cause)),
            answer = call => Ok(answer?),
            () = tokio::time::sleep(limit) => Err(StoreError::Unreachable(format!("no answer in {limit:?}"))),
        }
    }
}

impl Session {
    pub(super) fn is_sound(&self) -> bool {
        !self.is_broken.get() && !self.client.is_closed()
    }

    pub(super) fn script(&self, sql: &str) -> Result<()> {
        self.server.runtime.block_on(self.call(self.client.batch_execute(sql)))
    }

    pub(super) fn execute_each<'a>(
        &self,
        sql: &str,
        sets: impl IntoIterator<Item: AsRef<[Value<'a>]>>,
    ) -> Result<Vec<u64>> {
        self.server.runtime.block_on(async {
            let statement = &self.prepared(sql).await?;
            let calls = stream::iter(sets)
                .map(|set| async move { self.client.execute_raw(statement, set.as_ref()).await });
            self.call(calls.buffered(PIPELINE).try_collect()).await
        })
    }

    pub(super) fn each<E: From<StoreError>>(
        &self,
        sql: &str,
        values: &[Value<'_>],
        visit: &mut dyn FnMut(&dyn Row) -> Result<(), E>,
    ) -> Result<(), E> {
        self.server.runtime.block_on(async {
            let statement = self.prepared(sql).await?;
            let rows = self.call(self.client.query_raw(&statement, values)).await?;
            let mut chunks = pin!(rows.try_ready_chunks(PIPELINE).map_err(|error| error.1));
            while let Some(chunk) = self.call(chunks.try_next()).await? {
                chunk.iter().try_for_each(|row| visit(row))?;
            }
            Ok(())
        })
    }

    /// Adds rows to a table in bulk. `columns` are theirs, with commas between.
    pub fn copy(&self, table: &str, columns: &str, rows: &[Vec<Value<'_>>]) -> Result<u64> {
        self.server.runtime.block_on(async {
            let described = self.prepared(&format!("SELECT {columns} FROM {table}")).await?;
            let kinds =
                described.columns().iter().map(|column| column.type_().clone()).collect::<Vec<_>>();
            self.call(async {
                let sql = format!("COPY {table} ({columns}) FROM STDIN BINARY");
                let mut writer =
                    pin!(BinaryCopyInWriter::new(self.client.copy_in(&sql).await?, &kinds));
                for row in rows {
                    writer.as_mut().write_raw(row).await?;
                }
                writer.finish().await
            })
            .await
        })
    }

    async fn prepared(&self, sql: &str) -> Result<Statement> {
        if let Some(statement) = self.statements.borrow().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.call(self.client.prepare(&wire::numbered(sql))).await?;
        let mut statements = self.statements.borrow_mut();
        if statements.len() == MAX_STATEMENTS {
            statements.clear();
        }
        statements.insert(sql.into(), statement.clone());
        Ok(statement)
    }

    async fn call<T>(
        &self,
        call: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        let answer = self.server.within(self.max_wait, call).await;
        if let Err(StoreError::Unreachable(_)) = answer {
            // Closing the socket ends its transaction, and makes any later call fail at once.
            self.is_broken.set(true);
            self.driver.abort();
        }
        answer
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Otherwise a connection to a server that has frozen would wait to say goodbye.
        let driver = self.driver.clone();
        self.server.runtime.spawn(async move {
            tokio::time::sleep(CONNECT_TIMEOUT).await;
            driver.abort();
        });
    }
}

impl From<tokio_postgres::Error> for StoreError {
    /// Only the server's message is kept, since its detail may quote a row.
    fn from(error: tokio_postgres::Error) -> StoreError {
        let Some(told) = error.as_db_error() else {
            let cause = error.source();
            let text = cause.map_or(error.to_string(), |cause| format!("{error}: {cause}"));
            let io = cause.and_then(|cause| cause.downcast_ref::<std::io::Error>());
            let is_lost =
                io.is_some_and(|io| !io.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()));
            return if is_lost || error.is_closed() {
                StoreError::Unreachable(text)
            } else {
                StoreError::Postgres(text)
            };
        };
        let passing = [
            SqlState::ADMIN_SHUTDOWN,
            SqlState::CRASH_SHUTDOWN,
            SqlState::CANNOT_CONNECT_NOW,
            SqlState::TOO_MANY_CONNECTIONS,
            // A primary that has become a standby. A new connection may find the new one.
            SqlState::READ_ONLY_SQL_TRANSACTION,
        ];
        if passing.contains(told.code()) {
            StoreError::Unreachable(told.message().into())
        } else {
            StoreError::Postgres(told.message().into())
        }
    }
}
