//! A row for each kind of upstream.

use super::{
    CacheBlocks, CacheScope, CallIds, ClaudeHost, ContextSource, Counter, Dialect, Fim, KeyHeader,
    Reasoning, ReasoningField, Residency, RunningCount, Tokenizer, Totals, Unstreamable,
};
use crate::api::adapt::ENGINE_OPTIONS;
use crate::api::capability::Capability;
use crate::api::endpoint::{Protocol, Route};
use crate::api::request::Field;

pub static ALL: [&Dialect; 19] = [
    &BUILTIN,
    &LLAMA_CPP,
    &VLLM,
    &SGLANG,
    &OLLAMA,
    &LLAMA_SWAP,
    &TEI,
    &WHISPER_CPP,
    &COMPATIBLE,
    &OPENAI,
    &AZURE,
    &ANTHROPIC,
    &BEDROCK,
    &VERTEX,
    &GEMINI,
    &OPENROUTER,
    &MISTRAL,
    &GROQ,
    &DEEPSEEK,
];

const EITHER_CAP: &[Field] = &[Field::MaxTokens, Field::MaxCompletionTokens];

/// The cap that OpenAI's specification gives a completion that has none.
const COMPLETIONS_CAP: Option<u64> = Some(16);

const ENABLE_THINKING: Reasoning = Reasoning::TemplateVariables(&["enable_thinking"]);

/// gpt-oss and Mistral's tokeniser read only the effort. Older releases read only a template's
/// variables, of which DeepSeek's and Kimi's templates have `thinking`.
const EFFORT_OR_VARIABLES: &[Reasoning] =
    &[Reasoning::Effort, Reasoning::TemplateVariables(&["enable_thinking", "thinking"])];

/// llama.cpp answers 500 to any exception that reading a request or filling a template throws.
const LLAMA_CPP_INPUT_ERRORS: &[&str] = &[
    "input is not supported",
    "failed to parse messages",
    "failed to parse tools",
    "failed to parse tool call arguments",
    "failed to load image",
    "failed to download image",
    "invalid url",
    "invalid base64",
    "[json.exception.",
    "jinja exception",
    "while executing",
    "roles must alternate",
    "requires --jinja",
    "unsupported param",
    "cannot use",
    "this server does not support",
    "infill is not supported",
    "does not support audio",
];

/// The input errors that no other server would say of a fault of its own.
const SURE_INPUT_ERRORS: &[&str] = &[
    "input is not supported",
    "failed to parse messages",
    "failed to parse tool",
    "jinja exception",
    "roles must alternate",
];

const OLLAMA_INPUT_ERRORS: &[&str] = &[
    "invalid json schema",
    "invalid format",
    "missing data required for image input",
    "failed to process inputs",
    "image: unknown format",
    "does not support",
];

const PLAIN: Dialect = Dialect {
    name: "compatible",
    hosted: false,
    key_header: KeyHeader::Bearer,
    protocols: &[Protocol::Chat],
    own_paths: &[],
    reranks_texts: false,
    has_whisper_fields: false,
    has_ollama_routes: false,
    engine_fields: None,
    fim: Fim::Suffix,
    tokenizer: Tokenizer::None,
    claude: None,
    capabilities: &[],
    names_deployments: false,
    ignores_model_name: false,
    serves_only_claude: false,
    takes_stream_options: true,
    running_count: None,
    totals: Totals::Request,
    counts_blocking_choices: true,
    completions_always_have_usage: false,
    moves_to_usage_chunk: None,
    may_hide_reasoning: false,
    cached_count_flag: None,
    counter: None,
    unstreamable: &[],
    content_is_never_null: false,
    chat_caps: EITHER_CAP,
    default_completions_cap: None,
    least_responses_cap: 1,
    stops_at_context: false,
    context_source: ContextSource::ModelList,
    cuts_prompts_from: None,
    input_errors: &[],
    cache_scope: None,
    cache_blocks: CacheBlocks { tokens: 64, min_tokens: 0 },
    reasoning: &[Reasoning::Effort],
    reasoning_field: ReasoningField::Named("reasoning_content"),
    needs_reasoning_history: false,
    call_ids: CallIds::Any,
    takes_provider_state: false,
    takes_top_k: true,
    needs_call_signatures: false,
    signs_thinking: false,
    caches_on_request: false,
    health_paths: &[],
    residency: None,
    metrics_flag: None,
    owner: None,
    host_suffixes: &[],
};

const VLLM_FIELDS: Option<&[&str]> =
    Some(&["top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos"]);

const HOSTED: Dialect = Dialect {
    engine_fields: Some(&[]),
    hosted: true,
    cache_blocks: CacheBlocks { tokens: 128, min_tokens: 1_024 },
    may_hide_reasoning: true,
    default_completions_cap: COMPLETIONS_CAP,
    reasoning_field: ReasoningField::Nowhere,
    takes_top_k: false,
    ..PLAIN
};

/// Any server may stand behind this one, so it avoids what some engine refuses to stream.
const ANY_SERVER: Dialect = Dialect {
    may_hide_reasoning: true,
    unstreamable: &[Unstreamable::LogprobsWithTools, Unstreamable::Internals],
    chat_caps: &[Field::MaxTokens],
    default_completions_cap: COMPLETIONS_CAP,
    input_errors: SURE_INPUT_ERRORS,
    reasoning_field: ReasoningField::AsItCame,
    takes_provider_state: true,
    ..PLAIN
};

pub static COMPATIBLE: Dialect = Dialect { tokenizer: Tokenizer::Unknown, ..ANY_SERVER };

/// It starts an engine for each model as that is asked for. The engine is most often llama.cpp, but may be any.
pub static LLAMA_SWAP: Dialect = Dialect {
    name: "llama-swap",
    fim: Fim::Infill,
    default_completions_cap: None,
    health_paths: &["/health"],
    residency: Some(Residency::Running),
    owner: Some("llama-swap"),
    ..ANY_SERVER
};

pub static LLAMA_CPP: Dialect = Dialect {
    name: "llama.cpp",
    cache_blocks: CacheBlocks { tokens: 1, min_tokens: 0 },
    fim: Fim::Infill,
    tokenizer: Tokenizer::Content,
    residency: Some(Residency::Props),
    running_count: Some(RunningCount::TimingsPerToken),
    totals: Totals::Choice,
    // Build 9222 counts the first choice only, and a reply does not say which behaviour it has.
    counts_blocking_choices: false,
    completions_always_have_usage: true,
    moves_to_usage_chunk: Some("timings"),
    counter: Some(Counter::TemplateThenTokenize),
    // Its streams leave out the log probabilities of tokens that yield no text.
    unstreamable: &[Unstreamable::Logprobs],
    content_is_never_null: true,
    // Older builds and forks ignore `max_completion_tokens`.
    chat_caps: &[Field::MaxTokens],
    context_source: ContextSource::Props,
    input_errors: LLAMA_CPP_INPUT_ERRORS,
    reasoning: &[ENABLE_THINKING],
    health_paths: &["/health"],
    metrics_flag: Some("--metrics"),
    owner: Some("llamacpp"),
    ..PLAIN
};

pub static VLLM: Dialect = Dialect {
    name: "vllm",
    cache_blocks: CacheBlocks { tokens: 16, min_tokens: 0 },
    engine_fields: VLLM_FIELDS,
    fim: Fim::Template,
    tokenizer: Tokenizer::Prompt,
    running_count: Some(RunningCount::ContinuousUsageStats),
    totals: Totals::ChoiceUntilUsageChunk,
    moves_to_usage_chunk: Some("system_fingerprint"),
    cached_count_flag: Some("--enable-prompt-tokens-details"),
    counter: Some(Counter::Tokenize),
    // Its streaming and blocking tool parsers disagree on some outputs.
    unstreamable: &[Unstreamable::Tools],
    default_completions_cap: COMPLETIONS_CAP,
    stops_at_context: true,
    cache_scope: Some(CacheScope::Salt),
    reasoning: EFFORT_OR_VARIABLES,
    // Its releases differ in the name, and each reads the one that it writes.
    reasoning_field: ReasoningField::AsItCame,
    health_paths: &["/health"],
    owner: Some("vllm"),
    ..PLAIN
};

pub static SGLANG: Dialect = Dialect {
    name: "sglang",
    engine_fields: VLLM_FIELDS,
    fim: Fim::Template,
    tokenizer: Tokenizer::Prompt,
    running_count: Some(RunningCount::ContinuousUsageStats),
    totals: Totals::ChoiceUntilUsageChunk,
    cached_count_flag: Some("--enable-cache-report"),
    // Its tool parsers disagree too, and its streams have no chunk for a token that yields no text.
    unstreamable: &[Unstreamable::Tools, Unstreamable::Logprobs, Unstreamable::Internals],
    default_completions_cap: COMPLETIONS_CAP,
    stops_at_context: true,
    cache_scope: Some(CacheScope::Salt),
    reasoning: EFFORT_OR_VARIABLES,
    // Its `/health` generates a token, so it is asked only of a release that has no `/ready`.
    health_paths: &["/ready", "/health"],
    metrics_flag: Some("--enable-metrics"),
    owner: Some("sglang"),
    ..PLAIN
};

pub static BUILTIN: Dialect = Dialect {
    name: "builtin",
    cache_blocks: CacheBlocks { tokens: 16, min_tokens: 0 },
    engine_fields: Some(&["top_k", "min_p", "repetition_penalty", "ignore_eos"]),
    capabilities: &[Capability::Chat, Capability::Tools],
    ignores_model_name: true,
    running_count: Some(RunningCount::ContinuousUsageStats),
    totals: Totals::ChoiceUntilUsageChunk,
    counter: Some(Counter::InputTokens),
    cache_scope: Some(CacheScope::Header),
    reasoning: &[Reasoning::Effort, ENABLE_THINKING],
    health_paths: &["/health"],
    owner: Some("tacho-engine"),
    ..PLAIN
};

pub static OLLAMA: Dialect = Dialect {
    name: "ollama",
    has_ollama_routes: true,
    engine_fields: Some(&ENGINE_OPTIONS),
    residency: Some(Residency::Ps),
    content_is_never_null: true,
    chat_caps: &[Field::MaxTokens],
    context_source: ContextSource::LoadedModels,
    cuts_prompts_from: Some(2_048),
    input_errors: OLLAMA_INPUT_ERRORS,
    reasoning_field: ReasoningField::Named("reasoning"),
    owner: Some("library"),
    ..PLAIN
};

/// Text Embeddings Inference.
pub static TEI: Dialect = Dialect {
    name: "tei",
    own_paths: &[(Route::Rerank, "/rerank")],
    reranks_texts: true,
    tokenizer: Tokenizer::Inputs,
    context_source: ContextSource::Info,
    health_paths: &["/health"],
    ..PLAIN
};

pub static WHISPER_CPP: Dialect = Dialect {
    name: "whisper.cpp",
    own_paths: &[(Route::Transcriptions, "/inference"), (Route::Translations, "/inference")],
    has_whisper_fields: true,
    capabilities: &[Capability::Transcription],
    input_errors: &[
        "failed to read audio data",
        "failed to read wav file",
        "ffmpeg conversion failed",
        // A field that is no number.
        "stof",
        "stoi",
    ],
    health_paths: &["/health"],
    ..PLAIN
};

const OF_OPENAI: Dialect = Dialect {
    protocols: &[Protocol::Chat, Protocol::Responses],
    // Its newer models refuse `max_tokens`.
    chat_caps: &[Field::MaxCompletionTokens, Field::MaxTokens],
    least_responses_cap: 16,
    call_ids: CallIds::AtMost(40),
    signs_thinking: true,
    ..HOSTED
};

pub static OPENAI: Dialect =
    Dialect { name: "openai", host_suffixes: &["api.openai.com"], ..OF_OPENAI };

pub static AZURE: Dialect = Dialect {
    name: "azure",
    names_deployments: true,
    claude: Some(ClaudeHost::Azure),
    key_header: KeyHeader::ApiKey,
    host_suffixes: &["openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"],
    ..OF_OPENAI
};

pub static ANTHROPIC: Dialect = Dialect {
    name: "anthropic",
    cache_blocks: CacheBlocks { tokens: 1, min_tokens: 4_096 },
    serves_only_claude: true,
    key_header: KeyHeader::XApiKey,
    protocols: &[Protocol::Messages],
    signs_thinking: true,
    caches_on_request: true,
    host_suffixes: &["api.anthropic.com"],
    ..HOSTED
};

/// Its host names hold a region, so `tacho-cloud` recognises them.
pub static BEDROCK: Dialect = Dialect {
    name: "bedrock",
    claude: Some(ClaudeHost::Bedrock),
    chat_caps: &[Field::MaxCompletionTokens, Field::MaxTokens],
    ..HOSTED
};

pub static VERTEX: Dialect = Dialect {
    name: "vertex",
    cache_blocks: CacheBlocks { tokens: 4_096, min_tokens: 4_096 },
    claude: Some(ClaudeHost::Vertex),
    takes_provider_state: true,
    needs_call_signatures: true,
    ..HOSTED
};

/// Gemini, on its OpenAI-compatible routes.
pub static GEMINI: Dialect = Dialect {
    name: "gemini",
    cache_blocks: CacheBlocks { tokens: 4_096, min_tokens: 4_096 },
    takes_provider_state: true,
    needs_call_signatures: true,
    host_suffixes: &["generativelanguage.googleapis.com"],
    ..HOSTED
};

pub static OPENROUTER: Dialect = Dialect {
    name: "openrouter",
    cache_blocks: CacheBlocks { tokens: 128, min_tokens: 4_096 },
    unstreamable: &[Unstreamable::LogprobsWithTools],
    // The default is that of the provider behind it.
    default_completions_cap: None,
    reasoning_field: ReasoningField::Named("reasoning"),
    takes_provider_state: true,
    takes_top_k: true,
    host_suffixes: &["openrouter.ai"],
    ..HOSTED
};

pub static MISTRAL: Dialect = Dialect {
    name: "mistral",
    engine_fields: Some(&["min_tokens"]),
    fim: Fim::Mistral,
    takes_stream_options: false,
    call_ids: CallIds::NineAlphanumerics,
    host_suffixes: &["mistral.ai"],
    ..HOSTED
};

pub static GROQ: Dialect = Dialect {
    name: "groq",
    reasoning_field: ReasoningField::Named("reasoning"),
    host_suffixes: &["api.groq.com"],
    ..HOSTED
};

pub static DEEPSEEK: Dialect = Dialect {
    name: "deepseek",
    cache_blocks: CacheBlocks { tokens: 64, min_tokens: 64 },
    may_hide_reasoning: false,
    chat_caps: &[Field::MaxTokens],
    default_completions_cap: None,
    reasoning: &[
        Reasoning::ThinkingType { with_effort: true },
        Reasoning::ThinkingType { with_effort: false },
    ],
    needs_reasoning_history: true,
    reasoning_field: ReasoningField::Named("reasoning_content"),
    host_suffixes: &["api.deepseek.com"],
    ..HOSTED
};
