//! Turns the reply of an upstream's own route into that of a chat or a completion, which the meter reads.

use serde_json::json;

use super::{NativeRoute, ollama};
use crate::api::reader::BodyForm;
use crate::api::write::{Object, array, written};
use crate::wire::json::{Fields, Value};
use crate::wire::sse::{self, EventTooLarge, Framer};
use crate::wire::text;

pub struct Transcoder {
    converter: Converter,
    form: Form,
    /// A blocking reply so far, an unfinished line, or the white space before a reply's first byte.
    pending: Vec<u8>,
    max_bytes: usize,
}

enum Form {
    /// One document, or not known yet.
    Document,
    Events(Box<Framer>),
    /// Ollama's lines of JSON.
    Lines,
}

struct Converter {
    route: NativeRoute,
    /// The members that every reply of OpenAI's begins with.
    head: Object,
    calls: usize,
}

impl Transcoder {
    /// No event and no whole reply may be larger than `max_bytes`.
    pub fn new(
        route: NativeRoute,
        is_streamed: bool,
        id: &str,
        model: &str,
        created: i64,
        max_bytes: usize,
    ) -> Transcoder {
        let object = match route {
            NativeRoute::OllamaChat if is_streamed => "chat.completion.chunk",
            NativeRoute::OllamaChat => "chat.completion",
            _ => "text_completion",
        };
        let head = Object::default().text("id", format_args!("cmpl-{id}")).text("object", object);
        let head = head.with("created", created).with("model", json!(model));
        let form = if route.is_ollama() && is_streamed { Form::Lines } else { Form::Document };
        Transcoder {
            converter: Converter { route, head, calls: 0 },
            form,
            pending: Vec::new(),
            max_bytes,
        }
    }

    /// Takes the next bytes, or `None` for the end, and returns what they complete. What cannot be read passes as it
    /// is, so that the relay reports it.
    pub fn push(&mut self, bytes: Option<Vec<u8>>) -> Result<Vec<u8>, EventTooLarge> {
        let Transcoder { converter, form, pending, max_bytes } = self;
        let mut out = Vec::new();
        match (&mut *form, bytes) {
            (Form::Events(framer), bytes) => {
                match bytes {
                    Some(bytes) => framer.push(bytes),
                    None => framer.close(),
                }
                while let Some(frame) = framer.next_frame()? {
                    let is_converted =
                        frame.data().is_some_and(|data| converter.write_event(&data, &mut out));
                    out.extend(if is_converted { b"" } else { frame.raw });
                }
            }
            (Form::Lines, bytes) => {
                let bytes = bytes.unwrap_or(b"\n".into());
                let end = memchr::memrchr(b'\n', &bytes).map_or(0, |last| pending.len() + last);
                pending.extend(bytes);
                for line in pending[..end]
                    .split(|&byte| byte == b'\n')
                    .filter(|line| !line.trim_ascii().is_empty())
                {
                    if !converter.write_event(line, &mut out) {
                        sse::write_event(None, line, &mut out);
                    }
                }
                pending.drain(..end);
            }
            (Form::Document, Some(bytes)) => {
                pending.extend(bytes);
                if matches!(BodyForm::of(pending), Some(BodyForm::Other)) {
                    *form = Form::Events(Box::new(Framer::new(*max_bytes)));
                    let opening = std::mem::take(pending);
                    return self.push(Some(opening));
                }
            }
            (Form::Document, None) => {
                let converted = converter.convert(text::without_bom(pending), false);
                out = converted.map_or(std::mem::take(pending), |(json, _)| json);
            }
        }
        if pending.len() > *max_bytes { Err(EventTooLarge) } else { Ok(out) }
    }
}

impl Converter {
    /// False if `json` is no part of a reply, as an error is not.
    fn write_event(&mut self, json: &[u8], out: &mut Vec<u8>) -> bool {
        let Some((json, is_last)) = self.convert(json, true) else { return false };
        sse::write_event(None, &json, out);
        if is_last {
            sse::write_event(None, b"[DONE]", out);
        }
        true
    }

    /// A reply or a chunk of one, and whether the stream ends with it unmarked.
    fn convert(&mut self, json: &[u8], is_chunk: bool) -> Option<(Vec<u8>, bool)> {
        match self.route {
            NativeRoute::Infill => of_infill(Value::object_in(json).ok()?, self.head.clone()),
            NativeRoute::Mistral => Some((of_mistral(Fields::parse(json).ok()?)?, false)),
            route => ollama::of_line(
                Value::object_in(json).ok()?,
                self.head.clone(),
                route,
                is_chunk,
                &mut self.calls,
            ),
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
