//! A model's `slo`.

use serde::Deserialize;
use tacho_core::explain::slo::Slo;

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SloEntry {
    ttft_ms: Option<f64>,
    itl_ms: Option<f64>,
    target: Option<f64>,
}

impl SloEntry {
    pub fn checked(self) -> Result<Slo, String> {
        Slo::new(self.ttft_ms, self.itl_ms, self.target).map_err(|why| format!("in `slo`, {why}"))
    }
}
