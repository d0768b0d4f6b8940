//! How each field of a chunk joins what came before.

/// The object that a field stands in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Top,
    Choice,
    Message,
    Call,
    Function,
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
    GrowUnlessRepeated,
    ToolCalls,
}

pub(super) fn rule(place: Place, name: &[u8]) -> Rule {
    match (place, name) {
        (Place::Top, b"id" | b"created" | b"model" | b"object") => Rule::FirstNonEmpty,
        (Place::Top | Place::Choice | Place::Message, b"obfuscation") => Rule::Drop,
        (Place::Top, b"prompt_progress") => Rule::Drop,
        (Place::Top, _) => Rule::LastNonNull,

        (Place::Choice, b"delta") => Rule::Grow(Place::Message),
        (Place::Choice, b"text" | b"logprobs" | b"token_ids") => Rule::Grow(Place::Unknown),
        (Place::Choice, b"finish_reason") => Rule::LastNonEmpty,
        (Place::Choice, _) => Rule::LastNonNull,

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

        (Place::Message | Place::Call | Place::Function | Place::Unknown, _) => {
            Rule::GrowUnlessRepeated
        }
    }
}
