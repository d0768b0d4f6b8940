//! One tenant's quota state, and the loading of its spend from the ledger.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::quota::calendar::Windows;
use tacho_core::quota::{
    Denial, InputExcess, Now, Purpose, QuotaRequest, QuotaState, Scope, Spend, UsualUse,
};
use tacho_store::ledger::Ledger;
use tacho_store::{StoreError, Tenant, wall_clock};
use tokio::sync::Semaphore;

use super::waiters::Waiters;
use crate::clock;
use crate::load_queue::LoadQueue;

/// The capacity of a tenant's admission queue. A request takes one unit, or more in proportion to its body.
pub(super) const WAITING_UNITS: u32 = 4_096;

/// A waiting request asks again this often, since a new day or a new limit wakes nobody.
pub(super) const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How many requests whose input cannot be estimated, such as files, a full token rate lets start together.
const OPEN_ENDED_AT_ONCE: u64 = 4;

/// The ledger stores no receipts while it is read.
const SCOPES_LOADED_AT_ONCE: usize = 256;

pub(super) enum NotAdmitted {
    /// A limit stands in the way.
    Denied(Denial),
    /// The limits could not be checked, or the gateway admits nothing now.
    Failed(ApiError),
}

pub(super) struct TenantLimiter {
    pub quota_state: Mutex<QuotaState>,
    pub usual_use: Mutex<UsualUse>,
    /// By the name of a model.
    pub input_excess: Mutex<HashMap<Arc<str>, InputExcess>>,
    pub waiters: Waiters,
    pub admission_queue: Semaphore,
    pub loads: LoadQueue,
}

impl TenantLimiter {
    pub fn new() -> Arc<TenantLimiter> {
        Arc::new(TenantLimiter {
            quota_state: Mutex::default(),
            usual_use: Mutex::default(),
            input_excess: Mutex::default(),
            waiters: Waiters::default(),
            admission_queue: Semaphore::new(WAITING_UNITS as usize),
            loads: LoadQueue::default(),
        })
    }

    /// Sets what a request takes from a token rate, by what the tenant's requests have lately used.
    pub fn expect_tokens(&self, request: &mut QuotaRequest, tokens_per_minute: Option<u64>) {
        let Some(rate) = tokens_per_minute else { return };
        let usual = *self.usual_use.lock();
        let unknown_input = if request.is_open_ended {
            request.max_input.min(rate / OPEN_ENDED_AT_ONCE)
        } else {
            0
        };
        let extra_input = usual.extra_input().max(unknown_input);
        request.refundable_tokens = extra_input + usual.output(rate);
        if request.purpose == Purpose::Billed {
            let input = (request.estimated_input + extra_input).min(request.max_input);
            request.expected_tokens =
                input + usual.output(rate).min(request.cap) * request.generations;
        }
    }

    /// Calls `ask` with the quota state, loading from the ledger any spend that it lacks and then calling it again.
    pub async fn with_loaded_quota<T>(
        self: &Arc<Self>,
        ledger: &Arc<Ledger>,
        tenant: &Tenant,
        ask: impl Fn(&mut QuotaState, Now) -> Result<T, NotAdmitted>,
    ) -> Result<T, NotAdmitted> {
        let mut turn = None;
        loop {
            let answer = {
                let mut quota_state = self.quota_state.lock();
                quota_state.sync_to_revision(ledger.revision());
                ask(&mut quota_state, now())
            };
            let Err(NotAdmitted::Denied(Denial::Unloaded(unloaded))) = answer else {
                return answer;
            };
            let Some(turn) = &turn else {
                turn = Some(self.loads.wait_for_turn(&unloaded).await);
                continue;
            };
            let limiter = self.clone();
            let load = move |windows: Windows, spent: Vec<(Scope, [Spend; 4])>| {
                let mut quota_state = limiter.quota_state.lock();
                for (scope, sums) in spent {
                    quota_state.load(&scope, windows.clone(), sums);
                }
            };
            let scopes = turn.batch(unloaded.clone(), SCOPES_LOADED_AT_ONCE);
            let zone = tenant.settings.timezone.clone();
            let has_last_known = |scope| self.quota_state.lock().use_last_known(scope);
            match ledger.read_spend(tenant.name.clone(), scopes, zone, load).await {
                Err(StoreError::Unreachable(_)) if unloaded.iter().all(has_last_known) => {}
                other => other.map_err(ApiError::from)?,
            }
        }
    }
}

pub(super) fn now() -> Now {
    Now { wall: wall_clock::now(), tick: clock::now() }
}

impl From<Denial> for NotAdmitted {
    fn from(denial: Denial) -> Self {
        NotAdmitted::Denied(denial)
    }
}

impl From<ApiError> for NotAdmitted {
    fn from(error: ApiError) -> Self {
        NotAdmitted::Failed(error)
    }
}

impl From<NotAdmitted> for ApiError {
    fn from(refusal: NotAdmitted) -> Self {
        match refusal {
            NotAdmitted::Denied(denial) => denial_error(denial),
            NotAdmitted::Failed(error) => error,
        }
    }
}

fn denial_error(denial: Denial) -> ApiError {
    let limited = |message, wait| ApiError {
        retry_after: Some(wait),
        ..ApiError::new(Code::RateLimitExceeded, message)
    };
    match denial {
        Denial::Rate { message, retry_after } => limited(message, retry_after),
        Denial::Held(_, message) => limited(message, RECHECK_INTERVAL),
        Denial::Spent(message, budget) => {
            ApiError { budget: Some(budget), ..ApiError::new(Code::InsufficientQuota, message) }
        }
        Denial::Unpriced(message) => ApiError::new(Code::ModelNotPriced, message),
        Denial::Unloaded(_) => ApiError::new(Code::InternalError, "The budget could not be read."),
    }
}
