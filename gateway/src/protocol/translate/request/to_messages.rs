//! From chat to Anthropic's Messages.

use super::node::{Members, Node, Result};
use super::{Destination, Draft};
use crate::protocol::api_error::Code;
use crate::protocol::json::Value;
use crate::protocol::translate::write::{Object, array, string};

const UNMATCHED: [&str; 10] = [
    "logprobs",
    "top_logprobs",
    "logit_bias",
    "frequency_penalty",
    "presence_penalty",
    "audio",
    "prediction",
    "functions",
    "function_call",
    "web_search_options",
];
const ADVICE: [&str; 8] = [
    "seed",
    "store",
    "metadata",
    "service_tier",
    "verbosity",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
];

/// Roles take turns, so messages of one role in a row are one.
#[derive(Default)]
struct Turns {
    system: Vec<String>,
    turns: Vec<(&'static str, Vec<String>)>,
}

pub(super) fn translate(body: &[u8], to: Destination<'_>, draft: &mut Draft) -> Result<()> {
    let mut fields = Node::root(body)?;
    fields.refuse(&UNMATCHED)?;
    draft.ignore(&mut fields, &ADVICE);
    fields.take("stream_options");
    for (name, plain) in [("n", "1"), ("modalities", r#"["text"]"#)] {
        if let Some(node) = fields.take(name).filter(|it| it.to_string().replace(' ', "") != plain)
        {
            return Err(node.untranslatable(format_args!("is not {plain}")));
        }
    }
    let mut turns = Turns::default();
    fields.require("messages")?.items()?.try_for_each(|message| turns.add_message(&message))?;
    let turn = |(role, blocks): &(&str, Vec<String>)| {
        Object::default().text("role", role).with("content", array(blocks)).to_string()
    };
    draft.body.add_some("system", (!turns.system.is_empty()).then(|| array(&turns.system)));
    draft.body.add("messages", array(&Vec::from_iter(turns.turns.iter().map(turn))));

    let caps =
        ["max_completion_tokens", "max_tokens"].map(|name| fields.take(name)?.value.as_i64());
    let cap = caps.into_iter().flatten().filter(|&cap| cap > 0).min();
    draft.body.add("max_tokens", cap.unwrap_or(to.max_output_tokens.into()));
    let stops =
        fields.take("stop").map(|it| if it.is_text() { format!("[{it}]") } else { it.to_string() });
    draft.body.add_some("stop_sequences", stops);
    draft.body.add_some(
        "metadata",
        fields.take("user").map(|user| Object::default().with("user_id", user)),
    );
    add_tools(&mut fields, draft)?;
    add_output_config(&mut fields, draft)?;
    draft.pass_on(fields);
    Ok(())
}

impl Turns {
    fn add(&mut self, role: &'static str, blocks: Vec<String>) {
        match self.turns.last_mut() {
            _ if blocks.is_empty() => {}
            Some((last, earlier)) if *last == role => earlier.extend(blocks),
            _ => self.turns.push((role, blocks)),
        }
    }

    fn add_message(&mut self, message: &Node<'_>) -> Result<()> {
        let mut members = message.object()?;
        members.refuse(&["function_call", "audio"])?;
        let role = members.require("role")?;
        let content = members.take("content").as_ref().map(blocks).transpose()?.unwrap_or_default();
        match role.text()? {
            "system" | "developer" if self.turns.is_empty() => self.system.extend(content),
            "system" | "developer" | "user" => self.add("user", content),
            "tool" => {
                let result = Object::of_type("tool_result")
                    .text("tool_use_id", call_id(members.text("tool_call_id")?));
                self.add("user", vec![result.with("content", array(&content)).to_string()]);
            }
            // `reasoning_content` has no signature, and Anthropic takes no thinking without one.
            "assistant" => {
                let is_sealed = |block: &Value<'_>| {
                    block.pick(["signature", "data"]).iter().any(|it| it.is_truthy())
                };
                let thinking =
                    members.take("thinking_blocks").map_or(Value::NULL, |it| it.value).items();
                self.add(
                    "assistant",
                    thinking
                        .filter(is_sealed)
                        .map(|it| String::from_utf8_lossy(it.raw()).into())
                        .collect(),
                );
                self.add("assistant", content);
                if let Some(calls) = members.take("tool_calls") {
                    self.add(
                        "assistant",
                        calls.items()?.map(|call| tool_use(&call)).collect::<Result<_>>()?,
                    );
                }
            }
            _ => {
                return Err(role.error(
                    Code::InvalidValue,
                    "must be system, developer, user, assistant or tool",
                ));
            }
        }
        Ok(())
    }
}

/// Anthropic refuses an empty text.
fn blocks(content: &Node<'_>) -> Result<Vec<String>> {
    let text = |text: &str| (!text.is_empty()).then(|| Object::of_type("text").text("text", text));
    if content.is_text() {
        return Ok(Vec::from_iter(text(content.text()?).map(|it| it.to_string())));
    }
    let block = |part: Node<'_>| {
        let mut members = part.object()?;
        let block = match members.text("type")? {
            kind @ ("text" | "refusal") => text(members.text(kind)?),
            "image_url" => {
                let url = members.require("image_url")?.object()?.text("url")?;
                Some(Object::of_type("image").with("source", source(url)))
            }
            "file" => {
                let mut file = members.require("file")?.object()?;
                file.refuse(&["file_id"])?;
                Some(Object::of_type("document").with("source", source(file.text("file_data")?)))
            }
            kind => return Err(part.of_unknown_type(kind)),
        };
        Ok(block.map(|it| it.with_some("cache_control", members.take("cache_control")).to_string()))
    };
    content.items()?.map(block).filter_map(Result::transpose).collect()
}

fn source(url: &str) -> Object {
    match url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) {
        Some((media_type, data)) => {
            Object::of_type("base64").text("media_type", media_type).text("data", data)
        }
        None => Object::of_type("url").text("url", url),
    }
}

fn tool_use(call: &Node<'_>) -> Result<String> {
    let mut members = call.object()?;
    let mut function = members.require("function")?.object()?;
    let arguments = function.text_or("arguments", "")?;
    let input = match serde_json::from_str::<String>(&string(arguments)) {
        Ok(text) if text.trim().is_empty() => "{}".into(),
        Ok(text)
            if serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok()
                && text.trim_start().starts_with('{') =>
        {
            text
        }
        // A model's own arguments may be cut short, and the conversation must still go on.
        _ => Object::default().text("invalid_json", arguments).to_string(),
    };
    let block = Object::of_type("tool_use").text("id", call_id(members.text("id")?));
    Ok(block.text("name", function.text("name")?).with("input", input).to_string())
}

/// Anthropic takes only these letters, and other engines use more.
fn call_id(id: &str) -> String {
    id.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-', "_")
}

fn add_tools(fields: &mut Members<'_>, draft: &mut Draft) -> Result<()> {
    let translate = |tool: Node<'_>| {
        let mut members = tool.object()?;
        let mut function = match members.text("type")? {
            "function" => members.require("function")?.object()?,
            kind => return Err(tool.of_unknown_type(kind)),
        };
        let schema = function
            .take("parameters")
            .map_or(Object::of_type("object").to_string(), |it| it.to_string());
        let tool = Object::default()
            .text("name", function.text("name")?)
            .with_some("description", function.take("description"));
        Ok(tool
            .with("input_schema", schema)
            .with_some("strict", function.take("strict"))
            .to_string())
    };
    let tools =
        fields.take("tools").map(|it| it.items()?.map(translate).collect::<Result<Vec<_>>>());
    let is_serial = fields.take("parallel_tool_calls").is_some_and(|it| !it.value.is_truthy());
    let choice = fields.take("tool_choice");
    let Some(tools) = tools.transpose()?.filter(|tools| !tools.is_empty()) else { return Ok(()) };
    draft.body.add("tools", array(&tools));
    let choice = match choice {
        None => Object::of_type("auto"),
        Some(choice) if choice.is_text() => match choice.text()? {
            "auto" => Object::of_type("auto"),
            "required" => Object::of_type("any"),
            "none" => {
                draft.body.add("tool_choice", Object::of_type("none"));
                return Ok(());
            }
            kind => return Err(choice.of_unknown_type(kind)),
        },
        Some(choice) => Object::of_type("tool")
            .text("name", choice.object()?.require("function")?.object()?.text("name")?),
    };
    draft.body.add(
        "tool_choice",
        choice.with_some("disable_parallel_tool_use", is_serial.then_some(true)),
    );
    Ok(())
}

fn add_output_config(fields: &mut Members<'_>, draft: &mut Draft) -> Result<()> {
    let mut config = Object::default();
    if let Some(format) = fields.take("response_format") {
        let mut members = format.object()?;
        match members.text("type")? {
            "text" => {}
            "json_schema" => {
                let schema = members.require("json_schema")?.object()?.require("schema")?;
                config.add("format", Object::of_type("json_schema").with("schema", schema));
            }
            kind => return Err(format.of_unknown_type(kind)),
        }
    }
    match fields.take("reasoning_effort").map(|it| it.text()).transpose()? {
        None => {}
        Some("none") => draft.body.add("thinking", Object::of_type("disabled")),
        Some(effort) => {
            draft.body.add("thinking", Object::of_type("adaptive"));
            config.add("effort", string(if effort == "minimal" { "low" } else { effort }));
        }
    }
    draft.body.add_some("output_config", (!config.is_empty()).then_some(config));
    Ok(())
}
