//! The latest requests that were refused, which have no receipts to tell of them.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tacho_core::api::error::excerpt;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::time::Timestamp;
use tacho_store::wall_clock;

use super::Refusal;
use super::budget_refusals::BudgetRefusals;
use super::refused::Refused;

const CAPACITY: usize = 1_000;
const MAX_MESSAGE_BYTES: usize = 1_000;

/// The keys of Tacho and of the providers have a run of at least this many letters and digits. Names of models do not.
const SECRET_RUN: usize = 20;

/// The latest refusals. Each is numbered by its time in microseconds, so that those of several replicas fall into one
/// order.
#[derive(Default)]
pub struct Refusals {
    ring: Mutex<VecDeque<(u64, Refused)>>,
    pub by_budgets: BudgetRefusals,
}

impl Refusals {
    pub(super) fn record(
        &self,
        Refusal { id, route, key, end_user, model, error, .. }: &Refusal<'_>,
        is_key: impl Fn(&str) -> bool,
    ) {
        let refused = Refused {
            id: *id,
            at: wall_clock::now(),
            tenant: key.map(|key| key.tenant.clone()),
            key_id: key.map(|key| key.id.clone()),
            end_user: end_user.map(Into::into),
            model: model.cloned(),
            route: route.map(Into::into),
            status: error.status.as_u16(),
            code: error.code.as_str().into(),
            message: route
                .map(|_| without_secrets(&excerpt(&error.message, MAX_MESSAGE_BYTES), is_key)),
        };
        if let Some(budget) = &error.budget {
            self.by_budgets.record(&refused, budget);
        }
        let mut latest = self.ring.lock();
        let number =
            latest.back().map_or(0, |last| last.0 + 1).max(refused.at.unix_us().cast_unsigned());
        if latest.len() == CAPACITY {
            latest.pop_front();
        }
        latest.push_back((number, refused));
    }

    pub fn forget_end_user(&self, tenant: &str, name: &str) {
        self.retain(|refused| {
            refused.tenant.as_deref() != Some(tenant) || refused.end_user.as_deref() != Some(name)
        });
    }

    pub fn forget_end_users_before(&self, horizon: Timestamp) {
        self.retain(|refused| refused.end_user.is_none() || refused.at >= horizon);
    }

    fn retain(&self, is_kept: impl Fn(&Refused) -> bool) {
        self.ring.lock().retain(|(_, refused)| is_kept(refused));
        self.by_budgets.retain(is_kept);
    }

    pub fn get(&self, id: RequestId) -> Option<Refused> {
        self.ring
            .lock()
            .iter()
            .rfind(|(_, refused)| refused.id == id)
            .map(|(_, refused)| refused.clone())
    }

    /// Newest first.
    pub fn latest(
        &self,
        tenant: Option<&str>,
        before_number: u64,
        limit: u32,
    ) -> Vec<(u64, Refused)> {
        let is_wanted = |(number, refused): &&(u64, Refused)| {
            *number < before_number && (tenant.is_none() || refused.tenant.as_deref() == tenant)
        };
        self.ring.lock().iter().rev().filter(is_wanted).take(limit as usize).cloned().collect()
    }
}

/// A message quotes the client's text, and a client that mixes up its settings sends a key as the model.
fn without_secrets(message: &str, is_key: impl Fn(&str) -> bool) -> String {
    let is_separator = |letter: char| letter.is_whitespace() || matches!(letter, '\'' | '"');
    let looks_secret = |word: &str| {
        let mut runs = word.split(|letter: char| !letter.is_ascii_alphanumeric());
        runs.any(|run| run.len() >= SECRET_RUN)
    };
    let mut kept = String::with_capacity(message.len());
    let mut has_quote_begun = false;
    for piece in message.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        let is_secret = looks_secret(word) || (has_quote_begun && is_key(word));
        kept += if is_secret { "[redacted]" } else { word };
        kept += &piece[word.len()..];
        has_quote_begun |= piece.ends_with(['\'', '"']);
    }
    kept
}
