//! Puts a request to the upstream that it has a place at.

use std::pin::pin;
use std::time::{Instant, SystemTime};

use bytes::Bytes;

use super::{Call, Exchange, Held};
use crate::meter::Meter;
use crate::meter::time::Timestamp;
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::dialect::Dialect;
use crate::protocol::headers;
use crate::protocol::plan::Plan;
use crate::protocol::request::Request;
use crate::protocol::route::Route;
use crate::protocol::translate::{self, Destination, Translation};
use crate::proxy::admission::wanted_cap;
use crate::upstream::{Answer, Connection, SendError};

impl Exchange {
    pub(super) async fn call_upstream(
        &mut self,
        Held { request, headers: client_headers }: &Held,
    ) -> Result<Answer, ApiError> {
        let upstream = self.watch.upstream.clone();
        let dialect = match upstream.known_dialect() {
            Some(dialect) => dialect,
            None => {
                let waiting_since = Instant::now();
                let detected =
                    self.watch.over(&mut self.downstream, Box::pin(upstream.dialect())).await;
                self.queued += waiting_since.elapsed();
                detected??
            }
        };
        let mut first = Some(self.prepare(request, dialect)?);
        let mut idle = upstream.idle_connection();
        loop {
            let is_reused = idle.is_some();
            let connection: Connection = match idle.take() {
                Some(connection) => connection,
                None => {
                    self.watch.over(&mut self.downstream, Box::pin(upstream.connect())).await??
                }
            };
            let (call, body) = first.take().map_or_else(|| self.prepare(request, dialect), Ok)?;
            let is_messages = call.wire == Route::Messages;
            let mut headers =
                headers::for_upstream(client_headers, upstream.config.external, is_messages);
            upstream.scope_cache(dialect, &self.key.tenant, &mut headers);
            self.guard.trace.iter_mut().for_each(|trace| trace.call(dialect, &mut headers));
            let outgoing = upstream.request(call.wire, headers, body);
            let send = async {
                self.call.insert(*call).sent = Instant::now();
                connection.send(outgoing).await
            };
            let answered = self.watch.over(&mut self.downstream, pin!(send)).await?;
            match answered {
                Ok(answer) => return Ok(answer),
                // The upstream closed an idle connection just as it was taken. Whether it saw the
                // request cannot be known, so the second try is on the receipt.
                Err(SendError { silent: true, .. }) if is_reused => {
                    self.end_attempt_but_keep_place(Instant::now(), Some(Code::UpstreamStreamCut));
                    self.note_attempt("stale_connection");
                }
                Err(SendError { is_not_http: true, .. }) => {
                    return Err(
                        upstream.error(Code::UpstreamInvalidResponse, "did not answer in HTTP")
                    );
                }
                Err(SendError { cause, .. }) => {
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
        let (upstream, model) = (&self.watch.upstream, &self.model.config);
        let (wire, max_output_tokens) = (upstream.wire_for(request.route), model.max_output_tokens);
        let upstream_model = &model.targets[self.target].upstream_model;
        let to = Destination {
            route: wire,
            dialect,
            max_output_tokens,
            max_depth: self.setup.config.limits.json_depth,
        };
        let mut translated =
            (wire != request.route).then(|| translate::request(request, to)).transpose()?;
        if let Some(request) = translated.as_mut().map(|it| &mut it.request) {
            // A field that was passed on may mean something only in the upstream's protocol.
            if let Some(asked) = request.extras().find(|it| !upstream.config.allow.contains(&it.0))
            {
                return Err(asked.refusal());
            }
            let body = &mut request.body;
            let mut reservation = self.gateway.memory.reservation();
            reservation.resize(body.len())?;
            *body = reservation.attach(std::mem::take(body));
        }
        // A fallback may allow less than the model that the budget was reckoned for.
        let cap = self.cap.map(|cap| cap.min(wanted_cap(request, &self.model)));
        // Its context then holds the reply within the budget, and a cap of ours would only fail the request.
        let is_needless = |cap: u64| {
            dialect.refuses_cap_beyond_context
                && request.cap().is_none()
                && upstream.context_of(upstream_model).is_some_and(|context| context <= cap)
        };
        let cap = cap.filter(|&cap| !is_needless(cap));
        let sent = translated.as_ref().map_or(request, |it| &it.request);
        let Plan { body, unasked } =
            Plan::new(sent, upstream_model, dialect, upstream.config.liberties, cap)?;

        let ignored =
            translated.as_mut().map(|it| std::mem::take(&mut it.ignored)).unwrap_or_default();
        let translation = translated.map(|translated| {
            let created = Timestamp::from(SystemTime::now()).unix_us() / 1_000_000;
            Box::new(Translation::new(
                translated,
                request.route,
                self.id.as_str().trim_start_matches("req_"),
                created,
            ))
        });
        let meter = Meter::new(request.into(), dialect.on(wire));
        Ok((
            Box::new(Call {
                dialect,
                wire,
                translation,
                ignored,
                unasked,
                meter,
                sent: Instant::now(),
                status: None,
            }),
            body,
        ))
    }
}
