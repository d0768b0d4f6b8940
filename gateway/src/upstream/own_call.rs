//! A request that the gateway makes for itself, read through the same meter as a client's.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use tacho_core::api::counts::Usage;
use tacho_core::api::dialect::{COMPATIBLE, Dialect};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::fault::Fault;
use tacho_core::api::plan::{Plan, Target};
use tacho_core::api::reader::{Event, Opening, Reader};
use tacho_core::api::reply::{Malformed, Reply};
use tacho_core::api::request::Request;
use tacho_core::api::route::Route;
use tacho_core::meter::Meter;
use tacho_core::wire::sse::{BOM, Framer};

use super::{Answer, Connection, Upstream};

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

impl Upstream {
    /// The route and the body of a chat of one turn.
    pub(super) fn chat_of(
        &self,
        dialect: &Dialect,
        model: &str,
        prompt: &str,
        cap: u32,
    ) -> (Route, Value) {
        let route = self.wire_for(Route::Chat);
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
        let plan =
            Plan::new(&request, &Target::new(&request.model, dialect, upstream.rewrite_options()))?;
        let meter = Meter::new((&request).into(), dialect.on(route));
        Ok(OwnCall { upstream, route, body: plan.body, meter, saw_done: false })
    }

    /// `notice` is shown each document of the reply, and whether it is a chunk of a stream.
    pub async fn run(
        &mut self,
        connection: Connection,
        mut notice: impl FnMut(&Reply<'_>, bool),
    ) -> Result<(), ApiError> {
        let upstream = self.upstream;
        let cut = |how: String| upstream.error(Code::UpstreamStreamCut, how);
        let too_large = || upstream.error(Code::UpstreamReplyTooLarge, "sent too much");
        let unusable = |why: Malformed| {
            let problem = format_args!("sent a reply that cannot be used: {why}");
            upstream.error(Code::UpstreamInvalidResponse, problem)
        };
        let request =
            upstream.request(self.route, HeaderMap::new(), std::mem::take(&mut self.body));
        let Answer { status, headers, mut body } = connection
            .send(request)
            .await
            .map_err(|it| cut(format!("did not answer: {}", it.cause)))?;
        if !status.is_success() {
            let report = body.collect(MAX_EVENT_BYTES).await.unwrap_or_default();
            return Err(self.failure(status.as_str(), &report));
        }
        let (mut framer, mut room) = (Framer::new(MAX_EVENT_BYTES), MAX_REPLY_BYTES);
        let (mut reader, mut is_stream) = (Reader::new(self.route.protocol()), false);
        loop {
            let bytes = body.next().await.map_err(|it| cut(it.to_string()))?;
            match bytes.as_deref().map(|bytes| (bytes, Opening::of(bytes))) {
                Some((opening, Some(Opening::Document))) if !is_stream => {
                    let rest = body.collect(room).await.map_err(|it| cut(it.to_string()))?;
                    let json = [opening.strip_prefix(BOM).unwrap_or(opening), &rest].concat();
                    let mut reply =
                        Reader::whole(self.route.protocol(), &json).map_err(unusable)?;
                    reply.usage = reply.usage.or_else(|| Usage::of_headers(&headers));
                    if reply.error.is_some() {
                        return Err(self.failure("an error", &json));
                    }
                    self.meter.observe_whole(&reply);
                    notice(&reply, false);
                    return Ok(());
                }
                Some((bytes, opening)) => {
                    room = room.checked_sub(bytes.len()).ok_or_else(too_large)?;
                    is_stream |= opening.is_some();
                    framer.push(bytes);
                }
                None => framer.close(),
            }
            while let Some(frame) = framer.next_frame().map_err(|_| too_large())? {
                match reader.frame(&frame, &frame.data().unwrap_or_default()).map_err(unusable)? {
                    Event::Chunk(chunk) => {
                        self.meter.observe_chunk(&chunk, body.arrived);
                        notice(&chunk, true);
                    }
                    Event::Done => {
                        self.saw_done = true;
                        return Ok(());
                    }
                    Event::Failure(report) => return Err(self.failure("an error", report)),
                    Event::Aside => {}
                }
            }
            if bytes.is_none() {
                return Ok(());
            }
        }
    }

    fn failure(&self, answer: &str, body: &[u8]) -> ApiError {
        let message =
            Fault::read(&self.upstream.redactor.body(body), StatusCode::OK, &COMPATIBLE).message;
        let message = message.map(|message| format!(": {message}")).unwrap_or_default();
        self.upstream.error(Code::UpstreamError, format_args!("answered {answer}{message}"))
    }
}
