//! What one tenant or one key has spent and holds.

use std::collections::HashMap;
use std::time::Duration;

use super::bucket::{Bucket, RateStatus};
use super::calendar::{Period, Window, Windows, Zone};
use super::limits::{Amount, Budget, Limits};
use super::{Denial, Now, Owner};
use crate::meter::id::RequestId;
use crate::meter::receipt::Receipt;
use crate::meter::time::Timestamp;

/// `tokens` is input plus output, `cached` is part of it, and `cost` is in billionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spend {
    pub tokens: u64,
    pub cached: u64,
    pub cost: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub counted_at: Timestamp,
    pub amount: Spend,
    pub estimated_input: u64,
}

#[derive(Default)]
pub(super) struct Account {
    holds: HashMap<RequestId, Hold>,
    /// `None` until a budget needs them. In the order of [`Period`].
    counters: Option<Box<(Zone, [Counter; 4])>>,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
}

#[derive(Clone, Copy)]
struct Counter {
    window: Window,
    spent: Spend,
    /// The highest budget of tokens, and of cost, that has been warned of in this window.
    warned_of: [Option<Amount>; 2],
}

impl Spend {
    pub fn of(receipt: &Receipt) -> Spend {
        let tokens = receipt.tokens;
        Spend {
            tokens: tokens.input.unwrap_or(0).saturating_add(tokens.output.unwrap_or(0)),
            cached: tokens.cached_input.unwrap_or(0),
            cost: receipt.cost.map_or(0, |cost| cost.billionths().unsigned_abs()),
        }
    }

    pub fn add(&mut self, more: Spend) {
        self.tokens = self.tokens.saturating_add(more.tokens);
        self.cached = self.cached.saturating_add(more.cached);
        self.cost = self.cost.saturating_add(more.cost);
    }
}

impl Account {
    pub fn load(&mut self, windows: Windows, spent: [Spend; 4]) {
        let counters = std::array::from_fn(|period| Counter {
            window: windows.each[period],
            spent: spent[period],
            warned_of: [None; 2],
        });
        self.counters = Some(Box::new((windows.zone, counters)));
    }

    /// Refills the rates and turns the calendar. Tells whether the counters that `limits` needs are loaded.
    pub fn advance(&mut self, limits: &Limits, zone: &Zone, now: Now) -> bool {
        self.requests = limits
            .requests_per_minute
            .map(|rate| Bucket::refilled(self.requests, rate.0, now.tick));
        self.tokens =
            limits.tokens_per_minute.map(|rate| Bucket::refilled(self.tokens, rate.0, now.tick));
        if self.counters.as_ref().is_some_and(|counters| counters.0 != *zone) {
            self.counters = None;
        }
        self.turn_calendar_to(now.wall);
        self.counters.is_some() || limits.budgets.is_empty()
    }

    pub fn check_rates(&self, owner: Owner, limits: &Limits) -> Result<(), Denial> {
        let deny = |limit: u64, what: &str, state: String, retry_after| {
            Err(Denial::Rate {
                message: format!("The {owner}'s limit of {limit} {what} is reached: {state}."),
                retry_after,
            })
        };
        for (bucket, what) in
            [(self.requests, "requests_per_minute"), (self.tokens, "tokens_per_minute")]
        {
            if let Some((bucket, wait)) = bucket.and_then(|bucket| Some((bucket, bucket.wait()?))) {
                return deny(
                    bucket.status().limit,
                    what,
                    format!("there is room again in {wait:?}"),
                    wait,
                );
            }
        }
        match limits.concurrency.filter(|limit| self.running() >= limit.0) {
            Some(limit) => deny(
                limit.0,
                "for concurrency",
                format!("{} are running", self.running()),
                Duration::from_secs(1),
            ),
            None => Ok(()),
        }
    }

    pub fn open(&mut self, id: RequestId, hold: Hold) {
        self.holds.insert(id, hold);
        self.requests.iter_mut().for_each(|bucket| bucket.take(1.0));
        self.tokens.iter_mut().for_each(|bucket| bucket.take(hold.estimated_input as f64));
    }

    pub fn close(&mut self, id: RequestId, counted_at: Timestamp, used: Spend) {
        if let (Some(hold), Some(bucket)) = (self.holds.remove(&id), &mut self.tokens) {
            bucket.take(used.tokens as f64 - hold.estimated_input as f64);
        }
        self.turn_calendar_to(counted_at);
        let counters = self.counters.iter_mut().flat_map(|counters| &mut counters.1);
        counters
            .filter(|counter| counter.window.contains(counted_at))
            .for_each(|counter| counter.spent.add(used));
    }

    pub fn running(&self) -> u64 {
        self.holds.len() as u64
    }

    /// Requests, then tokens.
    pub fn rates(&self) -> [Option<RateStatus>; 2] {
        [self.requests, self.tokens].map(|bucket| bucket.map(|bucket| bucket.status()))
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

    /// Summed afresh each time, so that nothing can be held once no request runs.
    pub fn held(&self, budget: &Budget) -> u128 {
        let Some(counter) = self.counter(budget.per) else { return 0 };
        let holds = self.holds.values().filter(|hold| counter.window.contains(hold.counted_at));
        holds.map(|hold| budget.measure(hold.amount)).sum()
    }

    pub fn resets_at(&self, budget: &Budget) -> Option<Timestamp> {
        self.counter(budget.per)?.window.end
    }

    pub fn describe(&self, owner: Owner, budget: &Budget) -> String {
        let [limit, spent, held] = [budget.limit(), self.spent(budget), self.held(budget)]
            .map(|measure| budget.written(measure).to_string().replace('"', ""));
        let unit = if matches!(budget.amount, Amount::Tokens(_)) { "tokens" } else { "in cost" };
        let reset = self
            .resets_at(budget)
            .map_or("never resets".into(), |time| format!("resets at {time}"));
        format!(
            "The {owner}'s {} budget of {limit} {unit} has {spent} spent and {held} held, and {reset}.",
            budget.per
        )
    }

    /// Describes each budget that only warns and is spent, once in its window.
    pub fn take_warnings(&mut self, owner: Owner, limits: &Limits) -> Vec<String> {
        let mut warnings = Vec::new();
        for budget in limits.budgets.iter().filter(|budget| !budget.enforce) {
            let is_spent = self.unspent(budget) == 0;
            let Some(counters) = self.counters.as_mut().filter(|_| is_spent) else { continue };
            let warned_of = &mut counters.1[budget.per as usize].warned_of
                [usize::from(matches!(budget.amount, Amount::Cost(_)))];
            if *warned_of < Some(budget.amount) {
                *warned_of = Some(budget.amount);
                warnings.push(self.describe(owner, budget));
            }
        }
        warnings
    }

    fn counter(&self, period: Period) -> Option<&Counter> {
        Some(&self.counters.as_ref()?.1[period as usize])
    }

    /// It only turns forward, so a clock that is set back reopens no period.
    fn turn_calendar_to(&mut self, now: Timestamp) {
        let Some((zone, counters)) = self.counters.as_deref_mut() else { return };
        if counters[Period::Day as usize].window.end.is_some_and(|end| end <= now) {
            for (counter, window) in counters.iter_mut().zip(zone.windows_at(now).each) {
                if counter.window != window {
                    *counter = Counter { window, spent: Spend::default(), warned_of: [None; 2] };
                }
            }
        }
    }
}
