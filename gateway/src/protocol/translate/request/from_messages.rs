//! From Anthropic's Messages to chat.

use super::chat::{self, Conversation, Part};
use super::node::{Members, Node, Result};
use super::{Destination, Draft};
use crate::protocol::api_error::Code;
use crate::protocol::json::quoted;
use crate::protocol::translate::reply::Form;
use crate::protocol::translate::write::{Object, string};

/// Claude Code starts its system prompt with a block that differs in every request.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub(super) fn translate(body: &[u8], to: Destination<'_>, draft: &mut Draft) -> Result<Form> {
    let mut fields = Node::root(body)?;
    fields.refuse(&["mcp_servers", "container", "inference_geo"])?;
    draft.ignore(
        &mut fields,
        &["cache_control", "context_management", "diagnostics", "service_tier", "speed"],
    );
    fields.take("metadata");

    let mut conversation = Conversation::new(to);
    for part in fields.take("system").as_ref().map(parts).transpose()?.into_iter().flatten() {
        if !matches!(&part, Part::Text(text) if text.starts_with(BILLING_BLOCK)) {
            conversation.system(part);
        }
    }
    fields.require("messages")?.items()?.try_for_each(|it| add_message(&it, &mut conversation))?;
    draft.body.add("messages", conversation.finish());
    draft.set_cap(fields.take("max_tokens"), to);
    draft.body.add_some("stop", fields.take("stop_sequences").filter(|it| it.value.is_truthy()));
    add_tools(&mut fields, draft)?;

    let mut output = fields.take("output_config").map(|it| it.object()).transpose()?;
    let format = output.as_mut().and_then(|it| it.take("format")).or(fields.take("output_format"));
    if let Some(format) = format {
        let schema = Object::default()
            .text("name", "answer")
            .with("schema", format.object()?.require("schema")?);
        draft.body.add("response_format", chat::json_schema(schema.with("strict", true)));
    }
    let effort =
        output.as_mut().and_then(|it| it.take("effort")).map(|it| it.text()).transpose()?;
    let thinking = fields.take("thinking").map(|it| it.object()?.text("type")).transpose()?;
    let is_on = thinking.map(|kind| kind != "disabled");
    draft.set_reasoning(
        &mut fields,
        (is_on, effort.filter(|_| is_on != Some(false))),
        to,
        "thinking",
    );
    draft.pass_on(fields);
    Ok(Form::Messages)
}

fn add_message(message: &Node<'_>, conversation: &mut Conversation<'_>) -> Result<()> {
    let mut members = message.object()?;
    let (role, content) = (members.require("role")?, members.require("content")?);
    match role.text()? {
        "system" => parts(&content)?.into_iter().for_each(|part| conversation.system(part)),
        "user" if content.is_text() => conversation.user(Part::Text(content.text()?.into())),
        "user" => content.items()?.try_for_each(|block| add_user_block(&block, conversation))?,
        "assistant" if content.is_text() => conversation.answer().text += content.text()?,
        "assistant" => {
            content.items()?.try_for_each(|block| add_answer_block(&block, conversation))?
        }
        _ => return Err(role.error(Code::InvalidValue, "must be user, assistant or system")),
    }
    Ok(())
}

fn add_user_block(block: &Node<'_>, conversation: &mut Conversation<'_>) -> Result<()> {
    let mut members = block.object()?;
    match members.text("type")? {
        "tool_result" => {
            let has_failed = members.take("is_error").is_some_and(|it| it.value.is_truthy());
            let content =
                members.take("content").as_ref().map(parts).transpose()?.unwrap_or_default();
            conversation.result(
                members.text("tool_use_id")?,
                if has_failed { "Error: " } else { "" },
                content,
            );
        }
        kind => conversation.user(part(block, kind, members)?),
    }
    Ok(())
}

fn add_answer_block(block: &Node<'_>, conversation: &mut Conversation<'_>) -> Result<()> {
    let (mut members, answer) = (block.object()?, conversation.answer());
    match members.text("type")? {
        "text" => answer.text += members.text("text")?,
        "thinking" => answer.reasoning += members.text_or("thinking", "")?,
        // Only Anthropic can read it.
        "redacted_thinking" => {}
        "tool_use" => {
            let arguments = quoted(&members.require("input")?.to_string());
            answer.call(members.text("id")?, members.text("name")?, &arguments);
        }
        kind => return Err(block.of_unknown_type(kind)),
    }
    Ok(())
}

/// A text, or a list of blocks.
fn parts(content: &Node<'_>) -> Result<Vec<Part>> {
    if content.is_text() {
        return Ok(vec![Part::Text(content.text()?.into())]);
    }
    let read = |block: Node<'_>| {
        let mut members = block.object()?;
        part(&block, members.text("type")?, members)
    };
    content.items()?.map(read).collect()
}

fn part(block: &Node<'_>, kind: &str, mut members: Members<'_>) -> Result<Part> {
    if kind == "text" {
        return Ok(Part::Text(members.text("text")?.into()));
    } else if kind == "tool_reference" {
        // Chat defers no tools, so the one that a search found is already declared.
        return Ok(Part::Text(format!("The tool {} is available.", members.text("tool_name")?)));
    } else if kind != "image" && kind != "document" {
        return Err(block.of_unknown_type(kind));
    }
    if let Some(citations) =
        members.take("citations").filter(|it| it.value.get("enabled").is_truthy())
    {
        return Err(citations.untranslatable("is enabled"));
    }
    let place = members.require("source")?;
    let mut source = place.object()?;
    let (origin, media_type) = (source.text("type")?, source.text_or("media_type", "")?);
    let mut data_url =
        || source.text("data").map(|data| format!("data:{media_type};base64,{data}"));
    match (kind, origin) {
        ("image", "base64") => Ok(Part::image(data_url()?, None)),
        ("image", "url") => Ok(Part::image(source.text("url")?, None)),
        ("document", "base64") => {
            let file =
                Object::default().text("filename", members.text_or("title", "document.pdf")?);
            Ok(Part::file(file.text("file_data", data_url()?)))
        }
        ("document", "text") => {
            let texts = [
                members.text_or("title", "")?,
                members.text_or("context", "")?,
                source.text("data")?,
            ];
            Ok(Part::Text(
                Vec::from_iter(texts.into_iter().filter(|it| !it.is_empty())).join(r"\n\n"),
            ))
        }
        _ => Err(place.of_unknown_type(origin)),
    }
}

fn add_tools(fields: &mut Members<'_>, draft: &mut Draft) -> Result<()> {
    let function = |tool: Node<'_>| {
        let mut members = tool.object()?;
        match members.text_or("type", "custom")? {
            "custom" => Ok(chat::tool(
                Object::default()
                    .text("name", members.text("name")?)
                    .with_some("description", members.take("description"))
                    .with("parameters", members.require("input_schema")?)
                    .with_some("strict", members.take("strict")),
            )),
            kind => Err(tool.of_unknown_type(kind)),
        }
    };
    let tools =
        fields.take("tools").map(|it| it.items()?.map(function).collect::<Result<Vec<_>>>());
    let (mut choice, mut is_parallel) = (None, None);
    if let Some(given) = fields.take("tool_choice") {
        let mut members = given.object()?;
        is_parallel = members.take("disable_parallel_tool_use").map(|it| !it.value.is_truthy());
        choice = Some(match members.text("type")? {
            kind @ ("auto" | "none") => string(kind),
            "any" => string("required"),
            "tool" => chat::named_choice(members.text("name")?),
            kind => return Err(given.of_unknown_type(kind)),
        });
    }
    draft.set_tools(&tools.transpose()?.unwrap_or_default(), choice, is_parallel);
    Ok(())
}
