//! The one connection to Valkey, which all requests share. While it is down every call fails at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, ErrorKind, FromRedisValue, InfoDict, PushInfo, RedisError, RedisResult,
    Script, ScriptInvocation,
};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use crate::config::ValkeySettings;
use crate::net::tls::{self, SystemRoots};
use crate::net::transport::Socket;

const HEARTBEAT: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A call that is refused counts as an outage for so long, and is logged no more often.
const REFUSAL_DURATION: Duration = Duration::from_secs(5);

static EPOCH: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("epoch.lua")));

pub struct Valkey {
    settings: ValkeySettings,
    tls: Option<TlsConnector>,
    /// The prefix of every key and channel.
    prefix: String,
    link: ArcSwapOption<Connected>,
    /// Why there is no link.
    outage: Mutex<Option<String>>,
    refusal: Mutex<Option<(Instant, String)>>,
    broken: Notify,
    /// While this replica is telling Valkey what it may lack.
    is_joining: AtomicBool,
    pub(super) was_full: AtomicBool,
}

pub struct Connected {
    connection: MultiplexedConnection,
    pub epoch: String,
    /// The server's memory limit, in bytes.
    pub memory_limit: Option<u64>,
}

/// Valkey did not do it, or did not say so in time.
#[derive(Debug)]
pub struct ValkeyUnavailable;

/// A fault of the server's kind or settings, which no wait would mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unsupported(&'static str);

pub struct Message {
    pub channel: String,
    pub payload: Vec<u8>,
}

/// A connection that has not failed yet. Dropping it closes it.
pub struct Session {
    pub link: Arc<Connected>,
    /// Whether it found the counters lost, and was the first to.
    pub has_begun_epoch: bool,
    pub about: InfoDict,
    _driver: JoinSet<()>,
}

impl Valkey {
    pub fn new(settings: &ValkeySettings, cluster_id: &str) -> anyhow::Result<Valkey> {
        let tls = settings
            .uses_tls
            .then(|| tls::client_config(settings.ca_file.as_deref(), &[], &SystemRoots::default()));
        let tls = tls.transpose().map_err(|why| anyhow::anyhow!("Valkey: {why}"))?;
        Ok(Valkey {
            settings: settings.clone(),
            tls: tls.map(|config| Arc::new(config).into()),
            prefix: format!("tacho:{cluster_id}:"),
            link: ArcSwapOption::empty(),
            outage: Mutex::default(),
            refusal: Mutex::default(),
            broken: Notify::new(),
            is_joining: false.into(),
            was_full: false.into(),
        })
    }

    pub fn name(&self, rest: &str) -> String {
        [&self.prefix, rest].concat()
    }

    pub fn link(&self) -> Result<Arc<Connected>, ValkeyUnavailable> {
        self.link.load_full().ok_or(ValkeyUnavailable)
    }

    pub fn outage(&self) -> Option<String> {
        let refusal = self.refusal.lock().clone().filter(|(at, _)| at.elapsed() < REFUSAL_DURATION);
        self.outage.lock().clone().or(refusal.map(|(_, cause)| cause))
    }

    pub fn timeout(&self) -> Duration {
        self.settings.timeout
    }

    pub fn is_joining(&self) -> bool {
        self.is_joining.load(Ordering::Acquire)
    }

    pub fn finish_joining(&self) {
        self.is_joining.store(false, Ordering::Release);
    }

    /// Tries what a replica must be allowed, changing nothing. It gives what the server says of itself.
    pub async fn probe(&self) -> anyhow::Result<InfoDict> {
        let (mut connection, about, _driver) = self.connect(mpsc::channel(1).0).await?;
        connection.subscribe(self.name("probe")).await?;
        let unlink = Script::new("#!lua flags=allow-oom\nreturn redis.call('UNLINK', KEYS[1])");
        unlink.key(self.name("probe")).invoke_async::<()>(&mut connection).await?;
        Ok(about)
    }

    /// Joins the epoch and listens to `channels`. Messages that find no room in `inbox` are dropped.
    pub async fn open(
        &self,
        channels: &[String],
        inbox: mpsc::Sender<Message>,
    ) -> anyhow::Result<Session> {
        let (mut connection, about, driver) = self.connect(inbox).await?;
        for channel in channels {
            connection.subscribe(channel).await?;
        }
        self.is_joining.store(true, Ordering::Release);
        let (epoch, has_begun_epoch) = self.beat(&mut connection, &about).await?;
        let memory_limit = about.get("maxmemory").filter(|bytes| *bytes > 0);
        let link = Arc::new(Connected { connection, epoch, memory_limit });
        self.link.store(Some(link.clone()));
        if self.outage.lock().take().is_some() {
            tracing::info!("Valkey is back");
        }
        Ok(Session { link, has_begun_epoch, about, _driver: driver })
    }

    /// Returns once the session has failed.
    pub async fn watch(&self, session: &Session) -> anyhow::Result<()> {
        let mut connection = session.link.connection.clone();
        loop {
            let _ = tokio::time::timeout(HEARTBEAT, self.broken.notified()).await;
            let (epoch, _) = self.beat(&mut connection, &session.about).await?;
            ensure!(epoch == session.link.epoch, "it has lost its counters");
            ensure!(self.link().is_ok(), "it did not answer in {:?}", self.settings.timeout);
        }
    }

    pub fn declare_outage(&self, error: &anyhow::Error) {
        self.link.store(None);
        let cause = Some(error.to_string());
        if std::mem::replace(&mut *self.outage.lock(), cause.clone()) != cause {
            tracing::error!("Valkey cannot be used, so limits are not shared: {error}");
        }
    }

    pub async fn run<T: FromRedisValue>(
        &self,
        link: &Arc<Connected>,
        script: &ScriptInvocation<'_>,
    ) -> Result<T, ValkeyUnavailable> {
        self.note_result(link, script.invoke_async(&mut link.connection.clone()).await)
    }

    pub async fn call<T: FromRedisValue>(
        &self,
        command: &redis::Cmd,
    ) -> Result<T, ValkeyUnavailable> {
        let link = self.link()?;
        self.note_result(&link, command.query_async(&mut link.connection.clone()).await)
    }

    /// Declares an outage after a call that has waited in vain, so that no other call waits.
    fn note_result<T>(
        &self,
        link: &Arc<Connected>,
        result: RedisResult<T>,
    ) -> Result<T, ValkeyUnavailable> {
        result.map_err(|error| {
            if error.is_io_error() || error.code() == Some("EPOCH") {
                self.link.compare_and_swap(link, None);
                self.broken.notify_one();
                return ValkeyUnavailable;
            }
            self.was_full.fetch_or(error.code() == Some("OOM"), Ordering::Relaxed);
            let mut refusal = self.refusal.lock();
            if refusal.as_ref().is_none_or(|(at, _)| at.elapsed() >= REFUSAL_DURATION) {
                tracing::error!("Valkey refuses calls: {error}");
                *refusal = Some((Instant::now(), error.to_string()));
            }
            ValkeyUnavailable
        })
    }

    async fn beat(
        &self,
        connection: &mut MultiplexedConnection,
        about: &InfoDict,
    ) -> RedisResult<(String, bool)> {
        let run_id: String = about.get("run_id").unwrap_or_default();
        let mut beat = EPOCH.key(self.name("epoch"));
        beat.arg(run_id)
            .arg(format!("{:016x}", rand::random::<u64>()))
            .arg(self.is_joining())
            .invoke_async(connection)
            .await
    }

    async fn connect(
        &self,
        inbox: mpsc::Sender<Message>,
    ) -> anyhow::Result<(MultiplexedConnection, InfoDict, JoinSet<()>)> {
        let deliver = move |push: PushInfo| {
            if let Some(message) = redis::Msg::from_push_info(push) {
                let channel = message.get_channel_name();
                let payload = message.get_payload_bytes();
                let _ =
                    inbox.try_send(Message { channel: channel.into(), payload: payload.into() });
            }
            Ok::<_, RedisError>(())
        };
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(Some(self.settings.timeout))
            .set_pipeline_buffer_size(1_024)
            .set_push_sender(deliver);
        let connect = async {
            let login = &self.settings.login;
            let socket = self.socket().await?;
            match MultiplexedConnection::new_with_config(login, socket, config).await {
                // The server's answer repeats the command, with its password.
                Err(error)
                    if error.to_string().contains("unknown command")
                        || error.kind() == ErrorKind::RESP3NotSupported =>
                {
                    Err(Unsupported("it does not know HELLO; use Valkey, or Redis 7 or later")
                        .into())
                }
                other => anyhow::Ok(other?),
            }
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect).await;
        let (mut connection, driving) = connected.ok().context("it does not answer")??;
        let mut driver = JoinSet::new();
        driver.spawn(driving);
        let about: InfoDict = redis::cmd("INFO").query_async(&mut connection).await?;
        let version = about.get::<String>("redis_version").unwrap_or_default();
        let is_old = version
            .split('.')
            .next()
            .and_then(|major| major.parse().ok())
            .is_some_and(|major: u32| major < 7);
        ensure!(!is_old, Unsupported("it is too old; use Valkey, or Redis 7 or later"));
        ensure!(
            about.get("cluster_enabled") != Some(1),
            Unsupported("it is in cluster mode; use one primary")
        );
        Ok((connection, about, driver))
    }

    async fn socket(&self) -> anyhow::Result<Socket> {
        let host = self.settings.host.trim_matches(['[', ']']);
        let socket = TcpStream::connect((host, self.settings.port)).await?;
        socket.set_nodelay(true)?;
        Ok(match &self.tls {
            Some(tls) => {
                Box::new(tls.connect(ServerName::try_from(host.to_owned())?, socket).await?)
            }
            None => Box::new(socket),
        })
    }
}

/// Whether it is a fault of the settings, which no wait would mend.
pub fn is_misconfigured(error: &anyhow::Error) -> bool {
    let is_refused = |error: &RedisError| {
        error.kind() == ErrorKind::AuthenticationFailed
            || matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
    };
    error.is::<Unsupported>()
        || error.downcast_ref().is_some_and(crate::net::tls::is_tls_failure)
        || error.downcast_ref().is_some_and(is_refused)
}
