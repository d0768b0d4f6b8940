//! A client's socket, tuned for the many small writes of a stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use pingora_core::protocols::Stream;
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// hyper writes an event as three pieces. Up to this size, joining them and calling `send` is
/// cheaper than `writev`, which goes through the kernel's file layer.
const MAX_JOINED_BYTES: usize = 1024;

pub(super) struct ClientSocket {
    stream: Stream,
    /// hyper flushes on every turn, and pingora's stream reads the clock each time.
    needs_flush: bool,
}

impl From<Stream> for ClientSocket {
    fn from(stream: Stream) -> Self {
        ClientSocket { stream, needs_flush: false }
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.needs_flush = true;
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if pieces.iter().map(|piece| piece.len()).sum::<usize>() > MAX_JOINED_BYTES {
            self.needs_flush = true;
            return Pin::new(&mut self.stream).poll_write_vectored(cx, pieces);
        }
        let mut joined = SmallVec::<[u8; MAX_JOINED_BYTES]>::new();
        pieces.iter().for_each(|piece| joined.extend_from_slice(piece));
        self.poll_write(cx, &joined)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.needs_flush {
            return Poll::Ready(Ok(()));
        }
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.needs_flush = flushed.is_pending();
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
