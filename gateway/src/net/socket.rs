//! The socket that hyper is given. It shares with the connection's user what hyper does not pass on.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::transport::Stamped;

pub(super) struct ObservedSocket {
    socket: Box<dyn Stamped>,
    observed: Arc<Mutex<Observed>>,
    /// A server may refuse a request and close before it has read the whole body. hyper would report the failed
    /// write and drop the reply that explains it, so over HTTP/1.1 the failure is left for a read to find.
    hides_write_errors: bool,
}

#[derive(Default)]
pub(super) struct Observed {
    pub bytes_read: u64,
    /// The kernel's timestamp of the latest read.
    pub arrival: Option<SystemTime>,
    pub has_write_failed: bool,
    /// When the first request was sent that no byte has followed. It is kept for HTTP/2 only.
    pub unanswered_since: Option<Instant>,
}

impl ObservedSocket {
    pub fn new(socket: Box<dyn Stamped>, observed: Arc<Mutex<Observed>>, is_http2: bool) -> Self {
        ObservedSocket { socket, observed, hides_write_errors: !is_http2 }
    }

    fn hide_error<T>(
        &self,
        written: io::Result<T>,
        pretended: impl FnOnce() -> T,
    ) -> io::Result<T> {
        if written.is_ok() || !self.hides_write_errors {
            return written;
        }
        self.observed.lock().has_write_failed = true;
        Ok(pretended())
    }
}

impl AsyncRead for ObservedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buffer.filled().len();
        match ready!(Pin::new(&mut self.socket).poll_read(cx, buffer)) {
            // Many servers close without TLS's close_notify. HTTP's framing and the meter notice a real cut.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            other => other?,
        }
        let length = buffer.filled().len() - filled;
        if length > 0 {
            let mut observed = self.observed.lock();
            observed.bytes_read += length as u64;
            observed.arrival = self.socket.arrival();
            observed.unanswered_since = None;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ObservedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, bytes));
        Poll::Ready(self.hide_error(written, || bytes.len()))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, pieces));
        Poll::Ready(self.hide_error(written, || pieces.iter().map(|piece| piece.len()).sum()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = ready!(Pin::new(&mut self.socket).poll_flush(cx));
        Poll::Ready(self.hide_error(flushed, || ()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
