//! A digest of each part of a prompt: its tools, its system prompt, its settings and each message.
//!
//! The digests are taken as the scanner passes, and leave out what clients rewrite from turn to turn with no effect on
//! the prompt: `cache_control` markers, nulls, the order of members, and whether a text stands alone or in a list. They
//! are not keyed, so they must not outlive the body. `explain::Prompt` is the form that is kept.

use smallvec::SmallVec;
use twox_hash::XxHash3_64;

use crate::wire::json::Value;

/// Later messages are only weighed.
const MAX_MESSAGES: usize = 4_096;

/// A plain prompt is cut into pieces of at least so many bytes, which grow by a part of the length before them.
const MIN_PIECE_BYTES: usize = 128;
const PIECE_GROWTH_DIVISOR: usize = 32;

/// The fields that some engine or provider writes into the prompt, or chooses a cache by.
const SETTINGS: [&str; 21] = [
    "add_generation_prompt",
    "cache_prompt",
    "cache_salt",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "enable_thinking",
    "lora",
    "mm_processor_kwargs",
    "output_config",
    "parallel_tool_calls",
    "prompt_cache_key",
    "reasoning",
    "reasoning_effort",
    "response_format",
    "speed",
    "text",
    "thinking",
    "tool_choice",
    "web_search_options",
];

#[derive(Clone, Default)]
pub struct Outline {
    pub tools: Part,
    /// The system prompt of Messages or Responses, which stands outside the messages.
    pub system: Part,
    pub settings: Digest,
    pub messages: Messages,
}

#[derive(Clone, Copy, Default)]
pub struct Part {
    pub digest: Digest,
    /// An attachment counts as the text that has as many tokens.
    pub bytes: u64,
}

#[derive(Clone, Default)]
pub struct Messages {
    pub parts: SmallVec<[Part; 2]>,
    /// The size of the messages beyond the most that are digested.
    pub undigested_bytes: u64,
    /// How many system messages lead the others.
    pub system_count: usize,
    pub has_answer: bool,
    /// The position of the last message that a user wrote. A tool's result is not one.
    pub last_question: usize,
    /// The position of the first message after that which has reasoning.
    pub first_reasoning: Option<usize>,
    /// Whether the parts are pieces of a plain prompt.
    pub is_plain: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MessageKind {
    System,
    Question,
    Answer { has_reasoning: bool },
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest(pub u64);

impl Outline {
    /// Notes a top-level member that is neither the messages nor the system prompt.
    pub(super) fn note_member(&mut self, name: &str, value: Value<'_>) {
        if matches!(name, "tools" | "functions") && value.is_truthy() {
            self.tools.digest.add_member(name.as_bytes(), value);
            self.tools.bytes += value.raw().len() as u64;
        } else if SETTINGS.contains(&name) {
            self.settings.add_member(name.as_bytes(), value);
        }
    }
}

impl Messages {
    /// The last piece is left out unless it is whole, since a longer prompt would have another there.
    pub(super) fn of_plain(prompt: &[u8]) -> Messages {
        let mut pieces = Messages { is_plain: true, ..Messages::default() };
        let mut start = 0;
        while let Some(piece) =
            prompt[start..].get(..MIN_PIECE_BYTES.max(start / PIECE_GROWTH_DIVISOR))
        {
            pieces.parts.push(Part { digest: Digest::of(piece), bytes: piece.len() as u64 });
            start += piece.len();
        }
        pieces.undigested_bytes = (prompt.len() - start) as u64;
        pieces
    }

    pub(super) fn add(&mut self, part: Part, kind: MessageKind) {
        let position = self.parts.len();
        match kind {
            MessageKind::System if position == self.system_count => self.system_count += 1,
            MessageKind::Question => {
                self.last_question = position;
                self.first_reasoning = None;
            }
            MessageKind::Answer { has_reasoning } => {
                self.has_answer = true;
                self.first_reasoning = self.first_reasoning.or(has_reasoning.then_some(position));
            }
            MessageKind::System | MessageKind::Other => {}
        }
        if position < MAX_MESSAGES {
            self.parts.push(part);
        } else {
            self.undigested_bytes += part.bytes;
        }
    }
}

impl Digest {
    pub(super) fn of(bytes: &[u8]) -> Digest {
        Digest(XxHash3_64::oneshot(bytes))
    }

    /// The digest of a list that has one more item. That of a list of one is its item's, and an empty item adds nothing.
    pub(super) fn followed_by(self, next: Digest) -> Digest {
        if self == Digest::default() || next == Digest::default() {
            return Digest(self.0 | next.0);
        }
        Digest::of(&(u128::from(self.0) << 64 | u128::from(next.0)).to_le_bytes())
    }

    /// Adds a member of an object. A sum is the same in any order.
    pub(super) fn add(&mut self, member: Digest) {
        self.0 = self.0.wrapping_add(member.0);
    }

    pub(super) fn add_named(&mut self, name: &[u8], value: Digest) {
        if value != Digest::default() {
            self.add(Digest::of(name).followed_by(value));
        }
    }

    pub(super) fn add_member(&mut self, name: &[u8], value: Value<'_>) {
        if !value.is_null() && name != b"cache_control" {
            self.add_named(name, Digest::of(value.raw()));
        }
    }
}
