//! Reads an upstream's response, whatever its form: an error, one document, or an event stream.

use bytesize::ByteSize;
use http::{HeaderValue, StatusCode};
use tacho_core::api::counts::Usage;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::reader::{BodyForm, Reader};
use tacho_core::api::reply::Malformed;
use tacho_core::wire::text;

use super::{LastBytes, Unsent};
use crate::clock;
use crate::limits::Reservation;
use crate::proxy::attempt::{Attempt, Conversion};
use crate::proxy::error::ProxyError;
use crate::proxy::exchange::Exchange;
use crate::upstream::{ReadError, UpstreamBody};

const MAX_ERROR_BODY_BYTES: usize = 1 << 20;

pub(super) struct Relay<'a> {
    pub exchange: &'a mut Exchange,
    pub attempt: &'a mut Attempt,
    pub body: &'a mut UpstreamBody,
    /// Whether the client asked for a stream.
    pub is_streaming: bool,
    /// Whether the request named the one tool to call.
    pub forces_one_tool: bool,
    /// A count that came in the response's headers.
    header_usage: Option<Usage>,
}

impl<'a> Relay<'a> {
    pub fn new(
        exchange: &'a mut Exchange,
        attempt: &'a mut Attempt,
        body: &'a mut UpstreamBody,
        header_usage: Option<Usage>,
    ) -> Self {
        let request = exchange.replayable.as_ref().map(|replayable| &replayable.request);
        let is_streaming = request.is_some_and(|request| request.stream);
        let forces_one_tool = request.is_some_and(|request| request.forces_one_tool());
        Relay { exchange, attempt, body, is_streaming, forces_one_tool, header_usage }
    }

    /// `content_type` is that of an opaque reply.
    pub async fn run(
        mut self,
        status: StatusCode,
        content_type: Option<HeaderValue>,
    ) -> Result<Unsent, ProxyError> {
        if !status.is_success() {
            self.exchange.deadlines.may_be_reasoning = false;
            self.exchange.deadlines.output_began();
            // The status decides. Neither a body that fails to come nor a client that leaves changes it.
            let report = self
                .exchange
                .deadlines
                .run_within(
                    &mut self.exchange.downstream,
                    Box::pin(self.body.collect(MAX_ERROR_BODY_BYTES)),
                )
                .await;
            let report = report.ok().and_then(Result::ok).unwrap_or_default();
            return Err(self.reported(status, &report));
        }
        if self.attempt.meter.opaque.is_some() {
            return Box::pin(self.opaque(content_type)).await;
        }
        match self.opening_bytes().await? {
            (opening, BodyForm::Document) => self.whole(opening).await,
            (_, BodyForm::Markup) => {
                Err(self.invalid("sent HTML in place of JSON or an event stream").into())
            }
            (opening, BodyForm::Other) if self.attempt.upstream_route.generates() => {
                self.events(opening).await
            }
            _ => Err(self.invalid("sent something other than JSON").into()),
        }
    }

    /// Reads up to the first byte that is not white space.
    async fn opening_bytes(&mut self) -> Result<(Vec<u8>, BodyForm), ApiError> {
        let mut earlier = Vec::new();
        loop {
            let Some(bytes) = self.next().await? else {
                return Err(self.invalid("sent an empty reply"));
            };
            match BodyForm::of(&bytes) {
                Some(kind) if earlier.is_empty() => return Ok((bytes, kind)),
                Some(kind) => return Ok(([&earlier[..], &bytes].concat(), kind)),
                // Blank lines keep some connections alive, and say nothing.
                None if earlier.len() > 1024 => {}
                None => earlier.extend_from_slice(&bytes),
            }
        }
    }

    async fn whole(mut self, opening: Vec<u8>) -> Result<Unsent, ProxyError> {
        self.exchange.deadlines.output_began();
        let (json, reservation) = self.read_to_end(opening).await?;
        let document = text::without_bom(&json);
        let mut reply = Reader::whole(self.attempt.upstream_route.protocol(), document)
            .map_err(|why| self.invalid(format_args!("sent a reply that cannot be used: {why}")))?;
        if reply.error.is_some() {
            return Err(self.reported(StatusCode::OK, document));
        } else if self.attempt.upstream_route.generates() && reply.choices.is_empty() {
            return Err(self.invalid("sent a reply with no choices").into());
        } else if self.is_streaming {
            // An SDK would find no events in it, and report an empty answer as a success.
            return Err(self
                .invalid("sent one JSON document in place of the stream that was asked for")
                .into());
        }
        reply.usage = reply.usage.or(self.header_usage);
        self.attempt.meter.observe_whole(&reply);
        drop(reply);
        let Conversion::Translated(translation) = &mut self.attempt.conversion else {
            return Ok(Unsent::Ready(LastBytes::Whole(reservation.attach(json))));
        };
        let added = translation.add(document, &mut Vec::new());
        added.map_err(|why| self.unusable(why))?;
        Ok(Unsent::Untranslated(reservation))
    }

    pub async fn read_to_end(
        &mut self,
        opening: Vec<u8>,
    ) -> Result<(Vec<u8>, Reservation), ApiError> {
        let mut reservation = self.exchange.gateway.memory.reservation();
        let mut whole = Vec::new();
        let mut piece = Some(opening);
        while let Some(bytes) = piece {
            self.check_reply_size(whole.len() + bytes.len())?;
            reservation.resize(whole.len() + bytes.len())?;
            whole.extend_from_slice(&bytes);
            piece = self.next().await?;
        }
        Ok((whole, reservation))
    }

    pub fn reported(&self, status: StatusCode, report: &[u8]) -> ProxyError {
        let error = ProxyError::reported(
            self.attempt.upstream(),
            self.attempt.dialect,
            self.attempt.upstream_route.protocol(),
            status,
            report,
        );
        let target = self.attempt.target().config();
        // The name is the client's mistake, and must not count against the upstream.
        if target.is_named_by_client && error.is_of_an_unknown_model() {
            let problem = format!("has no model '{}'", target.upstream_model);
            return self.attempt.upstream().error(Code::ModelNotFound, problem).into();
        }
        error
    }

    pub fn unusable(&self, why: Malformed) -> ApiError {
        self.invalid(format_args!("sent a reply that cannot be put together: {why}"))
    }

    /// The next bytes of the reply, as OpenAI's API would have them.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        loop {
            let bytes = self.next_as_sent().await?;
            let Some(transcoder) = &mut self.attempt.transcoder else { return Ok(bytes) };
            let has_ended = bytes.is_none();
            let transcoded = transcoder.push(bytes);
            let limit = self.exchange.setup.config.limits.reply;
            let transcoded = transcoded.map_err(|_| self.too_large("a reply", limit, "reply"))?;
            if has_ended {
                self.attempt.transcoder = None;
            }
            if has_ended || !transcoded.is_empty() {
                return Ok(Some(transcoded).filter(|bytes| !bytes.is_empty()));
            }
        }
    }

    async fn next_as_sent(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        let bytes = self
            .exchange
            .deadlines
            .run_within(&mut self.exchange.downstream, self.body.next())
            .await?
            .map_err(|error| {
                let code = match error {
                    ReadError::Cut(_) => Code::UpstreamStreamCut,
                    ReadError::Undecodable(_) | ReadError::Frame(_) => {
                        Code::UpstreamInvalidResponse
                    }
                };
                self.attempt.upstream().error(code, error)
            })?;
        self.exchange.deadlines.reset_idle(&mut self.exchange.downstream, clock::now())?;
        Ok(bytes)
    }

    pub fn check_reply_size(&self, bytes: usize) -> Result<(), ApiError> {
        let limit = self.exchange.setup.config.limits.reply;
        if bytes > limit { Err(self.too_large("a reply", limit, "reply")) } else { Ok(()) }
    }

    pub fn too_large(&self, what: &str, limit: usize, setting: &str) -> ApiError {
        let problem = format!(
            "sent {what} larger than the limit of {} (limits.{setting})",
            ByteSize(limit as u64)
        );
        self.attempt.upstream().error(Code::UpstreamReplyTooLarge, problem)
    }

    pub fn invalid(&self, predicate: impl std::fmt::Display) -> ApiError {
        self.attempt.upstream().error(Code::UpstreamInvalidResponse, predicate)
    }
}
