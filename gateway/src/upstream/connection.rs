//! An HTTP/1.1 connection that is driven by whoever uses it.
//!
//! It has no task of its own, so an event costs no hand-over and dropping it closes the socket at once.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use super::inline::Inline;
use super::socket::Socket;

const MAX_BUFFER_BYTES: usize = 64 * 1024;

pub struct Connection {
    sender: http1::SendRequest<Pieces>,
    /// `None` once it has closed.
    driver: Option<Box<http1::Connection<TokioIo<Socket>, Pieces>>>,
    inline: Inline,
    heard: Arc<AtomicBool>,
}

#[derive(Debug)]
pub struct SendError {
    /// Whether not one byte came back.
    pub silent: bool,
    pub is_not_http: bool,
    pub cause: String,
}

/// A request body in pieces, which are written without being joined.
pub struct Pieces(std::vec::IntoIter<Bytes>);

impl Connection {
    pub(super) async fn over(socket: Socket) -> io::Result<Connection> {
        let heard = socket.heard.clone();
        let handshake =
            http1::Builder::new().max_buf_size(MAX_BUFFER_BYTES).handshake(TokioIo::new(socket));
        let (sender, driver) = handshake.await.map_err(io::Error::other)?;
        Ok(Connection { sender, driver: Some(Box::new(driver)), inline: Inline::new(), heard })
    }

    pub(super) async fn exchange(
        &mut self,
        request: http::Request<Pieces>,
    ) -> Result<http::Response<Incoming>, SendError> {
        self.heard.store(false, Ordering::Relaxed);
        let mut response = pin!(self.sender.send_request(request));
        let response =
            poll_fn(|cx| self.poll_with(cx.waker(), |cx| response.as_mut().poll(cx))).await;
        response.map_err(|error| SendError {
            silent: !self.heard.load(Ordering::Relaxed),
            is_not_http: error.is_parse(),
            cause: root_cause(&error),
        })
    }

    /// Polls something that this connection feeds, moving bytes as needed.
    pub(super) fn poll_with<T>(
        &mut self,
        task: &Waker,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.inline.poll(task, |cx| {
            // An error reaches the response or its body, and is reported from there.
            if self.driver.as_mut().is_some_and(|driver| Pin::new(driver).poll(cx).is_ready()) {
                self.driver = None;
            }
            poll(cx)
        })
    }

    /// Whether it is open and between requests, as far as can be known without waiting.
    pub(super) fn is_idle(&mut self) -> bool {
        let _ = self.poll_with(Waker::noop(), |_| Poll::<()>::Pending);
        self.driver.is_some() && self.sender.is_ready()
    }
}

pub(super) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

impl From<Vec<Bytes>> for Pieces {
    fn from(pieces: Vec<Bytes>) -> Self {
        Pieces(pieces.into_iter())
    }
}

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.len() == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.as_slice().iter().map(|piece| piece.len() as u64).sum())
    }
}
