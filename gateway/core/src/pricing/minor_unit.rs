//! Rounding to the smallest amount that a currency can pay, such as a cent.

use std::cmp::Reverse;

use super::Sum;

/// The currencies of ISO 4217 that do not have two decimal places.
const NO_PLACES: [&str; 17] = [
    "BIF", "CLP", "DJF", "GNF", "ISK", "JPY", "KMF", "KRW", "PYG", "RWF", "UGX", "UYI", "VND",
    "VUV", "XAF", "XOF", "XPF",
];
const THREE_PLACES: [&str; 7] = ["BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"];
const FOUR_PLACES: [&str; 2] = ["CLF", "UYW"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MinorUnit {
    places: u32,
}

impl MinorUnit {
    pub fn of(currency: &str) -> MinorUnit {
        let places = match currency {
            code if NO_PLACES.contains(&code) => 0,
            code if THREE_PLACES.contains(&code) => 3,
            code if FOUR_PLACES.contains(&code) => 4,
            _ => 2,
        };
        MinorUnit { places }
    }

    /// Rounds each amount up or down so that they add up to their rounded sum. Those with the largest
    /// remainders go up. Half a unit rounds away from zero, so a credit undoes a charge of the same size.
    pub fn apportion(self, amounts: &[Sum]) -> Vec<Sum> {
        let step = self.billionths();
        let exact: i128 = amounts.iter().map(|amount| amount.0).sum();
        let total = (exact.abs() + step / 2) / step * exact.signum();
        let mut units: Vec<i128> = amounts.iter().map(|amount| amount.0.div_euclid(step)).collect();
        let missing = total - units.iter().sum::<i128>();
        let mut by_remainder: Vec<usize> = (0..amounts.len()).collect();
        by_remainder.sort_by_key(|&position| Reverse(amounts[position].0.rem_euclid(step)));
        for position in by_remainder.into_iter().take(missing as usize) {
            units[position] += 1;
        }
        units.into_iter().map(|units| Sum(units * step)).collect()
    }

    /// A rounded amount, with as many decimal places as the currency has.
    pub fn format(self, amount: Sum) -> String {
        let sign = if amount.0 < 0 { "-" } else { "" };
        let units = amount.0.abs() / self.billionths();
        let one = 10_i128.pow(self.places);
        match self.places as usize {
            0 => format!("{sign}{units}"),
            places => format!("{sign}{}.{:0places$}", units / one, units % one),
        }
    }

    fn billionths(self) -> i128 {
        10_i128.pow(9 - self.places)
    }
}
