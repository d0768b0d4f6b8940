//! What to send after an upstream has refused an output cap of the gateway's.
//!
//! A budget rests on the cap. So it is left out only where the upstream has named a limit that is lower: the
//! model's, or the context's. Otherwise it is lowered.

use super::{AppliedEdits, Workarounds};
use crate::api::fault::Fault;

/// No model's limit on output is lower, so a smaller number in a refusal is something else.
const LEAST_OUTPUT_LIMIT: u64 = 256;

/// Nearly every model takes this much, so a refusal that does not name the cap is not about a lower one.
const LEAST_GUESSED_CAP: u64 = 4_096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SentCap {
    pub tokens: u64,
    /// Whether the protocol needs one, or the context would not do the same for each of several prompts.
    pub is_required: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CapChange {
    Omit,
    LowerTo(u64),
}

/// What is known of the caps that a model takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CapLimits {
    /// The most that the model can generate, as a refusal stated it.
    pub output_limit: Option<u64>,
    /// A cap that was served in place of a larger one.
    pub fitting: Option<u64>,
    /// The same after a refusal that may have been chance. It becomes `fitting` if that happens again.
    guessed: Option<u64>,
    largest_served: u64,
    /// The least sum of estimated prompt and cap that its context had no room for.
    pub least_refused_total: Option<u64>,
    /// Whether it has generated more than a budget held, where it was trusted to stop by itself.
    pub needs_explicit_cap: bool,
}

impl CapLimits {
    pub(super) fn after_overrun() -> CapLimits {
        CapLimits { needs_explicit_cap: true, ..CapLimits::default() }
    }

    pub(super) fn note_served(&mut self, cap: Option<SentCap>, was_a_guess: bool) {
        let Some(SentCap { tokens, .. }) = cap else { return };
        self.largest_served = self.largest_served.max(tokens);
        if was_a_guess && self.guessed.replace(tokens) == Some(tokens) {
            self.fitting = Some(tokens);
        }
    }
}

impl Workarounds {
    /// The room after the prompt is less than the cap, so the context alone keeps the reply within it.
    pub(super) fn without_room(mut self, sent: &AppliedEdits) -> Option<Workarounds> {
        let cap = sent.cap?;
        if cap.is_required {
            return Some(self.lowered_to(step_below(cap, LEAST_OUTPUT_LIMIT)?));
        }
        self.for_this_request.cap = Some(CapChange::Omit);
        self.caps.least_refused_total =
            Some(sent.estimated_prompt_tokens.saturating_add(cap.tokens));
        Some(self)
    }

    pub(super) fn with_smaller_cap(
        mut self,
        sent: &AppliedEdits,
        fault: &Fault,
    ) -> Option<Workarounds> {
        let cap = sent.cap?;
        let is_a_limit = |number: &u64| (LEAST_OUTPUT_LIMIT..cap.tokens).contains(number);
        if let Some(limit) = fault.numbers().filter(is_a_limit).max() {
            self.caps.output_limit = Some(limit - u64::from(fault.mentions(&["(exclusive)"])));
            return Some(self);
        }
        let lower = step_below(cap, LEAST_OUTPUT_LIMIT)?;
        if cap.tokens > self.caps.largest_served {
            self.caps.fitting = Some(lower.max(self.caps.largest_served));
        }
        Some(self.lowered_to(lower))
    }

    pub(super) fn with_guessed_cap(mut self, sent: &AppliedEdits) -> Option<Workarounds> {
        let cap = sent.cap.filter(|cap| cap.tokens > self.caps.largest_served)?;
        self.for_this_request.is_cap_a_guess = true;
        Some(self.lowered_to(step_below(cap, LEAST_GUESSED_CAP)?))
    }

    /// OpenAI and Groq count the cap against an account's tokens a minute, and never serve a request that is
    /// larger than that. Half of the room is taken, so that the next request has some too.
    pub(super) fn within_rate_limit(
        mut self,
        sent: &AppliedEdits,
        fault: &Fault,
    ) -> Option<Workarounds> {
        let cap = sent.cap.filter(|_| fault.mentions(&["request too large"]))?;
        let limit = fault.number_after("limit ")?;
        let requested = fault.number_after("requested ")?;
        let room = cap.tokens.checked_sub(requested.checked_sub(limit)?)?;
        self.caps.fitting = Some(limit / 2);
        Some(self.lowered_to(Some(room / 2).filter(|&half| half >= LEAST_OUTPUT_LIMIT)?))
    }

    fn lowered_to(mut self, tokens: u64) -> Workarounds {
        self.for_this_request.cap = Some(CapChange::LowerTo(tokens));
        self
    }
}

/// Models' limits are mostly powers of two.
fn step_below(cap: SentCap, least: u64) -> Option<u64> {
    Some(1 << cap.tokens.saturating_sub(1).checked_ilog2()?).filter(|&lower| lower >= least)
}
