//! Reads Anthropic's events, or a whole message.

use super::{Decoder, as_text};
use crate::api::endpoint::Protocol;
use crate::api::reply::Malformed;
use crate::api::sealed::Sealed;
use crate::api::translate::reply::Stop;
use crate::api::translate::reply::blocks::{Blocks, Kind};
use crate::api::write::{Object, written};
use crate::wire::json::Value;

impl Decoder {
    pub(super) fn messages(
        &mut self,
        event: Value<'_>,
        blocks: &mut Blocks,
    ) -> Result<(), Malformed> {
        let [kind, index, delta, block] = event.pick(["type", "index", "delta", "content_block"]);
        match kind.inner() {
            b"message_start" => self.note_model(event.get("message").get("model")),
            b"content_block_start" => self.block(index.as_i64(), block, blocks)?,
            b"content_block_delta" => self.block(index.as_i64(), delta, blocks)?,
            b"content_block_stop" => self.seal(blocks)?,
            b"message_delta" => self.note_stop(delta),
            b"message" => {
                self.note_model(event.get("model"));
                for (index, block) in (0..).zip(event.get("content").items()) {
                    self.block(Some(index), block, blocks)?;
                    self.seal(blocks)?;
                }
                self.note_stop(event);
            }
            _ => {}
        }
        Ok(())
    }

    /// A block, or a delta to one.
    fn block(
        &mut self,
        index: Option<i64>,
        block: Value<'_>,
        blocks: &mut Blocks,
    ) -> Result<(), Malformed> {
        let [kind, text, thinking, signature, id, name, input, arguments] = block.pick([
            "type",
            "text",
            "thinking",
            "signature",
            "id",
            "name",
            "input",
            "partial_json",
        ]);
        match kind.inner() {
            b"text" | b"text_delta" => blocks.add_text(Kind::Text, &text.escaped()),
            b"thinking" | b"thinking_delta" | b"signature_delta" => {
                let so_far = self.thinking.get_or_insert_default();
                so_far.0 += &thinking.escaped();
                so_far.1 += &signature.escaped();
                blocks.add_text(Kind::Reasoning, &thinking.escaped())
            }
            b"redacted_thinking" => blocks.push(sealed(written(block))),
            b"tool_use" => {
                blocks.add_to_call(index, &id.escaped(), &name.escaped(), &as_text(input))
            }
            b"input_json_delta" => blocks.add_to_call(index, "", "", &arguments.escaped()),
            _ => Ok(()),
        }
    }

    fn seal(&mut self, blocks: &mut Blocks) -> Result<(), Malformed> {
        let Some((text, signature)) =
            self.thinking.take().filter(|(_, signature)| !signature.is_empty())
        else {
            return Ok(());
        };
        let block = Object::of_type("thinking").text("thinking", text).text("signature", signature);
        blocks.push(sealed(block.to_string()))
    }

    fn note_stop(&mut self, ending: Value<'_>) {
        self.stop = match ending.get("stop_reason").inner() {
            b"" => return,
            b"max_tokens"
            | b"model_context_window_exceeded"
            | b"server_timeout"
            | b"pause_turn" => Stop::Length,
            // After either, Anthropic says to discard the reply and to run none of its calls.
            b"refusal" | b"schema_enforcement_failed" => Stop::Filtered,
            _ => Stop::Finished,
        };
    }
}

fn sealed(json: String) -> Kind {
    Kind::Sealed(Sealed { origin: Protocol::Messages, json })
}
