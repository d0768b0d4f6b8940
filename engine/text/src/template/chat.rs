//! From a client's chat to a prompt, and the parser for the reply to it.

use serde_json::{Map, Value};

use super::probe::{CallHistory, Reasoning, ToolSupport};
use super::{Effort, Template, history, repair};
use crate::formats::{CallFormat, GEMMA_4, GPT_OSS, HERMES};
use crate::{OutputParser, Tool, Vocabulary};

/// A chat as the client gave it. Each message's content is one text, and each call's arguments are parsed.
#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Value>,
    /// The tools that the prompt describes.
    pub tools: Vec<Value>,
    /// The client's variables for the template.
    pub variables: Map<String, Value>,
    pub effort: Option<Effort>,
}

pub struct Prompt {
    /// For [`Vocabulary::encode_rendered`]. Only the template's own text spells control tokens.
    pub text: String,
    pub parser: OutputParser,
}

#[derive(Debug, PartialEq, Eq)]
pub enum PromptError {
    /// The model marks its reasoning in a way that the parser does not know.
    UnreadableReasoning,
    /// A call is allowed, and the model writes calls in a way that the parser does not know.
    UnreadableCalls,
    /// The model's format cannot write this tool's name.
    ToolName(String),
    /// The template has refused the chat, with this message.
    Refused(String),
}

impl Template {
    /// The prompt for the assistant's next turn, in which it may call the `callable` tools.
    pub fn prompt(
        &self,
        mut chat: Chat,
        callable: &[Tool],
        vocabulary: &Vocabulary,
    ) -> Result<Prompt, PromptError> {
        let format = self.call_format();
        if self.reasoning == Reasoning::Unreadable {
            return Err(PromptError::UnreadableReasoning);
        } else if self.tools == ToolSupport::Unreadable && !callable.is_empty() {
            return Err(PromptError::UnreadableCalls);
        } else if let Some(tool) = callable.iter().find(|tool| !format.can_name(&tool.name)) {
            return Err(PromptError::ToolName(tool.name.clone()));
        }
        chat.escape(vocabulary);
        if let Some(effort) = chat.effort {
            self.set_effort(effort, &mut chat.variables);
        }
        self.adapt(&mut chat);
        let mut text = self.render(&chat).or_else(|refusal| {
            repair::repair(&mut chat);
            self.render(&chat).map_err(|_| PromptError::Refused(refusal))
        })?;
        // Gemma 4's template closes a turn that had both text and calls, and then opens no other.
        if format == &GEMMA_4 && text.ends_with("<turn|>\n") {
            text += "<|turn>model\n";
        }
        if chat.variables.get("enable_thinking") == Some(&Value::Bool(false)) {
            self.skip_reasoning(&mut text);
        }
        let mut parser = OutputParser::new(format, callable, self.reasoning.tags(), &text);
        parser.drops_prefix_space = vocabulary.adds_prefix_space();
        Ok(Prompt { text, parser })
    }

    pub(super) fn call_format(&self) -> &'static CallFormat {
        match self.tools {
            _ if self.reasoning == Reasoning::Channel => &GPT_OSS,
            ToolSupport::Native { format, .. } => format,
            ToolSupport::None | ToolSupport::Unreadable => &HERMES,
        }
    }

    /// Rewrites what the template would drop into what it renders.
    fn adapt(&self, Chat { messages, tools, variables, .. }: &mut Chat) {
        if self.loses_later_system_messages {
            history::keep_one_system_message(messages);
        }
        if let Some(tags) = self.reasoning.tags().filter(|tags| tags.is_in_content) {
            history::inline_reasoning(messages, tags);
        }
        match self.tools {
            ToolSupport::None => history::inline_tool_messages(messages, &std::mem::take(tools)),
            ToolSupport::Native { format, placement, history } => {
                match history {
                    CallHistory::Rendered => {}
                    CallHistory::OnePerTurn => {
                        *messages = history::split_parallel_calls(std::mem::take(messages))
                    }
                    CallHistory::Dropped => history::inline_calls(messages, format),
                }
                if placement.place(tools, messages, variables).is_empty() {
                    tools.clear();
                }
            }
            ToolSupport::Unreadable => {}
        }
    }

    fn render(&self, chat: &Chat) -> Result<String, String> {
        self.renderer.render(&chat.messages, &chat.tools, &chat.variables, true)
    }
}

impl Chat {
    fn escape(&mut self, vocabulary: &Vocabulary) {
        for message in &mut self.messages {
            let reply = message["content"].as_str().filter(|_| message["role"] == "assistant");
            let reply = reply.map(|text| vocabulary.escaped_reply(text));
            escape(message, vocabulary);
            if let Some(reply) = reply {
                message["content"] = reply.into();
            }
        }
        for value in self.tools.iter_mut().chain(self.variables.values_mut()) {
            escape(value, vocabulary);
        }
    }
}

/// Every text of the client's, keys too.
fn escape(value: &mut Value, vocabulary: &Vocabulary) {
    match value {
        Value::String(text) => *text = vocabulary.escaped(text),
        Value::Array(items) => {
            for item in items.iter_mut() {
                escape(item, vocabulary);
            }
        }
        Value::Object(members) => {
            *members = std::mem::take(members)
                .into_iter()
                .map(|(key, value)| (vocabulary.escaped(&key), value))
                .collect();
            for member in members.values_mut() {
                escape(member, vocabulary);
            }
        }
        _ => {}
    }
}
