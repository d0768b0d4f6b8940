//! A grammar in llguidance's Lark syntax, while it is being written.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::MAX_GRAMMAR_BYTES;

/// How closely a tool that is not strict is held to its schema. Each is tried if the one before fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strictness {
    Exact,
    BestEffort,
    AnyObject,
}

#[derive(Default)]
pub(super) struct Rules {
    text: String,
    count: usize,
    /// The name of each body, so that one that is needed twice is defined once.
    names: HashMap<String, String>,
    /// The bytes of every body that was asked for, which bounds the work on a schema that multiplies.
    spent: usize,
}

pub(super) type Result<T> = std::result::Result<T, String>;

impl Rules {
    /// Gives the name of a rule with this body.
    pub fn rule(&mut self, body: String) -> Result<String> {
        self.named("rule", body)
    }

    /// Gives the name of a terminal, which is matched as one piece and may use `&` and `~`.
    pub fn terminal(&mut self, body: String) -> Result<String> {
        self.named("TERMINAL", body)
    }

    /// Any text, up to and with the first of the `ends`.
    pub fn text_through<'a>(&mut self, ends: impl IntoIterator<Item = &'a str>) -> Result<String> {
        let ends = ends.into_iter().map(literal).collect::<Vec<_>>().join(" | ");
        let name = self.new_name("through");
        self.define(&format!("{name}[lazy]"), &format!("{ANY_TEXT} ({ends})"))?;
        Ok(name)
    }

    /// JSON by llguidance's own reading of the schema. White space is fixed, since a small model that
    /// may write any amount of it often does.
    pub fn json(&mut self, mut schema: Value, strictness: Strictness) -> Result<String> {
        let is_lenient = strictness != Strictness::Exact;
        let options = json!({
            "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
            "lenient": is_lenient, "coerce_one_of": is_lenient,
        });
        schema.as_object_mut().ok_or("it allows nothing")?.insert("x-guidance".into(), options);
        self.rule(format!("%json {schema}"))
    }

    /// A name for a rule that is defined later, since it may refer to itself.
    pub fn new_name(&mut self, kind: &str) -> String {
        self.count += 1;
        format!("{kind}_{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) -> Result<()> {
        self.text.extend([name, ": ", body, "\n"]);
        if self.text.len() > MAX_GRAMMAR_BYTES { Err(too_large()) } else { Ok(()) }
    }

    /// Counts work that may add no rule.
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes;
        if self.spent > 16 * MAX_GRAMMAR_BYTES { Err(too_large()) } else { Ok(()) }
    }

    pub fn into_lark(mut self, start: &str) -> Result<String> {
        self.define("start", start)?;
        Ok(self.text)
    }

    fn named(&mut self, kind: &str, body: String) -> Result<String> {
        self.spend(body.len())?;
        let key = format!("{kind} {body}");
        if let Some(name) = self.names.get(&key) {
            return Ok(name.clone());
        }
        let name = self.new_name(kind);
        self.define(&name, &body)?;
        self.names.insert(key, name.clone());
        Ok(name)
    }
}

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// Lark's strings are JSON's. An empty text needs none.
pub(super) fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

/// In a schema, `\d` and `\w` are ASCII's.
pub(super) fn regex(expression: &str) -> String {
    format!("/(?:{})/", llguidance::regex_to_lark(expression, "dw"))
}

fn too_large() -> String {
    format!("its grammar has more than {MAX_GRAMMAR_BYTES} bytes")
}
