//! Gives each connection that pingora accepts to hyper, and its requests to a tower service.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use pingora_core::apps::ServerApp;
use pingora_core::protocols::Stream;
use pingora_core::server::ShutdownWatch;

/// Bounds a request's headers, and what an open connection holds.
const MAX_BUFFER_BYTES: usize = 64 * 1024;

pub(super) struct HttpApp<S> {
    service: S,
    http: http1::Builder,
    connections: Connections,
}

/// How many connections are open.
#[derive(Clone, Default)]
pub(super) struct Connections(Arc<AtomicUsize>);

struct Counted<'a>(&'a AtomicUsize);

impl Connections {
    pub fn count(&self) -> usize {
        self.0.load(Ordering::Acquire)
    }

    fn add(&self) -> Counted<'_> {
        self.0.fetch_add(1, Ordering::AcqRel);
        Counted(&self.0)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }
}

impl<S> HttpApp<S> {
    pub fn new(service: S, client_timeout: Duration, connections: Connections) -> Self {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(client_timeout)
            .max_buf_size(MAX_BUFFER_BYTES);
        HttpApp { service, http, connections }
    }
}

#[async_trait]
impl<S, B> ServerApp for HttpApp<S>
where
    S: tower::Service<Request<Incoming>, Response = Response<B>, Error = Infallible>
        + Clone
        + Send
        + Sync
        + 'static,
    S::Future: Send,
    B: http_body::Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    async fn process_new(
        self: &Arc<Self>,
        stream: Stream,
        shutdown: &ShutdownWatch,
    ) -> Option<Stream> {
        let _counted = self.connections.add();
        let mut shutdown = shutdown.clone();
        let service = TowerToHyperService::new(self.service.clone());
        let mut connection = pin!(self.http.serve_connection(TokioIo::new(stream), service));
        // A connection's error is a client that left or does not speak HTTP, and hyper has told it so.
        tokio::select! {
            biased;
            _ = connection.as_mut() => return None,
            _ = shutdown.changed() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
        None
    }
}
