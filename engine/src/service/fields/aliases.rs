//! llama.cpp's and Ollama's names for fields that the engine has.

use serde_json::{Map, Value, json};

use super::Fields;
use crate::service::error::{Refusal, Result};

/// What of Ollama's `options` may stand for a field. A gateway does not look in there, so nothing that
/// multiplies the work may.
const OLLAMA_OPTIONS: [&str; 10] = [
    "num_predict",
    "seed",
    "stop",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
];

impl Fields {
    /// Gives each field that has another engine's name its own.
    pub fn resolve_aliases(&mut self) -> Result<()> {
        let options: Map<String, Value> = self.take("options")?.unwrap_or_default();
        for (name, value) in options.into_iter().filter(|(_, value)| !value.is_null()) {
            let is_known = OLLAMA_OPTIONS.contains(&&*name)
                || name == "repeat_last_n"
                || super::hints::is_hint(&name, &value);
            let place = format!("options.{name}");
            if !is_known {
                return Err(Refusal::unsupported(&place, "is not implemented by this engine"));
            }
            self.set(&name, value, &place)?;
        }
        self.rename("repeat_penalty", "repetition_penalty", Some)?;
        self.rename("n_cmpl", "n", Some)?;
        let with_schema =
            |schema| json!({"type": "json_schema", "json_schema": {"schema": schema}});
        self.rename("json_schema", "response_format", |schema| Some(with_schema(schema)))?;
        self.rename("format", "response_format", |format| match format.as_str() {
            Some("") => None,
            Some("json") => Some(json!({"type": "json_object"})),
            _ => Some(with_schema(format)),
        })
    }

    /// Moves a field, unless `convert` finds that it asks for nothing.
    fn rename(
        &mut self,
        alias: &str,
        name: &str,
        convert: impl Fn(Value) -> Option<Value>,
    ) -> Result<()> {
        match self.0.shift_remove(alias).and_then(convert) {
            Some(value) => self.set(name, value, alias),
            None => Ok(()),
        }
    }

    /// Clients that serve several engines send a value under both names.
    fn set(&mut self, name: &str, value: Value, alias: &str) -> Result<()> {
        let given = self.0.entry(name).or_insert(value.clone());
        if !super::is_same(given, &value) {
            return Err(Refusal::invalid(
                alias,
                format_args!("differs from '{name}', which means the same"),
            ));
        }
        Ok(())
    }
}
