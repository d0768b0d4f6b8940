//! One call of a collector, by HTTP or gRPC. Both carry the same message.

use std::fmt;
use std::io::Write;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use tacho_core::api::headers::retry_after;
use tokio::task::JoinSet;

use crate::config::{Collector, Transport};
use crate::upstream::Dialler;

const MAX_REPLY_BYTES: usize = 64 << 10;

/// A flag for compression, and the length.
const GRPC_PREFIX_BYTES: usize = 5;

/// Cancelled, deadline exceeded, aborted, out of range, unavailable and data loss.
const PASSING_GRPC_CODES: [&str; 6] = ["1", "4", "10", "11", "14", "15"];

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Signal {
    Traces,
    Metrics,
}

pub(super) struct Channel {
    signal: Signal,
    to: Collector,
    dialler: Dialler,
    /// Dropping the set closes the socket.
    connection: Option<(Sender, JoinSet<hyper::Result<()>>)>,
}

enum Sender {
    Http(http1::SendRequest<Full<Bytes>>),
    Grpc(http2::SendRequest<Full<Bytes>>),
}

pub(super) struct Failure {
    pub cause: String,
    /// Whether trying again may help.
    pub is_passing: bool,
    pub wait: Option<Duration>,
}

impl Failure {
    fn passing(cause: impl fmt::Display) -> Failure {
        Failure { cause: cause.to_string(), is_passing: true, wait: None }
    }
}

impl Channel {
    pub fn new(signal: Signal, to: &Collector) -> Result<Channel, String> {
        let protocol = if to.transport == Transport::Grpc { "h2" } else { "http/1.1" };
        let dialler =
            Dialler::to(&to.endpoint, to.ca_file.as_deref(), protocol, &Default::default())?;
        Ok(Channel { signal, to: to.clone(), dialler, connection: None })
    }

    /// Gives the number of items that were turned down.
    pub async fn send(&mut self, message: Bytes) -> Result<u64, Failure> {
        let limit = self.to.timeout;
        let sent = tokio::time::timeout(limit, self.call(message)).await;
        let sent = sent
            .unwrap_or_else(|_| Err(Failure::passing(format_args!("no answer within {limit:?}"))));
        self.connection.take_if(|_| sent.is_err());
        sent
    }

    async fn call(&mut self, message: Bytes) -> Result<u64, Failure> {
        let request = self
            .request(message)
            .map_err(|cause| Failure { is_passing: false, ..Failure::passing(cause) })?;
        let is_ready = match &mut self.connection {
            Some((Sender::Http(sender), _)) => sender.ready().await.is_ok(),
            Some((Sender::Grpc(sender), _)) => sender.ready().await.is_ok(),
            None => false,
        };
        let connection = match self.connection.take().filter(|_| is_ready) {
            Some(connection) => connection,
            None => self.connect().await.map_err(Failure::passing)?,
        };
        let response = match &mut self.connection.insert(connection).0 {
            Sender::Http(sender) => sender.send_request(request).await,
            Sender::Grpc(sender) => sender.send_request(request).await,
        };
        self.read(response.map_err(Failure::passing)?).await
    }

    async fn connect(&self) -> anyhow::Result<(Sender, JoinSet<hyper::Result<()>>)> {
        let (socket, mut driver) = (TokioIo::new(self.dialler.dial().await?), JoinSet::new());
        let sender = if self.to.transport == Transport::Grpc {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
            driver.spawn(connection);
            Sender::Grpc(sender)
        } else {
            let (sender, connection) = http1::handshake(socket).await?;
            driver.spawn(connection);
            Sender::Http(sender)
        };
        Ok((sender, driver))
    }

    fn request(&self, mut body: Bytes) -> anyhow::Result<Request<Full<Bytes>>> {
        let Collector { endpoint, path, transport, headers, gzip, .. } = &self.to;
        if *gzip {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(&body)?;
            body = encoder.finish()?.into();
        }
        let mut request = Request::post(path).header(USER_AGENT, tacho_engine::web::USER_AGENT);
        let encoding = if *transport == Transport::Grpc {
            let service = match self.signal {
                Signal::Traces => "trace.v1.TraceService",
                Signal::Metrics => "metrics.v1.MetricsService",
            };
            let (scheme, authority) =
                (if endpoint.tls { "https" } else { "http" }, endpoint.authority());
            let uri =
                format!("{scheme}://{authority}/opentelemetry.proto.collector.{service}/Export");
            request =
                request.uri(uri).header(CONTENT_TYPE, "application/grpc").header(TE, "trailers");
            body = [&[u8::from(*gzip)][..], &u32::try_from(body.len())?.to_be_bytes(), &body]
                .concat()
                .into();
            "grpc-encoding"
        } else {
            request = request
                .header(HOST, endpoint.authority())
                .header(CONTENT_TYPE, "application/x-protobuf");
            CONTENT_ENCODING.as_str()
        };
        let mut request =
            if *gzip { request.header(encoding, "gzip") } else { request }.body(Full::new(body))?;
        request.headers_mut().extend(headers.clone());
        Ok(request)
    }

    async fn read(&self, response: Response<Incoming>) -> Result<u64, Failure> {
        let (head, body) = response.into_parts();
        if !head.status.is_success() {
            return Err(Failure {
                cause: format!("it answered {}", head.status),
                is_passing: matches!(head.status.as_u16(), 429 | 502..=504),
                wait: retry_after(&head.headers, SystemTime::now()),
            });
        }
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await;
        let mut reply = match (self.to.transport, body) {
            (Transport::Http, body) => body.map(|it| it.to_bytes()).unwrap_or_default(),
            (Transport::Grpc, body) => {
                let body = body.map_err(Failure::passing)?;
                require_grpc_success(body.trailers().unwrap_or(&head.headers))?;
                let framed = body.to_bytes();
                framed.slice(GRPC_PREFIX_BYTES.min(framed.len())..)
            }
        };
        // The reply for metrics has the same shape.
        let partial =
            ExportTraceServiceResponse::decode(&mut reply).unwrap_or_default().partial_success;
        Ok(partial.map_or(0, |it| it.rejected_spans.max(0).unsigned_abs()))
    }
}

fn require_grpc_success(trailers: &HeaderMap) -> Result<(), Failure> {
    match trailers.get("grpc-status").and_then(|it| it.to_str().ok()).filter(|it| it.len() <= 2) {
        Some("0") => Ok(()),
        code => Err(Failure {
            cause: code.map_or("it does not speak gRPC".into(), |code| {
                format!("it answered gRPC status {code}")
            }),
            is_passing: code.is_some_and(|code| PASSING_GRPC_CODES.contains(&code)),
            wait: None,
        }),
    }
}

impl fmt::Display for Channel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the collector of {} at {}", self.signal, self.to.endpoint.authority())
    }
}
