//! Decides how a request is put to an engine, and what of the reply the client did not ask for.

use bytes::Bytes;

use super::api_error::{ApiError, Code};
use super::dialect::{Dialect, Hazard, RunningCount};
use super::json::{Splices, quoted};
use super::messages::unsigned_thinking;
use super::request::{Field, Request};
use super::route::{Protocol, Route};

/// What an upstream's configuration lets the gateway change in a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Liberties {
    pub stream_blocking: bool,
    pub include_usage: bool,
    pub running_counts: bool,
    /// Responses are stored on the provider's account unless they say otherwise.
    pub forbid_storing: bool,
}

pub struct Plan {
    /// The body to send, in pieces.
    pub body: Vec<Bytes>,
    pub unasked: Unasked,
}

/// What the gateway asked for on its own account, and so keeps from a streaming client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unasked {
    pub usage: bool,
    pub running_usage: bool,
    pub running_timings: bool,
}

impl Plan {
    pub fn new(
        request: &Request,
        upstream_model: &str,
        dialect: &Dialect,
        liberties: Liberties,
        budget_cap: Option<u64>,
    ) -> Result<Plan, ApiError> {
        let mut edits = Edits { request, splices: Splices::default() };
        if request.model != upstream_model {
            edits.set(Field::Model, quoted(upstream_model));
        }
        if let Some(cap) = budget_cap.filter(|_| request.route.generates()) {
            edits.hold_to(cap, dialect);
        }
        if request.route.protocol() != Protocol::Chat {
            edits.prepare_natively(dialect, liberties)?;
            return Ok(Plan {
                body: edits.splices.apply(&request.body),
                unasked: Unasked::default(),
            });
        }
        let convertible = || {
            request.route.generates()
                && liberties.stream_blocking
                && !Hazard::EVERYWHERE
                    .iter()
                    .chain(dialect.hazards)
                    .any(|&hazard| meets(request, hazard))
        };
        let mut unasked = Unasked::default();
        if request.stream || convertible() {
            if !request.stream {
                edits.set(Field::Stream, "true");
            }
            unasked = edits.ask_for_counts(dialect, liberties);
        } else if request.route.generates() {
            refuse_uncountable_choices(request, dialect)?;
            // vLLM refuses `stream_options` on a blocking call.
            if let Some(found) = request.found(Field::StreamOptions) {
                edits.splices.remove_member(&request.body, found.member.clone());
            }
        }
        Ok(Plan { body: edits.splices.apply(&request.body), unasked })
    }
}

fn meets(request: &Request, hazard: Hazard) -> bool {
    // On `/completions` it is a number, and 0 still asks for the sampled token's probability.
    let logprobs = || match request.route {
        Route::Completions => request.has(Field::Logprobs),
        _ => request.enables(Field::Logprobs),
    };
    match hazard {
        Hazard::BestOf => request.has(Field::BestOf),
        Hazard::BeamSearch => request.enables(Field::UseBeamSearch),
        Hazard::PromptLogprobs => request.has(Field::PromptLogprobs),
        Hazard::Echo => request.enables(Field::Echo),
        Hazard::Audio => request.has(Field::Audio),
        Hazard::CustomTools => request.has_custom_tools,
        Hazard::WebSearch => request.has(Field::WebSearchOptions),
        Hazard::Logprobs => logprobs(),
        Hazard::LogprobsWithTools => logprobs() && request.enables(Field::Tools),
        Hazard::Tools => request.enables(Field::Tools),
        Hazard::TokenIds => {
            [Field::ReturnTokenIds, Field::ReturnPromptTokenIds, Field::ReturnMetaInfo]
                .into_iter()
                .any(|field| request.enables(field))
        }
    }
}

fn refuse_uncountable_choices(request: &Request, dialect: &Dialect) -> Result<(), ApiError> {
    if request.choices() == 1 || dialect.counts_blocking_choices {
        return Ok(());
    }
    let problem = format!(
        "asks for several choices in a call that cannot be streamed, and {} does not count the \
         tokens of all of them; ask for one choice, or set 'stream' to true",
        dialect.name
    );
    let field = if request.choices_per_prompt > 1 { "n" } else { "prompt" };
    Err(ApiError::in_field(Code::UnsupportedParameter, field, problem))
}

struct Edits<'a> {
    request: &'a Request,
    splices: Splices,
}

impl Edits<'_> {
    fn set(&mut self, field: Field, json: impl AsRef<[u8]> + Into<Bytes>) {
        if let Some(found) = self.request.found(field) {
            return self.splices.replace(found.value.clone(), json);
        }
        let name: &str = field.into();
        let end = self.request.members_end;
        self.splices.replace(end..end, [b",\"", name.as_bytes(), b"\":", json.as_ref()].concat());
    }

    /// Lowers every cap that the client gave, and adds the one that this engine obeys.
    fn hold_to(&mut self, cap: u64, dialect: &Dialect) {
        let given = &self.request.caps;
        let obeyed = match self.request.route {
            Route::Chat => dialect.chat_caps,
            Route::Responses => &[Field::MaxOutputTokens],
            _ => &[Field::MaxTokens],
        };
        // Some engines take zero, like a negative cap, for no cap at all.
        let too_high = given
            .iter()
            .filter(|(_, value)| !(1..=i128::from(cap)).contains(&(*value).into()))
            .map(|(field, _)| *field);
        let missing = obeyed
            .first()
            .copied()
            .filter(|_| !given.iter().any(|(field, _)| obeyed.contains(field)));
        too_high.chain(missing).for_each(|field| self.set(field, cap.to_string()));
    }

    /// Messages and Responses give their counts unasked.
    fn prepare_natively(
        &mut self,
        dialect: &Dialect,
        liberties: Liberties,
    ) -> Result<(), ApiError> {
        let request = self.request;
        if request.route.generates() && !request.stream && liberties.stream_blocking {
            self.set(Field::Stream, "true");
        }
        if request.route == Route::Responses
            && liberties.forbid_storing
            && !request.has(Field::Store)
        {
            self.set(Field::Store, "false");
        }
        if let Some(messages) = request.found(Field::Messages).filter(|_| dialect.signs_thinking) {
            for (place, blocks) in unsigned_thinking(&request.body, messages.value.start)? {
                self.splices.replace(place, blocks);
            }
        }
        Ok(())
    }

    fn ask_for_counts(&mut self, dialect: &Dialect, liberties: Liberties) -> Unasked {
        let request = self.request;
        let asked = &request.stream_options;
        let running = dialect.running_count.filter(|_| liberties.running_counts);
        let comes_anyway =
            request.route == Route::Completions && dialect.completions_always_have_usage;
        let unasked = Unasked {
            usage: liberties.include_usage && !asked.include_usage && !comes_anyway,
            running_usage: liberties.include_usage
                && running == Some(RunningCount::ContinuousUsageStats)
                && !asked.continuous_usage_stats,
            running_timings: running == Some(RunningCount::TimingsPerToken)
                && !request.enables(Field::TimingsPerToken),
        };
        if unasked.usage || unasked.running_usage {
            let ours: &[u8] = if unasked.running_usage || asked.continuous_usage_stats {
                br#""include_usage":true,"continuous_usage_stats":true}"#
            } else {
                br#""include_usage":true}"#
            };
            self.set(Field::StreamOptions, [b"{", &asked.others[..], ours].concat());
        }
        if unasked.running_timings {
            self.set(Field::TimingsPerToken, "true");
        }
        unasked
    }
}

#[cfg(test)]
mod tests;
