//! Detects an engine's silent truncation of a long prompt, and rejects or flags the request.

use std::pin::pin;

use tacho_core::api::dialect::Dialect;
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::fit_check::{FitCheck, PromptFit};
use tacho_core::api::request::Request;
use tacho_core::meter::Reading;
use tacho_core::meter::receipt::Flag;
use tacho_core::routing::RoutedModel;

use super::attempt::{Attempt, Placement};
use super::exchange::Exchange;
use super::rebuild::translate_on_worker;
use crate::app::Work;
use crate::clock;
use crate::config::OnTruncation;
use crate::upstream::Target;

impl Exchange {
    /// Checks before the call that the prompt fits, so that a streaming request can still get an error status or fail over.
    ///
    /// The context that the engine last told may be one that another client loaded the model with. So a prompt is
    /// trusted to fit only within `least_context` too.
    pub(super) async fn check_prompt_fit(
        &mut self,
        placement: &mut Placement,
        request: &Request,
        dialect: &'static Dialect,
        least_context: u64,
    ) -> Result<(), ApiError> {
        let target = placement.target.clone();
        let upstream = target.upstream();
        let context = target.engine_context();
        placement.prompt_fit = Some(PromptFit::Unknown);
        if !FitCheck::is_needed(request, context.unwrap_or(least_context).min(least_context)) {
            if context.is_some() {
                placement.prompt_fit = Some(PromptFit::Fits);
            }
            return Ok(());
        }
        let as_chat = match request.route.protocol() {
            Protocol::Chat => None,
            _ => {
                let to = self.destination(placement, Route::Chat, dialect);
                translate_on_worker(&self.gateway, request, to).await.ok()
            }
        };
        let request = as_chat.map_or_else(|| request.clone(), |chat| chat.request);
        let model = target.config().upstream_model.clone();
        let work = Work::Scan(request.body.len());
        let Some(check) =
            self.gateway.workers.run(work, move || Ok(FitCheck::of(&request, &model))).await?
        else {
            return Ok(());
        };
        let fit = self
            .deadlines
            .run_within(&mut self.downstream, pin!(upstream.check_fit(check)))
            .await?;
        placement.prompt_fit = Some(fit);
        if context.is_none() && fit != PromptFit::Unknown {
            // The check has loaded the model, so the engine can now tell its context.
            upstream.discover_soon();
        }
        if fit == PromptFit::Truncated && upstream.config.on_truncation == OnTruncation::Reject {
            return Err(truncation_error(&target, "would cut"));
        }
        Ok(())
    }

    /// Where the engine could not be asked beforehand, the count in its reply has to tell.
    pub(super) fn require_whole_prompt(&self, attempt: &Attempt) -> Result<(), ApiError> {
        if attempt.placement.prompt_fit == Some(PromptFit::Unknown)
            && attempt.upstream().config.on_truncation == OnTruncation::Reject
            && let Some(reading) = attempt.meter.complete(attempt.clock(self.started, clock::now()))
            && attempt.was_truncated(&reading)
        {
            return Err(truncation_error(attempt.target(), "cut"));
        }
        Ok(())
    }
}

impl Attempt {
    pub(super) fn was_truncated(&self, reading: &Reading) -> bool {
        match self.placement.prompt_fit {
            None | Some(PromptFit::Fits) => false,
            Some(PromptFit::Truncated) => true,
            Some(PromptFit::Unknown) => {
                let context = self.target().engine_context();
                // Embeddings count several inputs together.
                let fills_context = self.upstream_route.generates()
                    && context.is_some()
                    && reading.counted_input() == context;
                fills_context || reading.flags.contains(&Flag::InputCountLow)
            }
        }
    }
}

fn truncation_error(target: &Target, verb: &str) -> ApiError {
    let context = target
        .model
        .context_at(target.index)
        .map(|tokens| format!(" of {tokens} tokens"))
        .unwrap_or_default();
    let problem =
        format_args!("{verb} the prompt, which is longer than the model's context{context}");
    target.upstream().error(Code::ContextLengthExceeded, problem)
}
