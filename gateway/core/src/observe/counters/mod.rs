//! An engine's `/metrics`, and what follows from reading it again and again.

mod exposition;
mod figures;
mod trend;

pub use self::figures::Figures;
pub use self::trend::{Comparison, Trend, TrendPoint};

#[cfg(test)]
mod tests;
