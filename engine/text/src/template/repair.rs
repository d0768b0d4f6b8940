//! A second try for a chat that a template has refused. OpenAI's API allows all of these, and some
//! templates do not.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::Chat;
use super::history::append_text;
use crate::formats::mistral::ID_LENGTH;

pub(super) fn repair(chat: &mut Chat) {
    for function in
        chat.tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut())
    {
        function.retain(|_, value| !value.is_null());
        function.entry("description").or_insert("".into());
        function.entry("parameters").or_insert(json!({"type": "object", "properties": {}}));
    }
    repair_calls(&mut chat.messages);
    // Gemma and Mistral demand that the user and the assistant take turns.
    chat.messages.dedup_by(|later, earlier| {
        let is_same_turn = later["role"] == earlier["role"]
            && later["role"] != "tool"
            && earlier.get("tool_calls").is_none();
        if is_same_turn {
            append_text(earlier, later["content"].as_str().unwrap_or_default());
            if let Some(calls) = later.get_mut("tool_calls") {
                earlier["tool_calls"] = calls.take();
            }
        }
        is_same_turn
    });
}

fn repair_calls(messages: &mut [Value]) {
    // A result with no id belongs to the next call that has had no result.
    let mut unanswered = VecDeque::new();
    for (turn, message) in messages.iter_mut().enumerate() {
        if message["role"] == "tool" {
            let next = unanswered.pop_front();
            message["tool_call_id"] =
                json!(message["tool_call_id"].as_str().map(short_id).or(next));
        }
        let Some(Value::Array(calls)) = message.get_mut("tool_calls") else { continue };
        unanswered.clear();
        for (position, call) in calls.iter_mut().enumerate() {
            let id = short_id(call["id"].as_str().unwrap_or(&format!("{turn} {position}")));
            call["id"] = id.clone().into();
            unanswered.push_back(id);
            // A model's own arguments may have been cut short.
            if !call["function"]["arguments"].is_object() {
                call["function"]["arguments"] = json!({});
            }
        }
        // gpt-oss takes text or reasoning before a call, and not both.
        if message["content"] != ""
            && let Some(fields) = message.as_object_mut()
        {
            fields.shift_remove("thinking");
        }
    }
}

/// Mistral demands nine letters and digits. An id always gives the same ones, so the prefix cache still applies.
fn short_id(id: &str) -> String {
    if id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.into();
    }
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    format!("{:016x}", hasher.finish())[..ID_LENGTH].into()
}
