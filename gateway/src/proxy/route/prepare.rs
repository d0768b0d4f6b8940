//! Writes a request for the upstream that it has a slot at, and gets a connection to send it on.

use std::future::ready;

use bytes::Bytes;
use tacho_core::api::dialect::Dialect;
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::error::ApiError;
use tacho_core::api::headers;
use tacho_core::api::request::Request;
use tacho_core::api::rewrite::{CapInputs, Rewrite, RewriteTarget};
use tacho_core::api::translate::{self, Destination, Translated, Translation};
use tacho_core::api::workarounds::{AppliedEdits, Edit};
use tacho_core::meter::Meter;

use super::Routed;
use crate::clock;
use crate::net::Connection;
use crate::proxy::admit::wanted_cap;
use crate::proxy::attempt::{Attempt, Conversion, Placement};
use crate::proxy::exchange::{Exchange, ReplayableRequest};
use crate::upstream::{Upstream, UpstreamRequest};

/// All of an attempt but its placement.
pub(super) struct Prepared {
    dialect: &'static Dialect,
    rewritten: Box<Rewritten>,
    request: UpstreamRequest,
    connection: Connection,
}

/// A request's body in an upstream's protocol and with the gateway's edits, and what will read the reply.
struct Rewritten {
    upstream_route: Route,
    body: Vec<Bytes>,
    edits: AppliedEdits,
    conversion: Conversion,
    meter: Meter,
}

impl Prepared {
    pub fn into_routed(self, placement: Placement) -> Box<Routed> {
        let Prepared { dialect, rewritten, request, connection } = self;
        let Rewritten { upstream_route, edits, conversion, meter, .. } = *rewritten;
        let attempt = Attempt {
            placement,
            dialect,
            upstream_route,
            conversion,
            edits,
            meter,
            sent: clock::now(),
            status: None,
        };
        Box::new(Routed { attempt: Box::new(attempt), request, connection })
    }
}

impl Exchange {
    pub(super) async fn prepare(
        &mut self,
        placement: &mut Placement,
        replayable: &ReplayableRequest,
        needs_new_connection: bool,
    ) -> Result<Prepared, ApiError> {
        let upstream = placement.target.upstream().clone();
        let dialect = match upstream.known_dialect() {
            Some(dialect) => dialect,
            None => Box::pin(self.detect_dialect(&upstream)).await?,
        };
        let mut rewritten = self.rewrite(placement, &replayable.request, dialect)?;
        if let Some(least_context) = dialect.cuts_prompts_from
            && placement.prompt_fit.is_none()
        {
            Box::pin(self.check_prompt_fit(placement, &replayable.request, dialect, least_context))
                .await?;
        }
        let pooled = if needs_new_connection { None } else { upstream.pooled_connection() };
        let connection = match pooled {
            Some(connection) => connection,
            None => {
                self.deadlines
                    .run_within(&mut self.downstream, Box::pin(upstream.connect_shared()))
                    .await??
            }
        };
        // A request whose client has left by now is never sent, and so is not charged.
        self.deadlines.run_within(&mut self.downstream, ready(())).await?;

        let is_messages = rewritten.upstream_route == Route::Messages;
        let mut headers = headers::for_upstream(
            &replayable.headers,
            &upstream.config.forward_headers,
            is_messages,
        );
        upstream.scope_cache(dialect, &self.key.tenant, &mut headers);
        self.guard.propagate_trace(dialect, &mut headers);
        let request = upstream.request(
            rewritten.upstream_route,
            headers,
            std::mem::take(&mut rewritten.body),
        );
        Ok(Prepared { dialect, rewritten, request, connection })
    }

    async fn detect_dialect(&mut self, upstream: &Upstream) -> Result<&'static Dialect, ApiError> {
        let since = clock::now();
        let detected =
            self.deadlines.run_within(&mut self.downstream, Box::pin(upstream.dialect())).await;
        self.queued += clock::since(since);
        detected?
    }

    /// The result is boxed to keep the task small, since spawning copies it.
    fn rewrite(
        &self,
        placement: &Placement,
        request: &Request,
        dialect: &'static Dialect,
    ) -> Result<Box<Rewritten>, ApiError> {
        let target = &placement.target;
        let upstream = target.upstream();
        let upstream_model = &target.config().upstream_model;
        let workarounds = placement.quirks.workarounds;
        let mut upstream_route = upstream.route_for(request.route);
        let could_use_responses = upstream_route == Route::Chat
            && upstream.config.protocols.contains(&Protocol::Responses);
        if could_use_responses && !workarounds.allows(Edit::Chat) {
            upstream_route = Route::Responses;
        }
        let translated = (upstream_route != request.route)
            .then(|| self.translate(placement, request, upstream_route, dialect))
            .transpose()?;
        // A fallback model may have a lower output cap than the model that the budget hold was computed for.
        let held = self.output.held_cap.map(|cap| cap.min(wanted_cap(request, &target.model)));
        let mut cap =
            CapInputs { held, is_translated: translated.is_some(), ..CapInputs::default() };
        if held.is_some() || cap.is_translated {
            cap.context = target.engine_context();
            cap.engine_default = upstream.default_cap_of(upstream_model);
        }
        let rewrite_target = RewriteTarget {
            workarounds,
            cap,
            cache_owner: (!upstream.config.share_cache).then_some(&self.key.tenant),
            ..RewriteTarget::new(upstream_model, dialect, upstream.rewrite_options())
        };
        let outgoing = translated.as_ref().map_or(request, |translated| &translated.request);
        let Rewrite { body, injected, sent: mut edits } = Rewrite::new(outgoing, &rewrite_target)?;
        if could_use_responses && upstream_route == Route::Chat {
            edits.edits.add(Edit::Chat);
        }
        let conversion = match translated {
            None => Conversion::Passthrough(injected),
            Some(mut translated) => {
                edits.edits.add_all(translated.edits);
                edits.reasoning_step = translated.reasoning_step;
                let ignored = std::mem::take(&mut translated.ignored);
                let id = self.id.as_str().trim_start_matches("req_");
                let translation =
                    Translation::new(translated, request.route, dialect, id, clock::unix_seconds());
                Conversion::Translated { translation: Box::new(translation), ignored }
            }
        };
        let meter = Meter::new(request.into(), dialect.on(upstream_route));
        Ok(Box::new(Rewritten { upstream_route, body, edits, conversion, meter }))
    }

    pub(in crate::proxy) fn translate(
        &self,
        placement: &Placement,
        request: &Request,
        upstream_route: Route,
        dialect: &Dialect,
    ) -> Result<Translated, ApiError> {
        let default_cap = placement.target.model.config.max_output_tokens;
        let destination = Destination {
            workarounds: placement.quirks.workarounds,
            ..Destination::new(
                upstream_route,
                dialect,
                default_cap,
                self.setup.config.limits.json_depth,
            )
        };
        let mut translated = translate::request(request, destination)?;
        // A field that was passed on may mean something only in the upstream's protocol.
        let upstream = placement.target.upstream();
        if let Some(asked) = translated.request.extras().find(|asked| !upstream.allows(asked.0)) {
            return Err(asked.refusal());
        }
        let body = &mut translated.request.body;
        let mut reservation = self.gateway.memory.reservation();
        reservation.resize(body.len())?;
        *body = reservation.attach(std::mem::take(body));
        Ok(translated)
    }
}
