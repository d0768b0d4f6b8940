//! Infers why requests were slow or costly, from times, counts and digests. No prompt is kept for it.
//!
//! Cache misses and stalls are worked out while a request runs, and go into its receipt. Costs and capacity are worked
//! out from receipts when a report is asked for, and so cover all the replicas of a cluster.

pub mod cache;
pub mod capacity;
mod comparison;
pub mod costs;
mod prompt;
pub mod sentences;
pub mod slo;
mod stall_meter;
mod sweep;
pub mod timeline;
mod turns;

pub use self::comparison::Comparison;
pub use self::prompt::{DigestKey, Prompt, TurnKeys};
pub use self::stall_meter::{PrefillCounts, StallMeter};
pub use self::sweep::{LOOK_BACK, MIN_SAMPLES};
pub use self::turns::{MAX_CANDIDATES, Turn, TurnTable};

#[cfg(test)]
mod tests;
