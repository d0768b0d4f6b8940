//! From OpenAI's Responses to chat.

use super::chat::{self, Conversation, Part};
use super::node::{Members, Node, Result};
use super::{Destination, Draft};
use crate::protocol::api_error::Code;
use crate::protocol::json::{Value, quoted};
use crate::protocol::translate::reply::{Form, ResponseForm, ToolName, unseal};
use crate::protocol::translate::write::{Object, string};

const STATEFUL: [&str; 5] =
    ["previous_response_id", "conversation", "prompt", "background", "context_management"];
const UNMATCHED: [&str; 2] = ["top_logprobs", "moderation"];
const ADVICE: [&str; 9] = [
    "store",
    "max_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "stream_options",
    "client_metadata",
];

/// It is repeated in the name of each of its tools.
const MAX_NAMESPACE_BYTES: usize = 256;

/// What a response repeats of its request, each with what it says if that was left out.
const ECHOED: [(&str, &str); 10] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("reasoning", "null"),
    ("temperature", "null"),
    ("text", r#"{"format":{"type":"text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("top_p", "null"),
];

pub(super) fn translate(body: &[u8], to: Destination<'_>, draft: &mut Draft) -> Result<Form> {
    let mut fields = Node::root(body)?;
    fields.refuse(&STATEFUL)?;
    fields.refuse(&UNMATCHED)?;
    draft.ignore(&mut fields, &ADVICE);
    fields.take("metadata");
    draft.ignored.extend(
        fields.take("truncation").filter(|it| it.value.inner() == b"auto").map(|_| "truncation"),
    );
    if let Some(include) = fields.take("include")
        && let Some(asked) = include.item_that_is("message.output_text.logprobs")?
    {
        return Err(asked.untranslatable("asks for log probabilities"));
    }

    let mut conversation = Conversation::new(to);
    if let Some(instructions) = fields.take("instructions") {
        conversation.system(Part::Text(instructions.text()?.into()));
    }
    match fields.require("input")? {
        input if input.is_text() => conversation.user(Part::Text(input.text()?.into())),
        input => input.items()?.try_for_each(|item| add_item(&item, &mut conversation))?,
    }
    draft.body.add("messages", conversation.finish());
    draft.set_cap(fields.take("max_output_tokens"), to);
    let tools = add_tools(&mut fields, draft)?;
    if let Some(text) = fields.take("text") {
        let mut text = text.object()?;
        draft.body.add_some(
            "response_format",
            text.take("format").map(|it| format(&it)).transpose()?.flatten(),
        );
        draft.ignored.extend(text.take("verbosity").map(|_| "text.verbosity"));
    }
    let effort = fields
        .take("reasoning")
        .map(|it| it.object())
        .transpose()?
        .and_then(|mut it| it.take("effort"));
    draft.set_reasoning(
        &mut fields,
        (None, effort.map(|it| it.text()).transpose()?),
        to,
        "reasoning",
    );
    draft.pass_on(fields);

    let given = Value::object_in(body)?.pick(ECHOED.map(|(name, _)| name));
    let echo =
        ECHOED.into_iter().zip(given).fold(Object::default(), |echo, ((name, default), value)| {
            echo.with(
                name,
                if value.is_null() { default.into() } else { String::from_utf8_lossy(value.raw()) },
            )
        });
    Ok(Form::Responses(ResponseForm { echo, tools }))
}

fn add_item(item: &Node<'_>, conversation: &mut Conversation<'_>) -> Result<()> {
    let mut members = item.object()?;
    let is_bare_reference = item.value.pick(["type", "role"]).iter().all(|it| it.is_null());
    match members.text_or("type", if is_bare_reference { "item_reference" } else { "message" })? {
        "message" => {
            let role = members.require("role")?;
            for part in parts(&members.require("content")?)? {
                match (role.text()?, part) {
                    ("system" | "developer", part) => conversation.system(part),
                    ("user", part) => conversation.user(part),
                    ("assistant", Part::Text(text)) => conversation.answer().text += &text,
                    ("assistant", _) => {
                        return Err(item.untranslatable("is an answer with more than text"));
                    }
                    _ => {
                        return Err(role.error(
                            Code::InvalidValue,
                            "must be user, assistant, system or developer",
                        ));
                    }
                }
            }
        }
        "reasoning" => {
            let answer = conversation.answer();
            let [content, summary] =
                ["content", "summary"].map(|it| members.take(it).filter(|it| it.value.is_truthy()));
            for part in content.or(summary).iter().flat_map(|it| it.value.items()) {
                answer.reasoning += &part.get("text").escaped();
            }
            answer.sealed.extend(
                members.take("encrypted_content").and_then(|it| unseal(&it.value.as_str()?)),
            );
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let name = flat_name(members.text_or("namespace", "")?, members.text("name")?);
            let arguments = match kind {
                "function_call" => string(members.text("arguments")?),
                _ => quoted(&Object::default().text("input", members.text("input")?).to_string()),
            };
            conversation.answer().call(members.text("call_id")?, &name, &arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            conversation.result(members.text("call_id")?, "", parts(&members.require("output")?)?);
        }
        kind => return Err(item.of_unknown_type(kind)),
    }
    Ok(())
}

/// A text, or a list of parts.
fn parts(content: &Node<'_>) -> Result<Vec<Part>> {
    if content.is_text() {
        return Ok(vec![Part::Text(content.text()?.into())]);
    }
    let read = |part: Node<'_>| {
        let mut members = part.object()?;
        members.refuse(&["file_id", "file_url"])?;
        Ok(match members.text("type")? {
            "input_text" | "output_text" | "text" => Part::Text(members.text("text")?.into()),
            "refusal" => Part::Text(members.text("refusal")?.into()),
            "input_image" => Part::image(members.text("image_url")?, members.take("detail")),
            "input_file" => {
                let file = Object::default().with_some("filename", members.take("filename"));
                Part::file(file.text("file_data", members.text("file_data")?))
            }
            kind => return Err(part.of_unknown_type(kind)),
        })
    };
    content.items()?.map(read).collect()
}

fn add_tools(fields: &mut Members<'_>, draft: &mut Draft) -> Result<Vec<ToolName>> {
    let (mut functions, mut names) = (Vec::new(), Vec::new());
    if let Some(tools) = fields.take("tools") {
        tools.items()?.try_for_each(|tool| add_tool(&tool, "", &mut functions, &mut names))?;
    }
    let choice = fields.take("tool_choice").map(|choice| {
        if choice.is_text() {
            return Ok(choice.to_string());
        }
        let mut members = choice.object()?;
        match members.text("type")? {
            "function" | "custom" => Ok(chat::named_choice(&flat_name(
                members.text_or("namespace", "")?,
                members.text("name")?,
            ))),
            kind => Err(choice.of_unknown_type(kind)),
        }
    });
    let is_parallel = fields.take("parallel_tool_calls").map(|it| it.value.is_truthy());
    draft.set_tools(&functions, choice.transpose()?, is_parallel);
    Ok(names)
}

/// Chat has only functions. A custom tool becomes one that takes its text as `input`.
fn add_tool(
    tool: &Node<'_>,
    namespace: &str,
    functions: &mut Vec<String>,
    names: &mut Vec<ToolName>,
) -> Result<()> {
    let mut members = tool.object()?;
    let kind = members.text("type")?;
    if kind == "namespace" && namespace.is_empty() {
        let (name, tools) = (members.text("name")?, members.require("tools")?);
        if !(1..=MAX_NAMESPACE_BYTES).contains(&name.len()) {
            let problem = format!("must have a name of 1 to {MAX_NAMESPACE_BYTES} bytes");
            return Err(tool.error(Code::InvalidValue, problem));
        }
        return tools.items()?.try_for_each(|tool| add_tool(&tool, name, functions, names));
    } else if kind != "function" && kind != "custom" {
        return Err(tool.of_unknown_type(kind));
    }
    let (name, is_custom) = (members.text("name")?, kind == "custom");
    let flat = flat_name(namespace, name);
    let mut function =
        Object::default().text("name", &flat).with_some("description", members.take("description"));
    if is_custom {
        let grammar = members
            .take("format")
            .map(|it| it.value.get("definition").escaped())
            .filter(|it| !it.is_empty());
        let grammar = grammar.map(|it| string(format_args!(r"Text in this grammar:\n{it}")));
        let input = Object::default()
            .with("input", Object::of_type("string").with_some("description", grammar));
        function.add(
            "parameters",
            Object::of_type("object").with("properties", input).with("required", r#"["input"]"#),
        );
    } else {
        function.add_some("parameters", members.take("parameters"));
        function.add_some("strict", members.take("strict"));
    }
    functions.push(chat::tool(function));
    if is_custom || !namespace.is_empty() {
        names.push(ToolName { flat, namespace: namespace.into(), name: name.into(), is_custom });
    }
    Ok(())
}

fn flat_name(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.into() } else { format!("{namespace}__{name}") }
}

fn format(format: &Node<'_>) -> Result<Option<Object>> {
    let mut members = format.object()?;
    match members.text("type")? {
        "text" => Ok(None),
        "json_object" => Ok(Some(Object::of_type("json_object"))),
        "json_schema" => {
            let schema = members
                .rest()
                .fold(Object::default(), |schema, (name, value)| schema.with(&name, value));
            Ok(Some(chat::json_schema(schema)))
        }
        kind => Err(format.of_unknown_type(kind)),
    }
}
