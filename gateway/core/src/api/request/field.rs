//! The top-level fields that the gateway reads.

use crate::api::endpoint::{Protocol, Route};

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
    MaxToolCalls,
    Metadata,
    McpServers,
    Container,
    Speed,
    InferenceGeo,
    Thinking,
    OutputConfig,
    Reasoning,
    ReasoningEffort,
    ResponseFormat,
    ToolChoice,
    TopLogprobs,
    Include,
    PromptCacheOptions,
    CacheSalt,
    ReturnHiddenStates,
    ReturnRoutedExperts,
    ReturnCachedTokensDetails,
    ReturnSpecTokensDetails,
    Fallbacks,
    Thread,
    /// OpenRouter's other models to try.
    Models,
    /// OpenRouter's stored settings, which may name models and plugins.
    Preset,
    /// OpenRouter's web search and file parsers.
    Plugins,
    /// xAI's web search.
    SearchParameters,
    /// Azure's search of the account's own data.
    DataSources,
    /// Alibaba's web search.
    EnableSearch,
    /// Groq's hosted tools.
    CompoundCustom,
    /// Gemini's own options, a stored cache among them.
    ExtraBody,
    /// The text after the gap, in a completion that fills one.
    Suffix,
    /// llama.cpp's stop at a line that is indented less.
    NIndent,
    /// `sse` asks for speech as events.
    StreamFormat,
    /// The images to edit, and their mask, in a JSON request.
    Images,
    Mask,
}

impl Field {
    /// Whether it may be the prompt's text to some engine, and so counts towards the estimate.
    pub(super) fn may_be_prompt(self) -> bool {
        matches!(
            self,
            Field::Conversation
                | Field::OutputConfig
                | Field::ResponseFormat
                | Field::ToolChoice
                | Field::ExtraBody
                | Field::Suffix
        )
    }

    pub(super) fn is_read_in(self, route: Route) -> bool {
        let protocol = route.protocol();
        match self {
            Field::Suffix | Field::NIndent => route == Route::Completions,
            Field::StreamFormat => route == Route::Speech,
            Field::Images | Field::Mask => route == Route::ImageEdits,
            Field::MaxOutputTokens | Field::MaxToolCalls => protocol == Protocol::Responses,
            Field::Metadata
            | Field::McpServers
            | Field::Container
            | Field::Speed
            | Field::InferenceGeo
            | Field::Thread => protocol == Protocol::Messages,
            _ => true,
        }
    }
}
