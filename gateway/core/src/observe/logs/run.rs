//! One run of an engine, from a start to the next.

use std::collections::{BTreeMap, VecDeque};

use super::event::{Event, Fact, Request, Step, Timed};
use super::report::{Engine, PrefixReuse, RunReport};
use super::setup::Loading;
use super::wrapping::Writer;
use crate::meter::spread::{LongestPrompts, Samples, share};

const MAX_TASKS: usize = 1024;
/// Threads may write their lines a little out of order.
const CLOCK_SLACK_MS: f64 = 1000.0;

#[derive(Default)]
pub(super) struct Run {
    pub writer: Writer,
    pub is_beside: bool,
    pub has_tasks: bool,
    pub engine: Option<Engine>,
    number: u64,
    uptime_ms: Option<f64>,
    loading: Loading,
    open: BTreeMap<u64, Task>,
    /// The server also cancels tasks that have finished or failed, as their connections close.
    ended: VecDeque<u64>,
    timings_of: Option<u64>,
    figures: Figures,
}

#[derive(Default)]
struct Task {
    /// A further choice of a request with `n` > 1. It logs its parent's prefill as its own.
    is_child: bool,
    prompt: Option<u64>,
    uncached: Option<u64>,
    output: Option<u64>,
    has_drafts: bool,
    /// Older builds release the slot before they log its timings.
    is_released: bool,
    /// The tokens that the slot held at its release.
    held: Option<u64>,
}

#[derive(Default)]
struct Figures {
    is_timed: bool,
    requests: u64,
    cancelled: u64,
    failed: u64,
    decode: Samples,
    recent_rates: Samples,
    prompts: LongestPrompts,
    acceptance: Samples,
    per_round: Samples,
    reuse: Option<PrefixReuse>,
}

impl Run {
    pub fn new(number: u64, writer: Writer) -> Run {
        Run { number, writer, ..Run::default() }
    }

    pub fn is_timed(&self) -> bool {
        self.figures.is_timed
    }

    pub fn ended_before(&self, event: &Event, uptime_ms: Option<f64>) -> bool {
        let starts = match event {
            Event::Started => true,
            Event::Loading => self.engine.is_some(),
            Event::Setup(Fact::Slots { .. }) => self.has_tasks,
            Event::Request(_) => self.engine == Some(Engine::LlamaCpp),
            Event::Task(..) => self.engine == Some(Engine::Halogen),
            Event::Setup(_) => false,
        };
        starts || uptime_ms.zip(self.uptime_ms).is_some_and(|(now, was)| now + CLOCK_SLACK_MS < was)
    }

    /// False for timings whose task is not known.
    pub fn apply(&mut self, event: Event, uptime_ms: Option<f64>) -> bool {
        self.uptime_ms = uptime_ms.or(self.uptime_ms);
        self.engine = match event {
            Event::Started => None,
            Event::Request(_) => Some(Engine::Halogen),
            _ => self.engine.or(Some(Engine::LlamaCpp)),
        };
        match event {
            Event::Started | Event::Loading => {}
            Event::Setup(fact) => self.loading.note(fact),
            Event::Request(request) => self.figures.add_request(request),
            Event::Task(named, step) => {
                let Some(id) = named.or(self.timings_of) else { return false };
                self.step(id, step);
            }
        }
        true
    }

    fn step(&mut self, id: u64, step: Step) {
        self.has_tasks = true;
        if self.open.len() >= MAX_TASKS && !self.open.contains_key(&id) {
            self.open.pop_first();
        }
        let figures = &mut self.figures;
        match step {
            Step::Launched { is_child } => {
                self.timings_of = None;
                self.open.insert(id, Task { is_child, ..Task::default() });
            }
            Step::PromptLength(tokens) => self.open.entry(id).or_default().prompt = Some(tokens),
            Step::TimingsFollow => self.timings_of = Some(id),
            Step::Prefilled(prefill) => {
                let task = self.open.entry(id).or_default();
                if !task.is_child {
                    task.uncached = Some(prefill.tokens);
                    figures.add_prefill(prefill);
                }
            }
            Step::Decoded(decode) => {
                let task = self.open.entry(id).or_default();
                task.output = Some(decode.tokens);
                figures.requests += u64::from(!task.is_child);
                figures.add_decode(decode);
                if task.is_released {
                    figures.add_reuse_of(task);
                }
                self.end(id);
            }
            Step::Drafted { accepted, drafted, per_round } => {
                let task = self.open.entry(id).or_default();
                task.has_drafts = accepted > 0;
                if let Some(reuse) = figures.reuse.as_mut().filter(|_| task.is_released) {
                    reuse.is_upper_bound |= task.may_overstate_reuse();
                }
                figures.acceptance.add(accepted as f64 / drafted as f64);
                figures.per_round.add(per_round);
            }
            Step::RecentRate(rate) => figures.recent_rates.add(rate),
            Step::Released { held } => {
                self.timings_of = None;
                let task = self.open.entry(id).or_default();
                task.is_released = true;
                task.held = held;
                if task.output.is_some() {
                    figures.add_reuse_of(task);
                    self.open.remove(&id);
                }
            }
            Step::Cancelled => self.figures.cancelled += u64::from(self.end(id)),
            Step::Failed => self.figures.failed += u64::from(self.end(id)),
        }
    }

    /// False if the task had ended already.
    fn end(&mut self, id: u64) -> bool {
        let is_new = !self.ended.contains(&id);
        self.ended.truncate(MAX_TASKS - 1);
        self.ended.push_front(id);
        is_new
    }

    pub fn report(&self) -> RunReport {
        let figures = &self.figures;
        let logs_endings = self.engine == Some(Engine::LlamaCpp);
        RunReport {
            run: self.number,
            engine: self.engine,
            requests: figures.requests,
            cancelled_tasks: logs_endings.then_some(figures.cancelled),
            failed_tasks: logs_endings.then_some(figures.failed),
            decode_tokens_per_second: figures.decode.spread(),
            tg_3s: figures.recent_rates.spread(),
            prefill: figures.prompts.prefill(),
            draft_acceptance: figures.acceptance.spread(),
            tokens_per_draft_round: figures.per_round.spread(),
            prefix_reuse: figures.reuse,
            setup: self.loading.setup.clone(),
        }
    }
}

impl Task {
    /// The cached and the uncached tokens of the prompt.
    fn reuse(&self) -> Option<(u64, u64)> {
        // The slot holds the prompt and all of the output but its last token, which was never fed back.
        let by_slot = || self.held?.checked_sub(self.output?.checked_sub(1)?);
        let uncached = self.uncached?;
        Some((self.prompt.or_else(by_slot)?.checked_sub(uncached)?, uncached))
    }

    /// The slot may also hold the rest of a draft, which then looks like a part of the prompt.
    fn may_overstate_reuse(&self) -> bool {
        self.has_drafts
            && self.prompt.is_none()
            && self.reuse().is_some_and(|(cached, _)| cached > 0)
    }
}

impl Figures {
    fn add_request(&mut self, Request { prefill, cached, decode, per_round }: Request) {
        self.requests += 1;
        self.add_prefill(prefill);
        self.add_decode(decode);
        self.add_reuse(cached, prefill.tokens);
        self.per_round.add(per_round);
    }

    fn add_prefill(&mut self, Timed { tokens, ms }: Timed) {
        self.is_timed = true;
        self.prompts.add(tokens, ms);
    }

    /// Adds a decode speed, computed as a receipt's `speed` is by `timings`. The first token comes of the prefill, so
    /// alone it has no rate.
    fn add_decode(&mut self, Timed { tokens, ms }: Timed) {
        self.is_timed = true;
        self.decode.add((tokens > 1).then(|| tokens as f64 * 1000.0 / ms));
    }

    fn add_reuse_of(&mut self, task: &Task) {
        if let Some((cached, uncached)) = task.reuse() {
            self.add_reuse(cached, uncached).is_upper_bound |= task.may_overstate_reuse();
        }
    }

    fn add_reuse(&mut self, cached: u64, uncached: u64) -> &mut PrefixReuse {
        let reuse = self.reuse.get_or_insert_default();
        reuse.requests += 1;
        reuse.requests_with_reuse += u64::from(cached > 0);
        reuse.prompt_tokens = reuse.prompt_tokens.saturating_add(cached + uncached);
        reuse.cached_tokens = reuse.cached_tokens.saturating_add(cached);
        reuse.share = share(reuse.cached_tokens as f64, reuse.prompt_tokens as f64);
        reuse
    }
}
