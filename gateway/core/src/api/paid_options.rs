//! What a request asks for that may cost more than plain tokens, and whether a rate card covers it.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::endpoint::{BodyKind, Protocol, Route};
use super::extras::{Extra, RequestedExtra};
use super::request::{Field, Request};
use super::tools::ToolKinds;
use super::usage_details::word;
use crate::pricing::{PaidOptions, RateCard, Unit};
use crate::wire::json::Value;

/// How many calls of hosted tools are held for, where the request sets no limit on them.
const UNLIMITED_CALLS: u64 = 50;

/// Cohere bills a search for each 100 documents, and counts a long one as a document for each 500 tokens.
const DOCUMENTS_PER_SEARCH: u64 = 100;
const BYTES_PER_DOCUMENT: u64 = 500;

/// Anthropic pauses a reply after this many rounds of its own tools.
const MAX_SERVER_TURNS: u64 = 10;

const MAX_NAMED_MODELS: usize = 16;

/// A member named `ttl`, or an escaped letter, with which that name could be spelt.
static MAY_NAME_A_LIFETIME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""ttl"|\\u00[67]"#).expect("a valid pattern"));

impl Request {
    /// `may_cache_for_long` is left false, since [`Request::may_cache_for_long`] reads the whole body.
    pub fn paid_options(&self) -> PaidOptions {
        let tools = self.all_tools();
        let max_calls =
            self.value(Field::MaxToolCalls).as_i64().and_then(|calls| u32::try_from(calls).ok());
        let max_calls = max_calls.map_or(UNLIMITED_CALLS, u64::from);
        let by_tools = tools.max_searches.saturating_add(if tools.has_unlimited_search {
            max_calls
        } else {
            0
        });
        let by_documents = match self.route.endpoint().body {
            BodyKind::Documents => (self.documents
                + self.prompt_size().text_bytes / BYTES_PER_DOCUMENT)
                .div_ceil(DOCUMENTS_PER_SEARCH),
            _ => 0,
        };
        let implies_search = self.has(Field::WebSearchOptions);
        let search_size = word(self.value(Field::WebSearchOptions).get("search_context_size"));
        PaidOptions {
            service_tier: if self.is_fast {
                Some("fast".into())
            } else {
                word(self.value(Field::ServiceTier))
            },
            region: word(self.value(Field::InferenceGeo)),
            search_size: search_size.or(tools.search_size.map(Into::into)),
            max_searches: by_tools.saturating_add(by_documents + u64::from(implies_search)),
            implies_search,
            is_rerank: self.route.endpoint().body == BodyKind::Documents,
            max_tool_calls: if tools.has_other_hosted { max_calls } else { 0 },
            may_cache_for_long: false,
            has_media_input: self.has_attachments() || !self.origin().files.is_empty(),
            has_media_output: self.has(Field::Audio) || self.route == Route::Speech,
            measured: self.measured(),
            other_models: self.other_models(),
        }
    }

    /// Whether it may ask for a cache entry that lives longer than usual, anywhere in its prompt.
    pub fn may_cache_for_long(&self) -> bool {
        MAY_NAME_A_LIFETIME.is_match(&self.body)
    }

    /// Whether the card has a rate for the extra, and the reply will tell how much of it was used.
    pub fn is_priced(&self, asked: RequestedExtra, card: &RateCard) -> bool {
        let RequestedExtra(_, field) = asked;
        let covers = |covers: fn(&RateCard, &str) -> bool| {
            word(self.value(field)).is_some_and(|name| covers(card, &name))
        };
        match field {
            Field::ServiceTier | Field::Speed => covers(RateCard::covers_tier),
            Field::InferenceGeo => covers(RateCard::covers_region),
            Field::WebSearchOptions => card.has_rate_for(Unit::Search),
            _ => asked.is_a_declared_tool() && self.has_only_priced_tools(card),
        }
    }

    /// Whether every hosted tool that it declares is a web search, which the card has a rate for. Only Messages
    /// and Responses count their searches.
    fn has_only_priced_tools(&self, card: &RateCard) -> bool {
        self.route.protocol() != Protocol::Chat
            && !self.all_tools().has_other_hosted
            && card.has_rate_for(Unit::Search)
    }

    /// How many times the provider may read the prompt. Anthropic bills it again after each search.
    pub(super) fn max_turns(&self) -> u64 {
        let tools = self.all_tools();
        let searches = if tools.has_unlimited_search { u64::MAX } else { tools.max_searches };
        if self.route.protocol() == Protocol::Messages {
            1 + searches.min(MAX_SERVER_TURNS)
        } else {
            1
        }
    }

    fn all_tools(&self) -> ToolKinds {
        let mut tools = self.tools;
        tools.merge(self.inline_tools);
        tools
    }

    fn other_models(&self) -> Option<Vec<String>> {
        let is_asked = self.extras().any(|asked| asked.0 == Extra::OtherModels);
        let named = [Field::Models, Field::Fallbacks]
            .into_iter()
            .flat_map(|field| self.value(field).items());
        let name = |item: Value<'_>| {
            item.as_str().or_else(|| item.get("model").as_str()).map(String::from)
        };
        is_asked.then(|| named.take(MAX_NAMED_MODELS).filter_map(name).collect())
    }
}
