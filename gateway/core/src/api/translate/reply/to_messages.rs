//! Writes Anthropic's events.

use super::{Counts, Kind, Label, Stop, Writer, send};
use crate::api::sealed::NAMED_REASONING;
use crate::api::translate::call_ids::for_messages_client;
use crate::api::translate::tool_names::ToolNames;
use crate::api::write::{Object, string};

pub(super) struct ToMessages {
    tool_names: ToolNames,
    index: usize,
    /// The type of the open block's deltas, and the name of their text.
    delta: (&'static str, &'static str),
    /// What the open thinking block ends with.
    signature: Option<&'static str>,
}

impl ToMessages {
    pub fn new(tool_names: ToolNames) -> ToMessages {
        ToMessages { tool_names, index: 0, delta: ("", ""), signature: None }
    }

    fn send_delta(&self, delta: Object, out: &mut Vec<u8>) {
        event(
            "content_block_delta",
            |data| data.with("index", self.index).with("delta", delta),
            out,
        );
    }
}

impl Writer for ToMessages {
    /// The protocol has no way to say that the prompt's count is not known yet. The last event has it.
    fn begin(&mut self, Label { id, model, input, .. }: &Label, out: &mut Vec<u8>) {
        let message = Object::of_type("message")
            .text("id", format_args!("msg_{id}"))
            .text("role", "assistant")
            .text("model", model)
            .with("content", "[]")
            .with("stop_reason", "null")
            .with("stop_sequence", "null")
            .with("usage", input_usage(input.unwrap_or_default()).with("output_tokens", 0));
        event("message_start", |data| data.with("message", message), out);
    }

    /// Only Anthropic can sign thinking, so a signature is empty, or else one of Tacho's own marks.
    fn open(&mut self, kind: &Kind, out: &mut Vec<u8>) {
        self.signature = (*kind == Kind::NamedReasoning).then_some(NAMED_REASONING);
        let block;
        (block, self.delta) = match kind {
            Kind::Text | Kind::Refusal => {
                (Object::of_type("text").text("text", ""), ("text_delta", "text"))
            }
            Kind::Reasoning | Kind::NamedReasoning => (
                Object::of_type("thinking").text("thinking", "").text("signature", ""),
                ("thinking_delta", "thinking"),
            ),
            Kind::Sealed(sealed) => {
                (Object::of_type("redacted_thinking").text("data", sealed.encoded()), ("", ""))
            }
            Kind::Call { id, name } => (
                Object::of_type("tool_use")
                    .text("id", for_messages_client(id))
                    .text("name", self.tool_names.tool_of(name).name)
                    .with("input", "{}"),
                ("input_json_delta", "partial_json"),
            ),
        };
        event(
            "content_block_start",
            |data| data.with("index", self.index).with("content_block", block),
            out,
        );
    }

    fn text(&mut self, text: &str, out: &mut Vec<u8>) {
        self.send_delta(Object::of_type(self.delta.0).text(self.delta.1, text), out);
    }

    fn close(&mut self, out: &mut Vec<u8>) {
        if let Some(signature) = self.signature {
            self.send_delta(Object::of_type("signature_delta").text("signature", signature), out);
        }
        event("content_block_stop", |data| data.with("index", self.index), out);
        self.index += 1;
    }

    fn end(&mut self, stop: &Stop, counts: Counts, _now: i64, out: &mut Vec<u8>) {
        let (reason, sequence) = match stop {
            Stop::Finished => ("end_turn", None),
            Stop::Sequence(sequence) => ("stop_sequence", Some(string(sequence))),
            Stop::Calls => ("tool_use", None),
            Stop::Length => ("max_tokens", None),
            Stop::Filtered => ("refusal", None),
        };
        let delta = Object::default()
            .text("stop_reason", reason)
            .with("stop_sequence", sequence.unwrap_or("null".into()));
        let usage = input_usage(counts).with("output_tokens", counts.output).with_some(
            "output_tokens_details",
            counts.reasoning.map(|tokens| Object::default().with("thinking_tokens", tokens)),
        );
        event("message_delta", |data| data.with("delta", delta).with("usage", usage), out);
        event("message_stop", |data| data, out);
    }
}

/// `input_tokens` leaves out what was read from the cache and what was written to it.
fn input_usage(counts: Counts) -> Object {
    let in_cache = counts.cached.unwrap_or(0) + counts.cache_write.unwrap_or(0);
    Object::default()
        .with("input_tokens", counts.input.saturating_sub(in_cache))
        .with_some("cache_read_input_tokens", counts.cached)
        .with_some("cache_creation_input_tokens", counts.cache_write)
}

fn event(name: &str, fill: impl FnOnce(Object) -> Object, out: &mut Vec<u8>) {
    send(Some(name), &fill(Object::of_type(name)), out);
}
