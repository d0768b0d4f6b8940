//! Reads chat's chunks, or a whole completion.

use super::{Decoder, as_text};
use crate::api::endpoint::Protocol;
use crate::api::reply::Malformed;
use crate::api::sealed::{CALL_STATE, MESSAGE_STATE, Sealed};
use crate::api::translate::reply::Stop;
use crate::api::translate::reply::blocks::{Blocks, Kind};
use crate::api::write::{Object, written};
use crate::wire::json::Value;

impl Decoder {
    pub(super) fn chat(&mut self, chunk: Value<'_>, blocks: &mut Blocks) -> Result<(), Malformed> {
        let [model, choices] = chunk.pick(["model", "choices"]);
        self.note_model(model);
        for choice in choices.items() {
            let [delta, message, reason, by_vllm, by_sglang] =
                choice.pick(["delta", "message", "finish_reason", "stop_reason", "matched_stop"]);
            self.chat_message(
                if delta.is_null() { message } else { delta },
                !delta.is_null(),
                blocks,
            )?;
            let sequence =
                [by_vllm, by_sglang].map(Value::escaped).into_iter().find(|text| !text.is_empty());
            self.stop = match reason.inner() {
                b"" => continue,
                b"length" | b"model_length" => Stop::Length,
                b"content_filter" | b"sensitive" => Stop::Filtered,
                // Some routers repeat a plain `stop` with the usage.
                _ if self.stop != Stop::Finished => continue,
                _ => sequence.map_or(Stop::Finished, |text| Stop::Sequence(text.into())),
            };
        }
        Ok(())
    }

    /// Hands over what the upstream has attached to its message so far. Plain text that also came as
    /// `reasoning` goes back under that name, and so is not worth a block.
    pub fn seal_message_state(&mut self, blocks: &mut Blocks) -> Result<(), Malformed> {
        let Some(state) = self.message_state.take() else { return Ok(()) };
        let json = state.finish();
        let [details, extra] = Value::object_in(json.as_bytes())?.pick(MESSAGE_STATE);
        let is_opaque = |entry: Value<'_>| {
            entry.pick(["signature", "data"]).iter().any(|part| part.is_truthy())
        };
        if extra.is_truthy() || self.reasons_in_details || details.items().any(is_opaque) {
            blocks.push(Kind::Sealed(Sealed { origin: Protocol::Chat, json }))?;
        }
        Ok(())
    }

    fn chat_message(
        &mut self,
        message: Value<'_>,
        is_delta: bool,
        blocks: &mut Blocks,
    ) -> Result<(), Malformed> {
        let [reasoning_content, reasoning, content, refusal, calls, details, extra] =
            message.pick([
                "reasoning_content",
                "reasoning",
                "content",
                "refusal",
                "tool_calls",
                MESSAGE_STATE[0],
                MESSAGE_STATE[1],
            ]);
        // Some engines send the same text under both names.
        let is_named = !reasoning_content.is_truthy();
        let thought = if is_named { reasoning } else { reasoning_content };
        if thought.is_truthy() {
            let kind = if is_named && self.keeps_reasoning_name {
                Kind::NamedReasoning
            } else {
                Kind::Reasoning
            };
            blocks.add_text(self.reasoning_kind.get_or_insert(kind).clone(), &thought.escaped())?;
        }
        for entry in details.items().filter(|_| self.reasoning_kind.is_none()) {
            let text = entry.get("text").escaped();
            self.reasons_in_details |= !text.is_empty();
            blocks.add_text(Kind::Reasoning, &text)?;
        }
        if details.is_truthy() || extra.is_truthy() {
            self.message_state.get_or_insert_default().add(message.raw(), &MESSAGE_STATE)?;
        }
        if content.is_truthy() || calls.is_truthy() {
            self.seal_message_state(blocks)?;
        }
        blocks.add_text(Kind::Text, &content.escaped())?;
        // Mistral's content may be a list of parts.
        for [text, thinking] in content.items().map(|part| part.pick(["text", "thinking"])) {
            thinking.items().try_for_each(|part| {
                blocks.add_text(Kind::Reasoning, &part.get("text").escaped())
            })?;
            blocks.add_text(Kind::Text, &text.escaped())?;
        }
        blocks.add_text(Kind::Refusal, &refusal.escaped())?;
        for (position, call) in (0..).zip(calls.items()) {
            let [index, id, function] = call.pick(["index", "id", "function"]);
            let [name, arguments] = function.pick(["name", "arguments"]);
            let index = if is_delta { index.as_i64() } else { Some(position) };
            if let Some(state) = seal_call_state(call, || blocks.id_of_call(index, &id.escaped())) {
                blocks.push(state)?;
            }
            blocks.add_to_call(index, &id.escaped(), &name.escaped(), &as_text(arguments))?;
        }
        Ok(())
    }
}

/// What the upstream attached to a call, such as Gemini's thought signature. It may come in a later fragment.
fn seal_call_state(call: Value<'_>, id: impl FnOnce() -> String) -> Option<Kind> {
    let members =
        CALL_STATE.into_iter().zip(call.pick(CALL_STATE)).filter(|(_, value)| value.is_truthy());
    let state =
        members.fold(Object::default(), |state, (name, value)| state.with(name, written(value)));
    (!state.is_empty()).then(|| {
        Kind::Sealed(Sealed { origin: Protocol::Chat, json: state.text("id", id()).to_string() })
    })
}
