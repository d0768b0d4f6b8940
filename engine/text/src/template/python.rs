//! Values written as Python writes them, since that is how models saw them in training.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};
use serde_json::Value as Json;

use crate::vocabulary::is_escape_mark;

/// A list or a map that prints as Python's do, also where MiniJinja prints it by itself, as for `~`.
#[derive(Debug)]
struct Collection(Value);

/// The options of `json.dumps`.
pub(super) struct JsonStyle<'a> {
    pub indent: Option<&'a str>,
    pub item_separator: &'a str,
    pub key_separator: &'a str,
    pub sort_keys: bool,
    pub ensure_ascii: bool,
}

pub(super) fn from_json(json: &Json) -> Value {
    match json {
        Json::Array(items) => list(items),
        Json::Object(members) => Value::from_object(Collection(
            members.iter().map(|(key, value)| (&**key, from_json(value))).collect(),
        )),
        scalar => Value::from_serialize(scalar),
    }
}

pub(super) fn list(items: &[Json]) -> Value {
    Value::from_object(Collection(items.iter().map(from_json).collect()))
}

/// `json.dumps`, with keys in their order, a space after commas and colons, and any letter as it is.
pub(crate) fn spaced_json(json: &Json) -> String {
    let style = JsonStyle {
        indent: None,
        item_separator: ", ",
        key_separator: ": ",
        sort_keys: false,
        ensure_ascii: false,
    };
    style.dumps(&from_json(json))
}

/// Python's `str`.
pub(super) fn str(value: &Value) -> Cow<'_, str> {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => "".into(),
        None => repr(value).into(),
    }
}

fn repr(value: &Value) -> String {
    let joined = |each: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(each).collect::<Vec<_>>().join(", ")
    };
    let member = |key| format!("{}: {}", repr(&key), repr(&item(value, &key)));
    match value.kind() {
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", joined(&|item| repr(&item))),
        ValueKind::Map => format!("{{{}}}", joined(&member)),
        ValueKind::Number if !value.is_integer() => {
            float(f64::try_from(value.clone()).unwrap_or(f64::NAN))
        }
        _ => value.to_string(),
    }
}

fn item(map: &Value, key: &Value) -> Value {
    map.get_item(key).unwrap_or_default()
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for letter in text.chars() {
        match letter {
            '\\' | '\n' | '\r' | '\t' => out.extend(letter.escape_default()),
            _ if letter == quote => out.extend(['\\', quote]),
            _ if letter == ' ' || !(letter.is_control() || letter.is_whitespace()) => {
                out.push(letter)
            }
            ..='\u{ff}' => _ = write!(out, "\\x{:02x}", u32::from(letter)),
            _ => _ = write!(out, "\\u{:04x}", u32::from(letter)),
        }
    }
    out.push(quote);
    out
}

/// Rust's `Debug` takes to an exponent at the same sizes as Python, which gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

impl JsonStyle<'_> {
    pub fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(&mut out, value, 0);
        out
    }

    fn write(&self, out: &mut String, value: &Value, depth: usize) {
        match value.kind() {
            ValueKind::String => self.write_text(out, value.as_str().unwrap_or_default()),
            ValueKind::Number => *out += &repr(value),
            ValueKind::Bool => *out += if value.is_true() { "true" } else { "false" },
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_collection(out, value, depth)
            }
            _ => *out += "null",
        }
    }

    fn write_collection(&self, out: &mut String, collection: &Value, depth: usize) {
        let is_map = collection.kind() == ValueKind::Map;
        let mut entries = collection.try_iter().into_iter().flatten().collect::<Vec<_>>();
        if is_map && self.sort_keys {
            entries.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (position, entry) in entries.iter().enumerate() {
            *out += if position > 0 { self.item_separator } else { "" };
            self.break_line(out, depth + 1);
            if is_map {
                self.write_text(out, &str(entry));
                *out += self.key_separator;
                self.write(out, &item(collection, entry), depth + 1);
            } else {
                self.write(out, entry, depth + 1);
            }
        }
        if !entries.is_empty() {
            self.break_line(out, depth);
        }
        out.push(if is_map { '}' } else { ']' });
    }

    fn break_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(indent, depth));
        }
    }

    fn write_text(&self, out: &mut String, text: &str) {
        for letter in Json::from(text).to_string().chars() {
            // The vocabulary's marks are taken out before the prompt is tokenised.
            if self.ensure_ascii && letter > '~' && !is_escape_mark(letter) {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    _ = write!(out, "\\u{unit:04x}");
                }
            } else {
                out.push(letter);
            }
        }
    }
}

impl Object for Collection {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.0.kind() == ValueKind::Map { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.as_object().map_or(Enumerator::Empty, |object| object.enumerate())
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&repr(&self.0))
    }
}
