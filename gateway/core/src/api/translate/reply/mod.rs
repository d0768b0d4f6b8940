//! Translates a reply. A blocking client's is put together from the very events that a streaming one gets.

mod blocks;
mod decode;
mod to_chat;
mod to_messages;
mod to_responses;

use self::blocks::{Blocks, Kind};
use self::decode::Decoder;
use super::Translated;
use crate::api::accumulator::Accumulator;
use crate::api::dialect::{COMPATIBLE, Dialect};
use crate::api::endpoint::Route;
use crate::api::reader::Reader;
use crate::api::reply::Malformed;
use crate::api::responses::ResponseProgress;
use crate::api::write::{Object, string};
use crate::wire::sse;

pub struct Translation {
    decoder: Decoder,
    blocks: Blocks,
    writer: Box<dyn Writer>,
    label: Label,
    has_begun: bool,
    /// What reads the translated events and accumulates them, for a blocking client.
    whole: Option<(Reader, Accumulator)>,
}

/// What the reply must look like.
pub(super) enum Form {
    Chat {
        wants_usage: bool,
    },
    Messages,
    /// `echo` is what a response repeats of its request.
    Responses {
        echo: Object,
    },
}

/// The receipt's: `input` includes both kinds of cached tokens, and `output` includes reasoning.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub input: u64,
    pub cached: Option<u64>,
    pub cache_write: Option<u64>,
    pub output: u64,
    pub reasoning: Option<u64>,
}

/// Texts here and below have their escapes.
#[derive(Clone)]
struct Label {
    id: String,
    model: String,
    created: i64,
    /// The prompt's counts, if the upstream gave them with its first output.
    input: Option<Counts>,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Stop {
    #[default]
    Finished,
    Sequence(String),
    Calls,
    Length,
    Filtered,
}

/// Writes a reply in the client's protocol. One block is open at a time.
trait Writer: Send + Sync {
    fn begin(&mut self, label: &Label, out: &mut Vec<u8>);
    fn open(&mut self, kind: &Kind, out: &mut Vec<u8>);
    fn text(&mut self, text: &str, out: &mut Vec<u8>);
    fn close(&mut self, out: &mut Vec<u8>);
    /// `now` is in seconds since 1970.
    fn end(&mut self, stop: &Stop, counts: Counts, now: i64, out: &mut Vec<u8>);
    /// How many events it has written, if its protocol numbers them.
    fn events(&self) -> u64 {
        0
    }
    /// How many bytes it holds.
    fn size(&self) -> usize {
        0
    }
}

impl Translation {
    /// `id` sets its own ids apart from any other reply's. `created` is in seconds since 1970.
    pub fn new(
        translated: Translated,
        client: Route,
        dialect: &Dialect,
        id: &str,
        created: i64,
    ) -> Translation {
        let Translated { request, form, tool_names, .. } = translated;
        let model = crate::wire::json::escaped(&request.model);
        Translation {
            decoder: Decoder::new(request.route.protocol(), dialect),
            blocks: Blocks::new(id),
            writer: match form {
                Form::Chat { wants_usage } => {
                    Box::new(to_chat::ToChat::new(wants_usage, tool_names))
                }
                Form::Messages => Box::new(to_messages::ToMessages::new(tool_names)),
                Form::Responses { echo } => {
                    Box::new(to_responses::ToResponses::new(echo, tool_names))
                }
            },
            label: Label { id: id.into(), model, created, input: None },
            has_begun: false,
            whole: (!request.stream)
                .then(|| (Reader::new(client.protocol()), Accumulator::new(client, &COMPATIBLE))),
        }
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Gives it the upstream's count of the prompt, which Messages has in its first event.
    pub fn set_input(&mut self, counts: Counts) {
        self.label.input = Some(counts);
    }

    /// What a client of Responses has been told so far.
    pub fn progress(&self) -> ResponseProgress {
        let Label { id, model, created, .. } = &self.label;
        let model = serde_json::from_str(&string(model)).unwrap_or_default();
        ResponseProgress {
            id: format!("resp_{id}"),
            model,
            created_at: *created,
            events: self.writer.events(),
        }
    }

    /// Takes an event of the upstream's, or its whole reply, and adds to `out` what a streaming client gets.
    pub fn add(&mut self, json: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
        self.decoder.decode(json, &mut self.blocks)?;
        if self.blocks.is_empty() {
            return Ok(());
        }
        let mut unseen = Vec::new();
        let out = if self.whole.is_some() { &mut unseen } else { out };
        self.begin(out);
        self.blocks.write(&mut *self.writer, false, out);
        self.gather(&unseen)
    }

    /// About how many bytes are held.
    pub fn size(&self) -> usize {
        let gathered = self.whole.as_ref().map_or(0, |(_, accumulator)| accumulator.size());
        self.decoder.size() + self.blocks.size() + self.writer.size() + gathered
    }

    pub fn is_streamed(&self) -> bool {
        self.whole.is_none()
    }

    /// The last events of a stream, or the whole reply. Nothing may be added afterwards. `now` is in seconds since 1970.
    pub fn finish(&mut self, counts: Counts, now: i64) -> Result<Vec<u8>, Malformed> {
        let mut out = Vec::new();
        self.decoder.seal_message_state(&mut self.blocks)?;
        self.set_input(counts);
        self.begin(&mut out);
        self.blocks.write(&mut *self.writer, true, &mut out);
        // Some engines end a turn of calls as they end any other.
        let stop = match std::mem::take(&mut self.decoder.stop) {
            Stop::Finished if self.blocks.has_had_calls() => Stop::Calls,
            other => other,
        };
        self.writer.end(&stop, counts, now, &mut out);
        self.gather(&out)?;
        Ok(self.whole.take().map_or(out, |(_, accumulator)| accumulator.finish(None)))
    }

    fn begin(&mut self, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.label.model =
                self.decoder.model.take().unwrap_or(std::mem::take(&mut self.label.model));
            self.writer.begin(&self.label, out);
        }
    }

    fn gather(&mut self, events: &[u8]) -> Result<(), Malformed> {
        let Some((reader, accumulator)) = &mut self.whole else { return Ok(()) };
        let data =
            events.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data: "));
        data.filter(|json| *json != b"[DONE]")
            .try_for_each(|json| accumulator.add(json, &reader.event(json)?))
    }
}

fn send(name: Option<&str>, data: &Object, out: &mut Vec<u8>) {
    sse::write_event(name, data.to_string().as_bytes(), out);
}
