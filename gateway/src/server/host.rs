//! Runs listeners under pingora.

use std::os::fd::RawFd;
use std::pin::Pin;
use std::sync::Arc;

use async_trait::async_trait;
use pingora_core::apps::ServerApp;
use pingora_core::listeners::{L4BufferSettings, ListenerConfig};
use pingora_core::server::configuration::ServerConf;
use pingora_core::server::{
    ListenFds, RunArgs, Server, ShutdownSignal, ShutdownSignalWatch, ShutdownWatch,
};
use pingora_core::services::{Service, listening};
use tokio::sync::{Notify, watch};

use super::listener::Listener;

/// pingora sleeps out the whole of its grace period, so the process ends itself once it has drained.
const ENDLESS_GRACE_SECONDS: u64 = u32::MAX as u64;

pub(super) struct Host {
    /// The listening sockets, which are open until it stops accepting.
    pub sockets: Vec<(String, RawFd)>,
    stop: Arc<Notify>,
    stop_the_rest: Vec<watch::Sender<bool>>,
}

/// One thread that accepts and serves connections on a socket that is already bound.
///
/// Threads share no work. Each takes its tasks in order, so it runs like code for many requests in
/// a row, which costs a third less CPU than Tokio's work-stealing scheduler.
pub(super) struct HostedService {
    service: Box<dyn Service>,
    /// With the name under which pingora looks for it.
    socket: (String, RawFd),
    maintenance: parking_lot::Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    /// Stands in for pingora's signal in a service that goes on through a drain.
    own_signal: Option<watch::Sender<bool>>,
}

struct StopRequest(Arc<Notify>);

pub(super) fn services(
    listener: Listener,
    app: impl ServerApp + Clone + Send + Sync + 'static,
) -> Vec<HostedService> {
    let host = |(socket_name, fd): (String, RawFd)| {
        let name = socket_name.split('@').next().unwrap_or_default();
        let mut service = listening::Service::new(name.to_owned(), app.clone());
        // hyper has buffers of its own.
        service.add_listener(
            ListenerConfig::tcp(&socket_name).l4_buffer(L4BufferSettings::unbuffered()),
        );
        HostedService {
            service: Box::new(service),
            socket: (socket_name, fd),
            maintenance: None.into(),
            own_signal: None,
        }
    };
    listener.sockets.into_iter().map(host).collect()
}

impl HostedService {
    /// Runs `maintenance` on this thread too.
    pub fn also_run(&self, maintenance: impl Future<Output = ()> + Send + 'static) {
        *self.maintenance.lock() = Some(Box::pin(maintenance));
    }

    pub fn serving_through_drain(self) -> HostedService {
        HostedService { own_signal: Some(watch::Sender::new(false)), ..self }
    }
}

impl Host {
    pub fn start(services: Vec<HostedService>) -> std::io::Result<Host> {
        let stop = Arc::new(Notify::new());
        let sockets = services.iter().map(|service| service.socket.clone()).collect();
        let stop_the_rest =
            services.iter().filter_map(|service| service.own_signal.clone()).collect();
        let shutdown_signal = StopRequest(stop.clone());
        std::thread::Builder::new().name("host".into()).spawn(move || {
            let conf = ServerConf {
                threads: 1,
                work_stealing: false,
                // pingora's own timers have a thread that wakes every 10 ms.
                fast_timeout_to_tokio_threshold_seconds: Some(0),
                grace_period_seconds: Some(ENDLESS_GRACE_SECONDS),
                ..ServerConf::default()
            };
            let mut server = Server::new_with_opt_and_conf(None, conf);
            server.bootstrap();
            for service in services {
                server.add_service(service);
            }
            server.run(RunArgs { shutdown_signal: Box::new(shutdown_signal) });
        })?;
        Ok(Host { sockets, stop, stop_the_rest })
    }

    /// Closes the listeners, and lets each connection finish the request that it has.
    pub fn stop_accepting(&self) {
        self.stop.notify_one();
    }

    /// Also closes the listeners that go on through a drain.
    pub fn stop_accepting_anywhere(&self) {
        self.stop_accepting();
        for signal in self.stop_the_rest.iter() {
            let _ = signal.send_replace(true);
        }
    }
}

#[async_trait]
impl Service for HostedService {
    async fn start_service(
        &mut self,
        fds: Option<ListenFds>,
        shutdown: ShutdownWatch,
        listeners_per_fd: usize,
    ) {
        // pingora adopts a socket that it finds in this table, as it does after an upgrade.
        if let Some(fds) = &fds {
            fds.lock().add(self.socket.0.clone(), self.socket.1);
        }
        self.maintenance.get_mut().take().map(tokio::spawn);
        let shutdown = self.own_signal.as_ref().map_or(shutdown, watch::Sender::subscribe);
        self.service.start_service(fds, shutdown, listeners_per_fd).await;
    }

    fn name(&self) -> &str {
        self.service.name()
    }
}

#[async_trait]
impl ShutdownSignalWatch for StopRequest {
    async fn recv(&self) -> ShutdownSignal {
        self.0.notified().await;
        ShutdownSignal::GracefulTerminate
    }
}
