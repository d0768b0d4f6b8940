//! Rewrites the parts of a chat that a template would drop into parts that it renders.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::spaced_json;
use crate::formats::{CallFormat, HERMES, ReasoningTags};

/// Where a template looks for the tools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ToolPlacement {
    /// In the variable `tools`, as nearly all do.
    Usual,
    /// In the variable `xml_tools`, as SmolLM3's first template does.
    XmlTools,
    /// As JSON text in the system message's field `tools`, as Phi-4-mini does.
    SystemMessage,
}

impl ToolPlacement {
    pub const ALL: [ToolPlacement; 3] =
        [ToolPlacement::Usual, ToolPlacement::XmlTools, ToolPlacement::SystemMessage];

    /// Puts the tools in their place, and gives what is left for the variable `tools`.
    pub fn place<'a>(
        self,
        tools: &'a [Value],
        messages: &mut Vec<Value>,
        variables: &mut Map<String, Value>,
    ) -> &'a [Value] {
        let functions = || tools.iter().map(|tool| tool["function"].clone()).collect::<Value>();
        match self {
            _ if tools.is_empty() => {}
            ToolPlacement::Usual => return tools,
            ToolPlacement::XmlTools => drop(variables.insert("xml_tools".into(), functions())),
            ToolPlacement::SystemMessage => {
                system_message(messages)["tools"] = spaced_json(&functions()).into()
            }
        }
        &[]
    }
}

/// Joins the system messages that open a chat, and makes the user's of any later ones.
pub(super) fn keep_one_system_message(messages: &mut Vec<Value>) {
    let leading = messages.iter().take_while(|message| message["role"] == "system").count();
    for further in messages.drain(leading.min(1)..leading).collect::<Vec<_>>() {
        append_text(&mut messages[0], further["content"].as_str().unwrap_or_default());
    }
    for message in messages.iter_mut().skip(1).filter(|message| message["role"] == "system") {
        message["role"] = "user".into();
    }
}

pub(super) fn inline_reasoning(messages: &mut [Value], tags: &ReasoningTags) {
    for message in messages.iter_mut().filter(|message| message["role"] == "assistant") {
        if let Some(reasoning) =
            message["reasoning_content"].as_str().filter(|text| !text.is_empty())
        {
            let text = message["content"].as_str().unwrap_or_default();
            message["content"] = format!("{}{reasoning}{}{text}", tags.open, tags.close).into();
        }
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
pub(super) fn inline_calls(messages: &mut [Value], format: &CallFormat) {
    for message in messages {
        let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
        let Some(Value::Array(calls)) = calls else { continue };
        let text = message["content"].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let calls = format.write(calls.iter().map(|call| &call["function"]));
        message["content"] = text.into_iter().chain([calls]).collect::<Vec<_>>().join("\n").into();
    }
}

/// For a template that takes no notice of tools: writes them, their calls and their results as text.
pub(super) fn inline_tool_messages(messages: &mut Vec<Value>, tools: &[Value]) {
    inline_calls(messages, &HERMES);
    for message in messages.iter_mut().filter(|message| message["role"] == "tool") {
        let result = message["content"].as_str().unwrap_or_default();
        *message = json!({"role": "user", "content": format!("<tool_response>\n{result}\n</tool_response>")});
    }
    if tools.is_empty() {
        return;
    }
    let instructions = format!(
        "You can use these tools:\n{}\n\nTo use one, reply with:\n<tool_call>\n{{\"name\": NAME, \"arguments\": OBJECT}}\n</tool_call>\n\
         Its result will follow in <tool_response> tags.",
        tools.iter().map(|tool| spaced_json(&tool["function"])).collect::<Vec<_>>().join("\n")
    );
    append_text(system_message(messages), &instructions);
}

/// Adds a paragraph to a message.
pub(super) fn append_text(message: &mut Value, text: &str) {
    match &mut message["content"] {
        Value::String(content) if !content.is_empty() => content.extend(["\n\n", text]),
        content => *content = text.into(),
    }
}

/// The first message, after adding an empty system message if the chat has none.
fn system_message(messages: &mut Vec<Value>) -> &mut Value {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    &mut messages[0]
}
