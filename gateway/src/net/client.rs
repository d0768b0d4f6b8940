//! An HTTP client for one server.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::header::USER_AGENT;
use http::{HeaderValue, Request, Response, Uri};

use super::pool::Pool;
use super::tls::SystemRoots;
use super::{Connection, Connector, ProxyChoice, ResponseBody, SendError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Client {
    connector: Connector,
    pool: Pool,
}

impl Client {
    /// A connection that has been idle for `max_idle` is not used again.
    pub fn new(connector: Connector, max_idle: Duration) -> Client {
        Client { connector, pool: Pool::new(max_idle) }
    }

    /// A client for occasional calls to the server of `url`. It keeps no connection, and follows the
    /// environment's proxy.
    pub fn for_url(url: &Uri) -> Result<Client, String> {
        Client::for_url_trusting(url, None)
    }

    /// The same, with the server's certificate checked against `ca_file`.
    pub fn for_url_trusting(url: &Uri, ca_file: Option<&Path>) -> Result<Client, String> {
        Client::occasional(url, ca_file, &ProxyChoice::FromEnvironment)
    }

    pub fn occasional(
        url: &Uri,
        ca_file: Option<&Path>,
        proxy: &ProxyChoice,
    ) -> Result<Client, String> {
        let origin = match (url.scheme_str(), url.authority()) {
            (Some(scheme @ ("http" | "https")), Some(authority)) => {
                let without_user = authority.as_str().rsplit('@').next().unwrap_or_default();
                format!("{scheme}://{without_user}/").parse().ok()
            }
            _ => None,
        };
        let origin = origin.ok_or("expected a URL that starts with http:// or https://")?;
        let connector =
            Connector::new(origin, ca_file, Connector::HTTP1, proxy, &SystemRoots::default())?;
        Ok(Client::new(connector, Duration::ZERO))
    }

    /// An open connection that can take a request.
    pub fn pooled_connection(&self) -> Option<Connection> {
        self.pool.take()
    }

    /// A new connection. Without `may_use_proxy` it is direct, whatever proxy the connector has.
    pub async fn connect(&self, may_use_proxy: bool) -> io::Result<Connection> {
        let opened = self.connector.open(may_use_proxy).await?;
        Connection::handshake(opened, self.connector.origin.clone()).await
    }

    /// Lets other requests use a new connection at the same time, if it speaks HTTP/2.
    pub fn share(&self, connection: &Connection) {
        if let Some(handle) = connection.share() {
            self.pool.put(handle);
        }
    }

    /// Keeps a finished response's HTTP/1.1 connection for the next request, if it can serve one.
    pub fn recycle(&self, body: ResponseBody) {
        if let Some(mut connection) = body.into_connection()
            && !connection.is_http2()
            && connection.is_ready()
        {
            self.pool.put(connection);
        }
    }

    pub fn close_expired(&self) {
        self.pool.close_expired();
    }

    /// Sends a request and reads its whole response, within `timeout`. It follows no redirect, and any status
    /// is a response.
    pub async fn fetch(
        &self,
        request: Request<Bytes>,
        timeout: Duration,
        max_bytes: usize,
    ) -> io::Result<Response<Bytes>> {
        let fetch = async {
            let (head, mut body) = self.send(request).await?.into_parts();
            let bytes = body.read_to_end(max_bytes).await?;
            self.recycle(body);
            Ok(Response::from_parts(head, bytes.into()))
        };
        within(timeout, "no answer", fetch).await
    }

    /// Only the path and the query of the request's URI are used.
    pub async fn send(&self, mut request: Request<Bytes>) -> io::Result<Response<ResponseBody>> {
        *request.uri_mut() =
            request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(super::USER_AGENT));
        if let Some(connection) = self.pooled_connection() {
            match connection.send(request.clone().map(Into::into)).await {
                Err(SendError::Stale(_)) => {}
                other => return other.map_err(io::Error::other),
            }
        }
        let connection = within(CONNECT_TIMEOUT, "no connection", self.connect(true)).await?;
        self.share(&connection);
        connection.send(request.map(Into::into)).await.map_err(io::Error::other)
    }
}

pub async fn within<T>(
    limit: Duration,
    lack: &str,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, format!("{lack} within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(timed_out)?
}
