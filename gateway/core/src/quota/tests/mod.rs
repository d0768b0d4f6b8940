mod simulation;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::calendar::Period;
use super::*;
use crate::pricing::{Ceiling, Money};

fn at(time: &str) -> Timestamp {
    serde_json::from_value(time.into()).unwrap()
}

/// A quota state with a ledger behind it, and a clock that moves only when told to.
struct TenantLimiter {
    quota_state: QuotaState,
    limits: [Limits; 2],
    zone: Zone,
    now: Now,
    ledger: Vec<(Caller, Timestamp, Spend)>,
    requests: u128,
}

/// Written as a key's id, and after it perhaps an end user, a model and a team, with spaces between.
struct Caller {
    key_id: Arc<str>,
    end_user: String,
    model: String,
    tags: BTreeMap<String, String>,
}

impl From<&str> for Caller {
    fn from(written: &str) -> Caller {
        let mut words = written.split(' ').map(String::from);
        let [key_id, end_user, model] = std::array::from_fn(|_| words.next().unwrap_or_default());
        Caller {
            key_id: key_id.into(),
            end_user,
            model,
            tags: words.map(|team| ("team".into(), team)).collect(),
        }
    }
}

impl Caller {
    fn labels(&self) -> Labels<'_> {
        Labels {
            key_id: Some(&self.key_id),
            end_user: Some(&self.end_user),
            model: Some(&self.model),
            tags: &self.tags,
        }
    }
}

const PRICE: Ceiling = Ceiling {
    input: Money::from_billionths(333_333_333),
    output: Money::from_billionths(777_777_777),
    fixed: Money::from_billionths(0),
};

impl TenantLimiter {
    fn new(tenant: Value, key: Value, zone: &str, time: &str) -> TenantLimiter {
        TenantLimiter {
            quota_state: QuotaState::default(),
            limits: [tenant, key].map(|limits| serde_json::from_value(limits).unwrap()),
            zone: zone.to_owned().try_into().unwrap(),
            now: Now { wall: at(time), tick: Instant::now() },
            ledger: Vec::new(),
            requests: 0,
        }
    }

    fn wait(&mut self, duration: Duration) {
        self.now = Now { wall: self.now.wall.after(duration), tick: self.now.tick + duration };
    }

    fn spent(&self, scope: &Scope, window: calendar::Window) -> Spend {
        let mut sum = Spend::default();
        for (caller, time, spend) in &self.ledger {
            if scope.covers(&caller.labels()) && window.contains(*time) {
                sum.add(*spend);
            }
        }
        sum
    }

    fn loaded<T>(
        &mut self,
        caller: &str,
        act: impl Fn(&mut QuotaState, &EffectiveLimits<'_>, Now) -> Result<T, Denial>,
    ) -> Result<T, Denial> {
        let caller = Caller::from(caller);
        loop {
            let [tenant, key] = &self.limits;
            let mut effective = EffectiveLimits::new(tenant, &caller.key_id, key, &self.zone);
            let labels = caller.labels();
            for (owner, limits) in labels.owners().zip(&self.limits) {
                let parts = limits.parts_for(&labels);
                effective.scopes.extend(parts.filter_map(|part| {
                    Some((owner.with(part), Cow::Borrowed(limits.of_part(part)?)))
                }));
            }
            match act(&mut self.quota_state, &effective, self.now) {
                Err(Denial::Unloaded(scopes)) => {
                    let windows = self.zone.windows_at(self.now.wall);
                    for scope in scopes {
                        let spent = windows.each.map(|window| self.spent(&scope, window));
                        self.quota_state.load(&scope, windows.clone(), spent);
                    }
                }
                other => return other,
            }
        }
    }

    fn request(
        &mut self,
        key: &str,
        input: u64,
        cap: u64,
        generations: u64,
    ) -> Result<(RequestId, Grant), Denial> {
        let request = self.new_request(input, cap, generations);
        self.admit(key, request)
    }

    fn new_request(&mut self, input: u64, cap: u64, generations: u64) -> QuotaRequest {
        self.requests += 1;
        let id = RequestId::new(self.now.wall, self.requests << 56);
        QuotaRequest {
            estimated_input: input,
            max_input: input,
            generations,
            cap,
            min_cap: cap,
            price: Some(PRICE),
            expected_tokens: input,
            ..QuotaRequest::new(id, self.now.wall, Purpose::Billed)
        }
    }

    fn admit(&mut self, key: &str, request: QuotaRequest) -> Result<(RequestId, Grant), Denial> {
        self.loaded(key, |quota_state, effective, now| quota_state.admit(effective, &request, now))
            .map(|grant| (request.id, grant))
    }

    fn settle(&mut self, key: &str, granted: (RequestId, Grant), input: u64, output: u64) {
        self.settle_at(PRICE, key, granted, input, output);
    }

    fn settle_at(
        &mut self,
        price: Ceiling,
        key: &str,
        (id, grant): (RequestId, Grant),
        input: u64,
        output: u64,
    ) {
        let cost = price.cost(input - input / 2, output).billionths();
        let used = Spend {
            tokens: (input + output).into(),
            cached: (input / 2).into(),
            cost: cost.into(),
        };
        self.ledger.push((key.into(), grant.counted_at, used));
        self.quota_state.settle(id, &Caller::from(key).labels(), grant.counted_at, used);
    }

    fn adjust(&mut self, key: &str, at: Timestamp, tokens: i64) {
        let change = Spend { tokens: tokens.into(), cached: 0, cost: tokens.into() };
        self.ledger.push((key.into(), at, change));
        self.quota_state.charge(&Caller::from(key).labels(), at, change);
    }

    /// Of each of the caller's scopes: the tenant's, the key's, and then those of their parts.
    fn quota_status(&mut self, caller: &str) -> Value {
        let all = self.loaded(caller, |quota_state, EffectiveLimits { scopes, zone, .. }, now| {
            scopes
                .iter()
                .map(|(scope, limits)| {
                    quota_state.quota_status(OwnLimits { scope, limits, zone }, now)
                })
                .collect::<Result<Vec<_>, _>>()
        });
        json!(all.unwrap())
    }
}

fn budget(tokens: u64, per: &str) -> Value {
    json!({"budgets": [{"tokens": tokens, "per": per}]})
}

#[test]
fn periods_follow_the_calendar_of_the_zone() {
    let cases = [
        (
            "Asia/Tokyo",
            "2027-02-28T14:59:59Z",
            Period::Month,
            "2027-01-31T15:00:00Z",
            "2027-02-28T15:00:00Z",
        ),
        (
            "UTC",
            "2028-02-29T23:59:59Z",
            Period::Month,
            "2028-02-01T00:00:00Z",
            "2028-03-01T00:00:00Z",
        ),
        (
            "America/New_York",
            "2027-03-14T12:00:00Z",
            Period::Day,
            "2027-03-14T05:00:00Z",
            "2027-03-15T04:00:00Z",
        ),
        (
            "America/Sao_Paulo",
            "2018-11-04T12:00:00Z",
            Period::Day,
            "2018-11-04T03:00:00Z",
            "2018-11-05T02:00:00Z",
        ),
        (
            "Asia/Kathmandu",
            "2026-12-27T18:14:00Z",
            Period::Week,
            "2026-12-20T18:15:00Z",
            "2026-12-27T18:15:00Z",
        ),
    ];
    for (zone, time, period, start, end) in cases {
        let window =
            Zone::try_from(zone.to_owned()).unwrap().windows_at(at(time)).each[period as usize];
        assert_eq!((window.start, window.end), (at(start), Some(at(end))), "{zone}");
    }
}

#[test]
fn a_spent_month_opens_again_at_local_midnight() {
    let mut limiter =
        TenantLimiter::new(budget(100, "month"), json!({}), "Asia/Tokyo", "2027-01-31T14:59:00Z");
    let request = limiter.request("k", 10, 1_000, 1).unwrap();
    assert_eq!(request.1.cap, Some(90));
    limiter.settle("k", request, 10, 90);
    let told = "The tenant's month budget of 100 tokens has 100 spent and 0 held, and resets at 2027-01-31T15:00:00.000Z.";
    assert!(
        matches!(limiter.request("k", 1, 1, 1), Err(Denial::Spent(message, _)) if message.ends_with(told))
    );
    limiter.wait(Duration::from_secs(61));
    assert_eq!(limiter.request("k", 10, 20, 2).unwrap().1.cap, Some(20));
}

#[test]
fn a_request_waits_only_if_holds_are_all_that_is_in_its_way() {
    let mut limiter =
        TenantLimiter::new(json!({}), budget(150_000, "total"), "UTC", "2027-01-01T00:00:00Z");
    let (first, _second) = (
        limiter.request("k", 50, 64_000, 1).unwrap(),
        limiter.request("k", 50, 64_000, 1).unwrap(),
    );
    assert!(matches!(limiter.request("k", 50, 64_000, 1), Err(Denial::Held(..))));
    assert!(
        limiter.request("k", 50, 100, 1).is_ok() && limiter.request("other", 50, 64_000, 1).is_ok()
    );
    limiter.settle("k", first, 50, 700);
    assert_eq!(limiter.request("k", 50, 64_000, 1).unwrap().1.cap, Some(64_000));
}

#[test]
fn a_rate_goes_into_debt_and_does_not_hold_the_cap() {
    let mut limiter = TenantLimiter::new(
        json!({"tokens_per_minute": 600}),
        json!({}),
        "UTC",
        "2027-01-01T00:00:00Z",
    );
    let (first, second) = (
        limiter.request("k", 10, 64_000, 1).unwrap(),
        limiter.request("k", 10, 64_000, 1).unwrap(),
    );
    assert_eq!(first.1.cap, None);
    limiter.settle("k", first, 10, 689);
    limiter.settle("k", second, 0, 0);
    let Err(Denial::Rate { retry_after, .. }) = limiter.request("k", 1, 1, 1) else {
        panic!("it was not in debt")
    };
    assert_eq!(retry_after, Duration::from_secs(10));
    limiter.wait(Duration::from_millis(10_001));
    assert!(limiter.request("k", 1, 1, 1).is_ok());
}

#[test]
fn a_budget_that_is_not_enforced_passes_its_share_and_then_its_whole() {
    let limits =
        json!({"budgets": [{"tokens": 100, "per": "day", "enforce": false, "warn_at": 0.5}]});
    let mut limiter = TenantLimiter::new(limits, json!({}), "UTC", "2027-01-01T00:00:00Z");
    let shares = [49, 1, 49, 1, 500].map(|tokens| {
        let request = limiter.request("k", 50, 50, 1).unwrap();
        assert_eq!(request.1.cap, None);
        limiter.settle("k", request, tokens, 0);
        let passed =
            limiter.loaded("k", |quota_state, EffectiveLimits { scopes, zone, .. }, now| {
                let (scope, limits) = &scopes[0];
                quota_state.passed(OwnLimits { scope, limits, zone }, Fraction::DEFAULT, now)
            });
        passed.unwrap().iter().map(|passed| f64::from(passed.share)).collect::<Vec<_>>()
    });
    assert_eq!(shares, [&[][..], &[0.5], &[0.5], &[0.5, 1.0], &[0.5, 1.0]]);
}

#[test]
fn a_credit_is_used_first_but_never_raises_the_limit() {
    let mut limiter =
        TenantLimiter::new(budget(100, "day"), json!({}), "UTC", "2027-01-01T12:00:00Z");
    limiter.adjust("k", limiter.now.wall, -30);
    let request = limiter.request("k", 10, 1_000, 1).unwrap();
    assert_eq!(request.1.cap, Some(90));
    limiter.settle("k", request, 10, 90);
    limiter.adjust("k", at("2026-12-31T23:59:59Z"), -50);
    assert_eq!(limiter.quota_status("k")[0]["budgets"][0]["spent"], 70);
}

#[test]
fn a_request_with_no_cap_of_its_own_takes_a_third_but_no_less_than_its_minimum() {
    for (tokens, caps) in
        [(100_000, &[32_768; 3][..]), (30_000, &[9_896; 3]), (9_000, &[4_096; 2]), (500, &[490])]
    {
        let mut limiter =
            TenantLimiter::new(budget(tokens, "day"), json!({}), "UTC", "2027-01-01T00:00:00Z");
        let granted = std::iter::from_fn(|| {
            let request = QuotaRequest { min_cap: 4_096, ..limiter.new_request(10, 32_768, 1) };
            limiter.admit("k", request).ok()?.1.cap
        });
        assert_eq!(granted.collect::<Vec<_>>(), caps);
    }
}

#[test]
fn expected_output_is_taken_from_a_rate_and_others_wait_for_its_refund() {
    let mut limiter = TenantLimiter::new(
        json!({"tokens_per_minute": 600}),
        json!({}),
        "UTC",
        "2027-01-01T00:00:00Z",
    );
    let ask = |limiter: &mut TenantLimiter| {
        let request = limiter.new_request(10, 64_000, 1);
        limiter.admit("k", QuotaRequest { expected_tokens: 410, refundable_tokens: 400, ..request })
    };
    let (first, second) = (ask(&mut limiter).unwrap(), ask(&mut limiter).unwrap());
    assert!(matches!(ask(&mut limiter), Err(Denial::Held(scope, _)) if scope == Scope::tenant()));
    limiter.settle("k", first, 10, 5);
    let third = ask(&mut limiter).unwrap();
    limiter.settle("k", second, 10, 4_000);
    assert!(matches!(ask(&mut limiter), Err(Denial::Rate { .. })));
    limiter.settle("k", third, 10, 5);
}

#[test]
fn a_request_that_fits_waits_behind_older_ones_unless_it_takes_nothing() {
    let limits = json!({"budgets": [{"cost": "1.00", "per": "day"}]});
    let mut limiter = TenantLimiter::new(json!({}), limits, "UTC", "2027-01-01T00:00:00Z");
    let waiters_ahead = WaitersAhead::at([1]);
    let behind = QuotaRequest { waiters_ahead, ..limiter.new_request(1, 1, 1) };
    assert!(
        matches!(limiter.admit("k", behind), Err(Denial::Held(scope, _)) if scope.key_id() == Some("k"))
    );
    let nothing = Money::from_billionths(0);
    let free = Ceiling { input: nothing, output: nothing, fixed: nothing };
    assert!(limiter.admit("k", QuotaRequest { price: Some(free), ..behind }).is_ok());
}

#[test]
fn a_clock_that_is_put_right_finds_each_period_as_the_ledger_has_it() {
    let mut limiter =
        TenantLimiter::new(budget(100, "month"), json!({}), "UTC", "2027-01-10T00:00:00Z");
    for (time, used, spent) in
        [("01-10", 60, 60), ("02-11", 7, 7), ("01-10", 20, 80), ("02-01", 2, 9)]
    {
        limiter.now.wall = at(&format!("2027-{time}T00:00:00Z"));
        let request = limiter.request("k", 1, 1, 1).unwrap();
        assert_eq!(request.1.counted_at, limiter.now.wall);
        limiter.settle("k", request, used, 0);
        assert_eq!(limiter.quota_status("k")[0]["budgets"][0]["spent"], spent, "on {time}");
    }
}

#[test]
fn a_key_s_account_is_dropped_once_it_has_nothing_to_remember_or_the_key_is_gone() {
    let mut limiter = TenantLimiter::new(
        json!({}),
        json!({"requests_per_minute": 2}),
        "UTC",
        "2027-01-01T00:00:00Z",
    );
    for key in ["idle", "revoked"] {
        let request = limiter.request(key, 1, 1, 1).unwrap();
        limiter.settle(key, request, 1, 1);
    }
    limiter.request("running", 1, 1, 1).unwrap();
    for expected in ["revoked", "idle"] {
        let forgotten = limiter
            .quota_state
            .forget_idle(limiter.now.tick, |scope| scope.key_id() != Some("idle"));
        assert_eq!(forgotten, [Scope::key(&expected.into())]);
        limiter.wait(Duration::from_secs(31));
    }
}

#[test]
fn a_request_must_fit_its_end_user_s_its_model_s_and_its_tag_s_limits() {
    let tenant =
        json!({"per_end_user": budget(100, "day"), "per_tag": {"team=search": budget(70, "week")}});
    let key = json!({"per_model": {"big": {"requests_per_minute": 1}}});
    let mut limiter = TenantLimiter::new(tenant, key, "UTC", "2027-01-01T12:00:00Z");
    let request = limiter.request("k ann big search", 10, 1_000, 1).unwrap();
    assert_eq!(request.1.cap, Some(60));
    limiter.settle("k ann big search", request, 10, 60);

    let mut refusal = |caller| match limiter.request(caller, 40, 1, 1) {
        Err(Denial::Spent(message, _) | Denial::Rate { message, .. }) => message,
        other => format!("{:?}", other.map(|(_, grant)| grant.cap)),
    };
    let of_ann = "The tenant's day budget of 100 tokens for the end user 'ann' has 70 spent and 0 held, and resets at 2027-01-02T00:00:00.000Z.";
    assert!(refusal("other ann small").ends_with(of_ann));
    assert!(
        refusal("k bob small search")
            .contains("week budget of 70 tokens for the tag 'team=search'")
    );
    assert!(
        refusal("k bob big")
            .starts_with("The key's limit of 1 requests_per_minute for the model 'big' is reached")
    );
    assert_eq!(refusal("other bob big maps"), "Ok(Some(1))");
}

#[test]
fn an_end_user_is_forgotten_once_idle_and_finds_their_spend_again() {
    let each = json!({"requests_per_minute": 1, "budgets": [{"tokens": 100, "per": "day"}]});
    let mut limiter =
        TenantLimiter::new(json!({"per_end_user": each}), json!({}), "UTC", "2027-01-01T12:00:00Z");
    for number in 0..1_000 {
        let caller = format!("k {number}");
        let request = limiter.request(&caller, 10, 50, 1).unwrap();
        limiter.settle(&caller, request, 10, 50);
    }
    limiter.request("k busy", 1, 1, 1).unwrap();
    for (seconds, accounts) in [(59, 1_003), (2, 3)] {
        limiter.wait(Duration::from_secs(seconds));
        limiter.quota_state.forget_idle(limiter.now.tick, |_| false);
        assert_eq!(limiter.quota_state.accounts.len(), accounts);
    }
    assert!(limiter.quota_state.to_review.len() <= 1);
    assert_eq!(limiter.request("k 7", 10, 50, 1).unwrap().1.cap, Some(30));
}
