//! An upstream's response, read piece by piece.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use http::header::CONTENT_ENCODING;
use http::{HeaderMap, StatusCode};

use super::connection::{Connection, Outgoing, SendError};
use super::decode::{Decoded, Decoder};

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: AnswerBody,
}

/// Dropping it before its end closes the connection, which is how an engine is told to stop.
pub struct AnswerBody {
    connection: Connection,
    decoder: Option<Box<Decoder>>,
    /// When the latest bytes reached this machine. Until some have, when the request was sent.
    pub arrived: Instant,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("broke off its reply: {0}")]
    Cut(std::io::Error),
    #[error("sent a compressed reply that cannot be decoded: {0}")]
    Undecodable(std::io::Error),
}

impl Connection {
    pub async fn send(mut self, request: Outgoing) -> Result<Answer, SendError> {
        let arrived = Instant::now();
        let head = self.exchange(request).await?;
        let decoder = head
            .headers
            .get(CONTENT_ENCODING)
            .and_then(|coding| Decoder::new(coding.as_bytes()))
            .map(Box::new);
        let body = AnswerBody { connection: self, decoder, arrived };
        Ok(Answer { status: head.status, headers: head.headers, body })
    }
}

impl AnswerBody {
    /// The next bytes, decoded, or `None` at the end. No byte is lost if the future is dropped.
    pub fn next(&mut self) -> impl Future<Output = Result<Option<Vec<u8>>, ReadError>> {
        poll_fn(|cx| self.poll_decoded(cx))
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

    pub fn has_ended(&self) -> bool {
        self.connection.has_ended()
    }

    pub(super) fn into_idle_connection(mut self) -> Option<Connection> {
        self.connection.is_idle().then_some(self.connection)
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
                Decoded::End if self.connection.has_ended() => return Poll::Ready(Ok(None)),
                Decoded::End | Decoded::NeedsInput => {}
            }
            let input = ready!(self.poll_raw(cx))?;
            if let Some(decoder) = &mut self.decoder {
                decoder.feed(input.map(Into::into));
            }
        }
    }

    fn poll_raw(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<u8>>, ReadError>> {
        let bytes = ready!(self.connection.poll_body(cx)).map_err(ReadError::Cut)?;
        // In this order, a pause between the two clocks cannot date bytes before they came.
        let (age, now) = (self.connection.age_of_input(), Instant::now());
        self.arrived = now - age.min(now - self.arrived);
        Poll::Ready(Ok(bytes))
    }
}
