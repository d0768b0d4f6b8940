//! Totals of receipts and adjustments, for any stretch of time.
//!
//! They are added up in the transaction that stores each receipt, at several levels of detail and
//! over several spans of time. A question is answered from the least detail and the longest spans
//! that give it exactly, so its cost follows the size of its answer more than the number of receipts.

mod cover;
mod group;
mod report;
mod rollups;
mod scope;

pub use self::group::{Dimension, Group, Position};
pub use self::report::{Report, ReportError, Row, UsageQuery};
pub(super) use self::report::{answer, total};
pub(super) use self::rollups::{add, is_at_limit};
pub(super) use self::scope::Entry;
pub use self::scope::Scope;

#[cfg(test)]
mod tests;
