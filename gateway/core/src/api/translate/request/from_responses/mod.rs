//! From OpenAI's Responses to chat.

mod echo;
mod tools;

use std::collections::{HashMap, HashSet};

use super::chat::{self, Conversation, Part};
use super::reasoning::ReasoningRequest;
use super::tool_list::ToolList;
use super::{Destination, Draft};
use crate::api::error::Code;
use crate::api::node::{Members, Node, Result};
use crate::api::request::Request;
use crate::api::translate::reply::Form;
use crate::api::translate::tool_names::{BUILTIN_TOOLS, BuiltinTool, ToolKind, ToolName};
use crate::api::write::{Object, string};
use crate::wire::json::{Value, escaped, quoted};

const STATEFUL: [&str; 5] =
    ["previous_response_id", "conversation", "prompt", "background", "context_management"];
const UNMATCHED: [&str; 2] = ["top_logprobs", "moderation"];
const ADVICE: [&str; 12] = [
    "access_programs",
    "image",
    "storage_routing",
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

/// Records of what OpenAI did in an earlier turn. The text beside them has what came of that.
const HOSTED_ITEMS: [&str; 9] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "clock_call",
    "clock_call_output",
    "reasoning_deadline",
];

struct Reader<'a, 'b> {
    conversation: Conversation<'a>,
    tools: ToolList,
    /// The functions in each namespace.
    namespaces: HashMap<String, HashSet<String>>,
    /// The effort and the field after it are the request's, until an item of the conversation changes them.
    effort: Option<Node<'b>>,
    format: Option<Node<'b>>,
    draft: &'b mut Draft,
}

pub(super) fn translate(request: &Request, to: Destination<'_>, draft: &mut Draft) -> Result<Form> {
    let body = &*request.body;
    let origin = request.origin();
    let mut fields = Node::root(body)?;
    fields.refuse(&STATEFUL)?;
    fields.refuse(&UNMATCHED)?;
    if origin.is_kept {
        fields.take("store");
    }
    draft.ignore(&mut fields, &ADVICE);
    fields.take("metadata");
    if fields.take("truncation").is_some_and(|mode| mode.value.inner() == b"auto") {
        draft.note_ignored("truncation");
    }
    if let Some(include) = fields.take("include")
        && let Some(asked) = include.item_that_is("message.output_text.logprobs")?
    {
        return Err(asked.untranslatable("asks for log probabilities"));
    }

    let conversation = Conversation::new(to);
    let mut reader = Reader {
        conversation,
        tools: ToolList::default(),
        namespaces: HashMap::new(),
        effort: None,
        format: None,
        draft,
    };
    reader.configure(&mut fields)?;
    if let Some(tools) = fields.take("tools") {
        reader.declare_all(&tools)?;
    }
    if let Some(instructions) = fields.take("instructions") {
        reader.conversation.system(Part::Text(instructions.text()?.into()));
    }
    match fields.require("input")? {
        input if input.is_text() => reader.conversation.user(Part::Text(input.text()?.into())),
        input => input.items()?.try_for_each(|item| reader.add_item(&item))?,
    }
    let choice = fields.take("tool_choice").map(|choice| reader.choose(&choice)).transpose()?;
    let is_parallel = fields.take("parallel_tool_calls").map(|node| node.value.is_truthy());

    let Reader { conversation, tools, effort, format, draft, .. } = reader;
    conversation.finish(draft);
    draft.set_cap(fields.take("max_output_tokens"), to);
    tools.write(choice, is_parallel, &mut draft.body);
    draft
        .body
        .add_some("response_format", format.as_ref().map(response_format).transpose()?.flatten());
    if let Some(effort) = effort {
        draft.set_chat_reasoning(
            &fields,
            ReasoningRequest::of_effort(effort.text()?),
            to,
            "reasoning",
        );
    }
    draft.pass_on(fields);
    Ok(Form::Responses { echo: echo::of(Value::object_in(body)?, origin) })
}

impl<'b> Reader<'_, 'b> {
    /// Reads `reasoning` and `text`, of the request or of a `configuration_update`.
    fn configure(&mut self, members: &mut Members<'b>) -> Result<()> {
        if let Some(reasoning) = members.take("reasoning") {
            self.effort = reasoning.object()?.take("effort").or(self.effort.take());
        }
        if let Some(text) = members.take("text") {
            let mut text = text.object()?;
            self.format = text.take("format").or(self.format.take());
            if text.take("verbosity").is_some() {
                self.draft.note_ignored("text.verbosity");
            }
        }
        Ok(())
    }

    fn add_item(&mut self, item: &Node<'b>) -> Result<()> {
        let mut members = item.object()?;
        let is_bare_reference =
            item.value.pick(["type", "role"]).iter().all(|value| value.is_null());
        match members
            .text_or("type", if is_bare_reference { "item_reference" } else { "message" })?
        {
            "message" => self.add_message(item, members)?,
            // What another agent of the same client has said.
            "agent_message" => {
                self.conversation
                    .user(Part::Text(format!("Message from {}:", members.text("author")?)));
                for part in parts(&members.require("content")?)? {
                    self.conversation.user(part);
                }
            }
            "current_time_reminder" => self
                .conversation
                .user(Part::Text(format!("The time is {}.", members.text("current_time")?))),
            "reasoning" => {
                let answer = self.conversation.answer();
                let [content, summary] = ["content", "summary"]
                    .map(|name| members.take(name).filter(|node| node.value.is_truthy()));
                for part in content.or(summary).iter().flat_map(|node| node.value.items()) {
                    answer.reasoning += &part.get("text").escaped();
                }
                self.conversation.unseal(members.take("encrypted_content"));
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let (kind, arguments) = if kind == "function_call" {
                    (ToolKind::Function, string(members.text("arguments")?))
                } else {
                    let input = Object::default().text("input", members.text("input")?);
                    (ToolKind::Custom, quoted(&input.to_string()))
                };
                let function = self.function_named(&mut members, kind)?;
                self.conversation.answer().call(members.text("call_id")?, &function, &arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = parts(&members.require("output")?)?;
                self.conversation.result(members.text("call_id")?, "", output);
            }
            "additional_tools" => self.declare_all(&members.require("tools")?)?,
            "configuration_update" => {
                self.configure(&mut members)?;
                if let Some(update) = members.take("tools") {
                    self.update_tools(&update)?;
                }
            }
            kind if HOSTED_ITEMS.contains(&kind) => {}
            kind => match BUILTIN_TOOLS
                .iter()
                .find(|tool| [tool.call_type, tool.output_type].contains(&kind))
            {
                Some(tool) => self.add_builtin_item(tool, kind == tool.call_type, members)?,
                None => return Err(item.of_unknown_type(kind)),
            },
        }
        Ok(())
    }

    fn add_message(&mut self, item: &Node<'_>, mut members: Members<'_>) -> Result<()> {
        let role = members.require("role")?;
        let conversation = &mut self.conversation;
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
        Ok(())
    }

    /// A call of a built-in tool, or its output.
    fn add_builtin_item(
        &mut self,
        tool: &'static BuiltinTool,
        is_call: bool,
        mut members: Members<'_>,
    ) -> Result<()> {
        let found = members.take("tools");
        if let Some(found) = &found {
            self.declare_all(found)?;
        }
        if members.text_or("execution", "client")? != "client" {
            return Ok(());
        }
        // The output of `local_shell` has its call's id as its own.
        let call_id = members.take("call_id").map_or_else(|| members.text("id"), |id| id.text())?;
        if is_call {
            let function = self.draft.tool_names.function_for(ToolName::builtin(tool));
            let arguments = quoted(&members.require(tool.payload)?.to_string());
            self.conversation.answer().call(call_id, &function, &arguments);
            return Ok(());
        }
        let output = match (found, members.take("output")) {
            (Some(found), _) => {
                format!("These tools can now be called: {}", self.functions_in(&found)?.join(", "))
            }
            (None, Some(output)) if output.is_text() => output.text()?.into(),
            (None, Some(output)) => escaped(&output.to_string()),
            (None, None) => members.text_or("status", "")?.into(),
        };
        self.conversation.result(call_id, "", vec![Part::Text(output)]);
        Ok(())
    }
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
            "summary_text" | "reasoning_text" => Part::Text(members.text("text")?.into()),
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

fn response_format(format: &Node<'_>) -> Result<Option<Object>> {
    let mut members = format.object()?;
    match members.text("type")? {
        "text" => Ok(None),
        "json_object" => Ok(Some(Object::of_type("json_object"))),
        "json_schema" => Ok(Some(chat::json_schema(members.add_rest_to(Object::default())))),
        kind => Err(format.of_unknown_type(kind)),
    }
}
