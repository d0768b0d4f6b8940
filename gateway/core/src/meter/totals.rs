//! Sums of receipts and adjustments.

use std::ops::{Index, IndexMut};

use strum::{EnumCount, VariantArray};

use super::receipt::{Outcome, Receipt, TokenSource};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Measure {
    Requests,
    OkRequests,
    UnpricedRequests,
    InputTokens,
    CachedInputTokens,
    CacheWriteTokens,
    /// Input of which the engine did not say how much was cached.
    CachedUnknownTokens,
    OutputTokens,
    ReasoningTokens,
    EstimatedInputTokens,
    EstimatedOutputTokens,
    /// Neither input nor output.
    AdjustedTokens,
    /// The cost, in billionths, with the adjusted cost.
    Cost,
    AdjustedCost,
    /// Requests with usage that no rate covered, and the part of `Cost` that the nearest rates gave that usage.
    UnpricedUsageRequests,
    UnpricedUsageCost,
    /// The costs that providers reported, in billionths of a dollar.
    ProviderCost,
}

/// Wide enough that no ledger can overflow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals(pub [i128; Measure::COUNT]);

impl Totals {
    pub fn of(receipt: &Receipt) -> Totals {
        let tokens = receipt.tokens;
        let is_estimated = tokens.source == Some(TokenSource::Estimated);
        let count = |tokens: Option<u64>| i128::from(tokens.unwrap_or(0));
        let unpriced_lines = receipt.lines.iter().filter(|line| line.unpriced);
        Totals::from_fn(|measure| match measure {
            Measure::Requests => 1,
            Measure::OkRequests => (receipt.outcome == Outcome::Ok).into(),
            Measure::UnpricedRequests => receipt.price.is_none().into(),
            Measure::InputTokens => count(tokens.input),
            Measure::CachedInputTokens => count(tokens.cached_input),
            Measure::CacheWriteTokens => count(tokens.cache_write),
            Measure::CachedUnknownTokens => {
                count(tokens.input.filter(|_| tokens.cached_input.is_none()))
            }
            Measure::OutputTokens => count(tokens.output),
            Measure::ReasoningTokens => count(tokens.reasoning),
            Measure::EstimatedInputTokens => {
                count(tokens.input.filter(|_| is_estimated || receipt.counted_input().is_none()))
            }
            Measure::EstimatedOutputTokens => count(tokens.output.filter(|_| is_estimated)),
            Measure::Cost => receipt.cost.unwrap_or_default().billionths().into(),
            Measure::AdjustedTokens | Measure::AdjustedCost => 0,
            Measure::UnpricedUsageRequests => unpriced_lines.clone().next().is_some().into(),
            Measure::UnpricedUsageCost => {
                unpriced_lines.clone().map(|line| i128::from(line.cost.billionths())).sum()
            }
            Measure::ProviderCost => receipt.provider_cost.unwrap_or_default().billionths().into(),
        })
    }

    pub fn adjusting(tokens: i64, billionths: i64) -> Totals {
        Totals::from_fn(|measure| match measure {
            Measure::AdjustedTokens => tokens.into(),
            Measure::Cost | Measure::AdjustedCost => billionths.into(),
            _ => 0,
        })
    }

    pub fn add(&mut self, more: &Totals) {
        for (sum, more) in self.0.iter_mut().zip(&more.0) {
            *sum += more;
        }
    }

    pub fn negated(self) -> Totals {
        Totals(self.0.map(|sum| -sum))
    }

    /// What a budget of tokens counts.
    pub fn tokens(&self) -> i128 {
        self[Measure::InputTokens] + self[Measure::OutputTokens] + self[Measure::AdjustedTokens]
    }

    /// `None` where there is nothing but requests that had no price.
    pub fn cost(&self) -> Option<i128> {
        let requests = self[Measure::Requests];
        let cost = self[Measure::Cost];
        (requests == 0 || self[Measure::UnpricedRequests] < requests || cost != 0).then_some(cost)
    }

    fn from_fn(value: impl Fn(Measure) -> i128) -> Totals {
        Totals(std::array::from_fn(|position| value(Measure::VARIANTS[position])))
    }
}

impl Index<Measure> for Totals {
    type Output = i128;

    fn index(&self, measure: Measure) -> &i128 {
        &self.0[measure as usize]
    }
}

impl IndexMut<Measure> for Totals {
    fn index_mut(&mut self, measure: Measure) -> &mut i128 {
        &mut self.0[measure as usize]
    }
}
