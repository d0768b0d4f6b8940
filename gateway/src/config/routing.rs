//! `[routing]`.

use std::time::Duration;

use serde::Deserialize;
use tacho_core::routing::Policy;

use super::units;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Routing {
    pub policy: Policy,
    /// The most retries for each model that a request is tried on.
    pub retries: u8,
    #[serde(deserialize_with = "share")]
    pub retry_budget: f64,
    #[serde(deserialize_with = "units::duration")]
    pub retry_wait: Duration,
    #[serde(deserialize_with = "units::duration")]
    pub check_interval: Duration,
    /// Zero stands for never.
    pub eject_after: u32,
    #[serde(deserialize_with = "units::duration")]
    pub eject_for: Duration,
}

impl Default for Routing {
    fn default() -> Self {
        Routing {
            policy: Policy::default(),
            retries: 2,
            retry_budget: 0.2,
            retry_wait: Duration::from_secs(5),
            check_interval: Duration::from_secs(5),
            eject_after: 5,
            eject_for: Duration::from_secs(10),
        }
    }
}

fn share<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Some(f64::deserialize(deserializer)?)
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or_else(|| serde::de::Error::custom("expected a share from 0 to 1, such as 0.2"))
}
