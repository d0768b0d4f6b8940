//! An HTTP/1.1 connection that is driven by whoever uses it.
//!
//! It has no task of its own, so an event costs no hand-over and dropping it closes the socket at once.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use smallvec::SmallVec;
use tacho_core::wire::buffer_pool;
use tacho_core::wire::http1::{self, Framing, Head, NotHttp};
use tokio::io::ReadBuf;

use crate::transport::Stamped;

const READ_BYTES: usize = 32 * 1024;

/// Up to this size, copying a body behind its head is cheaper than `writev`.
const MAX_JOINED_BYTES: usize = 8 * 1024;

thread_local! {
    /// Shared by a thread's connections, so that it stays in the cache and a waiting stream holds none.
    static INPUT: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES].into());
}

/// Its body is in pieces, so that a large one is written without being joined.
pub type Outgoing = http::Request<Vec<Bytes>>;

pub struct Connection {
    socket: Box<dyn Stamped>,
    /// An upstream may answer before it has read the whole request.
    unsent: Option<VecDeque<Bytes>>,
    framing: Framing,
    /// Those of the body that have been read and not yet handed on.
    arrived: Vec<u8>,
    may_serve_again: bool,
}

#[derive(Debug)]
pub struct SendError {
    /// Whether not one byte came back.
    pub silent: bool,
    pub is_not_http: bool,
    pub cause: String,
}

impl Connection {
    pub(super) fn over(socket: Box<dyn Stamped>) -> Connection {
        let framing = Framing::Ended;
        Connection { socket, unsent: None, framing, arrived: Vec::new(), may_serve_again: true }
    }

    pub(super) async fn exchange(&mut self, request: Outgoing) -> Result<Head, SendError> {
        self.unsent = Some(on_the_wire(request));
        let mut earlier = Vec::new();
        poll_fn(|cx| self.poll_head(cx, &mut earlier)).await
    }

    /// All of the body that has come since the last call, or `None` at its end.
    pub(super) fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Vec<u8>>>> {
        self.write_on(cx);
        while self.arrived.is_empty() {
            match self.framing {
                Framing::Ended => return Poll::Ready(Ok(None)),
                Framing::Broken => {
                    return Poll::Ready(Err(io::Error::other("its chunks are badly framed")));
                }
                _ => {}
            }
            if ready!(self.poll_input(cx, Connection::take_body))?.is_none() {
                if self.framing != Framing::UntilClose {
                    return Poll::Ready(Err(closed("before the end of the body")));
                }
                self.framing = Framing::Ended;
            }
        }
        Poll::Ready(Ok(Some(std::mem::take(&mut self.arrived))))
    }

    pub(super) fn age_of_input(&self) -> Duration {
        self.socket.age_of_input()
    }

    /// Whether all of the body has been handed on.
    pub(super) fn has_ended(&self) -> bool {
        self.framing == Framing::Ended && self.arrived.is_empty()
    }

    /// Whether it is open and between requests, as far as can be known without waiting.
    pub(super) fn is_idle(&mut self) -> bool {
        self.may_serve_again
            && self.has_ended()
            && self.unsent.is_none()
            && self.poll_input(&mut Context::from_waker(Waker::noop()), |_, _| ()).is_pending()
    }

    fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        earlier: &mut Vec<u8>,
    ) -> Poll<Result<Head, SendError>> {
        self.write_on(cx);
        loop {
            let silent = earlier.is_empty();
            let read =
                self.poll_input(cx, |connection, input| connection.take_head(earlier, input));
            let (silent, is_not_http, cause) = match ready!(read) {
                Ok(Some(Ok(None))) => continue,
                Ok(Some(Ok(Some(head)))) => return Poll::Ready(Ok(head)),
                Ok(Some(Err(NotHttp))) => (false, true, io::Error::other("its reply is not HTTP")),
                Ok(None) => (silent, false, closed("before a reply")),
                Err(error) => (silent, false, error),
            };
            return Poll::Ready(Err(SendError { silent, is_not_http, cause: cause.to_string() }));
        }
    }

    fn take_head(&mut self, earlier: &mut Vec<u8>, input: &[u8]) -> Result<Option<Head>, NotHttp> {
        let is_first = earlier.is_empty();
        if !is_first {
            earlier.extend_from_slice(input);
        }
        let all = if is_first { input } else { &earlier[..] };
        let Some((head, body_start)) = http1::read_head(all)? else {
            earlier.extend_from_slice(if is_first { input } else { &[] });
            return Ok(None);
        };
        self.framing = head.framing;
        self.may_serve_again &= head.keeps_alive;
        self.take_body(&all[body_start..]);
        Ok(Some(head))
    }

    fn take_body(&mut self, input: &[u8]) {
        buffer_pool::supply(&mut self.arrived).reserve_exact(input.len());
        let beyond = self.framing.read(input, |content| self.arrived.extend_from_slice(content));
        self.may_serve_again &= beyond == 0;
    }

    /// `None` once the upstream has closed the connection.
    fn poll_input<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&mut Connection, &[u8]) -> T,
    ) -> Poll<io::Result<Option<T>>> {
        INPUT.with_borrow_mut(|input| {
            let mut input = ReadBuf::new(input);
            match ready!(Pin::new(&mut *self.socket).poll_read(cx, &mut input)) {
                // Many servers close without TLS's goodbye. HTTP's framing and the meter notice a real cut.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                other => other?,
            }
            let input = Some(input.filled()).filter(|it| !it.is_empty());
            Poll::Ready(Ok(input.map(|input| take(self, input))))
        })
    }

    /// A failure is left for a read to find, after any reply that explains it.
    fn write_on(&mut self, cx: &mut Context<'_>) {
        if let Some(unsent) = &mut self.unsent
            && let Poll::Ready(written) = poll_write_all(&mut *self.socket, cx, unsent)
        {
            self.unsent = None;
            self.may_serve_again &= written.is_ok();
        }
    }
}

fn on_the_wire(request: Outgoing) -> VecDeque<Bytes> {
    let (head, mut body) = request.into_parts();
    let length = body.iter().map(Bytes::len).sum();
    let is_joined = length <= MAX_JOINED_BYTES;
    let mut first = http1::request_head(&head, length, if is_joined { length } else { 0 });
    if is_joined {
        body.drain(..).for_each(|piece| first.extend_from_slice(&piece));
    }
    body.retain(|piece| !piece.is_empty());
    body.insert(0, first.into());
    body.into()
}

fn poll_write_all(
    socket: &mut dyn Stamped,
    cx: &mut Context<'_>,
    unsent: &mut VecDeque<Bytes>,
) -> Poll<io::Result<()>> {
    let mut socket = Pin::new(socket);
    while let Some(first) = unsent.front() {
        let mut written = ready!(if unsent.len() == 1 {
            socket.as_mut().poll_write(cx, first)
        } else {
            let pieces = unsent.iter().take(16).map(|piece| IoSlice::new(piece));
            socket.as_mut().poll_write_vectored(cx, &SmallVec::<[_; 16]>::from_iter(pieces))
        })?;
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        while let Some(whole) = unsent.pop_front_if(|piece| piece.len() <= written) {
            written -= whole.len();
        }
        unsent.front_mut().into_iter().for_each(|piece| piece.advance(written));
    }
    socket.poll_flush(cx)
}

fn closed(when: &str) -> io::Error {
    io::Error::other(format!("it closed the connection {when}"))
}
