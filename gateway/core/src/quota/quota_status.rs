//! Where a scope stands, from the same counters that are enforced.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::account::Account;
use super::calendar::Period;
use super::limits::{Budget, Fraction, Limits};
use super::{Part, RateStatus, Scope};
use crate::api::error::RefusingBudget;
use crate::meter::time::Timestamp;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Standing")]
pub struct QuotaStatus {
    requests_per_minute: Option<RateStatus>,
    tokens_per_minute: Option<RateStatus>,
    concurrency: Option<Concurrency>,
    pub budgets: Vec<BudgetStatus>,
    /// Of the end user who asks, if there are such limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_end_user: Option<Box<QuotaStatus>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub per_model: BTreeMap<String, QuotaStatus>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub per_tag: BTreeMap<String, QuotaStatus>,
}

#[derive(Serialize, JsonSchema)]
struct Concurrency {
    limit: u64,
    running: u64,
}

/// The amounts are in the budget's own form: tokens as integers, cost as decimal strings.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "BudgetStanding")]
pub struct BudgetStatus {
    #[serde(flatten)]
    pub budget: Budget,
    #[serde(skip)]
    pub spent_share: f64,
    #[serde(skip)]
    unspent: u128,
    /// Set in a status, if it has refused a request within the hour and has had no more room since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_refusing: bool,
    spent: Value,
    held: Value,
    remaining: Value,
    resets_at: Option<Timestamp>,
}

/// A budget of which a share is spent.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Passed {
    pub budget: Budget,
    /// The share that was reached. It is 1 once all is spent.
    pub share: Fraction,
    /// What is spent, in the budget's own form.
    pub spent: Value,
    pub period_start: Option<Timestamp>,
    pub resets_at: Option<Timestamp>,
    pub message: String,
}

impl Passed {
    pub(super) fn all(
        account: &Account,
        scope: &Scope,
        limits: &Limits,
        usual: Fraction,
    ) -> Vec<Passed> {
        let mut passed = Vec::new();
        for budget in &limits.budgets {
            let first = budget.warn_at.unwrap_or(usual);
            let spent = account.spent(budget);
            let shares =
                [first].into_iter().chain((first != Fraction::WHOLE).then_some(Fraction::WHOLE));
            let window = account.window(budget).filter(|_| budget.per != Period::Total);
            passed.extend(shares.filter(|share| share.is_reached(spent, budget.limit())).map(
                |share| Passed {
                    budget: *budget,
                    share,
                    spent: budget.written(spent),
                    period_start: window.map(|window| window.start),
                    resets_at: account.resets_at(budget),
                    message: account.describe(scope, budget),
                },
            ));
        }
        passed
    }
}

impl BudgetStatus {
    /// Whether this is the budget of a refusal, with no credit, higher limit or new period since.
    pub fn would_refuse_again(&self, refusing: &RefusingBudget) -> bool {
        self.unspent <= refusing.unspent.into() && serde_json::json!(self.budget) == refusing.budget
    }
}

impl QuotaStatus {
    /// Its budgets and those of its parts, each with its scope. `end_user` is the one that `per_end_user` is of.
    pub fn budgets_mut(
        &mut self,
        own: &Scope,
        end_user: Option<&str>,
    ) -> Vec<(Scope, &mut BudgetStatus)> {
        let of_person = end_user.map(Part::EndUser).zip(self.per_end_user.as_deref_mut());
        let models = self.per_model.iter_mut().map(|(name, status)| (Part::Model(name), status));
        let tags = self.per_tag.iter_mut().map(|(pair, status)| (Part::Tag(pair), status));
        let parts = of_person.into_iter().chain(models).chain(tags);
        let scopes = parts.map(|(part, status)| (own.with(part), &mut status.budgets));
        [(own.clone(), &mut self.budgets)]
            .into_iter()
            .chain(scopes)
            .flat_map(|(scope, budgets)| {
                budgets.iter_mut().map(move |budget| (scope.clone(), budget))
            })
            .collect()
    }

    pub(super) fn of(account: &Account, limits: &Limits) -> QuotaStatus {
        let budget = |budget: &Budget| BudgetStatus {
            budget: *budget,
            spent_share: account.spent(budget) as f64 / budget.limit().max(1) as f64,
            unspent: account.unspent(budget),
            is_refusing: false,
            spent: budget.written(account.spent(budget)),
            held: budget.written(account.held(budget)),
            remaining: budget.written(account.unspent(budget).saturating_sub(account.held(budget))),
            resets_at: account.resets_at(budget),
        };
        let rates = account.rates();
        QuotaStatus {
            requests_per_minute: rates.requests,
            tokens_per_minute: rates.tokens,
            concurrency: limits
                .concurrency
                .map(|limit| Concurrency { limit: limit.size(), running: account.running() }),
            budgets: limits.budgets.iter().map(budget).collect(),
            per_end_user: None,
            per_model: BTreeMap::new(),
            per_tag: BTreeMap::new(),
        }
    }
}
