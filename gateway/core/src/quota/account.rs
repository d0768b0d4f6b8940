//! What one scope has spent and holds.

use std::time::{Duration, Instant};

use super::bucket::{Bucket, Rates};
use super::calendar::{Period, Window, Windows, Zone};
use super::holds::Holds;
use super::limits::{Amount, Budget, Limits};
use super::view::View;
use super::{Denial, Now, Purpose, QuotaRequest, RateUse, Scope};
use crate::api::error::RefusingBudget;
use crate::meter::id::RequestId;
use crate::meter::receipt::Receipt;
use crate::meter::time::Timestamp;
use crate::meter::totals::{Measure, Totals};
use crate::pricing::Sum;

/// Replicas' clocks differ by less. A day that begins later than this from now was opened by a clock that was wrong.
pub const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);

/// `tokens` is input plus output, `cached` is part of it, and `cost` is in billionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Spend {
    pub tokens: i128,
    pub cached: i128,
    pub cost: i128,
}

#[derive(Default)]
pub(super) struct Account {
    pub holds: Holds,
    /// `None` until a budget needs them. In the order of [`Period`].
    counters: Option<Box<(Zone, [Counter; 4])>>,
    /// Whether the ledger may have more than the counters.
    pub is_outdated: bool,
    /// What a cluster's counters last showed. The ledger lags behind those, so no load goes below them.
    floor: Option<Box<[(Window, Spend); 4]>>,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    /// Requests that are not in `holds`.
    running_elsewhere: u64,
    /// Whether it is a copy of a cluster's account, which is never loaded from the ledger.
    is_copy: bool,
    last_used: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Counter {
    window: Window,
    spent: Spend,
    held_elsewhere: Spend,
}

impl From<Totals> for Spend {
    fn from(totals: Totals) -> Spend {
        let cached = totals[Measure::CachedInputTokens];
        let cost = totals[Measure::Cost];
        Spend { tokens: totals.tokens(), cached, cost }
    }
}

impl Spend {
    pub fn of(receipt: &Receipt) -> Spend {
        Totals::of(receipt).into()
    }

    pub fn add(&mut self, more: Spend) {
        self.tokens += more.tokens;
        self.cached += more.cached;
        self.cost += more.cost;
    }

    pub(super) fn subtract(&mut self, Spend { tokens, cached, cost }: Spend) {
        self.add(Spend { tokens: -tokens, cached: -cached, cost: -cost });
    }
}

impl Account {
    pub fn load(&mut self, windows: Windows, mut spent: [Spend; 4]) {
        for ((spent, window), floor) in
            spent.iter_mut().zip(windows.each).zip(self.floor.iter().flat_map(|floor| **floor))
        {
            if floor.0 == window && (floor.1.tokens > spent.tokens || floor.1.cost > spent.cost) {
                *spent = floor.1;
            }
        }
        let counters = std::array::from_fn(|period| Counter {
            window: windows.each[period],
            spent: spent[period],
            held_elsewhere: Spend::default(),
        });
        self.counters = Some(Box::new((windows.zone, counters)));
        self.is_outdated = false;
    }

    /// Takes its rates and what is spent.
    pub fn follow(&mut self, view: &View, zone: &Zone, now: Now) {
        self.last_used = Some(now.tick);
        let bucket = |rate: RateUse| Bucket::at(rate.limit, rate.used, now.tick);
        self.requests = view.request_rate.map(bucket);
        self.tokens = view.token_rate.map(bucket);
        if let Some(counted) = &view.counted {
            let windows = zone.windows_at(counted.day_start);
            self.floor = Some(Box::new(std::array::from_fn(|period| {
                (windows.each[period], counted.spent[period])
            })));
            self.load(windows, counted.spent);
        }
    }

    /// Takes what is running and held too.
    pub fn copy_from(&mut self, view: &View, zone: &Zone, now: Now) {
        self.follow(view, zone, now);
        self.running_elsewhere = view.running;
        self.is_copy = true;
        let counters = self.counters.iter_mut().flat_map(|counters| &mut counters.1);
        for (counter, held) in counters.zip(view.counted.iter().flat_map(|counted| counted.held)) {
            counter.held_elsewhere = held;
        }
    }

    /// Refills the rates and turns the calendar. Tells whether the counters that `limits` needs are loaded.
    pub fn advance(&mut self, limits: &Limits, zone: &Zone, now: Now) -> bool {
        self.last_used = Some(now.tick);
        self.requests = limits
            .requests_per_minute
            .map(|rate| Bucket::refilled(self.requests, rate.size(), now.tick));
        self.tokens = limits
            .tokens_per_minute
            .map(|rate| Bucket::refilled(self.tokens, rate.size(), now.tick));
        let is_clock_set_back =
            self.day_start().is_some_and(|start| start > now.wall.after(MAX_CLOCK_SKEW));
        if is_clock_set_back || self.counters.as_ref().is_some_and(|counters| counters.0 != *zone) {
            self.counters = None;
        }
        self.advance_windows_to(now.wall);
        (self.counters.is_some() && !self.is_outdated) || !limits.has_budgets()
    }

    /// The cap that a budget allows a request, whatever others hold.
    pub fn allowed_cap(
        &self,
        scope: &Scope,
        budget: &Budget,
        request: &QuotaRequest,
    ) -> Result<u64, Denial> {
        let cap = request.cap_within(budget, self.unspent(budget)).ok_or_else(|| {
            let (owner, part) = (scope.owner_noun(), scope.qualifier());
            Denial::Unpriced(format!(
                "The {owner} has a cost budget{part}, and this model has no price."
            ))
        })?;
        if cap > 0 {
            return Ok(cap);
        }
        let input = request.estimated_input;
        let held_as = if budget.count_cached { "" } else { ", none of them known to be cached," };
        let described = self.describe(scope, budget);
        let refusing = Box::new(RefusingBudget {
            scope: scope.as_str().into(),
            is_of_an_end_user: scope.is_of_an_end_user(),
            budget: serde_json::json!(budget),
            unspent: self.unspent(budget).try_into().unwrap_or(u64::MAX),
        });
        if request.is_uncapped {
            let most = request.expected_spend(request.cap);
            let most = match budget.amount {
                Amount::Cost(_) => format!("cost up to {}", Sum(most.cost)),
                _ => format!("use up to {} tokens", most.tokens),
            };
            return Err(Denial::Spent(
                format!("This request may {most}, which does not fit. {described}"),
                refusing,
            ));
        }
        let for_tools = request
            .price
            .map(|ceiling| ceiling.fixed)
            .filter(|fixed| matches!(budget.amount, Amount::Cost(_)) && fixed.billionths() > 0);
        let tools = for_tools.map_or(String::new(), |cost| {
            format!(" beside the {cost} that its searches and tools may cost, which `max_uses` or `max_tool_calls` lowers")
        });
        Err(Denial::Spent(
            format!("A prompt of about {input} tokens{held_as} does not fit{tools}. {described}"),
            refusing,
        ))
    }

    /// Refuses what the end of the running requests would not help.
    pub fn check_rates(
        &self,
        scope: &Scope,
        limits: &Limits,
        request: &QuotaRequest,
    ) -> Result<(), Denial> {
        let deny = |limit: u64, what: &str, state: String, retry_after| {
            let (owner, part) = (scope.owner_noun(), scope.qualifier());
            Err(Denial::Rate {
                message: format!(
                    "The {owner}'s limit of {limit} {what}{part} is reached: {state}."
                ),
                retry_after,
            })
        };
        let refundable = self.running() as f64 * request.refundable_tokens as f64;
        for (bucket, refund, what) in [
            (self.requests, 0.0, "requests_per_minute"),
            (self.tokens, refundable, "tokens_per_minute"),
        ] {
            if let Some((bucket, wait)) =
                bucket.and_then(|bucket| Some((bucket, bucket.wait(refund)?)))
            {
                return deny(
                    bucket.status().limit,
                    what,
                    format!("there is room again in {wait:?}"),
                    wait,
                );
            }
        }
        match limits.concurrency.filter(|limit| self.running() >= limit.size()) {
            Some(limit) => deny(
                limit.size(),
                "for concurrency",
                format!("{} are running", self.running()),
                Duration::from_secs(1),
            ),
            None => Ok(()),
        }
    }

    /// Tells a request to wait if running ones leave it no room, or older ones are waiting for what it would take.
    pub fn check_room(
        &self,
        scope: &Scope,
        limits: &Limits,
        request: &QuotaRequest,
        cap: u64,
        is_behind: bool,
    ) -> Result<(), Denial> {
        for budget in limits.enforced() {
            let need = request.need(budget, cap);
            if need > 0 && (is_behind || self.held(budget) + need > self.unspent(budget)) {
                let described = self.describe(scope, budget);
                return Err(Denial::Held(
                    scope.clone(),
                    format!("Running requests hold what is left. {described}"),
                ));
            }
        }
        match self.tokens.filter(|_| request.purpose != Purpose::Fallback) {
            Some(bucket) if is_behind || bucket.wait(0.0).is_some() => {
                let limit = bucket.status().limit;
                let (owner, part) = (scope.owner_noun(), scope.qualifier());
                let message = format!(
                    "Running requests hold what is left of the {owner}'s limit of {limit} tokens_per_minute{part}."
                );
                Err(Denial::Held(scope.clone(), message))
            }
            _ => Ok(()),
        }
    }

    pub fn take_from_rates(&mut self, expected_tokens: u64) {
        if let Some(bucket) = &mut self.requests {
            bucket.take(1.0);
        }
        if let Some(bucket) = &mut self.tokens {
            bucket.take(expected_tokens as f64);
        }
    }

    pub fn close(&mut self, id: RequestId, used: Spend) {
        if let (Some(hold), Some(bucket)) = (self.holds.remove(id), &mut self.tokens) {
            bucket.take(used.tokens as f64 - hold.expected_tokens as f64);
        }
    }

    pub fn has_full_rates(&self, now: Instant) -> bool {
        self.requests.iter().chain(&self.tokens).all(|bucket| bucket.is_full_at(now))
    }

    pub fn is_unused_for(&self, time: Duration, now: Instant) -> bool {
        self.last_used.is_none_or(|last_used| now.saturating_duration_since(last_used) >= time)
    }

    pub fn has_counters(&self) -> bool {
        self.counters.is_some()
    }

    pub fn charge(&mut self, counted_at: Timestamp, used: Spend) {
        self.advance_windows_to(counted_at);
        let counters = self.counters.iter_mut().flat_map(|counters| &mut counters.1);
        for counter in counters.filter(|counter| counter.window.contains(counted_at)) {
            counter.spent.add(used);
        }
    }

    pub fn running(&self) -> u64 {
        self.holds.count() + self.running_elsewhere
    }

    /// Requests, then tokens.
    pub fn rates(&self) -> Rates {
        Rates {
            requests: self.requests.map(|bucket| bucket.status()),
            tokens: self.tokens.map(|bucket| bucket.status()),
        }
    }

    pub fn day_start(&self) -> Option<Timestamp> {
        self.counter(Period::Day).map(|counter| counter.window.start)
    }

    pub fn spent(&self, budget: &Budget) -> u128 {
        self.counter(budget.per).map_or(0, |counter| budget.measure(counter.spent))
    }

    pub fn unspent(&self, budget: &Budget) -> u128 {
        budget.limit().saturating_sub(self.spent(budget))
    }

    pub fn held(&self, budget: &Budget) -> u128 {
        let Some(counter) = self.counter(budget.per) else { return 0 };
        let amounts = self.holds.amounts_within(counter.window).chain([counter.held_elsewhere]);
        amounts.map(|amount| budget.measure(amount)).sum()
    }

    pub fn window(&self, budget: &Budget) -> Option<Window> {
        Some(self.counter(budget.per)?.window)
    }

    pub fn resets_at(&self, budget: &Budget) -> Option<Timestamp> {
        self.window(budget)?.end
    }

    pub fn describe(&self, scope: &Scope, budget: &Budget) -> String {
        let [limit, spent, held] = [budget.limit(), self.spent(budget), self.held(budget)]
            .map(|measure| budget.written(measure).to_string().replace('"', ""));
        let unit = if matches!(budget.amount, Amount::Tokens(_)) { "tokens" } else { "in cost" };
        let reset = self
            .resets_at(budget)
            .map_or("never resets".into(), |time| format!("resets at {time}"));
        let (owner, part) = (scope.owner_noun(), scope.qualifier());
        format!(
            "The {owner}'s {} budget of {limit} {unit}{part} has {spent} spent and {held} held, and {reset}.",
            budget.per
        )
    }

    fn counter(&self, period: Period) -> Option<&Counter> {
        Some(&self.counters.as_ref()?.1[period as usize])
    }

    /// Starts new periods at zero. The ledger is read for them too, since a clock that was once ahead may have put
    /// receipts there.
    fn advance_windows_to(&mut self, now: Timestamp) {
        let Some((zone, counters)) = self.counters.as_deref_mut() else { return };
        if counters[Period::Day as usize].window.end.is_some_and(|end| end <= now) {
            self.is_outdated |= !self.is_copy;
            for (counter, window) in counters.iter_mut().zip(zone.windows_at(now).each) {
                if counter.window != window {
                    *counter = Counter {
                        window,
                        spent: Spend::default(),
                        held_elsewhere: Spend::default(),
                    };
                }
            }
        }
    }
}
