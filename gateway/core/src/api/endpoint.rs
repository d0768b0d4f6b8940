//! The endpoint table: each route that reaches an engine, and what differs between them.

use serde::Deserialize;
use strum::VariantArray;

use super::request::Field;
use crate::pricing::Unit;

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
    Compact,
    Transcriptions,
    Translations,
    Speech,
    ImageGenerations,
    ImageEdits,
    Moderations,
    Tokenize,
    Fim,
    Infill,
    RerankV2,
    OllamaChat,
    OllamaGenerate,
    OllamaEmbed,
    OllamaEmbeddings,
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

/// What a request's body holds.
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
    /// Files and fields in a multipart form.
    Form,
    /// A request in another product's API. It is converted on arrival to one of OpenAI's, and its reply back.
    Foreign,
}

/// What a request is charged for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Billing {
    InputAndOutput,
    Input,
    /// The tokens that the reply reports, or else this unit, which the gateway can measure itself.
    Measured(Unit),
    /// The tokens that the reply must report. Its output cannot be capped or streamed.
    Reported,
    /// Nothing, though it counts against rates and has a receipt.
    Nothing,
    /// The request counts against rates, and has no receipt.
    Unrecorded,
}

/// The ways to hold a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Chat,
    Responses,
    Messages,
}

impl Endpoint {
    const fn foreign(path: &'static str, billing: Billing, operation: &'static str) -> Endpoint {
        let (body, protocol) = (BodyKind::Foreign, Protocol::Chat);
        Endpoint { path, body, protocol, billing, required: &[], operation }
    }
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
                billing: Billing::Unrecorded,
                required: &[Field::Messages],
                operation: "chat",
            },
            Route::Compact => &Endpoint {
                path: "/v1/responses/compact",
                body: BodyKind::Conversation,
                protocol: Protocol::Responses,
                billing: Billing::Reported,
                required: &[],
                operation: "chat",
            },
            Route::Transcriptions => &Endpoint {
                path: "/v1/audio/transcriptions",
                body: BodyKind::Form,
                protocol: Protocol::Chat,
                billing: Billing::Measured(Unit::Second),
                required: &[],
                operation: "transcription",
            },
            Route::Translations => &Endpoint {
                path: "/v1/audio/translations",
                body: BodyKind::Form,
                protocol: Protocol::Chat,
                billing: Billing::Measured(Unit::Second),
                required: &[],
                operation: "translation",
            },
            Route::Speech => &Endpoint {
                path: "/v1/audio/speech",
                body: BodyKind::Inputs,
                protocol: Protocol::Chat,
                billing: Billing::Measured(Unit::Character),
                required: &[Field::Input],
                operation: "speech",
            },
            Route::ImageGenerations => &Endpoint {
                path: "/v1/images/generations",
                body: BodyKind::Inputs,
                protocol: Protocol::Chat,
                billing: Billing::Measured(Unit::Image),
                required: &[Field::Prompt],
                operation: "image_generation",
            },
            Route::ImageEdits => &Endpoint {
                path: "/v1/images/edits",
                body: BodyKind::Form,
                protocol: Protocol::Chat,
                billing: Billing::Measured(Unit::Image),
                required: &[Field::Prompt],
                operation: "image_edit",
            },
            Route::Moderations => &Endpoint {
                path: "/v1/moderations",
                body: BodyKind::Inputs,
                protocol: Protocol::Chat,
                billing: Billing::Measured(Unit::Input),
                required: &[Field::Input],
                operation: "moderation",
            },
            Route::Tokenize => &Endpoint {
                path: "/tokenize",
                body: BodyKind::Inputs,
                protocol: Protocol::Chat,
                billing: Billing::Nothing,
                required: &[],
                operation: "tokenize",
            },
            Route::Fim => {
                &const {
                    Endpoint::foreign(
                        "/v1/fim/completions",
                        Billing::InputAndOutput,
                        "text_completion",
                    )
                }
            }
            Route::Infill => {
                &const { Endpoint::foreign("/infill", Billing::InputAndOutput, "text_completion") }
            }
            Route::RerankV2 => &const { Endpoint::foreign("/v2/rerank", Billing::Input, "rerank") },
            Route::OllamaChat => {
                &const { Endpoint::foreign("/api/chat", Billing::InputAndOutput, "chat") }
            }
            Route::OllamaGenerate => {
                &const { Endpoint::foreign("/api/generate", Billing::InputAndOutput, "text_completion") }
            }
            Route::OllamaEmbed => {
                &const { Endpoint::foreign("/api/embed", Billing::Input, "embeddings") }
            }
            Route::OllamaEmbeddings => {
                &const { Endpoint::foreign("/api/embeddings", Billing::Input, "embeddings") }
            }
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
        self.path().strip_prefix("/v1").unwrap_or(self.path())
    }

    pub fn protocol(self) -> Protocol {
        self.endpoint().protocol
    }

    /// Whether the engine generates tokens that the meter counts and times.
    pub fn generates(self) -> bool {
        self.endpoint().billing == Billing::InputAndOutput
    }

    pub fn is_conversation(self) -> bool {
        self.endpoint().body == BodyKind::Conversation
    }

    /// Whether its reply passes as it comes, and is read only for what it says of usage.
    pub fn has_opaque_reply(self) -> bool {
        matches!(
            self.endpoint().billing,
            Billing::Measured(_) | Billing::Reported | Billing::Nothing
        )
    }

    /// Whether a request may ask for its reply as server-sent events.
    pub fn can_stream(self) -> bool {
        self.generates()
            || matches!(self.endpoint().billing, Billing::Measured(unit) if !unit.is_token())
    }

    pub fn is_ollama(self) -> bool {
        self.path().starts_with("/api/")
    }

    /// The route that is called for this one at an upstream which speaks `protocols`.
    pub fn upstream_route(self, protocols: &[Protocol]) -> Route {
        if !self.is_conversation()
            || self.has_opaque_reply()
            || protocols.contains(&self.protocol())
        {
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
