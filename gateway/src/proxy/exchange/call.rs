//! Puts a request to the upstream that it has a place at.

use std::time::Instant;

use super::{Call, Exchange, Held};
use crate::meter::Meter;
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::headers;
use crate::protocol::plan::Plan;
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
                let detected = self
                    .watch
                    .over(&mut self.downstream, Box::pin(upstream.detect_dialect()))
                    .await;
                self.queued += waiting_since.elapsed();
                detected??
            }
        };
        let upstream_model = self.model.config.targets[self.target].upstream_model.clone();
        // A fallback may allow less than the model that the budget was reckoned for.
        let own_cap = request.cap().unwrap_or(self.model.config.max_output_tokens.into());
        let cap = self.cap.map(|cap| cap.min(own_cap));
        let plan = || Plan::new(request, &upstream_model, dialect, upstream.config.liberties, cap);

        let mut first_plan = Some(plan()?);
        let mut idle = upstream.idle_connection();
        loop {
            let is_reused = idle.is_some();
            let connection: Connection = match idle.take() {
                Some(connection) => connection,
                None => {
                    self.watch.over(&mut self.downstream, Box::pin(upstream.connect())).await??
                }
            };
            let Plan { body, unasked } = first_plan.take().map_or_else(plan, Ok)?;
            let mut headers = headers::for_upstream(client_headers, upstream.config.external);
            upstream.scope_cache(dialect, &self.key.tenant, &mut headers);
            let outgoing = upstream.request(request.route, headers, body);
            let send = async {
                let meter = Meter::new(request.into(), dialect);
                self.call =
                    Some(Call { dialect, unasked, meter, sent: Instant::now(), status: None });
                connection.send(outgoing).await
            };
            match self.watch.over(&mut self.downstream, send).await? {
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
}
