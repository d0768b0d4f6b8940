//! The process: its two listeners, and an orderly end.

mod client_socket;
mod connection;
mod cors;
mod engine;
mod host;
mod listener;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tower::ServiceBuilder;

use self::connection::{Connections, HttpApp};
pub use self::engine::EngineServer;
use self::host::{Host, Hosted};
use self::listener::Listener;
use crate::config::Config;
use crate::proxy::{self, Gateway};
use crate::store::AdminTokens;

/// More threads than this add nothing to a gateway, and it often shares its machine with an engine.
const MAX_DEFAULT_THREADS: usize = 8;

/// How long stopped requests get to write their receipts and tell their clients.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Both addresses, bound but not yet served.
pub struct Listeners {
    proxy: Listener,
    admin: Listener,
}

pub struct Server {
    gateway: Arc<Gateway>,
    host: Host,
    connections: Connections,
    signals: Signals,
}

struct Signals([Signal; 2]);

impl Listeners {
    pub fn bind(config: &Config) -> anyhow::Result<Listeners> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads =
            config.threads.map_or(cores.min(MAX_DEFAULT_THREADS), |threads| threads.get().into());
        let bind = |address, threads, setting| {
            let listener = Listener::bind(address, threads, config.timeouts.client);
            listener.with_context(|| {
                format!("cannot listen on {address} (choose another address with {setting})")
            })
        };
        Ok(Listeners {
            proxy: bind(config.listen, threads, "--listen")?,
            admin: bind(config.admin_listen, 1, "--admin-listen")?,
        })
    }

    /// The proxy's address and the admin API's, with the ports that the system chose for port 0.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        (self.proxy.address, self.admin.address)
    }
}

impl Server {
    /// Starts serving. It must be called within a Tokio runtime, which is then the one to call `run` on.
    pub fn start(
        config: &Config,
        listeners: Listeners,
        gateway: Arc<Gateway>,
        tokens: AdminTokens,
    ) -> anyhow::Result<Server> {
        let signals = Signals::new()?;
        // Handled, a file-size limit fails the write as a full disk does, and does not end the process.
        drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
        listener::allow_many_open_files();

        let shared = gateway.clone();
        let proxy = ServiceBuilder::new().option_layer(cors::layer(&config.cors)).service_fn(
            move |request| {
                let gateway = shared.clone();
                async move { Ok::<_, Infallible>(proxy::serve(gateway, request).await) }
            },
        );
        let connections = Connections::default();
        let proxy = HttpApp::new(proxy, config.timeouts.client, connections.clone());
        let admin = HttpApp::new(
            crate::admin::router(gateway.clone(), tokens),
            config.timeouts.client,
            Connections::default(),
        );

        let mut services = host::services("proxy", listeners.proxy, proxy);
        let admin = host::services("admin", listeners.admin, admin);
        admin[0].take_on(proxy::warnings::watch(gateway.clone(), config.warnings.clone()));
        // The admin listener stays up through a drain, to fail readiness and to be watched.
        services.extend(admin.into_iter().map(Hosted::until_exit));
        let shared = gateway.clone();
        services[0].take_on(async move { shared.catalog.maintain().await });
        let host = Host::start(services)?;
        Ok(Server { gateway, host, connections, signals })
    }

    /// Serves until SIGTERM or SIGINT, then drains. A second signal cuts the drain short.
    pub async fn run(mut self) {
        self.signals.next().await;
        self.gateway.begin_drain();
        self.host.stop_accepting();
        let (gateway, limit) = (&self.gateway, self.gateway.timeouts.drain);
        log::info!(
            "shutting down: waiting up to {limit:?} for {} running requests",
            gateway.requests_in_flight()
        );

        let is_drained = || gateway.requests_in_flight() == 0 && self.connections.count() == 0;
        self.signals.wait_for(is_drained, limit).await;
        gateway.stop_all();
        let _ = tokio::time::timeout(LAST_WORDS, until(is_drained)).await;
    }
}

async fn until(is_so: impl Fn() -> bool) {
    while !is_so() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

impl Signals {
    fn new() -> std::io::Result<Signals> {
        Ok(Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// Or for another signal, whichever is first.
    async fn wait_for(&mut self, is_so: impl Fn() -> bool, limit: Duration) {
        tokio::select! {
            _ = tokio::time::timeout(limit, until(is_so)) => {}
            () = self.next() => {}
        }
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
