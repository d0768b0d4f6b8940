//! Rollups of traffic and of envelopes: counts and latency histograms for any stretch of time.
//!
//! SQL cannot merge histograms, and replicas would wait for each other's rows. So these rollups are not written with
//! each receipt, as those of usage are. One process at a time follows the receipts by their numbers, and adds them in
//! batches. A report adds those that it has yet to reach.

mod follower;
mod progress;
mod refusals;
mod report;
mod rows;
mod spans;

pub(super) use self::follower::Follower;
pub use self::refusals::{CountedRefusal, RefusalCounts};
pub use self::report::{EnvelopeQuery, EnvelopeReport, Period, TrafficQuery, TrafficReport};
pub(super) use self::report::{envelopes, traffic};

#[cfg(test)]
mod tests;
