//! Rates, concurrency and budgets, enforced by the real binary.

use crate::support::*;

#[track_caller]
pub fn limit(tacho: &Tacho, limits: Value) {
    let reply = tacho.admin.patch("/admin/v1/tenants/default", json!({"limits": limits}));
    assert_eq!((reply.status, &reply.json()["limits"]), (200, &limits));
}

pub fn tokens(amount: u64) -> Value {
    json!({"budgets": [{"tokens": amount, "per": "total"}]})
}

pub fn capped(stream: bool, cap: u64) -> Value {
    with(request(stream), json!({"max_tokens": cap}))
}

pub fn first_budget(tacho: &Tacho) -> Value {
    tacho.client.get("/v1/quota").json()["tenant"]["budgets"][0].take()
}

/// An engine with a prompt of five tokens, which generates `wanted` unless its cap is lower.
pub fn obedient(upstream: &Upstream, wanted: u64) {
    upstream.answer_each(move |received, wire| {
        let output = received.json()["max_tokens"].as_u64().unwrap_or(wanted).min(wanted);
        wire.pause(30).events([text("a"), finish(), usage(5, output)]).done();
    });
}

pub fn all_at_once(tacho: &Tacho, count: usize, cap: u64) -> Vec<Reply> {
    let calls: Vec<_> =
        (0..count).map(|n| tacho.client.send("POST", CHAT, capped(n % 2 == 0, cap))).collect();
    calls.into_iter().map(|call| call.finish()).collect()
}

#[test]
fn two_hundred_requests_racing_for_a_small_budget_never_pass_it() {
    let (upstream, tacho) = rig("compatible", "");
    obedient(&upstream, 100);
    limit(&tacho, tokens(1_000));
    let (served, refused): (Vec<_>, Vec<_>) =
        all_at_once(&tacho, 200, 100).into_iter().partition(|reply| reply.status == 200);
    for reply in refused {
        assert!(reply.assert_error(429, "insufficient_quota").contains("budget of 1000 tokens"));
        assert_eq!(reply.header("x-should-retry"), Some("false"));
    }
    let charged: u64 = tacho
        .receipts()
        .iter()
        .map(|receipt| 5 + receipt["tokens"]["output"].as_u64().unwrap())
        .sum();
    assert!(
        (980..=1_000).contains(&charged) && served.len() == upstream.posts().len(),
        "{charged}"
    );
    assert_has(
        &first_budget(&tacho),
        json!({"spent": charged, "held": 0, "remaining": 1_000 - charged, "resets_at": null}),
    );
}

#[test]
fn twelve_huge_caps_with_small_answers_all_succeed() {
    let (upstream, tacho) = rig("compatible", "");
    obedient(&upstream, 700);
    limit(&tacho, tokens(150_000));
    assert!(
        all_at_once(&tacho, 12, 64_000)
            .iter()
            .all(|reply| reply.status == 200 && reply.header("x-tacho-max-tokens").is_none())
    );
    assert!(
        tacho
            .receipts()
            .iter()
            .any(|receipt| receipt["latency"]["budget_wait_ms"].as_f64() > Some(20.0))
    );
    assert_eq!(first_budget(&tacho)["spent"], 12 * 705);
}

#[test]
fn no_spelling_of_a_cap_gets_round_a_budget() {
    let (upstream, tacho) = rig("ollama", "");
    let caps_sent = |caps: Value| {
        let reply = tacho.chat(with(request(false), caps));
        let sent = upstream.last_post().json();
        (
            ["max_tokens", "max_completion_tokens", "n_predict"].map(|name| sent[name].as_i64()),
            reply,
        )
    };
    assert_eq!(caps_sent(json!({"n_predict": -1})).0, [None, None, Some(-1)]);
    limit(&tacho, tokens(100_000));
    assert_eq!(caps_sent(json!({"max_completion_tokens": 9, "n_predict": -1})).0, [Some(9); 3]);
    assert_eq!(caps_sent(json!({"max_tokens": null})).0, [Some(32_768), None, None]);

    let (sent, reply) = caps_sent(json!({"max_tokens": 1_000_000, "n_predict": 7, "n": 2}));
    let lowered: i64 = reply.header("x-tacho-max-tokens").unwrap().parse().unwrap();
    assert!(
        (49_950..50_000).contains(&lowered) && sent == [Some(lowered), None, Some(7)],
        "{sent:?}"
    );
    assert_eq!(tacho.receipt(&reply)["flags"], json!(["cap_lowered"]));
}

#[test]
fn an_engine_whose_context_keeps_to_the_budget_is_sent_no_cap_that_it_would_refuse() {
    for (context, cap) in [(512, false), (1_000_000, true)] {
        let upstream = Upstream::start();
        let models =
            json!({"data": [{"id": "smol", "owned_by": "vllm", "max_model_len": context}]});
        upstream.answer_gets(move |_, wire| wire.json(200, &models));
        upstream.answer(hello);
        let tacho = Tacho::with_config(&config(&upstream.url(), "vllm", ""));
        limit(&tacho, tokens(1_000_000));
        eventually(|| {
            (tacho.client.get("/v1/models/chat").json()["context_window"] == context).then_some(())
        });
        assert_eq!(tacho.chat(request(false)).status, 200);
        assert_eq!(upstream.last_post().json().get("max_tokens").is_some(), cap);
    }
}

#[test]
fn an_engine_that_ignores_its_cap_is_cut() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| wire.events((0..50).map(|_| text("several words"))).stall());
    limit(&tacho, tokens(1_000));
    let reply = tacho.chat(capped(true, 10));
    assert_eq!(
        (reply.assert_error_event()["code"].as_str(), reply.events().len()),
        (Some("output_over_cap"), 11)
    );
    assert_has(&tacho.receipt(&reply), json!({"outcome": "failed", "tokens": {"output": 10}}));
    upstream.wait_for_hang_ups(1);
}

#[test]
fn holds_and_places_are_freed_however_a_request_ends() {
    let (upstream, tacho) = rig("llama.cpp", "[timeouts]\nqueue = \"300ms\"");
    limit(&tacho, with(tokens(50_000), json!({"concurrency": 2})));
    upstream.answer(Wire::stall);
    let large = tacho.client.send("POST", CHAT, capped(true, 32_768));
    upstream.wait_for_posts(1);
    assert!(
        tacho
            .chat(capped(true, 32_768))
            .assert_error(429, "rate_limit_exceeded")
            .contains("has 0 spent and 32")
    );
    let small = tacho.client.send("POST", CHAT, capped(true, 10));
    upstream.wait_for_posts(2);
    assert!(
        tacho
            .chat(capped(true, 10))
            .assert_error(429, "rate_limit_exceeded")
            .contains("concurrency")
    );
    drop((large, small));
    tacho.nth_receipt(2);

    upstream.answer(Wire::cut);
    assert_eq!(tacho.chat(request(false)).status, 502);
    tacho
        .chat(with(request(false), json!({"n": 2, "logprobs": true})))
        .assert_error(400, "unsupported_parameter");
    assert_has(
        &tacho.client.get("/v1/quota").json()["tenant"],
        json!({"concurrency": {"running": 0}, "budgets": [{"held": 0}]}),
    );
}

#[test]
fn a_key_s_rate_refuses_with_the_time_to_wait() {
    let (_upstream, tacho) = rig("compatible", "");
    limit(&tacho, json!({"requests_per_minute": 100, "tokens_per_minute": 50}));
    let key = tacho
        .admin
        .post("/admin/v1/keys", json!({"tenant": "default", "limits": {"requests_per_minute": 2}}))
        .json();
    let replies = [(); 3]
        .map(|()| tacho.client.bearer(key["key"].as_str().unwrap()).post(CHAT, request(false)));
    let told = |name: &str| {
        replies.each_ref().map(|reply| reply.header(&format!("x-ratelimit-{name}")).unwrap())
    };
    assert_eq!(
        (told("limit-requests"), told("remaining-requests"), told("limit-tokens")),
        (["2"; 3], ["1", "0", "0"], ["50"; 3])
    );
    assert!(
        replies[2]
            .assert_error(429, "rate_limit_exceeded")
            .contains("key's limit of 2 requests_per_minute")
    );
    assert_between(
        &replies[2].header("retry-after").unwrap().parse::<u64>().unwrap().into(),
        20.0,
        30.0,
    );
    assert_eq!(tacho.chat(request(false)).status, 200);
}

#[test]
fn what_was_spent_counts_from_before_the_budget_and_after_a_crash() {
    let (_upstream, mut tacho) =
        rig("compatible", "[[models]]\nname = \"free\"\nupstreams = [\"engine\"]");
    (0..3).for_each(|_| assert_eq!(tacho.chat(request(false)).status, 200));
    limit(&tacho, json!({"budgets": [{"cost": "25.00", "per": "total"}]}));
    assert_eq!(first_budget(&tacho)["spent"], "0.0000039");
    tacho
        .chat(with(request(false), json!({"model": "free"})))
        .assert_error(403, "model_not_priced");
    tacho.chat(request(false));
    tacho.kill();
    assert_has(
        &first_budget(&tacho.another()),
        json!({"spent": "0.0000052", "remaining": "24.9999948"}),
    );
}

#[test]
fn a_bad_limit_is_named_and_changes_nothing() {
    let (_upstream, tacho) = rig("compatible", "");
    limit(&tacho, tokens(5));
    let budget = |budget: Value| json!({"limits": {"budgets": [budget]}});
    let bad = [
        (json!({"limits": {"concurrency": -1}}), "concurrency"),
        (json!({"limits": {"requests_per_minute": 1.5}}), "requests_per_minute"),
        (json!({"limits": {"tokens_per_minute": 0}}), "tokens_per_minute"),
        (json!({"limits": {"rpm": 1}}), "rpm"),
        (json!({"limits": [1, 1]}), "limits"),
        (json!({"weight": 0}), "weight"),
        (budget(json!([1, null, "day", null, null, null])), "budgets"),
        (budget(json!({"cost": 9_000_000_001_u64, "per": "day"})), "cost"),
        (budget(json!({"cost": 1, "per": "day", "warn_at": 80})), "warn_at"),
        (json!({"timezone": "Mars/Olympus"}), "timezone"),
        (budget(json!({"tokens": 1u64 << 53, "per": "day"})), "tokens"),
        (budget(json!({"tokens": 1, "per": "year"})), "per"),
        (budget(json!({"cost": "-1", "per": "day"})), "cost"),
        (budget(json!({"cost": "1", "tokens": 1, "per": "day"})), "either"),
    ];
    for (patch, field) in bad {
        let reply = tacho.admin.patch("/admin/v1/tenants/default", &patch);
        let (message, param) =
            (reply.assert_error(400, "invalid_value"), reply.json()["error"]["param"].take());
        assert!(
            param.as_str().unwrap().starts_with(patch.as_object().unwrap().keys().next().unwrap())
        );
        assert!(message.contains(field), "{message}");
    }
    assert_has(
        &tacho.admin.get("/admin/v1/tenants/default").json(),
        json!({"limits": tokens(5), "timezone": "UTC"}),
    );
}

#[test]
fn a_rerank_holds_its_query_once_for_each_document() {
    let (_upstream, tacho) = rig("compatible", "");
    limit(&tacho, tokens(10_000));
    let rerank =
        json!({"model": "chat", "query": "word ".repeat(100), "documents": vec!["a"; 100]});
    tacho.client.post("/v1/rerank", rerank).assert_error(429, "insufficient_quota");
}

#[test]
fn a_spent_cost_budget_still_allows_what_is_free() {
    let (upstream, tacho) = rig(
        "compatible",
        "[[models]]\nname = \"free\"\nupstreams = [\"engine\"]\nprice = { input = 0 }",
    );
    upstream.answer(hello);
    limit(&tacho, json!({"budgets": [{"cost": "0.00", "per": "total"}]}));
    tacho.chat(request(false)).assert_error(429, "insufficient_quota");
    assert_eq!(tacho.chat(with(request(false), json!({"model": "free"}))).status, 200);
}

#[test]
fn a_tenant_s_waiting_requests_leave_room_for_other_tenants_and_obey_later_changes() {
    let (upstream, tacho) =
        rig("compatible", "external = true\n[limits]\nbodies_in_memory = \"4MiB\"");
    limit(&tacho, tokens(200_000));
    upstream.answer(|wire| wire.events([text("a")]).stall());
    let mut holder = tacho.client.send("POST", CHAT, capped(true, 199_000));
    holder.head();
    let large = with(
        request(false),
        json!({"messages": [{"role": "user", "content": "a".repeat(400_000)}]}),
    );
    let (sender, replies) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| sender.send(tacho.chat(&large)))));
        for refused in replies.iter().take(2) {
            assert!(refused.assert_error(429, "rate_limit_exceeded").contains("hold what is left"));
        }
        tacho.admin.patch("/admin/v1/tenants/default", json!({"allow_external": false}));
        drop(holder);
        replies.recv().unwrap().assert_error(403, "external_not_allowed");
    });
    assert_eq!(upstream.posts().len(), 1);
}
