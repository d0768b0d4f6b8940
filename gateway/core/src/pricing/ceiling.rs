//! The dearest rates that a request can get, which is what a budget holds for it.

use std::time::Duration;

use jiff::Timestamp;
use rust_decimal::Decimal;

use super::money::MOST;
use super::{Money, Quantity, RateCard, Terms, Unit};

/// A change of price that is scheduled this soon may apply, since a request can wait before it begins.
const LONGEST_WAIT: Duration = Duration::from_secs(3_600);

/// An OpenAI project can make this the tier of every request that leaves the choice open.
const ACCOUNT_DEFAULT_TIER: &str = "priority";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ceiling {
    /// Per million tokens, whatever their kind.
    pub input: Money,
    pub output: Money,
    /// What the request can cost beside its tokens.
    pub fixed: Money,
}

/// What a request asks for that may cost more than plain tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PaidOptions {
    pub service_tier: Option<String>,
    pub region: Option<String>,
    pub search_size: Option<String>,
    pub max_searches: u64,
    /// Whether it is billed for one search that no reply counts.
    pub implies_search: bool,
    /// A rerank is one search or more, if its model is priced by them.
    pub is_rerank: bool,
    /// The most calls that it can make to the provider's other tools.
    pub max_tool_calls: u64,
    pub may_cache_for_long: bool,
    pub has_media_input: bool,
    pub has_media_output: bool,
    /// The seconds, characters or images that it asks for.
    pub measured: Option<(Unit, Quantity)>,
    /// `Some` if the provider may have another model do the work, with those that the request names.
    pub other_models: Option<Vec<String>>,
}

impl Ceiling {
    /// Exact, then rounded to the nearest billionth, as a charge is. `admit.lua` has the same sum.
    pub fn cost(&self, input: u64, output: u64) -> Money {
        let of = |tokens: u64, rate: Money| i128::from(tokens) * i128::from(rate.billionths());
        let of_tokens = of(input, self.input).saturating_add(of(output, self.output));
        let billionths =
            (of_tokens.saturating_add(500_000) / 1_000_000) + i128::from(self.fixed.billionths());
        Money::from_billionths(billionths.min(MOST.into()) as i64)
    }

    pub fn is_free(&self) -> bool {
        *self == Ceiling::default()
    }

    /// The ceiling of a request that may get either.
    pub fn max(self, other: Ceiling) -> Ceiling {
        Ceiling {
            input: self.input.max(other.input),
            output: self.output.max(other.output),
            fixed: self.fixed.max(other.fixed),
        }
    }
}

impl RateCard {
    /// The highest rates under any terms that the request can end up with.
    pub fn ceiling(&self, options: &PaidOptions, max_input: u64, now: Timestamp) -> Ceiling {
        let asked_tier = options.service_tier.as_deref().filter(|tier| *tier != "auto");
        // A provider that is out of capacity for a tier serves the standard one.
        let tiers = [None, Some(asked_tier.unwrap_or(ACCOUNT_DEFAULT_TIER))];
        let tiers = tiers.into_iter().filter(|tier| tier.is_none_or(|name| self.covers_tier(name)));
        let conditions = self.rules.iter().map(|rule| &rule.when);
        let sizes = conditions.clone().filter_map(|when| when.above?.checked_add(1));
        let sizes = [0].into_iter().chain(sizes.filter(|&size| size <= max_input));
        let latest_start = now.saturating_add(LONGEST_WAIT).unwrap_or(now);
        let changes = conditions.clone().filter_map(|when| when.from);
        let times =
            [now].into_iter().chain(changes.filter(|from| (now..=latest_start).contains(from)));

        let at_peak;
        let card = if conditions.clone().any(|when| when.off_peak.is_some()) {
            at_peak = self.at_peak();
            &at_peak
        } else {
            self
        };
        let mut ceiling = Ceiling::default();
        for service_tier in tiers {
            for at in times.clone() {
                let terms = Terms {
                    at,
                    service_tier,
                    region: options.region.as_deref(),
                    search_size: options.search_size.as_deref(),
                    longest_prompt: None,
                };
                for size in sizes.clone() {
                    ceiling = ceiling.max(card.ceiling_under(options, &terms, size));
                }
            }
        }
        ceiling
    }

    fn at_peak(&self) -> RateCard {
        let mut card = self.clone();
        card.rules.retain(|rule| rule.when.off_peak.is_none());
        card
    }

    fn ceiling_under(
        &self,
        options: &PaidOptions,
        terms: &Terms<'_>,
        prompt_tokens: u64,
    ) -> Ceiling {
        let rates = self.rates_under(terms, prompt_tokens);
        let highest = |whole| {
            let units = Unit::all().filter(|unit| unit.is_within(whole) && options.may_use(*unit));
            let highest = units.filter_map(|unit| Some(rates.of(unit)?.rate)).max();
            Money::at_least(highest.unwrap_or_default().amount())
        };
        let calls = [
            (Unit::Search, options.max_searches.max(self.always_searches.into())),
            (Unit::ToolCall, options.max_tool_calls),
            (Unit::Image, options.max_tool_calls),
        ];
        // A provider may round seconds up.
        let measured = options.measured.map(|(unit, quantity)| (unit, quantity.rounded_up()));
        let most = calls.into_iter().map(|(unit, count)| (unit, Quantity::whole(count)));
        let costs = most
            .chain(measured)
            .filter_map(|(unit, quantity)| Some(rates.of(unit)?.rate.cost_of(quantity, unit)));
        Ceiling {
            input: highest(Unit::Input),
            output: highest(Unit::Output),
            fixed: Money::at_least(costs.fold(Decimal::ZERO, Decimal::saturating_add)),
        }
    }
}

impl PaidOptions {
    fn may_use(&self, unit: Unit) -> bool {
        match unit {
            Unit::CacheWrite1h | Unit::CacheWrite12h => self.may_cache_for_long,
            Unit::AudioInput | Unit::ImageInput => self.has_media_input,
            Unit::AudioOutput => self.has_media_output,
            // An image model draws without being asked to in any field.
            _ => true,
        }
    }
}
