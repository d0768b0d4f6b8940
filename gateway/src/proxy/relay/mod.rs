//! Relay: sends an attempt's request, and passes its reply through the meter to the client.

mod events;
mod opaque;
mod response;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use tacho_core::api::counts::Usage;
use tacho_core::api::headers;
use tacho_core::api::translate::Counts;
use tacho_core::meter::receipt::Tokens;

use self::response::Relay;
use super::attempt::Attempt;
use super::error::ProxyError;
use super::exchange::Exchange;
use super::route::Routed;
use super::settle::Ending;
use crate::limits::Reservation;
use crate::response::{IGNORED, MAX_TOKENS, SERVED_MODEL};
use crate::upstream::UpstreamResponse;

/// The end of a reply, which the client is sent only once the receipt is safe.
#[derive(Clone)]
pub(super) enum LastBytes {
    /// A stream's last event.
    Stream(Vec<u8>),
    /// A blocking reply.
    Whole(Bytes),
}

impl LastBytes {
    pub fn len(&self) -> usize {
        match self {
            LastBytes::Stream(bytes) => bytes.len(),
            LastBytes::Whole(bytes) => bytes.len(),
        }
    }
}

/// What is left to send of a reply that has been read to its end.
pub(super) enum Unsent {
    Ready(LastBytes),
    /// The attempt's translation writes the end, with the receipt's own counts, within this reservation.
    Untranslated(Reservation),
}

impl Exchange {
    /// Returns the request's ending, unless the attempt fails and another follows.
    pub(super) async fn relay(&mut self, routed: Box<Routed>) -> Option<Ending> {
        let Routed { mut attempt, request, connection } = *routed;
        self.deadlines.may_be_reasoning = attempt.may_hide_reasoning(self.shape);
        self.enter_timeline(&attempt);
        let send = Box::pin(UpstreamResponse::to(request, connection));
        let UpstreamResponse { status, headers, mut body } =
            match self.deadlines.run_within(&mut self.downstream, send).await {
                Ok(Ok(response)) => response,
                Ok(Err(cause)) => {
                    let error = ProxyError::unanswered(attempt.upstream(), &cause);
                    return self.after_failed_attempt(attempt, error);
                }
                Err(interruption) => {
                    return self.after_failed_attempt(attempt, interruption.into());
                }
            };
        attempt.status = Some(status);
        self.downstream.headers = self.headers_for_client(&attempt, &headers);
        let header_usage =
            if attempt.upstream_route.generates() { None } else { Usage::of_headers(&headers) };
        let content_type =
            headers.get(CONTENT_TYPE).filter(|_| attempt.meter.opaque.is_some()).cloned();
        drop(headers);

        let relayed =
            Relay::new(self, &mut attempt, &mut body, header_usage).run(status, content_type).await;
        match relayed.and_then(|unsent| Ok(self.require_whole_prompt(&attempt).map(|()| unsent)?)) {
            Ok(unsent) => Some(Ending::Finished { attempt, unsent, body: Box::new(body) }),
            Err(error) => {
                // A body that has not ended is dropped here, which stops the engine before anything else is done.
                attempt.upstream().recycle(body);
                self.after_failed_attempt(attempt, error)
            }
        }
    }

    fn headers_for_client(&self, attempt: &Attempt, from_upstream: &HeaderMap) -> HeaderMap {
        let mut headers = headers::for_client(from_upstream);
        attempt.upstream().redactor().headers(&mut headers);
        if !attempt.ignored.is_empty()
            && let Ok(names) = attempt.ignored.join(",").parse()
        {
            headers.insert(IGNORED, names);
        }
        if self.plan.is_on_fallback()
            && let Ok(name) = HeaderValue::from_bytes(attempt.target().model.config.name.as_bytes())
        {
            headers.insert(SERVED_MODEL, name);
        }
        headers.extend(self.output.lowered_cap.map(|cap| (MAX_TOKENS, cap.into())));
        headers
    }
}

/// A receipt's counts, as a translation writes them.
pub(super) fn counts(tokens: &Tokens) -> Counts {
    Counts {
        input: tokens.input.unwrap_or(0),
        cached: tokens.cached_input,
        cache_write: tokens.cache_write,
        output: tokens.output.unwrap_or(0),
        reasoning: tokens.reasoning,
    }
}
