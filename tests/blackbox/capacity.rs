//! What a self-hosted upstream costs, and how much more it can take.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::management::run;
use crate::support::*;

const HOSTED: &str = "[[upstreams]]\nname = 'cloud'\nurl = 'http://127.0.0.1:9'\nexternal = true\ndiscover_models = false\nkind = 'openai'\n\
                      [[models]]\nname = 'big'\nupstreams = ['cloud']\nprice = { input = 1000, output = 5000 }\n";

fn first(tacho: &Tacho, path: &str) -> Value {
    tacho.admin.get(&format!("/admin/v1/{path}")).json()["data"][0].take()
}

fn billionths(amount: &Value) -> i64 {
    amount.as_str().unwrap().parse::<tacho_core::pricing::Money>().unwrap().billionths()
}

#[test]
fn an_hourly_cost_is_shared_by_time_and_its_rows_add_up_to_the_bill() {
    let ([upstream], tacho) =
        fleet(["hourly_cost = 3.6"], &format!("fallbacks = ['big']\n{HOSTED}"));
    upstream.answer_each(|received, wire| {
        let ms = received.json()["seed"].as_u64().unwrap();
        wire.pause(ms).event(text("a")).pause(ms).events([text("b"), finish(), usage(5, 2)]).done();
    });
    let rival = tacho.client_of(json!({"name": "rival"}), json!({}));
    let receipts = [(&tacho.client, 200), (&rival, 20)].map(|(client, ms)| {
        let reply = client.post(CHAT, with(request(true), json!({"seed": ms})));
        tacho.admin.get(&format!("/admin/v1/requests/{}", reply.id())).json()
    });
    let gate = Gate::within_output(&upstream);
    let mut call =
        tacho.client_of(json!({"name": "running"}), json!({})).send("POST", CHAT, request(true));
    call.head();

    let day_before = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24);
    let report = first(&tacho, &format!("costs?from={day_before}"));
    let rows = report["rows"].as_array().unwrap();
    assert_between(&(billionths(&report["cost"]) as f64 / 1e9).into(), 86.4, 86.5);
    assert_eq!(
        rows.iter().map(|row| billionths(&row["cost"])).sum::<i64>(),
        billionths(&report["cost"])
    );
    assert_eq!((rows.len(), &rows[3]["kind"]), (4, &json!("idle")));
    for receipt in receipts {
        let row = rows.iter().find(|row| row["name"] == receipt["tenant"]).unwrap();
        // A millisecond costs a millionth.
        let expected = receipt["attempts"][0]["ms"].as_f64().unwrap() * 1_000.0;
        assert_between(&billionths(&row["cost"]).into(), expected - 2_000.0, expected + 2_000.0);
    }
    assert_has(
        &report,
        json!({"at_full_use": null, "break_even": {"model": "big", "hosted_cost": "0.03"}}),
    );
    assert!(report["unknown"][0].as_str().unwrap().contains("there are 2 requests"));
    drop(gate);

    assert_eq!(first(&tacho, "costs?group_by=model&compare=big")["rows"][0]["name"], "chat");
    assert_eq!(tacho.admin.get("/admin/v1/costs?compare=chat").status, 404);
    let shown = run(&tacho, "costs");
    assert!(
        shown.contains("(idle)")
            && shown.contains("A million tokens, as it is")
            && shown.contains("On big"),
        "{shown}"
    );
}

#[test]
fn goodput_counts_slow_failed_abandoned_and_refused_requests_and_outlives_a_restart() {
    let ([upstream], mut tacho) = fleet(
        ["concurrency = 2\nqueue = 0"],
        "slo = { ttft_ms = 2000, itl_ms = 300, target = 0.8 }",
    );
    upstream.answer(hello);
    for _ in 0..20 {
        tacho.chat(request(true));
    }
    let report = first(&tacho, "capacity");
    assert_has(
        &report,
        json!({"goodput": 1.0, "holds_at": 1, "breaks_at": null, "concurrency": null, "headroom": null}),
    );
    assert!(report["unknown"].as_str().unwrap().contains("never reached"));

    upstream.answer(|wire| refuse(wire, 400, "The client's own mistake"));
    tacho.chat(request(false));
    let gate = Gate::within_output(&upstream);
    let [slow, abandoned] = [(); 2].map(|()| {
        let mut call = tacho.client.send("POST", CHAT, request(true));
        call.head();
        call
    });
    for _ in 0..20 {
        tacho.chat(request(false)).assert_error(429, "queue_full");
    }
    sleep_ms(400);
    drop(abandoned);
    tacho.wait_until_upstream("a", "in_flight", 1);
    drop(gate);
    slow.finish();
    upstream.answer(|wire| wire.event(text("a")).cut());
    tacho.chat(request(true));

    for (result, count) in
        [("met", 20.0), ("slow", 1.0), ("failed", 1.0), ("abandoned", 1.0), ("refused", 20.0)]
    {
        assert_eq!(
            tacho.metric("tacho_slo_requests_total", &[&format!("result=\"{result}\"")]),
            count,
            "{result}"
        );
    }
    assert_eq!(tacho.metric("tacho_slo_target_ratio", &[]), 0.8);
    tacho.terminate();
    tacho.restart();
    let report = first(&tacho, "capacity");
    assert_has(
        &report,
        json!({"requests": 43, "holds_at": 1, "breaks_at": 2, "concurrency": 1, "unknown": null}),
    );
    assert_has(&report["levels"][0], json!({"concurrency": 1, "met": 20, "failed": 1}));
    assert_has(
        &report["levels"][1],
        json!({"concurrency": 2, "slow": 1, "abandoned": 1, "goodput": null}),
    );
    assert_has(&report["levels"][2], json!({"concurrency": 3, "refused": 20, "goodput": 0.0}));
    assert!(run(&tacho, "capacity").contains("Set `concurrency = 1`."));
}

#[test]
fn traffic_that_went_round_the_gateway_leaves_only_the_periods_that_it_was_in_unknown() {
    let (upstream, generated) = (Upstream::start(), Arc::new(AtomicU64::new(0)));
    let counter = generated.clone();
    upstream.answer_gets(move |asked, wire| match &*asked.target {
        "/metrics" => wire.whole(
            200,
            "",
            format!("vllm:generation_tokens_total {}\n", counter.load(Ordering::SeqCst)),
        ),
        _ => wire.json(200, json!({"data": []})),
    });
    let more = "slo = { ttft_ms = 1000 }\n[telemetry]\nscrape_interval = '20ms'";
    let tacho = Tacho::with_config(&fleet_config(
        [upstream.url()],
        ["kind = 'vllm'\nhourly_cost = 1"],
        more,
    ));
    let wait_for = |tokens: u64| {
        eventually(|| {
            (tacho.upstream("a")["telemetry"]["comparison"]["engine_output_tokens"] == tokens)
                .then_some(())
        })
    };
    wait_for(0);
    upstream.answer(|wire| wire.events([text("a"), finish(), usage(5, 5_000)]).done());
    tacho.chat(request(true));
    generated.store(5_000, Ordering::SeqCst);
    wait_for(5_000);
    assert_eq!(first(&tacho, "costs?from=2020-01-01")["rows"][0]["name"], "default");

    generated.store(6_000, Ordering::SeqCst);
    wait_for(6_000);
    let costs = first(&tacho, "costs?from=2020-01-01");
    assert_has(&costs, json!({"per_million": null, "utilization": null}));
    assert_has(&costs["rows"][0], json!({"kind": "unknown", "cost": costs["cost"]}));
    let reason = first(&tacho, "capacity?from=2020-01-01")["unknown"].take();
    assert!(
        reason.as_str().unwrap().contains("round the gateway: at least 1000 of the 6000 tokens"),
        "{reason}"
    );
    assert_eq!(
        first(&tacho, &format!("costs?from={}", jiff::Timestamp::now()))["rows"][0]["kind"],
        "idle"
    );
}

#[test]
fn a_wrong_objective_or_hourly_cost_is_refused_with_its_cause() {
    let ([upstream], tacho) = fleet([""], "");
    assert_eq!(first(&tacho, "capacity?model=chat")["unknown"], "The model has no `slo`.");
    for (keys, more, cause) in [
        ("", "slo = {}", "give `ttft_ms`, `itl_ms` or both"),
        ("", "slo = { ttft_ms = 0 }", "above zero"),
        ("", "slo = { itl_ms = nan }", "above zero"),
        ("", "slo = { ttft_ms = 9, target = 95 }", "such as 0.95"),
        ("", "slo = { ttft = 9 }", "ttft_ms"),
        ("hourly_cost = -1", "", "not negative"),
    ] {
        let refusal = tacho.reload(&fleet_config([upstream.url()], [keys], more)).text();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
