//! The endpoint table: each route that reaches an engine, and what differs between them.

use serde::Deserialize;
use strum::VariantArray;

use super::request::Field;

/// Names a row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, VariantArray)]
pub enum Route {
    Chat,
    Completions,
    Embeddings,
    Rerank,
    Messages,
    Responses,
    CountTokens,
}

pub struct Endpoint {
    pub path: &'static str,
    pub body: BodyKind,
    /// The form of its errors and its streams. Endpoints that hold no conversation use chat's.
    pub protocol: Protocol,
    pub billing: Billing,
    /// The fields that a request must have beside `model`. Where engines take several names for the input, none
    /// is listed, and the engine judges.
    pub required: &'static [Field],
    /// Its `gen_ai.operation.name` in OpenTelemetry.
    pub operation: &'static str,
}

/// What a request's JSON body holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyKind {
    /// Turns of a conversation, which can be translated to another protocol.
    Conversation,
    /// Text or token ids to continue.
    Prompt,
    /// Texts that are each read once.
    Inputs,
    /// A query, which is read again with each of several documents.
    Documents,
}

/// The tokens that a request is charged for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Billing {
    InputAndOutput,
    Input,
    /// The request is not admitted against limits, and has no receipt.
    Free,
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
    pub const ALL: &[Route] = Route::VARIANTS;

    pub const fn endpoint(self) -> &'static Endpoint {
        match self {
            Route::Chat => &Endpoint {
                path: "/v1/chat/completions",
                body: BodyKind::Conversation,
                protocol: Protocol::Chat,
                billing: Billing::InputAndOutput,
                required: &[Field::Messages],
                operation: "chat",
            },
            Route::Completions => &Endpoint {
                path: "/v1/completions",
                body: BodyKind::Prompt,
                protocol: Protocol::Chat,
                billing: Billing::InputAndOutput,
                required: &[Field::Prompt],
                operation: "text_completion",
            },
            Route::Embeddings => &Endpoint {
                path: "/v1/embeddings",
                body: BodyKind::Inputs,
                protocol: Protocol::Chat,
                billing: Billing::Input,
                required: &[],
                operation: "embeddings",
            },
            Route::Rerank => &Endpoint {
                path: "/v1/rerank",
                body: BodyKind::Documents,
                protocol: Protocol::Chat,
                billing: Billing::Input,
                required: &[],
                operation: "rerank",
            },
            Route::Messages => &Endpoint {
                path: "/v1/messages",
                body: BodyKind::Conversation,
                protocol: Protocol::Messages,
                billing: Billing::InputAndOutput,
                required: &[Field::Messages, Field::MaxTokens],
                operation: "chat",
            },
            Route::Responses => &Endpoint {
                path: "/v1/responses",
                body: BodyKind::Conversation,
                protocol: Protocol::Responses,
                billing: Billing::InputAndOutput,
                required: &[],
                operation: "chat",
            },
            Route::CountTokens => &Endpoint {
                path: "/v1/messages/count_tokens",
                body: BodyKind::Conversation,
                protocol: Protocol::Messages,
                billing: Billing::Free,
                required: &[Field::Messages],
                operation: "chat",
            },
        }
    }

    /// A base URL may leave out `/v1`.
    pub fn from_path(path: &str) -> Option<Route> {
        let suffix = path.strip_prefix("/v1").unwrap_or(path);
        Route::ALL.iter().copied().find(|route| route.suffix() == suffix)
    }

    pub fn path(self) -> &'static str {
        self.endpoint().path
    }

    /// The path below an upstream's base URL.
    pub fn suffix(self) -> &'static str {
        &self.path()["/v1".len()..]
    }

    pub fn protocol(self) -> Protocol {
        self.endpoint().protocol
    }

    /// Whether the engine generates tokens, and so can stream.
    pub fn generates(self) -> bool {
        self.endpoint().billing == Billing::InputAndOutput
    }

    pub fn is_conversation(self) -> bool {
        self.endpoint().body == BodyKind::Conversation
    }

    /// The route that is called for this one at an upstream which speaks `protocols`.
    pub fn upstream_route(self, protocols: &[Protocol]) -> Route {
        if !self.is_conversation() || protocols.contains(&self.protocol()) {
            self
        } else if protocols.contains(&Protocol::Chat) {
            Route::Chat
        } else if protocols.contains(&Protocol::Messages) {
            Route::Messages
        } else {
            Route::Responses
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_endpoint_has_its_own_path_and_is_in_the_manual() {
        let manual = include_str!("../../../../docs/api.md");
        for &route in Route::ALL {
            assert_eq!(Route::from_path(route.path()), Some(route));
            assert_eq!(Route::from_path(route.suffix()), Some(route));
            assert!(manual.contains(route.path()), "{route:?}");
        }
    }
}
