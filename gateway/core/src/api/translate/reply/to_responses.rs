//! Writes the events of OpenAI's Responses. The last one repeats the whole output, so all of that is held.

use super::{Counts, Kind, Label, Stop, Writer, send};
use crate::api::sealed::NAMED_REASONING;
use crate::api::translate::tool_names::{BuiltinTool, ToolKind, ToolName, ToolNames};
use crate::api::write::{Object, array, input_object, string};
use crate::wire::json::Value;

pub(super) struct ToResponses {
    /// What a response repeats of its request. It gains all else that stays the same from event to event.
    echo: Object,
    tool_names: ToolNames,
    id: String,
    sequence: u64,
    items: Vec<String>,
    open: Item,
    size: usize,
}

#[derive(Default)]
struct Item {
    shape: Shape,
    id: String,
    /// The item, but for its text and its status.
    head: Object,
    text: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Shape {
    #[default]
    Text,
    Refusal,
    Reasoning,
    Sealed,
    Function,
    Custom,
    /// A built-in tool's call has no events for its text.
    Builtin(&'static BuiltinTool),
}

impl Shape {
    /// What its events are named after, and the name of its text.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Shape::Text => ("output_text", "text"),
            Shape::Refusal => ("refusal", "refusal"),
            Shape::Reasoning | Shape::Sealed => ("reasoning_text", "text"),
            Shape::Function => ("function_call_arguments", "arguments"),
            Shape::Custom => ("custom_tool_call_input", "input"),
            Shape::Builtin(tool) => (tool.call_type, tool.payload),
        }
    }

    fn has_a_part(self) -> bool {
        matches!(self, Shape::Text | Shape::Refusal | Shape::Reasoning)
    }
}

impl Item {
    fn part(&self) -> Object {
        let (kind, name) = self.shape.names();
        let part = Object::of_type(kind).text(name, &self.text);
        if self.shape == Shape::Text {
            part.with("annotations", "[]").with("logprobs", "[]")
        } else {
            part
        }
    }

    fn written(&self, is_done: bool) -> Object {
        let item =
            self.head.clone().text("status", if is_done { "completed" } else { "in_progress" });
        match self.shape {
            Shape::Function | Shape::Custom => item.text(self.shape.names().1, &self.text),
            // An event is one line, and outside its strings JSON may have line ends.
            Shape::Builtin(tool) => {
                item.with(tool.payload, input_object(&self.text).replace(['\n', '\r'], " "))
            }
            shape if is_done && shape.has_a_part() => {
                item.with("content", format_args!("[{}]", self.part()))
            }
            _ => item.with("content", "[]"),
        }
    }
}

impl ToResponses {
    pub fn new(echo: Object, tool_names: ToolNames) -> ToResponses {
        let size = echo.len();
        ToResponses {
            echo,
            tool_names,
            id: String::new(),
            sequence: 0,
            items: Vec::new(),
            open: Item::default(),
            size,
        }
    }

    fn event(&mut self, name: &str, fill: impl FnOnce(Object) -> Object, out: &mut Vec<u8>) {
        let name = format!("response.{name}");
        send(
            Some(&name),
            &fill(Object::of_type(&name).with("sequence_number", self.sequence)),
            out,
        );
        self.sequence += 1;
    }

    /// An event about what is inside the open item.
    fn inner_event(&mut self, name: &str, fill: impl FnOnce(Object) -> Object, out: &mut Vec<u8>) {
        let id = self.open.id.clone();
        let index = self.items.len();
        let shape = self.open.shape;
        let place = |event: Object| {
            let event = event.text("item_id", id).with("output_index", index);
            let logprobs = name.starts_with("output_text").then_some("[]");
            fill(
                event
                    .with_some("content_index", shape.has_a_part().then_some(0))
                    .with_some("logprobs", logprobs),
            )
        };
        self.event(name, place, out);
    }

    fn item_event(&mut self, name: &str, item: &Object, out: &mut Vec<u8>) {
        let index = self.items.len();
        self.event(name, |data| data.with("output_index", index).with("item", item), out);
    }

    fn delta(&mut self, text: &str, out: &mut Vec<u8>) {
        self.inner_event(
            &format!("{}.delta", self.open.shape.names().0),
            |data| data.text("delta", text),
            out,
        );
    }

    fn call(&self, call_id: &str, function: &str) -> (Shape, &'static str, Object) {
        let ToolName { namespace, name, kind } = self.tool_names.tool_of(function);
        let head = |kind| Object::of_type(kind).text("call_id", call_id);
        let namespace = Some(namespace).filter(|namespace| !namespace.is_empty()).map(string);
        let named = |kind| head(kind).text("name", name).with_some("namespace", namespace);
        match kind {
            ToolKind::Function => (Shape::Function, "fc", named("function_call")),
            ToolKind::Custom => (Shape::Custom, "ctc", named("custom_tool_call")),
            ToolKind::Builtin(tool) => {
                let execution = (tool.name == "tool_search").then(|| string("client"));
                (
                    Shape::Builtin(tool),
                    "btc",
                    head(tool.call_type).with_some("execution", execution),
                )
            }
        }
    }
}

impl Writer for ToResponses {
    fn begin(&mut self, Label { id, model, created, .. }: &Label, out: &mut Vec<u8>) {
        self.id = id.clone();
        self.echo = std::mem::take(&mut self.echo)
            .text("id", format_args!("resp_{id}"))
            .text("object", "response")
            .with("created_at", created)
            .text("model", model)
            .with("error", "null");
        let mut response = self.echo.clone().text("status", "in_progress").with("output", "[]");
        for name in ["completed_at", "incomplete_details", "usage"] {
            response.add(name, "null");
        }
        for name in ["created", "in_progress"] {
            self.event(name, |data| data.with("response", &response), out);
        }
    }

    fn open(&mut self, kind: &Kind, out: &mut Vec<u8>) {
        let message = || Object::of_type("message").text("role", "assistant");
        let reasoning = || Object::of_type("reasoning").with("summary", "[]");
        let (shape, prefix, head) = match kind {
            Kind::Text => (Shape::Text, "msg", message()),
            Kind::Refusal => (Shape::Refusal, "msg", message()),
            Kind::Reasoning => (Shape::Reasoning, "rs", reasoning()),
            Kind::NamedReasoning => {
                (Shape::Reasoning, "rs", reasoning().text("encrypted_content", NAMED_REASONING))
            }
            Kind::Sealed(sealed) => {
                (Shape::Sealed, "rs", reasoning().text("encrypted_content", sealed.encoded()))
            }
            Kind::Call { id, name } => self.call(id, name),
        };
        let id = format!("{prefix}_{}_{}", self.id, self.items.len());
        self.open = Item { shape, head: head.text("id", &id), id, text: String::new() };
        self.item_event("output_item.added", &self.open.written(false), out);
        if shape.has_a_part() {
            let part = self.open.part();
            self.inner_event("content_part.added", |data| data.with("part", part), out);
        }
    }

    /// A custom tool's text can be taken out of its arguments only once they are whole.
    fn text(&mut self, text: &str, out: &mut Vec<u8>) {
        self.open.text += text;
        if !matches!(self.open.shape, Shape::Custom | Shape::Builtin(_)) {
            self.delta(text, out);
        }
    }

    fn close(&mut self, out: &mut Vec<u8>) {
        let shape = self.open.shape;
        if shape == Shape::Custom {
            let arguments =
                serde_json::from_str::<String>(&string(&self.open.text)).unwrap_or_default();
            let input = Value::object_in(arguments.as_bytes())
                .map(|object| object.get("input").escaped().into_owned());
            self.open.text = input
                .ok()
                .filter(|input| !input.is_empty())
                .unwrap_or(std::mem::take(&mut self.open.text));
            self.delta(&self.open.text.clone(), out);
        } else if shape == Shape::Function && self.open.text.is_empty() {
            self.text("{}", out);
        }
        if !matches!(shape, Shape::Sealed | Shape::Builtin(_)) {
            let (kind, name) = shape.names();
            let text = self.open.text.clone();
            self.inner_event(&format!("{kind}.done"), |data| data.text(name, text), out);
        }
        if shape.has_a_part() {
            let part = self.open.part();
            self.inner_event("content_part.done", |data| data.with("part", part), out);
        }
        let item = std::mem::take(&mut self.open).written(true);
        self.item_event("output_item.done", &item, out);
        self.size += item.len();
        self.items.push(item.to_string());
    }

    /// The protocol has no way to say that a count of details is not known.
    fn end(&mut self, stop: &Stop, counts: Counts, now: i64, out: &mut Vec<u8>) {
        let reason = |reason| Object::default().text("reason", reason).to_string();
        let (status, details) = match stop {
            Stop::Length => ("incomplete", reason("max_output_tokens")),
            Stop::Filtered => ("incomplete", reason("content_filter")),
            _ => ("completed", "null".into()),
        };
        let of_input = Object::default()
            .with("cached_tokens", counts.cached.unwrap_or(0))
            .with("cache_write_tokens", counts.cache_write.unwrap_or(0));
        let usage = Object::default()
            .with("input_tokens", counts.input)
            .with("input_tokens_details", of_input)
            .with("output_tokens", counts.output)
            .with(
                "output_tokens_details",
                Object::default().with("reasoning_tokens", counts.reasoning.unwrap_or(0)),
            )
            .with("total_tokens", counts.input + counts.output);
        let response = std::mem::take(&mut self.echo)
            .text("status", status)
            .with(
                "completed_at",
                if status == "completed" { now.to_string() } else { "null".into() },
            )
            .with("incomplete_details", details);
        let response = response.with("output", array(&self.items)).with("usage", usage);
        self.event(status, |data| data.with("response", response), out);
    }

    fn events(&self) -> u64 {
        self.sequence
    }

    fn size(&self) -> usize {
        self.size + self.open.text.len()
    }
}
