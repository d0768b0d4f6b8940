//! Sums of receipts' lines, and a group's totals divided among its units.

use std::fmt;
use std::str::FromStr;

use super::receipt::Receipt;
use super::totals::{Measure, Totals};
use crate::pricing::{Quantity, Unit};

/// Each unit has a quantity, a cost, and the part of that cost which no rate covered.
const SUMS_PER_UNIT: usize = 3;

/// The units that every receipt has a count of, whether or not it has lines. Each comes before the one that includes it.
const COUNTED_UNITS: [(Unit, Measure); 4] = [
    (Unit::CachedInput, Measure::CachedInputTokens),
    (Unit::CacheWrite, Measure::CacheWriteTokens),
    (Unit::Input, Measure::InputTokens),
    (Unit::Output, Measure::OutputTokens),
];

/// The sums of each unit in turn, in the order of the table of units. Those that it lacks at the end are zero.
///
/// It is stored as the numbers with commas between, so that a new unit needs no new column.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnitTotals(Vec<i128>);

/// One unit's part of a group's totals.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnitShare {
    /// `None` for what belongs to no unit: adjustments, and requests that used nothing.
    pub unit: Option<Unit>,
    pub quantity: Quantity,
    pub totals: Totals,
}

impl UnitTotals {
    pub fn of(receipt: &Receipt) -> UnitTotals {
        let mut sums = Vec::new();
        for line in &receipt.lines {
            let Ok(unit) = line.unit.parse::<Unit>() else { continue };
            let first = unit as usize * SUMS_PER_UNIT;
            sums.resize(sums.len().max(first + SUMS_PER_UNIT), 0);
            let cost = i128::from(line.cost.billionths());
            sums[first] += line.quantity.0;
            sums[first + 1] += cost;
            sums[first + 2] += if line.unpriced { cost } else { 0 };
        }
        UnitTotals(sums)
    }

    pub fn add(&mut self, more: &UnitTotals) {
        self.0.resize(self.0.len().max(more.0.len()), 0);
        for (sum, more) in self.0.iter_mut().zip(&more.0) {
            *sum = sum.saturating_add(*more);
        }
    }

    pub fn negated(self) -> UnitTotals {
        UnitTotals(self.0.into_iter().map(|sum| -sum).collect())
    }

    /// Divides the totals of the receipts that these are the lines of, so that the shares add up to them.
    ///
    /// The tokens of models that have no price are in no line, and go to the plain units. What is counted by the
    /// request, and not by the unit, goes to the first share.
    pub fn divide(&self, whole: Totals) -> Vec<UnitShare> {
        let sum = |unit: Unit, offset| {
            self.0.get(unit as usize * SUMS_PER_UNIT + offset).copied().unwrap_or(0)
        };
        let mut quantities: Vec<i128> = Unit::all().map(|unit| sum(unit, 0)).collect();
        for (counted, measure) in COUNTED_UNITS {
            let in_lines: i128 = Unit::all()
                .filter(|unit| unit.is_within(counted))
                .map(|unit| quantities[unit as usize])
                .sum();
            quantities[counted as usize] += Quantity::whole(whole[measure]).0 - in_lines;
        }

        let mut rest = whole;
        let mut shares = Vec::new();
        for unit in Unit::all() {
            let quantity = Quantity(quantities[unit as usize]);
            let mut totals = Totals::default();
            for (_, measure) in
                COUNTED_UNITS.into_iter().filter(|(counted, _)| unit.is_within(*counted))
            {
                totals[measure] = quantity.0 / Quantity::whole(1).0;
            }
            totals[Measure::Cost] = sum(unit, 1);
            totals[Measure::UnpricedUsageCost] = sum(unit, 2);
            if quantity != Quantity::ZERO || totals != Totals::default() {
                rest.add(&totals.negated());
                shares.push(UnitShare { unit: Some(unit), quantity, totals });
            }
        }

        let mut of_no_unit = Totals::default();
        for measure in [Measure::Cost, Measure::AdjustedCost, Measure::AdjustedTokens] {
            of_no_unit[measure] = std::mem::take(&mut rest[measure]);
        }
        if of_no_unit != Totals::default() || shares.is_empty() {
            shares.push(UnitShare { unit: None, quantity: Quantity::ZERO, totals: of_no_unit });
        }
        shares[0].totals.add(&rest);
        shares
    }
}

impl fmt::Display for UnitTotals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, sum) in self.0.iter().enumerate() {
            write!(formatter, "{}{sum}", if position == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}

impl FromStr for UnitTotals {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<UnitTotals, Self::Err> {
        text.split_terminator(',').map(str::parse).collect::<Result<_, _>>().map(UnitTotals)
    }
}
