//! The scripts, held to the same verdicts as the quota state in memory. The interop suite runs these with a real Valkey.

use std::borrow::Cow;
use std::slice::from_ref;
use std::sync::LazyLock;
use std::time::Instant;

use fastrand::Rng;
use serde_json::json;
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::{Ceiling, Money};
use tacho_core::quota::limits::Limits;
use tacho_core::quota::{
    Denial, EffectiveLimits, Now, OwnLimits, Purpose, QuotaRequest, QuotaState,
};

use super::*;
use crate::cluster::valkey::Session;
use crate::config::Config;

/// Each is a key's id, an end user and a model.
const CALLERS: [&str; 4] = ["a ann big", "a bob small", "b ann small", "c bob big"];

static KEY_IDS: LazyLock<[Arc<str>; 3]> = LazyLock::new(|| ["a", "b", "c"].map(Arc::from));
const PRICE: Ceiling = Ceiling {
    input: Money::from_billionths(333_333_333),
    output: Money::from_billionths(777_777_777),
    fixed: Money::from_billionths(0),
};

/// Valkey beside a quota state, with a ledger that both are loaded from and a calendar that moves only when told to.
struct Pair {
    valkey: Valkey,
    _session: Session,
    quota_state: QuotaState,
    limits: [Limits; 2],
    zone: Zone,
    now: Now,
    lease: Duration,
    /// Each with whether it has been shipped.
    ledger: Vec<(HoldRecord, bool)>,
}

impl Pair {
    async fn new(limits: [serde_json::Value; 2], zone: &str) -> Pair {
        let url = std::env::var("TACHO_TEST_VALKEY").expect("TACHO_TEST_VALKEY is not set");
        let file =
            format!("[cluster]\npostgres_url = \"postgres://u@unused\"\nvalkey_url = {url:?}");
        let settings = Config::parse(file.as_bytes(), &|_| None).unwrap().cluster.unwrap();
        let valkey = Valkey::new(&settings.valkey, &rand::random::<u64>().to_string()).unwrap();
        let session = valkey.open(&[], tokio::sync::mpsc::channel(1).0).await.unwrap();
        let mut warm = redis::cmd("HSET");
        valkey.call::<()>(warm.arg(valkey.name("epoch")).arg("ready_at").arg(0)).await.unwrap();
        let wall = serde_json::from_value(json!("2027-02-26T00:00:00Z")).unwrap();
        Pair {
            valkey,
            _session: session,
            quota_state: QuotaState::default(),
            limits: limits.map(|json| serde_json::from_value(json).unwrap()),
            zone: zone.to_owned().try_into().unwrap(),
            now: Now { wall, tick: Instant::now() },
            lease: Duration::from_secs(600),
            ledger: Vec::new(),
        }
    }

    fn scripts(&self) -> Scripts<'_> {
        Scripts { valkey: &self.valkey, tenant: "tenant", lease: self.lease }
    }

    fn spent(&self, scope: &Scope, only_shipped: bool) -> [Spend; 4] {
        self.zone.windows_at(self.now.wall).each.map(|window| {
            let mut sum = Spend::default();
            for (hold_record, _) in
                self.ledger.iter().filter(|&&(_, is_shipped)| is_shipped || !only_shipped)
            {
                if window.contains(hold_record.counted_at)
                    && hold_record.scopes().any(|its| its == *scope)
                {
                    sum.add(hold_record.amount);
                }
            }
            sum
        })
    }

    async fn accounts(&self) -> Vec<String> {
        let mut list = redis::cmd("HKEYS");
        let mut names: Vec<String> =
            self.valkey.call(list.arg(self.valkey.name("{tenant}:accounts"))).await.unwrap();
        names.sort();
        names
    }

    fn all_scopes(&self) -> HashSet<Scope> {
        let of_caller = |caller| effective(&self.limits, &self.zone, caller).scopes.into_iter();
        CALLERS.into_iter().flat_map(of_caller).map(|(scope, _)| scope).collect()
    }

    /// `meanwhile` receipts are shipped after the ledger has been read, and before the reload ends.
    async fn reload(&mut self, meanwhile: usize) {
        let windows = self.zone.windows_at(self.now.wall);
        assert!(self.scripts().lock(1, false).await.unwrap());
        let spent: Vec<_> = self
            .all_scopes()
            .into_iter()
            .map(|scope| (scope.clone(), self.spent(&scope, true)))
            .collect();
        let mut counted = self.scripts().entries().await.unwrap();
        counted.retain(|id| {
            self.ledger.iter().any(|(receipt, is_shipped)| *is_shipped && receipt.id.as_str() == id)
        });
        let late = self.ship(meanwhile);
        let late = late.iter().map(RequestId::as_str).collect::<Vec<_>>();
        assert!(late.is_empty() || self.scripts().forget(&late).await.unwrap().is_none());
        assert!(
            !self.scripts().lock(2, false).await.unwrap()
                && self.scripts().lock(1, true).await.unwrap()
        );
        assert!(
            self.scripts()
                .reload(1, &windows, self.now.wall, OtherParts::Unaffected, &spent, &counted)
                .await
                .unwrap()
        );
        for (owner, _) in spent {
            self.quota_state.load(&owner, windows.clone(), self.spent(&owner, false));
        }
    }

    /// The local state reads the ledger again for each new day.
    fn wait(&mut self, duration: Duration) {
        let before = self.zone.windows_at(self.now.wall);
        self.now.wall = self.now.wall.after(duration);
        let windows = self.zone.windows_at(self.now.wall);
        if windows.each != before.each {
            for owner in self.all_scopes() {
                self.quota_state.load(&owner, windows.clone(), self.spent(&owner, false));
            }
        }
    }

    fn ship(&mut self, most: usize) -> Vec<RequestId> {
        let waiting = self.ledger.iter_mut().filter(|(_, is_shipped)| !is_shipped).take(most);
        waiting.map(|(receipt, is_shipped)| (*is_shipped = true, receipt.id).1).collect()
    }

    async fn ask(
        &mut self,
        key: &str,
        input: u64,
        cap: u64,
        generations: u64,
    ) -> Result<(HoldRecord, Grant), Denial> {
        let request = self.new_request(input, cap, generations);
        self.admit(key, request).await
    }

    fn new_request(&self, input: u64, cap: u64, generations: u64) -> QuotaRequest {
        let id = RequestId::new(self.now.wall, rand::random());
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

    /// A request that is told to wait leaves at once.
    async fn admit(&mut self, key: &str, ask: QuotaRequest) -> Result<(HoldRecord, Grant), Denial> {
        let answer = self.admit_or_wait(key, ask).await;
        if matches!(answer, Err(Denial::Held(..))) {
            self.leave(key, ask).await;
        }
        answer
    }

    async fn leave(&mut self, key: &str, ask: QuotaRequest) {
        let unused = effective(&self.limits, &self.zone, key)
            .hold_record(&ask, &Grant { cap: None, counted_at: ask.started_at });
        self.quota_state.release(ask.id);
        self.scripts().settle(&[unused], Kind::Budgeted).await.unwrap();
    }

    async fn admit_or_wait(
        &mut self,
        key: &str,
        ask: QuotaRequest,
    ) -> Result<(HoldRecord, Grant), Denial> {
        let terms = &effective(&self.limits, &self.zone, key);
        let query =
            Query { scopes: &terms.scopes, zone: &self.zone, now: self.now.wall, ask: Some(&ask) };
        let Reply { verdict, views, waiters_ahead, .. } =
            self.scripts().admit(&query, true).await.unwrap();
        let ask = QuotaRequest { waiters_ahead, ..ask };
        let shared = match verdict {
            Verdict::Granted(grant) => Ok(grant),
            _ => Err(QuotaState::of(&views, &self.zone, self.now)
                .admit(terms, &ask, self.now)
                .unwrap_err()),
        };
        assert_eq!(shared, self.quota_state.admit(terms, &ask, self.now));
        shared.map(|grant| (terms.hold_record(&ask, &grant), grant))
    }

    fn end(&mut self, hold_record: HoldRecord, input: u64, output: u64) -> HoldRecord {
        let cost = PRICE.cost(input, output).billionths().into();
        let amount = Spend { tokens: (input + output).into(), cached: (input / 2).into(), cost };
        let end_user = hold_record.parts.iter().find_map(Scope::end_user);
        let model = hold_record
            .parts
            .iter()
            .find_map(|part| part.as_str().split_once("/m"))
            .map(|(_, name)| name);
        let labels = Labels { end_user, model, ..Labels::of_owner(Some(&hold_record.key_id)) };
        self.quota_state.settle(hold_record.id, &labels, hold_record.counted_at, amount);
        let used = HoldRecord { amount, ..hold_record };
        self.ledger.push((used.clone(), false));
        used
    }

    /// Of one of the caller's scopes: in Valkey, then in the quota state.
    async fn quota_statuses(&mut self, caller: &str, position: usize) -> [serde_json::Value; 2] {
        let scopes = effective(&self.limits, &self.zone, caller).scopes;
        let query = Query {
            scopes: &scopes[position..=position],
            zone: &self.zone,
            now: self.now.wall,
            ask: None,
        };
        let views = self.scripts().admit(&query, true).await.unwrap().views;
        let (scope, limits) = &scopes[position];
        let terms = OwnLimits { scope, limits, zone: &self.zone };
        [&mut QuotaState::of(&views, &self.zone, self.now), &mut self.quota_state]
            .map(|quota_state| json!(quota_state.quota_status(terms, self.now).unwrap()))
    }
}

fn effective<'a>(limits: &'a [Limits; 2], zone: &'a Zone, caller: &'a str) -> EffectiveLimits<'a> {
    let mut words = caller.split(' ');
    let (key, end_user, model) = (words.next(), words.next(), words.next());
    let key_id = KEY_IDS.iter().find(|id| Some(&***id) == key).unwrap();
    let labels = Labels { end_user, model, ..Labels::of_owner(Some(key_id)) };
    let mut effective = EffectiveLimits::new(&limits[0], key_id, &limits[1], zone);
    for (owner, limits) in labels.owners().zip(limits) {
        effective.scopes.extend(
            limits
                .parts_for(&labels)
                .filter_map(|part| Some((owner.with(part), Cow::Borrowed(limits.of_part(part)?)))),
        );
    }
    effective
}

fn total(tokens: u64) -> [serde_json::Value; 2] {
    [json!({"budgets": [{"tokens": tokens, "per": "total"}]}), json!({})]
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn the_scripts_agree_with_the_local_state_whatever_is_repeated_lost_or_reloaded() {
    let tenant = json!({"concurrency": 6, "budgets": [{"tokens": 9_000, "per": "day"}, {"cost": "0.06", "per": "month"}], "per_end_user": {"budgets": [{"tokens": 7_000, "per": "day"}]}});
    let key = json!({"budgets": [{"tokens": 12_000, "per": "week", "count_cached": false}], "per_model": {"big": {"budgets": [{"tokens": 6_000, "per": "day"}]}}});
    let (mut lowered, mut held, mut spent, mut fallen_back) = (0, 0, 0, 0);
    for (seed, zone) in
        ["America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"].into_iter().enumerate()
    {
        let (mut random, mut running) =
            (Rng::with_seed(seed as u64), Vec::<(HoldRecord, u64, u64)>::new());
        let mut pair = Pair::new([tenant.clone(), key.clone()], zone).await;
        pair.reload(0).await;
        for _ in 0..2_500 {
            pair.wait(Duration::from_secs(random.u64(..3_000)));
            let key = CALLERS[random.usize(..CALLERS.len())];
            match random.u8(..100) {
                0 => {
                    let mut flush = redis::cmd("DEL");
                    pair.valkey
                        .call::<()>(flush.arg(pair.valkey.name("{tenant}:accounts")))
                        .await
                        .unwrap();
                    let holds = running
                        .iter()
                        .map(|(hold_record, input, _)| (hold_record.clone(), *input))
                        .collect::<Vec<_>>();
                    pair.scripts().renew(&holds).await.unwrap();
                    pair.ship(usize::MAX);
                    pair.reload(0).await;
                }
                1..5 => pair.reload(random.usize(..3)).await,
                5..12 => {
                    let shipped = pair.ship(random.usize(1..5));
                    let ids = shipped.iter().map(RequestId::as_str).collect::<Vec<_>>();
                    // The replica may die before it says so.
                    if !ids.is_empty() && random.bool() {
                        pair.scripts().forget(&ids).await.unwrap().unwrap();
                    }
                }
                12..60 => {
                    let (input, cap, generations) =
                        (random.u64(1..300), random.u64(1..3_000), random.u64(1..3));
                    let mut request = pair.new_request(input, cap, generations);
                    request.max_input += random.choice([0, 0, 0, 2_500]).unwrap();
                    request.min_cap = random.choice([cap, cap, cap.min(200)]).unwrap();
                    if random.u8(..4) == 0
                        && let Ok((hold_record, _)) = pair.admit(key, request).await
                    {
                        let price = Ceiling {
                            output: Money::from_billionths(2_333_333_333),
                            fixed: Money::from_billionths(77_777),
                            ..PRICE
                        };
                        request = QuotaRequest {
                            purpose: Purpose::Fallback,
                            price: Some(price),
                            required_cap: request.min_cap,
                            ..request
                        };
                        let answer = pair.admit(key, request).await;
                        fallen_back += usize::from(answer.is_ok());
                        if matches!(answer, Err(Denial::Spent(..))) {
                            running.push((hold_record, input, 1));
                        }
                        running.extend(answer.map(|(hold_record, _)| (hold_record, input, 1)));
                        continue;
                    }
                    match pair.admit(key, request).await {
                        Ok((hold_record, grant)) => {
                            lowered += usize::from(grant.cap < Some(cap));
                            running.push((hold_record, input, grant.cap.unwrap() * generations));
                        }
                        Err(Denial::Held(..)) => held += 1,
                        Err(Denial::Spent(..)) => spent += 1,
                        Err(other) => assert_eq!(running.len(), 6, "{other:?}"),
                    }
                }
                _ if running.is_empty() => {}
                ending => {
                    let (hold_record, input, most) =
                        running.swap_remove(random.usize(..running.len()));
                    let used = pair.end(hold_record, input, random.u64(..=most));
                    if ending < 64 {
                        // Its settlement is lost, which shows when its receipt is shipped.
                        pair.ship(usize::MAX);
                        let unsettled = pair.scripts().forget(&[used.id.as_str()]).await.unwrap();
                        assert_eq!(unsettled, Some(vec![0]));
                        pair.reload(0).await;
                    }
                    for _ in 0..[0, 2, 1][usize::from(ending >= 64) + usize::from(ending >= 70)] {
                        assert!(
                            !pair.scripts().settle(from_ref(&used), Kind::Budgeted).await.unwrap()
                        );
                    }
                }
            }
            let scopes = effective(&pair.limits, &pair.zone, key).scopes.len();
            for position in 0..scopes {
                let [shared, own] = pair.quota_statuses(key, position).await;
                assert_eq!(shared, own, "seed {seed}");
            }
        }
    }
    assert!(
        lowered > 20 && held > 20 && spent > 20 && fallen_back > 20,
        "{lowered} lowered, {held} held, {spent} spent, {fallen_back} fallen back"
    );
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn the_last_billionth_counts_in_a_sum_beyond_what_a_double_holds() {
    let limits = json!({"budgets": [{"cost": "9000000000.00", "per": "total"}]});
    let mut pair = Pair::new([limits, json!({})], "UTC").await;
    let amount = Spend { cost: 9_000_000_000_000_000_000 - 1_110, ..Spend::default() };
    let id = RequestId::new(Timestamp::default(), 0);
    pair.ledger.push((
        HoldRecord { id, key_id: "a".into(), parts: Vec::new(), counted_at: pair.now.wall, amount },
        true,
    ));
    pair.reload(0).await;
    assert!(matches!(pair.ask("a", 1, 1, 1).await, Err(Denial::Spent(..))));
    pair.ledger[0].0.amount.cost -= 1;
    pair.reload(0).await;
    assert_eq!(pair.ask("a", 1, u64::MAX, 1).await.unwrap().1.cap, Some(1));
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn a_hold_runs_out_and_a_late_settlement_is_still_charged() {
    let mut pair = Pair::new(total(100), "UTC").await;
    pair.lease = Duration::ZERO;
    pair.reload(0).await;
    let (hold_record, _) = pair.ask("a", 10, 50, 1).await.unwrap();
    assert_eq!(pair.quota_statuses("a", 0).await[0]["budgets"][0]["held"], 0);
    let used = pair.end(hold_record, 10, 120);
    assert!(pair.scripts().settle(from_ref(&used), Kind::Budgeted).await.unwrap());
    assert_eq!(pair.quota_statuses("a", 0).await[0]["budgets"][0]["spent"], 130);
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn entries_are_bounded_and_what_they_leave_out_stays_counted() {
    let mut pair = Pair::new(total(1_000_000), "UTC").await;
    pair.reload(0).await;
    let amount = Spend { tokens: 1, ..Spend::default() };
    let all = (0..51_000)
        .map(|_| {
            let id = RequestId::new(pair.now.wall, rand::random());
            HoldRecord {
                id,
                key_id: "a".into(),
                parts: Vec::new(),
                counted_at: pair.now.wall,
                amount,
            }
        })
        .collect::<Vec<_>>();
    for kind in [Kind::Budgeted, Kind::PerhapsRepeated] {
        for some in all.chunks(250) {
            pair.scripts().settle(some, kind).await.unwrap();
        }
    }
    assert_eq!(pair.scripts().entries().await.unwrap().len(), 50_000);
    pair.reload(0).await;
    assert_eq!(pair.quota_statuses("a", 0).await[0]["budgets"][0]["spent"], 51_000);
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn no_replica_s_younger_request_goes_before_the_oldest_waiter() {
    let mut pair = Pair::new(total(100), "UTC").await;
    pair.reload(0).await;
    let (running, _) = pair.ask("a", 10, 10, 1).await.unwrap();
    let large = pair.new_request(10, 80, 1);
    assert!(matches!(pair.admit_or_wait("b", large).await, Err(Denial::Held(..))));
    pair.now.wall = pair.now.wall.after(Duration::from_secs(1));
    assert!(matches!(pair.ask("c", 1, 1, 1).await, Err(Denial::Held(..))));

    let used = pair.end(running, 1, 1);
    pair.scripts().settle(&[used], Kind::Budgeted).await.unwrap();
    assert!(matches!(pair.ask("c", 1, 1, 1).await, Err(Denial::Held(..))));
    assert!(pair.admit("b", large).await.is_ok());
    assert!(pair.ask("c", 1, 1, 1).await.is_ok());
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn counters_that_a_wrong_clock_turned_are_read_again() {
    let mut pair =
        Pair::new([json!({"budgets": [{"tokens": 100, "per": "month"}]}), json!({})], "UTC").await;
    pair.reload(0).await;
    let (hold_record, _) = pair.ask("a", 10, 50, 1).await.unwrap();
    let used = pair.end(hold_record, 10, 50);
    pair.scripts().settle(&[used], Kind::Budgeted).await.unwrap();

    let right_time = pair.now.wall;
    let scopes = [(Scope::tenant(), Cow::Borrowed(&pair.limits[0]))];
    for (now, is_loaded) in
        [(right_time.after(Duration::from_secs(32 * 86_400)), true), (right_time, false)]
    {
        let query = Query { scopes: &scopes, zone: &pair.zone, now, ask: None };
        let verdict = pair.scripts().admit(&query, true).await.unwrap().verdict;
        assert_eq!(!matches!(verdict, Verdict::Unloaded(_)), is_loaded);
    }
    pair.reload(0).await;
    assert_eq!(pair.quota_statuses("a", 0).await[0]["budgets"][0]["spent"], 60);
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn idle_accounts_and_a_deleted_tenant_s_keys_are_removed() {
    let mut pair = Pair::new([json!({"concurrency": 9}), json!({})], "UTC").await;
    let (first, _) = pair.ask("a", 1, 1, 1).await.unwrap();
    let (second, _) = pair.ask("b", 1, 1, 1).await.unwrap();
    pair.scripts().settle(&[first], Kind::Unbudgeted).await.unwrap();
    pair.scripts()
        .evict(&[
            (Scope::key(&KEY_IDS[0]), false),
            (Scope::key(&KEY_IDS[1]), true),
            (Scope::tenant(), true),
        ])
        .await
        .unwrap();
    assert_eq!(pair.accounts().await, ["#epoch", "@", "b"]);
    pair.scripts().settle(&[second], Kind::Unbudgeted).await.unwrap();
    pair.scripts().evict(&[(Scope::tenant(), true)]).await.unwrap();
    assert!(pair.accounts().await.is_empty());
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn an_end_user_s_account_goes_when_idle_and_is_read_again_with_what_is_not_shipped() {
    let each = json!({"per_end_user": {"budgets": [{"tokens": 100, "per": "day"}]}});
    let mut pair = Pair::new([each, json!({})], "UTC").await;
    pair.reload(0).await;
    let (of_ann, _) = pair.ask(CALLERS[0], 10, 50, 1).await.unwrap();
    let used = pair.end(of_ann, 10, 50);
    pair.scripts().settle(&[used], Kind::Budgeted).await.unwrap();
    pair.ask(CALLERS[1], 10, 50, 1).await.unwrap();
    let people = async |pair: &Pair| {
        pair.accounts().await.iter().filter(|name| name.starts_with('~')).count()
    };
    assert!(!pair.accounts().await.concat().contains("ann"));
    for (crowd, left) in [(2, 2), (1, 1)] {
        let idle = IdleTimes { crowd, in_a_crowd: Duration::ZERO, ..END_USER_IDLE_AFTER };
        pair.scripts().evict_end_users(idle, 100).await.unwrap();
        assert_eq!(people(&pair).await, left);
    }

    let unloaded = async |pair: &Pair, caller| {
        let scopes = effective(&pair.limits, &pair.zone, caller).scopes;
        let query = Query { scopes: &scopes, zone: &pair.zone, now: pair.now.wall, ask: None };
        match pair.scripts().admit(&query, false).await.unwrap().verdict {
            Verdict::Unloaded(scopes) => scopes.iter().map(Scope::as_str).collect(),
            _ => String::new(),
        }
    };
    assert_eq!(
        [unloaded(&pair, CALLERS[0]).await, unloaded(&pair, CALLERS[1]).await],
        ["@/uann", ""]
    );
    pair.reload(0).await;
    assert_eq!(pair.ask(CALLERS[0], 10, 50, 1).await.unwrap().1.cap, Some(30));

    let windows = pair.zone.windows_at(pair.now.wall);
    assert!(pair.scripts().lock(1, false).await.unwrap());
    assert!(
        pair.scripts()
            .reload(1, &windows, pair.now.wall, OtherParts::Outdated, &[], &[])
            .await
            .unwrap()
    );
    assert_eq!(unloaded(&pair, CALLERS[1]).await, "@/ubob");
}
