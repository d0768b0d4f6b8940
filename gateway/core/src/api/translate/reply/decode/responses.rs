//! Reads the events of OpenAI's Responses, or a whole response.

use super::Decoder;
use crate::api::endpoint::Protocol;
use crate::api::reply::Malformed;
use crate::api::sealed::Sealed;
use crate::api::translate::reply::Stop;
use crate::api::translate::reply::blocks::{Blocks, Kind};
use crate::api::write::{Object, written};
use crate::wire::json::Value;

impl Decoder {
    pub(super) fn responses(
        &mut self,
        event: Value<'_>,
        blocks: &mut Blocks,
    ) -> Result<(), Malformed> {
        let [kind, index, delta, item, response] =
            event.pick(["type", "output_index", "delta", "item", "response"]);
        let index = index.as_i64();
        let text = delta.escaped();
        match kind.inner() {
            b"response.created" => self.note_model(response.get("model")),
            b"response.output_text.delta" => self.add_delta(Kind::Text, &text, blocks)?,
            b"response.refusal.delta" => self.add_delta(Kind::Refusal, &text, blocks)?,
            b"response.reasoning_summary_text.delta"
            | b"response.reasoning_text.delta"
            | b"response.reasoning.delta" => self.add_delta(Kind::Reasoning, &text, blocks)?,
            b"response.function_call_arguments.delta" => {
                blocks.add_to_call(index, "", "", &text)?
            }
            b"response.output_item.added" => {
                let [kind, id, name] = item.pick(["type", "call_id", "name"]);
                match kind.inner() {
                    b"function_call" => {
                        blocks.add_to_call(index, &id.escaped(), &name.escaped(), "")?
                    }
                    b"reasoning" => self.has_reasoning_deltas = false,
                    b"message" => self.has_text_deltas = false,
                    _ => {}
                }
            }
            b"response.output_item.done" => self.finished_item(index, item, blocks)?,
            b"response.completed" | b"response.incomplete" => self.note_status(response),
            b"" => {
                self.note_model(event.get("model"));
                for (index, item) in (0..).zip(event.get("output").items()) {
                    self.finished_item(Some(index), item, blocks)?;
                }
                self.note_status(event);
            }
            _ => {}
        }
        Ok(())
    }

    fn add_delta(&mut self, kind: Kind, text: &str, blocks: &mut Blocks) -> Result<(), Malformed> {
        let has_deltas = if kind == Kind::Reasoning {
            &mut self.has_reasoning_deltas
        } else {
            &mut self.has_text_deltas
        };
        *has_deltas |= !text.is_empty();
        blocks.add_text(kind, text)
    }

    /// Takes a finished item's text only if none came as deltas. llama.cpp finishes all its items together, at the end.
    fn finished_item(
        &mut self,
        index: Option<i64>,
        item: Value<'_>,
        blocks: &mut Blocks,
    ) -> Result<(), Malformed> {
        let [kind, content, summary, encrypted, id, name, arguments] = item.pick([
            "type",
            "content",
            "summary",
            "encrypted_content",
            "call_id",
            "name",
            "arguments",
        ]);
        match kind.inner() {
            b"message" if !self.has_text_deltas => {
                for [text, refusal] in content.items().map(|part| part.pick(["text", "refusal"])) {
                    blocks.add_text(Kind::Text, &text.escaped())?;
                    blocks.add_text(Kind::Refusal, &refusal.escaped())?;
                }
            }
            b"function_call" if !blocks.has_arguments(index, &id.escaped()) => {
                blocks.add_to_call(index, &id.escaped(), &name.escaped(), &arguments.escaped())?
            }
            b"reasoning" => {
                for part in
                    summary.items().chain(content.items()).filter(|_| !self.has_reasoning_deltas)
                {
                    blocks.add_text(Kind::Reasoning, &part.get("text").escaped())?;
                }
                // With its id, OpenAI would also want the id of the item that followed it.
                if encrypted.is_truthy() {
                    let item = Object::of_type("reasoning")
                        .with("summary", "[]")
                        .with("encrypted_content", written(encrypted));
                    blocks.push(Kind::Sealed(Sealed {
                        origin: Protocol::Responses,
                        json: item.to_string(),
                    }))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn note_status(&mut self, response: Value<'_>) {
        let [status, details] = response.pick(["status", "incomplete_details"]);
        self.stop = match (status.inner(), details.get("reason").inner()) {
            (b"incomplete", b"content_filter") => Stop::Filtered,
            (b"incomplete", _) => Stop::Length,
            _ => Stop::Finished,
        };
    }
}
