//! The price of a unit, as an exact decimal.

use std::fmt;
use std::str::FromStr;

use rust_decimal::Decimal;
use schemars::json_schema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Money, Quantity, Unit};
use crate::schema;

const MAX_RATE: i64 = 9_000_000_000;

/// Tokens and characters are priced by the million, and other units singly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate(Decimal);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected an amount such as 0.25: not negative, and up to 9 billion")]
pub struct NotARate;

impl Rate {
    pub fn new(amount: Decimal) -> Result<Rate, NotARate> {
        let is_valid = (Decimal::ZERO..=MAX_RATE.into()).contains(&amount);
        is_valid.then(|| Rate(amount.normalize())).ok_or(NotARate)
    }

    pub(super) fn times(self, factor: Rate) -> Rate {
        Rate((self.0 * factor.0).min(MAX_RATE.into()).normalize())
    }

    pub(super) fn amount(self) -> Decimal {
        self.0
    }

    /// Not rounded.
    pub(crate) fn cost_of(self, quantity: Quantity, unit: Unit) -> Decimal {
        let share = Decimal::new(1, unit.row().per.ilog10());
        quantity.as_decimal().saturating_mul(self.0).saturating_mul(share)
    }
}

impl From<u16> for Rate {
    fn from(whole: u16) -> Rate {
        Rate(whole.into())
    }
}

impl From<Money> for Rate {
    fn from(amount: Money) -> Rate {
        Rate(amount.as_decimal().normalize())
    }
}

impl FromStr for Rate {
    type Err = NotARate;

    fn from_str(text: &str) -> Result<Rate, NotARate> {
        Decimal::from_str_exact(text).map_err(|_| NotARate).and_then(Rate::new)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.0.array_string().as_ref())
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RateVisitor)
    }
}

struct RateVisitor;

impl de::Visitor<'_> for RateVisitor {
    type Value = Rate;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an amount such as 0.25 or \"0.25\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Rate, E> {
        text.parse().map_err(E::custom)
    }

    /// Rust prints the shortest digits that give the same float, which are the ones that were typed.
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Rate, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Rate, E> {
        Rate::new(number.into()).map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Rate, E> {
        Rate::new(number.into()).map_err(E::custom)
    }
}

schema!(Rate, |_| json_schema!({"type": "string", "pattern": r"^[0-9]+(\.[0-9]+)?$"}));
