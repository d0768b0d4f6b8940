//! What a request asks of its limits, and the cap that a budget gives it.

use super::Spend;
use super::limits::{Amount, Budget};
use crate::meter::id::RequestId;
use crate::meter::time::Timestamp;
use crate::pricing::Ceiling;

/// The part of what its prompt leaves that a request with no cap of its own may hold, so that others can run beside it.
const UNCAPPED_PERCENT: u128 = 33;

#[derive(Clone, Copy, Debug)]
pub struct QuotaRequest {
    pub id: RequestId,
    pub started_at: Timestamp,
    pub purpose: Purpose,
    /// What must fit in a budget for the request to run.
    pub estimated_input: u64,
    /// What is held while it runs. Each request thus finds room for the worst that all the others can do, and only
    /// the last one's estimate can be wrong at the budget's cost.
    pub max_input: u64,
    /// Whether the estimate may be wrong by any amount, as it is for a file.
    pub is_open_ended: bool,
    /// Zero for a route that generates nothing.
    pub generations: u64,
    /// The most output that each generation may have.
    pub cap: u64,
    /// The cap goes no lower to leave room for other requests.
    pub min_cap: u64,
    /// The request is refused if a budget cannot afford this cap.
    pub required_cap: u64,
    /// Whether its output cannot be capped, as sound and images cannot, so that `cap` is only the most that it can be.
    pub is_uncapped: bool,
    /// The dearest that the request can be, or `None` if it may be served without a price.
    pub price: Option<Ceiling>,
    /// What a token rate gives up at admission. The difference is made good when the request ends.
    pub expected_tokens: u64,
    /// About how much of a token rate each running request has taken beyond its prompt, and may give back.
    pub refundable_tokens: u64,
    pub waiters_ahead: WaitersAhead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A new request that is billed.
    Billed,
    /// A new request that uses no tokens, so that budgets do not apply.
    Unbilled,
    /// A running request moves to another model. Its hold is replaced, and rates are not touched.
    Fallback,
}

/// The scopes under whose limits older requests are waiting for room, as a bit for each position in the request's.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitersAhead(u64);

impl WaitersAhead {
    pub fn at(positions: impl IntoIterator<Item = usize>) -> WaitersAhead {
        WaitersAhead(
            positions
                .into_iter()
                .fold(0, |bits, position| bits | 1_u64.unbounded_shl(position as u32)),
        )
    }

    pub fn are_at(self, position: usize) -> bool {
        self.0.unbounded_shr(position as u32) & 1 == 1
    }
}

impl QuotaRequest {
    /// A request for no tokens.
    pub fn new(id: RequestId, started_at: Timestamp, purpose: Purpose) -> QuotaRequest {
        QuotaRequest {
            id,
            started_at,
            purpose,
            estimated_input: 0,
            max_input: 0,
            is_open_ended: false,
            generations: 0,
            cap: 0,
            min_cap: 0,
            required_cap: 0,
            is_uncapped: false,
            price: None,
            expected_tokens: 0,
            refundable_tokens: 0,
            waiters_ahead: WaitersAhead::default(),
        }
    }

    /// The most that the request can use. Nothing is held without a cap, which only an enforced budget gives.
    pub fn hold_for_cap(&self, cap: Option<u64>) -> Spend {
        cap.map(|cap| self.spend(self.max_input, cap)).unwrap_or_default()
    }

    /// What had to fit in the budgets for the request to be granted `cap`.
    pub fn expected_spend(&self, cap: u64) -> Spend {
        self.spend(self.estimated_input, cap)
    }

    /// What the request needs of a budget in order to run with `cap`.
    pub(super) fn need(&self, budget: &Budget, cap: u64) -> u128 {
        budget.measure(self.expected_spend(cap))
    }

    /// The cap that a budget allows, which is zero if the request does not fit. `None` if it needs a price and has none.
    pub(super) fn cap_within(&self, budget: &Budget, unspent: u128) -> Option<u64> {
        if matches!(budget.amount, Amount::Cost(_)) && self.price?.is_free() {
            return Some(self.cap.max(1));
        }
        let affordable = self.highest_cap_within(budget, unspent);
        Some(if affordable < self.required_cap {
            0
        } else if affordable > self.min_cap {
            let for_prompt = self.need(budget, 0);
            let share = for_prompt + (unspent - for_prompt) * UNCAPPED_PERCENT / 100;
            self.highest_cap_within(budget, share).max(self.min_cap).max(1)
        } else {
            affordable
        })
    }

    /// Searching by the very sum that is checked leaves no room for two roundings to disagree.
    fn highest_cap_within(&self, budget: &Budget, room: u128) -> u64 {
        let fits = |cap| room > 0 && self.need(budget, cap) <= room;
        let mut fitting = 0;
        let mut too_high = self.cap.max(1);
        if fits(too_high) {
            return too_high;
        }
        while too_high - fitting > 1 {
            let middle = fitting + (too_high - fitting) / 2;
            if fits(middle) {
                fitting = middle;
            } else {
                too_high = middle;
            }
        }
        fitting
    }

    /// No token is taken to be cached.
    fn spend(&self, input: u64, cap: u64) -> Spend {
        let output = cap.saturating_mul(self.generations);
        let cost = self.price.map_or(0, |price| price.cost(input, output).billionths().into());
        Spend { tokens: i128::from(input) + i128::from(output), cached: 0, cost }
    }
}
