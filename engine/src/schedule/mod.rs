//! Decides what each step computes. It touches no tensors, and is handed the time.
//!
//! Sequences run in the order in which they came. A step has one token of each that is decoding, and
//! then as much of the next prompts as fits. When pages run out, the latest sequence gives up its own
//! and waits to be computed again, so the earliest always gets on.

mod draft;
mod metrics;
mod pages;
mod runner;
mod sampler;
mod sequence;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tacho_kernels::{Batch, Output, PAGE_TOKENS, Run};

pub(crate) use self::metrics::EngineMetrics;
pub use self::metrics::Metrics;
use self::pages::PageAllocator;
pub(crate) use self::pages::scope;
pub(crate) use self::runner::Runner;
pub(crate) use self::sampler::Sampling;
use self::sampler::Scratch;
pub(crate) use self::sequence::{
    Ending, Event, Failure, FinishReason, Sequence, SequenceGroup, SequenceStats,
};
use crate::Settings;
use crate::model::{Capacity, DRAFT_ROWS};
use crate::text::Vocabulary;

pub(crate) struct Scheduler {
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    /// The tokens that each of the first running sequences has in the current step.
    shares: Vec<StepTokens>,
    pages: PageAllocator,
    capacity: Capacity,
    max_sequences: usize,
    draft_tokens: usize,
    vocabulary: Arc<Vocabulary>,
    scratch: Scratch,
    meters: Arc<EngineMetrics>,
    /// Why the device is of no more use.
    device_failure: Arc<OnceLock<String>>,
}

struct StepTokens {
    /// How many of the sequence's own tokens.
    known: usize,
    drafts: Vec<u32>,
    is_decode: bool,
}

impl Scheduler {
    pub fn new(
        settings: &Settings,
        capacity: Capacity,
        vocabulary: Arc<Vocabulary>,
        meters: Arc<EngineMetrics>,
    ) -> Scheduler {
        Scheduler {
            waiting: VecDeque::new(),
            running: Vec::new(),
            shares: Vec::new(),
            pages: PageAllocator::new(capacity.pages, settings.cache_expiry),
            capacity,
            max_sequences: settings.max_sequences.get().into(),
            draft_tokens: settings.draft_tokens.into(),
            vocabulary,
            scratch: Scratch::default(),
            meters,
            device_failure: Arc::default(),
        }
    }

    pub fn add(&mut self, sequences: Vec<Sequence>) {
        self.waiting.extend(sequences);
    }

    /// The next step. With nothing to do, it gives the time when it next has to be asked, if there is one.
    pub fn plan(&mut self, now: Instant) -> Result<Batch, Option<Instant>> {
        self.waiting.retain(|sequence| !sequence.is_abandoned());
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_abandoned()) {
            sequence.release(&mut self.pages, now);
        }
        let next_expiry = self.pages.expire(now);

        let mut batch = Batch::default();
        let mut may_admit = true;
        self.shares.clear();
        while batch.tokens.len() < self.capacity.step_tokens {
            let position = self.shares.len();
            if position == self.running.len() && !(may_admit && self.admit(now)) {
                break;
            } else if self.grow(position, 0) {
                self.enter(position, &mut batch);
            } else if let Some(mut latest) = self.running.pop() {
                latest.release(&mut self.pages, now);
                self.waiting.push_front(latest);
                self.meters.preemptions.inc();
                may_admit = false;
            }
        }
        self.report();
        if batch.tokens.is_empty() { Err(next_expiry) } else { Ok(batch) }
    }

    /// Takes the outputs of the step that was planned last.
    pub fn complete(&mut self, outputs: Vec<Output>, started: Instant, now: Instant) {
        let decoding = self.shares.iter().filter(|share| share.is_decode).count();
        self.meters.step(decoding, self.shares.len() - decoding, now - started);
        let mut outputs = outputs.into_iter();
        let mut shares = self.shares.iter();
        self.running.retain_mut(|sequence| {
            let Some(StepTokens { known, drafts, is_decode }) = shares.next() else { return true };
            sequence.computed += known;
            self.meters.computed_tokens.inc_by(if *is_decode { 0 } else { *known as u64 });
            if sequence.computed < sequence.tokens.len() {
                return true;
            }
            // Each token is sampled just as it would have been. A draft token only tells whether the next
            // row was computed from the right one.
            let before = sequence.stats;
            let mut is_running = true;
            sequence.stats.drafted += drafts.len();
            for (position, row) in
                outputs.by_ref().take(1 + drafts.len()).collect::<Vec<_>>().into_iter().enumerate()
            {
                let token = sequence.extend(row, &self.vocabulary, &mut self.scratch, now);
                is_running = token.is_some();
                if token.is_none() || token.as_ref() != drafts.get(position) {
                    break;
                }
                sequence.computed += 1;
                sequence.stats.accepted += 1;
            }
            let accepted = sequence.stats.accepted - before.accepted;
            if !drafts.is_empty() {
                sequence.next_draft_len =
                    if accepted == drafts.len() { 2 * accepted } else { accepted.max(1) };
                self.meters.draft(drafts.len(), accepted);
            }
            self.meters.tokens(&before, &sequence.stats);
            if !is_running {
                sequence.release(&mut self.pages, now);
            }
            is_running
        });
        self.report();
    }

    /// After a step that failed, nothing in any page can be trusted.
    pub fn abandon_running(&mut self, cause: &str, now: Instant) {
        for mut sequence in self.running.drain(..) {
            sequence.group().fail(Failure::Broken(cause.into()));
            sequence.release(&mut self.pages, now);
        }
        self.pages.forget_all();
    }

    /// Starts the first that waits, if there are pages for all that it has so far.
    fn admit(&mut self, now: Instant) -> bool {
        let Some(next) =
            self.waiting.front_mut().filter(|_| self.running.len() < self.max_sequences)
        else {
            return false;
        };
        // A sequence's last token is always computed, since the logits that follow it are not kept.
        let needed = next.tokens.len().div_ceil(PAGE_TOKENS);
        let prefixes = next.prefixes(next.tokens.len() - 1);
        let (cached, idle) = self.pages.look_up(prefixes);
        // A page to spare for each that is running, or it would be preempted as soon as it began.
        if needed - cached + idle + self.running.len() > self.pages.available() {
            return false;
        }
        next.pages =
            prefixes[..cached].iter().filter_map(|prefix| self.pages.share(prefix)).collect();
        next.computed = cached * PAGE_TOKENS;
        if !std::mem::replace(&mut next.has_run, true) {
            next.stats.cached = next.computed;
            next.stats.started = now;
        }
        self.running.extend(self.waiting.pop_front());
        true
    }

    /// Gives a running sequence pages for its tokens and so many more, and tells whether there were enough.
    fn grow(&mut self, position: usize, more: usize) -> bool {
        let sequence = &mut self.running[position];
        let missing = (sequence.tokens.len() + more)
            .div_ceil(PAGE_TOKENS)
            .saturating_sub(sequence.pages.len());
        let is_enough = missing <= self.pages.available();
        sequence.pages.extend((0..missing).filter(|_| is_enough).filter_map(|_| self.pages.take()));
        is_enough
    }

    fn enter(&mut self, position: usize, batch: &mut Batch) {
        let sequence = &self.running[position];
        let room = self.capacity.step_tokens - batch.tokens.len();
        let pending = sequence.tokens.len() - sequence.computed;
        let known = pending.min(room);
        let is_decode = pending == 1 && sequence.stats.generated > 0;
        let rows = (DRAFT_ROWS.min(self.capacity.step_tokens) / self.running.len()).min(room);
        let useful = (sequence.max_tokens - sequence.stats.generated).min(rows).saturating_sub(1);
        let most =
            if is_decode { useful.min(sequence.next_draft_len).min(self.draft_tokens) } else { 0 };
        let mut drafts = draft::propose(&sequence.tokens, most);
        if !self.grow(position, drafts.len()) {
            drafts.clear();
        }

        let sequence = &mut self.running[position];
        let start = sequence.computed;
        let end = sequence.computed + known;
        batch.tokens.extend(sequence.tokens[start..end].iter().chain(&drafts));
        batch.runs.push(Run {
            tokens: known + drafts.len(),
            position: start,
            pages: sequence.pages.clone(),
        });
        if known == pending {
            batch.outputs.extend(batch.tokens.len() - 1 - drafts.len()..batch.tokens.len());
            batch.samples.extend(sequence.samples(&self.vocabulary).take(1 + drafts.len()));
        }
        // A step stores before it reads, so the next sequence may share these pages in this very one.
        sequence.publish(end, &mut self.pages);
        self.shares.push(StepTokens { known, drafts, is_decode });
    }

    fn report(&mut self) {
        let pages = &mut self.pages;
        let meters = &self.meters;
        meters.load(
            self.running.len(),
            self.waiting.len(),
            pages.in_use() as f64 / self.capacity.pages as f64,
        );
        meters.cached_pages.set(pages.cached() as i64);
        meters.evictions.inc_by(std::mem::take(&mut pages.evictions));
        meters.expiries.inc_by(std::mem::take(&mut pages.expiries));
    }
}

#[cfg(test)]
mod tests;
