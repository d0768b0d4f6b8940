//! How each family of models writes tool calls and reasoning. The parser and the grammar both follow these rows.

use std::borrow::Cow;

use serde_json::Value;

use crate::template::spaced_json;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CallFormat {
    /// What starts a call, or a list of calls. Without it, a call must open the reply.
    pub open: &'static str,
    /// What the model also writes for `open`, whatever its template says.
    pub other_open: Option<&'static str>,
    pub close: &'static str,
    /// What is just inside both of those.
    pub padding: &'static str,
    /// What is between two calls.
    pub separator: &'static str,
    pub body: CallBody,
    /// Whether the model writes an id of nine characters for each call.
    pub has_ids: bool,
    /// What shows the format in the prompt of a template that renders no calls. White space does not count.
    pub hint: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallBody {
    /// `{"name": "f", "arguments": {"a": 1}}`
    Object { arguments_key: &'static str },
    /// A JSON list of such objects.
    List,
    /// `f[ARGS]{"a": 1}`
    Mistral,
    /// `<function=f><parameter=a>1</parameter></function>`, with strings unquoted.
    Xml,
    /// `call:f{a:1}`, with keys unquoted and a token of its own around strings.
    Gemma,
    /// A message whose header has `to=functions.f`, and whose text is JSON.
    Harmony,
}

const OBJECT: CallBody = CallBody::Object { arguments_key: "arguments" };
const UNTAGGED: CallFormat = CallFormat {
    open: "",
    other_open: None,
    close: "",
    padding: "",
    separator: "",
    body: OBJECT,
    has_ids: false,
    hint: None,
};

/// Qwen2.5, Qwen3, Granite 4 and SmolLM3. A model that has no format of its own is asked for this one.
pub(crate) const HERMES: CallFormat = CallFormat {
    open: "<tool_call>",
    close: "</tool_call>",
    padding: "\n",
    separator: "\n",
    hint: Some(r#"<tool_call> {"name""#),
    ..UNTAGGED
};
/// Qwen3-Coder, and Qwen3.5 on.
pub(crate) const QWEN_XML: CallFormat = CallFormat { body: CallBody::Xml, hint: None, ..HERMES };
pub(crate) const GEMMA_4: CallFormat =
    CallFormat { open: "<|tool_call>", close: "<tool_call|>", body: CallBody::Gemma, ..UNTAGGED };
pub(crate) const GPT_OSS: CallFormat = CallFormat { body: CallBody::Harmony, ..UNTAGGED };
/// Ministral 3 and Devstral.
pub(crate) const MISTRAL: CallFormat =
    CallFormat { open: "[TOOL_CALLS]", body: CallBody::Mistral, ..UNTAGGED };
pub(crate) const MISTRAL_SMALL: CallFormat = CallFormat { has_ids: true, ..MISTRAL };
pub(crate) const MISTRAL_NEMO: CallFormat =
    CallFormat { body: CallBody::List, separator: ", ", ..MISTRAL_SMALL };
pub(crate) const GRANITE_3: CallFormat = CallFormat {
    open: "<|tool_call|>",
    other_open: Some("<tool_call>"),
    separator: ", ",
    body: CallBody::List,
    hint: Some("<|tool_call|> followed by a JSON list"),
    ..UNTAGGED
};
pub(crate) const PHI_4_MINI: CallFormat =
    CallFormat { close: "<|/tool_call|>", hint: Some("<|/tool|>"), ..GRANITE_3 };
pub(crate) const LLAMA_3: CallFormat = CallFormat {
    separator: "; ",
    body: CallBody::Object { arguments_key: "parameters" },
    ..UNTAGGED
};
pub(crate) const BARE_JSON: CallFormat = CallFormat { body: OBJECT, ..LLAMA_3 };

/// A template is taken to have the first of these that fits it.
pub(crate) const CALL_FORMATS: [&CallFormat; 11] = [
    &HERMES,
    &QWEN_XML,
    &GEMMA_4,
    &GPT_OSS,
    &MISTRAL_SMALL,
    &MISTRAL,
    &MISTRAL_NEMO,
    &GRANITE_3,
    &PHI_4_MINI,
    &LLAMA_3,
    &BARE_JSON,
];

/// Gemma 4 has this on both sides of a string.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

pub(crate) mod mistral {
    pub const CALL_ID: &str = "[CALL_ID]";
    pub const ARGS: &str = "[ARGS]";
    pub const ID_LENGTH: usize = 9;
}

pub(crate) mod xml {
    pub const FUNCTION: &str = "<function=";
    pub const FUNCTION_END: &str = "</function>";
    pub const PARAMETER: &str = "<parameter=";
    pub const PARAMETER_END: &str = "</parameter>";
}

/// gpt-oss replies in messages, each with a header that names its channel.
pub(crate) mod harmony {
    pub const START: &str = "<|start|>assistant";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const RECIPIENT: &str = "to=functions.";
}

impl CallFormat {
    /// The tags that start a call.
    pub fn opening_tags<'a>(&self) -> impl Iterator<Item = &'a str> + Clone + use<'a> {
        [self.open].into_iter().chain(self.other_open).filter(|tag| !tag.is_empty())
    }

    /// Texts whose control tokens the parser must see.
    pub fn markers(&self) -> Vec<&'static str> {
        let inner: &[&str] = match self.body {
            CallBody::Object { .. } | CallBody::List => &[],
            CallBody::Mistral => &[mistral::CALL_ID, mistral::ARGS],
            CallBody::Xml => {
                &[xml::FUNCTION, xml::FUNCTION_END, xml::PARAMETER, xml::PARAMETER_END]
            }
            CallBody::Gemma => &[GEMMA_QUOTE],
            CallBody::Harmony => &[
                harmony::START,
                harmony::CHANNEL,
                harmony::CONSTRAIN,
                harmony::MESSAGE,
                harmony::END,
            ],
        };
        [&[self.open, self.close], inner].concat()
    }

    /// Whether a call can name such a tool. Only JSON can quote any name.
    pub fn can_name(&self, tool: &str) -> bool {
        matches!(self.body, CallBody::Object { .. } | CallBody::List) || is_plain_name(tool)
    }

    /// Writes `{"name", "arguments"}` objects for a template that renders no calls. Those all have JSON formats.
    pub fn write<'a>(&self, calls: impl Iterator<Item = &'a Value>) -> String {
        let CallFormat { open, close, padding, separator, .. } = self;
        let calls = calls.map(spaced_json);
        if self.body == CallBody::List {
            format!("{open}[{}]{close}", calls.collect::<Vec<_>>().join(separator))
        } else {
            calls
                .map(|call| format!("{open}{padding}{call}{padding}{close}"))
                .collect::<Vec<_>>()
                .join(separator)
        }
    }
}

/// The longest name that is written without quotes, in bytes.
pub(crate) const MAX_NAME_BYTES: usize = 256;

/// Whether a tool's or a parameter's name can be written without quotes.
pub(crate) fn is_plain_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.contains(|letter: char| letter.is_whitespace() || "<>[]{}\"'".contains(letter))
}

/// What a model writes around its reasoning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ReasoningTags {
    pub open: Cow<'static, str>,
    pub close: Cow<'static, str>,
    /// What a template writes after each tag when there is no reasoning.
    pub after_open: &'static str,
    pub after_close: &'static str,
    /// Whether the model may reason again later in its reply, and may start a call without closing the reasoning.
    pub is_interleaved: bool,
    /// Whether the template takes earlier reasoning as part of a message's text.
    pub is_in_content: bool,
    /// Tags around the answer, which are no part of it.
    pub answer_tags: &'static [&'static str],
}

pub(crate) const THINK: ReasoningTags = ReasoningTags {
    open: Cow::Borrowed("<think>"),
    close: Cow::Borrowed("</think>"),
    after_open: "\n\n",
    after_close: "\n\n",
    is_interleaved: false,
    is_in_content: false,
    answer_tags: &[],
};
pub(crate) const MISTRAL_THINK: ReasoningTags = ReasoningTags {
    open: Cow::Borrowed("[THINK]"),
    close: Cow::Borrowed("[/THINK]"),
    after_open: "",
    after_close: "",
    is_interleaved: false,
    is_in_content: true,
    answer_tags: &[],
};
pub(crate) const GEMMA_THOUGHT: ReasoningTags = ReasoningTags {
    open: Cow::Borrowed("<|channel>thought"),
    close: Cow::Borrowed("<channel|>"),
    after_open: "\n",
    after_close: "",
    is_interleaved: true,
    is_in_content: false,
    answer_tags: &[],
};

pub(crate) const REASONING_TAGS: [ReasoningTags; 3] = [GEMMA_THOUGHT, MISTRAL_THINK, THINK];

/// Granite 3.3's, when it reasons.
pub(crate) const RESPONSE_TAGS: &[&str] = &["<response>", "</response>"];
