//! What to do differently after an upstream has refused something that the gateway put in a request.
//!
//! The gateway streams blocking calls, asks for counts, adds caps and translates. None of that may fail a
//! request that would work without it. So a refusal is matched to the edit that caused it, the request is
//! sent again without that edit, and what worked is kept for later requests of the same [`Shape`].

mod caps;
mod shape;

pub use self::caps::{CapChange, CapLimits, SentCap};
pub use self::shape::Shape;
use super::fault::{Cause, Fault};

/// How often one request is sent again to one upstream.
const MAX_RESENDS: u8 = 4;

/// Something that the gateway added or chose, and can do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Sending a blocking call as a stream.
    Stream,
    /// Asking for usage in `stream_options`.
    Usage,
    RunningCount,
    /// Adding `max_tokens` beside the client's `max_completion_tokens`.
    SecondCap,
    /// Giving the cap under the dialect's usual name. Without this edit, it has the other name.
    UsualCapName,
    CacheSalt,
    CacheControl,
    /// Sending earlier turns' reasoning back.
    ReasoningHistory,
    /// Asking Responses for reasoning that can be sent back.
    EncryptedReasoning,
    /// Sending chat to an upstream that also takes Responses.
    Chat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edits(u16);

/// What the gateway put in the body of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AppliedEdits {
    pub edits: Edits,
    pub is_streamed: bool,
    /// A cap that the client did not write as it stands.
    pub cap: Option<SentCap>,
    /// The upstream's own limit on each generation, where that was trusted in place of a cap.
    pub trusted_limit: Option<u64>,
    /// Which of the ways to switch reasoning a translation used.
    pub reasoning_step: Option<ReasoningStep>,
    pub estimated_prompt_tokens: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningStep {
    pub position: u8,
    /// Whether a refusal of it may be due to the rest of this one request, and so says nothing of later ones.
    pub depends_on_request: bool,
}

/// What is known to be needed for requests of one shape to one model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workarounds {
    pub refused: Edits,
    /// Edits that have been served. A later refusal of one is more likely about that one request.
    accepted: Edits,
    pub caps: CapLimits,
    /// The first of the ways to switch reasoning that has not been refused.
    pub reasoning_step: u8,
    pub for_this_request: Resend,
}

/// The part of [`Workarounds`] that ends with the request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resend {
    count: u8,
    pub cap: Option<CapChange>,
    /// Whether the cap is lowered on suspicion alone.
    is_cap_a_guess: bool,
    pub omits_reasoning: bool,
    /// The edit that is left out on suspicion alone.
    suspect: Option<Edit>,
    cleared: Edits,
}

impl Edits {
    pub fn has(self, edit: Edit) -> bool {
        self.0 & 1 << edit as u16 != 0
    }

    pub fn add(&mut self, edit: Edit) {
        self.0 |= 1 << edit as u16;
    }

    pub fn add_all(&mut self, more: Edits) {
        self.0 |= more.0;
    }

    fn remove(&mut self, edit: Edit) {
        self.0 &= !(1 << edit as u16);
    }
}

impl Workarounds {
    pub fn allows(&self, edit: Edit) -> bool {
        !self.refused.has(edit)
    }

    /// What to send next, if the refusal may be the gateway's own doing.
    pub fn after_refusal(mut self, sent: &AppliedEdits, fault: &Fault) -> Option<Workarounds> {
        if self.for_this_request.count >= MAX_RESENDS {
            return None;
        }
        self.for_this_request.count += 1;
        match fault.cause {
            Cause::NoRoomForCap => self.without_room(sent),
            Cause::Overflow
                if fault.may_count_the_cap() && sent.cap.is_some_and(|cap| !cap.is_required) =>
            {
                self.without_room(sent)
            }
            Cause::CapTooLarge => self.with_smaller_cap(sent, fault),
            Cause::RateLimit => self.within_rate_limit(sent, fault),
            Cause::Client => self
                .within_rate_limit(sent, fault)
                .or_else(|| self.without_named_edit(sent, fault))
                .or_else(|| self.without_suspect(sent, fault)),
            // A permission to stream, or a model that is not on this route.
            Cause::Account
                if fault.status.is_some_and(|status| matches!(status.as_u16(), 403 | 404)) =>
            {
                self.without_named_edit(sent, fault)
            }
            _ => None,
        }
    }

    /// What to keep of a call that was served.
    pub fn after_success(mut self, sent: &AppliedEdits) -> Workarounds {
        self.refused.0 &= !self.accepted.0;
        self.accepted.add_all(sent.edits);
        self.caps.note_served(sent.cap, self.for_this_request.is_cap_a_guess);
        if self.for_this_request.omits_reasoning {
            // No way worked for this request, so the refusals say nothing of which the model takes.
            self.reasoning_step = 0;
        }
        Workarounds { for_this_request: Resend::default(), ..self }
    }

    /// What to keep of a call that generated more than its budget held.
    pub fn after_overrun(mut self) -> Workarounds {
        if self.refused.has(Edit::SecondCap) {
            self.refused.remove(Edit::SecondCap);
            self.accepted.add(Edit::SecondCap);
        }
        Workarounds {
            caps: CapLimits::after_overrun(),
            for_this_request: Resend::default(),
            ..self
        }
    }

    /// What outlasts the time for which refusals are remembered.
    pub fn when_expired(self) -> Workarounds {
        let caps = if self.caps.needs_explicit_cap {
            CapLimits::after_overrun()
        } else {
            CapLimits::default()
        };
        Workarounds { caps, ..Workarounds::default() }
    }

    fn without_named_edit(mut self, sent: &AppliedEdits, fault: &Fault) -> Option<Workarounds> {
        let names = |edit| match edit {
            Edit::Chat => {
                fault.mentions(&["v1/responses", "responses api", "chatcompletion operation"])
            }
            Edit::RunningCount => fault.mentions(&["continuous_usage_stats", "timings_per_token"]),
            Edit::Usage => fault.mentions(&["stream_options", "include_usage"]),
            Edit::Stream => {
                fault.has_word_starting_with("stream") || fault.mentions(&["responsestream"])
            }
            // These two edits guard a budget and a tenant's prompts, so once served they are never given up.
            Edit::SecondCap | Edit::CacheSalt if self.accepted.has(edit) => false,
            Edit::SecondCap => {
                fault.mentions(&["max_tokens"])
                    && (fault.mentions(&UNSUPPORTED)
                        || fault.mentions(&["max_completion_tokens", "duplicate"]))
            }
            Edit::UsualCapName => {
                fault.mentions(&["max_tokens", "max_completion_tokens"])
                    && fault.mentions(&UNSUPPORTED)
            }
            Edit::CacheSalt => fault.mentions(&["cache_salt"]) && fault.mentions(&UNSUPPORTED),
            Edit::CacheControl => fault.mentions(&["cache_control"]),
            Edit::EncryptedReasoning => fault.mentions(&["encrypted content is not supported"]),
            Edit::ReasoningHistory => {
                fault.mentions(&["reasoning"]) && fault.mentions(&["messages", "reasoning_content"])
            }
        };
        // A blocking call that cannot ask for usage would have no count as a stream, so `Stream` goes first.
        let order = [
            Edit::Chat,
            Edit::RunningCount,
            Edit::Stream,
            Edit::Usage,
            Edit::SecondCap,
            Edit::UsualCapName,
            Edit::CacheSalt,
            Edit::CacheControl,
            Edit::EncryptedReasoning,
            Edit::ReasoningHistory,
        ];
        if let Some(edit) = order.into_iter().find(|&edit| sent.edits.has(edit) && names(edit)) {
            self.refused.add(edit);
            return Some(self);
        }
        let reasoning_words = ["reasoning", "thinking", "think value", "effort", "chat_template"];
        let step = sent.reasoning_step.filter(|_| fault.mentions(&reasoning_words))?;
        if step.depends_on_request {
            self.for_this_request.omits_reasoning = true;
        } else {
            self.reasoning_step = step.position + 1;
        }
        Some(self)
    }

    /// A refusal that blames no field may be about any edit that this model has never served. They are left
    /// out one at a time, so that only the one at fault is remembered.
    fn without_suspect(mut self, sent: &AppliedEdits, fault: &Fault) -> Option<Workarounds> {
        let blames_another_field = fault.mentions(&CLIENT_FIELDS)
            || fault.param.as_deref().is_some_and(|param| !param.starts_with("max_"));
        // A refusal with no message is a proxy's, which does not read the body.
        let is_about_the_body = fault.message.is_some()
            && fault.status.is_none_or(|status| matches!(status.as_u16(), 400 | 422));
        if blames_another_field || !is_about_the_body {
            return None;
        }
        let this = &mut self.for_this_request;
        if let Some(innocent) = this.suspect.take() {
            self.refused.remove(innocent);
            this.cleared.add(innocent);
        }
        // A refusal that names only this cap is about its value, which is the client's.
        if fault.mentions(&["max_tokens"]) {
            this.cleared.add(Edit::SecondCap);
        }
        let is_suspect = |&edit: &Edit| {
            sent.edits.has(edit) && !self.accepted.has(edit) && !this.cleared.has(edit)
        };
        if let Some(edit) = [Edit::SecondCap, Edit::Stream].into_iter().find(is_suspect) {
            this.suspect = Some(edit);
            self.refused.add(edit);
            return Some(self);
        }
        self.with_guessed_cap(sent)
    }
}

/// Parts of a request that the gateway never adds, and that are as valid in a stream as outside one.
const CLIENT_FIELDS: [&str; 9] = [
    "min_tokens",
    "budget_tokens",
    "temperature",
    "top_p",
    "top_k",
    "penalty",
    "messages",
    "role",
    "image",
];

const UNSUPPORTED: [&str; 6] =
    ["unsupported", "not supported", "unrecognized", "unknown", "not permitted", "not allowed"];

#[cfg(test)]
mod tests;
