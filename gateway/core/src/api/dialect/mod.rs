//! Everything that differs between engines and providers. This file has the columns, and `table` the rows.

mod listing;
mod table;

use http::HeaderMap;

pub use self::listing::{ListedModel, is_name_of, with_default_tag, without_default_tag};
pub use self::table::*;
use super::capability::Capability;
use super::endpoint::{Protocol, Route};
use super::request::Field;

#[derive(Debug, PartialEq, Eq)]
pub struct Dialect {
    /// The `kind` in the configuration.
    pub name: &'static str,
    /// Whether it is external wherever its host is, unless the configuration says otherwise.
    pub hosted: bool,
    pub key_header: KeyHeader,
    /// What it is sent natively, unless the configuration says otherwise.
    pub protocols: &'static [Protocol],
    /// The routes that it has at other paths, beside `/v1`.
    pub own_paths: &'static [(Route, &'static str)],
    /// Whether a rerank's documents are called `texts`.
    pub reranks_texts: bool,
    /// Whether it takes whisper.cpp's fields, which a request that fails leaves as the defaults of the next.
    pub has_whisper_fields: bool,
    /// Whether it has Ollama's own routes, which alone read all of that API's options.
    pub has_ollama_routes: bool,
    /// Which of the fields that only engines read it takes. `None` if it may take any.
    pub engine_fields: Option<&'static [&'static str]>,
    pub fim: Fim,
    pub tokenizer: Tokenizer,
    /// How it serves Claude's Messages beside its other models, if it does.
    pub claude: Option<ClaudeHost>,
    /// What its models can do, where its list of them does not say.
    pub capabilities: &'static [Capability],

    /// Whether a request names a deployment, which says nothing of the model that the reply names.
    pub names_deployments: bool,
    /// Whether it serves its one model under whatever name a request has.
    pub ignores_model_name: bool,
    /// Whether every model is a Claude, whatever it is called, and so has Claude's default rates.
    pub serves_only_claude: bool,

    // How it counts.
    /// Whether it takes `stream_options.include_usage`. One that does not sends usage unasked.
    pub takes_stream_options: bool,
    /// How to ask for a count that follows every token.
    pub running_count: Option<RunningCount>,
    pub totals: Totals,
    /// Whether a blocking reply counts the tokens of all its choices.
    pub counts_blocking_choices: bool,
    /// Whether `/completions` streams carry usage unasked.
    pub completions_always_have_usage: bool,
    /// The member that asking for usage moves from the finish chunk to the usage chunk.
    pub moves_to_usage_chunk: Option<&'static str>,
    /// Whether it may bill reasoning that it never streams.
    pub may_hide_reasoning: bool,
    /// The engine's flag that makes it report cached tokens.
    pub cached_count_flag: Option<&'static str>,
    /// How it counts a chat's prompt without answering it.
    pub counter: Option<Counter>,

    // How its streams differ from its blocking replies.
    /// What keeps a blocking request from being streamed, beyond [`Unstreamable::EVERYWHERE`].
    pub unstreamable: &'static [Unstreamable],
    /// Whether a blocking message without text has `"content": ""` and not null.
    pub content_is_never_null: bool,

    /// The output caps that the engine is sure to obey on the chat route, the preferred one first.
    pub chat_caps: &'static [Field],
    /// The cap of a `/completions` request that has none.
    pub default_completions_cap: Option<u64>,
    /// The lowest `max_output_tokens` that it takes in Responses.
    pub least_responses_cap: u64,
    /// Whether a reply always ends where the context does, with no option to shift the context.
    pub stops_at_context: bool,
    pub context_source: ContextSource,
    /// If it cuts a long prompt and answers 200: the smallest context that it has by default.
    pub cuts_prompts_from: Option<u64>,
    /// How its 500 and 501 replies to bad input read, in lower case.
    pub input_errors: &'static [&'static str],
    pub cache_scope: Option<CacheScope>,
    pub cache_blocks: CacheBlocks,

    // What a translated request must look like.
    /// The ways to switch reasoning in chat. The next is tried when one is refused or does not apply.
    pub reasoning: &'static [Reasoning],
    pub reasoning_field: ReasoningField,
    /// Whether it refuses an earlier turn that has no reasoning, though it takes a blank one.
    pub needs_reasoning_history: bool,
    pub call_ids: CallIds,
    /// Whether chat messages may carry a provider's own members, such as `extra_content`.
    pub takes_provider_state: bool,
    pub takes_top_k: bool,
    /// Whether it refuses a turn of tool calls that has no thought signature.
    pub needs_call_signatures: bool,
    /// Whether it refuses reasoning in a conversation's history that it did not sign itself.
    pub signs_thinking: bool,
    /// Whether it caches a prompt only where `cache_control` asks for that.
    pub caches_on_request: bool,

    // How it is watched and recognised.
    /// Where it tells its readiness. Of several, the first that it has. With none, its models are asked for.
    pub health_paths: &'static [&'static str],
    /// Where it tells which models are in memory, if it loads them on demand.
    pub residency: Option<Residency>,
    /// What turns its `/metrics` on.
    pub metrics_flag: Option<&'static str>,
    /// The `owned_by` that the engine gives its models.
    pub owner: Option<&'static str>,
    host_suffixes: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyHeader {
    Bearer,
    ApiKey,
    XApiKey,
}

/// How the text after a gap is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fim {
    /// As a completion's `suffix`.
    Suffix,
    /// On llama.cpp's `/infill`.
    Infill,
    /// On Mistral's `/v1/fim/completions`.
    Mistral,
    /// Within the prompt, between the model's own tokens.
    Template,
}

/// What its `/tokenize` calls the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tokenizer {
    Content,
    Prompt,
    Inputs,
    /// It may have the route, and gets the client's own names.
    Unknown,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaudeHost {
    Azure,
    Bedrock,
    Vertex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residency {
    /// Ollama's `/api/ps`.
    Ps,
    /// llama-swap's `/running`.
    Running,
    /// `is_sleeping` in llama.cpp's `/props`, or each model's state in its router's list.
    Props,
}

/// How a chat request turns reasoning on or off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    /// `reasoning_effort`.
    Effort,
    /// These booleans in `chat_template_kwargs`.
    TemplateVariables(&'static [&'static str]),
    /// `thinking.type`, and perhaps `reasoning_effort` beside it.
    ThinkingType { with_effort: bool },
}

/// Where an earlier turn's reasoning stands in an assistant's chat message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningField {
    Named(&'static str),
    /// Under the name that the upstream's reply used.
    AsItCame,
    /// The upstream takes no earlier reasoning.
    Nowhere,
}

/// The ids of tool calls that an API takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallIds {
    Any,
    AtMost(usize),
    /// Letters, digits, `_` and `-`.
    Word,
    NineAlphanumerics,
}

/// How much of a prompt a cache can hold. Where models differ these are the largest, so that no hit is taken for a miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheBlocks {
    /// Only whole blocks of so many tokens are cached.
    pub tokens: u64,
    /// A shorter prefix is not cached at all.
    pub min_tokens: u64,
}

/// How an engine is told whose cached prompts a request may reuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheScope {
    /// A header that names the tenant.
    Header,
    /// The request's `cache_salt`.
    Salt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// `/v1/chat/completions/input_tokens`.
    InputTokens,
    /// `/tokenize`, which takes messages.
    Tokenize,
    /// `/apply-template`, and then `/tokenize`, which takes text.
    TemplateThenTokenize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunningCount {
    TimingsPerToken,
    ContinuousUsageStats,
}

/// Where an engine tells the context window that it is running with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContextSource {
    ModelList,
    /// llama.cpp's `/props`. Its router has each loaded model's in the list.
    Props,
    /// Ollama's `/api/ps` and `/api/show`.
    LoadedModels,
    /// Text Embeddings Inference's `/info`, which stands in for a list of models too.
    Info,
}

/// What the counts in a stream's chunk cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Totals {
    /// Always the whole request.
    Request,
    /// The chunk's choice or, in a chunk without one, the choice before it.
    Choice,
    /// The chunk's choice or, in a chunk without one, the whole request.
    ChoiceUntilUsageChunk,
}

/// An option whose streamed reply is refused, or cannot be put back together as it would have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unstreamable {
    BestOf,
    BeamSearch,
    PromptLogprobs,
    Echo,
    Audio,
    CustomTools,
    WebSearch,
    /// A request that only warms the prompt cache, and so has nothing to stream.
    CacheWarming,
    Logprobs,
    LogprobsWithTools,
    Tools,
    /// Token ids, hidden states and the like, which a stream leaves out or puts elsewhere.
    Internals,
    /// llama.cpp takes back the line that `n_indent` stops at, which a stream has begun to send by then.
    Indentation,
}

impl Unstreamable {
    pub const EVERYWHERE: &[Unstreamable] = &[
        Unstreamable::BestOf,
        Unstreamable::BeamSearch,
        Unstreamable::PromptLogprobs,
        Unstreamable::Echo,
        Unstreamable::Audio,
        Unstreamable::CustomTools,
        Unstreamable::WebSearch,
        Unstreamable::CacheWarming,
        Unstreamable::Indentation,
    ];
}

impl Dialect {
    /// An engine's habits of counting are those of its chat. In another protocol it is like any other.
    pub fn on(&'static self, route: Route) -> &'static Dialect {
        if route.protocol() == Protocol::Chat { self } else { &COMPATIBLE }
    }

    /// Claude on a cloud has Anthropic's own habits.
    pub fn when_called_on(&'static self, route: Route) -> &'static Dialect {
        if self.claude.is_some() && route.protocol() == Protocol::Messages {
            &ANTHROPIC
        } else {
            self
        }
    }

    /// Whether it is that of an engine that people run themselves.
    pub fn is_engine(&self) -> bool {
        !self.hosted && self.name != COMPATIBLE.name
    }

    pub fn named(name: &str) -> Option<&'static Dialect> {
        ALL.into_iter().find(|dialect| dialect.name == name)
    }

    /// The hosted API that lives at this host name, if one does.
    pub fn of_host(host: &str) -> Option<&'static Dialect> {
        let host = format!(".{}", host.to_ascii_lowercase());
        let is_under =
            |suffix: &&str| host.strip_suffix(suffix).is_some_and(|rest| rest.ends_with('.'));
        ALL.into_iter().find(|dialect| dialect.host_suffixes.iter().any(is_under))
    }

    /// The engine that answers `GET /models` like this, if it gives itself away.
    pub fn of_model_list(headers: &HeaderMap, models: &[ListedModel]) -> Option<&'static Dialect> {
        let by_server = || Dialect::named(headers.get(http::header::SERVER)?.to_str().ok()?);
        models.iter().find_map(|model| model.engine).or_else(by_server)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosted_apis_are_known_by_whole_labels_of_their_host() {
        assert_eq!(Dialect::of_host("API.openai.com"), Some(&OPENAI));
        assert_eq!(Dialect::of_host("acme.openai.azure.com"), Some(&AZURE));
        assert_eq!(Dialect::of_host("openrouter.ai"), Some(&OPENROUTER));
        assert_eq!(Dialect::of_host("notapi.openai.com"), None);
        assert_eq!(Dialect::of_host("api.openai.com.example"), None);
    }
}
