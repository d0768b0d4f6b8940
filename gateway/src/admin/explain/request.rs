//! `GET /admin/v1/requests/{id}/explanation`.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::api::error::ApiError;
use tacho_core::explain::sentences::{self, Sentence, Topic, count, duration};
use tacho_core::meter::id::RequestId;
use tacho_core::meter::inference::StalledBy;
use tacho_core::meter::receipt::Receipt;
use tacho_store::ledger::Running;

use super::costs;
use crate::admin::access::VisibleTenants;
use crate::admin::error::no_such;
use crate::admin::extract::Path;
use crate::admin::reply::JsonResult;
use crate::app::{Gateway, KnownRequest};
use crate::telemetry::Refused;

#[derive(Serialize, JsonSchema)]
pub(in crate::admin) struct Explanation {
    id: RequestId,
    state: RequestState,
    sentences: Vec<Sentence>,
    /// The requests whose prefills stalled it the most. Only operators are told, so for others it is empty.
    stalled_by: Vec<StallCause>,
    /// The request as it stands, while it runs.
    running: Option<Running>,
    refusal: Option<Refused>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum RequestState {
    Ended,
    Running,
    Refused,
}

#[derive(Serialize, JsonSchema)]
struct StallCause {
    request: RequestId,
    /// Null if that request is no longer known.
    tenant: Option<String>,
    /// How many tokens of its prompt were not cached, once it has ended.
    computed_tokens: Option<u64>,
    ms: f64,
}

/// A caller who sees only some tenants is told nothing that follows from other tenants' requests.
pub(in crate::admin) async fn explanation(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
    visible: Option<Extension<VisibleTenants>>,
) -> JsonResult<Explanation> {
    let request = gateway.find_request(&id).await?.ok_or_else(|| no_such("request"))?;
    let (id, state, sentences) = match &request {
        KnownRequest::Ended(receipt) => {
            (receipt.id, RequestState::Ended, sentences::of_receipt(receipt, &gateway.currency))
        }
        KnownRequest::Running(running) => {
            (running.id, RequestState::Running, of_running(running, &gateway.currency))
        }
        KnownRequest::Refused(refused) => (refused.id, RequestState::Refused, of_refusal(refused)),
    };
    let mut explanation =
        Explanation { id, state, sentences, stalled_by: Vec::new(), running: None, refusal: None };
    match request {
        KnownRequest::Ended(_) if visible.is_some() => {}
        KnownRequest::Ended(receipt) => {
            for &cause in receipt.stalls.iter().flat_map(|stalls| &stalls.by) {
                explanation.add_cause(StallCause::find(&gateway, cause).await?);
            }
            explanation.sentences.extend(share_of_hourly_cost(&gateway, &receipt).await);
        }
        KnownRequest::Running(running) => explanation.running = Some(running),
        KnownRequest::Refused(refused) => explanation.refusal = Some(refused),
    }
    Ok(Json(explanation))
}

impl Explanation {
    fn add_cause(&mut self, cause: StallCause) {
        let tenant =
            cause.tenant.as_ref().map(|name| format!(", of tenant '{name}'")).unwrap_or_default();
        let tokens = cause
            .computed_tokens
            .map(|tokens| format!(", which computed {} tokens", count(tokens)))
            .unwrap_or_default();
        let text = format!(
            "It stood still for {} during the prefill of {}{tenant}{tokens}.",
            duration(cause.ms),
            cause.request.as_str()
        );
        let after_stalls =
            self.sentences.iter().rposition(|sentence| sentence.topic == Topic::Stalls);
        let position = after_stalls.map_or(self.sentences.len(), |last| last + 1);
        self.sentences.insert(position, Sentence::inferred(Topic::Stalls, text));
        self.stalled_by.push(cause);
    }
}

impl StallCause {
    async fn find(
        gateway: &Gateway,
        StalledBy { request, ms }: StalledBy,
    ) -> Result<StallCause, ApiError> {
        let found = gateway.find_request(request.as_str()).await?;
        let tenant = found.as_ref().and_then(KnownRequest::owner).map(|(tenant, _)| tenant.into());
        let computed_tokens = match found {
            Some(KnownRequest::Ended(receipt)) => receipt.tokens.computed_input(),
            _ => None,
        };
        Ok(StallCause { request, tenant, computed_tokens, ms })
    }
}

/// `None` if its upstream has no `hourly_cost`.
async fn share_of_hourly_cost(gateway: &Gateway, receipt: &Receipt) -> Option<Sentence> {
    const OWN_ROW: &str = "own";
    let upstream = gateway.setup().registry.upstream(&receipt.upstream)?.clone();
    upstream.config.hourly_cost?;
    let id = receipt.id;
    let row_of = move |other: &Receipt| if other.id == id { OWN_ROW } else { "" }.into();
    let period = receipt.started_at..receipt.ended_at();
    let report =
        costs::share(gateway, &period, vec![(upstream, None)], |_| "".into(), row_of).await;
    let subject = format!("Its share of the hourly cost of '{}'", receipt.upstream);
    let text = match report.map(|mut all| all.pop()) {
        Ok(report) => {
            let report = report?;
            match report.rows.iter().find(|row| row.name.as_deref() == Some(OWN_ROW)) {
                Some(row) => format!(
                    "{subject} is {} {}, for {} of that upstream's time.",
                    row.cost,
                    gateway.currency,
                    duration(row.seconds * 1000.0)
                ),
                None if report.utilization.is_some() => return None,
                None => format!("{subject} is unknown. {}", report.unknown.join(" ")),
            }
        }
        Err(error) => format!("{subject} is unknown. {}", error.message),
    };
    Some(Sentence::inferred(Topic::Cost, text))
}

fn of_running(running: &Running, currency: &str) -> Vec<Sentence> {
    let Running { model, upstream, elapsed_ms, progress, .. } = running;
    let mut all = vec![(
        Topic::Outcome,
        format!("The request for '{model}' has been running for {}.", duration(*elapsed_ms)),
    )];
    match progress.sent_ms {
        None if progress.waits_for_load => {
            all.push((Topic::Waits, "It is waiting for the model to load.".into()))
        }
        None => all.push((Topic::Waits, "It is waiting for a slot at an upstream.".into())),
        Some(sent_ms) => {
            all.push((
                Topic::Waits,
                sentences::waits(running.budget_wait_ms, Some(progress.queue_ms), None),
            ));
            let attempt = format!(
                "Attempt {} has been at '{upstream}' for {}.",
                progress.attempts,
                duration(elapsed_ms - sent_ms)
            );
            all.push((Topic::Attempts, attempt));
        }
    }
    all.push((
        Topic::Time,
        match progress.ttft_ms {
            Some(ms) => format!("Its first token came after {}.", duration(ms)),
            None => "Its client has had no output yet.".into(),
        },
    ));
    all.push((Topic::Cache, "Its cache and its stalls are unknown until it ends.".into()));
    let mut all: Vec<_> =
        all.into_iter().map(|(topic, text)| Sentence::measured(topic, text)).collect();
    if let Some(tokens) = running.output_tokens {
        let cost = running
            .cost
            .map(|cost| format!(", and has cost about {cost} {currency}"))
            .unwrap_or_default();
        all.push(Sentence::inferred(
            Topic::Cost,
            format!("So far it has had about {} output tokens{cost}.", count(tokens)),
        ));
    }
    all
}

fn of_refusal(Refused { at, model, status, code, message, .. }: &Refused) -> Vec<Sentence> {
    let model = model.as_ref().map(|name| format!(" for '{name}'")).unwrap_or_default();
    let message = message.as_ref().map(|text| format!(" {text}")).unwrap_or_default();
    vec![
        Sentence::measured(
            Topic::Outcome,
            format!("The request{model} was refused at {at}, with {status} {code}.{message}"),
        ),
        Sentence::measured(Topic::Cost, "No upstream saw it, and nothing was charged.".into()),
    ]
}
