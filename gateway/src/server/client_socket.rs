//! A client's socket: TLS, the version of HTTP, cheap small writes, and a hang-up that is always noticed.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use pingora_core::protocols::Stream;
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio_rustls::TlsAcceptor;

/// hyper writes an event as three pieces. Up to this size, joining them and calling `send` is
/// cheaper than `writev`, which goes through the kernel's file layer.
const MAX_JOINED_BYTES: usize = 1024;

const MAX_READ_AHEAD_BYTES: usize = 64;

/// How a connection of HTTP/2 starts, with TLS or without.
const HTTP2_OPENING: &[u8] = b"PRI ";

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub(super) struct ClientSocket {
    stream: Box<dyn Transport>,
    pub is_http2: bool,
    /// hyper flushes on every turn, and pingora's stream reads the clock each time.
    needs_flush: bool,
    /// Whether hyper is waiting to read, and so will see the client leave.
    is_watched: bool,
    read_ahead: Vec<u8>,
}

impl ClientSocket {
    /// Shakes hands, and reads enough to tell what the client speaks.
    pub async fn open(stream: Stream, tls: Option<&TlsAcceptor>) -> io::Result<ClientSocket> {
        let mut stream: Box<dyn Transport> = match tls {
            Some(tls) => Box::new(tls.accept(stream).await?),
            None => Box::new(stream),
        };
        let mut opening = vec![0; HTTP2_OPENING.len()];
        stream.read_exact(&mut opening).await?;
        let is_http2 = opening == HTTP2_OPENING;
        Ok(ClientSocket {
            stream,
            is_http2,
            needs_flush: false,
            is_watched: false,
            read_ahead: opening,
        })
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let kept = self.read_ahead.len().min(buffer.remaining());
        buffer.put_slice(self.read_ahead.drain(..kept).as_slice());
        if !self.read_ahead.is_empty() || buffer.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        // Reading on keeps a large body from coming in pieces the size of the read-ahead.
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.is_watched = read.is_pending() && kept == 0;
        if kept > 0 && read.is_pending() { Poll::Ready(Ok(())) } else { read }
    }
}

impl ClientSocket {
    /// hyper stops reading while it holds bytes beyond the request in hand, such as a stray line
    /// break after the body. The engine would then work on for a client that has gone.
    fn watch_for_hang_up(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while !self.is_http2 && !self.is_watched && self.read_ahead.len() < MAX_READ_AHEAD_BYTES {
            let mut bytes = [0; 64];
            let mut buffer = ReadBuf::new(&mut bytes);
            match Pin::new(&mut self.stream).poll_read(cx, &mut buffer)? {
                Poll::Pending => break,
                Poll::Ready(()) if buffer.filled().is_empty() => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Poll::Ready(()) => {
                    self.read_ahead.extend_from_slice(buffer.filled());
                    cx.waker().wake_by_ref();
                }
            }
        }
        Ok(())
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
            return Poll::Ready(self.watch_for_hang_up(cx));
        }
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.needs_flush = flushed.is_pending();
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
