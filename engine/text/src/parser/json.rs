//! Calls and arguments that are written as JSON.

use serde_json::Value;

use super::{OutputParser, Piece, State, skip_blanks};
use crate::formats::CallBody;

/// A call that is an object with a name and arguments, as far as it has been read.
#[derive(Clone, Default)]
pub(super) struct ObjectCall {
    /// An object with no tag is a call only if it names a tool, since it may as well be the answer.
    is_tagged: bool,
    scanned: usize,
    /// Where its object starts.
    object: Option<usize>,
    nesting: Nesting,
    pub is_announced: bool,
    is_in_arguments: bool,
}

/// How deep a place in a JSON text is.
#[derive(Clone, Default)]
pub(super) struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl ObjectCall {
    /// `scanned` is the length of what is known to come before the object.
    pub fn tagged(scanned: usize) -> ObjectCall {
        ObjectCall { is_tagged: true, ..ObjectCall::untagged(scanned) }
    }

    pub fn untagged(scanned: usize) -> ObjectCall {
        ObjectCall { scanned, ..ObjectCall::default() }
    }
}

impl OutputParser {
    /// Arguments are passed on as they come, once the tool's name is known.
    pub(super) fn read_object(
        &mut self,
        mut call: ObjectCall,
        pieces: &mut Vec<Piece>,
    ) -> Option<State> {
        let mut arguments = String::new();
        while let Some(letter) = self.held[call.scanned..].chars().next() {
            let opens_list = letter == '[' && self.format.body == CallBody::List;
            if call.object.is_none() && letter == '{' {
                call.object = Some(call.scanned);
            } else if call.object.is_none() && !letter.is_whitespace() && !opens_list {
                // Mistral's tag starts as a list does, so what had no tag is read again.
                return self.give_up(if call.is_tagged { call.scanned } else { 0 }, pieces);
            }
            call.scanned += letter.len_utf8();
            let Some(start) = call.object else { continue };
            let depth_before = call.nesting.depth;
            let object = &self.held[start..call.scanned];
            call.nesting.follow(letter);
            if (depth_before, call.nesting.depth, letter) == (1, 2, '{')
                && !call.is_announced
                && let Some((name, Some(_))) =
                    self.name_and_arguments(&call, &format!("{object}}}}}"))
            {
                pieces.push(Piece::Call(name));
                call.is_announced = true;
                call.is_in_arguments = true;
            }
            if call.is_in_arguments {
                arguments.push(letter);
                call.is_in_arguments = call.nesting.depth > 1;
            }
            if call.nesting.depth == 0 {
                if !call.is_announced {
                    let Some((name, whole)) = self.name_and_arguments(&call, object) else {
                        return self.give_up(call.scanned, pieces);
                    };
                    pieces.push(Piece::Call(name));
                    arguments = whole.map_or("{}".into(), |arguments| {
                        arguments.as_str().map_or_else(|| arguments.to_string(), Into::into)
                    });
                }
                pieces.push(Piece::Arguments(arguments));
                self.held.drain(..call.scanned);
                return Some(State::AfterCall);
            }
        }
        pieces.push(Piece::Arguments(arguments));
        self.state = State::Object(call);
        None
    }

    fn name_and_arguments(&self, call: &ObjectCall, json: &str) -> Option<(String, Option<Value>)> {
        let object = serde_json::from_str::<Value>(json).ok()?;
        let name = object["name"]
            .as_str()
            .filter(|name| call.is_tagged || self.tools.contains_key(*name))?;
        Some((name.into(), object.get("arguments").or(object.get("parameters")).cloned()))
    }
}

impl Nesting {
    /// Moves one object from `held` to `json` as it comes, and tells whether it is complete. Anything
    /// else counts as an empty one.
    pub fn read_object(&mut self, held: &mut String, json: &mut String) -> bool {
        if self.depth == 0 {
            if !skip_blanks(held) {
                return false;
            } else if !held.starts_with('{') {
                *json += "{}";
                return true;
            }
        }
        let last = held.char_indices().find(|(_, letter)| {
            self.follow(*letter);
            self.depth == 0
        });
        json.extend(held.drain(..last.map_or(held.len(), |(at, _)| at + 1)));
        last.is_some()
    }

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
