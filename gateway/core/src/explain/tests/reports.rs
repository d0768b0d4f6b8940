use std::sync::Arc;

use serde_json::{Value, json};

use super::receipt;
use crate::explain::capacity::{Capacity, CapacityBuilder};
use crate::explain::costs::{Alternative, CostBuilder, UpstreamCost};
use crate::explain::slo::{Objectives, Slo, Verdict};
use crate::explain::sweep::level_of;
use crate::meter::receipt::Receipt;
use crate::pricing::{Price, RateCard};

const HOUR_MS: i64 = 3_600_000;
const SLO: Slo = Slo { ttft_ms: Some(500.0), itl_ms: Some(50.0), target: 0.95 };

/// Of an hour that costs 3,600, so a second costs 1. The hosted model takes 100 and 1,000 for a million tokens.
fn costs(mut receipts: Vec<Receipt>) -> UpstreamCost {
    let price: Price =
        serde_json::from_value(json!({"input": 100, "cached_input": 10, "output": 1_000})).unwrap();
    let alternative = Alternative { model: "hosted".into(), card: RateCard::from(price).into() };
    let period = HOUR_MS * 1_000..2 * HOUR_MS * 1_000;
    let mut builder =
        CostBuilder::new("gpu".into(), "3600".parse().unwrap(), Some(alternative), period);
    receipts.sort_by_key(|receipt| receipt.started_at);
    for receipt in &receipts {
        builder.add(receipt, &receipt.tenant);
    }
    builder.finish(None)
}

fn rows(report: &UpstreamCost) -> Value {
    report.rows.iter().map(|row| json!([row.name, row.requests, row.cost])).collect()
}

#[test]
fn time_is_shared_equally_among_the_requests_of_each_moment() {
    let failed_here = json!([
        {"upstream": "gpu", "reason": "least_busy", "in_flight": 0, "ms": 4_000.0, "error": "first_token_timeout"},
        {"upstream": "other", "reason": "failover", "in_flight": 0, "ms": 50_000.0},
    ]);
    let report = costs(vec![
        receipt(HOUR_MS - 7_000, 1_000.0, 10_000.0, json!({"tenant": "early"})),
        receipt(HOUR_MS + 100_000, 10_000.0, 100_000.0, json!({})),
        receipt(HOUR_MS + 160_000, 10_000.0, 60_000.0, json!({"tenant": "rival"})),
        receipt(
            HOUR_MS + 900_000,
            5_000.0,
            54_000.0,
            json!({"tenant": "moved", "upstream": "other", "attempts": failed_here}),
        ),
    ]);
    let expected = json!([
        ["acme", 1, "80.00"],
        ["rival", 1, "40.00"],
        ["moved", 0, "4.00"],
        ["early", 0, "3.00"],
        [null, 0, "3473.00"]
    ]);
    assert_eq!(rows(&report), expected);
    assert!(report.at_full_use.is_none() && report.unknown[0].contains("2 requests"), "{report:?}");
}

#[test]
fn rows_equal_a_count_by_the_millisecond_and_add_up_to_the_bill() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..20 {
        let tenants = ["a", "b", "c"];
        let spans: Vec<_> = (0..40)
            .map(|_| (random.usize(..3), random.i64(-300..3_000), random.i64(1..400)))
            .collect();
        let mut expected = [0.0; 3];
        for ms in 0..3_400 {
            let running: Vec<_> = spans
                .iter()
                .filter(|(_, start, length)| (*start..start + length).contains(&ms))
                .collect();
            for (tenant, ..) in &running {
                expected[*tenant] += 0.001 / running.len() as f64;
            }
        }
        let of_span = |&(tenant, start, length): &(usize, i64, i64)| {
            receipt(
                HOUR_MS + start,
                length as f64 / 3.0,
                length as f64,
                json!({"tenant": tenants[tenant]}),
            )
        };
        let report = costs(spans.iter().map(of_span).collect());
        for (tenant, expected) in tenants.iter().zip(expected) {
            let row = report.rows.iter().find(|row| row.name.as_deref() == Some(tenant)).unwrap();
            assert!((row.cost.as_f64() - expected).abs() < 1e-8, "{row:?} against {expected}");
        }
        assert_eq!(
            report.rows.iter().map(|row| row.cost.billionths()).sum::<i64>(),
            report.cost.billionths()
        );
    }
}

#[test]
fn tokens_are_priced_as_they_are_at_full_use_and_against_a_hosted_model() {
    // Twenty alone take 1 s and 9 s each. Five batches of four take 4 s and 12 s each.
    let alone = (0..20).map(|turn| receipt(HOUR_MS + turn * 10_000, 1_000.0, 10_000.0, json!({})));
    let batched = (0..20)
        .map(|turn| receipt(HOUR_MS + 500_000 + turn / 4 * 16_000, 4_000.0, 16_000.0, json!({})));
    let report = json!(costs(alone.chain(batched).collect()));
    assert_eq!(report["utilization"], 0.0778);
    // Prefill has 40 of the 280 busy seconds, for 40,000 tokens. Decoding has the rest, for 4,000.
    assert!(report["per_million"]["input"].as_str().unwrap().starts_with("12857.14"));
    assert!(report["per_million"]["output"].as_str().unwrap().starts_with("771428.57"));
    let full_use = &report["at_full_use"];
    assert_eq!(
        json!([
            full_use["concurrency"],
            full_use["cost"],
            full_use["per_million"]["input"],
            full_use["per_million"]["output"]
        ]),
        json!([4, "160.00", "1000.00", "30000.00"])
    );
    let break_even = json!({"model": "hosted", "hosted_cost": "8.00", "traffic_multiple": 450.0, "requests_per_hour": 18_000.0, "share_of_full_use": 20.0});
    assert_eq!(report["break_even"], break_even);
}

/// Each step is so many requests at once, so many times, which `make` gives their receipts.
fn capacity(
    steps: &[(i64, i64)],
    refusals: &[(i64, u64)],
    make: impl Fn(i64, i64, i64) -> Receipt,
) -> Capacity {
    let objectives = Objectives::from([("chat".into(), SLO)]);
    let mut builder = CapacityBuilder::new("gpu".into(), 0..HOUR_MS * 1_000);
    for &(at_ms, count) in refusals {
        builder.add_refusals("chat".into(), at_ms * 1_000, count);
    }
    let batches = steps.iter().flat_map(|&(at_once, rounds)| (0..rounds).map(move |_| at_once));
    for (batch, at_once) in (0..).zip(batches) {
        for position in 0..at_once {
            builder.add(&make(batch * 10_000, at_once, position), &objectives);
        }
    }
    builder.finish(&[Arc::from("chat")], &objectives).pop().unwrap()
}

/// Tokens come every 11 ms for each request that runs, so the objective holds up to 4.
fn batching(start_ms: i64, at_once: i64, _: i64) -> Receipt {
    receipt(start_ms, 100.0, 100.0 + 99.0 * 11.0 * at_once as f64, json!({}))
}

#[test]
fn capacity_is_the_highest_concurrency_that_holds_once_a_higher_one_has_broken() {
    let report = capacity(&[(1, 20), (2, 10), (4, 5), (6, 4), (8, 1)], &[], batching);
    let levels: Vec<_> =
        report.levels.iter().map(|level| (level.concurrency, level.goodput)).collect();
    assert_eq!(levels, [(1, Some(1.0)), (2, Some(1.0)), (4, Some(1.0)), (6, Some(0.0)), (8, None)]);
    assert_eq!(
        (report.holds_at, report.breaks_at, report.concurrency, report.headroom),
        (Some(4), Some(6), Some(4), Some(4.0))
    );

    for (steps, holds_at, reason) in [
        (&[(1, 20), (2, 10), (8, 1)][..], Some(2), "never reached"),
        (&[(1, 10), (2, 5)], None, "too few samples"),
        (&[(8, 3)], None, "has met the target"),
    ] {
        let report = capacity(steps, &[], batching);
        assert_eq!((report.holds_at, report.concurrency, report.headroom), (holds_at, None, None));
        assert!(report.unknown.unwrap().contains(reason));
    }
}

#[test]
fn failed_abandoned_and_refused_requests_count_against_it() {
    for (outcome, failed, abandoned) in [("failed", 10, 0), ("cancelled", 0, 10)] {
        let second_is_lost = |start_ms, _, position| {
            receipt(
                start_ms,
                100.0,
                1_000.0,
                json!({"outcome": if position == 1 { outcome } else { "ok" }}),
            )
        };
        let report = capacity(&[(1, 20), (2, 10)], &[], second_is_lost);
        assert_eq!(
            (report.levels[1].failed, report.levels[1].abandoned, report.concurrency),
            (failed, abandoned, Some(1))
        );
    }
    let report = capacity(&[(2, 10)], &[(500, 25)], batching);
    assert_eq!(
        (report.levels[1].refused, report.breaks_at, report.concurrency),
        (25, Some(3), Some(2))
    );
}

#[test]
fn a_queue_neither_lowers_the_advice_nor_raises_it_beyond_what_the_engine_has_run() {
    // Two run, and each further two wait 400 ms more. All end together.
    let queueing = |start_ms, _, position: i64| {
        let waited = (position / 2 * 400) as f64;
        let attempts = json!([{"upstream": "gpu", "reason": "only", "in_flight": 0, "ms": 400.0}]);
        receipt(start_ms, waited + 50.0, waited + 400.0, json!({"attempts": attempts}))
    };
    let report = capacity(&[(2, 10), (4, 10), (8, 10)], &[], queueing);
    assert_eq!((report.holds_at, report.concurrency), (Some(4), Some(2)), "{report:?}");
}

#[test]
fn a_request_that_was_not_timed_is_judged_only_where_its_whole_time_settles_it() {
    let blocking = |total_ms: f64| json!({"latency": {"total_ms": total_ms, "itl_ms": {}}});
    let waited = json!({"latency": {"budget_wait_ms": 9_000.0, "ttft_ms": 9_100.0, "ttft_source": "gateway", "total_ms": 10_000.0, "itl_ms": {"mean": 9.0}}});
    for (more, verdict) in [
        (blocking(400.0), Some(Verdict::Met)),
        (blocking(3_000.0), None),
        (blocking(6_000.0), Some(Verdict::Slow)),
        (waited, Some(Verdict::Met)),
        (json!({"outcome": "failed", "error": {"code": "context_length_exceeded"}}), None),
    ] {
        assert_eq!(SLO.judge(&receipt(0, 100.0, 1_000.0, more)), verdict);
    }
}

#[test]
fn levels_cover_every_concurrency_once() {
    assert_eq!(
        [16, 17, 20, 21, 32, 33].map(level_of),
        [(16, 16), (17, 20), (17, 20), (21, 24), (29, 32), (33, 40)]
    );
}
