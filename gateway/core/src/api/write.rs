//! JSON as text, put together from parts that are JSON already.

use std::fmt::{Display, Write};

use crate::wire::json::Value;

/// Quotes text that has its escapes.
pub(super) fn string(escaped: impl Display) -> String {
    format!("\"{escaped}\"")
}

/// A value as it was written.
pub(super) fn written(value: Value<'_>) -> String {
    String::from_utf8_lossy(value.raw()).into_owned()
}

pub(super) fn array(items: &[String]) -> String {
    format!("[{}]", items.join(","))
}

/// A tool's input, from its arguments with their escapes. It must be an object, and a model's own
/// arguments may be cut short, so text that is none is handed over inside one.
pub(super) fn input_object(arguments: &str) -> String {
    let is_json = |text: &str| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    match serde_json::from_str::<String>(&string(arguments)) {
        Ok(text) if text.trim().is_empty() => "{}".into(),
        Ok(text) if is_json(&text) && text.trim_start().starts_with('{') => text,
        _ => Object::default().text("invalid_json", arguments).to_string(),
    }
}

#[derive(Clone, Default)]
pub(super) struct Object(String);

impl Object {
    pub fn of_type(kind: &str) -> Object {
        Object::default().text("type", kind)
    }

    pub fn add(&mut self, name: &str, json: impl Display) {
        let separator = if self.0.is_empty() { "" } else { "," };
        let _ = write!(self.0, "{separator}\"{name}\":{json}");
    }

    pub fn add_some(&mut self, name: &str, json: Option<impl Display>) {
        for json in json.into_iter() {
            self.add(name, json);
        }
    }

    pub fn with(mut self, name: &str, json: impl Display) -> Object {
        self.add(name, json);
        self
    }

    pub fn with_some(mut self, name: &str, json: Option<impl Display>) -> Object {
        self.add_some(name, json);
        self
    }

    pub fn text(self, name: &str, escaped: impl Display) -> Object {
        self.with(name, format_args!("\"{escaped}\""))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

impl Display for Object {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{{{}}}", self.0)
    }
}
