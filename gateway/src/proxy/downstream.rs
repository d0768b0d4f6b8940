//! The reply as the client gets it: when its status is committed, and how it ends.

use std::task::Context;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tacho_core::api::adapt::ReplyAdapter;
use tacho_core::api::endpoint::Protocol;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::responses::ResponseProgress;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::Receipt;
use tacho_core::wire::buffer_pool;
use tacho_store::wall_clock;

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
    /// The type of a reply that is neither JSON nor events.
    pub content_type: Option<HeaderValue>,
    /// Set if the client called another product's API.
    adapter: Option<Box<ReplyAdapter>>,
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
    pub fn new(
        sender: BodySender,
        id: RequestId,
        protocol: Protocol,
        adapter: Option<Box<ReplyAdapter>>,
    ) -> Downstream {
        Downstream {
            sender,
            id,
            protocol,
            headers: HeaderMap::new(),
            content_type: None,
            adapter,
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

    /// How much of the reply its conversion is withholding.
    pub fn held_bytes(&self) -> usize {
        self.adapter.as_ref().map_or(0, |adapter| adapter.held_bytes())
    }

    pub fn has_sent_output(&self) -> bool {
        self.has_sent_output
    }

    /// Whether the client has had events, and none of them was known to be output.
    pub fn has_sent_only_preamble(&self) -> bool {
        self.flowing && !self.has_sent_output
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
        self.content_type = None;
        std::mem::take(&mut self.headers)
    }

    /// Sends what may be sent, and tells whether the client can take more.
    pub fn flush(&mut self) -> bool {
        if self.unsent.len() > MAX_HELD_BYTES {
            self.stop_buffering();
        }
        if !self.flowing || self.unsent.is_empty() {
            return self.adapter.is_none() || self.has_room();
        }
        if let Some(adapter) = &mut self.adapter {
            self.unsent = adapter.events(std::mem::take(&mut self.unsent), wall_clock::now());
            if self.unsent.is_empty() {
                return self.has_room();
            }
        }
        let has_room = self.sender.send_bytes(&self.unsent);
        buffer_pool::keep(std::mem::take(&mut self.unsent));
        has_room
    }

    pub fn keep_alive(&mut self) {
        self.commit();
        if self.has_room() {
            match self.ollama_adapter() {
                Some(adapter) => self.sender.send_bytes(&adapter.empty_line()),
                None if self.protocol == Protocol::Messages => self.sender.send_bytes(PING),
                None => self.sender.send_bytes(KEEP_ALIVE_COMMENT),
            };
        }
    }

    pub fn end_stream(mut self, last_event: &[u8], receipt: &Receipt) {
        self.unsent.extend_from_slice(last_event);
        self.stop_buffering();
        self.flush();
        let last_events = self.adapter.as_mut().map(|adapter| adapter.last_events(receipt));
        self.end_with(&last_events.unwrap_or_default());
    }

    /// Ends a stream with bytes that are in the client's own form.
    fn end_with(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.sender.send_bytes(bytes);
        }
        self.ended = true;
    }

    /// Reads a blocking reply into its conversion, if it has one. False if the reply lacks its results.
    pub fn convert_whole(&mut self, json: &[u8]) -> bool {
        self.adapter.as_mut().is_none_or(|adapter| adapter.read_whole(json))
    }

    pub fn end_whole(mut self, json: Bytes, receipt: &Receipt) {
        let body = match self.adapter.take() {
            Some(adapter) => self.sender.counted(adapter.whole(receipt)),
            None => json,
        };
        let mut response = http::Response::new(body);
        *response.headers_mut() = std::mem::take(&mut self.headers);
        response
            .headers_mut()
            .insert(CONTENT_TYPE, self.content_type.take().unwrap_or(response::JSON));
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

    fn ollama_adapter(&self) -> Option<&ReplyAdapter> {
        self.adapter.as_deref().filter(|adapter| adapter.is_ollama())
    }

    fn commit(&mut self) {
        if std::mem::replace(&mut self.committed, true) {
            return;
        }
        let mut headers = std::mem::take(&mut self.headers);
        let of_events = if self.ollama_adapter().is_some() {
            "application/x-ndjson"
        } else {
            "text/event-stream"
        };
        headers.insert(
            CONTENT_TYPE,
            self.content_type.clone().unwrap_or(HeaderValue::from_static(of_events)),
        );
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // Without it, an nginx in front gathers events into blocks.
        headers
            .insert(HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no"));
        response::add_request_id(&mut headers, self.id, self.protocol);
        self.sender.send_head(Head::Stream(headers));
    }

    fn send_failure(&mut self, proxy_error: ProxyError) {
        let for_ollama = self.ollama_adapter().map(|_| proxy_error.error.to_ollama_json());
        if self.committed {
            self.stop_buffering();
            self.flush();
            let events = match for_ollama {
                Some(json) => [&json[..], b"\n"].concat(),
                // Sound has no place for an error, so the client must see its body break off.
                None if self.content_type.is_some() => {
                    self.sender.abort();
                    Vec::new()
                }
                None => proxy_error.into_event(self.protocol, self.id, self.progress.as_deref()),
            };
            return self.end_with(&events);
        }
        let response = proxy_error.into_response(self.protocol, self.id);
        let mut response = response.map(|json| for_ollama.map_or(json, Bytes::from));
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
