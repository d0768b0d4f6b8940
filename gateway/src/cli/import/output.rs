//! What an import gives: TOML, and notes for the operator.

use std::collections::HashSet;
use std::fmt;

use serde_json::Value;

/// Top-level tables in the order in which they were added, each with its keys in order and its values inline.
#[derive(Default)]
pub(super) struct TomlFile(Vec<(&'static str, Value)>);

#[derive(Default)]
pub(super) struct Notes {
    upstreams: Vec<String>,
    to_do: Vec<String>,
    changed: Vec<String>,
    left_out: Vec<String>,
}

impl TomlFile {
    /// `heading` is such as `[routing]` or `[[keys]]`, or empty for the top of the file. Nulls are left out.
    pub fn add(&mut self, heading: &'static str, table: Value) {
        let table = without_nulls(table);
        if table.as_object().is_some_and(|members| !members.is_empty()) {
            self.0.push((heading, table));
        }
    }
}

impl fmt::Display for TomlFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "# Written by `tacho import litellm`.")?;
        for (heading, table) in &self.0 {
            writeln!(formatter, "{}{heading}", if heading.is_empty() { "" } else { "\n" })?;
            for (key, value) in table.as_object().into_iter().flatten() {
                if let Ok(value) = toml::Value::try_from(value) {
                    writeln!(formatter, "{key} = {value}")?;
                }
            }
        }
        Ok(())
    }
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(members) => members
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

impl Notes {
    /// An address may come from a variable or a default, so each is shown.
    pub fn upstream(&mut self, line: String) {
        self.upstreams.push(line);
    }

    pub fn ask(&mut self, line: impl Into<String>) {
        self.to_do.push(line.into());
    }

    pub fn changed(&mut self, line: impl Into<String>) {
        self.changed.push(line.into());
    }

    pub fn left_out(&mut self, line: impl Into<String>) {
        self.left_out.push(line.into());
    }

    /// Lists the settings of `table` that have values, by name alone, since a value may be a secret.
    pub fn left_out_of(&mut self, owner: &str, table: &Value) {
        let members = table.as_object().into_iter().flatten();
        let names: Vec<&str> =
            members.filter(|(_, value)| is_set(value)).map(|(name, _)| &**name).collect();
        if !names.is_empty() {
            self.left_out(format!("{owner}: {}", names.join(", ")));
        }
    }

    pub fn sections(&self) -> impl Iterator<Item = (&'static str, Vec<&String>)> {
        let all = [
            ("Prompts will go to:", &self.upstreams),
            ("To do:", &self.to_do),
            ("Carried over with a change:", &self.changed),
            ("Not carried over:", &self.left_out),
        ];
        all.into_iter().filter(|(_, lines)| !lines.is_empty()).map(|(heading, lines)| {
            let mut seen = HashSet::new();
            (heading, lines.iter().filter(|line| seen.insert(*line)).collect())
        })
    }
}

/// LiteLLM writes "not set" as null, or as something empty.
pub(super) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty() && text != "{}",
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
        Value::Bool(_) | Value::Number(_) => true,
    }
}
