//! A TCP stream that follows its user from thread to thread.
//!
//! Each serving thread polls its own sockets, and all share one pool. Left with the thread that
//! opened it, a socket would cost a wake-up across threads for every event.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::thread::ThreadId;
use std::time::SystemTime;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::arrival;
use crate::net::transport::Stamped;

pub(super) struct Tcp {
    /// `None` if a move failed.
    stream: Option<TcpStream>,
    thread: ThreadId,
    arrival: Option<SystemTime>,
}

pub(super) fn this_thread() -> ThreadId {
    thread_local!(static ID: ThreadId = std::thread::current().id());
    ID.with(|id| *id)
}

impl Tcp {
    pub fn new(stream: TcpStream) -> Tcp {
        arrival::ask_for_stamps(&stream);
        Tcp { stream: Some(stream), thread: this_thread(), arrival: None }
    }

    fn stream(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// Moves the socket to this thread. Only a write does so: the read that checks an idle connection must see what its old thread
    /// has learnt, such as that the upstream has closed it.
    fn stream_here(&mut self, cx: &Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        if std::mem::replace(&mut self.thread, this_thread()) != self.thread {
            self.stream = self
                .stream
                .take()
                .map(|stream| TcpStream::from_std(stream.into_std()?))
                .transpose()?;
            // A read that was already waiting has lost its registration, and must be polled again.
            cx.waker().wake_by_ref();
        }
        self.stream()
    }
}

impl AsyncRead for Tcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.arrival = ready!(arrival::poll_read(&*self.stream()?, cx, buffer))?;
        Poll::Ready(Ok(()))
    }
}

impl Stamped for Tcp {
    fn arrival(&self) -> Option<SystemTime> {
        self.arrival
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream_here(cx)?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream_here(cx)?.poll_write_vectored(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(cx)
    }
}
