//! Writes chat's chunks.

use super::{Counts, Kind, Label, Stop, Writer, send};
use crate::api::translate::tool_names::ToolNames;
use crate::api::write::Object;

pub(super) struct ToChat {
    wants_usage: bool,
    tool_names: ToolNames,
    head: Object,
    calls: usize,
    /// The name of the open block's text, unless that is a call.
    field: Option<&'static str>,
    is_empty: bool,
    /// The `thinking_blocks`. They go in one chunk, since OpenAI's SDK cannot join lists that have no `index`.
    sealed: String,
}

impl ToChat {
    pub fn new(wants_usage: bool, tool_names: ToolNames) -> ToChat {
        ToChat {
            wants_usage,
            tool_names,
            head: Object::default(),
            calls: 0,
            field: None,
            is_empty: true,
            sealed: String::new(),
        }
    }

    fn chunk(&self, delta: Object, finish_reason: &str, out: &mut Vec<u8>) {
        let choice = Object::default()
            .with("index", 0)
            .with("delta", delta)
            .with("finish_reason", finish_reason);
        send(None, &self.head.clone().with("choices", format_args!("[{choice}]")), out);
    }

    fn call(&self, fill: impl FnOnce(Object) -> Object, out: &mut Vec<u8>) {
        let call = fill(Object::default().with("index", self.calls - 1));
        self.chunk(Object::default().with("tool_calls", format_args!("[{call}]")), "null", out);
    }
}

impl Writer for ToChat {
    fn begin(&mut self, Label { id, model, created, .. }: &Label, out: &mut Vec<u8>) {
        let head = Object::default()
            .text("id", format_args!("chatcmpl-{id}"))
            .text("object", "chat.completion.chunk");
        self.head = head.with("created", created).text("model", model);
        self.chunk(Object::default().text("role", "assistant"), "null", out);
    }

    fn open(&mut self, kind: &Kind, out: &mut Vec<u8>) {
        self.is_empty = true;
        self.field = match kind {
            Kind::Text => Some("content"),
            Kind::Refusal => Some("refusal"),
            Kind::Reasoning | Kind::NamedReasoning => Some("reasoning_content"),
            Kind::Sealed(sealed) => {
                if !self.sealed.is_empty() {
                    self.sealed.push(',');
                }
                self.sealed += &sealed.json;
                Some("reasoning_content")
            }
            Kind::Call { id, name } => {
                let name = self.tool_names.tool_of(name).name;
                let function = Object::default().text("name", name).text("arguments", "");
                self.calls += 1;
                self.call(
                    |call| call.text("id", id).text("type", "function").with("function", function),
                    out,
                );
                None
            }
        };
    }

    fn text(&mut self, text: &str, out: &mut Vec<u8>) {
        self.is_empty = false;
        match self.field {
            Some(field) => self.chunk(Object::default().text(field, text), "null", out),
            None => self
                .call(|call| call.with("function", Object::default().text("arguments", text)), out),
        }
    }

    /// Clients parse a call's arguments, even if there are none.
    fn close(&mut self, out: &mut Vec<u8>) {
        if self.field.is_none() && self.is_empty {
            self.text("{}", out);
        }
    }

    fn end(&mut self, stop: &Stop, counts: Counts, _now: i64, out: &mut Vec<u8>) {
        let reason = match stop {
            Stop::Finished | Stop::Sequence(_) => r#""stop""#,
            Stop::Calls => r#""tool_calls""#,
            Stop::Length => r#""length""#,
            Stop::Filtered => r#""content_filter""#,
        };
        if !self.sealed.is_empty() {
            let blocks =
                Object::default().with("thinking_blocks", format_args!("[{}]", self.sealed));
            self.chunk(blocks, "null", out);
        }
        self.chunk(Object::default(), reason, out);
        if self.wants_usage {
            let of_input = Object::default()
                .with_some("cached_tokens", counts.cached)
                .with_some("cache_write_tokens", counts.cache_write);
            let usage = Object::default()
                .with("prompt_tokens", counts.input)
                .with("completion_tokens", counts.output)
                .with("total_tokens", counts.input + counts.output)
                .with("prompt_tokens_details", of_input)
                .with(
                    "completion_tokens_details",
                    Object::default().with_some("reasoning_tokens", counts.reasoning),
                );
            send(None, &self.head.clone().with("choices", "[]").with("usage", usage), out);
        }
        out.extend(b"data: [DONE]\n\n");
    }

    fn size(&self) -> usize {
        self.sealed.len()
    }
}
