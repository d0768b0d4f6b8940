//! Tells reasoning and tool calls from the rest of a reply, as its text comes.

use serde_json::Value;

use super::detokenizer::partial_match_start;

pub(super) const THINK: [&str; 2] = ["<think>", "</think>"];
pub(super) const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStyle {
    /// `{"name", "arguments"}` between tags, anywhere in the reply.
    Tagged,
    /// Objects with a name and arguments as the reply itself, with a semicolon or a comma between them.
    Bare { arguments_key: &'static str },
}

/// What a model writes before and after its reasoning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReasoningTags {
    pub open: String,
    pub close: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The start of a call of this tool.
    Call(String),
    /// More of the latest call's arguments.
    Arguments(String),
}

#[derive(Clone)]
pub struct OutputParser {
    /// With the tools' names.
    calls: Option<(CallStyle, Vec<String>)>,
    pub tags: ReasoningTags,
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
    Between,
    /// After a bare call, where another may follow.
    AfterBareCall,
    Content,
    Call(Call),
}

/// `held` has it from its first character.
#[derive(Clone, Default)]
struct Call {
    scanned: usize,
    /// Where its object starts.
    object: Option<usize>,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    is_announced: bool,
    is_in_arguments: bool,
}

impl ReasoningTags {
    pub fn think() -> ReasoningTags {
        let [open, close] = THINK.map(String::from);
        ReasoningTags { open, close }
    }
}

impl OutputParser {
    /// `tags` are given for a model that reasons. The prompt may have opened or closed the reasoning itself.
    pub fn new(
        calls: Option<(CallStyle, Vec<String>)>,
        tags: Option<&ReasoningTags>,
        prompt: &str,
    ) -> OutputParser {
        let prompt = prompt.trim_end();
        let state = match tags {
            Some(tags) if prompt.ends_with(&tags.open) => State::Reasoning { has_begun: false },
            Some(tags) if !prompt.ends_with(&tags.close) => State::MayReason,
            _ => State::Content,
        };
        let tags = tags.cloned().unwrap_or_default();
        OutputParser { calls, tags, state, held: String::new(), is_past_opening: false }
    }

    pub fn may_reason(&self) -> bool {
        matches!(self.state, State::MayReason)
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning { .. })
    }

    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        self.held += text;
        let mut pieces = Vec::new();
        while let Some(next) = self.advance(&mut pieces) {
            self.state = next;
        }
        if is_last {
            let rest = std::mem::take(&mut self.held);
            match &self.state {
                State::Reasoning { .. } => pieces.push(Piece::Reasoning(rest.trim_end().into())),
                State::Call(Call { is_announced: true, .. }) => {}
                State::Between if CALL[1].starts_with(&rest) => {}
                State::AfterBareCall => {}
                _ => pieces.push(Piece::Content(rest)),
            }
        }
        pieces.retain(|piece| !matches!(piece, Piece::Reasoning(text) | Piece::Content(text) | Piece::Arguments(text) if text.is_empty()));
        pieces
    }

    /// Gives the next state, or `None` when it needs more text.
    fn advance(&mut self, pieces: &mut Vec<Piece>) -> Option<State> {
        let first = self.held.trim_start();
        let blank = self.held.len() - first.len();
        match self.state {
            State::MayReason if first.starts_with(&self.tags.open) => {
                self.held.drain(..blank + self.tags.open.len());
                Some(State::Reasoning { has_begun: false })
            }
            State::MayReason => (!self.tags.open.starts_with(first)).then_some(State::Content),
            State::Reasoning { has_begun: false } => {
                self.held.drain(..blank);
                (!self.held.is_empty()).then_some(State::Reasoning { has_begun: true })
            }
            State::Reasoning { has_begun: true } => {
                let (text, is_found) = take_before(&mut self.held, &self.tags.close);
                pieces.push(Piece::Reasoning(text));
                is_found.then(|| self.held.drain(..self.tags.close.len())).map(|_| State::Between)
            }
            State::Between => {
                self.held.drain(..blank);
                if self.held.starts_with(CALL[1]) {
                    self.held.drain(..CALL[1].len());
                    return Some(State::Between);
                }
                (!CALL[1].starts_with(&self.held)).then_some(State::Content)
            }
            State::AfterBareCall => {
                let is_separator = |letter: char| letter.is_whitespace() || ";,".contains(letter);
                let separator = self.held.find(|letter| !is_separator(letter))?;
                if self.held[separator..].starts_with('{') {
                    return Some(State::Call(Call { scanned: separator, ..Call::default() }));
                }
                self.held.drain(..separator);
                Some(State::Content)
            }
            State::Content if self.is_bare() && !self.is_past_opening && first.is_empty() => None,
            State::Content if self.is_bare() && !self.is_past_opening && first.starts_with('{') => {
                Some(State::Call(Call::default()))
            }
            State::Content if self.calls.is_some() && !self.is_bare() => {
                let (text, is_found) = take_before(&mut self.held, CALL[0]);
                pieces.push(Piece::Content(text));
                is_found.then(|| State::Call(Call { scanned: CALL[0].len(), ..Call::default() }))
            }
            State::Content => {
                self.is_past_opening = true;
                pieces.push(Piece::Content(std::mem::take(&mut self.held)));
                None
            }
            State::Call(ref call) => self.scan(call.clone(), pieces),
        }
    }

    fn is_bare(&self) -> bool {
        matches!(self.calls, Some((CallStyle::Bare { .. }, _)))
    }

    /// Arguments are passed on as they come, once the tool's name is known.
    fn scan(&mut self, mut call: Call, pieces: &mut Vec<Piece>) -> Option<State> {
        let mut arguments = String::new();
        while let Some(letter) = self.held[call.scanned..].chars().next() {
            if call.object.is_none() && letter == '{' {
                call.object = Some(call.scanned);
            } else if call.object.is_none() && !letter.is_whitespace() {
                return self.give_up(call.scanned, pieces);
            }
            call.scanned += letter.len_utf8();
            let Some(start) = call.object else { continue };
            let depth_before = call.depth;
            let object = &self.held[start..call.scanned];
            call.follow(letter);
            if (depth_before, call.depth, letter) == (1, 2, '{')
                && !call.is_announced
                && let Some((name, Some(_))) = self.read_call(&format!("{object}}}}}"))
            {
                pieces.push(Piece::Call(name));
                call.is_announced = true;
                call.is_in_arguments = true;
            }
            if call.is_in_arguments {
                arguments.push(letter);
                call.is_in_arguments = call.depth > 1;
            }
            if call.depth == 0 {
                if !call.is_announced {
                    let Some((name, whole)) = self.read_call(object) else {
                        return self.give_up(call.scanned, pieces);
                    };
                    pieces.push(Piece::Call(name));
                    arguments = whole.map_or("{}".into(), |arguments| {
                        arguments.as_str().map_or_else(|| arguments.to_string(), Into::into)
                    });
                }
                pieces.push(Piece::Arguments(arguments));
                self.held.drain(..call.scanned);
                self.is_past_opening = true;
                return Some(if self.is_bare() { State::AfterBareCall } else { State::Between });
            }
        }
        pieces.push(Piece::Arguments(arguments));
        self.state = State::Call(call);
        None
    }

    /// What looked like a call is text after all.
    fn give_up(&mut self, length: usize, pieces: &mut Vec<Piece>) -> Option<State> {
        self.is_past_opening = true;
        pieces.push(Piece::Content(self.held.drain(..length).collect()));
        Some(State::Content)
    }

    /// A bare object is a call only if it names a tool, since it may as well be the answer.
    fn read_call(&self, json: &str) -> Option<(String, Option<Value>)> {
        let (style, names) = self.calls.as_ref()?;
        let call = serde_json::from_str::<Value>(json).ok()?;
        let name = call["name"]
            .as_str()
            .map(str::to_owned)
            .filter(|name| *style == CallStyle::Tagged || names.contains(name))?;
        Some((name, call.get("arguments").or(call.get("parameters")).cloned()))
    }
}

/// Takes the text that is certain to come before a tag, less the blanks next to it. If the tag is
/// there, `held` then starts with it.
fn take_before(held: &mut String, tag: &str) -> (String, bool) {
    let found = held.find(tag);
    let end = found.unwrap_or_else(|| partial_match_start(held, tag));
    let text = held[..end].trim_end().to_owned();
    held.drain(..found.unwrap_or(text.len()));
    (text, found.is_some())
}

impl Call {
    fn follow(&mut self, letter: char) {
        match letter {
            _ if self.is_escaped => self.is_escaped = false,
            '\\' if self.is_in_string => self.is_escaped = true,
            '"' => self.is_in_string = !self.is_in_string,
            '{' | '[' if !self.is_in_string => self.depth += 1,
            '}' | ']' if !self.is_in_string => self.depth -= 1,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
