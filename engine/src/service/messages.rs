//! A chat's messages, as templates expect them.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::error::{Refusal, Result};
use crate::text::spaced_json;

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

/// For a template that takes one call a turn: gives each call a turn of its own, followed by its result.
pub(super) fn split_parallel_calls(messages: Vec<Value>) -> Vec<Value> {
    let mut split = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = match message.get_mut("tool_calls") {
            Some(Value::Array(calls)) if calls.len() > 1 => std::mem::take(calls),
            _ => {
                split.push(message);
                continue;
            }
        };
        let mut turns = calls.iter().map(|_| Vec::new()).collect::<Vec<_>>();
        let id = |id: &Value| id.as_str().map(str::to_owned);
        let by_id: HashMap<_, _> = calls
            .iter()
            .enumerate()
            .filter_map(|(at, call)| Some((id(&call["id"])?, at)))
            .collect();
        let results = std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool"));
        for (position, result) in results.enumerate() {
            // Where ids are missing or repeated, the results are in the order of the calls.
            let named = id(&result["tool_call_id"]).and_then(|id| by_id.get(&id).copied());
            let call = named.filter(|_| by_id.len() == calls.len());
            turns[call.unwrap_or(position.min(calls.len() - 1))].push(result);
        }
        for (call, results) in calls.into_iter().zip(turns) {
            message["tool_calls"] = json!([call]);
            let without_text = json!({"role": message["role"], "content": ""});
            split.push(std::mem::replace(&mut message, without_text));
            split.extend(results);
        }
    }
    split
}

/// For a template that drops calls: writes them into their messages' text.
pub(super) fn inline_calls(messages: &mut [Value]) {
    for message in messages {
        let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
        let Some(Value::Array(calls)) = calls else { continue };
        let text = message["content"].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let calls = calls
            .iter()
            .map(|call| format!("<tool_call>\n{}\n</tool_call>", spaced_json(&call["function"])));
        message["content"] = text.into_iter().chain(calls).collect::<Vec<_>>().join("\n").into();
    }
}

/// For a template that takes no notice of tools: writes them, their calls and their results as text.
pub(super) fn inline_tool_messages(messages: &mut Vec<Value>, tools: &[Value]) {
    inline_calls(messages);
    for message in messages.iter_mut().filter(|message| message["role"] == "tool") {
        let result = message["content"].as_str().unwrap_or_default();
        *message = json!({"role": "user", "content": format!("<tool_response>\n{result}\n</tool_response>")});
    }
    if tools.is_empty() {
        return;
    }
    let mut instructions = format!(
        "You can use these tools:\n{}\n\nTo use one, reply with:\n<tool_call>\n{{\"name\": NAME, \"arguments\": OBJECT}}\n</tool_call>\n\
         Its result will follow in <tool_response> tags.",
        tools.iter().map(|tool| spaced_json(&tool["function"])).collect::<Vec<_>>().join("\n")
    );
    if messages.first().is_some_and(|first| first["role"] == "system") {
        instructions = format!(
            "{}\n\n{instructions}",
            messages.remove(0)["content"].as_str().unwrap_or_default()
        );
    }
    messages.insert(0, json!({"role": "system", "content": instructions}));
}
