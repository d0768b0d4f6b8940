//! The routes that reach an engine.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    Chat,
    Completions,
    Embeddings,
    Rerank,
}

impl Route {
    pub const ALL: [Route; 4] = [Route::Chat, Route::Completions, Route::Embeddings, Route::Rerank];

    pub fn from_path(path: &str) -> Option<Route> {
        Route::ALL.into_iter().find(|route| route.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Route::Chat => "/v1/chat/completions",
            Route::Completions => "/v1/completions",
            Route::Embeddings => "/v1/embeddings",
            Route::Rerank => "/v1/rerank",
        }
    }

    /// The path below an upstream's base URL.
    pub fn suffix(self) -> &'static str {
        &self.path()["/v1".len()..]
    }

    /// Whether the engine generates tokens, and so can stream.
    pub fn generates(self) -> bool {
        matches!(self, Route::Chat | Route::Completions)
    }
}
