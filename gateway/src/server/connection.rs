//! Gives each connection that pingora accepts to hyper, and its requests to a tower service.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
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

use super::client_socket::ClientSocket;

/// Bounds a request's headers, and what an open connection holds.
const MAX_BUFFER_BYTES: usize = 64 * 1024;

#[derive(Clone)]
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
        let is_stopping = || shutdown.has_changed().unwrap_or(true);
        let mut shutdown = shutdown.clone();
        let service = TowerToHyperService::new(self.service.clone());
        let mut connection =
            pin!(self.http.serve_connection(TokioIo::new(ClientSocket::from(stream)), service));
        let mut told_to_stop = pin!(tokio::task::unconstrained(shutdown.changed()));
        let mut is_listening = false;
        let closed = poll_fn(|cx| {
            // Polling the signal takes a lock, and this runs for every event. Once is enough to be woken.
            let needs_look = !std::mem::replace(&mut is_listening, true) || is_stopping();
            match connection.as_mut().poll(cx) {
                // An error is a client that left or does not speak HTTP, and hyper has told it so.
                Poll::Ready(_) => Poll::Ready(true),
                Poll::Pending if needs_look => told_to_stop.as_mut().poll(cx).map(|_| false),
                Poll::Pending => Poll::Pending,
            }
        });
        if closed.await {
            return None;
        }
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
        None
    }
}
