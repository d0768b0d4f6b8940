//! What a choice has to say: in a stream since its last chunk, and otherwise in all.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, json};

use super::generation::Update;
use crate::schedule;
use crate::text::{Piece, Vocabulary};

/// JSON has no infinity. This is what OpenAI gives for a token that is out of the question.
const LEAST_LOGPROB: f32 = -9999.0;

#[derive(Clone, Default)]
pub(super) struct PendingOutput {
    content: String,
    reasoning: String,
    calls: Vec<Call>,
    scored: Vec<Scored>,
    /// The two counts that carry over from chunk to chunk.
    calls_so_far: usize,
    letters_so_far: usize,
}

#[derive(Clone, Serialize)]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function,
}

#[derive(Clone, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Clone)]
struct Scored {
    token: u32,
    /// A prompt's first token has none.
    logprobs: Option<schedule::Logprobs>,
    offset: usize,
}

/// The members of a choice, beside its index and its finish reason.
#[derive(Default, Serialize)]
pub(super) struct ChoiceOutput {
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    logprobs: Option<Logprobs>,
}

/// Each token's part is written at once, since as a tree of values it takes ten times the memory.
#[derive(Serialize)]
#[serde(untagged)]
enum Logprobs {
    Chat {
        content: Vec<Box<RawValue>>,
    },
    Text {
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f64>>,
        top_logprobs: Vec<Box<RawValue>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Left out of a chunk that has none, and null in a whole message that has only calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Text,
    Message,
    FirstDelta,
    Delta,
    /// The end of a choice that has said nothing, which still has an empty content.
    EmptyEnd,
}

impl PendingOutput {
    pub fn add(&mut self, update: Update, vocabulary: &Vocabulary) {
        let Update { token, pieces, logprobs, echo, prompt_scores, .. } = update;
        if let Some(echo) = echo {
            self.add_echo(&echo, prompt_scores, vocabulary);
        }
        if logprobs.is_some() {
            self.scored.push(Scored { token, logprobs, offset: self.letters_so_far });
        }
        for piece in pieces {
            match piece {
                Piece::Content(text) => {
                    self.letters_so_far += text.chars().count();
                    self.content += &text;
                }
                Piece::Reasoning(text) => self.reasoning += &text,
                Piece::Call(name) => {
                    let id = super::random_id("call_");
                    let function = Function { name: Some(name), arguments: String::new() };
                    self.calls.push(Call {
                        index: Some(self.calls_so_far),
                        id: Some(id),
                        r#type: Some("function"),
                        function,
                    });
                    self.calls_so_far += 1;
                }
                Piece::Arguments(text) => match self.calls.last_mut() {
                    Some(call) => call.function.arguments += &text,
                    None => {
                        let index = self.calls_so_far.checked_sub(1);
                        let function = Function { name: None, arguments: text };
                        self.calls.push(Call { index, id: None, r#type: None, function })
                    }
                },
            }
        }
    }

    /// A token that the text does not spell, such as one that starts every prompt, takes no room in it.
    fn add_echo(
        &mut self,
        text: &str,
        scores: Vec<(u32, Option<schedule::Logprobs>)>,
        vocabulary: &Vocabulary,
    ) {
        let mut rest = text.as_bytes();
        let mut offset = 0;
        for (token, logprobs) in scores {
            self.scored.push(Scored { token, logprobs, offset });
            let spelling = vocabulary.spelling(token);
            let spelt = [spelling, spelling.trim_ascii_start()]
                .into_iter()
                .find(|bytes| rest.starts_with(bytes));
            let spelt = spelt.unwrap_or_default();
            let starts_a_letter = |byte: &&u8| !(0x80..0xc0).contains(*byte);
            offset += spelt.iter().filter(starts_a_letter).count();
            rest = &rest[spelt.len()..];
        }
        self.letters_so_far += text.chars().count();
        self.content += text;
    }

    pub fn has_output(&self) -> bool {
        !(self.content.is_empty() && self.reasoning.is_empty() && self.calls.is_empty())
    }

    /// Whether it has had neither content nor a call.
    pub fn has_been_silent(&self) -> bool {
        self.letters_so_far == 0 && self.calls_so_far == 0
    }

    pub fn take(&mut self, shape: Shape, vocabulary: &Vocabulary) -> ChoiceOutput {
        let content = std::mem::take(&mut self.content);
        let scored = std::mem::take(&mut self.scored);
        let logprobs = (!scored.is_empty()).then(|| match shape {
            Shape::Text => text_logprobs(&scored, vocabulary),
            _ => chat_logprobs(&scored, vocabulary),
        });
        if shape == Shape::Text {
            return ChoiceOutput { text: Some(content), logprobs, ..ChoiceOutput::default() };
        }
        let mut message = Message {
            role: (shape != Shape::Delta).then_some("assistant"),
            content: match shape {
                _ if !content.is_empty() => Some(Some(content)),
                Shape::Message | Shape::EmptyEnd => Some(self.has_been_silent().then_some(content)),
                _ => None,
            },
            reasoning_content: std::mem::take(&mut self.reasoning),
            tool_calls: std::mem::take(&mut self.calls),
        };
        if shape != Shape::Message {
            return ChoiceOutput { delta: Some(message), logprobs, ..ChoiceOutput::default() };
        }
        for call in message.tool_calls.iter_mut() {
            call.index = None;
        }
        ChoiceOutput { message: Some(message), logprobs, ..ChoiceOutput::default() }
    }
}

fn chat_logprobs(scored: &[Scored], vocabulary: &Vocabulary) -> Logprobs {
    let entry = |&(id, logprob): &(u32, f32)| {
        let bytes = vocabulary.spelling(id);
        json!({"id": id, "token": String::from_utf8_lossy(bytes), "logprob": written(logprob), "bytes": bytes})
    };
    let with_likeliest = |position: &Scored| {
        let (logprob, likeliest) = position.logprobs.as_ref()?;
        let mut chosen = entry(&(position.token, *logprob));
        chosen["top_logprobs"] = likeliest.iter().map(entry).collect();
        Some(chosen)
    };
    Logprobs::Chat {
        content: scored
            .iter()
            .filter_map(|position| to_raw_value(&with_likeliest(position)?).ok())
            .collect(),
    }
}

/// A token that is only part of a character is written by its bytes, so that each has a name of its own.
fn text_logprobs(scored: &[Scored], vocabulary: &Vocabulary) -> Logprobs {
    let name = |id| match std::str::from_utf8(vocabulary.spelling(id)) {
        Ok(text) => text.to_owned(),
        Err(_) => vocabulary
            .spelling(id)
            .iter()
            .fold("bytes:".into(), |name: String, byte| format!("{name}\\x{byte:02x}")),
    };
    let likeliest = |position: &Scored| {
        let (_, likeliest) = position.logprobs.as_ref()?;
        Some(
            likeliest
                .iter()
                .map(|&(id, logprob)| (name(id), written(logprob).into()))
                .collect::<Map<_, _>>(),
        )
    };
    Logprobs::Text {
        tokens: scored.iter().map(|position| name(position.token)).collect(),
        token_logprobs: scored
            .iter()
            .map(|position| Some(written(position.logprobs.as_ref()?.0)))
            .collect(),
        top_logprobs: scored
            .iter()
            .filter_map(|position| to_raw_value(&likeliest(position)).ok())
            .collect(),
        text_offset: scored.iter().map(|position| position.offset).collect(),
    }
}

/// Without the digits that widening a 32-bit float would make up.
fn written(logprob: f32) -> f64 {
    (f64::from(logprob.max(LEAST_LOGPROB)) * 1e7).round() / 1e7
}
