//! Reads an upstream's events, or its whole reply, into blocks.

mod chat;
mod messages;
mod responses;

use super::Stop;
use super::blocks::{self, Blocks};
use crate::api::dialect::{Dialect, ReasoningField};
use crate::api::endpoint::Protocol;
use crate::api::reassemble::MessageMembers;
use crate::api::reply::Malformed;
use crate::wire::json::{Kind, Value, escaped};

/// Chat repeats it in every chunk.
const MAX_MODEL_BYTES: usize = 1_024;

pub(super) struct Decoder {
    protocol: Protocol,
    pub model: Option<String>,
    pub stop: Stop,
    /// Whether the name of a chat's reasoning must be kept for the next turn.
    keeps_reasoning_name: bool,
    /// The kind of a chat reply's first reasoning, so that a change of name begins no new block.
    reasoning_kind: Option<blocks::Kind>,
    /// What a chat upstream has attached to its message, and has not been sealed yet.
    message_state: Option<MessageMembers>,
    /// Anthropic's open thinking block: its text and its signature.
    thinking: Option<(String, String)>,
    /// Whether a response's latest message, and its latest reasoning, have had any of their text as a delta.
    has_text_deltas: bool,
    has_reasoning_deltas: bool,
    /// Whether a chat's reasoning comes only in `reasoning_details`, as MiniMax's does.
    reasons_in_details: bool,
}

impl Decoder {
    pub fn new(protocol: Protocol, dialect: &Dialect) -> Decoder {
        Decoder {
            protocol,
            model: None,
            reasoning_kind: None,
            stop: Stop::default(),
            keeps_reasoning_name: dialect.reasoning_field == ReasoningField::AsItCame,
            message_state: None,
            thinking: None,
            has_text_deltas: false,
            has_reasoning_deltas: false,
            reasons_in_details: false,
        }
    }

    pub fn size(&self) -> usize {
        let thinking =
            self.thinking.as_ref().map_or(0, |(text, signature)| text.len() + signature.len());
        thinking + self.message_state.as_ref().map_or(0, MessageMembers::size)
    }

    pub fn decode(&mut self, json: &[u8], blocks: &mut Blocks) -> Result<(), Malformed> {
        let event = Value::object_in(json)?;
        match self.protocol {
            Protocol::Chat => self.chat(event, blocks),
            Protocol::Messages => self.messages(event, blocks),
            Protocol::Responses => self.responses(event, blocks),
        }
    }

    fn note_model(&mut self, model: Value<'_>) {
        if self.model.is_none() {
            let is_a_name = (1..=MAX_MODEL_BYTES).contains(&model.escaped().len());
            self.model = is_a_name.then(|| model.escaped().into());
        }
    }
}

/// Arguments come as text, or as an object.
fn as_text(arguments: Value<'_>) -> String {
    if arguments.kind() != Kind::Object || !arguments.is_truthy() {
        return arguments.escaped().into();
    }
    escaped(&String::from_utf8_lossy(arguments.raw()))
}
