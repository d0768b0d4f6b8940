//! What follows a failed attempt.

use std::time::Duration;

use super::Trigger;
use crate::api::error::Code;
use crate::api::fault::Cause;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_DOUBLINGS: u8 = 5;

/// How an attempt failed, before the client had any output.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub code: Code,
    pub trigger: Trigger,
    /// The upstream's `Retry-After`.
    pub retry_after: Option<Duration>,
}

/// Where the request stands on the model that it is trying.
#[derive(Clone, Copy, Debug)]
pub struct RetryState {
    pub retries: u8,
    pub max_retries: u8,
    /// Whether the upstream that failed is still in service.
    pub is_upstream_up: bool,
    pub has_other_targets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decision {
    pub next: Next,
    /// When the target that failed may be tried again. `None` if it may not.
    pub backoff: Option<Duration>,
    /// Whether the next attempt counts towards `max_retries`.
    pub is_retry: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Next {
    /// Another target of this model, or one whose backoff has ended.
    SameModel,
    /// The same, if the failed upstream's retry budget has room. Otherwise as [`Next::LeaveModel`].
    SameModelIfBudgetAllows,
    /// A fallback model if one applies, and otherwise the error.
    LeaveModel,
}

/// The kind of a failure, or `None` if going elsewhere would not help. `cause` is what the upstream reported.
pub fn trigger(code: Code, cause: Option<Cause>) -> Option<Trigger> {
    match (code, cause) {
        _ if code.is_lack_of_connection() => Some(Trigger::Unavailable),
        (Code::ModelNotLoaded, _) => Some(Trigger::Unavailable),
        (_, Some(Cause::RateLimit)) => Some(Trigger::RateLimited),
        // A larger context has room for the cap too.
        (Code::ContextLengthExceeded, _) | (_, Some(Cause::Overflow | Cause::NoRoomForCap)) => {
            Some(Trigger::ContextOverflow)
        }
        (
            Code::UpstreamError
            | Code::UpstreamAccountError
            | Code::UpstreamStreamCut
            | Code::UpstreamInvalidResponse,
            _,
        ) => Some(Trigger::Error),
        (Code::FirstTokenTimeout | Code::IdleTimeout, _) => Some(Trigger::Timeout),
        _ => None,
    }
}

/// `jitter` is a random number from 0 to 1.
pub fn decide(failure: Failure, state: RetryState, jitter: f64) -> Decision {
    // A refused key costs its upstream nothing and will be refused again, so leaving it is no retry.
    let is_retry = matches!(failure.trigger, Trigger::Error | Trigger::RateLimited)
        && failure.code != Code::UpstreamAccountError;
    // A request that timed out has had its time, and may be what stalls the engine.
    let next = if failure.trigger == Trigger::Timeout
        || (is_retry && state.retries >= state.max_retries)
    {
        Next::LeaveModel
    } else if is_retry && state.is_upstream_up && state.has_other_targets {
        Next::SameModelIfBudgetAllows
    } else {
        // Leaving an upstream that is out of service moves load and adds none. A retry after a backoff is paid
        // for when it is made.
        Next::SameModel
    };
    let doubled = FIRST_BACKOFF * (1 << state.retries.min(MAX_DOUBLINGS));
    let backoff = doubled.mul_f64(0.5 + jitter).max(failure.retry_after.unwrap_or_default());
    // An upstream whose reply cannot be read would only send another.
    let may_recover = is_retry && failure.code != Code::UpstreamInvalidResponse;
    Decision { next, backoff: may_recover.then_some(backoff), is_retry }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRESH: RetryState =
        RetryState { retries: 0, max_retries: 2, is_upstream_up: true, has_other_targets: true };

    fn failure(code: Code, cause: Option<Cause>) -> Failure {
        Failure { code, trigger: trigger(code, cause).unwrap(), retry_after: None }
    }

    #[test]
    fn each_kind_of_failure_has_its_sequel() {
        let soon = Some(Duration::from_millis(100));
        for (code, cause, next, backoff, is_retry) in [
            (Code::UpstreamError, Some(Cause::Engine), Next::SameModelIfBudgetAllows, soon, true),
            (
                Code::UpstreamRefused,
                Some(Cause::RateLimit),
                Next::SameModelIfBudgetAllows,
                soon,
                true,
            ),
            (Code::UpstreamStreamCut, None, Next::SameModelIfBudgetAllows, soon, true),
            (Code::UpstreamInvalidResponse, None, Next::SameModelIfBudgetAllows, None, true),
            (Code::UpstreamAccountError, Some(Cause::Account), Next::SameModel, None, false),
            (Code::UpstreamUnreachable, None, Next::SameModel, None, false),
            (Code::UpstreamRefused, Some(Cause::Overflow), Next::SameModel, None, false),
            (Code::FirstTokenTimeout, None, Next::LeaveModel, None, false),
        ] {
            assert_eq!(
                decide(failure(code, cause), FRESH, 0.5),
                Decision { next, backoff, is_retry },
                "{code:?}"
            );
        }
        for code in [
            Code::UpstreamRefused,
            Code::TotalTimeout,
            Code::ClientDisconnected,
            Code::InvalidTokenCount,
        ] {
            assert_eq!(trigger(code, None), None, "{code:?}");
        }
    }

    #[test]
    fn retries_are_limited_and_only_added_load_is_paid_for() {
        let next = |code, state| decide(failure(code, None), state, 0.5).next;
        let spent = RetryState { retries: 2, ..FRESH };
        assert_eq!(next(Code::UpstreamError, spent), Next::LeaveModel);
        assert_eq!(next(Code::UpstreamUnreachable, spent), Next::SameModel);
        assert_eq!(
            next(Code::UpstreamError, RetryState { is_upstream_up: false, ..FRESH }),
            Next::SameModel
        );
        assert_eq!(
            next(Code::UpstreamError, RetryState { has_other_targets: false, ..FRESH }),
            Next::SameModel
        );
    }

    #[test]
    fn the_backoff_doubles_to_a_limit_with_jitter_and_honours_retry_after() {
        let backoff_ms = |retries, jitter, retry_after| {
            let failure = Failure { retry_after, ..failure(Code::UpstreamError, None) };
            decide(failure, RetryState { retries, ..FRESH }, jitter).backoff.unwrap().as_millis()
        };
        assert_eq!(
            [0, 1, 5, 255].map(|retries| backoff_ms(retries, 0.5, None)),
            [100, 200, 3_200, 3_200]
        );
        assert_eq!([0.0, 1.0].map(|jitter| backoff_ms(0, jitter, None)), [50, 150]);
        assert_eq!(
            [10, 7_000].map(|ms| backoff_ms(0, 0.5, Some(Duration::from_millis(ms)))),
            [100, 7_000]
        );
    }
}
