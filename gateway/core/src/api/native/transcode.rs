//! Turns the reply of an upstream's route for fill-in-the-middle into that of a completion, which the meter reads.

use serde_json::json;

use super::FimRoute;
use crate::api::reader::BodyForm;
use crate::api::write::{Object, array, written};
use crate::wire::json::{Fields, Value};
use crate::wire::sse::{EventTooLarge, Framer};
use crate::wire::text;

pub struct Transcoder {
    route: FimRoute,
    /// What llama.cpp's own route leaves out of its events.
    id: String,
    model: String,
    created: i64,
    framer: Framer,
    /// A blocking reply so far, or the white space before a reply's first byte.
    document: Vec<u8>,
    is_stream: bool,
    max_bytes: usize,
}

impl Transcoder {
    /// No event and no whole reply may be larger than `max_bytes`.
    pub fn new(
        route: FimRoute,
        id: &str,
        model: &str,
        created: i64,
        max_bytes: usize,
    ) -> Transcoder {
        Transcoder {
            route,
            id: format!("cmpl-{id}"),
            model: model.into(),
            created,
            framer: Framer::new(max_bytes),
            document: Vec::new(),
            is_stream: false,
            max_bytes,
        }
    }

    /// Takes the next bytes, or `None` for the end, and returns what they complete. What cannot be read passes as it
    /// is, so that the relay reports it.
    pub fn push(&mut self, bytes: Option<Vec<u8>>) -> Result<Vec<u8>, EventTooLarge> {
        match bytes {
            Some(bytes) if self.is_stream => self.framer.push(bytes),
            None if self.is_stream => self.framer.close(),
            Some(bytes) => {
                self.document.extend(bytes);
                match BodyForm::of(&self.document) {
                    _ if self.document.len() > self.max_bytes => return Err(EventTooLarge),
                    None | Some(BodyForm::Document | BodyForm::Markup) => return Ok(Vec::new()),
                    Some(BodyForm::Other) => self.is_stream = true,
                }
                self.framer.push(std::mem::take(&mut self.document));
            }
            None => {
                let document = std::mem::take(&mut self.document);
                let converted = self.route.convert(text::without_bom(&document), self.head());
                return Ok(converted.map_or(document, |(json, _)| json));
            }
        }
        let mut out = Vec::new();
        let head = self.head();
        while let Some(frame) = self.framer.next_frame()? {
            match frame.data().and_then(|data| self.route.convert(&data, head.clone())) {
                Some((json, is_last)) => {
                    frame.copy_with_data(&mut out, |out| out.extend(json));
                    out.extend(if is_last { &b"data: [DONE]\n\n"[..] } else { b"" });
                }
                None => out.extend(frame.raw),
            }
        }
        Ok(out)
    }

    fn head(&self) -> Object {
        let head = Object::default().text("id", &self.id).text("object", "text_completion");
        head.with("created", self.created).with("model", json!(self.model))
    }
}

impl FimRoute {
    /// A completion or a chunk of one, and whether the stream ends with it unmarked.
    fn convert(self, json: &[u8], head: Object) -> Option<(Vec<u8>, bool)> {
        match self {
            FimRoute::Infill => of_infill(Value::object_in(json).ok()?, head),
            FimRoute::Mistral => Some((of_mistral(Fields::parse(json).ok()?)?, false)),
        }
    }
}

fn of_infill(reply: Value<'_>, head: Object) -> Option<(Vec<u8>, bool)> {
    let [content, stop, timings, input, output] =
        reply.pick(["content", "stop", "timings", "tokens_evaluated", "tokens_predicted"]);
    if stop.is_null() {
        return None;
    }
    let mut choice =
        Object::default().with("text", written(content)).with("index", 0).with("logprobs", "null");
    let mut usage = None;
    if stop.is_truthy() {
        let names = ["stop_type", "stopping_word", "truncated", "tokens_cached"];
        let given = names.into_iter().zip(reply.pick(names)).filter(|(_, value)| !value.is_null());
        let ending = given
            .fold(Object::default(), |ending, (name, value)| ending.with(name, written(value)));
        let reason = if reply.get("stop_type").inner() == b"limit" { "length" } else { "stop" };
        choice = choice.text("finish_reason", reason).with("infill", ending);
        usage = input.as_i64().zip(output.as_i64()).map(|(input, output)| {
            let details = json!({"cached_tokens": timings.get("cache_n").as_i64()});
            let total = input.saturating_add(output);
            json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": total, "prompt_tokens_details": details})
        });
    } else {
        choice.add("finish_reason", "null");
    }
    let timings = (!timings.is_null()).then(|| written(timings));
    let completion = head
        .with("choices", format_args!("[{choice}]"))
        .with_some("usage", usage)
        .with_some("timings", timings);
    Some((completion.to_string().into(), stop.is_truthy()))
}

fn of_mistral(mut reply: Fields<'_>) -> Option<Vec<u8>> {
    let choice = |choice: Value<'_>| {
        let [index, delta, message, reason] =
            choice.pick(["index", "delta", "message", "finish_reason"]);
        let content = if delta.is_null() { message } else { delta }.get("content");
        let text = Object::default()
            .text("text", content.escaped())
            .with("index", index.as_i64().unwrap_or(0));
        text.with("logprobs", "null").with("finish_reason", written(reason)).to_string()
    };
    let choices: Vec<_> =
        Some(reply.get("choices")).filter(|list| !list.is_null())?.items().map(choice).collect();
    reply.set("choices", array(&choices));
    reply.set("object", "\"text_completion\"");
    Some(reply.to_vec())
}
