//! Where a tenant or a key stands, from the same counters that are enforced.

use serde::Serialize;
use serde_json::Value;

use super::RateStatus;
use super::account::Account;
use super::limits::{Budget, Limits};
use crate::meter::time::Timestamp;

#[derive(Serialize)]
pub struct Standing {
    requests_per_minute: Option<RateStatus>,
    tokens_per_minute: Option<RateStatus>,
    concurrency: Option<Concurrency>,
    budgets: Vec<BudgetStanding>,
}

#[derive(Serialize)]
struct Concurrency {
    limit: u64,
    running: u64,
}

/// The amounts are in the budget's own form: tokens as integers, cost as decimal strings.
#[derive(Serialize)]
struct BudgetStanding {
    #[serde(flatten)]
    budget: Budget,
    spent: Value,
    held: Value,
    remaining: Value,
    resets_at: Option<Timestamp>,
}

impl Standing {
    pub(super) fn of(account: &Account, limits: &Limits) -> Standing {
        let budget = |budget: &Budget| BudgetStanding {
            budget: *budget,
            spent: budget.written(account.spent(budget)),
            held: budget.written(account.held(budget)),
            remaining: budget.written(account.unspent(budget).saturating_sub(account.held(budget))),
            resets_at: account.resets_at(budget),
        };
        let [requests_per_minute, tokens_per_minute] = account.rates();
        Standing {
            requests_per_minute,
            tokens_per_minute,
            concurrency: limits
                .concurrency
                .map(|limit| Concurrency { limit: limit.0, running: account.running() }),
            budgets: limits.budgets.iter().map(budget).collect(),
        }
    }
}
