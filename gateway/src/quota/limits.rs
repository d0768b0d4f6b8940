//! Limits as an operator writes them.

use serde::{Deserialize, Serialize};

use super::Spend;
use super::calendar::Period;
use crate::meter::money::Money;

/// The largest integer that every JSON reader keeps exactly.
const MAX_COUNT: u64 = (1 << 53) - 1;
const MAX_BUDGETS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<Positive>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<Positive>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<Positive>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "a_few")]
    pub budgets: Vec<Budget>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Positive(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "WrittenBudget")]
pub struct Budget {
    #[serde(flatten)]
    pub amount: Amount,
    pub per: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub count_cached: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub enforce: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Amount {
    Tokens(u64),
    Cost(Money),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenBudget {
    tokens: Option<u64>,
    cost: Option<Money>,
    per: Period,
    count_cached: Option<bool>,
    enforce: Option<bool>,
}

impl Limits {
    pub fn is_none(&self) -> bool {
        *self == Limits::default()
    }

    pub(super) fn enforced(&self) -> impl Iterator<Item = &Budget> {
        self.budgets.iter().filter(|budget| budget.enforce)
    }
}

impl Budget {
    /// In tokens or in billionths, as are the results of [`Budget::measure`].
    pub(super) fn limit(&self) -> u128 {
        match self.amount {
            Amount::Tokens(tokens) => tokens.into(),
            Amount::Cost(cost) => cost.billionths().unsigned_abs().into(),
        }
    }

    pub(super) fn measure(&self, spend: Spend) -> u128 {
        u128::from(match self.amount {
            Amount::Tokens(_) if self.count_cached => spend.tokens,
            Amount::Tokens(_) => spend.tokens.saturating_sub(spend.cached),
            Amount::Cost(_) => spend.cost,
        })
    }

    /// A measure as this budget writes it: a number of tokens, or a decimal string.
    pub(super) fn written(&self, measure: u128) -> serde_json::Value {
        let measure = i64::try_from(measure).unwrap_or(i64::MAX);
        match self.amount {
            Amount::Tokens(_) => measure.into(),
            Amount::Cost(_) => Money::from_billionths(measure).to_string().into(),
        }
    }
}

impl TryFrom<u64> for Positive {
    type Error = &'static str;

    fn try_from(count: u64) -> Result<Self, Self::Error> {
        (1..=MAX_COUNT)
            .contains(&count)
            .then_some(Positive(count))
            .ok_or("expected an integer from 1 to 2^53 - 1")
    }
}

impl TryFrom<WrittenBudget> for Budget {
    type Error = &'static str;

    fn try_from(written: WrittenBudget) -> Result<Self, Self::Error> {
        let amount = match (written.tokens, written.cost, written.count_cached) {
            (Some(tokens @ ..=MAX_COUNT), None, _) => Amount::Tokens(tokens),
            (Some(_), None, _) => return Err("`tokens` may be at most 2^53 - 1"),
            (None, Some(_), Some(false)) => {
                return Err("`count_cached` is for budgets of `tokens`");
            }
            (None, Some(cost), _) => Amount::Cost(cost),
            _ => return Err("a budget has either `tokens` or `cost`"),
        };
        let (count_cached, enforce) =
            (written.count_cached.unwrap_or(true), written.enforce.unwrap_or(true));
        Ok(Budget { amount, per: written.per, count_cached, enforce })
    }
}

fn is_default(setting: &bool) -> bool {
    *setting
}

fn a_few<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Budget>, D::Error> {
    Some(Option::<Vec<Budget>>::deserialize(deserializer)?.unwrap_or_default())
        .filter(|budgets| budgets.len() <= MAX_BUDGETS)
        .ok_or_else(|| serde::de::Error::custom(format!("expected at most {MAX_BUDGETS} budgets")))
}
