//! Keeps a prompt that an engine would cut from passing as a good answer.

use std::pin::pin;
use std::time::Instant;

use tacho_core::api::dialect::Dialect;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::fit_check::{FitCheck, PromptFit};
use tacho_core::api::request::Request;
use tacho_core::api::route::{Protocol, Route};
use tacho_core::meter::Reading;
use tacho_core::meter::receipt::Flag;

use super::Exchange;
use crate::config::OnTruncation;
use crate::proxy::proxy_error::ProxyError;
use crate::proxy::relay::Ending;

impl Exchange {
    /// Asks before the call, so that a stream can still get a true status, or go elsewhere.
    ///
    /// The context that the engine last told may be one that another client loaded the model with. So a prompt
    /// is trusted to fit only within `least_context` too.
    pub(super) async fn check_prompt_fit(
        &mut self,
        request: &Request,
        dialect: &Dialect,
        least_context: u64,
    ) -> Result<(), ApiError> {
        let upstream = self.deadlines.upstream.clone();
        let model = self.model.config.targets[self.target].upstream_model.clone();
        let context = upstream.context_of(&model);
        self.prompt_fit = Some(PromptFit::Unknown);
        if !FitCheck::is_needed(request, context.unwrap_or(least_context).min(least_context)) {
            self.prompt_fit = context.map(|_| PromptFit::Fits).or(self.prompt_fit);
            return Ok(());
        }
        let is_chat_form = request.route.protocol() == Protocol::Chat;
        let as_chat =
            (!is_chat_form).then(|| self.translate(request, Route::Chat, dialect).ok()).flatten();
        let Some(check) =
            FitCheck::of(as_chat.as_ref().map_or(request, |chat| &chat.request), &model)
        else {
            return Ok(());
        };
        let fit =
            self.deadlines.over(&mut self.downstream, pin!(upstream.check_fit(check))).await?;
        self.prompt_fit = Some(fit);
        if context.is_none() && fit != PromptFit::Unknown {
            // The check has loaded the model, so the engine can now tell its context.
            upstream.discover_soon();
        }
        if fit == PromptFit::Truncated && upstream.config.on_truncation == OnTruncation::Reject {
            return Err(self.truncation_error("would cut"));
        }
        Ok(())
    }

    /// Where the engine could not be asked, its count has to tell.
    pub(super) fn require_whole_prompt(&self, ending: Ending) -> Result<Ending, ProxyError> {
        let is_in_doubt = self.prompt_fit == Some(PromptFit::Unknown)
            && self.deadlines.upstream.config.on_truncation == OnTruncation::Reject;
        if is_in_doubt
            && self
                .final_reading(Instant::now())
                .is_some_and(|reading| self.was_truncated(&reading))
        {
            return Err(self.truncation_error("cut").into());
        }
        Ok(ending)
    }

    pub(super) fn was_truncated(&self, reading: &Reading) -> bool {
        match self.prompt_fit {
            None | Some(PromptFit::Fits) => false,
            Some(PromptFit::Truncated) => true,
            Some(PromptFit::Unknown) => {
                let context = self
                    .deadlines
                    .upstream
                    .context_of(&self.model.config.targets[self.target].upstream_model);
                // Embeddings count several inputs together.
                let fills_context = self.route.generates()
                    && context.is_some()
                    && reading.counted_input() == context;
                fills_context || reading.flags.contains(&Flag::InputCountLow)
            }
        }
    }

    fn truncation_error(&self, verb: &str) -> ApiError {
        let context =
            self.model.context_at(self.target).map(|tokens| format!(" of {tokens} tokens"));
        let problem = format_args!(
            "{verb} the prompt, which is longer than the model's context{}",
            context.unwrap_or_default()
        );
        self.deadlines.upstream.error(Code::ContextLengthExceeded, problem)
    }
}
