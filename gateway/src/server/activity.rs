//! Whether a connection is in use, and whether a stream of HTTP/2 is being read.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

/// HTTP/2 takes a frame whole once it has room for a byte. In pieces, a reply stays where it is counted.
const MAX_PIECE_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct Activity {
    begun: AtomicU64,
    ended: AtomicU64,
}

/// A request that counts as running until its reply has been handed over whole.
pub(super) struct ActiveRequest(Arc<Activity>);

/// A reply's body.
pub(super) struct Tracked<B> {
    body: B,
    rest: Bytes,
    is_http2: bool,
    _active: ActiveRequest,
}

/// Runs the streams of an HTTP/2 connection. One whose client takes nothing for between one and two of
/// these is reset. The socket cannot tell, since other streams may flow.
#[derive(Clone)]
pub(super) struct Streams(pub Duration);

#[derive(Clone, Copy, PartialEq)]
enum WaitingOn {
    Gateway,
    Client,
    ClientAgain,
}

tokio::task_local!(static WAITING_ON: Cell<WaitingOn>);

impl Activity {
    pub fn begin(self: &Arc<Self>) -> ActiveRequest {
        self.begun.fetch_add(1, Ordering::Relaxed);
        ActiveRequest(self.clone())
    }

    pub fn has_had_a_request(&self) -> bool {
        self.begun.load(Ordering::Relaxed) > 0
    }

    /// Returns once there has been no request for between one and two of `time`.
    pub async fn idle_for(&self, time: Duration) {
        loop {
            let ended = self.ended.load(Ordering::Relaxed);
            tokio::time::sleep(time).await;
            if self.begun.load(Ordering::Relaxed) == ended {
                return;
            }
        }
    }
}

impl ActiveRequest {
    pub fn track<B>(self, body: B, is_http2: bool) -> Tracked<B> {
        let tracked = Tracked { body, rest: Bytes::new(), is_http2, _active: self };
        tracked.note(WaitingOn::Client);
        tracked
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Ordering::Relaxed);
    }
}

impl<B> Tracked<B> {
    fn note(&self, waiting_on: WaitingOn) {
        if self.is_http2 {
            let _ = WAITING_ON.try_with(|current| current.set(waiting_on));
        }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Tracked<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if !self.is_http2 {
            return Pin::new(&mut self.body).poll_frame(cx);
        }
        self.note(WaitingOn::Gateway);
        if self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)?).map(Frame::into_data) {
                Some(Ok(bytes)) => self.rest = bytes,
                other => return Poll::Ready(other.and_then(Result::err).map(Ok)),
            }
        }
        self.note(WaitingOn::Client);
        let length = self.rest.len().min(MAX_PIECE_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.rest.is_empty() { self.body.size_hint() } else { SizeHint::default() }
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let max_wait = self.0;
        let stalled = async move {
            loop {
                tokio::time::sleep(max_wait).await;
                match WAITING_ON.with(Cell::get) {
                    WaitingOn::Gateway => {}
                    WaitingOn::Client => {
                        WAITING_ON.with(|current| current.set(WaitingOn::ClientAgain))
                    }
                    WaitingOn::ClientAgain => return,
                }
            }
        };
        tokio::spawn(WAITING_ON.scope(Cell::new(WaitingOn::Gateway), async move {
            let mut stream = pin!(stream);
            let mut stalled = pin!(stalled);
            poll_fn(|cx| {
                if stream.as_mut().poll(cx).is_ready() {
                    Poll::Ready(())
                } else {
                    stalled.as_mut().poll(cx)
                }
            })
            .await
        }));
    }
}
