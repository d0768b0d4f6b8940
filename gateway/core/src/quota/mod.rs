//! Rates, concurrency and budgets: whether a request may run, and what it holds meanwhile.
//!
//! Nothing here touches a socket or a clock. One [`QuotaState`] covers a tenant and its keys, so a request
//! is checked against both and entered in both in one step.

mod account;
mod bucket;
pub mod calendar;
mod forecast;
mod holds;
pub mod limits;
mod quota_status;
mod request;
mod view;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::account::Account;
pub use self::account::{MAX_CLOCK_SKEW, Spend};
pub use self::bucket::{RateStatus, Rates};
use self::calendar::{Windows, Zone};
pub use self::forecast::{InputExcess, TemplateBound, UsualUse};
use self::holds::Hold;
use self::limits::{Fraction, Limits};
pub use self::quota_status::{Passed, QuotaStatus};
pub use self::request::{Purpose, QuotaRequest, WaitersAhead};
pub use self::view::{Counted, RateUse, View};
use crate::meter::id::RequestId;
use crate::meter::time::Timestamp;

#[derive(Default)]
pub struct QuotaState {
    tenant: Account,
    keys: HashMap<Arc<str>, Account>,
    /// The tenant (`None`) and the keys whose budgets may newly have passed a share.
    pub to_review: HashSet<Option<Arc<str>>>,
    revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Owner {
    Tenant,
    Key,
}

/// The limits that apply to a request. They are handed in each time, so a change applies at once.
#[derive(Clone, Copy)]
pub struct EffectiveLimits<'a> {
    pub tenant: &'a Limits,
    pub key: &'a Limits,
    pub key_id: &'a Arc<str>,
    pub zone: &'a Zone,
}

/// The limits of a tenant alone, or of one key alone.
#[derive(Clone, Copy)]
pub struct OwnLimits<'a> {
    pub limits: &'a Limits,
    /// `None` for the tenant.
    pub key_id: Option<&'a Arc<str>>,
    pub zone: &'a Zone,
}

/// Budgets follow the calendar. Rates follow a clock that is never set back.
#[derive(Clone, Copy)]
pub struct Now {
    pub wall: Timestamp,
    pub tick: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// What each generation is held to. `None` where no budget is enforced.
    pub cap: Option<u64>,
    /// The request's start, unless a new day began while it waited.
    pub counted_at: Timestamp,
}

/// What one running request holds, as one process tells it to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HoldRecord {
    pub id: RequestId,
    pub key_id: Arc<str>,
    pub counted_at: Timestamp,
    pub amount: Spend,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Denial {
    /// What this owner has spent must be read from the ledger first.
    Unloaded(Owner),
    Rate {
        message: String,
        retry_after: Duration,
    },
    /// Only other requests are in the way, under this owner's limits, so it may wait for them.
    Held(Owner, String),
    Spent(String),
    Unpriced(Owner),
}

impl EffectiveLimits<'_> {
    pub fn is_unlimited(&self) -> bool {
        self.tenant.is_none() && self.key.is_none()
    }

    pub fn has_budgets(&self) -> bool {
        self.tenant.has_budgets() || self.key.has_budgets()
    }

    /// The lower of the two token rates, if there is one.
    pub fn tokens_per_minute(&self) -> Option<u64> {
        let rates = self.tenant.tokens_per_minute.into_iter().chain(self.key.tokens_per_minute);
        rates.map(|rate| rate.size()).min()
    }

    pub fn enforces_a_budget(&self) -> bool {
        self.tenant.enforced().chain(self.key.enforced()).next().is_some()
    }
}

impl OwnLimits<'_> {
    fn owner(&self) -> Owner {
        if self.key_id.is_some() { Owner::Key } else { Owner::Tenant }
    }
}

impl QuotaState {
    /// Enters a request, or says why not and changes nothing. But a fallback that is told to wait gives up its
    /// hold, or two could wait for each other.
    pub fn admit(
        &mut self,
        effective: EffectiveLimits<'_>,
        request: &QuotaRequest,
        now: Now,
    ) -> Result<Grant, Denial> {
        let mut accounts = self.advanced_to(effective, now)?;
        let mut cap = None;
        for (owner, limits, account) in &accounts {
            for budget in limits.enforced() {
                let allowed = account.allowed_cap(*owner, budget, request)?;
                cap = Some(allowed.min(cap.unwrap_or(request.cap)));
            }
        }
        let is_new = request.purpose != Purpose::Fallback;
        for (owner, limits, account) in &mut accounts {
            if is_new {
                account.check_rates(*owner, limits, request)?;
            } else {
                account.holds.set_to_nothing(request.id);
            }
        }
        for (owner, limits, account) in &accounts {
            account.check_room(*owner, limits, request, cap.unwrap_or(0))?;
        }

        // A day that is over has no counter any more, so a request that waited past its end counts in the next.
        let counted_at = accounts
            .iter()
            .filter_map(|(_, _, account)| account.day_start())
            .fold(request.started_at, Ord::max);
        let amount = request.hold_for_cap(cap);
        let expected_tokens = request.expected_tokens;
        for (_, _, account) in &mut accounts {
            account.holds.insert(request.id, Hold { counted_at, amount, expected_tokens });
            if is_new {
                account.take_from_rates(expected_tokens);
            }
        }
        Ok(Grant { cap, counted_at })
    }

    /// Frees what a request holds and charges what it used. It need not have been admitted here.
    pub fn settle(&mut self, id: RequestId, key_id: &Arc<str>, counted_at: Timestamp, used: Spend) {
        for account in [Some(&mut self.tenant), self.keys.get_mut(key_id)].into_iter().flatten() {
            account.close(id, used);
        }
        if used != Spend::default() {
            self.charge(Some(key_id), counted_at, used);
        }
    }

    pub fn hold_records(&self) -> impl Iterator<Item = HoldRecord> {
        self.keys.iter().flat_map(|(key_id, account)| {
            account.holds.iter().map(|(&id, &Hold { counted_at, amount, .. })| HoldRecord {
                id,
                key_id: key_id.clone(),
                counted_at,
                amount,
            })
        })
    }

    /// Enters a request that was admitted elsewhere. Rates are not touched.
    pub fn adopt(&mut self, hold_record: &HoldRecord) {
        self.hold(hold_record, 0);
    }

    fn hold(
        &mut self,
        &HoldRecord { id, ref key_id, counted_at, amount }: &HoldRecord,
        expected_tokens: u64,
    ) {
        for owner in [None, Some(key_id)] {
            self.account(owner).holds.insert(id, Hold { counted_at, amount, expected_tokens });
        }
    }

    /// Counts against the budgets of the tenant and of the key, if there is one. Rates are not touched.
    pub fn charge(&mut self, key_id: Option<&Arc<str>>, counted_at: Timestamp, used: Spend) {
        let key = key_id.and_then(|id| Some((Some(id), self.keys.get_mut(id)?)));
        for (id, account) in [Some((None, &mut self.tenant)), key].into_iter().flatten() {
            if account.has_counters() {
                account.charge(counted_at, used);
                self.to_review.insert(id.cloned());
            }
        }
    }

    /// Takes what the ledger says the tenant, or a key, has spent in each of `windows`.
    pub fn load(&mut self, key_id: Option<&Arc<str>>, windows: Windows, spent: [Spend; 4]) {
        self.account(key_id).load(windows, spent);
        // A stop may have come between a charge and its review.
        self.to_review.insert(key_id.cloned());
    }

    /// What was loaded from an earlier edition of the ledger must be loaded again. Holds and rates stay.
    pub fn sync_to_revision(&mut self, revision: u64) {
        if self.revision < revision {
            self.revision = revision;
            for account in self.keys.values_mut().chain([&mut self.tenant]) {
                account.is_outdated = true;
            }
        }
    }

    /// Goes on with counters that cannot be loaded again, and tells whether there are any.
    pub fn use_last_known(&mut self, key_id: Option<&Arc<str>>) -> bool {
        let account = self.account(key_id);
        account.is_outdated = false;
        account.has_counters()
    }

    pub fn quota_status(
        &mut self,
        effective: OwnLimits<'_>,
        now: Now,
    ) -> Result<QuotaStatus, Denial> {
        Ok(QuotaStatus::of(self.own_account(effective, now)?, effective.limits))
    }

    /// Each budget that has reached its share, and again each that is spent.
    pub fn passed(
        &mut self,
        effective: OwnLimits<'_>,
        share: Fraction,
        now: Now,
    ) -> Result<Vec<Passed>, Denial> {
        Ok(Passed::all(
            self.own_account(effective, now)?,
            effective.owner(),
            effective.limits,
            share,
        ))
    }

    /// Of the tenant's and the key's, the request rate and the token rate that have the least left.
    pub fn tightest_rates(&self, key_id: &str) -> Rates {
        let accounts = || [Some(&self.tenant), self.keys.get(key_id)].into_iter().flatten();
        let tightest = |kind: fn(Rates) -> Option<RateStatus>| {
            accounts().map(Account::rates).filter_map(kind).min_by_key(|rate| rate.remaining)
        };
        Rates { requests: tightest(|rates| rates.requests), tokens: tightest(|rates| rates.tokens) }
    }

    /// Drops the accounts of keys that have nothing running, and either cannot be used again or have nothing to
    /// remember. It returns those keys.
    pub fn forget_idle_keys(
        &mut self,
        now: Instant,
        is_gone: impl Fn(&str) -> bool,
    ) -> Vec<Arc<str>> {
        let idle = self.keys.extract_if(|key_id, account| {
            account.holds.count() == 0 && (account.is_as_new(now) || is_gone(key_id))
        });
        let idle = idle.map(|(key_id, _)| key_id).collect();
        self.keys.shrink_to_fit();
        idle
    }

    pub fn has_holds(&self) -> bool {
        self.tenant.holds.count() > 0
    }

    fn account(&mut self, key_id: Option<&Arc<str>>) -> &mut Account {
        key_id.map_or(&mut self.tenant, |id| self.keys.entry(id.clone()).or_default())
    }

    fn own_account(&mut self, effective: OwnLimits<'_>, now: Now) -> Result<&Account, Denial> {
        let account = self.account(effective.key_id);
        let is_loaded = account.advance(effective.limits, effective.zone, now);
        is_loaded.then_some(&*account).ok_or(Denial::Unloaded(effective.owner()))
    }

    fn advanced_to<'a>(
        &mut self,
        effective: EffectiveLimits<'a>,
        now: Now,
    ) -> Result<[(Owner, &'a Limits, &mut Account); 2], Denial> {
        let key = self.keys.entry(effective.key_id.clone()).or_default();
        let mut accounts =
            [(Owner::Tenant, effective.tenant, &mut self.tenant), (Owner::Key, effective.key, key)];
        for (owner, limits, account) in &mut accounts {
            if !account.advance(limits, effective.zone, now) {
                return Err(Denial::Unloaded(*owner));
            }
        }
        Ok(accounts)
    }
}

#[cfg(test)]
mod tests;
