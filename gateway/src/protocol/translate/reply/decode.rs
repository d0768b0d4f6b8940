//! Reads an upstream's events, or its whole reply, into blocks.

use super::Stop;
use super::blocks::{Blocks, Kind};
use crate::protocol::json::{Kind as JsonKind, Value, escaped};
use crate::protocol::reply::Malformed;
use crate::protocol::route::Route;
use crate::protocol::translate::write::Object;

/// Chat repeats it in every chunk.
const MAX_MODEL_BYTES: usize = 1_024;

pub(super) struct Decoder {
    route: Route,
    pub model: Option<String>,
    pub stop: Stop,
    /// Anthropic's open thinking block: its text and its signature.
    thinking: Option<(String, String)>,
}

impl Decoder {
    pub fn new(route: Route) -> Decoder {
        Decoder { route, model: None, stop: Stop::default(), thinking: None }
    }

    pub fn size(&self) -> usize {
        self.thinking.as_ref().map_or(0, |(text, signature)| text.len() + signature.len())
    }

    pub fn decode(&mut self, json: &[u8], blocks: &mut Blocks) -> Result<(), Malformed> {
        let event = Value::object_in(json)?;
        if self.route == Route::Messages {
            self.messages(event, blocks)
        } else {
            self.chat(event, blocks)
        }
    }

    fn note_model(&mut self, model: Value<'_>) {
        if self.model.is_none() {
            let is_a_name = (1..=MAX_MODEL_BYTES).contains(&model.escaped().len());
            self.model = is_a_name.then(|| model.escaped().into());
        }
    }

    fn chat(&mut self, chunk: Value<'_>, blocks: &mut Blocks) -> Result<(), Malformed> {
        let [model, choices] = chunk.pick(["model", "choices"]);
        self.note_model(model);
        for choice in choices.items() {
            let [delta, message, reason, by_vllm, by_sglang] =
                choice.pick(["delta", "message", "finish_reason", "stop_reason", "matched_stop"]);
            chat_message(if delta.is_null() { message } else { delta }, !delta.is_null(), blocks)?;
            let sequence =
                [by_vllm, by_sglang].map(Value::escaped).into_iter().find(|it| !it.is_empty());
            self.stop = match reason.inner() {
                b"" => continue,
                b"length" => Stop::Length,
                b"content_filter" => Stop::Filtered,
                _ => sequence.map_or(Stop::Finished, |it| Stop::Sequence(it.into())),
            };
        }
        Ok(())
    }

    fn messages(&mut self, event: Value<'_>, blocks: &mut Blocks) -> Result<(), Malformed> {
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
            b"redacted_thinking" => {
                blocks.push(Kind::Sealed(String::from_utf8_lossy(block.raw()).into()))
            }
            b"tool_use" => {
                blocks.add_to_call(index, &id.escaped(), &name.escaped(), &as_text(input))
            }
            b"input_json_delta" => blocks.add_to_call(index, "", "", &arguments.escaped()),
            _ => Ok(()),
        }
    }

    fn seal(&mut self, blocks: &mut Blocks) -> Result<(), Malformed> {
        let Some((text, signature)) = self.thinking.take().filter(|it| !it.1.is_empty()) else {
            return Ok(());
        };
        let block = Object::of_type("thinking").text("thinking", text).text("signature", signature);
        blocks.push(Kind::Sealed(block.to_string()))
    }

    fn note_stop(&mut self, ending: Value<'_>) {
        self.stop = match ending.get("stop_reason").inner() {
            b"" => return,
            b"max_tokens" | b"model_context_window_exceeded" => Stop::Length,
            b"refusal" => Stop::Filtered,
            _ => Stop::Finished,
        };
    }
}

fn chat_message(message: Value<'_>, is_delta: bool, blocks: &mut Blocks) -> Result<(), Malformed> {
    let [reasoning_content, reasoning, content, refusal, calls] =
        message.pick(["reasoning_content", "reasoning", "content", "refusal", "tool_calls"]);
    // Some engines send the same text under both names.
    let reasoning = if reasoning_content.is_truthy() { reasoning_content } else { reasoning };
    blocks.add_text(Kind::Reasoning, &reasoning.escaped())?;
    blocks.add_text(Kind::Text, &content.escaped())?;
    // Mistral's content may be a list of parts.
    for [text, thinking] in content.items().map(|part| part.pick(["text", "thinking"])) {
        thinking
            .items()
            .try_for_each(|part| blocks.add_text(Kind::Reasoning, &part.get("text").escaped()))?;
        blocks.add_text(Kind::Text, &text.escaped())?;
    }
    blocks.add_text(Kind::Refusal, &refusal.escaped())?;
    for (position, call) in (0..).zip(calls.items()) {
        let [index, id, function] = call.pick(["index", "id", "function"]);
        let [name, arguments] = function.pick(["name", "arguments"]);
        let index = if is_delta { index.as_i64() } else { Some(position) };
        blocks.add_to_call(index, &id.escaped(), &name.escaped(), &as_text(arguments))?;
    }
    Ok(())
}

/// Arguments come as text, or as an object.
fn as_text(arguments: Value<'_>) -> String {
    if arguments.kind() != JsonKind::Object || !arguments.is_truthy() {
        return arguments.escaped().into();
    }
    escaped(&String::from_utf8_lossy(arguments.raw()))
}
