//! How each field of a chunk joins what came before.

/// The object that a field stands in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Top,
    Choice,
    Message,
    Call,
    Function,
    /// An entry of a list that is streamed in fragments, such as `reasoning_details`.
    Entry,
    /// An object that each chunk gives whole or in part, such as a content filter's verdict.
    Overlay,
    /// Log probabilities, whose lists may well repeat themselves.
    Logprobs,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    Drop,
    FirstNonEmpty,
    LastNonEmpty,
    LastNonNull,
    /// Strings and arrays grow, and objects merge by the rules of the given place.
    Grow(Level),
    /// The same, but a string that only repeats what is there is taken for a label, not for text.
    /// So is a list. The items of a list that have an `index` merge by it.
    GrowUnlessRepeated,
    ToolCalls,
    /// The last that is not empty, except that a plain `stop` replaces no other.
    FinishReason,
    /// Objects merge member by member, and anything else is the last that is not empty.
    Overlay,
}

pub(super) fn rule(level: Level, name: &[u8]) -> Rule {
    match (level, name) {
        (Level::Top, b"id" | b"created" | b"model" | b"object") => Rule::FirstNonEmpty,
        (Level::Top | Level::Choice | Level::Message, b"obfuscation") => Rule::Drop,
        // Progress reports, and Cloudflare's padding.
        (Level::Top, b"prompt_progress" | b"p") => Rule::Drop,
        (Level::Top | Level::Choice | Level::Overlay, b"usage") | (Level::Top, b"timings") => {
            Rule::LastNonNull
        }
        (Level::Top, b"x_groq" | b"sglext") => Rule::Overlay,
        (Level::Top, _) => Rule::LastNonEmpty,

        (Level::Choice, b"delta") => Rule::Grow(Level::Message),
        (Level::Choice, b"text" | b"token_ids") => Rule::Grow(Level::Unknown),
        (Level::Choice, b"logprobs") | (Level::Logprobs, _) => Rule::Grow(Level::Logprobs),
        (Level::Choice, b"finish_reason") => Rule::FinishReason,
        // These members place a chunk within its stream: Azure's, and Together's.
        (Level::Choice, b"content_filter_offsets") | (Level::Message, b"token_id" | b"index") => {
            Rule::Drop
        }
        (Level::Choice, b"content_filter_results") | (Level::Overlay, _) => Rule::Overlay,
        (Level::Choice, b"annotations") => Rule::GrowUnlessRepeated,
        (Level::Choice, _) => Rule::LastNonEmpty,

        (Level::Message, b"role") => Rule::FirstNonEmpty,
        (Level::Message, b"content" | b"refusal" | b"reasoning" | b"reasoning_content") => {
            Rule::Grow(Level::Unknown)
        }
        (Level::Message, b"tool_calls") => Rule::ToolCalls,
        (Level::Message, b"function_call") => Rule::Grow(Level::Function),

        (Level::Call, b"index") => Rule::Drop,
        (Level::Call, b"id" | b"type") | (Level::Function, b"name") => Rule::LastNonEmpty,
        (Level::Call, b"function" | b"custom") => Rule::Grow(Level::Function),
        (Level::Function, b"arguments" | b"input") => Rule::Grow(Level::Unknown),

        (Level::Entry, b"id" | b"type" | b"format") => Rule::LastNonEmpty,
        (Level::Entry, b"text" | b"summary") => Rule::Grow(Level::Unknown),

        (Level::Message | Level::Call | Level::Function | Level::Entry | Level::Unknown, _) => {
            Rule::GrowUnlessRepeated
        }
    }
}
