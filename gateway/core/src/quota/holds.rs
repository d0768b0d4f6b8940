//! What a scope's running requests hold. Their sum costs no more when there are many.

use std::collections::HashMap;

use super::Spend;
use super::calendar::Window;
use crate::meter::id::RequestId;
use crate::meter::time::Timestamp;

/// Every period of every zone starts on one.
const QUARTER_US: i64 = 15 * 60 * 1_000_000;

#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub counted_at: Timestamp,
    pub amount: Spend,
    /// What it has taken from a token rate.
    pub expected_tokens: u64,
}

#[derive(Default)]
pub(super) struct Holds {
    each: HashMap<RequestId, Hold>,
    quarters: Vec<Quarter>,
}

/// What is held by the requests of one quarter of an hour. It goes with its last request, so nothing can be held once
/// none runs.
struct Quarter {
    number: i64,
    /// The start of one of its requests.
    time: Timestamp,
    requests: usize,
    amount: Spend,
}

impl Holds {
    pub fn insert(&mut self, id: RequestId, hold: Hold) {
        self.remove(id);
        self.each.insert(id, hold);
        let Hold { counted_at: time, amount, .. } = hold;
        match self.quarters.iter_mut().find(|quarter| quarter.number == quarter_of(time)) {
            Some(quarter) => {
                quarter.requests += 1;
                quarter.amount.add(amount);
            }
            None => {
                self.quarters.push(Quarter { number: quarter_of(time), time, requests: 1, amount })
            }
        }
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Hold> {
        let hold = self.each.remove(&id)?;
        self.quarters.retain_mut(|quarter| {
            if quarter.number == quarter_of(hold.counted_at) {
                quarter.requests -= 1;
                quarter.amount.subtract(hold.amount);
            }
            quarter.requests > 0
        });
        Some(hold)
    }

    pub fn count(&self) -> u64 {
        self.each.len() as u64
    }

    pub fn amounts_within(&self, window: Window) -> impl Iterator<Item = Spend> {
        self.quarters
            .iter()
            .filter(move |quarter| window.contains(quarter.time))
            .map(|quarter| quarter.amount)
    }
}

fn quarter_of(time: Timestamp) -> i64 {
    time.unix_us().div_euclid(QUARTER_US)
}
