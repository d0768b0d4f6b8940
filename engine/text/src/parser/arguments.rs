//! Turns a call's arguments into JSON as they come, whichever way the model writes them.

use serde_json::Value;

use super::gemma::GemmaArguments;
use super::json::Nesting;
use super::xml::XmlArguments;
use crate::detokenizer::partial_match_start;

#[derive(Clone)]
pub(super) enum ArgumentsReader {
    Json(Nesting),
    Xml(XmlArguments),
    Gemma(GemmaArguments),
}

impl ArgumentsReader {
    /// Moves what is certain from `held` to `json`, and tells whether the arguments are complete.
    pub fn read(&mut self, held: &mut String, json: &mut String) -> bool {
        match self {
            ArgumentsReader::Json(nesting) => nesting.read_object(held, json),
            ArgumentsReader::Xml(reader) => reader.read(held, json),
            ArgumentsReader::Gemma(reader) => reader.read(held, json),
        }
    }
}

/// Moves the inside of an unescaped string from `held` to `json`, and tells whether `end` has closed
/// it. `padding` just before `end` is no part of the string.
pub(super) fn read_raw_string(
    held: &mut String,
    padding: &str,
    end: &str,
    json: &mut String,
) -> bool {
    let found = held.find(end);
    let text = &held[..found.unwrap_or_else(|| partial_match_start(held, end))];
    let text = text.strip_suffix(padding).unwrap_or(text);
    let quoted = Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - if found.is_some() { 0 } else { 1 }];
    held.drain(..found.map_or(text.len(), |at| at + end.len()));
    found.is_some()
}

/// Reads an unquoted value as JSON, or as one of the constants of Python, in which templates write them.
pub(super) fn literal(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    }
}
