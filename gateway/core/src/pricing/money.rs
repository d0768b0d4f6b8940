//! Money in whole billionths.

use std::fmt;
use std::str::FromStr;

use rust_decimal::prelude::ToPrimitive;
use rust_decimal::{Decimal, RoundingStrategy};
use schemars::{Schema, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::schema;

const PLACES: usize = 9;
/// Nine billion, which is about what 64 bits hold.
pub(super) const MOST: i64 = 9_000_000_000_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(i64);

/// An amount that may be written with a minus sign.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signed(pub Money);

/// A sum of amounts, in billionths, which may be more than any one amount can be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum(pub i128);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "expected an amount such as 0.25: not negative, up to 9 billion, with at most nine decimal places"
)]
pub struct NotMoney;

impl Money {
    pub const fn from_billionths(billionths: i64) -> Money {
        Money(billionths)
    }

    pub fn billionths(self) -> i64 {
        self.0
    }

    /// For metrics, which have no exact numbers.
    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1e9
    }

    /// What so many milliseconds cost, if this is the cost of an hour.
    pub fn per_hour_for(self, ms: f64) -> Money {
        let ms = Decimal::from_f64_retain(ms).unwrap_or_default();
        Money::nearest(self.as_decimal().saturating_mul(ms) / Decimal::from(3_600_000))
    }

    /// To the nearest billionth that a float can tell, for amounts that are inferred.
    pub fn times(self, factor: f64) -> Money {
        Money(((self.0 as f64 * factor).round() as i64).clamp(-MOST, MOST))
    }

    /// The nearest billionth, or the most that can be kept.
    pub fn nearest(amount: Decimal) -> Money {
        Money::rounded(amount, RoundingStrategy::MidpointAwayFromZero)
    }

    pub(super) fn at_least(amount: Decimal) -> Money {
        Money::rounded(amount, RoundingStrategy::AwayFromZero)
    }

    fn rounded(amount: Decimal, strategy: RoundingStrategy) -> Money {
        let billionths =
            amount.saturating_mul(1_000_000_000.into()).round_dp_with_strategy(0, strategy);
        Money(billionths.to_i64().unwrap_or(MOST).min(MOST))
    }

    pub(super) fn as_decimal(self) -> Decimal {
        Decimal::new(self.0, PLACES as u32)
    }

    /// With two to nine decimal places. Every receipt has four amounts, and `write!` is slow.
    fn written_into(self, text: &mut [u8; 24]) -> &str {
        let point = text.len() - 1 - PLACES;
        let mut rest = self.0.unsigned_abs();
        let mut start = text.len();
        while rest > 0 || start >= point {
            start -= 1;
            (text[start], rest) =
                if start == point { (b'.', rest) } else { (b'0' + (rest % 10) as u8, rest / 10) };
        }
        if self.0 < 0 {
            start -= 1;
            text[start] = b'-';
        }
        let last = text.iter().rposition(|&digit| digit != b'0').unwrap_or(0).max(point + 2);
        std::str::from_utf8(&text[start..=last]).unwrap_or_default()
    }
}

impl FromStr for Money {
    type Err = NotMoney;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
        let is_number =
            |digits: &str| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        let significant = fraction.trim_end_matches('0');
        if !is_number(whole) || !is_number(fraction) || significant.len() > PLACES {
            return Err(NotMoney);
        }
        let billionths = format!("{whole}{significant:0<PLACES$}").parse().ok();
        billionths.filter(|amount| *amount <= MOST).map(Money).ok_or(NotMoney)
    }
}

impl fmt::Display for Money {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.written_into(&mut Default::default()))
    }
}

impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.written_into(&mut Default::default()))
    }
}

impl fmt::Display for Sum {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.0.unsigned_abs();
        let one = 10_u128.pow(PLACES as u32);
        let sign = if self.0 < 0 { "-" } else { "" };
        let fraction = Money((size % one) as i64).to_string();
        write!(formatter, "{sign}{}{}", size / one, fraction.trim_start_matches('0'))
    }
}

impl Serialize for Sum {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Sum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
        format!("{whole}{fraction:0<PLACES$.PLACES$}").parse().map(Sum).map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MoneyVisitor { may_be_negative: false })
    }
}

impl<'de> Deserialize<'de> for Signed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MoneyVisitor { may_be_negative: true }).map(Signed)
    }
}

schema!(Money, |generator| if generator.contract().is_serialize() {
    json_schema!({"type": "string", "pattern": r"^-?[0-9]+\.[0-9]{2,9}$"})
} else {
    written_schema("", 0.0)
});

schema!(Sum, |generator| generator.subschema_for::<Money>());

schema!(Signed, |_| written_schema("-?", -9e9));

fn written_schema(sign: &str, least: f64) -> Schema {
    json_schema!({"anyOf": [
        {"type": "string", "pattern": format!(r"^{sign}0*([0-8]?[0-9]{{1,9}}(\.[0-9]{{1,9}}0*)?|90{{9}}(\.0+)?)$")},
        {"type": "number", "minimum": least, "maximum": 9e9, "multipleOf": 1e-9},
    ]})
}

struct MoneyVisitor {
    may_be_negative: bool,
}

impl de::Visitor<'_> for MoneyVisitor {
    type Value = Money;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an amount such as 0.25 or \"0.25\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Money, E> {
        let (sign, size) = match text.strip_prefix('-') {
            Some(size) if self.may_be_negative => (-1, size),
            _ => (1, text),
        };
        size.parse().map(|Money(size)| Money(sign * size)).map_err(|error| {
            if self.may_be_negative {
                E::custom(
                    "expected an amount such as -0.25, of up to 9 billion and nine decimal places",
                )
            } else {
                E::custom(error)
            }
        })
    }

    /// Rust prints the shortest digits that give the same float, which are the ones that were typed.
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Money, E> {
        // Adding zero makes a negative zero plain.
        self.visit_str(&(number + 0.0).to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Money, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Money, E> {
        self.visit_str(&number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_keep_two_to_nine_places() {
        for (written, shown) in [
            ("0.1", "0.10"),
            ("25", "25.00"),
            ("0.000000001", "0.000000001"),
            ("1.2300000000", "1.23"),
        ] {
            assert_eq!(written.parse::<Money>().unwrap().to_string(), shown);
        }
        assert_eq!(Money(i64::MIN).to_string(), "-9223372036.854775808");
        assert_eq!([Money(0), Money(-5)].map(|money| money.to_string()), ["0.00", "-0.000000005"]);
        for wrong in
            ["", "-1", "+1", "1.", ".5", "1e3", "0.0000000001", "10000000000", "NaN", "1,5"]
        {
            assert_eq!(wrong.parse::<Money>(), Err(NotMoney), "{wrong}");
        }
    }

    #[test]
    fn a_sum_reads_back_as_it_was_written() {
        for billionths in [0, 5, -5, 1_500_000_000, -i128::from(MOST) * 1_000] {
            let written = serde_json::to_string(&Sum(billionths)).unwrap();
            assert_eq!(serde_json::from_str::<Sum>(&written).unwrap(), Sum(billionths));
        }
    }
}
