//! A request as it comes from a client, and the reading of its body within the limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, EXPECT};
use http::request::Parts;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tacho_core::api::error::{ApiError, Code};
use tacho_store::Caller;

use super::attribution::RequestLabels;
use crate::app::{Gateway, Work};
use crate::clock;
use crate::config::Timeouts;
use crate::limits::Reservation;
use crate::net::RequestBody;
use crate::net::decode::{Decoded, Decoder};

/// A length that is only announced gets no more room than this before its bytes arrive.
const MAX_PREALLOCATION: usize = 1 << 20;

/// Once this part of a body has come, it gets room for all of it. Doubling its buffer to the end would leave as much
/// again with the allocator, which the memory for bodies does not count. Room that is not written to takes no memory.
const FULL_ALLOCATION_RATIO: usize = 16;

/// How long the body of a refused request is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);

/// A longer delay in the socket buffer is ignored: the wall clock was changed, or the request was pipelined.
const MAX_SOCKET_BUFFER_DELAY: Duration = Duration::from_secs(1);

/// A request extension that tells how long ago the kernel last received bytes on the connection.
pub trait ReceiveTimestamps: Send + Sync {
    fn age_of_latest(&self) -> Duration;
}

pub struct ClientRequest {
    pub head: Parts,
    /// The owner of its key, once that has been looked up. The key may be one that cannot be used.
    pub(super) caller: Option<Caller>,
    /// As much of them as is known so far.
    pub(super) labels: RequestLabels,
    body: BodyState,
}

enum BodyState {
    Unread(Incoming),
    /// Reading began and failed, or has not ended.
    PartlyRead(Incoming),
    Read(Bytes),
    /// The exchange has it.
    Taken,
}

impl ClientRequest {
    pub fn new(request: http::Request<Incoming>) -> ClientRequest {
        let (head, body) = request.into_parts();
        ClientRequest {
            head,
            caller: None,
            labels: RequestLabels::default(),
            body: BodyState::Unread(body),
        }
    }

    pub fn already_read(request: http::Request<Bytes>) -> ClientRequest {
        let (head, body) = request.into_parts();
        ClientRequest {
            head,
            caller: None,
            labels: RequestLabels::default(),
            body: BodyState::Read(body),
        }
    }

    /// Whether the body is unread or wholly buffered, so that the request can be served from the start again.
    pub fn is_replayable(&self) -> bool {
        matches!(self.body, BodyState::Unread(_) | BodyState::Read(_))
    }

    /// The request, to be sent on to another server. It must be replayable.
    pub fn into_http(self) -> http::Request<RequestBody> {
        let body = match self.body {
            BodyState::Unread(body) | BodyState::PartlyRead(body) => RequestBody::stream(body),
            BodyState::Read(body) => body.into(),
            BodyState::Taken => Bytes::new().into(),
        };
        http::Request::from_parts(self.head, body)
    }

    /// The whole body, decompressed. It counts against the memory for bodies for as long as any slice of it lives.
    pub(super) async fn read_body(&mut self, gateway: &Gateway) -> Result<Bytes, ApiError> {
        let codings = self.head.headers.get_all(CONTENT_ENCODING);
        let mut decoders = codings.iter().filter_map(|coding| Decoder::new(coding.as_bytes()));
        let decoder = decoders.next().map(Box::new);
        if matches!(decoder.as_deref(), Some(Decoder::Unknown)) || decoders.next().is_some() {
            let message =
                "The request body's content-encoding must be one of gzip, deflate, br and zstd.";
            return Err(ApiError::new(Code::UnsupportedEncoding, message));
        }
        let config = &gateway.setup().config;
        let limit = config.limits.request_body;
        if let BodyState::Unread(body) = &self.body {
            check_size(announced_length(body).unwrap_or(0), limit)?;
        }
        self.body = match std::mem::replace(&mut self.body, BodyState::Taken) {
            BodyState::Unread(body) => BodyState::PartlyRead(body),
            other => other,
        };
        let bytes = match &mut self.body {
            BodyState::PartlyRead(body) => read(body, gateway, limit, &config.timeouts).await?,
            BodyState::Read(bytes) => bytes.clone(),
            BodyState::Unread(_) | BodyState::Taken => Bytes::new(),
        };
        self.body = BodyState::Read(bytes.clone());
        let Some(decoder) = decoder else { return Ok(bytes) };
        let reservation = gateway.memory.reservation();
        Box::pin(
            gateway
                .workers
                .run(Work::Decoding, move || decompress(*decoder, bytes, reservation, limit)),
        )
        .await
    }

    /// How long the body's last bytes sat in the socket buffer before they were read. It counts in the request's latency.
    pub(super) fn socket_buffer_delay(&self) -> Duration {
        let age = self
            .head
            .extensions
            .get::<Arc<dyn ReceiveTimestamps>>()
            .map(|receive_timestamps| receive_timestamps.age_of_latest());
        age.filter(|&age| age <= MAX_SOCKET_BUFFER_DELAY).unwrap_or_default()
    }

    /// Gives up the headers and the body, so that the exchange can free both at the first output.
    pub(super) fn take_headers(&mut self) -> HeaderMap {
        self.body = BodyState::Taken;
        std::mem::take(&mut self.head.headers)
    }

    /// Reads on for a while in the background. Closing a socket that has unread bytes resets it, and a client that
    /// is still sending would lose the error that explains why.
    pub(super) fn discard_body(self) {
        let mut body = match self.body {
            // Reading would tell a client that sent `Expect: 100-continue` to send the body after all.
            BodyState::Unread(_) if self.head.headers.contains_key(EXPECT) => return,
            BodyState::Unread(body) | BodyState::PartlyRead(body) => body,
            BodyState::Read(_) | BodyState::Taken => return,
        };
        if !body.is_end_stream() {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(LINGER, discard));
        }
    }
}

async fn read(
    body: &mut Incoming,
    gateway: &Gateway,
    limit: usize,
    timeouts: &Timeouts,
) -> Result<Bytes, ApiError> {
    let announced = announced_length(body);
    let began = clock::now();
    let mut reservation = gateway.memory.reservation();
    let mut whole = Vec::new();
    while let Some(piece) = next_piece(body, timeouts, began).await? {
        let length = whole.len() + piece.len();
        check_size(length, limit)?;
        reservation.resize(length)?;
        if whole.is_empty() {
            if announced == Some(length) {
                return Ok(reservation.attach(piece));
            }
            whole.reserve(announced.unwrap_or(0).min(MAX_PREALLOCATION));
        }
        let most = announced.unwrap_or(limit).max(length);
        if length > whole.capacity() && length >= most / FULL_ALLOCATION_RATIO {
            whole.reserve_exact(most - whole.len());
        }
        whole.extend_from_slice(&piece);
    }
    Ok(reservation.attach(whole))
}

fn decompress(
    mut decoder: Decoder,
    body: Bytes,
    mut reservation: Reservation,
    limit: usize,
) -> Result<Bytes, ApiError> {
    let mut whole = Vec::new();
    let mut input = [Some(body), None].into_iter();
    loop {
        match decoder.read() {
            Ok(Decoded::Bytes(block)) => {
                let length = whole.len() + block.len();
                if length > limit {
                    let message = format!(
                        "The request body expands past the limit of {} (limits.request_body).",
                        ByteSize(limit as u64)
                    );
                    return Err(ApiError::new(Code::RequestTooLarge, message));
                }
                reservation.resize(length)?;
                whole.extend(block);
            }
            Ok(Decoded::End) if input.len() < 2 => break,
            Ok(Decoded::End | Decoded::NeedsInput) if input.len() > 0 => {
                decoder.feed(input.next().flatten())
            }
            _ => {
                let message = "The request body is cut short, or is not compressed as its content-encoding says.";
                return Err(ApiError::new(Code::IncompleteBody, message));
            }
        }
    }
    whole.shrink_to_fit();
    Ok(reservation.attach(whole))
}

async fn next_piece(
    body: &mut Incoming,
    timeouts: &Timeouts,
    began: Instant,
) -> Result<Option<Bytes>, ApiError> {
    let Timeouts { client, body: for_body, .. } = *timeouts;
    let max_wait = client.min(for_body.saturating_sub(clock::since(began)));
    match tokio::time::timeout(max_wait, body.frame()).await {
        // The only other kind of frame holds trailers, which end a body.
        Ok(Some(Ok(frame))) => Ok(frame.into_data().ok()),
        Ok(None) => Ok(None),
        Ok(Some(Err(_))) => Err(ApiError::new(
            Code::IncompleteBody,
            "The request body was cut short or badly framed.",
        )),
        Err(_) if max_wait < client => Err(ApiError::new(
            Code::RequestTimeout,
            format!("The request body took more than {for_body:?} (timeouts.body)."),
        )),
        Err(_) => Err(ApiError::new(
            Code::RequestTimeout,
            format!("No more of the request body came within {client:?}."),
        )),
    }
}

fn announced_length(body: &Incoming) -> Option<usize> {
    body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX))
}

fn check_size(length: usize, limit: usize) -> Result<(), ApiError> {
    if length <= limit {
        return Ok(());
    }
    let message = format!(
        "The request body is larger than the limit of {} (limits.request_body).",
        ByteSize(limit as u64)
    );
    Err(ApiError::new(Code::RequestTooLarge, message))
}
