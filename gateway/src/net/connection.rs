//! One connection, of either version of HTTP.
//!
//! An HTTP/1.1 connection has no task of its own: the request that uses it polls hyper. So an event costs no switch
//! of tasks, and dropping the connection closes its socket at once. An HTTP/2 connection has a task, on the thread
//! that opened it, and is shared by that thread's requests.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::Either;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;

use super::connector::Opened;
use super::socket::{Observed, ObservedSocket};
use super::{Proxy, RequestBody, ResponseBody, root_cause};
use crate::clock;

/// Bounds a reply's headers, and the read buffer of a connection.
const MAX_BUFFER_BYTES: usize = 64 * 1024;

/// Beyond this many streams, or the server's own limit, another connection is opened. Replies last long, so a
/// request must never wait for a stream to end.
const MAX_STREAMS: usize = 100;

/// How far a server may send ahead of a slow client.
const STREAM_WINDOW_BYTES: u32 = 256 * 1024;

/// A dead HTTP/2 connection would stall every request on it, so one that has been silent this long is pinged.
const PING_AFTER: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// An HTTP/2 connection that has sent nothing this long after a request may be dead, as when a NAT gateway has
/// forgotten it. It gets no more requests until a byte comes.
const MAX_SILENCE: Duration = Duration::from_secs(1);

type Io = TokioIo<ObservedSocket>;

pub struct Connection {
    version: Version,
    origin: Uri,
    forwarded_by: Option<Box<Proxy>>,
    observed: Arc<Mutex<Observed>>,
    is_reused: bool,
}

enum Version {
    Http1 {
        sender: http1::SendRequest<RequestBody>,
        /// `None` once the connection has closed.
        driver: Option<Box<http1::Connection<Io, RequestBody>>>,
    },
    Http2 {
        sender: http2::SendRequest<RequestBody>,
        /// The connection's task owns it, and drops it at the end.
        driver: Weak<Mutex<Http2Driver>>,
        /// Every handle on the connection holds a clone, so the count of clones tells how many streams are open.
        handles: Arc<()>,
    },
}

struct Http2Driver {
    /// `None` once the connection takes no more requests.
    connection: Option<http2::Connection<Io, RequestBody, TokioExecutor>>,
    /// The waker of the connection's task.
    waker: Waker,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The server closed a pooled connection just as it was taken. A new connection may do better.
    #[error("{0}")]
    Stale(String),
    #[error("its reply is not HTTP")]
    NotHttp,
    #[error("the proxy {0} wants other credentials")]
    ProxyAuthentication(String),
    #[error("{0}")]
    Failed(String),
}

impl Connection {
    pub(super) async fn handshake(opened: Opened, origin: Uri) -> io::Result<Connection> {
        let observed = Arc::<Mutex<Observed>>::default();
        let io =
            TokioIo::new(ObservedSocket::new(opened.socket, observed.clone(), opened.is_http2));
        let version = if opened.is_http2 {
            Box::pin(http2_handshake(io)).await
        } else {
            http1_handshake(io).await
        };
        Ok(Connection {
            version: version.map_err(|error| io::Error::other(root_cause(&error)))?,
            origin,
            forwarded_by: opened.forwarded_by.map(Box::new),
            observed,
            is_reused: false,
        })
    }

    /// The URI of `request` is a path and a query. The connection adds the server's name.
    pub async fn send(
        mut self,
        mut request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody>, SendError> {
        self.address(&mut request);
        let bytes_read_before = self.observed.lock().bytes_read;
        if self.is_http2() {
            self.observed.lock().unanswered_since.get_or_insert_with(clock::now);
        }
        let mut response = pin!(match &mut self.version {
            Version::Http1 { sender, .. } => Either::Left(sender.send_request(request)),
            Version::Http2 { sender, .. } => Either::Right(sender.send_request(request)),
        });
        let response = poll_fn(|cx| {
            self.drive(cx);
            response.as_mut().poll(cx)
        });
        let response = match response.await {
            Ok(response) => response,
            Err(error) => return Err(self.explain(&error, bytes_read_before)),
        };
        match (response.status(), &self.forwarded_by) {
            (StatusCode::PROXY_AUTHENTICATION_REQUIRED, Some(proxy)) => {
                Err(SendError::ProxyAuthentication(proxy.to_string()))
            }
            (StatusCode::SWITCHING_PROTOCOLS, _) => Err(SendError::NotHttp),
            _ => Ok(response.map(|body| ResponseBody::new(body, self))),
        }
    }

    fn address(&self, request: &mut Request<RequestBody>) {
        if self.is_http2() || self.forwarded_by.is_some() {
            let mut absolute = self.origin.clone().into_parts();
            absolute.path_and_query =
                request.uri().path_and_query().cloned().or(absolute.path_and_query);
            *request.uri_mut() =
                Uri::from_parts(absolute).expect("an origin and a path make a URL");
        }
        if let Some(authority) = self.origin.authority().filter(|_| !self.is_http2())
            && let Ok(host) = HeaderValue::from_str(authority.as_str())
        {
            request.headers_mut().insert(HOST, host);
        }
        if let Some(authorization) =
            self.forwarded_by.as_ref().and_then(|proxy| proxy.authorization())
        {
            request.headers_mut().insert(PROXY_AUTHORIZATION, authorization.clone());
        }
    }

    fn explain(&self, error: &hyper::Error, bytes_read_before: u64) -> SendError {
        if error.is_parse() {
            return SendError::NotHttp;
        }
        let cause = if error.is_incomplete_message() || error.is_canceled() {
            "it closed the connection before a reply".into()
        } else {
            root_cause(error)
        };
        let is_silent = self.observed.lock().bytes_read == bytes_read_before;
        let is_turned_away = self.is_http2() && was_not_processed(error);
        if self.is_reused && (is_silent || is_turned_away) {
            SendError::Stale(cause)
        } else {
            SendError::Failed(cause)
        }
    }

    /// Lets hyper read and write an HTTP/1.1 connection. Its errors reach the response or the body.
    pub(super) fn drive(&mut self, cx: &mut Context<'_>) {
        if let Version::Http1 { driver, .. } = &mut self.version {
            driver.take_if(|driver| Pin::new(&mut **driver).poll(cx).is_ready());
        }
    }

    pub(super) fn is_http2(&self) -> bool {
        matches!(self.version, Version::Http2 { .. })
    }

    /// How long ago the latest bytes reached this machine, or zero if that is not known.
    pub(super) fn age_of_input(&self) -> Duration {
        let arrival = self.observed.lock().arrival;
        arrival.and_then(|arrival| arrival.elapsed().ok()).unwrap_or_default()
    }

    /// Whether it can take another request, as far as can be known without waiting.
    pub(super) fn is_ready(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        match &self.version {
            Version::Http1 { sender, driver } => {
                driver.is_some() && sender.is_ready() && !self.observed.lock().has_write_failed
            }
            Version::Http2 { sender, driver, .. } => {
                let max_streams = driver.upgrade().map_or(0, |driver| driver.lock().max_streams());
                let silence = self.observed.lock().unanswered_since.map(clock::since);
                !sender.is_closed()
                    && self.other_streams() < max_streams.min(MAX_STREAMS)
                    && silence.is_none_or(|silence| silence < MAX_SILENCE)
            }
        }
    }

    /// How many requests are using this connection through other handles.
    pub(super) fn other_streams(&self) -> usize {
        match &self.version {
            Version::Http1 { .. } => 0,
            Version::Http2 { handles, .. } => Arc::strong_count(handles) - 1,
        }
    }

    /// Another handle on an HTTP/2 connection. An HTTP/1.1 connection cannot be shared.
    pub(super) fn share(&self) -> Option<Connection> {
        let Version::Http2 { sender, driver, handles } = &self.version else { return None };
        Some(Connection {
            version: Version::Http2 {
                sender: sender.clone(),
                driver: driver.clone(),
                handles: handles.clone(),
            },
            origin: self.origin.clone(),
            forwarded_by: None,
            observed: self.observed.clone(),
            is_reused: true,
        })
    }

    pub(super) fn reused(self) -> Connection {
        Connection { is_reused: true, ..self }
    }
}

impl Http2Driver {
    fn poll(&mut self) -> Poll<()> {
        let cx = &mut Context::from_waker(&self.waker);
        if self.connection.take_if(|connection| Pin::new(connection).poll(cx).is_ready()).is_some()
        {
            self.waker.wake_by_ref();
        }
        if self.connection.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// The server's limit on streams, or zero after its GOAWAY. That wakes nothing, so hyper is polled to notice it.
    fn max_streams(&mut self) -> usize {
        let _ = self.poll();
        self.connection.as_ref().map_or(0, http2::Connection::current_max_send_streams)
    }
}

/// Whether an HTTP/2 request was never sent, or the server said that it did not begin it (RFC 9113, section 8.7).
fn was_not_processed(error: &hyper::Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<h2::Error>());
    error.is_canceled()
        || cause.is_some_and(|cause| match cause.reason() {
            Some(h2::Reason::REFUSED_STREAM) => true,
            Some(h2::Reason::NO_ERROR) => cause.is_go_away(),
            _ => false,
        })
}

async fn http1_handshake(io: Io) -> hyper::Result<Version> {
    let (sender, driver) =
        http1::Builder::new().max_buf_size(MAX_BUFFER_BYTES).handshake(io).await?;
    Ok(Version::Http1 { sender, driver: Some(Box::new(driver)) })
}

async fn http2_handshake(io: Io) -> hyper::Result<Version> {
    let (sender, connection) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        // Until the server has told its limit, a second request might wait for the first to end.
        .initial_max_send_streams(1)
        .max_header_list_size(MAX_BUFFER_BYTES as u32)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        // Room for every stream's window, so that stalled streams cannot stop the others.
        .initial_connection_window_size(STREAM_WINDOW_BYTES * (MAX_STREAMS as u32 + 1))
        .handshake(io)
        .await?;
    let driver = Http2Driver { connection: Some(connection), waker: Waker::noop().clone() };
    let driver = Arc::new(Mutex::new(driver));
    let version =
        Version::Http2 { sender, driver: Arc::downgrade(&driver), handles: Arc::default() };
    tokio::spawn(poll_fn(move |cx| {
        let mut driver = driver.lock();
        driver.waker.clone_from(cx.waker());
        driver.poll()
    }));
    Ok(version)
}
