//! The parser's states around a call: its start, the tool's name, and what follows it.

use super::arguments::ArgumentsReader;
use super::gemma::GemmaArguments;
use super::json::{Nesting, ObjectCall};
use super::xml::XmlArguments;
use super::{OutputParser, Piece, State};
use crate::formats::{CallBody, MAX_NAME_BYTES, is_plain_name, xml};

/// Room for a tool's name, and for what a format has around it.
const MAX_HEAD_BYTES: usize = 2 * MAX_NAME_BYTES;

impl OutputParser {
    /// The tags that start a call, if calls are looked for.
    pub(super) fn call_tags<'a>(&self) -> impl Iterator<Item = &'a str> + Clone + use<'a> {
        let has_tools = !self.tools.is_empty();
        self.format.opening_tags().filter(move |_| has_tools)
    }

    /// The first character of a call that opens the reply with no tag. Models that write lists often
    /// leave their tag out.
    pub(super) fn untagged_call_start(&self) -> Option<char> {
        match self.format.body {
            _ if self.tools.is_empty() => None,
            CallBody::Object { .. } if self.format.open.is_empty() => Some('{'),
            CallBody::List if !self.is_constrained => Some('['),
            _ => None,
        }
    }

    /// The state in which `held` starts with the opening tag.
    pub(super) fn start_of_call(&self, tag: &str) -> State {
        match self.format.body {
            CallBody::Object { .. } | CallBody::List => {
                State::Object(ObjectCall::tagged(tag.len()))
            }
            _ => State::Name,
        }
    }

    pub(super) fn read_name(&mut self, pieces: &mut Vec<Piece>) -> Option<State> {
        let (prefix, terminator) = match self.format.body {
            CallBody::Xml => (xml::FUNCTION, '>'),
            CallBody::Gemma => ("call:", '{'),
            _ => ("", '{'),
        };
        let open = self.format.open.len();
        let head = &self.held[open..self.held.floor_char_boundary(MAX_HEAD_BYTES)];
        let Some(end) = head.find(terminator) else {
            return if self.held.len() < MAX_HEAD_BYTES {
                None
            } else {
                self.give_up(open, pieces)
            };
        };
        // After Mistral's name come `[CALL_ID]` and `[ARGS]`.
        let name =
            head[..end].trim_start().strip_prefix(prefix).and_then(|rest| rest.split('[').next());
        let Some(name) = name.map(str::trim).filter(|name| is_plain_name(name)) else {
            return self.give_up(open, pieces);
        };
        pieces.push(Piece::Call(name.into()));
        let (reader, start) = match self.format.body {
            CallBody::Xml => {
                let parameters = self.tools.get(name).cloned().unwrap_or_default();
                (ArgumentsReader::Xml(XmlArguments::new(parameters)), end + 1)
            }
            CallBody::Gemma => (ArgumentsReader::Gemma(GemmaArguments::default()), end),
            _ => (ArgumentsReader::Json(Nesting::default()), end),
        };
        self.held.drain(..open + start);
        Some(State::Arguments(reader))
    }

    /// Passes over the closing tag, and whatever is between the objects of a list.
    pub(super) fn read_after_call(&mut self) -> Option<State> {
        self.is_past_opening = true;
        let is_list = self.format.body == CallBody::List;
        let has_more = is_list || self.format.open.is_empty();
        let is_filler =
            |letter: char| letter.is_whitespace() || (has_more && ";,]".contains(letter));
        let start = self.held.find(|letter| !is_filler(letter))?;
        let (rest, close) = (&self.held[start..], self.format.close);
        if has_more && rest.starts_with('{') {
            let call =
                if is_list { ObjectCall::tagged(start) } else { ObjectCall::untagged(start) };
            Some(State::Object(call))
        } else if !close.is_empty() && rest.starts_with(close) {
            self.held.drain(..start + close.len());
            Some(State::AfterCall)
        } else if close.starts_with(rest) {
            None
        } else {
            self.held.drain(..start);
            Some(State::Content)
        }
    }

    /// What looked like the start of a call is text after all.
    pub(super) fn give_up(&mut self, length: usize, pieces: &mut Vec<Piece>) -> Option<State> {
        self.is_past_opening = true;
        pieces.push(Piece::Content(self.held.drain(..length).collect()));
        Some(State::Content)
    }
}
