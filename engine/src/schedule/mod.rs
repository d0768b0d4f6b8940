//! Decides what each step computes, for a model that generates. [`InputBatcher`] does so for one that does not.
//!
//! A step has one token of each sequence that is decoding. The rest of it is divided equally between the
//! tenants that have prompts to compute. A tenant's own sequences run in the order in which they came.

mod admission;
mod cache;
mod draft;
mod inputs;
mod metrics;
mod runner;
mod sampler;
mod sequence;
mod waiting;

use std::sync::Arc;
use std::time::Instant;

use tacho_kernels::{Batch, Output};

use self::cache::Caches;
pub(crate) use self::cache::scope;
pub(crate) use self::inputs::{Input, InputBatcher, InputJob};
pub(crate) use self::metrics::EngineMetrics;
pub use self::metrics::Metrics;
use self::runner::Planner;
pub(crate) use self::runner::{EngineFailure, Runner};
pub(crate) use self::sampler::Sampling;
use self::sampler::Scratch;
pub(crate) use self::sequence::{
    Ending, Event, Failure, FinishReason, Sequence, SequenceGroup, SequenceStats, TenantId,
};
use self::waiting::WaitQueue;
use crate::Settings;
use crate::model::{Capacity, DRAFT_ROWS};
use crate::text::Vocabulary;

pub(crate) struct Scheduler {
    waiting: WaitQueue,
    /// In the order of their admission.
    running: Vec<Sequence>,
    /// The tokens that each running sequence has in the current step, which may be none.
    shares: Vec<StepTokens>,
    caches: Caches,
    capacity: Capacity,
    max_sequences: usize,
    draft_tokens: usize,
    vocabulary: Arc<Vocabulary>,
    scratch: Scratch,
    meters: Arc<EngineMetrics>,
}

#[derive(Default)]
struct StepTokens {
    /// How many of the sequence's own tokens.
    known: usize,
    drafts: Vec<u32>,
    is_decode: bool,
}

impl Planner for Scheduler {
    type Work = Vec<Sequence>;

    fn add(&mut self, sequences: Vec<Sequence>) {
        for sequence in sequences {
            self.waiting.push(sequence);
        }
    }

    fn plan(&mut self, now: Instant) -> Result<Batch, Option<Instant>> {
        self.waiting.drop_abandoned();
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_abandoned()) {
            sequence.release(&mut self.caches, now);
        }
        let next_expiry = self.caches.expire(now);

        // Every preemption comes before any token is scheduled, since others may read a scheduled token's page.
        self.shares.clear();
        self.grow_running(now);
        let is_any_starved = self.admit_fair_shares(now);
        let mut room = self.capacity.step_tokens - self.schedule_decodes();
        room -= self.schedule_prefills(room, is_any_starved, now);
        self.schedule_drafts(room);
        let batch = self.batch();
        self.report();
        if batch.tokens.is_empty() {
            return Err(next_expiry);
        }
        Ok(Batch { state_copies: std::mem::take(&mut self.caches.state_copies), ..batch })
    }

    fn complete(&mut self, outputs: Vec<Output>, started: Instant, now: Instant) {
        let decoding = self.shares.iter().filter(|share| share.is_decode).count();
        let scheduled = self.shares.iter().filter(|share| share.known > 0).count();
        self.meters.step(decoding, scheduled - decoding, now - started);
        let mut outputs = outputs.into_iter();
        let mut shares = self.shares.iter();
        self.running.retain_mut(|sequence| {
            let Some(StepTokens { known, drafts, is_decode }) = shares.next() else { return true };
            let from = sequence.computed;
            sequence.advance(*known);
            self.meters.computed_tokens.inc_by(if *is_decode { 0 } else { *known as u64 });
            if sequence.computed < sequence.tokens.len() {
                sequence.end_step(from, &mut self.caches, now);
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
                sequence.advance(1);
                sequence.stats.accepted += 1;
            }
            let accepted = sequence.stats.accepted - before.accepted;
            sequence.holding.accepted = accepted;
            sequence.end_step(from, &mut self.caches, now);
            if !drafts.is_empty() {
                sequence.next_draft_len =
                    if accepted == drafts.len() { 2 * accepted } else { accepted.max(1) };
                self.meters.draft(drafts.len(), accepted);
            }
            self.meters.tokens(&before, &sequence.stats);
            if !is_running {
                sequence.release(&mut self.caches, now);
            }
            is_running
        });
        self.report();
    }

    fn abandon_running(&mut self, cause: &str, now: Instant) {
        for mut sequence in self.running.drain(..) {
            sequence.group().fail(Failure::Broken(cause.into()));
            sequence.release(&mut self.caches, now);
        }
        self.caches.forget_all();
    }
}

impl Scheduler {
    pub fn new(
        settings: &Settings,
        capacity: Capacity,
        vocabulary: Arc<Vocabulary>,
        meters: Arc<EngineMetrics>,
    ) -> Scheduler {
        let max_sequences = usize::from(settings.max_sequences.get());
        Scheduler {
            waiting: WaitQueue::default(),
            running: Vec::new(),
            shares: Vec::new(),
            caches: Caches::new(capacity, settings.cache_expiry),
            capacity,
            max_sequences: if capacity.state_slots > 0 {
                max_sequences.min(capacity.state_slots)
            } else {
                max_sequences
            },
            draft_tokens: settings.draft_tokens.into(),
            vocabulary,
            scratch: Scratch::default(),
            meters,
        }
    }

    /// Gives a token to each sequence that is decoding, and tells how many those are.
    fn schedule_decodes(&mut self) -> usize {
        self.shares.resize_with(self.running.len(), StepTokens::default);
        let mut scheduled = 0;
        for position in 0..self.running.len() {
            if self.running[position].is_decoding() {
                self.shares[position].is_decode = true;
                scheduled += self.schedule(position, 1);
            }
        }
        scheduled
    }

    /// Divides `room` equally between the tenants, and then again what some had no use for. Tells how
    /// much was used.
    fn schedule_prefills(&mut self, room: usize, is_backfill: bool, now: Instant) -> usize {
        let mut tenants = self.tenants_by_need();
        let mut left = room;
        while left > 0 && !tenants.is_empty() {
            let quota = (left / tenants.len()).max(1);
            tenants.retain(|&tenant| {
                let scheduled = self.schedule_prefill(tenant, quota.min(left), is_backfill, now);
                left -= scheduled;
                scheduled == quota
            });
        }
        room - left
    }

    /// Schedules up to `most` tokens of the tenant's prompts, admitting its waiting sequences while they fit.
    fn schedule_prefill(
        &mut self,
        tenant: TenantId,
        most: usize,
        is_backfill: bool,
        now: Instant,
    ) -> usize {
        let mut scheduled = 0;
        for position in self.prefilling(tenant).collect::<Vec<_>>() {
            scheduled += self.schedule(position, most - scheduled);
        }
        while scheduled < most && self.admit(tenant, is_backfill, now) {
            self.shares.push(StepTokens::default());
            scheduled += self.schedule(self.running.len() - 1, most - scheduled);
        }
        scheduled
    }

    /// The positions of the tenant's running sequences that are not yet decoding.
    fn prefilling(&self, tenant: TenantId) -> impl Iterator<Item = usize> {
        (0..self.running.len()).filter(move |&position| {
            let sequence = &self.running[position];
            sequence.tenant() == tenant && !sequence.is_decoding()
        })
    }

    /// Adds up to `most` of a running sequence's own tokens to the step, and tells how many.
    fn schedule(&mut self, position: usize, most: usize) -> usize {
        let sequence = &mut self.running[position];
        let share = &mut self.shares[position];
        let snapshot = self.caches.next_snapshot(&sequence.holding, sequence.computed);
        let end = sequence.tokens.len().min(snapshot.unwrap_or(usize::MAX));
        let added = most.min(end - sequence.computed - share.known);
        share.known += added;
        self.caches.extend_window(&mut sequence.holding, sequence.computed + share.known);
        // A step stores before it reads, so the next sequence may share these pages in this very one.
        sequence.publish(sequence.computed + share.known, &mut self.caches);
        added
    }

    fn schedule_drafts(&mut self, mut room: usize) {
        for position in 0..self.running.len() {
            let sequence = &self.running[position];
            let rows = DRAFT_ROWS.min(self.capacity.step_tokens) / self.running.len();
            let useful =
                (sequence.max_tokens - sequence.stats.generated).min(rows).saturating_sub(1);
            let most = useful.min(room).min(sequence.next_draft_len).min(self.draft_tokens);
            if !self.shares[position].is_decode {
                continue;
            }
            // A snapshot is of a state that has taken in all its tokens, so no draft may reach one.
            let snapshot = self.caches.next_snapshot(&sequence.holding, sequence.computed);
            let most = snapshot
                .map_or(most, |end| most.min(end.saturating_sub(sequence.tokens.len() + 1)));
            let drafts = draft::propose(&sequence.tokens, most);
            if self.grow(position, drafts.len()) {
                let sequence = &mut self.running[position];
                self.caches
                    .extend_window(&mut sequence.holding, sequence.tokens.len() + drafts.len());
                room -= drafts.len();
                self.shares[position].drafts = drafts;
            }
        }
    }

    fn batch(&self) -> Batch {
        let mut batch = Batch::default();
        let scheduled = self.running.iter().zip(&self.shares).filter(|(_, share)| share.known > 0);
        for (sequence, StepTokens { known, drafts, .. }) in scheduled {
            let start = sequence.computed;
            let end = start + known;
            batch.tokens.extend(sequence.tokens[start..end].iter().chain(drafts));
            batch.runs.push(sequence.holding.run(start, known + drafts.len(), drafts.len()));
            if end == sequence.tokens.len() {
                batch.outputs.extend(batch.tokens.len() - 1 - drafts.len()..batch.tokens.len());
                batch.samples.extend(sequence.samples(&self.vocabulary).take(1 + drafts.len()));
            }
        }
        batch
    }

    fn report(&mut self) {
        let pages = &mut self.caches.pages;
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
