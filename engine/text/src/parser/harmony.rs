//! gpt-oss's replies, which are a series of messages. Each has a header, which says whether it is
//! reasoning, a call or the answer.

use super::arguments::ArgumentsReader;
use super::json::Nesting;
use super::{OutputParser, Piece, State, take_before};
use crate::formats::MAX_NAME_BYTES;
use crate::formats::harmony::{CHANNEL, END, MESSAGE, RECIPIENT};

const MAX_HEADER_BYTES: usize = 2 * MAX_NAME_BYTES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    Analysis,
    /// What the model tells the user before a call.
    Commentary,
    Final,
}

impl OutputParser {
    pub(super) fn read_header(&mut self, pieces: &mut Vec<Piece>) -> Option<State> {
        let first = self.held.trim_start();
        let may_be_header =
            ["<|", "to="].iter().any(|start| first.starts_with(start) || start.starts_with(first));
        let head = &self.held[..self.held.floor_char_boundary(MAX_HEADER_BYTES)];
        let Some((header, _)) = head.split_once(MESSAGE).filter(|_| may_be_header) else {
            let is_text = !may_be_header || self.held.len() >= MAX_HEADER_BYTES;
            return is_text.then_some(State::Message(Channel::Commentary));
        };
        // The recipient comes before the channel or after it.
        let word_after = |mark| header.rsplit_once(mark)?.1.split(['<', ' ', '\n']).next();
        let tool = word_after(RECIPIENT).filter(|name| !name.is_empty() && !self.tools.is_empty());
        let state = match (tool, word_after(CHANNEL)) {
            (Some(name), _) => {
                pieces.push(Piece::Call(name.into()));
                State::Arguments(ArgumentsReader::Json(Nesting::default()))
            }
            (None, Some("analysis")) => State::Message(Channel::Analysis),
            (None, Some("final")) => State::Message(Channel::Final),
            (None, _) => State::Message(Channel::Commentary),
        };
        self.held.drain(..header.len() + MESSAGE.len());
        Some(state)
    }

    pub(super) fn read_message(
        &mut self,
        channel: Channel,
        pieces: &mut Vec<Piece>,
    ) -> Option<State> {
        // A grammar allows nothing after the answer, so there the tag is text.
        let end = Some(END).filter(|_| !(channel == Channel::Final && self.is_constrained));
        let (text, found) = take_before(&mut self.held, end.into_iter());
        pieces.push(if channel == Channel::Analysis {
            Piece::Reasoning(text)
        } else {
            Piece::Content(text)
        });
        self.held.drain(..found?.len());
        Some(State::Header)
    }
}
