//! The routes that reach an engine.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    Chat,
    Completions,
    Embeddings,
    Rerank,
    Messages,
    Responses,
    CountTokens,
}

/// The ways to hold a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Chat,
    Responses,
    Messages,
}

impl Route {
    pub const ALL: [Route; 7] = [
        Route::Chat,
        Route::Completions,
        Route::Embeddings,
        Route::Rerank,
        Route::Messages,
        Route::Responses,
        Route::CountTokens,
    ];

    /// A base URL may leave out `/v1`.
    pub fn from_path(path: &str) -> Option<Route> {
        let suffix = path.strip_prefix("/v1").unwrap_or(path);
        Route::ALL.into_iter().find(|route| route.suffix() == suffix)
    }

    pub fn path(self) -> &'static str {
        match self {
            Route::Chat => "/v1/chat/completions",
            Route::Completions => "/v1/completions",
            Route::Embeddings => "/v1/embeddings",
            Route::Rerank => "/v1/rerank",
            Route::Messages => "/v1/messages",
            Route::Responses => "/v1/responses",
            Route::CountTokens => "/v1/messages/count_tokens",
        }
    }

    /// The path below an upstream's base URL.
    pub fn suffix(self) -> &'static str {
        &self.path()["/v1".len()..]
    }

    /// Whether the engine generates tokens, and so can stream.
    pub fn generates(self) -> bool {
        matches!(self, Route::Chat | Route::Completions | Route::Messages | Route::Responses)
    }

    /// The routes that hold no conversation have their errors and their streams in chat's form.
    pub fn protocol(self) -> Protocol {
        match self {
            Route::Messages | Route::CountTokens => Protocol::Messages,
            Route::Responses => Protocol::Responses,
            _ => Protocol::Chat,
        }
    }

    /// The route that it becomes at an upstream which takes `protocols`.
    pub fn on_the_wire(self, protocols: &[Protocol]) -> Route {
        match self {
            Route::Completions | Route::Embeddings | Route::Rerank => self,
            _ if protocols.contains(&self.protocol()) => self,
            _ if protocols.contains(&Protocol::Chat) => Route::Chat,
            _ if protocols.contains(&Protocol::Messages) => Route::Messages,
            _ => Route::Responses,
        }
    }
}
