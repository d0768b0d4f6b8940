//! Limits as an operator writes them.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Serialize};

use super::calendar::Period;
use super::{Labels, Part, Spend};
use crate::api::dialect::without_default_tag;
use crate::pricing::Money;
use crate::schema;
use crate::wire::strict::{MAX_COUNT, Object, Whole};

const MAX_BUDGETS: usize = 16;
/// The most models, and the most tags, that one owner can have limits for.
const MAX_NAMED: usize = 100;
const MAX_NAME_LENGTH: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<Positive>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<Positive>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<Positive>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "bounded_budgets")]
    #[schemars(with = "Option<Vec<Budget>>", length(max = MAX_BUDGETS))]
    pub budgets: Vec<Budget>,
    /// What each end user has for themselves. Requests that name none count together as one.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "for_each_end_user")]
    #[schemars(with = "Option<PlainLimits>")]
    pub per_end_user: Option<Box<Limits>>,
    /// By the name of the model that is asked for.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "by_name")]
    #[schemars(schema_with = "by_model_schema")]
    pub per_model: BTreeMap<String, Limits>,
    /// By `NAME=VALUE`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "by_tag")]
    #[schemars(schema_with = "by_tag_schema")]
    pub per_tag: BTreeMap<String, Limits>,
}

/// The limits of one end user, model or tag, which have no parts of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Object<Limits>")]
pub struct PlainLimits(pub Limits);

pub type Positive = Whole<1, MAX_COUNT>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Object<WrittenBudget>")]
pub struct Budget {
    #[serde(flatten)]
    pub amount: Amount,
    pub per: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub count_cached: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub enforce: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warn_at: Option<Fraction>,
}

/// A part of a budget, in millionths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Fraction(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Amount {
    Tokens(u64),
    Cost(Money),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenBudget {
    tokens: Option<Whole<0, MAX_COUNT>>,
    cost: Option<Money>,
    per: Period,
    count_cached: Option<bool>,
    enforce: Option<bool>,
    warn_at: Option<Fraction>,
}

impl Limits {
    pub fn is_none(&self) -> bool {
        *self == Limits::default()
    }

    /// Its rates and its concurrency, with those of its budgets that are `kept`.
    pub fn with_budgets(&self, kept: impl Fn(&Budget) -> bool) -> Limits {
        let Limits { requests_per_minute, tokens_per_minute, concurrency, .. } = *self;
        let budgets = self.budgets.iter().copied().filter(kept).collect();
        Limits { requests_per_minute, tokens_per_minute, concurrency, budgets, ..Limits::default() }
    }

    pub fn of_part(&self, part: Part<'_>) -> Option<&Limits> {
        match part {
            Part::EndUser(_) => self.per_end_user.as_deref(),
            Part::Model(model) => {
                let name = without_default_tag(model);
                let with_default_tag = || {
                    self.per_model.iter().find(|(listed, _)| without_default_tag(listed) == name)
                };
                self.per_model.get(name).or_else(|| Some(with_default_tag()?.1))
            }
            Part::Tag(pair) => self.per_tag.get(pair),
        }
    }

    /// The parts that a request is in, and that may have limits here. An end user may have some elsewhere.
    pub fn parts_for<'a>(&'a self, labels: &Labels<'a>) -> impl Iterator<Item = Part<'a>> {
        let tags =
            self.per_tag.keys().filter(|pair| labels.has_tag(pair)).map(|pair| Part::Tag(pair));
        labels
            .end_user
            .map(Part::EndUser)
            .into_iter()
            .chain(labels.model.map(Part::Model))
            .chain(tags)
    }

    /// The models and tags that have limits.
    pub fn named_parts(&self) -> impl Iterator<Item = Part<'_>> {
        let models = self.per_model.keys().map(|name| Part::Model(name));
        models.chain(self.per_tag.keys().map(|pair| Part::Tag(pair)))
    }

    pub fn has_budgets(&self) -> bool {
        !self.budgets.is_empty()
    }

    pub fn has_cost_budget(&self) -> bool {
        self.enforced().any(|budget| matches!(budget.amount, Amount::Cost(_)))
    }

    pub fn enforced(&self) -> impl Iterator<Item = &Budget> {
        self.budgets.iter().filter(|budget| budget.enforce)
    }
}

impl Budget {
    /// The limit in tokens or in billionths, as are the results of [`Budget::measure`].
    pub fn limit(&self) -> u128 {
        match self.amount {
            Amount::Tokens(tokens) => tokens.into(),
            Amount::Cost(cost) => cost.billionths().unsigned_abs().into(),
        }
    }

    /// Adjustments may take a sum below zero, but they do not raise the limit.
    pub(super) fn measure(&self, spend: Spend) -> u128 {
        let sum = match self.amount {
            Amount::Tokens(_) if self.count_cached => spend.tokens,
            Amount::Tokens(_) => spend.tokens - spend.cached,
            Amount::Cost(_) => spend.cost,
        };
        sum.try_into().unwrap_or(0)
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

impl Fraction {
    pub const DEFAULT: Fraction = Fraction(800_000);
    pub(super) const WHOLE: Fraction = Fraction(1_000_000);

    pub(super) fn is_reached(self, spent: u128, limit: u128) -> bool {
        spent > 0 && spent * u128::from(Fraction::WHOLE.0) >= limit * u128::from(self.0)
    }
}

impl TryFrom<f64> for Fraction {
    type Error = &'static str;

    fn try_from(share: f64) -> Result<Self, Self::Error> {
        (0.001..=1.0)
            .contains(&share)
            .then(|| Fraction((share * f64::from(Fraction::WHOLE.0)).round() as u32))
            .ok_or("expected a share from 0.001 to 1, such as 0.8")
    }
}

impl From<Fraction> for f64 {
    fn from(share: Fraction) -> f64 {
        f64::from(share.0) / f64::from(Fraction::WHOLE.0)
    }
}

schema!(Fraction, |_| json_schema!({"type": "number", "minimum": 0.001, "maximum": 1}));

schema!(Budget, |generator| {
    let flag = json_schema!({"type": ["boolean", "null"]});
    let nothing = json_schema!({"type": "null"});
    let tokens = generator.subschema_for::<Whole<0, MAX_COUNT>>();
    let cost = generator.subschema_for::<Money>();
    let per = generator.subschema_for::<Period>();
    let warn_at = generator.subschema_for::<Option<Fraction>>();
    // What is sent back may have more beside it, such as what is spent.
    let is_open = generator.contract().is_serialize();
    let of = |unit, tokens, cost, count_cached| {
        json_schema!({
            "type": "object", "required": [unit, "per"], "additionalProperties": is_open,
            "properties": {
                "tokens": tokens, "cost": cost, "per": per,
                "count_cached": count_cached, "enforce": flag, "warn_at": warn_at,
            },
        })
    };
    let counts_all = json_schema!({"enum": [true, null]});
    json_schema!({"anyOf": [of("tokens", &tokens, &nothing, &flag), of("cost", &nothing, &cost, &counts_all)]})
});

impl TryFrom<Object<WrittenBudget>> for Budget {
    type Error = &'static str;

    fn try_from(Object(written): Object<WrittenBudget>) -> Result<Self, Self::Error> {
        let amount = match (written.tokens, written.cost, written.count_cached) {
            (Some(tokens), None, _) => Amount::Tokens(tokens.size()),
            (None, Some(_), Some(false)) => {
                return Err("`count_cached` is for budgets of `tokens`");
            }
            (None, Some(cost), _) => Amount::Cost(cost),
            _ => return Err("a budget has either `tokens` or `cost`"),
        };
        let count_cached = written.count_cached.unwrap_or(true);
        let enforce = written.enforce.unwrap_or(true);
        Ok(Budget { amount, per: written.per, count_cached, enforce, warn_at: written.warn_at })
    }
}

impl TryFrom<Object<Limits>> for PlainLimits {
    type Error = &'static str;

    fn try_from(Object(limits): Object<Limits>) -> Result<Self, Self::Error> {
        let is_plain = limits.per_end_user.is_none() && limits.named_parts().next().is_none();
        is_plain
            .then_some(PlainLimits(limits))
            .ok_or("these limits cannot have `per_end_user`, `per_model` or `per_tag` of their own")
    }
}

schema!(PlainLimits, |generator| {
    let positive = generator.subschema_for::<Option<Positive>>();
    let budgets = json_schema!({"type": ["array", "null"], "items": generator.subschema_for::<Budget>(), "maxItems": MAX_BUDGETS});
    json_schema!({
        "type": "object", "additionalProperties": false,
        "properties": {"requests_per_minute": positive, "tokens_per_minute": positive, "concurrency": positive, "budgets": budgets},
    })
});

fn by_model_schema(generator: &mut SchemaGenerator) -> Schema {
    by_name_schema(generator, json_schema!({"maxLength": MAX_NAME_LENGTH}))
}

fn by_tag_schema(generator: &mut SchemaGenerator) -> Schema {
    by_name_schema(generator, json_schema!({"maxLength": MAX_NAME_LENGTH, "pattern": "="}))
}

fn by_name_schema(generator: &mut SchemaGenerator, names: Schema) -> Schema {
    json_schema!({
        "type": ["object", "null"], "maxProperties": MAX_NAMED, "propertyNames": names,
        "additionalProperties": generator.subschema_for::<PlainLimits>(),
    })
}

fn for_each_end_user<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Box<Limits>>, D::Error> {
    Ok(Option::<PlainLimits>::deserialize(deserializer)?.map(|limits| Box::new(limits.0)))
}

fn by_name<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, Limits>, D::Error> {
    let named =
        Option::<BTreeMap<String, PlainLimits>>::deserialize(deserializer)?.unwrap_or_default();
    if named.len() > MAX_NAMED || named.keys().any(|name| name.chars().count() > MAX_NAME_LENGTH) {
        return Err(D::Error::custom(format!(
            "expected at most {MAX_NAMED} names, of up to {} characters",
            MAX_NAME_LENGTH
        )));
    }
    Ok(named.into_iter().map(|(name, limits)| (name.trim().to_owned(), limits.0)).collect())
}

/// A request's tags are trimmed, so these are too.
fn by_tag<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, Limits>, D::Error> {
    let trimmed = |(pair, limits): (String, Limits)| {
        let (name, value) = pair
            .split_once('=')
            .ok_or_else(|| D::Error::custom("expected tags such as \"team=search\""))?;
        Ok((format!("{}={}", name.trim(), value.trim()), limits))
    };
    by_name(deserializer)?.into_iter().map(trimmed).collect()
}

fn is_default(setting: &bool) -> bool {
    *setting
}

fn bounded_budgets<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Budget>, D::Error> {
    Some(Option::<Vec<Budget>>::deserialize(deserializer)?.unwrap_or_default())
        .filter(|budgets| budgets.len() <= MAX_BUDGETS)
        .ok_or_else(|| serde::de::Error::custom(format!("expected at most {MAX_BUDGETS} budgets")))
}
