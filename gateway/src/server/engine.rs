//! The listener of `tacho engine serve`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use tacho_engine::Engine;

use super::connection::HttpApp;
use super::host::{self, Host};
use super::limiter::{ConnectionLimiter, ListenerRules};
use super::listener::{self, Listener};
use super::signals::Signals;
use crate::config::{Limits, Timeouts};

pub struct EngineServer(Listener);

impl EngineServer {
    pub fn bind(address: SocketAddr) -> std::io::Result<EngineServer> {
        Listener::bind("engine", address, 1, Timeouts::default().client).map(EngineServer)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Serves until SIGTERM or SIGINT, then lets running requests finish. A second signal cuts that short.
    pub async fn run(self, engine: Arc<Engine>, once_serving: impl FnOnce()) -> anyhow::Result<()> {
        let mut signals = Signals::new()?;
        let timeouts = Timeouts::default();
        listener::allow_many_open_files();
        let connections = listener::most_connections(&Limits::default());
        let limiter =
            ConnectionLimiter::new(ListenerRules { tls: None, connections, timeouts }, |_| {});
        let service = tower::service_fn(move |request| {
            let answer = engine.clone().handle(request);
            async { Ok::<_, Infallible>(answer.await) }
        });
        let app = HttpApp { service, limiter: limiter.clone() };
        let host = Host::start(host::services(self.0, app))?;
        once_serving();
        signals.next().await;
        host.stop_accepting();
        signals.wait_for(|| limiter.connections() == 0, timeouts.drain).await;
        Ok(())
    }
}
