//! What one request costs, line by line.

use std::borrow::Cow;
use std::sync::Arc;

use rust_decimal::Decimal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::card::AppliedRates;
use super::{Money, PriceSource, Quantities, Quantity, Rate, RateCard, Rates, Rule, Terms, Unit};

#[derive(Clone, Debug)]
pub struct Charge {
    pub source: PriceSource,
    pub price: Price,
    /// Their costs add up to `cost`.
    pub lines: Vec<Line>,
    pub cost: Money,
    /// `cost` before it is rounded.
    exact_cost: Decimal,
}

/// The rates of plain tokens that applied, per million.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Price {
    pub input: Money,
    pub cached_input: Money,
    /// Left out where it is the price of any other input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_write: Option<Money>,
    pub output: Money,
}

/// One unit's usage. No quantity is in two lines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Line {
    /// The unit's key in a price. Releases add more.
    pub unit: Cow<'static, str>,
    pub quantity: Quantity,
    /// Per million for tokens and characters, and otherwise for one. Null if there is no rate at all.
    pub rate: Option<Rate>,
    pub cost: Money,
    /// Whether no rate covers it, so that it is charged at the nearest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unpriced: bool,
    /// The model that did this part of the work, if it is not the one that served the reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<Arc<str>>,
}

impl Charge {
    pub fn new(card: &RateCard, usage: &Quantities, terms: &Terms<'_>) -> Charge {
        let rates = card.rates_under(terms, prompt_tokens(usage));
        let per_million = |unit| {
            rates.of(unit).map(|applied| Money::nearest(applied.rate.amount())).unwrap_or_default()
        };
        let price = Price {
            input: per_million(Unit::Input),
            cached_input: per_million(Unit::CachedInput),
            cache_write: card.has_rate_for(Unit::CacheWrite).then(|| per_million(Unit::CacheWrite)),
            output: per_million(Unit::Output),
        };
        let mut charge = Charge {
            source: card.source,
            price,
            lines: Vec::new(),
            cost: Money::default(),
            exact_cost: Decimal::ZERO,
        };
        charge.add_lines(&rates, usage);
        charge
    }

    /// Adds the lines of a part of the request that has a card of its own, and returns them.
    pub fn add(&mut self, card: &RateCard, usage: &Quantities, terms: &Terms<'_>) -> &mut [Line] {
        let first = self.lines.len();
        self.add_lines(&card.rates_under(terms, prompt_tokens(usage)), usage);
        &mut self.lines[first..]
    }

    /// The total is rounded once. Each line takes the step that it adds to the rounded total, so they add up.
    fn add_lines(&mut self, rates: &AppliedRates, usage: &Quantities) {
        let own = usage.disjoint(|unit| rates.of(unit).is_some());
        let used = Unit::all().filter(|&unit| own[unit] > Quantity::ZERO);
        // A model that is priced by the search or by the second reports its tokens too, and does not bill them.
        let bills_tokens = rates.of(Unit::Input).is_some()
            || !used.clone().any(|unit| !unit.is_token() && rates.of(unit).is_some());
        for unit in used.filter(|unit| bills_tokens || !unit.is_token()) {
            let applied = rates.of(unit);
            if let Some(applied) = applied {
                self.exact_cost =
                    self.exact_cost.saturating_add(applied.rate.cost_of(own[unit], unit));
            }
            let cost_before = std::mem::replace(&mut self.cost, Money::nearest(self.exact_cost));
            self.lines.push(Line {
                unit: Cow::Borrowed(unit.into()),
                quantity: own[unit],
                rate: applied.map(|applied| applied.rate),
                cost: Money::from_billionths(self.cost.billionths() - cost_before.billionths()),
                unpriced: applied.is_none_or(|applied| applied.is_nearest),
                model: None,
            });
        }
    }
}

impl From<Price> for RateCard {
    fn from(Price { input, cached_input, cache_write, output }: Price) -> RateCard {
        let given =
            [(Unit::Input, input), (Unit::CachedInput, cached_input), (Unit::Output, output)];
        let given = given.into_iter().chain(cache_write.map(|rate| (Unit::CacheWrite, rate)));
        let rates: Rates = given.map(|(unit, rate)| (unit, rate.into())).collect();
        RateCard::new(
            PriceSource::Config,
            vec![Rule { rates, ..Rule::default() }],
            Default::default(),
        )
    }
}

fn prompt_tokens(usage: &Quantities) -> u64 {
    u64::try_from(usage[Unit::Input].0 / 1_000).unwrap_or(u64::MAX)
}
