//! Accounts that are kept elsewhere, for a whole cluster. A quota state that is made from them gives the same
//! refusals and standings, in the same words, as one that kept them itself.

use super::calendar::Zone;
use super::{Now, QuotaState, Scope, Spend};
use crate::meter::time::Timestamp;

#[derive(Debug)]
pub struct View {
    pub scope: Scope,
    pub request_rate: Option<RateUse>,
    pub token_rate: Option<RateUse>,
    pub running: u64,
    pub counted: Option<Counted>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateUse {
    pub limit: u64,
    pub used: f64,
}

/// What is spent and held, in the order of the periods.
#[derive(Debug)]
pub struct Counted {
    pub day_start: Timestamp,
    pub spent: [Spend; 4],
    pub held: [Spend; 4],
}

impl QuotaState {
    pub fn of(views: &[View], zone: &Zone, now: Now) -> QuotaState {
        let mut quota_state = QuotaState::default();
        for view in views.iter() {
            quota_state.account(&view.scope).copy_from(view, zone, now);
        }
        quota_state
    }

    /// Keeps up with them, so that it can go on from there if it is left alone. It holds only for its own requests.
    pub fn follow(&mut self, views: &[View], zone: &Zone, now: Now) {
        for view in views {
            let account = self.account(&view.scope);
            let is_first = !account.has_counters() && view.counted.is_some();
            account.follow(view, zone, now);
            // The copy may be old by the time that it is needed, so it is used only when the ledger is away too.
            account.is_outdated = true;
            // As after a load: a stop may have come between a charge and its review.
            if is_first {
                self.to_review.insert(view.scope.clone());
            }
        }
    }
}
