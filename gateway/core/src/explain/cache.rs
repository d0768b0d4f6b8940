//! Tells a hit from a miss by the engine's own count, and names a miss's cause.

use std::sync::Arc;

use rust_decimal::Decimal;

use super::comparison::Comparison;
use super::prompt::Prompt;
use super::turns::Turn;
use crate::api::dialect::CacheBlocks;
use crate::meter::inference::{Cache, CacheCause, UnknownReason};
use crate::meter::receipt::{Receipt, Word};
use crate::meter::time::rounded;
use crate::pricing::{Money, Quantity, Rate, Unit};

/// A prompt ends with the start of the answer, which a template writes in another way once that answer is history.
const TEMPLATE_TOKENS: u64 = 32;

/// Nothing shows an eviction but the count, so beside a changed message it is named only if it lost so many times as much.
const EVICTION_FACTOR: u64 = 9;

/// The units that a token which was not cached is billed in, the first to be charged for a miss first.
const UNCACHED_UNITS: [Unit; 4] =
    [Unit::CacheWrite12h, Unit::CacheWrite1h, Unit::CacheWrite, Unit::Input];

/// Where a request was served, and what the engine counted.
#[derive(Clone, Copy)]
pub struct Served<'a> {
    pub engine: &'a str,
    pub upstream_model: &'a str,
    pub input_tokens: u64,
    pub cached_tokens: u64,
    /// `None` if the engine's prefix cache is off.
    pub blocks: Option<CacheBlocks>,
    /// Whether the engine has restarted, or loaded the model again, since the previous turn.
    pub has_restarted: bool,
}

/// The result of looking for a conversation's previous turn.
pub enum PreviousTurn {
    Found(Comparison),
    NotFound,
    Unavailable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Diagnosis {
    pub cause: CacheCause,
    reason: Option<UnknownReason>,
    message: Option<usize>,
    lost_tokens: Option<u64>,
}

impl PreviousTurn {
    /// The candidate that shares the most with `prompt`, or else is the latest.
    pub fn among(candidates: impl IntoIterator<Item = Arc<Turn>>, prompt: &Prompt) -> PreviousTurn {
        let all = candidates.into_iter().filter_map(|turn| Comparison::new(prompt, turn));
        let best =
            all.max_by_key(|comparison| (comparison.shared_bytes, comparison.previous.ended_at));
        best.map_or(PreviousTurn::NotFound, PreviousTurn::Found)
    }

    pub fn comparison(&self) -> Option<&Comparison> {
        if let PreviousTurn::Found(comparison) = self { Some(comparison) } else { None }
    }
}

impl Diagnosis {
    pub fn new(prompt: &Prompt, previous: &PreviousTurn, served: Served<'_>) -> Diagnosis {
        let Some(blocks) = served.blocks else {
            return Diagnosis::unknown(UnknownReason::CacheOff);
        };
        let cacheable = |tokens: u64| {
            let whole_blocks = tokens - tokens % blocks.tokens.max(1);
            if whole_blocks < blocks.min_tokens { 0 } else { whole_blocks }
        };
        let Served { input_tokens, cached_tokens, .. } = served;
        let Some(comparison) = previous.comparison() else {
            let is_whole = cached_tokens >= cacheable(input_tokens.saturating_sub(TEMPLATE_TOKENS));
            let is_mostly_cached = cached_tokens > input_tokens / 2;
            return match previous {
                _ if is_mostly_cached && (is_whole || prompt.has_history) => {
                    Diagnosis::no_loss(CacheCause::Hit)
                }
                PreviousTurn::Unavailable => Diagnosis::unknown(UnknownReason::StoreUnavailable),
                _ => Diagnosis::no_loss(CacheCause::FirstTurn),
            };
        };

        // Every engine computes the last token of a prompt again.
        let reusable = comparison.reusable_tokens().min(input_tokens.saturating_sub(1));
        let stored = comparison.previous.stored_tokens.unwrap_or(u64::MAX);
        let least = comparison.least_reusable_tokens().min(reusable);
        let is_hit_within =
            |most: u64| cached_tokens >= cacheable(least.min(most).saturating_sub(TEMPLATE_TOKENS));
        if is_hit_within(u64::MAX) || (stored > 0 && is_hit_within(stored)) {
            return Diagnosis::no_loss(CacheCause::Hit);
        } else if stored == 0 {
            return Diagnosis::unknown(UnknownReason::CachingNotRequested);
        }
        let lost_tokens = Some(cacheable(reusable.min(stored)).saturating_sub(cached_tokens));
        let cause = match cause_of_miss(prompt, comparison, served) {
            Ok(cause) => cause,
            Err(reason) => return Diagnosis { lost_tokens, ..Diagnosis::unknown(reason) },
        };
        let is_in_messages =
            matches!(cause, CacheCause::SystemChanged | CacheCause::MessageChanged)
                && prompt.system.digest == comparison.previous.prompt.system.digest
                && !prompt.is_plain;
        let message = is_in_messages.then_some(comparison.same_messages);
        Diagnosis { cause, reason: None, message, lost_tokens }
    }

    /// The member of a receipt that has its counts, times and lines. `hourly_cost` prices the time of a model that has
    /// no price.
    pub fn into_cache(
        self,
        previous: &PreviousTurn,
        receipt: &Receipt,
        hourly_cost: Option<Money>,
    ) -> Cache {
        let lost_ms = self.lost_tokens.and_then(|lost| time_of(lost, receipt));
        let by_price = self.lost_tokens.and_then(|lost| surcharge_for(lost, receipt));
        let by_time = || Some(hourly_cost?.per_hour_for(lost_ms?));
        Cache {
            cause: Word::Borrowed(self.cause.into()),
            message: self.message.map(|position| position as u32),
            lost_tokens: self.lost_tokens,
            lost_ms,
            lost_cost: by_price.or_else(by_time),
            previous: previous.comparison().map(|comparison| comparison.previous.id),
            reason: self.reason.map(|reason| Word::Borrowed(reason.into())),
        }
    }

    fn no_loss(cause: CacheCause) -> Diagnosis {
        Diagnosis { cause, reason: None, message: None, lost_tokens: Some(0) }
    }

    fn unknown(reason: UnknownReason) -> Diagnosis {
        Diagnosis {
            cause: CacheCause::Unknown,
            reason: Some(reason),
            message: None,
            lost_tokens: None,
        }
    }
}

fn cause_of_miss(
    prompt: &Prompt,
    comparison: &Comparison,
    served: Served<'_>,
) -> Result<CacheCause, UnknownReason> {
    let previous = &comparison.previous;
    let of_engine = if *previous.engine != *served.engine {
        Some(CacheCause::Moved)
    } else if *previous.upstream_model != *served.upstream_model {
        Some(CacheCause::SettingsChanged)
    } else {
        served.has_restarted.then_some(CacheCause::EngineRestarted)
    };
    // A change near the end of a long prompt is not what lost all that stands before it.
    let unchanged = comparison.tokens_before(comparison.same_messages);
    let lost_before = unchanged.saturating_sub(served.cached_tokens);
    let lost_after = comparison.reusable_tokens().saturating_sub(unchanged);
    let factor = if of_engine.is_some() { 1 } else { EVICTION_FACTOR };
    let is_lost_before = lost_before > factor * lost_after && served.cached_tokens < unchanged / 2;
    let change =
        comparison.change.filter(|&cause| cause != CacheCause::MessageChanged || !is_lost_before);
    let follows_reasoning = |position: usize| {
        prompt.last_question >= previous.prompt.messages.len()
            && served.cached_tokens > comparison.tokens_before(position) / 2
    };
    match change.or(of_engine) {
        Some(cause) => Ok(cause),
        _ if previous.stored_tokens.is_some() && comparison.continued().is_none() => {
            Err(UnknownReason::NoBreakpoint)
        }
        _ if previous.prompt.undigested_bytes > 0 && !prompt.is_plain => {
            Err(UnknownReason::TooManyMessages)
        }
        _ if previous.prompt.first_reasoning.is_some_and(follows_reasoning) => {
            Err(UnknownReason::ReasoningMayBeDropped)
        }
        _ => Ok(CacheCause::Evicted),
    }
}

/// The part of the request's own prefill that went to so many of its tokens.
fn time_of(tokens: u64, receipt: &Receipt) -> Option<f64> {
    if tokens == 0 {
        return Some(0.0);
    }
    let computed = receipt.tokens.computed_input()?;
    Some(rounded(receipt.prefill_ms()? * (tokens as f64 / computed as f64).min(1.0)))
}

/// What so many tokens were charged beyond the rate of cached input. `None` without a price.
fn surcharge_for(tokens: u64, receipt: &Receipt) -> Option<Money> {
    let cached_rate = Rate::from(receipt.price?.cached_input);
    let mut left = Quantity::whole(tokens);
    let mut surcharge = Decimal::ZERO;
    for unit in UNCACHED_UNITS.into_iter().filter(|_| tokens > 0) {
        for line in receipt.lines.iter().filter(|line| line.unit == <&str>::from(unit)) {
            let quantity = left.min(line.quantity);
            left.0 -= quantity.0;
            let more = line.rate?.cost_of(quantity, unit) - cached_rate.cost_of(quantity, unit);
            surcharge = surcharge.saturating_add(more.max(Decimal::ZERO));
        }
    }
    Some(Money::nearest(surcharge))
}
