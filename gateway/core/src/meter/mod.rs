//! Measures one request and reconciles the measurement with what the engine reported.
//!
//! Nothing here touches a socket or a clock: chunks and instants are handed in.

pub mod bill;
pub mod envelope;
mod gaps;
pub mod histogram;
pub mod id;
pub mod inference;
pub(crate) mod long_gaps;
mod opaque;
mod pace;
mod reading;
pub mod receipt;
mod report;
pub mod spread;
pub mod steps;
pub mod summary;
pub mod time;
pub mod totals;
pub mod traffic;
pub mod unit_totals;

use std::time::Instant;

use smallvec::SmallVec;

pub use self::opaque::{AUDIO_FIELDS, OpaqueMeter};
use self::pace::{Span, TokenTiming};
pub use self::reading::{Clock, Reading};
use self::report::{OutputSeen, ReportedCounts};
use crate::api::dialect::{Dialect, Totals};
use crate::api::reply::{Choice, Reply};
use crate::api::request::Request;
use crate::api::usage_details::UsageDetails;

/// llama.cpp may spend several events on one token, or flush held text after its last count.
const EVENTS_OF_ONE_TOKEN: u64 = 8;

/// Counts the tokens and times the events of one upstream reply.
pub struct Meter {
    expected: Expected,
    dialect: &'static Dialect,
    /// The choices, in order of index.
    choices: SmallVec<[ChoiceMeter; 1]>,
    latest_choice: Option<u32>,
    whole: ReportedCounts,
    /// Whether the latest counts covered one choice and not the whole request.
    counts_are_per_choice: bool,
    output: OutputSeen,
    reasoning: OutputSeen,
    /// Whether the open block or item is reasoning, and whether any has been.
    is_reasoning: bool,
    has_reasoned: bool,
    has_results: bool,
    details: UsageDetails,
    pace: TokenTiming,
    last_chunk: Option<Instant>,
    ends_at_last_chunk: bool,
    /// Set for a reply that passes unread. It then gives the figures.
    pub opaque: Option<Box<OpaqueMeter>>,
}

/// What the request leads the meter to expect.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub generates: bool,
    pub choices: u32,
    pub choices_per_prompt: u32,
    pub estimated_input_tokens: u64,
    /// Whether the estimate is all of text. An attachment's allowance may be far off.
    pub is_all_text: bool,
}

#[derive(Default)]
struct ChoiceMeter {
    index: u32,
    output: OutputSeen,
    report: ReportedCounts,
    /// The latest count that came with output, and how many output events there had been by then.
    running_count: Option<(u64, u64)>,
    span: Option<Span>,
    finished: bool,
    has_audio: bool,
}

impl From<&Request> for Expected {
    fn from(request: &Request) -> Self {
        Expected {
            generates: request.route.generates(),
            choices: request.choices(),
            choices_per_prompt: request.choices_per_prompt,
            estimated_input_tokens: request.estimated_input_tokens,
            is_all_text: !request.has_attachments(),
        }
    }
}

impl Expected {
    fn prompts(&self) -> u32 {
        self.choices / self.choices_per_prompt
    }
}

impl Meter {
    pub fn new(expected: Expected, dialect: &'static Dialect) -> Self {
        Meter {
            expected,
            dialect,
            choices: SmallVec::new(),
            latest_choice: None,
            whole: ReportedCounts::default(),
            counts_are_per_choice: false,
            output: OutputSeen::default(),
            reasoning: OutputSeen::default(),
            is_reasoning: false,
            has_reasoned: false,
            has_results: false,
            details: UsageDetails::default(),
            pace: TokenTiming::default(),
            last_chunk: None,
            ends_at_last_chunk: false,
            opaque: None,
        }
    }

    /// Notes a chunk of a stream that arrived at `at`.
    pub fn observe_chunk(&mut self, chunk: &Reply<'_>, at: Instant) {
        let covers_one_choice = match self.dialect.totals {
            Totals::Choice => true,
            Totals::ChoiceUntilUsageChunk => !chunk.choices.is_empty(),
            // Only llama.cpp and its forks send `timings`, so this is one of them under another name.
            Totals::Request => chunk.timings.is_some() || chunk.is_usage_of_choice,
        };
        self.last_chunk = Some(at);
        if let Some(is_reasoning) = chunk.begins_reasoning {
            self.is_reasoning = is_reasoning;
            self.has_reasoned |= is_reasoning;
        }
        let running_count = self.running_count(chunk);
        // An engine's running counts come with every token, and its last one has the details.
        if running_count.is_none() || !chunk.has_output() {
            self.details.note(&chunk.billing);
        }
        for choice in &chunk.choices {
            let position = self.observe_choice(choice);
            if choice.has_output() {
                let meter = &mut self.choices[position];
                if let Some(count @ 1..) = running_count {
                    meter.running_count = Some((count, meter.output.events));
                }
                self.pace.note_output(&mut meter.span, at, running_count);
            }
        }
        if chunk.is_progress || (chunk.usage.is_none() && chunk.timings.is_none()) {
            return self.whole.update_times(chunk);
        }
        self.whole.update(chunk, self.output);
        self.counts_are_per_choice = covers_one_choice;
        if let Some(index) = self.latest_choice.filter(|_| covers_one_choice) {
            let position = self.position_of(index);
            let choice = &mut self.choices[position];
            choice.report.update(chunk, choice.output);
        }
    }

    /// Notes a reply that came in one piece, which says nothing about when its tokens were made.
    pub fn observe_whole(&mut self, reply: &Reply<'_>) {
        for choice in &reply.choices {
            self.observe_choice(choice);
        }
        self.has_results = reply.has_results;
        self.details.note(&reply.billing);
        self.whole.update(reply, self.output);
    }

    /// Stops timing events. From here on they wait for a slow client, so their arrival times are not the engine's.
    pub fn stop_timing(&mut self) {
        self.pace.stop();
    }

    /// The gap between output events while nothing holds the engine up. `None` until there have been two.
    pub fn usual_gap_us(&self) -> Option<u32> {
        self.pace.usual_gap_us()
    }

    /// The stream had no proper end, and the wait for one is not the engine's time.
    pub fn end_at_last_chunk(&mut self) {
        self.ends_at_last_chunk = true;
    }

    /// The fewest tokens that the output so far can be: the engine's running counts, or else one an event.
    pub fn min_output_tokens(&self) -> u64 {
        let of_choice = |choice: &ChoiceMeter| match choice.running_count {
            Some((count, events)) => {
                count + (choice.output.events - events).saturating_sub(EVENTS_OF_ONE_TOKEN)
            }
            None => choice.output.events,
        };
        self.choices.iter().map(of_choice).sum()
    }

    pub fn details(&self) -> &UsageDetails {
        &self.details
    }

    pub fn has_output(&self) -> bool {
        self.output.events > 0
    }

    /// Whether the reply is within a block or an item of reasoning, whose text may be withheld.
    pub fn is_reasoning(&self) -> bool {
        self.is_reasoning
    }

    /// Whether the reply has had a reasoning block or item.
    pub fn has_reasoned(&self) -> bool {
        self.has_reasoned
    }

    pub fn has_streamed_reasoning(&self) -> bool {
        self.reasoning.events > 0
    }

    /// Whether every choice has its finish reason.
    ///
    /// `saw_done` allows for fewer choices than were asked for, since Ollama ignores `n`, and for
    /// OpenAI's audio streams, which may have no finish reason.
    pub fn is_finished(&self, saw_done: bool) -> bool {
        let needed = if saw_done { 1 } else { self.expected.choices as usize };
        self.choices.len() >= needed
            && self.choices.iter().all(|choice| choice.finished || (saw_done && choice.has_audio))
    }

    fn running_count(&self, chunk: &Reply<'_>) -> Option<u64> {
        self.dialect.running_count.filter(|_| chunk.choices.len() == 1)?;
        let from_timings = chunk.timings.and_then(|timings| timings.predicted_n.valid());
        from_timings.or_else(|| chunk.usage?.completion.valid())
    }

    fn observe_choice(&mut self, choice: &Choice) -> usize {
        self.latest_choice = Some(choice.index);
        let position = self.position_of(choice.index);
        let meter = &mut self.choices[position];
        meter.finished |= choice.finished;
        meter.has_audio |= choice.has_audio;
        if choice.has_output() {
            meter.output.add(choice.output);
            self.output.add(choice.output);
            if choice.has_reasoning {
                self.reasoning.add(choice.output);
            }
        }
        position
    }

    fn position_of(&mut self, index: u32) -> usize {
        self.choices.binary_search_by_key(&index, |choice| choice.index).unwrap_or_else(
            |position| {
                self.choices.insert(position, ChoiceMeter { index, ..ChoiceMeter::default() });
                position
            },
        )
    }
}

#[cfg(test)]
mod tests;
