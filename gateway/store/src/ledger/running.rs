//! What can be told of the requests that have not ended.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::{Receipt, Word};
use tacho_core::meter::time::{Timestamp, milliseconds};
use tacho_core::pricing::Money;

use super::{Ledger, OpenRequest};

/// A request that has not ended. A replica of an earlier release tells none of the fields that have a default.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Running {
    pub id: RequestId,
    pub started_at: Timestamp,
    pub elapsed_ms: f64,
    pub tenant: Arc<str>,
    pub key_id: Arc<str>,
    pub end_user: Option<String>,
    pub model: Arc<str>,
    pub upstream: Arc<str>,
    route: Word,
    stream: bool,
    #[serde(default)]
    pub budget_wait_ms: Option<f64>,
    #[serde(default = "RequestProgress::sent_at_once")]
    pub progress: RequestProgress,
    /// An estimate of what its client has had so far, and of its cost.
    #[serde(default)]
    pub output_tokens: Option<u64>,
    #[serde(default)]
    pub cost: Option<Money>,
}

/// Times are from the request's start.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct RequestProgress {
    /// How many attempts have begun.
    pub attempts: u32,
    /// When the attempt that is under way began. Null while it waits for a slot, or for its model.
    pub sent_ms: Option<f64>,
    /// Whether it waits for the built-in engine to load its model.
    #[serde(default)]
    pub waits_for_load: bool,
    pub queue_ms: f64,
    pub ttft_ms: Option<f64>,
}

impl RequestProgress {
    fn sent_at_once() -> RequestProgress {
        RequestProgress { attempts: 1, sent_ms: Some(0.0), ..RequestProgress::default() }
    }
}

impl Ledger {
    /// It is no part of the receipt that the request gets if this process dies.
    pub fn note_progress(&self, id: RequestId, edit: impl FnOnce(&mut RequestProgress)) {
        if let Some(mut open) = self.open.get_mut(&id) {
            edit(&mut open.progress);
        }
    }

    /// This process's running requests, in no order.
    pub fn running(&self, is_wanted: impl Fn(&Receipt) -> bool) -> Vec<Running> {
        self.open
            .iter()
            .filter(|open| is_wanted(&open.receipt))
            .map(|open| Running::of(&open))
            .collect()
    }
}

impl Running {
    /// When the attempt that is under way began.
    pub fn sent_at(&self) -> Option<Timestamp> {
        let after_us = (self.progress.sent_ms? * 1000.0) as i64;
        Some(Timestamp::from_unix_us(self.started_at.unix_us().saturating_add(after_us)))
    }

    fn of(OpenRequest { since, receipt, progress, .. }: &OpenRequest) -> Running {
        Running {
            id: receipt.id,
            started_at: receipt.started_at,
            elapsed_ms: milliseconds(since.elapsed()),
            tenant: receipt.tenant.clone(),
            key_id: receipt.key_id.clone(),
            end_user: receipt.end_user.clone(),
            model: receipt.model.clone(),
            upstream: receipt.upstream.clone(),
            route: receipt.route.clone(),
            stream: receipt.stream,
            budget_wait_ms: receipt.latency.budget_wait_ms,
            progress: *progress,
            output_tokens: receipt.tokens.output,
            cost: receipt.charged_cost(),
        }
    }
}
