//! What a response repeats of its request. The Open Responses schema requires every one of these.

use crate::api::origin::Origin;
use crate::api::tools::Runner;
use crate::api::write::{Object, array, written};
use crate::wire::json::{Value, escaped};

/// A member, with what it says if the request left it out.
type Member = (&'static str, &'static str);

const AS_GIVEN: [Member; 12] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("max_tool_calls", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("prompt_cache_key", "null"),
    ("safety_identifier", "null"),
    ("temperature", "1"),
    ("top_p", "1"),
    ("presence_penalty", "0"),
    ("frequency_penalty", "0"),
    ("top_logprobs", "0"),
];

/// What a translation does, whatever was asked.
const FIXED: [Member; 3] =
    [("background", "false"), ("truncation", r#""disabled""#), ("service_tier", r#""default""#)];

const OF_FUNCTION: [Member; 3] =
    [("description", "null"), ("parameters", "null"), ("strict", "null")];
const OF_REASONING: [Member; 2] = [("effort", "null"), ("summary", "null")];
const OF_SCHEMA: [Member; 2] = [("description", "null"), ("strict", "false")];

pub(super) fn of(request: Value<'_>, origin: &Origin) -> Object {
    let previous = serde_json::Value::from(origin.previous_response_id.as_deref());
    let mut echo =
        Object::default().with("previous_response_id", previous).with("store", origin.is_kept);
    let given = request.pick(AS_GIVEN.map(|(name, _)| name));
    for ((name, default), value) in AS_GIVEN.into_iter().zip(given) {
        echo.add(name, if value.is_null() { default.into() } else { written(value) });
    }
    for (name, value) in FIXED {
        echo.add(name, value);
    }
    let [tools, choice, reasoning, text] =
        request.pick(["tools", "tool_choice", "reasoning", "text"]);
    let choice = match choice.get("type").inner() {
        b"allowed_tools" => completed(choice, &[("mode", r#""auto""#)]),
        _ if choice.is_null() => r#""auto""#.into(),
        _ => written(choice),
    };
    let is_left_out =
        |tool: &Value<'_>| Runner::of_type(tool.get("type").inner()) == Runner::Provider;
    let tool = |tool: Value<'_>| {
        let is_function = tool.get("type").inner() == b"function";
        if is_function { completed(tool, &OF_FUNCTION) } else { written(tool) }
    };
    let [format, verbosity] = text.pick(["format", "verbosity"]);
    let format = match format.get("type").inner() {
        b"" => Object::of_type("text").to_string(),
        b"json_schema" => completed(format, &OF_SCHEMA),
        _ => written(format),
    };
    let verbosity = verbosity.is_truthy().then(|| written(verbosity));
    echo.with(
        "tools",
        array(&tools.items().filter(|tool| !is_left_out(tool)).map(tool).collect::<Vec<_>>()),
    )
    .with("tool_choice", choice)
    .with(
        "reasoning",
        if reasoning.is_null() { "null".into() } else { completed(reasoning, &OF_REASONING) },
    )
    .with("text", Object::default().with("format", format).with_some("verbosity", verbosity))
}

/// An object with those of `required` added that it lacks.
fn completed(object: Value<'_>, required: &[Member]) -> String {
    let mut missing = required.to_vec();
    let mut whole = Object::default();
    for (name, value) in object.members() {
        missing.retain(|(wanted, _)| *wanted.as_bytes() != *name);
        whole.add(&escaped(&String::from_utf8_lossy(&name)), written(value));
    }
    missing.into_iter().fold(whole, |whole, (name, default)| whole.with(name, default)).to_string()
}
