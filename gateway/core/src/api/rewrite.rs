//! Decides how a request is put to an engine, and what of the reply the client did not ask for.

mod cap;

use bytes::Bytes;
use ring::digest::{Context, SHA256};

pub use self::cap::CapInputs;
pub(super) use self::cap::LEAST_THINKING_BUDGET;
use super::dialect::{CacheScope, Dialect, RunningCount, Unstreamable};
use super::endpoint::{Protocol, Route};
use super::error::{ApiError, Code};
use super::messages::unsigned_thinking;
use super::request::{Field, Request};
use super::responses::foreign_reasoning;
use super::sealed;
use super::workarounds::{AppliedEdits, Edit, Workarounds};
use crate::wire::json::{Splices, quoted};

/// What an upstream's configuration lets the gateway change in a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RewriteOptions {
    pub stream_blocking: bool,
    pub include_usage: bool,
    pub running_counts: bool,
    /// Responses are stored on the provider's account unless they say otherwise.
    pub forbid_storing: bool,
}

/// The model that a request is being put to, and the terms on which it is.
#[derive(Clone, Copy)]
pub struct RewriteTarget<'a> {
    pub model: &'a str,
    pub dialect: &'a Dialect,
    pub rewrite_options: RewriteOptions,
    pub workarounds: Workarounds,
    pub cap: CapInputs,
    /// The tenant whose cached prompts alone the request may reuse.
    pub cache_owner: Option<&'a str>,
}

pub struct Rewrite {
    /// The body to send, in pieces.
    pub body: Vec<Bytes>,
    pub injected: InjectedFields,
    pub sent: AppliedEdits,
}

/// What the gateway asked for on its own account, and so keeps from a streaming client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InjectedFields {
    pub usage: bool,
    pub running_usage: bool,
    pub running_timings: bool,
}

impl<'a> RewriteTarget<'a> {
    /// With no budget, no tenant and nothing learnt.
    pub fn new(
        model: &'a str,
        dialect: &'a Dialect,
        rewrite_options: RewriteOptions,
    ) -> RewriteTarget<'a> {
        let (workarounds, cap) = Default::default();
        RewriteTarget { model, dialect, rewrite_options, workarounds, cap, cache_owner: None }
    }
}

impl Rewrite {
    pub fn new(request: &Request, target: &RewriteTarget<'_>) -> Result<Rewrite, ApiError> {
        let sent = AppliedEdits {
            is_streamed: request.stream || can_be_streamed(request, target),
            estimated_prompt_tokens: request.mean_context(),
            ..AppliedEdits::default()
        };
        let mut editor = Editor { request, target, splices: Splices::default(), sent };
        if request.model != target.model {
            editor.set(Field::Model, quoted(target.model));
        }
        if request.route.generates() {
            editor.set_cap()?;
        }
        if sent.is_streamed && !request.stream {
            editor.set(Field::Stream, "true");
            editor.sent.edits.add(Edit::Stream);
        }
        let mut injected = InjectedFields::default();
        if request.route.protocol() != Protocol::Chat {
            editor.edit_messages_or_responses()?;
        } else if sent.is_streamed && request.route.generates() {
            injected = editor.ask_for_counts();
        } else if request.route.generates() {
            refuse_uncountable_choices(request, target.dialect)?;
            // vLLM refuses `stream_options` on a blocking call.
            editor.remove(Field::StreamOptions);
        }
        if !request.route.has_opaque_reply() {
            editor.salt_cache();
        }
        Ok(Rewrite { body: editor.splices.apply(&request.body), injected, sent: editor.sent })
    }
}

/// Whether a blocking request may be sent as a stream.
fn can_be_streamed(request: &Request, target: &RewriteTarget<'_>) -> bool {
    let mut unstreamable = Unstreamable::EVERYWHERE.iter().chain(target.dialect.unstreamable);
    request.route.generates()
        && target.rewrite_options.stream_blocking
        && target.workarounds.allows(Edit::Stream)
        && !unstreamable.any(|&option| meets(request, option))
}

fn meets(request: &Request, option: Unstreamable) -> bool {
    // On `/completions` it is a number, and 0 still asks for the sampled token's probability.
    let logprobs = || match request.route {
        Route::Completions => request.has(Field::Logprobs),
        Route::Responses => {
            let mut included = request.value(Field::Include).items();
            request.enables(Field::TopLogprobs)
                || included.any(|name| name.inner().ends_with(b".logprobs"))
        }
        _ => request.enables(Field::Logprobs),
    };
    match option {
        Unstreamable::BestOf => request.has(Field::BestOf),
        Unstreamable::BeamSearch => request.enables(Field::UseBeamSearch),
        Unstreamable::PromptLogprobs => request.has(Field::PromptLogprobs),
        Unstreamable::Echo => request.enables(Field::Echo),
        Unstreamable::Audio => request.has(Field::Audio),
        // Only chat's chunks have no place for them.
        Unstreamable::CustomTools => {
            request.route == Route::Chat && request.tools.has_other_than_functions
        }
        Unstreamable::CacheWarming => {
            request.only_warms_the_cache()
                || request.value(Field::PromptCacheOptions).get("prewarm").is_truthy()
        }
        Unstreamable::Indentation => request.enables(Field::NIndent),
        Unstreamable::WebSearch => request.has(Field::WebSearchOptions),
        Unstreamable::Logprobs => logprobs(),
        Unstreamable::LogprobsWithTools => logprobs() && request.enables(Field::Tools),
        Unstreamable::Tools => request.enables(Field::Tools),
        Unstreamable::Internals => [
            Field::ReturnTokenIds,
            Field::ReturnPromptTokenIds,
            Field::ReturnMetaInfo,
            Field::ReturnHiddenStates,
            Field::ReturnRoutedExperts,
            Field::ReturnCachedTokensDetails,
            Field::ReturnSpecTokensDetails,
        ]
        .into_iter()
        .any(|field| request.enables(field)),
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

struct Editor<'a> {
    request: &'a Request,
    target: &'a RewriteTarget<'a>,
    splices: Splices,
    sent: AppliedEdits,
}

impl Editor<'_> {
    fn set(&mut self, field: Field, json: impl AsRef<[u8]> + Into<Bytes>) {
        if let Some(found) = self.request.found(field) {
            return self.splices.replace(found.value.clone(), json);
        }
        let name: &str = field.into();
        let end = self.request.members_end;
        self.splices.replace(end..end, [b",\"", name.as_bytes(), b"\":", json.as_ref()].concat());
    }

    fn remove(&mut self, field: Field) {
        if let Some(found) = self.request.found(field) {
            self.splices.remove_member(&self.request.body, found.member.clone());
        }
    }

    /// Keeps tenants' prefix caches apart. From how soon a reply comes, one tenant could otherwise tell what another
    /// has asked. The client's own salt still divides its tenant's cache, and cannot be made to equal another tenant's.
    fn salt_cache(&mut self) {
        let RewriteTarget { dialect, workarounds, cache_owner, .. } = self.target;
        let takes_salt =
            dialect.cache_scope == Some(CacheScope::Salt) && workarounds.allows(Edit::CacheSalt);
        let Some(tenant) = cache_owner.filter(|_| takes_salt) else { return };
        let mut digest = Context::new(&SHA256);
        for part in [tenant.as_bytes(), b"\0", self.request.value(Field::CacheSalt).raw()] {
            digest.update(part);
        }
        let salt =
            digest.finish().as_ref().first_chunk().map_or(0, |bytes| u128::from_be_bytes(*bytes));
        self.set(Field::CacheSalt, format!("\"{salt:032x}\""));
        self.sent.edits.add(Edit::CacheSalt);
    }

    /// Messages and Responses give their counts unasked.
    fn edit_messages_or_responses(&mut self) -> Result<(), ApiError> {
        let request = self.request;
        let RewriteTarget { dialect, rewrite_options, .. } = self.target;
        let signs = dialect.signs_thinking;
        let conversation =
            |field| request.found(field).filter(|_| signs || sealed::may_be_in(&request.body));
        if request.route.protocol() == Protocol::Responses {
            if rewrite_options.forbid_storing && request.asks_to_be_stored() {
                self.set(Field::Store, "false");
            }
            if let Some(input) = conversation(Field::Input) {
                for item in foreign_reasoning(&request.body, input.value.start, signs)? {
                    self.splices.replace(item, Bytes::new());
                }
            }
        } else if let Some(messages) = conversation(Field::Messages) {
            for (place, blocks) in unsigned_thinking(&request.body, messages.value.start, signs)? {
                self.splices.replace(place, blocks);
            }
        }
        Ok(())
    }

    fn ask_for_counts(&mut self) -> InjectedFields {
        let request = self.request;
        let RewriteTarget { dialect, rewrite_options, workarounds, .. } = self.target;
        let asked = &request.stream_options;
        let may_ask = rewrite_options.include_usage && workarounds.allows(Edit::Usage);
        let running = dialect
            .running_count
            .filter(|_| rewrite_options.running_counts && workarounds.allows(Edit::RunningCount));
        let comes_anyway =
            request.route == Route::Completions && dialect.completions_always_have_usage;
        let injected = InjectedFields {
            usage: may_ask && !asked.include_usage && !comes_anyway,
            running_usage: may_ask
                && running == Some(RunningCount::ContinuousUsageStats)
                && !asked.continuous_usage_stats,
            running_timings: running == Some(RunningCount::TimingsPerToken)
                && !request.enables(Field::TimingsPerToken),
        };
        if injected.usage {
            self.sent.edits.add(Edit::Usage);
        }
        if injected.running_usage || injected.running_timings {
            self.sent.edits.add(Edit::RunningCount);
        }
        if injected.usage || injected.running_usage {
            let ours: &[u8] = if injected.running_usage || asked.continuous_usage_stats {
                br#""include_usage":true,"continuous_usage_stats":true}"#
            } else {
                br#""include_usage":true}"#
            };
            self.set(Field::StreamOptions, [b"{", &asked.others[..], ours].concat());
        }
        if injected.running_timings {
            self.set(Field::TimingsPerToken, "true");
        }
        injected
    }
}

#[cfg(test)]
mod tests;
