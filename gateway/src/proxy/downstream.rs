//! The reply as the client gets it: when its status is committed, and how it ends.

use std::task::Context;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tacho_core::api::endpoint::Protocol;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::responses::ResponseProgress;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::Receipt;
use tacho_core::wire::buffer_pool;

use super::channel::{BodyReceiver, BodySender, Head};
use super::error::ProxyError;
use super::{Body, Response};
use crate::response;

const KEEP_ALIVE_COMMENT: &[u8] = b": keep-alive\n\n";
const PING: &[u8] = b"event: ping\ndata: {\"type\":\"ping\"}\n\n";

/// Events before the first output are held back, so that a failure can still change the status. Beyond this they are sent.
const MAX_HELD_BYTES: usize = 256 * 1024;

pub(super) struct Downstream {
    sender: BodySender,
    id: RequestId,
    protocol: Protocol,
    /// The upstream's headers that the client gets.
    pub headers: HeaderMap,
    /// Events that the client has not been sent yet.
    pub unsent: Vec<u8>,
    /// The id and event count of a Responses API stream, which the events that report a failure must continue from.
    pub progress: Option<Box<ResponseProgress>>,
    /// Whether 200 has been sent, so that an error can only be an event.
    committed: bool,
    /// Whether events go out as they come. Until then, they are held.
    flowing: bool,
    has_sent_output: bool,
    ended: bool,
}

/// Waits for the exchange to decide on a status.
pub(super) async fn response(receiver: BodyReceiver) -> Response {
    match receiver.head().await {
        Some(Head::Whole(response)) => response.map(Body::from),
        Some(Head::Stream(headers)) => {
            let direct_writer_slot = receiver.direct_writer_slot();
            let mut response = Response::new(Body::streaming(receiver));
            response.extensions_mut().insert(direct_writer_slot);
            *response.headers_mut() = headers;
            response
        }
        None => response::error(&internal_error()).map(Body::from),
    }
}

impl Downstream {
    pub fn new(sender: BodySender, id: RequestId, protocol: Protocol) -> Downstream {
        Downstream {
            sender,
            id,
            protocol,
            headers: HeaderMap::new(),
            unsent: Vec::new(),
            progress: None,
            committed: false,
            flowing: false,
            has_sent_output: false,
            ended: false,
        }
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub fn is_committed(&self) -> bool {
        self.committed
    }

    pub fn interruption(&self, cx: &Context<'_>) -> Option<Code> {
        self.sender.interruption(cx)
    }

    pub fn has_client_left(&self) -> bool {
        self.sender.has_client_left()
    }

    pub fn has_room(&self) -> bool {
        self.sender.has_room()
    }

    /// Whether the client has had the start of a reply, in a protocol that cannot start again.
    pub fn has_unrestartable_stream(&self) -> bool {
        self.flowing && self.protocol != Protocol::Chat
    }

    pub fn has_sent_output(&self) -> bool {
        self.has_sent_output
    }

    /// Notes that `unsent` has output in it, which is what a stream's status waits for.
    pub fn begin_output(&mut self) {
        self.stop_buffering();
        self.has_sent_output = true;
    }

    /// From now on the client is sent each event as it comes, after those that were held.
    pub fn stop_buffering(&mut self) {
        self.commit();
        self.flowing = true;
    }

    /// Discards the buffered events of an attempt that failed before any output, and returns that upstream's headers.
    pub fn reset_for_retry(&mut self) -> HeaderMap {
        self.unsent = Vec::new();
        self.flowing = false;
        self.progress = None;
        std::mem::take(&mut self.headers)
    }

    /// Sends what may be sent, and tells whether the client can take more.
    pub fn flush(&mut self) -> bool {
        if self.unsent.len() > MAX_HELD_BYTES {
            self.stop_buffering();
        }
        if !self.flowing || self.unsent.is_empty() {
            return true;
        }
        let has_room = self.sender.send_bytes(&self.unsent);
        buffer_pool::keep(std::mem::take(&mut self.unsent));
        has_room
    }

    pub fn keep_alive(&mut self) {
        self.commit();
        if self.has_room() {
            self.sender.send_bytes(if self.protocol == Protocol::Messages {
                PING
            } else {
                KEEP_ALIVE_COMMENT
            });
        }
    }

    pub fn end_stream(mut self, last_event: &[u8]) {
        self.send_last_event(last_event);
    }

    fn send_last_event(&mut self, last_event: &[u8]) {
        self.unsent.extend_from_slice(last_event);
        self.stop_buffering();
        self.flush();
        self.ended = true;
    }

    pub fn end_whole(mut self, json: Bytes, receipt: &Receipt) {
        let mut response = http::Response::new(json);
        *response.headers_mut() = std::mem::take(&mut self.headers);
        response.headers_mut().insert(CONTENT_TYPE, response::JSON);
        response::add_measurements(response.headers_mut(), receipt);
        self.send_whole(response);
    }

    pub fn fail(mut self, proxy_error: ProxyError) {
        self.send_failure(proxy_error);
    }

    /// The status that the client has had, or will have from [`Downstream::fail`].
    pub fn status_with(&self, error_status: StatusCode) -> StatusCode {
        if self.committed { StatusCode::OK } else { error_status }
    }

    fn commit(&mut self) {
        if std::mem::replace(&mut self.committed, true) {
            return;
        }
        let mut headers = std::mem::take(&mut self.headers);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // Without it, an nginx in front gathers events into blocks.
        headers
            .insert(HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no"));
        response::add_request_id(&mut headers, self.id, self.protocol);
        self.sender.send_head(Head::Stream(headers));
    }

    fn send_failure(&mut self, proxy_error: ProxyError) {
        if self.committed {
            let events = proxy_error.into_event(self.protocol, self.id, self.progress.as_deref());
            return self.send_last_event(&events);
        }
        let mut response = proxy_error.into_response(self.protocol, self.id);
        let own = std::mem::replace(response.headers_mut(), std::mem::take(&mut self.headers));
        response.headers_mut().extend(own);
        self.send_whole(response);
    }

    fn send_whole(&mut self, mut response: http::Response<Bytes>) {
        response::add_request_id(response.headers_mut(), self.id, self.protocol);
        self.sender.send_head(Head::Whole(response));
        self.ended = true;
    }
}

impl Drop for Downstream {
    /// After a panic, a stream must not look as if it had simply ended.
    fn drop(&mut self) {
        if !self.ended {
            self.send_failure(internal_error().into());
        }
    }
}

fn internal_error() -> ApiError {
    ApiError::new(Code::InternalError, "The gateway failed while serving this request.")
}
