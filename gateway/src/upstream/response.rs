//! An upstream's response, read piece by piece.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};

use tacho_cloud::event_stream;

use super::UpstreamRequest;
use crate::clock;
use crate::net::decode::{Decoded, Decoder};
use crate::net::{Connection, ResponseBody, SendError};

/// The largest frame that botocore takes.
const MAX_FRAME_BYTES: usize = 24 << 20;

pub struct UpstreamResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: UpstreamBody,
}

/// A response body, decompressed if need be, and with Bedrock's binary frames as server-sent events. Dropping it before its end tells the engine to stop.
pub struct UpstreamBody {
    pub(super) raw: ResponseBody,
    decoder: Option<Box<Decoder>>,
    frames: Option<Box<event_stream::Decoder>>,
    /// When the latest bytes reached this machine. Until some have, when the request was sent.
    pub arrived: Instant,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("broke off its reply: {0}")]
    Cut(std::io::Error),
    #[error("sent a compressed reply that cannot be decoded: {0}")]
    Undecodable(std::io::Error),
    #[error("sent a stream that cannot be read: {0}")]
    Frame(#[from] event_stream::DecodeError),
}

impl UpstreamResponse {
    /// Sends `request`, and waits for the head of its response.
    pub async fn to(
        request: UpstreamRequest,
        connection: Connection,
    ) -> Result<UpstreamResponse, SendError> {
        let arrived = clock::now();
        let (head, raw) = connection.send(request).await?.into_parts();
        let coding = head.headers.get(CONTENT_ENCODING);
        let decoder = coding.and_then(|coding| Decoder::new(coding.as_bytes())).map(Box::new);
        let kind = head.headers.get(CONTENT_TYPE).map_or(&b""[..], |kind| kind.as_bytes());
        let is_framed = kind.starts_with(event_stream::CONTENT_TYPE.as_bytes());
        let frames = is_framed.then(|| Box::new(event_stream::Decoder::new(MAX_FRAME_BYTES)));
        let body = UpstreamBody { raw, decoder, frames, arrived };
        Ok(UpstreamResponse { status: head.status, headers: head.headers, body })
    }
}

impl UpstreamBody {
    /// The next bytes, decoded, or `None` at the end. No byte is lost if the future is dropped.
    pub fn next(&mut self) -> impl Future<Output = Result<Option<Vec<u8>>, ReadError>> {
        poll_fn(|cx| self.poll_unframed(cx))
    }

    /// Reads all of a body that should be small. What lies beyond `limit` is left unread.
    pub async fn collect(&mut self, limit: usize) -> Result<Vec<u8>, ReadError> {
        let mut all = Vec::new();
        while all.len() < limit
            && let Some(bytes) = self.next().await?
        {
            all.extend_from_slice(&bytes);
        }
        Ok(all)
    }

    fn poll_unframed(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<u8>>, ReadError>> {
        loop {
            let Some(frames) = &mut self.frames else { return self.poll_decoded(cx) };
            if let Some(event) = frames.next_event()? {
                return Poll::Ready(Ok(Some(event)));
            }
            let is_within_a_frame = frames.has_partial_frame();
            match (ready!(self.poll_decoded(cx))?, &mut self.frames) {
                (Some(bytes), Some(frames)) => frames.push(&bytes),
                _ if is_within_a_frame => {
                    return Poll::Ready(Err(ReadError::Cut(std::io::Error::other(
                        "it ends within a frame",
                    ))));
                }
                _ => return Poll::Ready(Ok(None)),
            }
        }
    }

    fn poll_decoded(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<u8>>, ReadError>> {
        loop {
            let Some(decoder) = &mut self.decoder else { return self.poll_raw(cx) };
            // A few bytes may decode to very many, and other requests share this thread.
            let turn = ready!(tokio::task::coop::poll_proceed(cx));
            let decoded = decoder.read().map_err(ReadError::Undecodable)?;
            turn.made_progress();
            match decoded {
                Decoded::Bytes(bytes) => return Poll::Ready(Ok(Some(bytes))),
                Decoded::End if self.raw.has_ended() => return Poll::Ready(Ok(None)),
                Decoded::End | Decoded::NeedsInput => {}
            }
            let input = ready!(self.poll_raw(cx))?;
            if let Some(decoder) = &mut self.decoder {
                decoder.feed(input.map(Into::into));
            }
        }
    }

    fn poll_raw(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<u8>>, ReadError>> {
        let bytes = ready!(self.raw.poll_bytes(cx)).map_err(ReadError::Cut)?;
        // In this order, a pause between the two clocks cannot date bytes before they came.
        let age = self.raw.age_of_input();
        let now = clock::now();
        self.arrived = now - age.min(now - self.arrived);
        Poll::Ready(Ok(bytes))
    }
}
