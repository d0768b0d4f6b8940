//! A model's service level objective, and whether a request met it.

use std::collections::HashMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

use crate::api::endpoint::Route;
use crate::api::error::Code;
use crate::meter::receipt::{Outcome, Receipt};

/// By the configured name of each model that has one.
pub type Objectives = HashMap<Arc<str>, Slo>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Slo {
    pub ttft_ms: Option<f64>,
    /// The most for a request's mean.
    pub itl_ms: Option<f64>,
    /// The share of requests that must meet both.
    pub target: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Met,
    Slow,
    Failed,
    Abandoned,
    Refused,
}

impl Slo {
    pub const DEFAULT_TARGET: f64 = 0.95;

    pub fn new(
        ttft_ms: Option<f64>,
        itl_ms: Option<f64>,
        target: Option<f64>,
    ) -> Result<Slo, &'static str> {
        let target = target.unwrap_or(Slo::DEFAULT_TARGET);
        if ttft_ms.is_none() && itl_ms.is_none() {
            Err("give `ttft_ms`, `itl_ms` or both")
        } else if !ttft_ms.into_iter().chain(itl_ms).all(|ms| ms > 0.0 && ms.is_finite()) {
            Err("`ttft_ms` and `itl_ms` must be numbers of milliseconds above zero")
        } else if !(target > 0.0 && target <= 1.0) {
            Err("`target` must be a share above 0 and up to 1, such as 0.95")
        } else {
            Ok(Slo { ttft_ms, itl_ms, target })
        }
    }

    pub fn is_met_by(&self, ttft_ms: f64, itl_ms: f64) -> bool {
        self.ttft_ms.is_none_or(|most| ttft_ms <= most)
            && self.itl_ms.is_none_or(|most| itl_ms <= most)
    }

    /// `None` for a request that says nothing of the service: the client's own mistake, or one that was not timed and
    /// whose whole time does not settle it.
    pub fn judge(&self, receipt: &Receipt) -> Option<Verdict> {
        let code = receipt.error.as_ref().map(|error| &*error.code);
        match receipt.outcome {
            _ if code.is_some_and(is_no_fault_of_the_service) => None,
            _ if receipt.route == Route::Tokenize.path() => None,
            _ if code == Some(Code::QueueFull.as_str()) => Some(Verdict::Refused),
            Outcome::Cancelled => Some(Verdict::Abandoned),
            Outcome::Failed | Outcome::Rejected | Outcome::Interrupted => Some(Verdict::Failed),
            Outcome::Ok => self.judge_times(receipt),
        }
    }

    /// A wait for the tenant's own budget is not the service's, and is left out.
    fn judge_times(&self, receipt: &Receipt) -> Option<Verdict> {
        let latency = receipt.latency;
        let budget_wait_ms = latency.budget_wait_ms.unwrap_or(0.0);
        let total_ms = latency.total_ms? - budget_wait_ms;
        let intervals = receipt.tokens.output.unwrap_or(0).saturating_sub(1);
        let (ttft_ms, itl_ms) = if intervals == 0 {
            (
                Some(receipt.until_first_output_ms().map_or(total_ms, |ms| ms - budget_wait_ms)),
                Some(0.0),
            )
        } else {
            (
                receipt.until_first_output_ms().map(|ms| ms - budget_wait_ms),
                latency.itl_ms.mean.or(receipt.engine.itl_ms),
            )
        };
        let longest_itl_ms = (total_ms - ttft_ms.unwrap_or(0.0)) / intervals as f64;
        if self.is_met_by(ttft_ms.unwrap_or(total_ms), itl_ms.unwrap_or(longest_itl_ms)) {
            return Some(Verdict::Met);
        }
        let allowed_ms =
            self.ttft_ms.zip(self.itl_ms).map(|(ttft, itl)| ttft + itl * intervals as f64);
        let is_surely_slow = !self.is_met_by(ttft_ms.unwrap_or(0.0), itl_ms.unwrap_or(0.0))
            || allowed_ms.is_some_and(|allowed| total_ms > allowed);
        is_surely_slow.then_some(Verdict::Slow)
    }
}

impl Verdict {
    /// Whether a refusal with this code is for lack of capacity, and not the caller's own limit or mistake.
    pub fn is_refusal_for_load(code: Code) -> bool {
        matches!(code, Code::QueueFull | Code::Overloaded)
    }
}

pub(super) fn is_no_fault_of_the_service(code: &str) -> bool {
    [Code::UpstreamRefused, Code::ContextLengthExceeded, Code::ModelNotFound]
        .iter()
        .any(|known| known.as_str() == code)
}
