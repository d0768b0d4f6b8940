//! Requests end in every way, carry attachments and fall back. Credits are given, the process restarts, and the clock
//! crosses month ends, changes of clocks, and is wrong by a month. Idle end users are forgotten. The model is the ledger.

use fastrand::Rng;

use super::*;

const CALLERS: [&str; 5] =
    ["a ann big search", "a bob small", "b ann small search", "b", "c bob big maps"];

/// The most input that an attachment adds to the estimate.
const ATTACHMENT: u64 = 2_500;

const FALLBACK_PRICE: Ceiling = Ceiling {
    input: Money::from_billionths(999_999_999),
    output: Money::from_billionths(2_333_333_333),
    fixed: Money::from_billionths(0),
};

struct Running {
    key: &'static str,
    request: QuotaRequest,
    grant: Grant,
}

#[derive(Debug, Default)]
struct Seen {
    lowered: usize,
    held: usize,
    spent: usize,
    fallen_back: usize,
    fallbacks_dropped: usize,
}

struct Simulation<'a> {
    limiter: TenantLimiter,
    random: Rng,
    running: Vec<Running>,
    /// The most by which a request's input passes its estimate.
    attachment: u64,
    seen: &'a mut Seen,
}

impl Simulation<'_> {
    fn step(&mut self) {
        self.limiter.wait(Duration::from_secs(self.random.u64(..5_000)));
        let key = CALLERS[self.random.usize(..CALLERS.len())];
        self.limiter.quota_state.forget_idle(self.limiter.now.tick, |_| false);
        match self.random.u8(..100) {
            0 => {
                self.limiter.quota_state = QuotaState::default();
                self.running.clear();
            }
            1 => self.limiter.adjust(key, self.limiter.now.wall, -self.random.i64(0..500)),
            2 => {
                let right_time = self.limiter.now.wall;
                let month = Duration::from_secs(32 * 86_400);
                self.limiter.now.wall = if self.random.bool() {
                    right_time.after(month)
                } else {
                    right_time.before(month)
                };
                self.begin(key);
                self.limiter.now.wall = right_time;
            }
            3..52 => self.begin(key),
            _ if self.running.is_empty() => {}
            52..62 => self.fall_back(),
            _ => self.end(),
        }
    }

    fn begin(&mut self, key: &'static str) {
        let Simulation { limiter, random, .. } = self;
        let mut request =
            limiter.new_request(random.u64(1..300), random.u64(1..3_000), random.u64(1..3));
        if random.u8(..4) == 0 {
            request.max_input += self.attachment;
        }
        if random.u8(..4) == 0 {
            request.min_cap = request.cap.min(200);
        }
        match limiter.admit(key, request) {
            Ok((_, grant)) => {
                self.seen.lowered += usize::from(grant.cap < Some(request.cap));
                self.running.push(Running { key, request, grant });
            }
            Err(Denial::Held(..)) => self.seen.held += 1,
            Err(Denial::Spent(..)) => self.seen.spent += 1,
            Err(other) => assert!(self.running.len() == 6, "{other:?}"),
        }
    }

    fn fall_back(&mut self) {
        let Running { key, request, grant } =
            self.running.swap_remove(self.random.usize(..self.running.len()));
        let started_at = grant.counted_at.min(self.limiter.now.wall);
        let dearer = QuotaRequest {
            purpose: Purpose::Fallback,
            price: Some(FALLBACK_PRICE),
            started_at,
            required_cap: request.min_cap,
            ..request
        };
        match self.limiter.admit(key, dearer) {
            Ok((_, grant)) => {
                assert!(grant.cap >= Some(request.min_cap));
                self.seen.fallen_back += 1;
                self.running.push(Running { key, request: dearer, grant });
            }
            Err(Denial::Spent(..)) => {
                self.seen.fallbacks_dropped += 1;
                self.running.push(Running { key, request, grant });
            }
            Err(Denial::Held(..)) => self.limiter.settle(key, (request.id, grant), 0, 0),
            Err(other) => panic!("{other:?}"),
        }
    }

    fn end(&mut self) {
        let Running { key, request, grant } =
            self.running.swap_remove(self.random.usize(..self.running.len()));
        let most = grant.cap.unwrap() * request.generations;
        let (input, output) = match self.random.u8(..3) {
            0 => (0, 0),
            1 => (request.max_input, self.random.u64(..=most)),
            _ => (request.max_input, most),
        };
        self.limiter.settle_at(request.price.unwrap(), key, (request.id, grant), input, output);
    }

    /// No window of the ledger passes a budget by more than one attachment, and the counters equal the ledger.
    fn check(&mut self, seed: u64) {
        let input = self.attachment;
        let cost = FALLBACK_PRICE.cost(input, 0).billionths();
        let rounding = i128::from(input > 0);
        let one_attachment =
            Spend { tokens: input.into(), cached: 0, cost: i128::from(cost) + rounding };
        for key in CALLERS {
            let quota_status = self.limiter.quota_status(key);
            let scopes = self.limiter.loaded(key, |_, effective, _| {
                Ok(effective
                    .scopes
                    .iter()
                    .map(|(scope, limits)| (scope.clone(), limits.budgets.clone()))
                    .collect::<Vec<_>>())
            });
            let limiter = &self.limiter;
            for (owner, (of, budgets)) in scopes.unwrap().iter().enumerate() {
                for (position, budget) in budgets.iter().enumerate() {
                    let spent_around = |time| {
                        budget.measure(
                            limiter
                                .spent(of, limiter.zone.windows_at(time).each[budget.per as usize]),
                        )
                    };
                    let most = budget.limit() + budget.measure(one_attachment);
                    for (_, time, _) in limiter.ledger.iter().step_by(5) {
                        assert!(spent_around(*time) <= most, "seed {seed}: {budget:?} at {time}");
                    }
                    let shown = &quota_status[owner]["budgets"][position];
                    assert_eq!(
                        shown["spent"],
                        budget.written(spent_around(limiter.now.wall)),
                        "seed {seed}"
                    );
                    assert_eq!(shown["held"], budget.written(0));
                }
            }
            assert_eq!(quota_status[0]["concurrency"]["running"], 0);
        }
    }
}

#[test]
fn a_simulation_agrees_with_the_ledger() {
    let tenant = json!({"concurrency": 6, "budgets": [{"tokens": 9_000, "per": "day"}, {"cost": "0.06", "per": "month"}], "per_end_user": budget(6_000, "day"), "per_tag": {"team=search": budget(20_000, "week")}});
    let key = json!({"budgets": [{"tokens": 12_000, "per": "week", "count_cached": false}], "per_model": {"big": budget(5_000, "day")}});
    let mut seen = Seen::default();
    for seed in 0..24 {
        let zone = ["America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"][seed as usize % 3];
        let mut simulation = Simulation {
            limiter: TenantLimiter::new(tenant.clone(), key.clone(), zone, "2027-02-26T00:00:00Z"),
            random: Rng::with_seed(seed),
            running: Vec::new(),
            attachment: if seed % 2 == 0 { 0 } else { ATTACHMENT },
            seen: &mut seen,
        };
        for _ in 0..1_500 {
            simulation.step();
        }
        while !simulation.running.is_empty() {
            simulation.end();
        }
        simulation.check(seed);
    }
    let Seen { lowered, held, spent, fallen_back, fallbacks_dropped } = seen;
    assert!(
        [lowered, held, spent, fallen_back, fallbacks_dropped].iter().all(|&count| count > 50),
        "{seen:?}"
    );
}
