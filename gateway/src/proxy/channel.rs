//! Carries a reply from the task that makes it to the client's connection, and a hang-up back.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use parking_lot::Mutex;
use tacho_core::api::error::Code;

use crate::app::Cancel;
use crate::limits::Reservation;

/// How far an upstream may be read ahead of a slow client, on top of the socket's own buffers.
const READ_AHEAD_BYTES: usize = 64 * 1024;

/// More bytes than this wait only after a very large event. A slow client could keep that long after its request has
/// ended, so it counts among the bodies in memory.
const UNCOUNTED_BYTES: usize = 4 * READ_AHEAD_BYTES;

pub(super) enum Head {
    Whole(http::Response<Bytes>),
    Stream(HeaderMap),
}

/// The sending half of the reply channel, held by the exchange. Dropping it ends the stream.
pub(super) struct BodySender(Arc<Mutex<State>>);

/// The receiving half of the reply channel, held by the connection. hyper drops it when the client disconnects.
pub(super) struct BodyReceiver(Arc<Mutex<State>>);

/// Writes an event straight to the client's socket, which saves waking the connection's task.
pub trait DirectWriter: Send + Sync {
    /// Disables direct writes until hyper has flushed all that it was given, so that bytes stay in order.
    fn close_until_flushed(&self);

    fn send(&self, bytes: &[u8]) -> Sent;
}

pub enum Sent {
    Wholly,
    /// The connection must be woken to write the rest.
    Partly,
    NotAtAll,
}

/// A streaming response's extension, through which the connection hands the channel its [`DirectWriter`].
#[derive(Clone)]
pub struct DirectWriterSlot(Arc<Mutex<State>>);

struct State {
    head: Option<Head>,
    bytes: BytesMut,
    reservation: Reservation,
    ended: bool,
    /// Whether the body is to end in an error, which closes the connection or resets the stream.
    is_aborted: bool,
    client_left: bool,
    stopped: Option<Code>,
    /// Set only while the connection waits, having taken all that there was.
    connection: Option<Waker>,
    direct_writer: Option<Arc<dyn DirectWriter>>,
    /// Whether the connection has found nothing to take since it last took something.
    has_paused: bool,
    exchange: Option<Waker>,
}

pub(super) fn reply_channel(reservation: Reservation) -> (BodySender, BodyReceiver) {
    let state = Arc::new(Mutex::new(State {
        head: None,
        bytes: BytesMut::new(),
        reservation,
        ended: false,
        is_aborted: false,
        client_left: false,
        stopped: None,
        connection: None,
        direct_writer: None,
        has_paused: false,
        exchange: None,
    }));
    (BodySender(state.clone()), BodyReceiver(state))
}

impl BodySender {
    pub fn cancel_handle(&self) -> Arc<dyn Cancel> {
        self.0.clone()
    }

    pub fn send_head(&self, head: Head) {
        self.tell_connection(|state| state.head = Some(head));
    }

    /// Sends bytes to the client, and returns whether the read-ahead buffer has room for more.
    pub fn send_bytes(&self, bytes: &[u8]) -> bool {
        let sent = match &*self.0.lock() {
            State { connection: Some(_), direct_writer: Some(direct_writer), .. } => {
                direct_writer.send(bytes)
            }
            _ => Sent::NotAtAll,
        };
        let rest = match sent {
            Sent::Wholly => return true,
            Sent::Partly => &[],
            Sent::NotAtAll => bytes,
        };
        self.tell_connection(|state| {
            if !state.client_left {
                state.bytes.extend_from_slice(rest);
            }
            if state.bytes.len() > UNCOUNTED_BYTES {
                state.reservation.grow_to(state.bytes.len());
            }
            state.has_room()
        })
    }

    /// Makes the body break off, after what has been sent, in place of ending.
    pub fn abort(&self) {
        self.0.lock().is_aborted = true;
    }

    /// A blocking reply's body, counted among the bodies in memory until the client has taken it.
    pub fn counted(&self, body: Vec<u8>) -> Bytes {
        let mut reservation = self.0.lock().reservation.take();
        reservation.grow_to(body.len());
        reservation.attach(body)
    }

    pub fn has_client_left(&self) -> bool {
        self.0.lock().client_left
    }

    pub fn has_room(&self) -> bool {
        self.0.lock().has_room()
    }

    /// Why the request should end, if it should. The task is woken when that, or the room, changes.
    pub fn interruption(&self, cx: &Context<'_>) -> Option<Code> {
        let mut state = self.0.lock();
        remember(&mut state.exchange, cx);
        state.stopped.or(state.client_left.then_some(Code::ClientDisconnected))
    }

    fn tell_connection<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.lock();
        let result = change(&mut state);
        let connection = state.connection.take();
        drop(state);
        if let Some(connection) = connection {
            connection.wake();
        }
        result
    }
}

impl Drop for BodySender {
    fn drop(&mut self) {
        self.tell_connection(|state| (state.ended, state.exchange) = (true, None));
    }
}

impl BodyReceiver {
    /// `None` if the exchange ended without giving one.
    pub async fn head(&self) -> Option<Head> {
        poll_fn(|cx| {
            let mut state = self.0.lock();
            if state.head.is_none() && !state.ended {
                remember(&mut state.connection, cx);
                return Poll::Pending;
            }
            Poll::Ready(state.head.take())
        })
        .await
    }

    pub fn is_aborted(&self) -> bool {
        self.0.lock().is_aborted
    }

    pub fn direct_writer_slot(&self) -> DirectWriterSlot {
        DirectWriterSlot(self.0.clone())
    }

    pub fn poll_bytes(&self, cx: &Context<'_>) -> Poll<Option<Bytes>> {
        let mut state = self.0.lock();
        state.has_paused &= state.bytes.is_empty();
        if !state.has_room() {
            state.wake_exchange();
            // Taken whole, so that the channel does not keep a large buffer for the rest of the stream.
            Poll::Ready(Some(state.reservation.take().attach(std::mem::take(&mut state.bytes))))
        } else if !state.bytes.is_empty() {
            Poll::Ready(Some(state.bytes.split().freeze()))
        } else if state.ended {
            Poll::Ready(None)
        } else {
            if !std::mem::replace(&mut state.has_paused, true)
                && let Some(direct_writer) = &state.direct_writer
            {
                direct_writer.close_until_flushed();
            }
            remember(&mut state.connection, cx);
            Poll::Pending
        }
    }
}

impl Drop for BodyReceiver {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.client_left = true;
        state.bytes = BytesMut::new();
        state.connection = None;
        // The direct writer would keep the socket open.
        state.direct_writer = None;
        state.wake_exchange();
    }
}

impl DirectWriterSlot {
    pub fn give(self, direct_writer: Arc<dyn DirectWriter>) {
        self.0.lock().direct_writer = Some(direct_writer);
    }
}

impl Cancel for Mutex<State> {
    fn cancel(&self, reason: Code) {
        let mut state = self.lock();
        state.stopped = Some(reason);
        state.wake_exchange();
    }
}

impl State {
    fn has_room(&self) -> bool {
        self.bytes.len() < READ_AHEAD_BYTES
    }

    fn wake_exchange(&mut self) {
        if let Some(exchange) = self.exchange.take() {
            exchange.wake();
        }
    }
}

fn remember(slot: &mut Option<Waker>, cx: &Context<'_>) {
    if !slot.as_ref().is_some_and(|known| known.will_wake(cx.waker())) {
        *slot = Some(cx.waker().clone());
    }
}
