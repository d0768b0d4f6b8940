//! Replies, whole or as a stream of events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::{FutureExt, Stream};
use serde::Serialize;

use super::Engine;
use super::counts::{Counts, Timings, Usage};
use super::error::Result;
use super::generation::{Generation, Update};
use super::options::StreamOptions;
use super::pending::{ChoiceOutput, PendingOutput, Shape};

/// A stream that has fallen behind is written in pieces of about this size.
const FRAME_BYTES: usize = 16 << 10;

/// A sequence that was preempted may wait long, and its reader must not take that for a dead engine.
const HEARTBEAT: Duration = Duration::from_secs(5);

pub(super) struct Reply {
    engine: Arc<Engine>,
    generation: Generation,
    is_chat: bool,
    id: String,
    created: u64,
    /// For each choice, with whether any of it has been sent.
    pending: Vec<(PendingOutput, bool)>,
}

#[derive(Serialize)]
struct Document<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    said: ChoiceOutput,
    finish_reason: Option<&'static str>,
}

impl Reply {
    pub fn new(engine: Arc<Engine>, generation: Generation, is_chat: bool) -> Reply {
        Reply {
            engine,
            is_chat,
            id: super::random_id(if is_chat { "chatcmpl-" } else { "cmpl-" }),
            created: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            pending: vec![Default::default(); generation.choices.len()],
            generation,
        }
    }

    pub async fn whole(mut self) -> Result<Vec<u8>> {
        while let Some(update) = self.generation.next().await? {
            self.pending[update.choice].0.add(update, &self.engine.vocabulary);
        }
        let choices =
            (0..self.pending.len()).map(|index| self.take(index, Shape::Message, true)).collect();
        let counts = self.counts(0..self.pending.len());
        let mut json = Vec::new();
        self.write(&mut json, "chat.completion", choices, (Some(counts.usage()), counts.timings()));
        Ok(json)
    }

    pub fn stream(
        self,
        options: StreamOptions,
    ) -> impl Stream<Item = std::result::Result<http_body::Frame<Bytes>, Infallible>> {
        futures_util::stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            let mut out = Vec::new();
            let is_over = reply.write_events(options, &mut out).await;
            Some((Ok(http_body::Frame::data(out.into())), (!is_over).then_some(reply)))
        })
    }

    /// Waits for something to send, adds whatever else is ready, and tells whether that was the end.
    async fn write_events(&mut self, options: StreamOptions, out: &mut Vec<u8>) -> bool {
        while out.len() < FRAME_BYTES {
            let has_begun = self.generation.choices.iter().any(|choice| choice.stats.is_some());
            let next = match self.generation.next() {
                next if !out.is_empty() => next.now_or_never(),
                next if has_begun => tokio::time::timeout(HEARTBEAT, next).await.ok(),
                next => Some(next.await),
            };
            match next {
                None if out.is_empty() => out.extend(b": waiting\n\n"),
                None => break,
                Some(Ok(Some(update))) => self.write_update(update, options, out),
                Some(Ok(None)) => {
                    if options.include_usage == Some(true) {
                        let counts = self.counts(0..self.pending.len());
                        self.write_event(out, Vec::new(), (Some(counts.usage()), counts.timings()));
                    }
                    out.extend(b"data: [DONE]\n\n");
                    return true;
                }
                Some(Err(refusal)) => {
                    out.extend(format!("data: {}\n\n", refusal.to_json()).bytes());
                    return true;
                }
            }
        }
        false
    }

    fn write_update(&mut self, update: Update, options: StreamOptions, out: &mut Vec<u8>) {
        let index = update.choice;
        let is_counted = options.continuous_usage_stats == Some(true);
        let has_ended = self.generation.choices[index].ending.is_some();
        let (pending, has_begun) = &mut self.pending[index];
        pending.add(update, &self.engine.vocabulary);
        // A running count must follow every token, even one whose text is held back.
        if pending.has_output() || (is_counted && !has_ended) {
            let shape =
                if std::mem::replace(has_begun, true) { Shape::Delta } else { Shape::FirstDelta };
            let choice = self.take(index, shape, false);
            self.write_event(
                out,
                vec![choice],
                (is_counted.then(|| self.counts(index..index + 1).usage()), None),
            );
        }
        if has_ended {
            let shape = if self.pending[index].0.has_been_silent() {
                Shape::EmptyEnd
            } else {
                Shape::Delta
            };
            let choice = self.take(index, shape, true);
            let counts = self.counts(index..index + 1);
            let usage = (is_counted || options.include_usage != Some(true)).then(|| counts.usage());
            self.write_event(out, vec![choice], (usage, counts.timings()));
        }
    }

    fn take(&mut self, index: usize, shape: Shape, is_last: bool) -> Choice {
        let said = self.pending[index]
            .0
            .take(if self.is_chat { shape } else { Shape::Text }, &self.engine.vocabulary);
        Choice {
            index,
            said,
            finish_reason: self.generation.choices[index]
                .ending
                .filter(|_| is_last)
                .map(Into::into),
        }
    }

    fn counts(&self, choices: std::ops::Range<usize>) -> Counts<'_> {
        Counts {
            choices: &self.generation.choices[choices],
            choices_per_prompt: self.generation.choices_per_prompt,
        }
    }

    fn write_event(
        &self,
        out: &mut Vec<u8>,
        choices: Vec<Choice>,
        counts: (Option<Usage>, Option<Timings>),
    ) {
        out.extend(b"data: ");
        self.write(out, "chat.completion.chunk", choices, counts);
        out.extend(b"\n\n");
    }

    fn write(
        &self,
        out: &mut Vec<u8>,
        chat_object: &'static str,
        choices: Vec<Choice>,
        (usage, timings): (Option<Usage>, Option<Timings>),
    ) {
        let object = if self.is_chat { chat_object } else { "text_completion" };
        let model = &self.engine.summary.name;
        let document = Document {
            id: &self.id,
            object,
            created: self.created,
            model,
            choices,
            usage,
            timings,
        };
        serde_json::to_writer(out, &document).expect("a reply is plain data");
    }
}
