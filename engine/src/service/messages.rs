//! A chat's messages, as templates expect them.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::error::{Refusal, Result};

/// Clients send back all that a reply had, so fields that are not known here are let be.
#[derive(Deserialize)]
pub(super) struct Message {
    role: Role,
    #[serde(default)]
    content: Value,
    name: Option<String>,
    tool_calls: Option<Vec<Call>>,
    tool_call_id: Option<String>,
    function_call: Option<IgnoredAny>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
}

#[derive(Clone, Copy, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
struct Call {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Value,
}

impl Message {
    /// The message's content becomes one text, and the arguments of its calls become objects.
    pub fn for_template(self, position: usize) -> Result<Value> {
        if self.function_call.is_some() {
            return Err(Refusal::unsupported(
                &format!("messages[{position}].function_call"),
                "is not implemented; use 'tool_calls'",
            ));
        }
        let place = format!("messages[{position}].content");
        let text_of =
            |part: &Value| match part["type"].as_str().map(|kind| (kind, part[kind].as_str())) {
                Some(("text" | "refusal", Some(text))) => Ok(text.to_owned()),
                _ => Err(Refusal::unsupported(
                    &place,
                    format_args!(
                        "has a part of type {}, and this engine reads only text",
                        part["type"]
                    ),
                )),
            };
        let content = match self.content {
            Value::Null => String::new(),
            Value::String(text) => text,
            Value::Array(parts) => {
                parts.iter().map(text_of).collect::<Result<Vec<_>>>()?.join("\n")
            }
            _ => return Err(Refusal::invalid(&place, "must be a string or a list of parts")),
        };
        let call = |Call { id, function: Function { name, arguments } }| {
            // A model's own arguments may be cut short, and the conversation must still go on.
            let parsed = arguments.as_str().and_then(|json| serde_json::from_str(json).ok());
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": parsed.unwrap_or(arguments)}})
        };
        let calls = self.tool_calls.filter(|calls| !calls.is_empty());
        let reasoning = self.reasoning_content.or(self.reasoning).map(Value::from);
        let given = [
            ("name", self.name.map(Value::from)),
            ("tool_calls", calls.map(|calls| calls.into_iter().map(call).collect())),
            ("tool_call_id", self.tool_call_id.map(Value::from)),
            // Transformers gives a template the reasoning under both names.
            ("reasoning_content", reasoning.clone()),
            ("thinking", reasoning),
        ];
        let mut message = json!({"role": <&str>::from(self.role), "content": content});
        for (name, value) in given.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            message[name] = value;
        }
        Ok(message)
    }
}
