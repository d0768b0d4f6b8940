//! Reads an upstream's answer through the meter, and on to the client or into a whole reply.

mod events;

use std::time::{Instant, SystemTime};

use bytes::Bytes;
use bytesize::ByteSize;
use http::StatusCode;
use tacho_core::api::counts::Usage;
use tacho_core::api::dialect::Dialect;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::plan::InjectedFields;
use tacho_core::api::reader::{Opening, Reader};
use tacho_core::api::reply::Malformed;
use tacho_core::api::route::Route;
use tacho_core::api::translate::{Counts, Translation};
use tacho_core::meter::Meter;
use tacho_core::meter::receipt::Tokens;
use tacho_core::meter::time::Timestamp;
use tacho_core::wire::text;

use super::Gateway;
use super::body_reader::ReplayableRequest;
use super::deadlines::Deadlines;
use super::downstream::Downstream;
use super::memory::Reservation;
use super::proxy_error::ProxyError;
use crate::config::Config;
use crate::upstream::{ReadError, Slot, UpstreamBody};

const MAX_ERROR_BODY_BYTES: usize = 1 << 20;

pub(super) struct Relay<'a> {
    pub gateway: &'a Gateway,
    pub config: &'a Config,
    pub slot: &'a Slot,
    pub deadlines: &'a mut Deadlines,
    pub downstream: &'a mut Downstream,
    pub meter: &'a mut Meter,
    pub body: &'a mut UpstreamBody,
    /// The one that the upstream was sent.
    pub route: Route,
    pub translation: Option<Box<Translation>>,
    /// The upstream's own, whichever protocol it was sent.
    pub dialect: &'static Dialect,
    /// A count that came in the answer's headers.
    pub header_usage: Option<Usage>,
    /// Whether the request named the one tool to call.
    pub forces_one_tool: bool,
    /// The most output that a budget allows.
    pub held_output: Option<u64>,
    /// It is freed at the client's first output, since nothing is tried again after that.
    pub until_output: &'a mut Option<Box<ReplayableRequest>>,
}

pub(super) enum Ending {
    AsItCame(LastBytes),
    /// It ends with the receipt's own counts.
    Translated(Box<Translation>, Reservation),
}

/// What the client is sent once the receipt is safe.
pub(super) enum LastBytes {
    Stream(Vec<u8>),
    Whole(Bytes),
}

impl Ending {
    pub fn with_counts(self, tokens: &Tokens) -> Result<LastBytes, ApiError> {
        let (translation, reservation) = match self {
            Ending::AsItCame(last) => return Ok(last),
            Ending::Translated(translation, reservation) => (translation, reservation),
        };
        let is_streamed = translation.is_streamed();
        let last = translation.finish(counts(tokens), unix_seconds()).map_err(|why| {
            ApiError::new(
                Code::UpstreamInvalidResponse,
                format!("The reply cannot be translated: {why}."),
            )
        })?;
        Ok(if is_streamed {
            LastBytes::Stream(last)
        } else {
            LastBytes::Whole(reservation.attach(last))
        })
    }
}

fn counts(tokens: &Tokens) -> Counts {
    let Tokens { cached_input: cached, cache_write, reasoning, .. } = *tokens;
    let [input, output] = [tokens.input, tokens.output].map(Option::unwrap_or_default);
    Counts { input, cached, cache_write, output, reasoning }
}

pub(super) fn unix_seconds() -> i64 {
    Timestamp::from(SystemTime::now()).unix_us() / 1_000_000
}

impl Relay<'_> {
    /// `streaming` is given for a client that asked for a stream.
    pub async fn run(
        mut self,
        status: StatusCode,
        streaming: Option<InjectedFields>,
    ) -> Result<Ending, ProxyError> {
        if !status.is_success() {
            self.deadlines.may_be_reasoning = false;
            self.deadlines.output_began();
            // The status is the news. Neither a body that fails to come nor a client that leaves changes it.
            let report = self
                .deadlines
                .over(self.downstream, Box::pin(self.body.collect(MAX_ERROR_BODY_BYTES)))
                .await;
            let report = report.ok().and_then(Result::ok).unwrap_or_default();
            return Err(self.reported(status, &report));
        }
        match self.opening_bytes().await? {
            (opening, Opening::Document) => self.whole(opening, streaming.is_some()).await,
            (_, Opening::Markup) => {
                Err(self.invalid("sent HTML in place of JSON or an event stream").into())
            }
            (opening, Opening::Other) if self.route.generates() => {
                self.events(opening, streaming).await
            }
            _ => Err(self.invalid("sent something other than JSON").into()),
        }
    }

    /// Reads up to the first byte that is not white space.
    async fn opening_bytes(&mut self) -> Result<(Vec<u8>, Opening), ApiError> {
        let mut earlier = Vec::new();
        loop {
            let Some(bytes) = self.next().await? else {
                return Err(self.invalid("sent an empty reply"));
            };
            match Opening::of(&bytes) {
                Some(kind) if earlier.is_empty() => return Ok((bytes, kind)),
                Some(kind) => return Ok(([&earlier[..], &bytes].concat(), kind)),
                // Blank lines keep some connections alive, and say nothing.
                None if earlier.len() > 1024 => {}
                None => earlier.extend_from_slice(&bytes),
            }
        }
    }

    async fn whole(mut self, opening: Vec<u8>, wants_stream: bool) -> Result<Ending, ProxyError> {
        self.deadlines.output_began();
        let mut reservation = self.gateway.memory.reservation();
        let mut json = Vec::new();
        let mut piece = Some(opening);
        while let Some(bytes) = piece {
            self.check_reply_size(json.len() + bytes.len())?;
            reservation.resize(json.len() + bytes.len())?;
            json.extend_from_slice(&bytes);
            piece = self.next().await?;
        }
        let document = text::without_bom(&json);
        let mut reply = Reader::whole(self.route.protocol(), document)
            .map_err(|why| self.invalid(format_args!("sent a reply that cannot be used: {why}")))?;
        if reply.error.is_some() {
            return Err(self.reported(StatusCode::OK, document));
        } else if self.route.generates() && reply.choices.is_empty() {
            return Err(self.invalid("sent a reply with no choices").into());
        } else if wants_stream {
            // An SDK would find no events in it, and report an empty answer as a success.
            return Err(self
                .invalid("sent one JSON document in place of the stream that was asked for")
                .into());
        }
        reply.usage = reply.usage.or(self.header_usage);
        self.meter.observe_whole(&reply);
        drop(reply);
        let Some(mut translation) = self.translation.take() else {
            return Ok(Ending::AsItCame(LastBytes::Whole(reservation.attach(json))));
        };
        translation.add(document, &mut Vec::new()).map_err(|why| self.unusable(why))?;
        Ok(Ending::Translated(translation, reservation))
    }

    fn reported(&self, status: StatusCode, report: &[u8]) -> ProxyError {
        ProxyError::reported(
            &self.deadlines.upstream,
            self.dialect,
            self.route.protocol(),
            status,
            report,
        )
    }

    fn unusable(&self, why: Malformed) -> ApiError {
        self.invalid(format_args!("sent a reply that cannot be put together: {why}"))
    }

    async fn next(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        let bytes =
            self.deadlines.over(self.downstream, self.body.next()).await?.map_err(|error| {
                let code = match error {
                    ReadError::Cut(_) => Code::UpstreamStreamCut,
                    ReadError::Undecodable(_) => Code::UpstreamInvalidResponse,
                };
                self.deadlines.upstream.error(code, error)
            })?;
        self.deadlines.reset_idle(self.downstream, Instant::now())?;
        Ok(bytes)
    }

    fn check_reply_size(&self, bytes: usize) -> Result<(), ApiError> {
        let limit = self.config.limits.reply;
        if bytes > limit { Err(self.too_large("a reply", limit, "reply")) } else { Ok(()) }
    }

    fn too_large(&self, what: &str, limit: usize, setting: &str) -> ApiError {
        let problem = format!(
            "sent {what} larger than the limit of {} (limits.{setting})",
            ByteSize(limit as u64)
        );
        self.deadlines.upstream.error(Code::UpstreamReplyTooLarge, problem)
    }

    fn invalid(&self, predicate: impl std::fmt::Display) -> ApiError {
        self.deadlines.upstream.error(Code::UpstreamInvalidResponse, predicate)
    }
}
