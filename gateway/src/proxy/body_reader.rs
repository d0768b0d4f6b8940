//! Reads a request's body within its limits.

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
use tacho_core::api::request::Request;

use super::Gateway;
use crate::config::{Config, Timeouts};

/// A length that is only announced gets no more room than this before its bytes arrive.
const MAX_PREALLOCATION: usize = 1 << 20;

const LINGER: Duration = Duration::from_secs(5);

/// A longer one means that the wall clock was set, or that the request was sent behind another.
const MAX_WAIT_TO_BE_READ: Duration = Duration::from_secs(1);

/// Among a request's extensions, if its connection knows when bytes came.
pub trait Arrivals: Send + Sync {
    fn age_of_latest(&self) -> Duration;
}

/// A request as it came, which is kept for as long as it may be tried again.
pub(super) struct ReplayableRequest {
    pub request: Request,
    pub headers: HeaderMap,
}

pub(super) struct BodyReader {
    body: Incoming,
    is_compressed: bool,
    /// Whether the client sends its body only once it is told to.
    awaits_go_ahead: bool,
}

impl BodyReader {
    pub fn new(body: Incoming, headers: &HeaderMap) -> BodyReader {
        let is_compressed = headers
            .get(CONTENT_ENCODING)
            .is_some_and(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"identity"));
        BodyReader { body, is_compressed, awaits_go_ahead: headers.contains_key(EXPECT) }
    }

    pub async fn read(&mut self, gateway: &Gateway, config: &Config) -> Result<Bytes, ApiError> {
        if self.is_compressed {
            let message = "The request body has a content-encoding. Send it uncompressed.";
            return Err(ApiError::new(Code::UnsupportedEncoding, message));
        }
        let limit = config.limits.request_body;
        let announced = self
            .body
            .size_hint()
            .exact()
            .map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        check_size(announced.unwrap_or(0), limit)?;
        self.awaits_go_ahead = false;

        let mut reservation = gateway.memory.reservation();
        let (mut body, began) = (Vec::new(), Instant::now());
        while let Some(piece) = self.next_piece(&config.timeouts, began).await? {
            let length = body.len() + piece.len();
            check_size(length, limit)?;
            reservation.resize(length)?;
            if body.is_empty() {
                if announced == Some(length) {
                    return Ok(reservation.attach(piece));
                }
                body.reserve(announced.unwrap_or(0).min(MAX_PREALLOCATION));
            }
            body.extend_from_slice(&piece);
        }
        Ok(reservation.attach(body))
    }

    /// Reads on for a while in the background. Closing a socket that has unread bytes resets it,
    /// and a client that is still sending would lose the error that explains why.
    pub fn discard_rest(mut self) {
        if !self.awaits_go_ahead && !self.body.is_end_stream() {
            let discard = async move { while let Some(Ok(_)) = self.body.frame().await {} };
            tokio::spawn(tokio::time::timeout(LINGER, discard));
        }
    }

    async fn next_piece(
        &mut self,
        timeouts: &Timeouts,
        began: Instant,
    ) -> Result<Option<Bytes>, ApiError> {
        let Timeouts { client, body, .. } = *timeouts;
        let max_wait = client.min(body.saturating_sub(began.elapsed()));
        match tokio::time::timeout(max_wait, self.body.frame()).await {
            // The only other kind of frame holds trailers, which end a body.
            Ok(Some(Ok(frame))) => Ok(frame.into_data().ok()),
            Ok(None) => Ok(None),
            Ok(Some(Err(_))) => Err(ApiError::new(
                Code::IncompleteBody,
                "The request body was cut short or badly framed.",
            )),
            Err(_) if max_wait < client => Err(ApiError::new(
                Code::RequestTimeout,
                format!("The request body took more than {body:?} (timeouts.body)."),
            )),
            Err(_) => Err(ApiError::new(
                Code::RequestTimeout,
                format!("No more of the request body came within {client:?}."),
            )),
        }
    }
}

/// How long a body that has just been read had been here before that. Its client has waited as long.
pub(super) fn wait_to_be_read(head: &Parts) -> Duration {
    let age = head.extensions.get::<Arc<dyn Arrivals>>().map(|it| it.age_of_latest());
    age.filter(|&age| age <= MAX_WAIT_TO_BE_READ).unwrap_or_default()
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
