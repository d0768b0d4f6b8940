//! Puts a request to the upstream that it has a place at.

use std::pin::pin;
use std::time::Instant;

use bytes::Bytes;
use tacho_core::api::dialect::Dialect;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::headers;
use tacho_core::api::plan::{CapTerms, Plan, Target};
use tacho_core::api::request::Request;
use tacho_core::api::route::{Protocol, Route};
use tacho_core::api::translate::{self, Destination, Translated, Translation};
use tacho_core::api::workarounds::Edit;
use tacho_core::meter::Meter;

use super::{Call, Exchange, ReplayableRequest};
use crate::net::{Connection, SendError};
use crate::proxy::admission::wanted_cap;
use crate::proxy::relay::unix_seconds;
use crate::upstream::UpstreamResponse;

impl Exchange {
    pub(super) async fn call_upstream(
        &mut self,
        ReplayableRequest { request, headers: client_headers }: &ReplayableRequest,
    ) -> Result<UpstreamResponse, ApiError> {
        let upstream = self.deadlines.upstream.clone();
        let dialect = match upstream.known_dialect() {
            Some(dialect) => dialect,
            None => {
                let waiting_since = Instant::now();
                let detected =
                    self.deadlines.over(&mut self.downstream, Box::pin(upstream.dialect())).await;
                self.queued += waiting_since.elapsed();
                detected??
            }
        };
        let mut first = Some(self.prepare(request, dialect)?);
        if let Some(least_context) = dialect.cuts_prompts_from.filter(|_| self.prompt_fit.is_none())
        {
            Box::pin(self.check_prompt_fit(request, dialect, least_context)).await?;
        }
        let mut idle = upstream.pooled_connection();
        loop {
            let connection: Connection = match idle.take() {
                Some(connection) => connection,
                None => {
                    self.deadlines
                        .over(&mut self.downstream, Box::pin(upstream.connect_shared()))
                        .await??
                }
            };
            let (call, body) = first.take().map_or_else(|| self.prepare(request, dialect), Ok)?;
            let is_messages = call.wire == Route::Messages;
            let mut headers = headers::for_upstream(
                client_headers,
                &upstream.config.forward_headers,
                is_messages,
            );
            upstream.scope_cache(dialect, &self.key.tenant, &mut headers);
            self.guard.trace.iter_mut().for_each(|trace| trace.propagate(dialect, &mut headers));
            let outgoing = upstream.request(call.wire, headers, body);
            self.deadlines.may_be_reasoning = self.may_hide_reasoning(&call);
            let send = async {
                self.call.insert(*call).sent = Instant::now();
                UpstreamResponse::to(outgoing, connection).await
            };
            let answered = self.deadlines.over(&mut self.downstream, pin!(send)).await?;
            match answered {
                Ok(answer) => return Ok(answer),
                // The upstream closed an idle connection just as it was taken. Whether it saw the
                // request cannot be known, so the second try is on the receipt.
                Err(SendError::Stale(_)) => {
                    self.end_attempt_but_keep_place(Instant::now(), Some(Code::UpstreamStreamCut));
                    self.note_attempt("stale_connection");
                }
                Err(SendError::NotHttp) => {
                    return Err(
                        upstream.error(Code::UpstreamInvalidResponse, "did not answer in HTTP")
                    );
                }
                Err(cause) => {
                    return Err(upstream
                        .error(Code::UpstreamStreamCut, format_args!("did not answer: {cause}")));
                }
            }
        }
    }

    /// The body for this upstream, in its protocol. The call is boxed to keep the task small, which spawning copies.
    fn prepare(
        &self,
        request: &Request,
        dialect: &'static Dialect,
    ) -> Result<(Box<Call>, Vec<Bytes>), ApiError> {
        let upstream = &self.deadlines.upstream;
        let upstream_model = &self.model.config.targets[self.target].upstream_model;
        let workarounds = self.lessons.workarounds;
        let mut wire = upstream.wire_for(request.route);
        let could_use_responses =
            wire == Route::Chat && upstream.config.protocols.contains(&Protocol::Responses);
        if could_use_responses && !workarounds.allows(Edit::Chat) {
            wire = Route::Responses;
        }
        let mut translated =
            (wire != request.route).then(|| self.translate(request, wire, dialect)).transpose()?;
        // A fallback may allow less than the model that the budget was reckoned for.
        let held = self.cap.map(|cap| cap.min(wanted_cap(request, &self.model)));
        let mut cap = CapTerms { held, is_translated: translated.is_some(), ..CapTerms::default() };
        if held.is_some() || cap.is_translated {
            cap.context = upstream.context_of(upstream_model);
            cap.engine_default = upstream.default_cap_of(upstream_model);
        }
        let target = Target {
            workarounds,
            cap,
            cache_owner: (!upstream.config.share_cache).then_some(&self.key.tenant),
            ..Target::new(upstream_model, dialect, upstream.rewrite_options())
        };
        let outgoing = translated.as_ref().map_or(request, |translated| &translated.request);
        let Plan { body, injected, mut sent } = Plan::new(outgoing, &target)?;
        if could_use_responses && wire == Route::Chat {
            sent.edits.add(Edit::Chat);
        }
        let mut ignored = Vec::new();
        if let Some(translated) = &mut translated {
            sent.edits.add_all(translated.edits);
            sent.reasoning_step = translated.reasoning_step;
            ignored = std::mem::take(&mut translated.ignored);
        }
        let translation = translated.map(|translated| {
            let id = self.id.as_str().trim_start_matches("req_");
            Box::new(Translation::new(translated, request.route, dialect, id, unix_seconds()))
        });
        let call = Call {
            dialect,
            wire,
            translation,
            ignored,
            injected,
            edits: sent,
            forces_one_tool: request.forces_one_tool(),
            meter: Meter::new(request.into(), dialect.on(wire)),
            sent: Instant::now(),
            status: None,
        };
        Ok((Box::new(call), body))
    }

    pub(super) fn translate(
        &self,
        request: &Request,
        wire: Route,
        dialect: &Dialect,
    ) -> Result<Translated, ApiError> {
        let (cap, depth) =
            (self.model.config.max_output_tokens, self.setup.config.limits.json_depth);
        let to = Destination {
            workarounds: self.lessons.workarounds,
            ..Destination::new(wire, dialect, cap, depth)
        };
        let mut translated = translate::request(request, to)?;
        // A field that was passed on may mean something only in the upstream's protocol.
        if let Some(asked) =
            translated.request.extras().find(|asked| !self.deadlines.upstream.allows(asked.0))
        {
            return Err(asked.refusal());
        }
        let body = &mut translated.request.body;
        let mut reservation = self.gateway.memory.reservation();
        reservation.resize(body.len())?;
        *body = reservation.attach(std::mem::take(body));
        Ok(translated)
    }
}
