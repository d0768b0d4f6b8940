//! The latest requests that were refused, which have no receipts to tell of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;

use super::Refusal;
use crate::meter::id::RequestId;
use crate::meter::time::Timestamp;
use crate::protocol::api_error::excerpt;

const CAPACITY: usize = 1_000;
const MAX_MESSAGE_BYTES: usize = 1_000;

#[derive(Default)]
pub struct Refusals(Mutex<VecDeque<Refused>>);

#[derive(Clone, Serialize, JsonSchema)]
pub struct Refused {
    /// Counts up from the start of the process.
    #[serde(skip)]
    pub number: u64,
    id: RequestId,
    at: Timestamp,
    tenant: Option<Arc<str>>,
    key_id: Option<Arc<str>>,
    route: Option<&'static str>,
    status: u16,
    code: &'static str,
    /// Left out for a path that is not a route, since it quotes the path and that may hold a key.
    message: Option<String>,
}

impl Refusals {
    pub(super) fn record(&self, Refusal { id, route, key, error }: &Refusal<'_>) {
        let refused = Refused {
            number: 0,
            id: *id,
            at: SystemTime::now().into(),
            tenant: key.map(|key| key.tenant.clone()),
            key_id: key.map(|key| key.id.clone()),
            route: *route,
            status: error.status.as_u16(),
            code: error.code.as_str(),
            message: route.map(|_| excerpt(&error.message, MAX_MESSAGE_BYTES)),
        };
        let mut latest = self.0.lock();
        let number = latest.back().map_or(0, |last| last.number + 1);
        if latest.len() == CAPACITY {
            latest.pop_front();
        }
        latest.push_back(Refused { number, ..refused });
    }

    /// Newest first.
    pub fn latest(&self, tenant: Option<&str>, before_number: u64, limit: u32) -> Vec<Refused> {
        let is_wanted = |refused: &&Refused| {
            refused.number < before_number
                && (tenant.is_none() || refused.tenant.as_deref() == tenant)
        };
        self.0.lock().iter().rev().filter(is_wanted).take(limit as usize).cloned().collect()
    }
}
