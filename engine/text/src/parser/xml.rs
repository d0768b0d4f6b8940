//! Qwen's XML arguments. Strings have no quotes there, so only the tool's schema tells `7` from `"7"`.

use std::sync::Arc;

use serde_json::Value;

use super::arguments::{literal, read_raw_string};
use super::skip_blanks;
use crate::formats::xml::{FUNCTION_END, PARAMETER, PARAMETER_END};
use crate::schema::{Types, resolved};
use crate::template::spaced_json;

#[derive(Clone)]
pub(super) struct XmlArguments {
    /// The tool's schema.
    parameters: Arc<Value>,
    count: usize,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    BetweenParameters,
    BeforeValue(Types),
    InString,
    /// In a value that may be something other than a string, which is read whole.
    InValue(Types),
}

impl XmlArguments {
    pub fn new(parameters: Arc<Value>) -> XmlArguments {
        XmlArguments { parameters, count: 0, place: Place::BetweenParameters }
    }

    pub fn read(&mut self, held: &mut String, json: &mut String) -> bool {
        loop {
            self.place = match self.place {
                Place::BetweenParameters => {
                    skip_blanks(held);
                    if let Some(rest) = held.strip_prefix(PARAMETER) {
                        let Some((name, rest)) = rest.split_once('>') else { return false };
                        *json += &format!(
                            "{}{}: ",
                            if self.count == 0 { "{" } else { ", " },
                            Value::from(name)
                        );
                        self.count += 1;
                        let root = &*self.parameters;
                        let types = Types::of(&resolved(root, root)["properties"][name], root);
                        *held = rest.into();
                        Place::BeforeValue(types)
                    } else if [PARAMETER, FUNCTION_END]
                        .iter()
                        .any(|tag| tag.len() > held.len() && tag.starts_with(&**held))
                    {
                        return false;
                    } else {
                        *held = held.strip_prefix(FUNCTION_END).unwrap_or(held).into();
                        *json += if self.count == 0 { "{}" } else { "}" };
                        return true;
                    }
                }
                Place::BeforeValue(_) if held.is_empty() => return false,
                Place::BeforeValue(types) => {
                    held.drain(..usize::from(held.starts_with('\n')));
                    if types == Types::STRING {
                        json.push('"');
                        Place::InString
                    } else {
                        Place::InValue(types)
                    }
                }
                Place::InString if read_raw_string(held, "\n", PARAMETER_END, json) => {
                    Place::BetweenParameters
                }
                Place::InString => return false,
                Place::InValue(types) => {
                    let Some((text, rest)) = held.split_once(PARAMETER_END) else { return false };
                    *json += &typed(text.strip_suffix('\n').unwrap_or(text), types);
                    *held = rest.into();
                    Place::BetweenParameters
                }
            };
        }
    }
}

/// The text as JSON: as a string, unless it reads as something else that the parameter may be.
fn typed(text: &str, types: Types) -> String {
    let is_meant = |value: &Value| {
        !types.overlaps(Types::STRING)
            || (!value.is_string() && types.overlaps(Types::of_value(value)))
    };
    match literal(text).filter(is_meant) {
        // A number keeps its digits, which may be more than a float holds.
        Some(Value::Number(_)) => text.trim().into(),
        Some(value) => spaced_json(&value),
        None => Value::from(text).to_string(),
    }
}
