//! Writes Anthropic's events.

use super::{Counts, Kind, Label, Stop, Writer, send};
use crate::protocol::translate::write::{Object, string};

#[derive(Default)]
pub(super) struct ToMessages {
    index: usize,
    /// The type of the open block's deltas, and the name of their text.
    delta: (&'static str, &'static str),
}

impl Writer for ToMessages {
    /// The counts are not known yet. The last event has them all.
    fn begin(&mut self, Label { id, model, .. }: &Label, out: &mut Vec<u8>) {
        let message = Object::of_type("message")
            .text("id", format_args!("msg_{id}"))
            .text("role", "assistant")
            .text("model", model)
            .with("content", "[]")
            .with("stop_reason", "null")
            .with("stop_sequence", "null")
            .with("usage", r#"{"input_tokens":0,"output_tokens":0}"#);
        event("message_start", |it| it.with("message", message), out);
    }

    /// Only Anthropic can sign thinking, so the signature stays empty.
    fn open(&mut self, kind: &Kind, out: &mut Vec<u8>) {
        let block;
        (block, self.delta) = match kind {
            Kind::Text | Kind::Refusal => {
                (Object::of_type("text").text("text", ""), ("text_delta", "text"))
            }
            Kind::Reasoning | Kind::Sealed(_) => (
                Object::of_type("thinking").text("thinking", "").text("signature", ""),
                ("thinking_delta", "thinking"),
            ),
            Kind::Call { id, name } => (
                Object::of_type("tool_use").text("id", id).text("name", name).with("input", "{}"),
                ("input_json_delta", "partial_json"),
            ),
        };
        event(
            "content_block_start",
            |it| it.with("index", self.index).with("content_block", block),
            out,
        );
    }

    fn text(&mut self, text: &str, out: &mut Vec<u8>) {
        let delta = Object::of_type(self.delta.0).text(self.delta.1, text);
        event("content_block_delta", |it| it.with("index", self.index).with("delta", delta), out);
    }

    fn close(&mut self, out: &mut Vec<u8>) {
        event("content_block_stop", |it| it.with("index", self.index), out);
        self.index += 1;
    }

    fn end(&mut self, stop: &Stop, counts: Counts, out: &mut Vec<u8>) {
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
        let in_cache = counts.cached.unwrap_or(0) + counts.cache_write.unwrap_or(0);
        let usage = Object::default()
            .with("input_tokens", counts.input.saturating_sub(in_cache))
            .with_some("cache_read_input_tokens", counts.cached)
            .with_some("cache_creation_input_tokens", counts.cache_write)
            .with("output_tokens", counts.output)
            .with_some(
                "output_tokens_details",
                counts.reasoning.map(|it| Object::default().with("thinking_tokens", it)),
            );
        event("message_delta", |it| it.with("delta", delta).with("usage", usage), out);
        event("message_stop", |it| it, out);
    }
}

fn event(name: &str, fill: impl FnOnce(Object) -> Object, out: &mut Vec<u8>) {
    send(Some(name), &fill(Object::of_type(name)), out);
}
