//! Has an engine count a prompt without answering it.

use bytes::Bytes;
use http::HeaderMap;
use serde_json::{Value, json};
use tacho_core::api::dialect::Counter;
use tacho_core::api::endpoint::Route;

use tacho_core::api::error::ApiError;

use super::{Call, Upstream, UpstreamRequest, UpstreamResponse};

/// Room for the ids of some millions of tokens.
const MAX_REPLY_BYTES: usize = 32 << 20;

#[derive(serde::Deserialize)]
struct Counted {
    #[serde(alias = "count", alias = "inputTokens")]
    input_tokens: Option<u32>,
    prompt: Option<String>,
    tokens: Option<Vec<serde::de::IgnoredAny>>,
}

impl Upstream {
    pub async fn count_messages(&self, headers: HeaderMap, body: Vec<Bytes>) -> Option<u32> {
        self.require_credentials().await.ok()?;
        let request = self.request(Call::json(Route::CountTokens, body), headers);
        self.ask_to_count(request).await?.input_tokens
    }

    pub async fn count_chat(&self, counter: Counter, body: Vec<Bytes>) -> Option<u32> {
        let _lease = self.load_model().await.ok()?;
        let endpoint = &self.config.endpoint;
        let ask = |target, body| self.ask_to_count(self.post_to(target, body));
        match counter {
            Counter::InputTokens => {
                ask(endpoint.target("/chat/completions/input_tokens"), body).await?.input_tokens
            }
            Counter::Tokenize => ask(endpoint.native_target("/tokenize"), body).await?.input_tokens,
            Counter::TemplateThenTokenize => {
                let prompt = ask(endpoint.native_target("/apply-template"), body).await?.prompt?;
                let text: Value = json!({"content": prompt, "add_special": true});
                let tokens =
                    ask(endpoint.native_target("/tokenize"), vec![text.to_string().into()])
                        .await?
                        .tokens?;
                tokens.len().try_into().ok()
            }
        }
    }

    async fn ask_to_count(&self, request: Result<UpstreamRequest, ApiError>) -> Option<Counted> {
        let connection = self.connect().await.ok()?;
        let mut answer = UpstreamResponse::to(request.ok()?, connection).await.ok()?;
        let reply = answer
            .body
            .collect(MAX_REPLY_BYTES)
            .await
            .ok()
            .filter(|_| answer.status.is_success())?;
        serde_json::from_slice(&reply).ok()
    }
}
