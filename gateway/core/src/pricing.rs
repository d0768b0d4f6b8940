//! Money in whole billionths, and what tokens cost.

use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::schema;

const PLACES: usize = 9;
/// Nine billion, which is about what 64 bits hold.
const MOST: i64 = 9_000_000_000_000_000_000;
const TOKENS_PER_PRICE: i128 = 1_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(i64);

/// An amount that may be written with a minus sign.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signed(pub Money);

/// A sum of amounts, in billionths, which may be more than any one amount can be.
pub struct Sum(pub i128);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "expected an amount such as 0.25: not negative, up to 9 billion, with at most nine decimal places"
)]
pub struct NotMoney;

/// Per million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Price {
    pub input: Money,
    pub cached_input: Money,
    /// Left out where it is the price of any other input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_write: Option<Money>,
    pub output: Money,
}

/// Token counts to be priced. `input` includes the other two kinds of input.
#[derive(Clone, Copy, Debug, Default)]
pub struct Billable {
    pub input: u64,
    pub cached_input: u64,
    pub cache_write: u64,
    pub output: u64,
}

impl Price {
    pub fn is_free(&self) -> bool {
        let all = [self.input, self.cached_input, self.output].into_iter().chain(self.cache_write);
        all.max() == Some(Money(0))
    }

    /// Exact, then rounded once to the nearest billionth.
    pub fn cost(&self, tokens: Billable) -> Money {
        let lines = [
            (tokens.input.saturating_sub(tokens.cached_input + tokens.cache_write), self.input),
            (tokens.cached_input, self.cached_input),
            (tokens.cache_write, self.cache_write.unwrap_or(self.input)),
            (tokens.output, self.output),
        ];
        let exact: i128 =
            lines.into_iter().map(|(count, price)| i128::from(count) * i128::from(price.0)).sum();
        Money(((exact + TOKENS_PER_PRICE / 2) / TOKENS_PER_PRICE).min(MOST.into()) as i64)
    }
}

impl Money {
    pub const fn from_billionths(billionths: i64) -> Money {
        Money(billionths)
    }

    pub fn billionths(self) -> i64 {
        self.0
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

    fn price(input: &str, cached_input: &str, output: &str) -> Price {
        let money = |text: &str| text.parse().unwrap();
        Price {
            input: money(input),
            cached_input: money(cached_input),
            cache_write: None,
            output: money(output),
        }
    }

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
    fn each_kind_of_token_has_its_own_price() {
        let mut price = price("0.10", "0.01", "0.40");
        let tokens = Billable { input: 37, cached_input: 36, cache_write: 0, output: 8 };
        assert_eq!(price.cost(tokens).to_string(), "0.00000366");

        let tokens = Billable { input: 1_000, cached_input: 900, cache_write: 90, output: 0 };
        assert_eq!(price.cost(tokens).to_string(), "0.000019");
        price.cache_write = "1".parse().ok();
        assert_eq!(price.cost(tokens).to_string(), "0.0001");
    }

    #[test]
    fn a_cost_is_rounded_once_and_cannot_overflow() {
        let tokens = Billable { input: 1, output: 1, ..Billable::default() };
        assert_eq!(price("0.0003", "0", "0.0003").cost(tokens).billionths(), 1);
        let tokens = Billable { output: u64::from(u32::MAX) * 1024, ..Billable::default() };
        assert_eq!(price("0", "0", "9000000000").cost(tokens).to_string(), "9000000000.00");
    }
}
