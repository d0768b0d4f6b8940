//! One tenant's quota state, and its reading from the ledger.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use tacho_core::meter::totals::Totals;
use tacho_core::quota::{Denial, Now, Owner, QuotaState, Spend};
use tacho_store::ledger::Ledger;
use tacho_store::{StoreError, Tenant};
use tokio::sync::{Notify, Semaphore};

/// A waiting request takes one, or as many as its body is a share of the tenant's room.
pub(super) const SEATS: u32 = 4_096;

pub(super) struct TenantLimiter {
    pub quota_state: Mutex<QuotaState>,
    pub released: Notify,
    pub seats: Semaphore,
    /// Lets a burst of first requests share one reading of the ledger.
    pub loading: tokio::sync::Mutex<()>,
    pub retrying: tokio::sync::Mutex<()>,
}

impl TenantLimiter {
    pub fn new() -> Arc<TenantLimiter> {
        let (quota_state, released, loading, retrying) = Default::default();
        Arc::new(TenantLimiter {
            quota_state,
            released,
            seats: Semaphore::new(SEATS as usize),
            loading,
            retrying,
        })
    }

    /// Asks the quota state, first reading from the ledger whatever it lacks.
    pub async fn consult<T>(
        self: &Arc<Self>,
        ledger: &Arc<Ledger>,
        tenant: &Tenant,
        key_id: Option<&Arc<str>>,
        ask: impl Fn(&mut QuotaState, Now) -> Result<T, Denial>,
    ) -> Result<Result<T, Denial>, StoreError> {
        let mut loading = None;
        loop {
            let answer = {
                let mut quota_state = self.quota_state.lock();
                quota_state.keep_to_edition(ledger.edition());
                ask(&mut quota_state, now())
            };
            let Err(Denial::Unloaded(owner)) = answer else { return Ok(answer) };
            if loading.is_none() {
                loading = Some(self.loading.lock().await);
                continue;
            }
            let (limiter, key_id) = (self.clone(), key_id.filter(|_| owner == Owner::Key).cloned());
            let owner = (tenant.name.clone(), key_id.clone());
            let load = move |windows, spent: [Totals; 4]| {
                limiter.quota_state.lock().load(key_id.as_ref(), windows, spent.map(Spend::from))
            };
            match ledger.read_spend(owner.clone(), tenant.settings.timezone.clone(), load).await {
                Err(StoreError::Unreachable(_))
                    if self.quota_state.lock().make_do(owner.1.as_ref()) => {}
                other => other?,
            }
        }
    }
}

pub(super) fn now() -> Now {
    Now { wall: SystemTime::now().into(), tick: Instant::now() }
}
