//! Everything that differs between engines, in one table.

use http::HeaderMap;

use super::request::Field;
use super::route::{Protocol, Route};

#[derive(Debug, PartialEq, Eq)]
pub struct Dialect {
    /// The `kind` in the configuration.
    pub name: &'static str,
    /// Whether prompts leave the building, unless the configuration says otherwise.
    pub hosted: bool,
    pub key_header: KeyHeader,
    /// What it is sent natively, unless the configuration says otherwise.
    pub protocols: &'static [Protocol],
    pub reasoning: Reasoning,
    /// How it counts a chat's prompt without answering it.
    pub counter: Option<Counter>,
    /// What turns its `/metrics` on.
    pub metrics_flag: Option<&'static str>,
    /// Whether it refuses a thinking block that has no signature.
    pub signs_thinking: bool,
    /// How to ask for a count that follows every token.
    pub running_count: Option<RunningCount>,
    pub totals: Totals,
    /// What keeps a blocking request from being streamed, beyond [`Hazard::EVERYWHERE`].
    pub hazards: &'static [Hazard],
    /// Whether a blocking reply counts the tokens of all its choices.
    pub counts_blocking_choices: bool,
    /// Whether `/completions` streams carry usage unasked.
    pub completions_always_have_usage: bool,
    /// Whether asking for usage moves `timings` from the finish chunk to the usage chunk.
    pub usage_chunk_takes_timings: bool,
    /// Whether a blocking message without text has `"content": ""` and not null.
    pub content_is_never_null: bool,
    /// The engine's flag that makes it report cached tokens.
    pub cached_count_flag: Option<&'static str>,
    /// The output caps that the engine is sure to obey on the chat route, the preferred one first.
    pub chat_caps: &'static [Field],
    /// Whether a cap that its context has no room for is an error.
    pub refuses_cap_beyond_context: bool,
    pub context_source: ContextSource,
    /// Where it tells its health. Without one, its list of models is asked for.
    pub health_path: Option<&'static str>,
    /// Whether it keeps cached prompts apart by a header that names the tenant.
    pub scopes_cache: bool,
    /// The `owned_by` that the engine gives its models.
    owner: Option<&'static str>,
    host_suffixes: &'static [&'static str],
}

/// Ollama lists `name:latest`, and its users leave the tag off.
const DEFAULT_TAG: &str = ":latest";

pub fn with_default_tag(name: &str) -> String {
    [name, DEFAULT_TAG].concat()
}

pub fn is_name_of(name: &str, model: &str) -> bool {
    model.strip_prefix(name).is_some_and(|tag| tag.is_empty() || tag == DEFAULT_TAG)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyHeader {
    Bearer,
    ApiKey,
    XApiKey,
}

/// How a chat request turns reasoning on or off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    /// `reasoning_effort`.
    Effort,
    /// `chat_template_kwargs`.
    TemplateVariables,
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
    /// llama.cpp's `/props`.
    Props,
    /// Ollama's `/api/ps`.
    LoadedModels,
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
pub enum Hazard {
    BestOf,
    BeamSearch,
    PromptLogprobs,
    Echo,
    Audio,
    CustomTools,
    WebSearch,
    Logprobs,
    LogprobsWithTools,
    Tools,
    TokenIds,
}

impl Hazard {
    pub const EVERYWHERE: &[Hazard] = &[
        Hazard::BestOf,
        Hazard::BeamSearch,
        Hazard::PromptLogprobs,
        Hazard::Echo,
        Hazard::Audio,
        Hazard::CustomTools,
        Hazard::WebSearch,
    ];
}

/// OpenAI refuses a request that has both, and its newer models refuse the second.
const EITHER_CAP: &[Field] = &[Field::MaxCompletionTokens, Field::MaxTokens];

const PLAIN: Dialect = Dialect {
    name: "compatible",
    hosted: false,
    key_header: KeyHeader::Bearer,
    protocols: &[Protocol::Chat],
    reasoning: Reasoning::Effort,
    counter: None,
    metrics_flag: None,
    signs_thinking: false,
    running_count: None,
    totals: Totals::Request,
    hazards: &[],
    counts_blocking_choices: true,
    completions_always_have_usage: false,
    usage_chunk_takes_timings: false,
    content_is_never_null: false,
    cached_count_flag: None,
    chat_caps: &[Field::MaxTokens],
    context_source: ContextSource::ModelList,
    health_path: None,
    refuses_cap_beyond_context: false,
    scopes_cache: false,
    owner: None,
    host_suffixes: &[],
};

/// Any server may stand behind this one, so it avoids what some engine refuses to stream.
pub static COMPATIBLE: Dialect =
    Dialect { hazards: &[Hazard::LogprobsWithTools, Hazard::TokenIds], ..PLAIN };

pub static LLAMA_CPP: Dialect = Dialect {
    name: "llama.cpp",
    metrics_flag: Some("--metrics"),
    reasoning: Reasoning::TemplateVariables,
    counter: Some(Counter::TemplateThenTokenize),
    running_count: Some(RunningCount::TimingsPerToken),
    totals: Totals::Choice,
    // Its streams leave out the log probabilities of tokens that yield no text.
    hazards: &[Hazard::Logprobs],
    // Build 9222 counts the first choice only, and a reply does not say which behaviour it has.
    counts_blocking_choices: false,
    completions_always_have_usage: true,
    usage_chunk_takes_timings: true,
    content_is_never_null: true,
    context_source: ContextSource::Props,
    health_path: Some("/health"),
    owner: Some("llamacpp"),
    ..PLAIN
};

pub static VLLM: Dialect = Dialect {
    name: "vllm",
    reasoning: Reasoning::TemplateVariables,
    counter: Some(Counter::Tokenize),
    running_count: Some(RunningCount::ContinuousUsageStats),
    totals: Totals::ChoiceUntilUsageChunk,
    // Its streaming and blocking tool parsers disagree on some outputs.
    hazards: &[Hazard::Tools],
    cached_count_flag: Some("--enable-prompt-tokens-details"),
    health_path: Some("/health"),
    refuses_cap_beyond_context: true,
    owner: Some("vllm"),
    ..PLAIN
};

pub static SGLANG: Dialect = Dialect {
    name: "sglang",
    metrics_flag: Some("--enable-metrics"),
    reasoning: Reasoning::TemplateVariables,
    running_count: Some(RunningCount::ContinuousUsageStats),
    totals: Totals::ChoiceUntilUsageChunk,
    hazards: &[Hazard::TokenIds],
    cached_count_flag: Some("--enable-cache-report"),
    refuses_cap_beyond_context: true,
    owner: Some("sglang"),
    ..PLAIN
};

pub static BUILTIN: Dialect = Dialect {
    name: "builtin",
    reasoning: Reasoning::TemplateVariables,
    counter: Some(Counter::InputTokens),
    running_count: Some(RunningCount::ContinuousUsageStats),
    totals: Totals::ChoiceUntilUsageChunk,
    chat_caps: &[Field::MaxTokens, Field::MaxCompletionTokens],
    scopes_cache: true,
    health_path: Some("/health"),
    owner: Some(tacho_engine::OWNER),
    ..PLAIN
};

pub static OLLAMA: Dialect = Dialect {
    name: "ollama",
    content_is_never_null: true,
    context_source: ContextSource::LoadedModels,
    owner: Some("library"),
    ..PLAIN
};

pub static OPENAI: Dialect = Dialect {
    name: "openai",
    protocols: &[Protocol::Chat, Protocol::Responses],
    hosted: true,
    chat_caps: EITHER_CAP,
    host_suffixes: &["api.openai.com"],
    ..PLAIN
};

pub static AZURE: Dialect = Dialect {
    name: "azure",
    protocols: &[Protocol::Chat, Protocol::Responses],
    hosted: true,
    key_header: KeyHeader::ApiKey,
    chat_caps: EITHER_CAP,
    host_suffixes: &["openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"],
    ..PLAIN
};

pub static ANTHROPIC: Dialect = Dialect {
    name: "anthropic",
    hosted: true,
    key_header: KeyHeader::XApiKey,
    protocols: &[Protocol::Messages],
    signs_thinking: true,
    host_suffixes: &["api.anthropic.com"],
    ..PLAIN
};

pub static ALL: [&Dialect; 9] =
    [&BUILTIN, &LLAMA_CPP, &VLLM, &SGLANG, &OLLAMA, &COMPATIBLE, &OPENAI, &AZURE, &ANTHROPIC];

/// One entry of an engine's `GET /models`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedModel {
    pub id: String,
    pub context_window: Option<u64>,
    /// The engine that its `owned_by` points to.
    engine: Option<&'static Dialect>,
}

impl ListedModel {
    pub fn read(entry: &serde_json::Value) -> Option<ListedModel> {
        let contexts = [
            "/max_model_len",
            "/context_length",
            "/context_window",
            "/max_input_tokens",
            "/meta/n_ctx",
        ];
        let is_owner =
            |dialect: &&Dialect| dialect.owner.is_some_and(|owner| entry["owned_by"] == owner);
        Some(ListedModel {
            id: entry["id"].as_str()?.to_owned(),
            context_window: contexts.into_iter().find_map(|place| entry.pointer(place)?.as_u64()),
            engine: ALL.into_iter().find(is_owner),
        })
    }
}

impl Dialect {
    /// An engine's habits of counting are those of its chat. In another protocol it is like any other.
    pub fn on(&'static self, route: Route) -> &'static Dialect {
        if route.protocol() == Protocol::Chat { self } else { &COMPATIBLE }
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
        assert_eq!(Dialect::of_host("notapi.openai.com"), None);
        assert_eq!(Dialect::of_host("api.openai.com.example"), None);
    }
}
