//! Switches reasoning on or off in the way that the upstream reads.
//!
//! Models of one provider differ in that, so there are several ways in order. A refusal moves on to the
//! next, and after the last the switch is left out and named as ignored.

use super::{Destination, Draft};
use crate::api::dialect::Reasoning;
use crate::api::endpoint::Route;
use crate::api::node::Members;
use crate::api::rewrite::LEAST_THINKING_BUDGET;
use crate::api::workarounds::ReasoningStep;
use crate::api::write::{Object, string};

/// Anthropic's two ways, the newer first.
const ADAPTIVE: u8 = 0;
const BUDGET: u8 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReasoningRequest<'a> {
    Off,
    On { effort: Option<&'a str> },
}

impl<'a> ReasoningRequest<'a> {
    pub fn of_effort(effort: &'a str) -> ReasoningRequest<'a> {
        if effort == "none" {
            ReasoningRequest::Off
        } else {
            ReasoningRequest::On { effort: Some(effort) }
        }
    }

    fn effort(self) -> Option<&'a str> {
        match self {
            ReasoningRequest::Off => Some("none"),
            ReasoningRequest::On { effort } => effort,
        }
    }
}

impl Draft {
    /// `field` is where the client asked for it.
    pub(super) fn set_chat_reasoning(
        &mut self,
        fields: &Members<'_>,
        wish: ReasoningRequest<'_>,
        to: Destination<'_>,
        field: &'static str,
    ) {
        self.reasoning_field = Some(field);
        if to.route != Route::Chat {
            // The next step of the translation reads it from here.
            return match wish.effort() {
                Some(effort) => self.body.add("reasoning_effort", string(effort)),
                None => self.note_ignored(field),
            };
        }
        // The client's own switches for the engine take precedence.
        let has_own = ["chat_template_kwargs", "reasoning_effort", "thinking"]
            .iter()
            .any(|name| fields.has(name));
        let applies = |(_, way): &(u8, &Reasoning)| {
            !has_own && (**way != Reasoning::Effort || wish.effort().is_some())
        };
        let mut ways = (0..).zip(to.dialect.reasoning).skip(to.workarounds.reasoning_step.into());
        let Some((position, way)) = ways.find(applies) else { return self.note_ignored(field) };
        self.reasoning_step = Some(ReasoningStep { position, depends_on_request: false });
        let is_on = wish != ReasoningRequest::Off;
        let effort_if_on = wish.effort().filter(|_| is_on).map(string);
        match way {
            Reasoning::Effort => self.body.add_some("reasoning_effort", wish.effort().map(string)),
            Reasoning::TemplateVariables(names) => {
                let variables =
                    names.iter().fold(Object::default(), |object, name| object.with(name, is_on));
                self.body.add(
                    "chat_template_kwargs",
                    variables.with_some("reasoning_effort", effort_if_on),
                );
            }
            Reasoning::ThinkingType { with_effort } => {
                self.body
                    .add("thinking", Object::of_type(if is_on { "enabled" } else { "disabled" }));
                match effort_if_on {
                    Some(effort) if *with_effort => self.body.add("reasoning_effort", effort),
                    Some(_) => self.note_ignored("effort"),
                    None => {}
                }
            }
        }
    }

    pub(super) fn set_responses_reasoning(&mut self, effort: &str, to: Destination<'_>) {
        if to.workarounds.reasoning_step > 0 {
            return self.ignore_reasoning();
        }
        self.reasoning_step = Some(ReasoningStep { position: 0, depends_on_request: false });
        self.body.add("reasoning", Object::default().text("effort", effort));
    }

    /// `cap` is the request's `max_tokens`, and `config` its `output_config`.
    pub(super) fn set_thinking(
        &mut self,
        effort: &str,
        cap: u64,
        config: &mut Object,
        to: Destination<'_>,
    ) {
        let position = to.workarounds.reasoning_step;
        // The answer needs room too.
        let budget = thinking_budget(effort).min(cap / 2).max(LEAST_THINKING_BUDGET);
        let thinking = match position {
            _ if to.workarounds.for_this_request.omits_reasoning => return self.ignore_reasoning(),
            ADAPTIVE if effort == "none" => Object::of_type("disabled"),
            ADAPTIVE => {
                config.add("effort", string(if effort == "minimal" { "low" } else { effort }));
                Object::of_type("adaptive")
            }
            BUDGET if effort != "none" && budget < cap => {
                Object::of_type("enabled").with("budget_tokens", budget)
            }
            _ => return self.ignore_reasoning(),
        };
        self.body.add("thinking", thinking);
        // A temperature, a forced tool or a turn that began without thinking all rule a budget out.
        self.reasoning_step =
            Some(ReasoningStep { position, depends_on_request: position == BUDGET });
    }

    fn ignore_reasoning(&mut self) {
        self.note_ignored(self.reasoning_field.unwrap_or("reasoning_effort"));
    }
}

fn thinking_budget(effort: &str) -> u64 {
    match effort {
        "minimal" | "low" => LEAST_THINKING_BUDGET,
        "medium" => 4_096,
        "high" => 16_384,
        _ => 32_768,
    }
}
