//! Rates, concurrency and budgets: whether a request may run, and what it holds meanwhile.
//!
//! Nothing here touches a socket or a clock. One [`QuotaState`] has an account for each [`Scope`] of a tenant, so a
//! request is checked against all that it is in, and entered in all of them, in one step.

mod account;
mod bucket;
pub mod calendar;
mod forecast;
mod holds;
pub mod limits;
mod quota_status;
mod request;
mod scope;
mod view;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use self::account::Account;
pub use self::account::{MAX_CLOCK_SKEW, Spend};
pub use self::bucket::{RateStatus, Rates};
use self::calendar::{Windows, Zone};
pub use self::forecast::{InputExcess, TemplateBound, UsualUse};
use self::holds::Hold;
use self::limits::{Budget, Fraction, Limits};
pub use self::quota_status::{BudgetStatus, Passed, QuotaStatus};
pub use self::request::{Purpose, QuotaRequest, WaitersAhead};
pub use self::scope::{Labels, Part, Scope};
pub use self::view::{Counted, RateUse, View};
use crate::api::error::RefusingBudget;
use crate::meter::id::RequestId;
use crate::meter::time::Timestamp;

/// An end user's account is dropped after this long, and read from the ledger when they come back.
const END_USER_IDLE_AFTER: Duration = Duration::from_secs(60);

/// Above this many accounts, an idle one is dropped at once, so that a flood of names takes little memory.
const MANY_ACCOUNTS: usize = 20_000;

#[derive(Default)]
pub struct QuotaState {
    /// They are boxed, so that the table stays small with very many end users.
    accounts: HashMap<Scope, Box<Account>>,
    /// Whether any account is of a part, which most tenants never have.
    has_parts: bool,
    running: HashMap<RequestId, HoldRecord>,
    /// The scopes whose budgets may newly have passed a share.
    pub to_review: HashSet<Scope>,
    revision: u64,
}

/// The limits that apply to a request. They are handed in each time, so a change applies at once.
#[derive(Clone)]
pub struct EffectiveLimits<'a> {
    pub key_id: &'a Arc<str>,
    /// The tenant, the key, and then those of their parts that have limits.
    pub scopes: SmallVec<[(Scope, Cow<'a, Limits>); 2]>,
    pub zone: &'a Zone,
}

/// The limits of one scope alone.
#[derive(Clone, Copy)]
pub struct OwnLimits<'a> {
    pub scope: &'a Scope,
    pub limits: &'a Limits,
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
    /// The scopes that it holds in, beside the tenant and the key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Scope>,
    pub counted_at: Timestamp,
    pub amount: Spend,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Denial {
    /// What these scopes have spent must be read from the ledger first.
    Unloaded(Vec<Scope>),
    Rate {
        message: String,
        retry_after: Duration,
    },
    /// Only other requests are in the way, under this scope's limits, so it may wait for them.
    Held(Scope, String),
    Spent(String, Box<RefusingBudget>),
    /// There is a cost budget, and the request has no price.
    Unpriced(String),
}

impl<'a> EffectiveLimits<'a> {
    pub fn new(
        tenant: &'a Limits,
        key_id: &'a Arc<str>,
        key: &'a Limits,
        zone: &'a Zone,
    ) -> EffectiveLimits<'a> {
        let scopes =
            [(Scope::tenant(), Cow::Borrowed(tenant)), (Scope::key(key_id), Cow::Borrowed(key))];
        EffectiveLimits { key_id, scopes: scopes.into(), zone }
    }

    pub fn all(&self) -> impl Iterator<Item = &Limits> {
        self.scopes.iter().map(|(_, limits)| &**limits)
    }

    pub fn is_unlimited(&self) -> bool {
        self.all().all(|limits| {
            let Limits { requests_per_minute, tokens_per_minute, concurrency, .. } = limits;
            requests_per_minute.or(*tokens_per_minute).or(*concurrency).is_none()
                && !limits.has_budgets()
        })
    }

    pub fn has_budgets(&self) -> bool {
        self.all().any(Limits::has_budgets)
    }

    /// The lowest of the token rates, if there is one.
    pub fn tokens_per_minute(&self) -> Option<u64> {
        self.all().filter_map(|limits| Some(limits.tokens_per_minute?.size())).min()
    }

    pub fn has_cost_budget(&self) -> bool {
        self.all().any(Limits::has_cost_budget)
    }

    pub fn enforces_a_budget(&self) -> bool {
        self.all().any(|limits| limits.enforced().next().is_some())
    }

    /// The same scopes, with only the budgets that are `kept`.
    pub fn with_budgets(&self, kept: impl Fn(&Budget) -> bool) -> EffectiveLimits<'a> {
        let scopes = self
            .scopes
            .iter()
            .map(|(scope, limits)| (scope.clone(), Cow::Owned(limits.with_budgets(&kept))));
        EffectiveLimits { key_id: self.key_id, scopes: scopes.collect(), zone: self.zone }
    }

    pub fn hold_record(&self, request: &QuotaRequest, grant: &Grant) -> HoldRecord {
        HoldRecord {
            id: request.id,
            key_id: self.key_id.clone(),
            parts: self.scopes[2..].iter().map(|(scope, _)| scope.clone()).collect(),
            counted_at: grant.counted_at,
            amount: request.hold_for_cap(grant.cap),
        }
    }
}

impl HoldRecord {
    pub fn scopes(&self) -> impl Iterator<Item = Scope> {
        [Scope::tenant(), Scope::key(&self.key_id)].into_iter().chain(self.parts.iter().cloned())
    }
}

impl QuotaState {
    /// Enters a request, or says why not and changes nothing. But a fallback that is told to wait gives up its
    /// hold, or two could wait for each other.
    pub fn admit(
        &mut self,
        effective: &EffectiveLimits<'_>,
        request: &QuotaRequest,
        now: Now,
    ) -> Result<Grant, Denial> {
        let mut unloaded = Vec::new();
        for (scope, limits) in &effective.scopes {
            if !self.account(scope).advance(limits, effective.zone, now) {
                unloaded.push(scope.clone());
            }
        }
        if !unloaded.is_empty() {
            return Err(Denial::Unloaded(unloaded));
        }
        let mut cap = None;
        // A day that is over has no counter any more, so a request that waited past its end counts in the next.
        let mut counted_at = request.started_at;
        for (scope, limits) in &effective.scopes {
            let account = &self.accounts[scope];
            counted_at = counted_at.max(account.day_start().unwrap_or_default());
            for budget in limits.enforced() {
                let allowed = account.allowed_cap(scope, budget, request)?;
                cap = Some(allowed.min(cap.unwrap_or(request.cap)));
            }
        }
        let is_new = request.purpose != Purpose::Fallback;
        if is_new {
            for (scope, limits) in &effective.scopes {
                self.accounts[scope].check_rates(scope, limits, request)?;
            }
        } else if let Some(held) = self.running.get(&request.id) {
            self.hold(
                HoldRecord { amount: Spend::default(), ..held.clone() },
                request.expected_tokens,
            );
        }
        for (position, (scope, limits)) in effective.scopes.iter().enumerate() {
            let is_behind = request.waiters_ahead.are_at(position);
            self.accounts[scope].check_room(scope, limits, request, cap.unwrap_or(0), is_behind)?;
        }

        let grant = Grant { cap, counted_at };
        self.hold(effective.hold_record(request, &grant), request.expected_tokens);
        for (scope, _) in effective.scopes.iter().filter(|_| is_new) {
            self.account(scope).take_from_rates(request.expected_tokens);
        }
        Ok(grant)
    }

    /// Frees what a request holds and charges what it used. It need not have been admitted here.
    pub fn settle(
        &mut self,
        id: RequestId,
        labels: &Labels<'_>,
        counted_at: Timestamp,
        used: Spend,
    ) {
        self.close(id, used);
        if used != Spend::default() {
            self.charge(labels, counted_at, used);
        }
    }

    /// Frees what a request holds, if it still does.
    pub fn release(&mut self, id: RequestId) {
        self.close(id, Spend::default());
    }

    fn close(&mut self, id: RequestId, used: Spend) {
        let Some(held) = self.running.remove(&id) else { return };
        for scope in held.scopes() {
            self.account(&scope).close(id, used);
        }
    }

    pub fn hold_records(&self) -> impl Iterator<Item = HoldRecord> {
        self.running.values().cloned()
    }

    /// Enters a request that was admitted elsewhere, in place of what it held before. `expected_tokens` is what it
    /// has taken from token rates, which are not touched.
    pub fn hold(&mut self, record: HoldRecord, expected_tokens: u64) {
        let HoldRecord { id, counted_at, amount, .. } = record;
        if let Some(former) = self.running.remove(&id) {
            for scope in &former.parts {
                self.account(scope).holds.remove(id);
            }
        }
        for scope in record.scopes() {
            self.account(&scope).holds.insert(id, Hold { counted_at, amount, expected_tokens });
        }
        self.running.insert(id, record);
    }

    /// Counts against the budgets of every scope that covers `labels`. Rates are not touched.
    pub fn charge(&mut self, labels: &Labels<'_>, counted_at: Timestamp, used: Spend) {
        let parts = if self.has_parts { labels.all_parts() } else { Vec::new() };
        for scope in labels.owners().chain(parts) {
            if let Some(account) =
                self.accounts.get_mut(&scope).filter(|account| account.has_counters())
            {
                account.charge(counted_at, used);
                self.to_review.insert(scope);
            }
        }
    }

    /// Takes what the ledger says a scope has spent in each of `windows`.
    pub fn load(&mut self, scope: &Scope, windows: Windows, spent: [Spend; 4]) {
        self.account(scope).load(windows, spent);
        // A stop may have come between a charge and its review.
        self.to_review.insert(scope.clone());
    }

    /// What was loaded from an earlier edition of the ledger must be loaded again. Holds and rates stay.
    pub fn sync_to_revision(&mut self, revision: u64) {
        if self.revision < revision {
            self.revision = revision;
            for account in self.accounts.values_mut() {
                account.is_outdated = true;
            }
        }
    }

    /// Goes on with counters that cannot be loaded again, and tells whether there are any.
    pub fn use_last_known(&mut self, scope: &Scope) -> bool {
        let account = self.account(scope);
        account.is_outdated = false;
        account.has_counters()
    }

    pub fn quota_status(&mut self, own: OwnLimits<'_>, now: Now) -> Result<QuotaStatus, Denial> {
        Ok(QuotaStatus::of(self.own_account(own, now)?, own.limits))
    }

    /// Each budget that has reached its share, and again each that is spent.
    pub fn passed(
        &mut self,
        own: OwnLimits<'_>,
        share: Fraction,
        now: Now,
    ) -> Result<Vec<Passed>, Denial> {
        Ok(Passed::all(self.own_account(own, now)?, own.scope, own.limits, share))
    }

    /// Of all the scopes', the request rate and the token rate that have the least left.
    pub fn tightest_rates(&self, effective: &EffectiveLimits<'_>) -> Rates {
        let tightest = |kind: fn(Rates) -> Option<RateStatus>| {
            let rates = effective
                .scopes
                .iter()
                .filter_map(|(scope, _)| kind(self.accounts.get(scope)?.rates()));
            rates.min_by_key(|rate| rate.remaining)
        };
        Rates { requests: tightest(|rates| rates.requests), tokens: tightest(|rates| rates.tokens) }
    }

    /// Drops the accounts that have nothing running, and cannot be used again, have nothing to remember, or are an end
    /// user's who has left. It returns their scopes, but for those of end users.
    pub fn forget_idle(&mut self, now: Instant, is_gone: impl Fn(&Scope) -> bool) -> Vec<Scope> {
        let tenant = Scope::tenant();
        let idle_after =
            if self.accounts.len() > MANY_ACCOUNTS { Duration::ZERO } else { END_USER_IDLE_AFTER };
        let idle = self.accounts.extract_if(|scope, account| {
            if account.holds.count() > 0 || *scope == tenant {
                false
            } else if scope.is_of_an_end_user() {
                account.is_unused_for(idle_after, now) && account.has_full_rates(now)
            } else {
                (!account.has_counters() && account.has_full_rates(now)) || is_gone(scope)
            }
        });
        let idle =
            idle.map(|(scope, _)| scope).filter(|scope| !scope.is_of_an_end_user()).collect();
        self.to_review
            .retain(|scope| !scope.is_of_an_end_user() || self.accounts.contains_key(scope));
        // Room for as many again is kept, so that a steady crowd does not have the table rebuilt each time.
        self.accounts.shrink_to(self.accounts.len() * 2);
        self.running.shrink_to(self.running.len() * 2);
        idle
    }

    /// Whether it has ever had an account for an end user, a model or a tag.
    pub fn has_parts(&self) -> bool {
        self.has_parts
    }

    pub fn has_holds(&self) -> bool {
        !self.running.is_empty()
    }

    fn account(&mut self, scope: &Scope) -> &mut Account {
        self.accounts.entry(scope.clone()).or_insert_with(|| {
            self.has_parts |= scope.part().is_some();
            Box::default()
        })
    }

    fn own_account(&mut self, own: OwnLimits<'_>, now: Now) -> Result<&Account, Denial> {
        let account = self.account(own.scope);
        let is_loaded = account.advance(own.limits, own.zone, now);
        is_loaded.then_some(&*account).ok_or_else(|| Denial::Unloaded(vec![own.scope.clone()]))
    }
}

#[cfg(test)]
mod tests;
