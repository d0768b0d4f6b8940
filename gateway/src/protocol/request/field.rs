//! The top-level fields that the gateway reads.

use crate::protocol::route::Protocol;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::EnumCount,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum Field {
    Model,
    Stream,
    StreamOptions,
    User,
    Messages,
    Prompt,
    Input,
    Tools,
    N,
    /// llama.cpp's own name for `n`.
    NCmpl,
    BestOf,
    MaxTokens,
    MaxCompletionTokens,
    /// llama.cpp's own name for the cap.
    NPredict,
    TimingsPerToken,
    Logprobs,
    PromptLogprobs,
    Echo,
    Audio,
    UseBeamSearch,
    ReturnTokenIds,
    ReturnPromptTokenIds,
    ReturnMetaInfo,
    WebSearchOptions,
    Store,
    Conversation,
    PreviousResponseId,
    Background,
    ServiceTier,
    Query,
    Documents,
    /// Text Embeddings Inference's name for the documents, which llama.cpp takes too.
    Texts,
    MaxOutputTokens,
    Metadata,
    McpServers,
    Container,
    Speed,
    InferenceGeo,
}

impl Field {
    pub(super) fn is_read_in(self, protocol: Protocol) -> bool {
        match self {
            Field::MaxOutputTokens => protocol == Protocol::Responses,
            Field::Metadata
            | Field::McpServers
            | Field::Container
            | Field::Speed
            | Field::InferenceGeo => protocol == Protocol::Messages,
            _ => true,
        }
    }
}
