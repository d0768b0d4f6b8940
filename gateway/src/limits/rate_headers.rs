//! The `x-ratelimit-*` headers, as OpenAI sends them.

use http::{HeaderMap, HeaderName, HeaderValue};
use tacho_core::quota::{Labels, RateStatus};
use tacho_store::Caller;

use super::Limiter;

struct Names {
    limit: HeaderName,
    remaining: HeaderName,
    /// The time until the rate's allowance is full again.
    reset: HeaderName,
}

const REQUESTS: Names = Names {
    limit: HeaderName::from_static("x-ratelimit-limit-requests"),
    remaining: HeaderName::from_static("x-ratelimit-remaining-requests"),
    reset: HeaderName::from_static("x-ratelimit-reset-requests"),
};

const TOKENS: Names = Names {
    limit: HeaderName::from_static("x-ratelimit-limit-tokens"),
    remaining: HeaderName::from_static("x-ratelimit-remaining-tokens"),
    reset: HeaderName::from_static("x-ratelimit-reset-tokens"),
};

pub fn rate_header_names() -> impl Iterator<Item = HeaderName> {
    [REQUESTS, TOKENS].into_iter().flat_map(|names| [names.limit, names.remaining, names.reset])
}

impl Limiter {
    /// For each kind of rate, describes whichever of the request's scopes has the least left.
    pub fn add_rate_headers(&self, caller: &Caller, labels: &Labels<'_>, headers: &mut HeaderMap) {
        let limits = caller.limits(labels);
        if limits.is_unlimited() {
            return;
        }
        let Some(limiter) = self.limiters.get(&caller.tenant.name) else { return };
        let rates = limiter.quota_state.lock().tightest_rates(&limits);
        add(headers, REQUESTS, rates.requests);
        add(headers, TOKENS, rates.tokens);
    }
}

fn add(headers: &mut HeaderMap, names: Names, rate: Option<RateStatus>) {
    let Some(rate) = rate else { return };
    headers.insert(names.limit, rate.limit.into());
    headers.insert(names.remaining, rate.remaining.into());
    if let Ok(reset) = HeaderValue::try_from(format!("{}s", rate.reset.as_millis() as f64 / 1000.0))
    {
        headers.insert(names.reset, reset);
    }
}
