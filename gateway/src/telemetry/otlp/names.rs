//! The names of OpenTelemetry's GenAI conventions, as of 1.41. They are still changing, so all are here.

use opentelemetry::{KeyValue, Value};
use tacho_core::api::endpoint::Route;

pub const OPERATION: &str = "gen_ai.operation.name";
pub const PROVIDER: &str = "gen_ai.provider.name";
pub const MODEL: &str = "gen_ai.request.model";
pub const STREAM: &str = "gen_ai.request.stream";
pub const CONVERSATION: &str = "gen_ai.conversation.id";
pub const FIRST_CHUNK: &str = "gen_ai.response.time_to_first_chunk";
pub const INPUT: &str = "gen_ai.usage.input_tokens";
pub const CACHE_READ: &str = "gen_ai.usage.cache_read.input_tokens";
pub const CACHE_WRITE: &str = "gen_ai.usage.cache_creation.input_tokens";
pub const OUTPUT: &str = "gen_ai.usage.output_tokens";
pub const REASONING: &str = "gen_ai.usage.reasoning.output_tokens";
pub const TOKEN_TYPE: &str = "gen_ai.token.type";
pub const ERROR: &str = "error.type";

pub const TOKEN_USAGE: &str = "gen_ai.client.token.usage";
pub const CALL_DURATION: &str = "gen_ai.client.operation.duration";
pub const REQUEST_DURATION: &str = "gen_ai.server.request.duration";
pub const TTFT: &str = "gen_ai.server.time_to_first_token";
pub const ITL: &str = "gen_ai.server.time_per_output_token";

pub fn operation(path: &str) -> &'static str {
    Route::from_path(path).unwrap_or(Route::Chat).endpoint().operation
}

pub fn provider(kind: &'static str) -> &'static str {
    match kind {
        "azure" => "azure.ai.openai",
        "gemini" => "gcp.gemini",
        "mistral" => "mistral_ai",
        other => other,
    }
}

#[derive(Clone, Default)]
pub struct Attributes(pub Vec<KeyValue>);

impl Attributes {
    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.0.push(KeyValue::new(key, value));
        self
    }

    /// What is unknown is left out.
    pub fn with_some(mut self, key: &'static str, value: Option<impl Into<Value>>) -> Self {
        self.0.extend(value.map(|value| KeyValue::new(key, value)));
        self
    }

    pub fn with_count(self, key: &'static str, count: Option<impl Into<u64>>) -> Self {
        self.with_some(key, count.map(|count| count.into().cast_signed()))
    }
}
