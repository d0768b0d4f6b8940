//! From Anthropic's Messages to chat.

use super::chat::{self, Conversation, PARAGRAPH, Part};
use super::reasoning::ReasoningRequest;
use super::tool_list::ToolList;
use super::{Destination, Draft};
use crate::api::endpoint::Route;
use crate::api::error::Code;
use crate::api::node::{Members, Node, Result};
use crate::api::prompt::BILLING_BLOCK;
use crate::api::tools::Runner;
use crate::api::translate::call_ids::from_messages_client;
use crate::api::translate::reply::Form;
use crate::api::translate::tool_names::ToolName;
use crate::api::write::{Object, string};
use crate::wire::json::quoted;

const UNMATCHED: [&str; 5] = ["mcp_servers", "container", "inference_geo", "thread", "compaction"];
const ADVICE: [&str; 10] = [
    "cache_control",
    "context_management",
    "diagnostics",
    "service_tier",
    "speed",
    "fallbacks",
    "fallback_credit_token",
    "billing_policy",
    "resumption",
    "server_timeout_minutes",
];

struct Reader<'a, 'b> {
    conversation: Conversation<'a>,
    tools: ToolList,
    draft: &'b mut Draft,
}

pub(super) fn translate(body: &[u8], to: Destination<'_>, draft: &mut Draft) -> Result<Form> {
    let mut fields = Node::root(body)?;
    fields.refuse(&UNMATCHED)?;
    draft.ignore(&mut fields, &ADVICE);
    if !to.dialect.takes_top_k || to.route == Route::Responses {
        draft.ignore(&mut fields, &["top_k"]);
    }
    if to.route == Route::Responses {
        fields.refuse(&["stop_sequences"])?;
    }
    fields.take("metadata");

    let mut reader =
        Reader { conversation: Conversation::new(to), tools: ToolList::default(), draft };
    if let Some(tools) = fields.take("tools") {
        tools.items()?.try_for_each(|tool| reader.declare(&tool))?;
    }
    for part in fields.take("system").as_ref().map(parts).transpose()?.into_iter().flatten() {
        if !matches!(&part, Part::Text(text) if text.starts_with(BILLING_BLOCK)) {
            reader.conversation.system(part);
        }
    }
    fields.require("messages")?.items()?.try_for_each(|message| reader.add_message(&message))?;
    let Reader { conversation, tools, draft } = reader;
    conversation.finish(draft);
    draft.set_cap(fields.take("max_tokens"), to);
    draft
        .body
        .add_some("stop", fields.take("stop_sequences").filter(|node| node.value.is_truthy()));
    add_tools(&mut fields, tools, draft)?;

    let mut output = fields.take("output_config").map(|node| node.object()).transpose()?;
    let format =
        output.as_mut().and_then(|config| config.take("format")).or(fields.take("output_format"));
    if let Some(format) = format {
        let schema = Object::default()
            .text("name", "answer")
            .with("schema", format.object()?.require("schema")?);
        draft.body.add("response_format", chat::json_schema(schema.with("strict", true)));
    }
    let effort = output
        .as_mut()
        .and_then(|config| config.take("effort"))
        .map(|node| node.text())
        .transpose()?;
    let thinking = fields.take("thinking").map(|node| node.object()?.text("type")).transpose()?;
    let wish = match thinking {
        Some("disabled") => Some(ReasoningRequest::Off),
        Some(_) => Some(ReasoningRequest::On { effort }),
        None => effort.map(ReasoningRequest::of_effort),
    };
    if let Some(wish) = wish {
        draft.set_chat_reasoning(&fields, wish, to, "thinking");
    }
    draft.pass_on(fields);
    Ok(Form::Messages)
}

impl Reader<'_, '_> {
    fn add_message(&mut self, message: &Node<'_>) -> Result<()> {
        let mut members = message.object()?;
        let role = members.require("role")?;
        let content = members.require("content")?;
        let conversation = &mut self.conversation;
        match role.text()? {
            "system" if content.is_text() => {
                conversation.system(Part::Text(content.text()?.into()))
            }
            "system" => content.items()?.try_for_each(|block| self.add_system_block(&block))?,
            "user" if content.is_text() => conversation.user(Part::Text(content.text()?.into())),
            "user" => {
                content.items()?.try_for_each(|block| add_user_block(&block, conversation))?
            }
            "assistant" if content.is_text() => conversation.answer().text += content.text()?,
            "assistant" => content.items()?.try_for_each(|block| self.add_answer_block(&block))?,
            _ => return Err(role.error(Code::InvalidValue, "must be user, assistant or system")),
        }
        Ok(())
    }

    /// Chat has one list of tools, so it is the list as the conversation's changes leave it.
    fn add_system_block(&mut self, block: &Node<'_>) -> Result<()> {
        let mut members = block.object()?;
        let kind = members.text("type")?;
        if kind != "tool_addition" && kind != "tool_removal" {
            self.conversation.system(part(block, kind, members)?);
            return Ok(());
        }
        let mut tool = members.require("tool")?.object()?;
        match tool.text("type")? {
            "tool_definition" => self.declare(&tool.require("definition")?)?,
            "tool_reference" => {
                let function = self.function_named(tool.text("name")?);
                self.tools.set_offered(&function, kind == "tool_addition");
            }
            hosted => self.draft.note_ignored_tool(hosted),
        }
        Ok(())
    }

    fn add_answer_block(&mut self, block: &Node<'_>) -> Result<()> {
        let mut members = block.object()?;
        match members.text("type")? {
            "text" => self.conversation.answer().text += members.text("text")?,
            "thinking" => {
                self.conversation.answer().reasoning += members.text_or("thinking", "")?;
                self.conversation.unseal(members.take("signature"));
            }
            "redacted_thinking" => self.conversation.unseal(members.take("data")),
            "tool_use" => {
                let arguments = quoted(&members.require("input")?.to_string());
                let id = from_messages_client(members.text("id")?);
                let function = self.function_named(members.text("name")?);
                self.conversation.answer().call(&id, &function, &arguments);
            }
            // Anthropic reads nothing before a summary. One with no content is a compaction that failed.
            "compaction" => {
                if let Some(summary) = members.take("content") {
                    self.conversation.restart();
                    self.conversation.user(Part::Text(summary.text()?.into()));
                }
            }
            // A record of what Anthropic did in an earlier turn. The text beside it has what came of that.
            "server_tool_use" | "mcp_tool_use" | "mcp_tool_listing" | "fallback" => {}
            kind if kind.ends_with("_tool_result") => {}
            kind => return Err(block.of_unknown_type(kind)),
        }
        Ok(())
    }

    fn declare(&mut self, tool: &Node<'_>) -> Result<()> {
        let mut members = tool.object()?;
        match members.text_or("type", "custom")? {
            "custom" => {
                let name = self.function_named(members.text("name")?);
                let function = Object::default()
                    .text("name", &name)
                    .with_some("description", members.take("description"))
                    .with("parameters", members.require("input_schema")?)
                    .with_some("strict", members.take("strict"));
                self.tools.declare(name, function);
            }
            kind if Runner::of_type(kind.as_bytes()) == Runner::Provider => {
                self.tools.note_hosted();
                self.draft.note_ignored_tool(kind);
            }
            kind => return Err(tool.of_unknown_type(kind)),
        }
        Ok(())
    }

    fn function_named(&mut self, name: &str) -> String {
        self.draft.tool_names.function_for(ToolName::function(name))
    }
}

fn add_user_block(block: &Node<'_>, conversation: &mut Conversation<'_>) -> Result<()> {
    let mut members = block.object()?;
    match members.text("type")? {
        "tool_result" => {
            let has_failed = members.take("is_error").is_some_and(|node| node.value.is_truthy());
            let content =
                members.take("content").as_ref().map(parts).transpose()?.unwrap_or_default();
            conversation.result(
                &from_messages_client(members.text("tool_use_id")?),
                if has_failed { "Error: " } else { "" },
                content,
            );
        }
        kind => conversation.user(part(block, kind, members)?),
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
    } else if kind == "search_result" {
        let content = members.require("content")?;
        let passages = content.value.items().map(|passage| passage.get("text").escaped());
        let heading = [members.text("title")?, members.text("source")?].map(Into::into);
        return Ok(Part::Text(
            heading.into_iter().chain(passages).collect::<Vec<_>>().join(PARAGRAPH),
        ));
    } else if kind != "image" && kind != "document" {
        return Err(block.of_unknown_type(kind));
    }
    if let Some(citations) =
        members.take("citations").filter(|node| node.value.get("enabled").is_truthy())
    {
        return Err(citations.untranslatable("is enabled"));
    }
    let place = members.require("source")?;
    let mut source = place.object()?;
    let origin = source.text("type")?;
    let media_type = source.text_or("media_type", "")?;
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
                texts
                    .into_iter()
                    .filter(|text| !text.is_empty())
                    .collect::<Vec<_>>()
                    .join(PARAGRAPH),
            ))
        }
        _ => Err(place.of_unknown_type(origin)),
    }
}

fn add_tools(fields: &mut Members<'_>, tools: ToolList, draft: &mut Draft) -> Result<()> {
    let mut choice = None;
    let mut is_parallel = None;
    if let Some(given) = fields.take("tool_choice") {
        let mut members = given.object()?;
        is_parallel = members.take("disable_parallel_tool_use").map(|node| !node.value.is_truthy());
        choice = Some(match members.text("type")? {
            kind @ ("auto" | "none") => string(kind),
            "any" => tools.required_choice(&given)?,
            "tool" => {
                let function =
                    draft.tool_names.function_for(ToolName::function(members.text("name")?));
                tools.named_choice(&function, &given)?
            }
            kind => return Err(given.of_unknown_type(kind)),
        });
    }
    tools.write(choice, is_parallel, &mut draft.body);
    Ok(())
}
