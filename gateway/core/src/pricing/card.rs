//! A rate card: a model's rates, and the conditions under which each applies.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumString, IntoStaticStr};

use super::off_peak::OffPeak;
use super::unit::WithoutRate;
use super::{Rate, Unit};

/// What providers call the tier that a card's plain rates are for.
const STANDARD_TIERS: [&str; 5] = ["auto", "default", "standard", "standard_only", "on_demand"];

/// What Anthropic reports for a request that was tied to no region.
const ANY_REGION: [&str; 2] = ["global", "not_available"];

/// The size of a web search whose request names none.
const DEFAULT_SEARCH_SIZE: &str = "medium";

pub type Rates = BTreeMap<Unit, Rate>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RateCard {
    pub source: PriceSource,
    /// In rising order of precedence.
    pub(super) rules: Vec<Rule>,
    /// Factors on the rates of tokens, by the name of a service tier or of a region.
    pub(super) multipliers: BTreeMap<String, Rate>,
    /// Whether a long-lived cache write that has no rate costs twice the input.
    pub is_claude: bool,
    /// Whether every reply is billed for a search, though it counts none.
    pub always_searches: bool,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PriceSource {
    Config,
    Catalog,
}

/// Rates that replace those of the rules before it. A unit that it leaves out keeps its rate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub when: Condition,
    pub rates: Rates,
}

/// All that is set must hold. The default always holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    /// The prompt has more tokens than this.
    pub above: Option<u64>,
    pub service_tier: Option<String>,
    pub search_size: Option<String>,
    pub off_peak: Option<OffPeak>,
    /// The request began at this time or later.
    pub from: Option<Timestamp>,
}

/// What is known of a request that may change its rates.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Terms<'a> {
    pub at: Timestamp,
    pub service_tier: Option<&'a str>,
    pub region: Option<&'a str>,
    pub search_size: Option<&'a str>,
    /// The size of its longest prompt, if its input is the sum of several.
    pub longest_prompt: Option<u64>,
}

/// The rate of each unit under some terms.
pub(super) struct AppliedRates([Option<AppliedRate>; Unit::COUNT]);

#[derive(Clone, Copy)]
pub(super) struct AppliedRate {
    pub rate: Rate,
    /// Whether it only stands in for a rate that the card lacks.
    pub is_nearest: bool,
}

impl RateCard {
    pub fn new(
        source: PriceSource,
        mut rules: Vec<Rule>,
        multipliers: BTreeMap<String, Rate>,
    ) -> RateCard {
        rules.sort_by_key(|Rule { when, .. }| {
            let Condition { above, service_tier, search_size, off_peak, from } = when;
            (off_peak.is_some(), *above, service_tier.is_some(), search_size.is_some(), *from)
        });
        RateCard { source, rules, multipliers, is_claude: false, always_searches: false }
    }

    /// Sets the habits of billing that no price states, and that follow from a model's name.
    pub fn for_model(self, name: &str) -> RateCard {
        let name = name.to_ascii_lowercase();
        let always_searches =
            ["sonar", "-search-preview", "-search-api"].iter().any(|part| name.contains(part));
        RateCard { is_claude: name.contains("claude"), always_searches, ..self }
    }

    pub fn is_standard_tier(name: &str) -> bool {
        STANDARD_TIERS.contains(&name)
    }

    pub fn has_rate_for(&self, unit: Unit) -> bool {
        self.rules.iter().any(|rule| rule.rates.contains_key(&unit))
    }

    /// Whether any kind of token costs anything.
    pub fn charges_for_tokens(&self) -> bool {
        let mut rates = self.rules.iter().flat_map(|rule| &rule.rates);
        rates.any(|(unit, rate)| unit.is_token() && *rate != Rate::default())
    }

    /// Whether it charges for input and not for output, as a router's own fee does.
    pub fn has_free_output(&self) -> bool {
        let rates = self.rates_under(&Terms::default(), 0);
        let is_charged =
            |unit| rates.of(unit).is_some_and(|applied| applied.rate != Rate::default());
        is_charged(Unit::Input) && !is_charged(Unit::Output)
    }

    pub fn covers_tier(&self, name: &str) -> bool {
        RateCard::is_standard_tier(name) || self.own_name_of_tier(name).is_some()
    }

    pub fn covers_region(&self, name: &str) -> bool {
        ANY_REGION.contains(&name) || self.multipliers.contains_key(name)
    }

    /// The card of an endpoint that always serves in one region.
    pub(super) fn in_region(mut self, name: &str) -> RateCard {
        if let Some(factor) = self.multipliers.remove(name) {
            let rates = self.rules.iter_mut().flat_map(|rule| &mut rule.rates);
            for (_, rate) in rates.filter(|(unit, _)| unit.is_token()) {
                *rate = rate.times(factor);
            }
        }
        self
    }

    /// Every rate under a label such as `input (flex, above 272000)`, for people to read and compare.
    pub fn listing(&self) -> Vec<(String, Rate)> {
        let rates = self.rules.iter().flat_map(|Rule { when, rates }| {
            let conditions = when.described();
            rates.iter().map(move |(unit, rate)| (format!("{unit}{conditions}"), *rate))
        });
        let multipliers = self.multipliers.iter();
        rates
            .chain(multipliers.map(|(name, factor)| (format!("multiplier ({name})"), *factor)))
            .collect()
    }

    pub(super) fn rates_under(&self, terms: &Terms<'_>, prompt_tokens: u64) -> AppliedRates {
        let prompt_tokens = prompt_tokens.min(terms.longest_prompt.unwrap_or(u64::MAX));
        let named_tier = terms.service_tier.filter(|name| !RateCard::is_standard_tier(name));
        let tier = named_tier.and_then(|name| self.own_name_of_tier(name));
        let mut applied = [None; Unit::COUNT];
        let mut has_tier_rate = [false; Unit::COUNT];
        for Rule { when, rates } in &self.rules {
            if !when.holds(&Terms { service_tier: tier, ..*terms }, prompt_tokens) {
                continue;
            }
            for (&unit, &rate) in rates {
                // A long prompt's rate that takes the place of a service tier's lacks that tier's surcharge or discount.
                let is_nearest = has_tier_rate[unit as usize] && when.service_tier.is_none();
                has_tier_rate[unit as usize] |= when.service_tier.is_some();
                applied[unit as usize] = Some(AppliedRate { rate, is_nearest });
            }
        }

        let is_uncovered = (named_tier.is_some() && tier.is_none())
            || terms.region.is_some_and(|region| !self.covers_region(region));
        let factors = [tier, terms.region].map(|name| self.multipliers.get(name?));
        for unit in Unit::all().filter(|unit| unit.is_token()) {
            if let Some(AppliedRate { rate, is_nearest }) = &mut applied[unit as usize] {
                *rate =
                    factors.into_iter().flatten().fold(*rate, |rate, factor| rate.times(*factor));
                *is_nearest |= is_uncovered;
            }
        }
        self.with_defaults(applied)
    }

    fn with_defaults(&self, mut applied: [Option<AppliedRate>; Unit::COUNT]) -> AppliedRates {
        let flagged = |rate: AppliedRate| AppliedRate { is_nearest: true, ..rate };
        let of_input = applied[Unit::Input as usize];
        for unit in Unit::all() {
            let row = unit.row();
            let of_whole = row.part_of.and_then(|whole| applied[whole as usize]);
            applied[unit as usize] = applied[unit as usize].or_else(|| match row.without_rate {
                WithoutRate::LongCacheWrite if self.is_claude => {
                    of_input.map(|input| AppliedRate { rate: input.rate.times(2.into()), ..input })
                }
                WithoutRate::LongCacheWrite | WithoutRate::Inherited => of_whole,
                WithoutRate::Nearest => of_whole.map(flagged),
                WithoutRate::NearestInput => of_input.map(flagged),
                WithoutRate::Merged | WithoutRate::Unpriced => None,
            });
        }
        AppliedRates(applied)
    }

    /// OpenAI takes `fast` and `priority` for one tier.
    fn own_name_of_tier<'a>(&self, name: &'a str) -> Option<&'a str> {
        let synonym = match name {
            _ if self.is_claude => None,
            "fast" => Some("priority"),
            "priority" => Some("fast"),
            _ => None,
        };
        [name].into_iter().chain(synonym).find(|&name| {
            self.multipliers.contains_key(name)
                || self.rules.iter().any(|rule| rule.when.service_tier.as_deref() == Some(name))
        })
    }
}

impl AppliedRates {
    pub fn of(&self, unit: Unit) -> Option<AppliedRate> {
        self.0[unit as usize]
    }
}

impl Condition {
    fn holds(&self, terms: &Terms<'_>, prompt_tokens: u64) -> bool {
        let search_size = terms.search_size.unwrap_or(DEFAULT_SEARCH_SIZE);
        self.above.is_none_or(|above| prompt_tokens > above)
            && self.service_tier.as_deref().is_none_or(|tier| terms.service_tier == Some(tier))
            && self.search_size.as_deref().is_none_or(|size| size == search_size)
            && self.off_peak.as_ref().is_none_or(|hours| hours.contains(terms.at))
            && self.from.is_none_or(|from| terms.at >= from)
    }

    fn described(&self) -> String {
        let parts = [
            self.service_tier.clone(),
            self.above.map(|tokens| format!("above {tokens}")),
            self.search_size.as_ref().map(|size| format!("{size} context")),
            self.off_peak.as_ref().map(OffPeak::to_string),
            self.from.map(|from| format!("from {from}")),
        ];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        if parts.is_empty() { String::new() } else { format!(" ({})", parts.join(", ")) }
    }
}
