//! What usage costs: units, rate cards, the lines of a receipt, and the catalogue of public prices.

mod card;
pub mod catalog;
mod ceiling;
mod charge;
mod minor_unit;
mod money;
mod off_peak;
mod quantity;
mod rate;
mod unit;

pub use self::card::{Condition, PriceSource, RateCard, Rates, Rule, Terms};
pub use self::ceiling::{Ceiling, PaidOptions};
pub use self::charge::{Charge, Line, Price};
pub use self::minor_unit::MinorUnit;
pub use self::money::{Money, NotMoney, Signed, Sum};
pub use self::quantity::{Quantities, Quantity};
pub use self::rate::Rate;
pub use self::unit::Unit;

#[cfg(test)]
mod tests;
