//! The latest refusal by each scope's budgets. Unlike the list of all refusals, a flood of others cannot displace it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tacho_core::api::error::RefusingBudget;
use tacho_core::meter::time::Timestamp;
use tacho_store::wall_clock;

use super::refused::Refused;

/// An older refusal says little of how a budget stands now.
const MAX_AGE: Duration = Duration::from_secs(3_600);
const PURGE_INTERVAL: Duration = Duration::from_secs(60);

/// Clients choose their end users, so those get only half of the room.
const MAX_SCOPES: usize = 10_000;
const MAX_FOR_END_USERS: usize = MAX_SCOPES / 2;

/// A tenant, and a scope within it.
pub type TenantScope = (Arc<str>, String);

#[derive(Default)]
pub struct BudgetRefusals(Mutex<Latest>);

#[derive(Default)]
struct Latest {
    by_scope: HashMap<TenantScope, BudgetRefusal>,
    purged_at: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BudgetRefusal {
    pub refused: Refused,
    pub by: RefusingBudget,
}

impl BudgetRefusals {
    pub(super) fn record(&self, refused: &Refused, by: &RefusingBudget) {
        let Some(tenant) = refused.tenant.clone() else { return };
        let mut latest = self.0.lock();
        if latest.purged_at.after(PURGE_INTERVAL) < refused.at {
            latest.purged_at = refused.at;
            latest.by_scope.retain(|_, known| known.is_recent(refused.at));
        }
        let room = if by.is_of_an_end_user { MAX_FOR_END_USERS } else { MAX_SCOPES };
        let scope = (tenant, by.scope.clone());
        if latest.by_scope.len() < room || latest.by_scope.contains_key(&scope) {
            latest
                .by_scope
                .insert(scope, BudgetRefusal { refused: refused.clone(), by: by.clone() });
        }
    }

    pub fn of(&self, scopes: &[TenantScope]) -> Vec<BudgetRefusal> {
        let (latest, now) = (self.0.lock(), wall_clock::now());
        let found = scopes.iter().filter_map(|scope| latest.by_scope.get(scope));
        found.filter(|refusal| refusal.is_recent(now)).cloned().collect()
    }

    pub(super) fn retain(&self, is_kept: impl Fn(&Refused) -> bool) {
        self.0.lock().by_scope.retain(|_, refusal| is_kept(&refusal.refused));
    }
}

impl BudgetRefusal {
    fn is_recent(&self, now: Timestamp) -> bool {
        self.refused.at > now.before(MAX_AGE)
    }
}
