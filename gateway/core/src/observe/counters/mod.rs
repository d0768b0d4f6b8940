//! An engine's `/metrics`, and what follows from reading it again and again.

mod exposition;
mod figures;
mod output_history;
mod process;
mod trend;

pub use self::figures::Figures;
pub use self::output_history::{OutputCheck, OutputHistory};
pub use self::process::ProcessFacts;
pub use self::trend::{Comparison, Trend, TrendPoint};

#[cfg(test)]
mod tests;
