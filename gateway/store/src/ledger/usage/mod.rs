//! Totals of receipts and adjustments, for any stretch of time.
//!
//! They are added up in the transaction that stores each receipt, at several levels of detail and
//! over several spans of time. A question is answered from the least detail and the longest spans
//! that give it exactly, so its cost follows the size of its answer more than the number of receipts.

mod backfill;
mod cover;
mod group;
mod rename;
mod report;
mod rollups;
mod scope;

pub(super) use self::backfill::Backfill;
pub use self::group::{Dimension, Group, Position};
pub(super) use self::rename::EndUserRows;
pub use self::report::{PageSize, Report, ReportError, Row, UsageQuery};
pub(super) use self::report::{answer, total};
pub(super) use self::rollups::{add, is_at_limit};
pub use self::scope::Scope;
pub(super) use self::scope::{Entry, Sums};

#[cfg(test)]
mod tests;
