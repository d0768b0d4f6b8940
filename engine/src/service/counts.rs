//! A reply's `usage`, and its `timings` as llama.cpp has them.

use std::time::Duration;

use serde::Serialize;

use super::generation::Choice;
use crate::schedule::SequenceStats;

#[derive(Serialize)]
pub(super) struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

/// The prompt's time runs from leaving the queue to the first token, and the rest from there to the
/// last. So the rest spans one token fewer than `predicted_n`, and the rates here allow for that.
#[derive(Serialize)]
pub(super) struct Timings {
    cache_n: usize,
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_token_ms: Option<f64>,
    prompt_per_second: Option<f64>,
    predicted_n: usize,
    predicted_ms: f64,
    predicted_per_token_ms: Option<f64>,
    predicted_per_second: Option<f64>,
    draft_n: usize,
    draft_n_accepted: usize,
}

/// The counts of several choices together. A prompt counts once, however many choices it has.
pub(super) struct Counts<'a> {
    pub choices: &'a [Choice],
    pub choices_per_prompt: usize,
}

impl Counts<'_> {
    pub fn usage(&self) -> Usage {
        let prompt_tokens = self.of_prompts(|stats| stats.prompt);
        let completion_tokens = self.of_choices(|stats| stats.generated);
        let reasoning_tokens = self.choices.iter().map(|choice| choice.reasoning_tokens).sum();
        Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptDetails {
                cached_tokens: self.of_prompts(|stats| stats.cached),
            },
            completion_tokens_details: CompletionDetails { reasoning_tokens },
        }
    }

    pub fn timings(&self) -> Option<Timings> {
        let tallies = || self.choices.iter().filter_map(|choice| choice.stats);
        let started = tallies().map(|stats| stats.started).min()?;
        let first = tallies().map(|stats| stats.first_token).min()?;
        let last = tallies().map(|stats| stats.last_token).max()?;
        // Never zero, which a reader would take for a time that is missing.
        let [prompt_ms, predicted_ms] = [first - started, last - first]
            .map(|time: Duration| time.as_micros().max(1) as f64 / 1e3);
        let prompt_n = self.of_prompts(|stats| stats.prompt - stats.cached);
        let predicted_n = self.of_choices(|stats| stats.generated);
        let gaps = if last > first { predicted_n.saturating_sub(tallies().count()) } else { 0 };
        let each = |ms: f64, tokens: usize| (tokens > 0).then(|| ms / tokens as f64);
        let rounded = |figure: f64| (figure * 1e3).round() / 1e3;
        Some(Timings {
            cache_n: self.of_prompts(|stats| stats.cached),
            prompt_n,
            prompt_ms,
            prompt_per_token_ms: each(prompt_ms, prompt_n).map(rounded),
            prompt_per_second: each(prompt_ms, prompt_n).map(|ms| rounded(1e3 / ms)),
            predicted_n,
            predicted_ms,
            predicted_per_token_ms: each(predicted_ms, gaps).map(rounded),
            predicted_per_second: each(predicted_ms, gaps).map(|ms| rounded(1e3 / ms)),
            draft_n: self.of_choices(|stats| stats.drafted),
            draft_n_accepted: self.of_choices(|stats| stats.accepted),
        })
    }

    fn of_choices(&self, count: impl Fn(SequenceStats) -> usize) -> usize {
        self.choices.iter().filter_map(|choice| choice.stats).map(count).sum()
    }

    fn of_prompts(&self, count: impl Fn(SequenceStats) -> usize) -> usize {
        self.choices
            .iter()
            .step_by(self.choices_per_prompt)
            .filter_map(|choice| choice.stats)
            .map(count)
            .sum()
    }
}
