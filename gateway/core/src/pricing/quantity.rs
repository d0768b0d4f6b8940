//! How much of a unit was used.

use std::fmt;
use std::ops::{Index, IndexMut};

use rust_decimal::Decimal;
use schemars::json_schema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use strum::EnumCount;

use super::Unit;
use crate::schema;

/// In thousandths, since seconds come in fractions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity(pub i128);

/// A quantity for each unit, as providers count: that of `input` includes the cached tokens, and so on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quantities([Quantity; Unit::COUNT]);

impl Quantity {
    pub const ZERO: Quantity = Quantity(0);

    pub fn whole(count: impl Into<i128>) -> Quantity {
        Quantity(count.into() * 1_000)
    }

    /// To the nearest thousandth. The whole part is kept exactly.
    pub fn nearest(number: f64) -> Quantity {
        let fraction = (number.fract() * 1_000.0).round() as i128;
        Quantity((number.trunc() as i128).saturating_mul(1_000).saturating_add(fraction))
    }

    pub fn rounded_up(self) -> Quantity {
        Quantity::whole((self.0 + 999).div_euclid(1_000))
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1_000.0
    }

    pub(super) fn as_decimal(self) -> Decimal {
        Decimal::try_from_i128_with_scale(self.0, 3).unwrap_or(Decimal::MAX)
    }
}

impl Quantities {
    pub fn add(&mut self, more: &Quantities) {
        for unit in Unit::all() {
            self[unit].0 += more[unit].0;
        }
    }

    /// Takes out the usage of a part of the request, which is priced by itself. A part that claims more than
    /// the whole has is cut down to it.
    pub fn split_off(&mut self, part: &Quantities) -> Quantities {
        let mut taken = Quantities::default();
        for unit in Unit::all() {
            taken[unit] = part[unit].min(self[unit]);
            self[unit].0 -= taken[unit].0;
        }
        taken
    }

    /// Each unit's own quantity, with none counted twice. Where parts add up to more than their whole, those
    /// earlier in the table are served first. A unit that is not `kept_apart` stays in its whole.
    pub(super) fn disjoint(&self, kept_apart: impl Fn(Unit) -> bool) -> Quantities {
        let mut own = Quantities::default();
        for unit in Unit::all().filter(|&unit| self[unit] > Quantity::ZERO) {
            match unit.row().part_of {
                None => own[unit] = self[unit],
                Some(whole) if kept_apart(unit) => {
                    own[unit] = self[unit].min(own[whole]);
                    own[whole].0 -= own[unit].0;
                }
                Some(_) => {}
            }
        }
        own
    }
}

impl Index<Unit> for Quantities {
    type Output = Quantity;

    fn index(&self, unit: Unit) -> &Quantity {
        &self.0[unit as usize]
    }
}

impl IndexMut<Unit> for Quantities {
    fn index_mut(&mut self, unit: Unit) -> &mut Quantity {
        &mut self.0[unit as usize]
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_decimal().normalize().fmt(formatter)
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match i64::try_from(self.0) {
            Ok(thousandths) if thousandths % 1_000 == 0 => {
                serializer.serialize_i64(thousandths / 1_000)
            }
            _ => serializer.serialize_f64(self.as_f64()),
        }
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        f64::deserialize(deserializer).map(Quantity::nearest)
    }
}

schema!(Quantity, |_| json_schema!({"type": "number"}));
