//! The output cap of a request: what a budget needs it to be, and what the model can take.

use super::Editor;
use crate::api::dialect::COMPATIBLE;
use crate::api::endpoint::Route;
use crate::api::error::{ApiError, Code};
use crate::api::request::Field;
use crate::api::workarounds::{CapChange, Edit, SentCap};
use crate::wire::json::{JsonError, Scanner};

/// The lowest `thinking.budget_tokens` that Anthropic takes. `max_tokens` must be above it.
pub(in crate::api) const LEAST_THINKING_BUDGET: u64 = 1_024;

#[derive(Clone, Copy, Debug, Default)]
pub struct CapInputs {
    /// What a budget holds for each generation.
    pub held: Option<u64>,
    /// Whether the gateway wrote this body, and so may fit its cap to the model.
    pub is_translated: bool,
    /// The model's context, and the cap that its engine gives a request with none, where they are known.
    pub context: Option<u64>,
    pub engine_default: Option<u64>,
}

impl Editor<'_> {
    pub(super) fn set_cap(&mut self) -> Result<(), ApiError> {
        let request = self.request;
        let terms = self.target.cap;
        match (request.cap(), terms.held) {
            _ if request.only_warms_the_cache() => Ok(()),
            (Some(given), held) if terms.is_translated => {
                self.fit_translated_cap(given.min(held.unwrap_or(given)))
            }
            (_, None) => Ok(()),
            (None, Some(held)) if request.caps.is_empty() => self.add_cap(held),
            (_, Some(held)) => self.lower_given_caps(held),
        }
    }

    /// Adds a cap to a request that has none. One is added only if nothing else keeps the reply within `held`.
    fn add_cap(&mut self, held: u64) -> Result<(), ApiError> {
        let limits = [self.default_cap(), self.target.workarounds.caps.output_limit];
        self.sent.trusted_limit = limits.into_iter().flatten().min().filter(|&limit| limit <= held);
        if self.sent.trusted_limit.is_some() || self.has_no_room_for(held) {
            return Ok(());
        }
        let tokens = self.fitted(held);
        self.require_least(tokens)?;
        self.fit_thinking_budget(tokens)?;
        let field = self.cap_field();
        self.set(field, tokens.to_string());
        let is_required = self.request.choices() > self.request.choices_per_prompt;
        self.sent.cap = Some(SentCap { tokens, is_required });
        Ok(())
    }

    /// The most, up to `wanted`, that the upstream is not known to refuse.
    fn fitted(&self, wanted: u64) -> u64 {
        let workarounds = &self.target.workarounds;
        let lowered = match workarounds.for_this_request.cap {
            Some(CapChange::LowerTo(tokens)) => Some(tokens),
            _ => None,
        };
        let limits = [lowered, workarounds.caps.fitting, workarounds.caps.output_limit];
        limits.into_iter().flatten().fold(wanted, u64::min)
    }

    /// Lowers each cap that the client gave, and adds one if the engine would ignore them all.
    fn lower_given_caps(&mut self, held: u64) -> Result<(), ApiError> {
        let request = self.request;
        let target = self.target;
        // Some engines take zero, like a negative cap, for no cap at all.
        let is_within = |cap: i64| u64::try_from(cap).is_ok_and(|cap| (1..=held).contains(&cap));
        let mut is_lowered = false;
        for (field, _) in request.caps.iter().filter(|(_, cap)| !is_within(*cap)) {
            self.set(*field, held.to_string());
            is_lowered = true;
        }
        if is_lowered {
            self.require_least(held)?;
            self.fit_thinking_budget(held)?;
        }
        if !request.caps.iter().any(|(field, _)| self.obeyed_caps().contains(field)) {
            // An engine that refused the pair has shown that it reads `max_completion_tokens`.
            let is_pair = request.has(Field::MaxCompletionTokens) && request.route == Route::Chat;
            if !is_pair || target.workarounds.allows(Edit::SecondCap) {
                self.set(self.obeyed_caps()[0], held.to_string());
                if is_pair {
                    self.sent.edits.add(Edit::SecondCap);
                }
            }
        }
        Ok(())
    }

    /// A client of Messages must name a cap, and Anthropic stops at the context whatever it is. So in another
    /// protocol too, a cap that is too large is fitted to the model and is no error.
    fn fit_translated_cap(&mut self, wanted: u64) -> Result<(), ApiError> {
        let request = self.request;
        let tokens = self.fitted(wanted);
        let is_required = request.route == Route::Messages;
        let is_omitted = !is_required && self.has_no_room_for(tokens);
        let field = self.cap_field();
        if is_omitted && request.route == Route::Completions {
            // Left out, the cap of a completion is 16.
            self.set(field, "null");
            return Ok(());
        }
        for (given, _) in &request.caps {
            if is_omitted || *given != field {
                self.remove(*given);
            }
        }
        if is_omitted {
            return Ok(());
        }
        if request.cap().is_some_and(|given| tokens < given) {
            self.require_least(tokens)?;
            self.fit_thinking_budget(tokens)?;
        }
        self.set(field, tokens.to_string());
        self.sent.cap = Some(SentCap { tokens, is_required });
        Ok(())
    }

    /// Whether the context ends the reply before `cap` would. Some engines refuse such a cap.
    fn has_no_room_for(&self, cap: u64) -> bool {
        let dialect = self.target.dialect;
        let workarounds = &self.target.workarounds;
        let context = self.target.cap.context;
        // The gateway cuts a stream at its hold, so there an estimate or a shifting context can do no harm.
        let is_counted = self.sent.is_streamed && !workarounds.caps.needs_explicit_cap;
        let stops = dialect.stops_at_context || (is_counted && dialect.running_count.is_some());
        let total = self.sent.estimated_prompt_tokens.saturating_add(cap);
        let was_refused =
            workarounds.caps.least_refused_total.is_some_and(|refused| refused <= total)
                && context.is_none_or(|context| context < total);
        workarounds.for_this_request.cap == Some(CapChange::Omit)
            || (stops && context.is_some_and(|context| context <= cap))
            || (is_counted && was_refused && !dialect.may_hide_reasoning)
    }

    /// What the engine holds a request to when it names no cap. A null cap lifts the default of completions.
    fn default_cap(&self) -> Option<u64> {
        let has_default = self.request.route == Route::Completions
            && self.request.found(Field::MaxTokens).is_none()
            // An unknown server may have no default, and only a stream can be cut at the hold.
            && (self.sent.is_streamed || *self.target.dialect != COMPATIBLE);
        let by_route = self.target.dialect.default_completions_cap.filter(|_| has_default);
        self.target
            .cap
            .engine_default
            .or(by_route)
            .filter(|_| !self.target.workarounds.caps.needs_explicit_cap)
    }

    fn obeyed_caps(&self) -> &'static [Field] {
        match self.request.route {
            Route::Chat => self.target.dialect.chat_caps,
            Route::Responses => &[Field::MaxOutputTokens],
            _ => &[Field::MaxTokens],
        }
    }

    /// The name to give a cap of the gateway's own.
    fn cap_field(&mut self) -> Field {
        let usual = self.obeyed_caps()[0];
        if self.request.route != Route::Chat {
            usual
        } else if self.target.workarounds.allows(Edit::UsualCapName) {
            self.sent.edits.add(Edit::UsualCapName);
            usual
        } else if usual == Field::MaxTokens {
            Field::MaxCompletionTokens
        } else {
            Field::MaxTokens
        }
    }

    fn require_least(&self, cap: u64) -> Result<(), ApiError> {
        let least = if self.request.route == Route::Responses {
            self.target.dialect.least_responses_cap
        } else {
            1
        };
        if cap < least { Err(unaffordable(cap, "this model takes", least)) } else { Ok(()) }
    }

    /// Anthropic refuses a thinking budget that is not below the cap, so a lowered cap lowers that too.
    fn fit_thinking_budget(&mut self, cap: u64) -> Result<(), ApiError> {
        let request = self.request;
        let Some(thinking) = request.found(Field::Thinking) else { return Ok(()) };
        let mut too_high = Vec::new();
        Scanner::for_reply(&request.body).starting_at(thinking.value.start).if_object(
            |scanner, member| {
                let value = scanner.value()?;
                if *member.name == *b"budget_tokens"
                    && value.as_f64().is_some_and(|budget| budget >= cap as f64)
                {
                    too_high.push(scanner.position() - value.raw().len()..scanner.position());
                }
                Ok::<_, JsonError>(())
            },
        )?;
        if !too_high.is_empty() && cap <= LEAST_THINKING_BUDGET {
            return Err(unaffordable(cap, "thinking needs", LEAST_THINKING_BUDGET + 1));
        }
        for budget in too_high {
            self.splices.replace(budget, (cap - 1).to_string());
        }
        Ok(())
    }
}

fn unaffordable(cap: u64, subject: &str, least: u64) -> ApiError {
    let message =
        format!("The budget has room for {cap} output tokens, and {subject} at least {least}.");
    ApiError::new(Code::InsufficientQuota, message)
}
