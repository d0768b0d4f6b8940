//! Writes a chat request.
//!
//! What is written for a turn depends on nothing that follows it, so a conversation keeps its prefix.

use super::node::{Members, Node};
use super::{Destination, Draft};
use crate::protocol::dialect::Reasoning;
use crate::protocol::route::Route;
use crate::protocol::translate::write::{Object, array, string};

const PARAGRAPH: &str = r"\n\n";

/// All texts have their escapes.
pub(super) struct Conversation<'a> {
    to: Destination<'a>,
    system: Vec<String>,
    messages: Vec<String>,
    /// It is written last in its turn, since results must follow their calls at once.
    user: Vec<Part>,
    answer: Option<Answer>,
}

pub(super) enum Part {
    Text(String),
    Other(Object),
}

#[derive(Default)]
pub(super) struct Answer {
    pub text: String,
    pub reasoning: String,
    /// Anthropic's own thinking blocks, with their signatures.
    pub sealed: Vec<String>,
    calls: Vec<String>,
}

impl Part {
    pub fn image(url: impl std::fmt::Display, detail: Option<Node<'_>>) -> Part {
        let image = Object::default().text("url", url).with_some("detail", detail);
        Part::Other(Object::of_type("image_url").with("image_url", image))
    }

    pub fn file(file: Object) -> Part {
        Part::Other(Object::of_type("file").with("file", file))
    }
}

impl Answer {
    pub fn call(&mut self, id: &str, name: &str, arguments: &str) {
        let function = Object::default().text("name", name).with("arguments", arguments);
        self.calls.push(
            Object::of_type("function").text("id", id).with("function", function).to_string(),
        );
    }
}

impl<'a> Conversation<'a> {
    pub fn new(to: Destination<'a>) -> Conversation<'a> {
        Conversation {
            to,
            system: Vec::new(),
            messages: Vec::new(),
            user: Vec::new(),
            answer: None,
        }
    }

    /// Many templates take a system message only in first place, so a later one is the user's text.
    pub fn system(&mut self, part: Part) {
        match part {
            Part::Text(text)
                if self.messages.is_empty() && self.user.is_empty() && self.answer.is_none() =>
            {
                self.system.push(text)
            }
            part => self.user(part),
        }
    }

    pub fn user(&mut self, part: Part) {
        self.end_answer();
        self.user.push(part);
    }

    pub fn answer(&mut self) -> &mut Answer {
        self.end_user();
        self.answer.get_or_insert_default()
    }

    /// A tool's message holds only text, so its images follow as the user's.
    pub fn result(&mut self, call_id: &str, prefix: &str, parts: Vec<Part>) {
        self.end_answer();
        let mut texts = Vec::new();
        for part in parts {
            match part {
                Part::Text(text) => texts.push(text),
                other => self.user.push(other),
            }
        }
        let message = Object::default().text("role", "tool").text("tool_call_id", call_id);
        self.messages.push(
            message.text("content", format_args!("{prefix}{}", texts.join(PARAGRAPH))).to_string(),
        );
    }

    pub fn finish(mut self) -> String {
        // An agent whose stream was cut sends back the thoughts that it had, which are no answer to continue.
        self.answer.take_if(|it| it.text.is_empty() && it.calls.is_empty());
        self.end_answer();
        self.end_user();
        if !self.system.is_empty() {
            let system = Object::default()
                .text("role", "system")
                .text("content", self.system.join(PARAGRAPH));
            self.messages.insert(0, system.to_string());
        }
        array(&self.messages)
    }

    fn end_user(&mut self) {
        let parts = std::mem::take(&mut self.user);
        let texts =
            parts.iter().map(|part| if let Part::Text(text) = part { Some(&**text) } else { None });
        let content = match texts.collect::<Option<Vec<_>>>() {
            _ if parts.is_empty() => return,
            Some(texts) => string(texts.join(PARAGRAPH)),
            None => array(&Vec::from_iter(parts.iter().map(|part| match part {
                Part::Text(text) => Object::of_type("text").text("text", text).to_string(),
                Part::Other(other) => other.to_string(),
            }))),
        };
        self.messages
            .push(Object::default().text("role", "user").with("content", content).to_string());
    }

    fn end_answer(&mut self) {
        let Some(Answer { text, reasoning, sealed, calls }) = self.answer.take() else { return };
        let mut message = Object::default().text("role", "assistant").text("content", text);
        // A hosted API refuses a field that it does not know.
        if !reasoning.is_empty() && !self.to.dialect.hosted {
            message.add("reasoning_content", string(reasoning));
        }
        if !sealed.is_empty() && self.to.route == Route::Messages {
            message.add("thinking_blocks", array(&sealed));
        }
        if !calls.is_empty() {
            message.add("tool_calls", array(&calls));
        }
        self.messages.push(message.to_string());
    }
}

pub(super) fn tool(function: Object) -> String {
    Object::of_type("function").with("function", function).to_string()
}

pub(super) fn named_choice(name: &str) -> String {
    tool(Object::default().text("name", name))
}

pub(super) fn json_schema(schema: Object) -> Object {
    Object::of_type("json_schema").with("json_schema", schema)
}

impl Draft {
    /// Engines refuse a choice among no tools.
    pub(super) fn set_tools(
        &mut self,
        tools: &[String],
        choice: Option<String>,
        is_parallel: Option<bool>,
    ) {
        if !tools.is_empty() {
            self.body.add("tools", array(tools));
            self.body.add_some("tool_choice", choice);
            self.body.add_some("parallel_tool_calls", is_parallel);
        } else {
            self.body.add_some(
                "tool_choice",
                choice.filter(|it| !["\"auto\"", "\"none\""].contains(&&**it)),
            );
        }
    }

    pub(super) fn set_cap(&mut self, cap: Option<Node<'_>>, to: Destination<'_>) {
        self.body.add_some(to.dialect.chat_caps[0].into(), cap);
    }

    /// `field` is where the client asked for it.
    pub(super) fn set_reasoning(
        &mut self,
        fields: &mut Members<'_>,
        (is_on, effort): (Option<bool>, Option<&str>),
        to: Destination<'_>,
        field: &'static str,
    ) {
        let is_on = is_on.or(effort.map(|effort| effort != "none"));
        let Some(is_on) = is_on else { return };
        let effort = effort.filter(|&effort| is_on || effort == "none");
        match to.dialect.reasoning {
            Reasoning::TemplateVariables => match fields.take("chat_template_kwargs") {
                Some(own) => {
                    self.body.add("chat_template_kwargs", own);
                    self.ignored.push(field);
                }
                None => {
                    let variables = Object::default().with("enable_thinking", is_on);
                    self.body.add(
                        "chat_template_kwargs",
                        variables
                            .with_some("reasoning_effort", effort.filter(|_| is_on).map(string)),
                    );
                }
            },
            Reasoning::Effort if effort.is_some() => {
                self.body.add_some("reasoning_effort", effort.map(string))
            }
            // A model that cannot reason refuses the field, so it is sent only if the client named an effort.
            Reasoning::Effort => self.ignored.push(field),
        }
    }
}
