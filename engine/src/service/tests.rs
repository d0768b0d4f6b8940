//! What the service's tests share. Each subject has a file in `tests/`.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use serde_json::Value;

use super::*;
use crate::model::Forward;
use crate::testing::*;

mod fields;
mod formats;
mod grammars;
mod health;
mod queue;
mod replies;

fn chat(more: Value) -> Value {
    with(
        json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "seed": 1}),
        more,
    )
}

fn tools() -> Value {
    let sum = json!({"type": "object", "required": ["b", "a"], "$defs": {"small": {"type": "integer", "minimum": 0, "maximum": 9}},
                     "properties": {"b": {"$ref": "#/$defs/small"}, "a": {"enum": ["x\"y", "日本"]}}});
    json!([{"type": "function", "function": {"name": "add", "parameters": sum}}, {"type": "function", "function": {"name": "now"}}])
}

async fn events(engine: &Arc<Engine>, path: &str, body: &Value) -> Vec<Value> {
    let (status, text) = send(engine, path, &with(body.clone(), json!({"stream": true}))).await;
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{status} {text}"));
    events
        .split_terminator("\n\n")
        .map(|event| serde_json::from_str(&event[6..]).unwrap())
        .collect()
}

/// What a client makes of a stream's pieces: texts and lists grow, and calls go by their index.
fn merge(whole: &mut Value, piece: &Value) {
    match (whole, piece) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => *text += more,
        (Value::Array(items), Value::Array(more)) => {
            for item in more {
                match item["index"].as_u64().and_then(|index| items.get_mut(index as usize)) {
                    Some(known) => merge(known, item),
                    None => items.push(item.clone()),
                }
            }
        }
        (Value::Object(members), Value::Object(more)) => {
            for (name, value) in more.iter().filter(|(name, _)| *name != "role") {
                merge(members.entry(name).or_insert(Value::Null), value);
            }
        }
        (whole, _) => *whole = piece.clone(),
    }
}

/// The blocking reply, after checking that a stream says the same.
async fn both_ways(engine: &Arc<Engine>, path: &str, body: Value) -> Value {
    let whole = reply(engine, path, &body).await;
    let events =
        events(engine, path, &with(body, json!({"stream_options": {"include_usage": true}}))).await;
    for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
        let mut merged = json!({});
        events
            .iter()
            .map(|event| &event["choices"][0])
            .filter(|choice| choice["index"] == index)
            .for_each(|choice| merge(&mut merged, choice));
        let said = |choice: &Value, message: &Value| {
            let calls = message["tool_calls"]
                .as_array()
                .map(|calls| calls.iter().map(|call| &call["function"]).collect::<Vec<_>>());
            json!([
                choice["text"],
                choice["logprobs"],
                choice["finish_reason"],
                message["content"],
                message["reasoning_content"],
                calls
            ])
        };
        assert_eq!(said(&merged, &merged["delta"]), said(choice, &choice["message"]));
    }
    let counts = |reply: &Value| {
        json!([
            reply["usage"]["prompt_tokens"],
            reply["usage"]["total_tokens"],
            reply["timings"]["predicted_n"]
        ])
    };
    assert_eq!(counts(events.last().unwrap()), counts(&whole));
    whole
}

fn content(reply: &Value, choice: usize) -> &str {
    reply["choices"][choice]["message"]["content"].as_str().unwrap()
}
