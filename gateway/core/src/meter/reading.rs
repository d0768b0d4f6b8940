//! Reconciliation: turns what a meter has seen into the figures of a receipt.

use std::time::Instant;

use smallvec::SmallVec;

use super::Meter;
use super::receipt::{
    EngineTimes, Flag, InterToken, LongGap, Method, Receipt, Speed, TokenSource, Tokens, TtftSource,
};
use super::report::{OutputSeen, ReportedCounts};
use super::time::{milliseconds, rounded};
use crate::api::counts::Timings;
use crate::api::reassemble::SummedUsage;
use crate::pricing::{Quantities, Unit};

/// The engine's clock and the gateway's may run at slightly different rates.
const CLOCK_TOLERANCE: f64 = 1.001;
const CLOCK_TOLERANCE_MS: f64 = 1.0;

/// The estimate of ordinary text is up to about twice its count, and that of long runs of spaces about twelve
/// times. So a count is suspect if the estimate is more than this many times it, and is not small.
const LOW_COUNT_FACTOR: u64 = 16;
const MIN_CHECKED_ESTIMATE: u64 = 1_000;

/// What OpenAI bills for the results of one search, on the models for which that is fixed.
const ASSUMED_TOKENS_PER_SEARCH: u64 = 8_000;

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// When the request body had been read.
    pub started: Instant,
    /// When the request went to the upstream.
    pub sent: Instant,
    pub ended: Instant,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub tokens: Tokens,
    /// The usage of an opaque reply in every unit, which need not include tokens.
    pub quantities: Option<Box<Quantities>>,
    pub ttft: Option<(f64, TtftSource)>,
    pub itl_ms: InterToken,
    pub speed: Speed,
    pub engine: EngineTimes,
    pub flags: Vec<Flag>,
}

/// Something that the engine counts on its own: a choice, or the whole request.
#[derive(Clone, Copy)]
struct Part<'a> {
    report: &'a ReportedCounts,
    seen: OutputSeen,
    finished: bool,
    /// The choices of one prompt each report it, and it is counted once.
    counts_its_prompt: bool,
}

struct Parts<'a>(SmallVec<[Part<'a>; 1]>);

impl Reading {
    pub fn is_charged(&self) -> bool {
        self.tokens.source.is_some() || self.quantities.is_some()
    }

    pub fn is_estimate(&self) -> bool {
        self.tokens.source == Some(TokenSource::Estimated)
    }

    /// The input tokens, if they are the engine's count and not an estimate.
    pub fn counted_input(&self) -> Option<u64> {
        self.tokens.input.filter(|_| !self.flags.contains(&Flag::InputEstimated))
    }

    /// Raises an estimated output to `tokens`, which were inferred from the time that the upstream worked.
    pub fn raise_output_by_time(&mut self, tokens: u64) {
        if self.is_estimate() && Some(tokens) > self.tokens.output {
            self.tokens.output = Some(tokens);
            self.flags.push(Flag::OutputFromTime);
        }
    }

    /// Writes all but the tokens, which a receipt gets with their bill.
    pub fn write_into(self, receipt: &mut Receipt) {
        receipt.latency.ttft_ms = self.ttft.map(|(ms, _)| ms);
        receipt.latency.ttft_source = self.ttft.map(|(_, source)| source);
        receipt.latency.itl_ms = self.itl_ms;
        receipt.speed = self.speed;
        receipt.engine = self.engine;
        for flag in self.flags {
            receipt.raise(flag);
        }
    }
}

impl Meter {
    /// Whether every choice has finished and has a valid count, so that nothing more need come.
    pub fn has_finished_with_counts(&self) -> bool {
        let parts = self.parts();
        self.is_finished(false)
            && (parts.usage_output().is_some() || parts.predicted_tokens_and_ms().is_some())
    }

    /// The figures of a finished request, or `None` if the engine gave no valid count.
    pub fn complete(&self, clock: Clock) -> Option<Reading> {
        if let Some(opaque) = &self.opaque {
            return opaque.complete(clock);
        } else if !self.expected.generates {
            return self.input_only();
        }
        let parts = self.parts();
        let usage = parts.usage_output();
        let predicted_tokens_and_ms = parts.predicted_tokens_and_ms();
        let (output, reasoning, source) = match (usage, predicted_tokens_and_ms) {
            (Some((output, reasoning)), _) => (output, reasoning, TokenSource::Usage),
            (None, Some((output, _))) => (output, None, TokenSource::Timings),
            (None, None) => return None,
        };
        let mut reading = self.with_tokens(&parts, output, reasoning, source);
        let ended = self.last_chunk.filter(|_| self.ends_at_last_chunk).unwrap_or(clock.ended);
        let wall_ms = milliseconds(ended.saturating_duration_since(clock.sent));
        // One token has no interval to be timed over, and llama.cpp reports 0.001 ms for it.
        let timed_pair =
            predicted_tokens_and_ms.filter(|&(tokens, _)| tokens > parts.0.len() as u64);
        reading.speed = timed_pair
            .and_then(|(tokens, ms)| Speed::new(Method::Timings, tokens, ms))
            .or_else(|| {
                Speed::new(Method::UsageWall, output, wall_ms).filter(|_| !self.pace.stopped)
            })
            .unwrap_or_default();
        reading.engine = self.engine_times(&parts, output);
        reading.ttft = self.ttft(clock).or_else(|| self.engine_ttft(&reading.engine));
        reading.itl_ms = self.inter_token(self.streamed_tokens(output, reasoning));

        let exceeds_wall =
            self.longest_engine_ms(&parts) > wall_ms * CLOCK_TOLERANCE + CLOCK_TOLERANCE_MS;
        let flags = [
            (
                Flag::CountMismatch,
                predicted_tokens_and_ms.is_some_and(|(tokens, _)| tokens != output),
            ),
            (
                Flag::TimingsIncomplete,
                self.whole.timings.is_some() && predicted_tokens_and_ms.is_none(),
            ),
            (Flag::UsageInvalid, self.whole.usage.is_some() && usage.is_none()),
            (Flag::TimingsExceedWall, exceeds_wall),
            (Flag::InputCountLow, reading.counted_input().is_some_and(|input| self.is_low(input))),
        ];
        reading.flags.extend(flags.into_iter().filter(|(_, raised)| *raised).map(|(flag, _)| flag));
        Some(reading)
    }

    /// The figures of a request that has no final count: the engine's running count if it covers
    /// all that was seen, and otherwise an estimate. It has no speed.
    pub fn partial(&self, clock: Clock) -> Reading {
        if let Some(opaque) = &self.opaque {
            return opaque.partial(clock);
        }
        let parts = self.parts();
        let mut output = 0;
        let mut source = None;
        for part in &parts.0 {
            let (tokens, counted_by) = part.partial_output(self.dialect.running_count.is_some());
            output += tokens;
            if source != Some(TokenSource::Estimated) {
                source = counted_by.or(source);
            }
        }
        let mut reading =
            self.with_tokens(&parts, output, None, source.unwrap_or(TokenSource::Estimated));
        reading.ttft = self.ttft(clock);
        reading.itl_ms = self.inter_token(None);
        // What searches have added to the prompt is counted only at the reply's end.
        let searches = self.details.quantities()[Unit::Search].as_f64() as u64;
        if searches > 0 && self.expected.generates && !self.is_finished(true) {
            reading.tokens.input =
                reading.tokens.input.map(|input| input + searches * ASSUMED_TOKENS_PER_SEARCH);
            reading.tokens.source = Some(TokenSource::Estimated);
            if reading.counted_input().is_some() {
                reading.flags.push(Flag::InputEstimated);
            }
        }
        reading
    }

    /// The prompt's counts as the engine has given them so far, if it has.
    pub fn input_so_far(&self) -> Option<Tokens> {
        let reading = self.with_tokens(&self.parts(), 0, None, TokenSource::Estimated);
        reading.counted_input().map(|_| reading.tokens)
    }

    /// The time of the prefill as the engine has given it so far, if it has.
    pub fn engine_prefill_ms(&self) -> Option<f64> {
        self.engine_times(&self.parts(), 0).prefill_ms
    }

    /// Whether a finished request was billed for reasoning that it did not stream, or streamed only a summary of.
    pub fn hid_reasoning(&self, tokens: &Tokens) -> bool {
        let output = tokens.output.unwrap_or(0);
        self.streamed_tokens(output, tokens.reasoning) != Some(output)
    }

    fn is_low(&self, input: u64) -> bool {
        let estimate = self.expected.estimated_input_tokens;
        self.expected.is_all_text
            && estimate >= MIN_CHECKED_ESTIMATE
            && input * LOW_COUNT_FACTOR < estimate
    }

    /// What a blocking reply's `usage` must say, if no single chunk said it.
    pub fn summed_usage(&self) -> Option<SummedUsage> {
        let parts = Some(self.parts()).filter(|parts| parts.0.len() > 1)?;
        Some(SummedUsage {
            input: parts.prompt_sum(|report| report.usage?.prompt.valid())?,
            cached_input: parts.prompt_sum(|report| report.usage?.cached.valid()),
            output: parts.usage_output()?.0,
        })
    }

    fn parts(&self) -> Parts<'_> {
        if !self.counts_are_per_choice || self.choices.len() < 2 {
            let finished = self.is_finished(false);
            let whole =
                Part { report: &self.whole, seen: self.output, finished, counts_its_prompt: true };
            return Parts([whole].into());
        }
        let mut counted_prompt = None;
        let last_prompt = self.expected.prompts() - 1;
        let parts = self.choices.iter().map(|choice| {
            let prompt = Some((choice.index / self.expected.choices_per_prompt).min(last_prompt));
            let has_counts = choice.report.usage.is_some() || choice.report.timings.is_some();
            let counts_its_prompt =
                has_counts && std::mem::replace(&mut counted_prompt, prompt) != prompt;
            Part {
                report: &choice.report,
                seen: choice.output,
                finished: choice.finished,
                counts_its_prompt,
            }
        });
        Parts(parts.collect())
    }

    /// Embeddings and rerank: some engines give only a total, which is all input.
    fn input_only(&self) -> Option<Reading> {
        let usage = self.whole.usage?;
        let count = if usage.prompt == Default::default() { usage.total } else { usage.prompt };
        let input = count.valid().filter(|&input| input > 0 || !self.has_results)?;
        let tokens = Tokens {
            input: Some(input),
            cached_input: usage.cached.valid().filter(|&cached| cached <= input),
            output: Some(0),
            source: Some(TokenSource::Usage),
            ..Tokens::default()
        };
        let flags = Vec::from_iter(self.is_low(input).then_some(Flag::InputCountLow));
        Some(Reading { tokens, flags, ..Reading::default() })
    }

    fn with_tokens(
        &self,
        parts: &Parts<'_>,
        output: u64,
        reasoning: Option<u64>,
        source: TokenSource,
    ) -> Reading {
        // A choice's count covers its own prompt, and says nothing of prompts that have not begun.
        let prompts_counted = parts.0.iter().filter(|part| part.counts_its_prompt).count();
        let is_whole =
            !self.counts_are_per_choice || prompts_counted >= self.expected.prompts() as usize;
        let believable =
            |input: &u64| is_whole && (*input > 0 || !(self.has_output() || self.has_results));
        let by_usage = parts.prompt_sum(|report| report.usage?.prompt.valid()).filter(believable);
        let by_timings = parts.prompt_sum(|report| report.timings?.input()).filter(believable);
        let cached_by_usage = parts.prompt_sum(|report| report.usage?.cached.valid());
        let cached_by_timings = parts.prompt_sum(|report| report.timings?.cache_n.valid());
        let (input, cached) = match source {
            TokenSource::Timings => {
                (by_timings.or(by_usage), cached_by_timings.or(cached_by_usage))
            }
            TokenSource::Usage => (by_usage.or(by_timings), cached_by_usage.or(cached_by_timings)),
            // Ollama's placeholder of all zeros must not make a prompt free.
            TokenSource::Estimated => (
                by_usage.or(by_timings).filter(|&input| input > 0),
                cached_by_usage.or(cached_by_timings),
            ),
        };
        let cached_input = cached.filter(|&cached| input.is_some_and(|input| cached <= input));
        let uncached = input.map_or(0, |input| input - cached_input.unwrap_or(0));
        let cache_write = parts.prompt_sum(|report| report.usage?.cache_write.valid());

        let flags = [
            (Flag::InputEstimated, input.is_none()),
            (Flag::CachedUnknown, cached_input.is_none() && self.expected.generates),
            (Flag::SlowClient, self.pace.stopped),
        ];
        Reading {
            tokens: Tokens {
                input: Some(input.unwrap_or(self.expected.estimated_input_tokens)),
                cached_input,
                cache_write: cache_write.filter(|&written| written <= uncached),
                output: Some(output),
                reasoning,
                source: Some(source),
            },
            flags: flags.into_iter().filter(|(_, raised)| *raised).map(|(flag, _)| flag).collect(),
            ..Reading::default()
        }
    }

    fn ttft(&self, clock: Clock) -> Option<(f64, TtftSource)> {
        let waited = self.pace.first_output?.saturating_duration_since(clock.started);
        Some((milliseconds(waited), TtftSource::Gateway))
    }

    fn engine_ttft(&self, engine: &EngineTimes) -> Option<(f64, TtftSource)> {
        let prefill_ms = engine.prefill_ms.filter(|&ms| ms > 0.0 && self.has_output())?;
        Some((rounded(self.whole.times.queue_ms.unwrap_or(0.0) + prefill_ms), TtftSource::Engine))
    }

    pub fn long_gaps(&self, clock: Clock) -> Vec<LongGap> {
        self.pace.long_gaps(clock.started, clock.ended)
    }

    fn inter_token(&self, streamed_tokens: Option<u64>) -> InterToken {
        self.pace.inter_token(self.choices.iter().filter_map(|choice| choice.span), streamed_tokens)
    }

    /// How many of the output tokens were streamed, if that can be known.
    fn streamed_tokens(&self, output: u64, reasoning: Option<u64>) -> Option<u64> {
        match (reasoning.unwrap_or(0), self.reasoning.estimated_tokens()) {
            (hidden, 0) => output.checked_sub(hidden),
            // Far less reasoning was streamed than was counted: a summary, of unknown length.
            (counted, seen) if counted > 4 * seen + 64 => None,
            _ => Some(output),
        }
    }

    fn engine_times(&self, parts: &Parts<'_>, output: u64) -> EngineTimes {
        let per_interval = |ms: f64, tokens: u64, sequences: usize| {
            let intervals =
                tokens.checked_sub(sequences as u64).filter(|&intervals| intervals > 0)?;
            Some(rounded(ms / intervals as f64))
        };
        let times = self.whole.times;
        let itl_ms = match parts.predicted_tokens_and_ms() {
            // One span over several choices says nothing of the pace of any one of them.
            Some(_) if parts.0.len() < self.choices.len() => None,
            Some((tokens, ms)) => per_interval(ms, tokens, parts.0.len()),
            None => {
                times.decode_ms.and_then(|ms| per_interval(ms, output, self.choices.len().max(1)))
            }
        };
        let decode_ms = parts.longest(|timings| timings.predicted_ms.filter(|&ms| ms > 0.0));
        EngineTimes {
            prefill_ms: parts
                .longest(|timings| timings.prompt_ms)
                .or(times.prefill_ms)
                .map(rounded),
            decode_ms: decode_ms.or(times.decode_ms).map(rounded),
            itl_ms,
            draft_tokens: parts.sum_where_given(|timings| timings.draft_n.valid()),
            draft_accepted: parts.sum_where_given(|timings| timings.draft_n_accepted.valid()),
        }
    }

    fn longest_engine_ms(&self, parts: &Parts<'_>) -> f64 {
        let sum = |times: [Option<f64>; 2]| times.into_iter().flatten().sum();
        let by_timings =
            parts.longest(|timings| Some(sum([timings.prompt_ms, timings.predicted_ms])));
        by_timings.unwrap_or_else(|| sum([self.whole.times.prefill_ms, self.whole.times.decode_ms]))
    }
}

impl Part<'_> {
    /// The output so far and what counted it, which is nothing for a part that has not begun.
    fn partial_output(&self, counts_follow_every_token: bool) -> (u64, Option<TokenSource>) {
        let report = self.report;
        let by_usage = report.usage.and_then(|usage| usage.output_and_reasoning());
        let by_timings = report.timings.and_then(|timings| timings.predicted_n.valid());
        let reports = [
            by_timings.map(|tokens| (tokens, report.by_timings.seen, TokenSource::Timings)),
            by_usage.map(|(tokens, _)| (tokens, report.by_usage.seen, TokenSource::Usage)),
        ];
        let estimate = self.seen.estimated_tokens();
        let is_current =
            |source| counts_follow_every_token || (self.finished && source == TokenSource::Usage);
        match reports.into_iter().flatten().max_by_key(|&(tokens, ..)| tokens) {
            Some((tokens @ 1.., seen, source)) if seen == self.seen && is_current(source) => {
                (tokens, Some(source))
            }
            Some((tokens @ 1.., seen, _)) => (
                estimate.max(tokens + self.seen.since(seen).estimated_tokens()),
                Some(TokenSource::Estimated),
            ),
            _ => (estimate, (estimate > 0).then_some(TokenSource::Estimated)),
        }
    }
}

impl Parts<'_> {
    fn usage_output(&self) -> Option<(u64, Option<u64>)> {
        self.0.iter().try_fold((0, Some(0)), |(output, reasoning), part| {
            let (more_output, more_reasoning) = part.report.usage_output(part.seen)?;
            Some((
                output + more_output,
                reasoning.zip(more_reasoning).map(|(sum, more)| sum + more),
            ))
        })
    }

    fn predicted_tokens_and_ms(&self) -> Option<(u64, f64)> {
        self.0.iter().try_fold((0, 0.0), |(tokens, ms), part| {
            let (more_tokens, more_ms) = part.report.predicted_tokens_and_ms(part.seen)?;
            Some((tokens + more_tokens, ms + more_ms)).filter(|(_, ms): &(_, f64)| ms.is_finite())
        })
    }

    fn prompt_sum(&self, count: impl Fn(&ReportedCounts) -> Option<u64>) -> Option<u64> {
        let mut prompts = self.0.iter().filter(|part| part.counts_its_prompt).peekable();
        prompts.peek()?;
        prompts.map(|part| count(part.report)).sum()
    }

    fn timings(&self) -> impl Iterator<Item = &Timings> {
        self.0.iter().filter_map(|part| part.report.timings.as_ref())
    }

    /// Choices run side by side, so a phase lasts as long as its slowest choice.
    fn longest(&self, ms: impl Fn(&Timings) -> Option<f64>) -> Option<f64> {
        self.timings().filter_map(ms).reduce(f64::max)
    }

    fn sum_where_given(&self, count: impl Fn(&Timings) -> Option<u64>) -> Option<u64> {
        self.timings().filter_map(count).reduce(|sum, more| sum + more)
    }
}
