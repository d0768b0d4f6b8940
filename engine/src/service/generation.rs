//! A request while it runs: its tokens as they come, read into what a client is told.
//!
//! Streaming and blocking replies are both made of these updates, so they cannot disagree.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use http::StatusCode;
use tokio::sync::mpsc::Receiver;

use super::error::{Refusal, Result};
use super::prompts::Prompts;
use crate::schedule::{
    Ending, EngineMetrics, Event, Failure, FinishReason, Logprobs, SequenceStats,
};
use crate::text::{OutputParser, Piece};

/// Dropping it ends the request at the engine's next step.
pub(super) struct Generation {
    pub events: Receiver<Event>,
    pub failure: Arc<OnceLock<Failure>>,
    pub choices: Vec<Choice>,
    pub choices_per_prompt: usize,
    pub arrived: Instant,
    pub meters: Arc<EngineMetrics>,
}

#[derive(Clone, Default)]
pub(super) struct Choice {
    markup: Option<OutputParser>,
    /// The prompt's text, until it has been sent.
    echo: Option<Arc<str>>,
    /// Whether the request allows no output. The scheduler still makes one token, which is dropped.
    only_echoes: bool,
    pub stats: Option<SequenceStats>,
    pub reasoning_tokens: usize,
    pub calls: usize,
    pub ending: Option<Ending>,
}

pub(super) struct Update {
    pub choice: usize,
    pub token: u32,
    pub pieces: Vec<Piece>,
    pub logprobs: Option<Logprobs>,
    /// The prompt's text, which goes before the pieces, and its tokens if they were scored.
    pub echo: Option<Arc<str>>,
    pub prompt_scores: Vec<(u32, Option<Logprobs>)>,
}

impl Choice {
    /// One for each of a prompt's `per_prompt` choices, prompt after prompt.
    pub fn each(prompts: &Prompts, per_prompt: usize, max_tokens: usize) -> Vec<Choice> {
        let choice = |number: usize| Choice {
            markup: prompts.markup.clone(),
            echo: prompts.echoes.get(number / per_prompt).cloned(),
            only_echoes: max_tokens == 0,
            ..Choice::default()
        };
        (0..prompts.each.len() * per_prompt).map(choice).collect()
    }
}

impl Generation {
    /// `None` once every choice has ended.
    pub async fn next(&mut self) -> Result<Option<Update>> {
        if self.choices.iter().all(|choice| choice.ending.is_some()) {
            return Ok(None);
        }
        let Some(Event {
            choice: number,
            token,
            mut text,
            mut logprobs,
            prompt_scores,
            mut finish,
            mut stats,
        }) = self.events.recv().await
        else {
            return Err(
                match self.failure.get_or_init(|| Failure::Broken("it has stopped".into())) {
                    Failure::Broken(cause) => Refusal::internal(cause),
                    Failure::Schema(cause) => Refusal::new(
                        StatusCode::BAD_REQUEST,
                        "unsupported_parameter",
                        format!("A schema cannot be enforced: {cause}."),
                    ),
                    Failure::Unread => Refusal::new(
                        StatusCode::REQUEST_TIMEOUT,
                        "slow_reader",
                        "The reply was not read as fast as it was made.",
                    ),
                },
            );
        };
        // A prompt's later choices find it cached by its first, but it was computed all the same.
        match self.choices[number - number % self.choices_per_prompt].stats {
            Some(first) => {
                stats.cached = first.cached;
                stats.started = first.started;
            }
            None => self.meters.prompt(&stats),
        }
        let choice = &mut self.choices[number];
        if choice.only_echoes {
            text.clear();
            logprobs = None;
            finish = Some(FinishReason::Length);
            stats.generated = 0;
        }
        if choice.stats.replace(stats).is_none() {
            self.meters.ttft.observe((stats.first_token - self.arrived).as_secs_f64());
        }
        let pieces = match &mut choice.markup {
            Some(markup) => {
                let was_reasoning = markup.is_reasoning();
                let pieces = markup.push(&text, finish.is_some());
                choice.reasoning_tokens += usize::from(was_reasoning || markup.is_reasoning());
                pieces
            }
            None => Vec::from_iter((!text.is_empty()).then_some(Piece::Content(text))),
        };
        choice.calls += pieces.iter().filter(|piece| matches!(piece, Piece::Call(_))).count();
        choice.ending = finish.map(|finish| match finish {
            FinishReason::Length => Ending::Length,
            FinishReason::Stop if choice.calls > 0 => Ending::ToolCalls,
            FinishReason::Stop => Ending::Stop,
        });
        if let Some(ending) = choice.ending {
            self.meters.finish(&stats, self.arrived);
            self.meters.end(ending);
        }
        Ok(Some(Update {
            choice: number,
            token,
            pieces,
            logprobs,
            echo: choice.echo.take(),
            prompt_scores,
        }))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let unfinished = self.choices.iter().filter(|choice| choice.ending.is_none()).count();
        let (ending, counter) = match self.failure.get() {
            _ if unfinished == 0 => return,
            None => (Ending::Abort, Some(&self.meters.disconnects)),
            Some(Failure::Unread) => (Ending::Abort, Some(&self.meters.slow_readers)),
            Some(Failure::Broken(_) | Failure::Schema(_)) => (Ending::Error, None),
        };
        if let Some(counter) = counter {
            let _ = counter.inc();
        }
        for _ in 0..unfinished {
            self.meters.end(ending);
        }
    }
}
