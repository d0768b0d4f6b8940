//! The process: its two listeners, reloads, upgrades, and an orderly end.

mod activity;
mod client_socket;
mod connection;
mod cors;
mod engine;
mod host;
mod limiter;
mod limiters;
mod listener;
mod routes;
mod signals;
mod supervisor;
mod tls;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tacho_store::{Actor, AdminTokens};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use self::connection::HttpApp;
pub use self::engine::EngineServer;
use self::host::{Host, HostedService};
use self::limiters::Limiters;
pub use self::listener::Listeners;
use self::signals::Signals;
use self::supervisor::State;
pub use self::tls::Certificates;
use crate::app::handover::{ControlSocket, NewProcess, OldProcess};
use crate::app::reload::{ReadConfig, Reloader};
use crate::app::{Gateway, Reload};
use crate::clock::until;

/// How long stopped requests get to write their receipts and tell their clients.
const CANCEL_GRACE: Duration = Duration::from_secs(2);

/// The time allowed for a connection that was accepted just before the listeners closed to be counted.
const ACCEPT_GRACE: Duration = Duration::from_millis(200);

pub struct Server {
    gateway: Arc<Gateway>,
    host: Host,
    limiters: Limiters,
    signals: Signals,
    control_socket: Option<ControlSocket>,
}

/// What a server is made of, beside its gateway.
pub struct Parts<'a> {
    pub listeners: Listeners,
    pub certificates: Certificates,
    pub tokens: AdminTokens,
    pub data_dir: &'a Path,
    pub read_config: ReadConfig,
    pub reloads: mpsc::Receiver<Reload>,
    pub hang_ups: Signal,
    pub old_process: Option<OldProcess>,
}

impl Server {
    /// Starts serving. The runtime that it is called on is the one to call `run` on.
    pub async fn start(gateway: Arc<Gateway>, parts: Parts<'_>) -> anyhow::Result<Server> {
        let signals = Signals::new()?;
        let mut hang_ups = parts.hang_ups;
        // Handled, a file-size limit fails the write as a full disk does, and does not end the process.
        drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
        listener::allow_many_open_files();

        let limiters = Limiters::new(&gateway, parts.certificates);
        let proxy =
            HttpApp { service: limiters.proxy_app(&gateway), limiter: limiters.proxy.clone() };
        let (proxy_address, _) = parts.listeners.addresses();
        let admin = crate::admin::router(gateway.clone(), parts.tokens, proxy_address);
        let admin = HttpApp { service: admin, limiter: limiters.admin.clone() };
        let mut services = host::services(parts.listeners.proxy, proxy);
        let admin = host::services(parts.listeners.admin, admin);
        let shared = gateway.clone();
        admin[0].also_run(async move {
            tokio::join!(
                crate::app::warnings::watch(shared.clone()),
                shared.forget_unused(),
                shared.keep_storing_refusals(),
                shared.maintain_end_users(),
                shared.maintain_issuers()
            );
        });
        // The admin listener stays up through a drain, to fail readiness and to be watched.
        services.extend(admin.into_iter().map(HostedService::serving_through_drain));
        let shared = gateway.clone();
        services[0].also_run(async move { shared.maintain().await });

        let mut inherited = match parts.old_process {
            Some(old_process) => Some(old_process.take_over(&gateway).await?),
            None => None,
        };
        let host = Host::start(services)?;
        if let Some(inherited) = &mut inherited {
            inherited.report_serving().await?;
        }
        let unusable =
            |error: &_| tracing::warn!("this process cannot be upgraded in place: {error}");
        let control_socket = ControlSocket::open(parts.data_dir).inspect_err(unusable).ok();
        if let Some(inherited) = inherited {
            let is_inheriting = control_socket
                .as_ref()
                .map(|socket| socket.is_inheriting.clone())
                .unwrap_or_default();
            is_inheriting.store(true, Ordering::Release);
            let following = inherited.follow(gateway.clone(), routes::serve_old_process);
            tokio::spawn(async move {
                following.await;
                is_inheriting.store(false, Ordering::Release);
            });
        }

        let reloader = Reloader {
            gateway: gateway.clone(),
            listeners: limiters.clone(),
            read: parts.read_config,
        };
        tokio::spawn(reloader.serve(parts.reloads));
        let reloads = gateway.reloads.clone();
        tokio::spawn(async move {
            while hang_ups.recv().await.is_some() {
                let reload =
                    Reload { actor: Actor::named("SIGHUP"), outcome: oneshot::channel().0 };
                let _ = reloads.send(reload).await;
            }
        });
        Ok(Server { gateway, host, limiters, signals, control_socket })
    }

    /// Serves until SIGTERM or SIGINT, or until another process takes over, and then drains. A signal cuts
    /// the drain short.
    pub async fn run(mut self) {
        supervisor::notify_systemd(State::Ready);
        let new_process = async {
            match &self.control_socket {
                Some(control_socket) => {
                    control_socket.wait_for_new_process(&self.gateway, &self.host.sockets).await
                }
                None => std::future::pending().await,
            }
        };
        let new_process = tokio::select! {
            () = self.signals.next() => None,
            new_process = new_process => Some(new_process),
        };
        self.control_socket = None;
        let limit = match new_process {
            Some(new_process) => self.drain_after_handover(new_process).await,
            None => self.shut_down(),
        };
        let gateway = &self.gateway;
        let limiters = &self.limiters;
        let is_drained = || {
            let is_admin_busy = gateway.handover.is_underway() && limiters.admin.connections() > 0;
            gateway.requests_in_flight() == 0 && limiters.proxy.connections() == 0 && !is_admin_busy
        };
        self.signals.wait_for(is_drained, limit).await;
        gateway.stop_all();
        let _ = tokio::time::timeout(CANCEL_GRACE, until(is_drained)).await;
    }

    /// Starts to drain, and returns the time that running requests have.
    fn shut_down(&self) -> Duration {
        supervisor::notify_systemd(State::Stopping);
        self.gateway.begin_drain();
        self.host.stop_accepting();
        let limit = self.gateway.setup().config.timeouts.drain;
        let running = self.gateway.requests_in_flight();
        tracing::info!("shutting down: waiting up to {limit:?} for {running} running requests");
        limit
    }

    async fn drain_after_handover(&self, new_process: NewProcess) -> Duration {
        // Otherwise systemd would take the end of this process for the end of the service.
        if let Some(id) = new_process.process_id() {
            supervisor::notify_systemd(State::MainPid(id));
        }
        tokio::spawn(new_process.send_reports(self.gateway.clone()));
        for limiter in [&self.limiters.proxy, &self.limiters.admin] {
            limiter.is_handed_over.store(true, Ordering::Relaxed);
        }
        self.host.stop_accepting_anywhere();
        let limit = self.gateway.setup().config.timeouts.upgrade;
        let running = self.gateway.requests_in_flight();
        tracing::info!(
            "a new process has taken over: waiting up to {limit:?} for {running} running requests"
        );
        tokio::time::sleep(ACCEPT_GRACE).await;
        limit
    }
}
