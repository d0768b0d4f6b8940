//! The dashboard's traffic: refusals, waits, unknowns and periods.

use crate::management::run;
use crate::support::*;

#[track_caller]
fn traffic(tacho: &Tacho, query: &str) -> Value {
    let reply = tacho.admin.get(&format!("/admin/v1/traffic?{query}"));
    assert_eq!(reply.status, 200, "{}", reply.text());
    reply.json()
}

fn envelope(tacho: &Tacho) -> Value {
    tacho.admin.get("/admin/v1/envelope").json()["data"][0].take()
}

fn sum_of_steps(traffic: &Value, field: &str) -> u64 {
    let steps = traffic["data"].as_array().unwrap();
    steps.iter().map(|point| point[field].as_u64().unwrap()).sum()
}

/// Compares a total with the usage of the period that its report names, and gives that usage.
#[track_caller]
pub fn assert_agrees_with_usage(tacho: &Tacho, query: &str) -> Value {
    let traffic = traffic(tacho, query);
    let [from, to] = ["from", "to"].map(|end| traffic[end].as_str().unwrap());
    let mut report = tacho.admin.get(&format!("/admin/v1/usage?from={from}&to={to}")).json();
    let usage = report["data"][0].take();
    let count = |field: &str| usage[field].as_u64().unwrap();
    let amount = |value: &Value| {
        serde_json::from_value(value.clone()).map_or(0, |tacho_core::pricing::Sum(sum)| sum)
    };
    let total = json!({
        "requests": usage["requests"], "unpriced_requests": usage["unpriced_requests"],
        "input_tokens": usage["input_tokens"], "output_tokens": usage["output_tokens"],
        "cached_unknown_tokens": usage["cached_unknown_tokens"],
        "estimated_tokens": count("estimated_input_tokens") + count("estimated_output_tokens"),
    });
    assert_has(
        &traffic,
        json!({"truncated": false, "currency": report["currency"], "total": total}),
    );
    assert_eq!(
        amount(&traffic["total"]["cost"]),
        amount(&usage["cost"]) - amount(&usage["adjusted_cost"])
    );
    assert_eq!(sum_of_steps(&traffic, "requests"), count("requests"));
    usage
}

#[test]
fn refusals_are_counted_by_tenant_and_model_and_outlive_the_process() {
    let (upstream, mut tacho) = rig("compatible", "");
    upstream.answer(hello);
    let limits = json!({"budgets": [{"tokens": 1, "per": "day"}]});
    let poor = tacho.client_of(json!({"name": "poor", "limits": limits}), json!({}));
    for _ in 0..2 {
        assert!(tacho.chat(request(true)).has_done());
    }
    for _ in 0..28 {
        poor.post(CHAT, request(true)).assert_error(429, "insufficient_quota");
    }
    assert_has(&traffic(&tacho, "")["total"], json!({"requests": 2, "errors": 0, "refused": 28}));

    // More than the list of the latest refusals holds.
    for _ in 0..1_100 {
        assert_eq!(tacho.client.bearer("wrong").post(CHAT, request(true)).status, 401);
    }
    let unknown = with(request(true), json!({"model": "client-marker"}));
    tacho.chat(unknown).assert_error(404, "model_not_found");
    tacho.restart_with("");
    let refusals = json!([
        {"code": "invalid_api_key", "status": 401, "requests": 1_100},
        {"code": "insufficient_quota", "status": 429, "requests": 28},
        {"code": "model_not_found", "status": 404, "requests": 1},
    ]);
    let all = traffic(&tacho, "minutes=15");
    assert_has(&all["total"], json!({"requests": 2, "refused": 1_129, "unanswered": 0}));
    assert_eq!((&all["refusals"], sum_of_steps(&all, "refused")), (&refusals, 1_129));

    tacho.restart();
    for (filter, refused) in [
        ("from=2020-01-01", 1_129),
        ("tenant=poor", 28),
        ("tenant=default", 1),
        ("model=chat", 28),
        ("tenant=default&model=chat", 0),
        ("model=client-marker", 0),
        ("model=", 0),
        ("tenant=", 0),
    ] {
        assert_eq!(traffic(&tacho, filter)["total"]["refused"], refused, "{filter}");
    }
}

#[test]
fn a_time_out_in_the_queue_is_refused_and_unanswered_with_its_wait() {
    let ([upstream], tacho) =
        fleet(["concurrency = 1\nqueue = 2\ntimeouts = { queue = \"1s\" }"], "");
    let _gate = Gate::before_output(&upstream);
    let _running = tacho.client.send("POST", CHAT, request(true));
    upstream.wait_for_posts(1);
    let waiting = [(); 3].map(|()| tacho.client.send("POST", CHAT, request(true)));
    for call in waiting {
        call.finish().assert_error(429, "queue_full");
    }

    // The one that found the queue full did not wait.
    let traffic = traffic(&tacho, "tenant=default&model=chat");
    let total = json!({"requests": 0, "refused": 3, "unanswered": 2, "ttft_ms": null, "wait_ms": {"samples": 2}});
    let refusals = json!([{"code": "queue_full", "status": 429, "requests": 3}]);
    assert_has(&traffic, json!({"total": total, "refusals": refusals}));
    assert_between(&traffic["total"]["wait_ms"]["min"], 1_000.0, 20_000.0);
}

#[test]
fn the_wait_of_a_request_that_got_no_token_counts() {
    let (upstream, mut tacho) = rig("compatible", "");
    upstream.answer(hello);
    let answered = tacho.receipt(&tacho.chat(request(true)))["latency"]["ttft_ms"].take();
    upstream.answer(|wire| wire.event(role()).stall());
    let calls = [(); 9].map(|()| tacho.client.send("POST", CHAT, request(true)));
    upstream.wait_for_posts(10);
    sleep_ms(300);
    drop(calls);
    tacho.nth_receipt(10);

    let expected = json!({
        "requests": 10, "cancelled": 9, "unanswered": 9,
        "ttft_ms": {"samples": 1, "p95": answered}, "wait_ms": {"samples": 10},
    });
    for figures in [traffic(&tacho, "")["total"].take(), envelope(&tacho)] {
        assert_has(&figures, expected.clone());
        assert_between(&figures["wait_ms"]["p50"], 300.0, 20_000.0);
    }
    assert!(run(&tacho, "envelope").contains("Cancelled: 9. Unanswered: 9."));

    // Neither a request that is left after its first token nor one that fails at once is unanswered. A time-out is.
    tacho.restart_with("timeouts = { first_token = \"1s\" }");
    tacho.chat(request(true));
    upstream.answer(|wire| wire.event(text("first")).stall());
    tacho.client.send("POST", CHAT, request(true)).read_until("first");
    upstream.answer(|wire| refuse(wire, 400, "no"));
    tacho.chat(request(true));
    tacho.nth_receipt(13);
    let expected =
        json!({"requests": 13, "errors": 2, "unanswered": 10, "wait_ms": {"samples": 12}});
    assert_has(&traffic(&tacho, "")["total"], expected);
}

#[test]
fn what_is_unknown_estimated_or_unpriced_is_told_apart() {
    let unpriced = "[[models]]\nname = 'free'\nupstreams = ['engine']\nupstream_model = 'smol'";
    let (upstream, tacho) =
        rig("compatible", &format!("on_missing_usage = 'estimate'\n{unpriced}"));
    for counts in [
        json!({"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 50}}),
        json!({"prompt_tokens": 800, "completion_tokens": 1}),
    ] {
        let usage = json!({"choices": [], "usage": counts});
        upstream.answer(move |wire| wire.events([text("a"), finish(), usage.clone()]).done());
        tacho.chat(request(true));
    }
    let known = json!({
        "input_tokens": 900, "cached_tokens": 50, "cached_unknown_tokens": 800, "estimated_tokens": 0,
        "cost": "0.0000863", "unpriced_requests": 0,
    });
    assert_has(&traffic(&tacho, ""), json!({"currency": "USD", "total": known}));

    upstream.answer(|wire| wire.events([text("a"), finish()]).done());
    let estimate = tacho.receipt(&tacho.chat(with(request(true), json!({"model": "free"}))));
    let tokens: u64 =
        ["input", "output"].map(|kind| estimate["tokens"][kind].as_u64().unwrap()).iter().sum();
    let unknown = json!({"cost": null, "unpriced_requests": 1, "estimated_tokens": tokens, "cached_tokens": null});
    assert_has(&traffic(&tacho, "model=free")["total"], unknown);
    let credit = json!({"tenant": "default", "cost": "-1", "reason": "test"});
    assert_eq!(tacho.admin.post("/admin/v1/adjustments", credit).status, 201);
    for period in ["minutes=1", "minutes=10079", "from=2020-01-01&tz=Asia/Kathmandu"] {
        assert_eq!(assert_agrees_with_usage(&tacho, period)["requests"], 3);
    }
}

#[test]
fn a_period_of_150_000_receipts_is_covered_whole() {
    let (_upstream, tacho) = rig("compatible", "");
    let insert = "PRAGMA busy_timeout = 5000;
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 150000)
        INSERT INTO receipts (id, started_at, tenant, key_id, model, served_model, upstream, route, stream, outcome, ttft_ms)
        SELECT printf('req_%032x', n), (unixepoch() - 600) * 1000000 + n * 1000, 'default', 'key', 'chat', 'chat', 'engine',
               '/v1/chat/completions', 1, 'ok', n FROM numbers";
    tacho.database().execute_batch(insert).unwrap();

    let traffic = traffic(&tacho, "");
    assert_eq!(
        (&traffic["truncated"], sum_of_steps(&traffic, "requests")),
        (&json!(false), 150_000)
    );
    for figures in [&traffic["total"], &envelope(&tacho)] {
        let ttft_ms = json!({"samples": 150_000, "min": 1.0, "max": 150_000.0});
        assert_has(figures, json!({"requests": 150_000, "ttft_ms": ttft_ms}));
        assert_between(&figures["ttft_ms"]["p5"], 7_500.0 * 0.992, 7_500.0 * 1.008);
        assert_between(&figures["ttft_ms"]["p95"], 142_500.0 * 0.992, 142_500.0 * 1.008);
    }
}

#[test]
fn each_receipt_counts_once_through_kills_and_after_it_is_deleted() {
    let (upstream, mut tacho) = rig("compatible", "");
    upstream.answer(hello);
    // The kills find receipts in the journal, in the database, and in the rollups.
    for pause_ms in [0, 400, 1_500] {
        for _ in 0..3 {
            assert!(tacho.chat(request(true)).has_done());
        }
        sleep_ms(pause_ms);
        tacho.restart();
    }
    assert_eq!(assert_agrees_with_usage(&tacho, "")["requests"], 9);
    let before = envelope(&tacho);
    tacho.restart_with("[ledger]\nretention = \"1ms\"\n");
    eventually(|| tacho.receipts().is_empty().then_some(()));
    assert_eq!(envelope(&tacho), before);
    assert!(tacho.chat(request(true)).has_done());
    eventually(|| tacho.receipts().is_empty().then_some(()));
    let total = json!({"requests": 10, "ttft_ms": {"samples": 10}});
    assert_has(&traffic(&tacho, ""), json!({"truncated": false, "total": total}));
}

#[test]
fn a_period_is_divided_into_round_steps_from_the_zones_midnight() {
    let (_upstream, tacho) = rig("compatible", "");
    let winter = traffic(&tacho, "from=2024-10-26&to=2025-01-01&tz=Europe/Paris");
    let times = json!({"from": "2024-10-25T22:00:00.000Z", "to": "2024-12-31T23:00:00.000Z", "step_seconds": 86_400});
    assert_has(&winter, times);
    let steps = winter["data"].as_array().unwrap();
    assert_eq!(
        (steps.len(), &steps[1]["at"], &steps[2]["at"]),
        (67, &json!("2024-10-26T22:00:00.000Z"), &json!("2024-10-27T23:00:00.000Z"))
    );
    let widened = json!({"from": "2024-01-01T09:00:00.000Z", "to": "2024-01-01T10:15:00.000Z", "step_seconds": 900});
    assert_has(&traffic(&tacho, "to=2024-01-01T10:07:00Z"), widened);

    for extreme in [
        "from=0000-01-01&to=9999-12-31",
        "from=9999-12-31T00:00:00Z",
        "to=0000-01-01&tz=Pacific/Apia",
        "from=2025-01-01&to=2024-01-01",
        "from=1970-01-01&to=1970-02-01&tz=Africa/Monrovia",
    ] {
        assert!(traffic(&tacho, extreme)["data"].as_array().unwrap().len() <= 101, "{extreme}");
    }
    for wrong in ["minutes=5&from=2024-01-01", "minutes=5&to=2024-01-01", "from=May", "tz=Mars"] {
        tacho.admin.get(&format!("/admin/v1/traffic?{wrong}")).assert_error(400, "invalid_value");
    }
}
