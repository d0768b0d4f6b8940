//! Tells reasoning and tool calls from the rest of a reply, as its text comes.
//!
//! The pieces are the same wherever the text is cut: whatever may yet turn out to be a tag is held back.

mod arguments;
mod calls;
mod gemma;
mod harmony;
mod json;
mod xml;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use self::arguments::ArgumentsReader;
use self::json::ObjectCall;
use crate::detokenizer::partial_match_start;
use crate::formats::{CallBody, CallFormat, ReasoningTags};
use crate::grammar::Tool;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The start of a call of this tool.
    Call(String),
    /// More of the latest call's arguments, as JSON.
    Arguments(String),
}

#[derive(Clone)]
pub struct OutputParser {
    pub(crate) format: &'static CallFormat,
    /// For a model that reasons between tags.
    pub(crate) tags: Option<ReasoningTags>,
    /// The tools that the reply may call, by name. Each has its schema, if the format needs that to be read.
    tools: Arc<HashMap<String, Arc<Value>>>,
    /// Under a grammar, only what the grammar has checked counts as a call.
    is_constrained: bool,
    /// Whether a space that opens the reply is the tokeniser's, and no part of the text.
    pub(crate) drops_prefix_space: bool,
    state: State,
    /// What has come, and is not yet known to be one thing or another.
    held: String,
    is_past_opening: bool,
}

#[derive(Clone)]
enum State {
    MayReason,
    Reasoning {
        has_begun: bool,
    },
    /// After a tag, whose blank lines belong to it.
    AfterTag,
    Content,
    /// In a call that is a JSON object. `held` has it from its first character.
    Object(ObjectCall),
    /// In a call of another kind, before the end of the tool's name. `held` starts with the opening tag.
    Name,
    Arguments(ArgumentsReader),
    AfterCall,
    /// In the header of one of gpt-oss's messages.
    Header,
    /// In the text of such a message.
    Message(harmony::Channel),
}

impl OutputParser {
    /// The prompt may have opened or closed the reasoning itself.
    pub(crate) fn new(
        format: &'static CallFormat,
        tools: &[Tool],
        tags: Option<&ReasoningTags>,
        prompt: &str,
    ) -> OutputParser {
        let prompt = prompt.trim_end();
        let state = match tags {
            _ if format.body == CallBody::Harmony => State::Header,
            Some(tags) if prompt.ends_with(&*tags.open) => State::Reasoning { has_begun: false },
            Some(tags) if !prompt.ends_with(&*tags.close) => State::MayReason,
            _ => State::Content,
        };
        let schema = |tool: &Tool| {
            Arc::new(if format.body == CallBody::Xml {
                tool.parameters.clone()
            } else {
                Value::Null
            })
        };
        OutputParser {
            format,
            tags: tags.cloned(),
            tools: Arc::new(tools.iter().map(|tool| (tool.name.clone(), schema(tool))).collect()),
            is_constrained: false,
            drops_prefix_space: false,
            state,
            held: String::new(),
            is_past_opening: false,
        }
    }

    pub(crate) fn constrain(&mut self) {
        self.is_constrained = true;
    }

    pub(crate) fn may_reason(&self) -> bool {
        matches!(self.state, State::MayReason)
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning { .. } | State::Message(harmony::Channel::Analysis))
    }

    pub fn push(&mut self, mut text: &str, is_last: bool) -> Vec<Piece> {
        if !text.is_empty() && std::mem::take(&mut self.drops_prefix_space) {
            text = text.strip_prefix(' ').unwrap_or(text);
        }
        self.held += text;
        let mut pieces = Vec::new();
        while let Some(next) = self.advance(&mut pieces) {
            self.state = next;
        }
        if is_last {
            pieces.extend(self.finish());
        }
        pieces.retain(|piece| match piece {
            Piece::Reasoning(text) | Piece::Content(text) | Piece::Arguments(text) => {
                !text.is_empty()
            }
            Piece::Call(_) => true,
        });
        pieces
    }

    /// What was held back, unless it is only the rest of a call or of a header.
    fn finish(&mut self) -> Option<Piece> {
        let rest = std::mem::take(&mut self.held);
        match &self.state {
            _ if self.is_reasoning() => Some(Piece::Reasoning(rest.trim_end().into())),
            State::Object(call) if call.is_announced => None,
            State::Arguments(_) | State::AfterCall | State::Header => None,
            _ => Some(Piece::Content(rest)),
        }
    }

    /// Gives the next state, or `None` when it needs more text.
    fn advance(&mut self, pieces: &mut Vec<Piece>) -> Option<State> {
        match &mut self.state {
            State::MayReason => {
                let open = &*self.tags.as_ref()?.open;
                let first = self.held.trim_start();
                if let Some(rest) = first.strip_prefix(open) {
                    self.held = rest.into();
                    return Some(State::Reasoning { has_begun: false });
                }
                (!open.starts_with(first)).then_some(State::Content)
            }
            State::Reasoning { has_begun: false } => {
                skip_blanks(&mut self.held).then_some(State::Reasoning { has_begun: true })
            }
            State::Reasoning { has_begun: true } => self.read_reasoning(pieces),
            State::AfterTag => skip_blanks(&mut self.held).then_some(State::Content),
            State::Content => self.read_content(pieces),
            State::Object(call) => {
                let call = std::mem::take(call);
                self.read_object(call, pieces)
            }
            State::Name => self.read_name(pieces),
            State::Arguments(reader) => {
                let mut json = String::new();
                let is_complete = reader.read(&mut self.held, &mut json);
                pieces.push(Piece::Arguments(json));
                let next = if self.format.body == CallBody::Harmony {
                    State::Header
                } else {
                    State::AfterCall
                };
                is_complete.then_some(next)
            }
            State::AfterCall => self.read_after_call(),
            State::Header => self.read_header(pieces),
            &mut State::Message(channel) => self.read_message(channel, pieces),
        }
    }

    fn read_reasoning(&mut self, pieces: &mut Vec<Piece>) -> Option<State> {
        let tags = self.tags.as_ref()?;
        let calls = self.call_tags().filter(|_| tags.is_interleaved && !self.is_constrained);
        let (text, found) = take_before(&mut self.held, [&*tags.close].into_iter().chain(calls));
        pieces.push(Piece::Reasoning(text));
        if found? == tags.close {
            self.held.drain(..tags.close.len());
        }
        Some(State::AfterTag)
    }

    fn read_content(&mut self, pieces: &mut Vec<Piece>) -> Option<State> {
        if let Some(first) = self.untagged_call_start().filter(|_| !self.is_past_opening) {
            if self.held.trim_start().chars().next()? == first {
                return Some(State::Object(ObjectCall::untagged(0)));
            }
            self.is_past_opening = true;
        }
        // A constrained answer is JSON, in whose strings these tags are text.
        let tags = self.tags.as_ref().filter(|_| !self.is_constrained);
        let reasoning =
            tags.filter(|tags| tags.is_interleaved).map(|tags| [&*tags.open, &*tags.close]);
        let answer_tags = tags.map_or(&[][..], |tags| tags.answer_tags).iter().copied();
        let watched = self.call_tags().chain(reasoning.into_iter().flatten()).chain(answer_tags);
        let (text, found) = take_before(&mut self.held, watched);
        pieces.push(Piece::Content(text));
        let found = found?;
        if self.call_tags().any(|tag| tag == found) {
            return Some(self.start_of_call(found));
        }
        self.held.drain(..found.len());
        let opens_reasoning = tags.is_some_and(|tags| found == tags.open);
        Some(if opens_reasoning { State::Reasoning { has_begun: false } } else { State::AfterTag })
    }
}

/// Drops leading white space, and tells whether anything is left.
fn skip_blanks(held: &mut String) -> bool {
    held.drain(..held.len() - held.trim_start().len());
    !held.is_empty()
}

/// Takes the text that is certain to come before any of the tags, less the blanks next to it. If a
/// tag is there, gives it too, and `held` then starts with it.
fn take_before<'a>(
    held: &mut String,
    tags: impl Iterator<Item = &'a str> + Clone,
) -> (String, Option<&'a str>) {
    let found = tags.clone().filter_map(|tag| Some((held.find(tag)?, tag))).min();
    let end =
        found.map(|(at, _)| at).or_else(|| tags.map(|tag| partial_match_start(held, tag)).min());
    let text = end.map_or(&**held, |end| held[..end].trim_end()).to_owned();
    held.drain(..found.map_or(text.len(), |(at, _)| at));
    (text, found.map(|(_, tag)| tag))
}

#[cfg(test)]
pub(crate) mod tests;
