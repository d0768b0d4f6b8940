//! How each field of a chunk joins what came before.

/// The object that a field stands in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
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
    Grow(Place),
    /// The same, but a string that only repeats what is there is taken for a label, not for text.
    /// So is a list. The items of a list that have an `index` merge by it.
    GrowUnlessRepeated,
    ToolCalls,
    /// The last that is not empty, except that a plain `stop` replaces no other.
    FinishReason,
    /// Objects merge member by member, and anything else is the last that is not empty.
    Overlay,
}

pub(super) fn rule(place: Place, name: &[u8]) -> Rule {
    match (place, name) {
        (Place::Top, b"id" | b"created" | b"model" | b"object") => Rule::FirstNonEmpty,
        (Place::Top | Place::Choice | Place::Message, b"obfuscation") => Rule::Drop,
        // Progress reports, and Cloudflare's padding.
        (Place::Top, b"prompt_progress" | b"p") => Rule::Drop,
        (Place::Top | Place::Choice | Place::Overlay, b"usage") | (Place::Top, b"timings") => {
            Rule::LastNonNull
        }
        (Place::Top, b"x_groq" | b"sglext") => Rule::Overlay,
        (Place::Top, _) => Rule::LastNonEmpty,

        (Place::Choice, b"delta") => Rule::Grow(Place::Message),
        (Place::Choice, b"text" | b"token_ids") => Rule::Grow(Place::Unknown),
        (Place::Choice, b"logprobs") | (Place::Logprobs, _) => Rule::Grow(Place::Logprobs),
        (Place::Choice, b"finish_reason") => Rule::FinishReason,
        // These place a chunk within its stream: Azure's, and Together's.
        (Place::Choice, b"content_filter_offsets") | (Place::Message, b"token_id" | b"index") => {
            Rule::Drop
        }
        (Place::Choice, b"content_filter_results") | (Place::Overlay, _) => Rule::Overlay,
        (Place::Choice, b"annotations") => Rule::GrowUnlessRepeated,
        (Place::Choice, _) => Rule::LastNonEmpty,

        (Place::Message, b"role") => Rule::FirstNonEmpty,
        (Place::Message, b"content" | b"refusal" | b"reasoning" | b"reasoning_content") => {
            Rule::Grow(Place::Unknown)
        }
        (Place::Message, b"tool_calls") => Rule::ToolCalls,
        (Place::Message, b"function_call") => Rule::Grow(Place::Function),

        (Place::Call, b"index") => Rule::Drop,
        (Place::Call, b"id" | b"type") | (Place::Function, b"name") => Rule::LastNonEmpty,
        (Place::Call, b"function" | b"custom") => Rule::Grow(Place::Function),
        (Place::Function, b"arguments" | b"input") => Rule::Grow(Place::Unknown),

        (Place::Entry, b"id" | b"type" | b"format") => Rule::LastNonEmpty,
        (Place::Entry, b"text" | b"summary") => Rule::Grow(Place::Unknown),

        (Place::Message | Place::Call | Place::Function | Place::Entry | Place::Unknown, _) => {
            Rule::GrowUnlessRepeated
        }
    }
}
