//! A request that the gateway makes for itself, read through the same meter as a client's.

use std::fmt::Display;
use std::pin::pin;
use std::time::Instant;

use bytes::Bytes;
use eventsource_stream::{EventStreamError, Eventsource};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tacho_core::api::counts::Usage;
use tacho_core::api::dialect::{COMPATIBLE, Dialect};
use tacho_core::api::endpoint::Route;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::fault::Fault;
use tacho_core::api::reader::{BodyForm, Event, Reader};
use tacho_core::api::reply::{Malformed, Reply};
use tacho_core::api::request::Request;
use tacho_core::api::rewrite::{Rewrite, RewriteTarget};
use tacho_core::meter::Meter;
use tacho_core::wire::text;

use super::{Call, Upstream, UpstreamBody, UpstreamResponse};
use crate::net::Connection;

const MAX_EVENT_BYTES: usize = 4 << 20;
const MAX_REPLY_BYTES: usize = 64 << 20;

pub(super) struct OwnCall<'a> {
    upstream: &'a Upstream,
    route: Route,
    body: Vec<Bytes>,
    pub meter: Meter,
    /// Whether the reply was a stream that said `[DONE]`.
    pub saw_done: bool,
}

/// How far an event stream has been read.
struct Progress {
    arrived: Instant,
    total_bytes: usize,
    bytes_in_event: usize,
}

impl Progress {
    /// Tells whether the stream is still within its limits.
    fn add(&mut self, bytes: usize, arrived: Instant) -> bool {
        self.arrived = arrived;
        self.total_bytes += bytes;
        self.bytes_in_event += bytes;
        self.total_bytes <= MAX_REPLY_BYTES && self.bytes_in_event <= MAX_EVENT_BYTES
    }

    /// Returns when the event's last bytes came.
    fn end_event(&mut self) -> Instant {
        self.bytes_in_event = 0;
        self.arrived
    }
}

impl Upstream {
    /// The route and the body of a chat of one turn.
    pub(super) fn chat_of(
        &self,
        dialect: &Dialect,
        model: &str,
        prompt: &str,
        cap: u32,
    ) -> (Route, Value) {
        let route = Route::Chat.upstream_route(self.protocols_for(model));
        if route == Route::Responses {
            let cap = u64::from(cap).max(dialect.least_responses_cap);
            return (route, json!({"model": model, "input": prompt, "max_output_tokens": cap}));
        }
        let field = if route == Route::Chat { dialect.chat_caps[0].into() } else { "max_tokens" };
        (
            route,
            json!({"model": model, "messages": [{"role": "user", "content": prompt}], field: cap}),
        )
    }
}

impl<'a> OwnCall<'a> {
    pub fn new(
        upstream: &'a Upstream,
        dialect: &'static Dialect,
        route: Route,
        body: &Value,
    ) -> Result<Self, ApiError> {
        let request = Request::inspect(route, Bytes::from(body.to_string()), 8)?;
        let rewrite = Rewrite::new(
            &request,
            &RewriteTarget::new(&request.model, dialect, upstream.rewrite_options()),
        )?;
        let meter = Meter::new((&request).into(), dialect.on(route));
        Ok(OwnCall { upstream, route, body: rewrite.body, meter, saw_done: false })
    }

    /// `notice` is shown each document of the reply, and whether it is a chunk of a stream.
    pub async fn run(
        &mut self,
        connection: Connection,
        mut notice: impl FnMut(&Reply<'_>, bool),
    ) -> Result<(), ApiError> {
        self.upstream.require_credentials().await?;
        let call = Call::json(self.route, std::mem::take(&mut self.body));
        let request = self.upstream.request(call, HeaderMap::new())?;
        let response = UpstreamResponse::to(request, connection).await;
        let UpstreamResponse { status, headers, mut body } =
            response.map_err(|cause| self.cut(format_args!("did not answer: {cause}")))?;
        if !status.is_success() {
            let report = body.collect(MAX_EVENT_BYTES).await.unwrap_or_default();
            return Err(self.failure(status.as_str(), &report));
        }
        let mut first_bytes = Vec::new();
        while BodyForm::of(&first_bytes).is_none() && first_bytes.len() < MAX_EVENT_BYTES {
            let Some(bytes) = body.next().await.map_err(|error| self.cut(error))? else {
                return Ok(());
            };
            first_bytes.extend(bytes);
        }
        if !matches!(BodyForm::of(&first_bytes), Some(BodyForm::Document)) {
            return self.read_events(first_bytes, body, notice).await;
        }
        let rest = body.collect(MAX_REPLY_BYTES).await.map_err(|error| self.cut(error))?;
        let json = [text::without_bom(&first_bytes), &rest].concat();
        let mut reply =
            Reader::whole(self.route.protocol(), &json).map_err(|why| self.unusable(why))?;
        reply.usage = reply.usage.or_else(|| Usage::of_headers(&headers));
        if reply.error.is_some() {
            return Err(self.failure("an error", &json));
        }
        self.meter.observe_whole(&reply);
        notice(&reply, false);
        Ok(())
    }

    async fn read_events(
        &mut self,
        first_bytes: Vec<u8>,
        body: UpstreamBody,
        mut notice: impl FnMut(&Reply<'_>, bool),
    ) -> Result<(), ApiError> {
        let upstream = self.upstream;
        let progress =
            Mutex::new(Progress { arrived: body.arrived, total_bytes: 0, bytes_in_event: 0 });
        let rest = stream::try_unfold(body, async |mut body| {
            let bytes = body
                .next()
                .await
                .map_err(|error| upstream.error(Code::UpstreamStreamCut, error))?;
            let Some(bytes) = bytes else { return Ok(None) };
            if !progress.lock().add(bytes.len(), body.arrived) {
                return Err(upstream.error(Code::UpstreamReplyTooLarge, "sent too much"));
            }
            Ok(Some((bytes, body)))
        });
        let mut decoder = text::Decoder::default();
        let text =
            stream::iter([Ok(first_bytes)]).chain(rest).map_ok(move |bytes| decoder.decode(&bytes));
        // eventsource-stream panics if its first character is a byte order mark, and drops a last event that lacks
        // its blank line. Blank lines before and after prevent both.
        let blank_lines = || stream::iter([Ok("\n\n".to_owned())]);
        let mut events = pin!(blank_lines().chain(text).chain(blank_lines()).eventsource());
        let mut reader = Reader::new(self.route.protocol());
        while let Some(event) = events.next().await {
            let event = event.map_err(|error| match error {
                EventStreamError::Transport(error) => error,
                _ => upstream.error(
                    Code::UpstreamInvalidResponse,
                    "sent something other than an event stream",
                ),
            })?;
            let arrived = progress.lock().end_event();
            let event = reader.named_event(event.event.as_bytes(), event.data.as_bytes());
            match event.map_err(|why| self.unusable(why))? {
                Event::Chunk(chunk) => {
                    self.meter.observe_chunk(&chunk, arrived);
                    notice(&chunk, true);
                }
                Event::Done => {
                    self.saw_done = true;
                    break;
                }
                Event::Failure(report) => return Err(self.failure("an error", report)),
                Event::NonProtocol => {}
            }
        }
        Ok(())
    }

    fn cut(&self, how: impl Display) -> ApiError {
        self.upstream.error(Code::UpstreamStreamCut, how)
    }

    fn unusable(&self, why: Malformed) -> ApiError {
        let problem = format_args!("sent a reply that cannot be used: {why}");
        self.upstream.error(Code::UpstreamInvalidResponse, problem)
    }

    fn failure(&self, answer: &str, body: &[u8]) -> ApiError {
        let message =
            Fault::read(&self.upstream.redactor().body(body), StatusCode::OK, &COMPATIBLE).message;
        let message = message.map(|message| format!(": {message}")).unwrap_or_default();
        self.upstream.error(Code::UpstreamError, format_args!("answered {answer}{message}"))
    }
}
