//! Runs listeners under pingora.

use std::os::fd::IntoRawFd;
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
use socket2::Socket;
use tokio::sync::{Notify, watch};

use super::listener::Listener;

/// pingora sleeps out the whole of its grace period, so the process ends itself once it has drained.
const ENDLESS_GRACE_SECONDS: u64 = u32::MAX as u64;

pub(super) struct Host {
    stop: Arc<Notify>,
}

/// One thread that accepts and serves connections on a socket that is already bound.
///
/// Threads share no work. Each takes its tasks in order, so it runs like code for many requests in
/// a row, which costs a third less CPU than Tokio's work-stealing scheduler.
pub(super) struct Hosted {
    service: Box<dyn Service>,
    /// With the name under which pingora looks for it.
    socket: Option<(String, Socket)>,
    upkeep: parking_lot::Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    /// Stands in for pingora's signal in a service that is never told to stop.
    never: Option<watch::Sender<bool>>,
}

struct StopRequest(Arc<Notify>);

pub(super) fn services(
    name: &str,
    listener: Listener,
    app: impl ServerApp + Clone + Send + Sync + 'static,
) -> Vec<Hosted> {
    let host = |(number, socket)| {
        let socket_name = format!("{}#{number}", listener.address);
        let mut service = listening::Service::new(name.to_owned(), app.clone());
        // hyper has buffers of its own.
        service.add_listener(
            ListenerConfig::tcp(&socket_name).l4_buffer(L4BufferSettings::unbuffered()),
        );
        Hosted {
            service: Box::new(service),
            socket: Some((socket_name, socket)),
            upkeep: None.into(),
            never: None,
        }
    };
    listener.sockets.into_iter().enumerate().map(host).collect()
}

impl Hosted {
    /// Runs `upkeep` on this thread too.
    pub fn take_on(&self, upkeep: impl Future<Output = ()> + Send + 'static) {
        *self.upkeep.lock() = Some(Box::pin(upkeep));
    }

    pub fn until_exit(self) -> Hosted {
        Hosted { never: Some(watch::Sender::new(false)), ..self }
    }
}

impl Host {
    pub fn start(services: Vec<Hosted>) -> std::io::Result<Host> {
        let stop = Arc::new(Notify::new());
        let shutdown_signal = StopRequest(stop.clone());
        std::thread::Builder::new().name("host".into()).spawn(move || {
            let conf = ServerConf {
                threads: 1,
                work_stealing: false,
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
        Ok(Host { stop })
    }

    /// Closes the listeners, and lets each connection finish the request that it has.
    pub fn stop_accepting(&self) {
        self.stop.notify_one();
    }
}

#[async_trait]
impl Service for Hosted {
    async fn start_service(
        &mut self,
        fds: Option<ListenFds>,
        shutdown: ShutdownWatch,
        listeners_per_fd: usize,
    ) {
        // pingora adopts a socket that it finds in this table, as it does after an upgrade.
        if let (Some(fds), Some((name, socket))) = (&fds, self.socket.take()) {
            fds.lock().add(name, socket.into_raw_fd());
        }
        self.upkeep.get_mut().take().map(tokio::spawn);
        let shutdown = self.never.as_ref().map_or(shutdown, watch::Sender::subscribe);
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
