//! Why a request was slow or costly: cache misses, stalls, and the sentences that tell of them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::management::{failure, run};
use crate::support::*;

const SYSTEM: &str = "prompt-marker ";

/// The upstream counts 1,000 tokens for each message, and as many cached ones as the request's `seed`.
fn count_by_request(upstream: &Upstream) {
    upstream.answer_each(|received, wire| {
        let request = received.json();
        let mut counts = usage(1_000 * request["messages"].as_array().unwrap().len() as u64, 2);
        counts["usage"]["prompt_tokens_details"]["cached_tokens"] = request["seed"].clone();
        wire.pause(20).events([text("a"), text("b"), finish(), counts]).done();
    });
}

/// Turn 1 has two messages, and each later one two more.
pub fn turn(time: &str, number: usize, cached: impl Into<Value>) -> Value {
    let mut messages =
        vec![json!({"role": "system", "content": format!("{time} {}", SYSTEM.repeat(100))})];
    for position in 1..2 * number {
        let role = if position % 2 == 1 { "user" } else { "assistant" };
        messages.push(json!({"role": role, "content": format!("{position} {SYSTEM}")}));
    }
    json!({"model": "chat", "messages": messages, "seed": cached.into()})
}

fn cause(tacho: &Tacho, client: &Client, body: Value) -> Value {
    let reply = client.post(CHAT, body);
    tacho.admin.get(&format!("/admin/v1/requests/{}", reply.id())).json()["cache"]["cause"].take()
}

fn explanation(client: &Client, id: &str) -> Reply {
    client.get(&format!("/admin/v1/requests/{id}/explanation"))
}

#[test]
fn a_timestamp_in_the_system_prompt_leads_the_report_of_misses() {
    let (upstream, tacho) = rig("llama.cpp", "");
    count_by_request(&upstream);
    let first = tacho.receipt(&tacho.chat(turn("09:00", 1, 0)));
    assert_has(&first["cache"], json!({"cause": "first_turn", "lost_tokens": 0, "previous": null}));
    let hit = tacho.receipt(&tacho.chat(turn("09:00", 2, 2_000)));
    assert_has(
        &hit["cache"],
        json!({"cause": "hit", "lost_cost": "0.00", "previous": first["id"]}),
    );
    let reply = tacho.chat(turn("09:01", 3, 0));
    let miss = tacho.receipt(&reply);
    let expected = json!({"cause": "system_changed", "message": 0, "lost_tokens": 4_000, "lost_cost": "0.00036", "previous": hit["id"]});
    assert_has(&miss["cache"], expected);
    assert_between(&miss["cache"]["lost_ms"], 13.0, miss["latency"]["ttft_ms"].as_f64().unwrap());
    assert_eq!(cause(&tacho, &tacho.client, turn("09:01", 4, 5_000)), "evicted");
    let uncounted = tacho.chat(turn("09:01", 5, Value::Null));
    assert_eq!(tacho.receipt(&uncounted)["cache"], Value::Null);

    let two_days_ago = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(48);
    let report = tacho
        .admin
        .get(&format!("/admin/v1/cache-misses?group_by=model&from={two_days_ago}"))
        .json();
    let rows = report["data"].as_array().unwrap();
    assert_eq!(
        rows.iter().map(|row| &row["cause"]).collect::<Vec<_>>(),
        ["system_changed", "evicted", "first_turn", "hit", "unknown"]
    );
    assert_has(
        &rows[0],
        json!({"name": "chat", "requests": 1, "lost_tokens": 4_000, "lost_cost": "0.00036", "example": miss["id"]}),
    );
    assert_between(
        &rows[0]["lost_cost_per_day"].as_str().unwrap().parse::<f64>().unwrap().into(),
        0.000179,
        0.00018,
    );
    assert_has(
        &rows[4],
        json!({"reason": "no_cached_count", "lost_tokens": null, "lost_cost": null}),
    );
    let latest = tacho.admin.get("/admin/v1/cache-misses?limit=1").json();
    assert_has(&latest, json!({"truncated": true}));
    assert_has(&latest["data"][0], json!({"name": "default", "lost_cost_per_day": null}));
    assert_eq!(
        tacho.metric("tacho_cache_lost_tokens_total", &["cause=\"system_changed\""]),
        4_000.0
    );

    assert!(run(&tacho, "cache-misses").lines().nth(2).unwrap().contains("system_changed"));
    let sentences = run(&tacho, &format!("explain {}", reply.id()));
    for part in [
        "The request for 'chat' succeeded after",
        "Attempt 1 went to 'engine'",
        "\n0 of its 6,000 input tokens were cached.\nInferred: The cache missed, because the system prompt differs",
        "4,000 tokens were computed again",
        "It cost 0.0006008 USD",
    ] {
        assert!(sentences.contains(part), "{part}: {sentences}");
    }
    assert!(
        run(&tacho, &format!("explain {}", uncounted.id()))
            .contains("unknown: the upstream gave no count of cached tokens")
    );
    let stored = tacho.stored_bytes();
    assert!(
        !stored.windows(SYSTEM.len()).any(|bytes| bytes == SYSTEM.as_bytes())
            && !tacho.log().contains(SYSTEM)
    );
}

#[test]
fn a_conversation_that_goes_to_another_upstream_has_moved() {
    let (upstreams, tacho) = fleet(["kind = 'llama.cpp'"; 2], "");
    for upstream in &upstreams {
        count_by_request(upstream);
    }
    let first = tacho.receipt(&tacho.chat(turn("", 1, 0)));
    tacho
        .admin
        .post(&format!("/admin/v1/upstreams/{}/drain", first["upstream"].as_str().unwrap()), "");
    assert_has(
        &tacho.receipt(&tacho.chat(turn("", 2, 0)))["cache"],
        json!({"cause": "moved", "lost_tokens": 2_000, "lost_cost": null}),
    );
}

#[test]
fn an_engines_metrics_tell_a_restart_between_two_readings_and_its_block_size() {
    let (upstream, started) = (Upstream::start(), Arc::new(AtomicU64::new(1_000)));
    let start_time = started.clone();
    upstream.answer_gets(move |asked, wire| match (&*asked.target, start_time.load(Ordering::SeqCst)) {
        ("/metrics", time) => {
            let is_on = if time == 0 { "False" } else { "True" };
            let cache = format!("vllm:cache_config_info{{block_size=\"528\",enable_prefix_caching=\"{is_on}\"}} 1");
            wire.whole(200, "", format!("process_start_time_seconds {time}\nvllm:num_requests_running 0\n{cache}\n"))
        }
        _ => wire.json(200, json!({"data": [{"id": "smol"}]})),
    });
    count_by_request(&upstream);
    let mut tacho =
        Tacho::with_config(&config(&upstream.url(), "vllm", "[telemetry]\nscrape_interval = '1h'"));
    let wait_for_reading =
        |tacho: &Tacho| eventually(|| tacho.upstream("engine")["telemetry"]["running"].as_u64());
    wait_for_reading(&tacho);
    tacho.chat(turn("", 1, 0));
    assert_eq!(cause(&tacho, &tacho.client, turn("", 2, 3 * 528)), "hit");
    assert_eq!(cause(&tacho, &tacho.client, turn("", 3, 0)), "evicted");
    started.store(2_000, Ordering::SeqCst);
    assert_eq!(cause(&tacho, &tacho.client, turn("", 4, 0)), "engine_restarted");
    assert_eq!(cause(&tacho, &tacho.client, turn("", 5, 0)), "evicted");

    // A process that comes back shows several engines behind the URL.
    started.store(1_000, Ordering::SeqCst);
    assert_eq!(cause(&tacho, &tacho.client, turn("", 6, 0)), "evicted");

    started.store(0, Ordering::SeqCst);
    tacho.restart();
    wait_for_reading(&tacho);
    assert_has(
        &tacho.receipt(&tacho.chat(turn("", 6, 0)))["cache"],
        json!({"cause": "unknown", "reason": "cache_off"}),
    );
}

#[test]
fn the_built_in_engine_hits_unless_its_cache_is_off() {
    for (engine, cause) in [("{}", "hit"), ("{ cache_expiry = '0s' }", "unknown")] {
        let config = format!(
            "[[upstreams]]\nname = 'own'\nkind = 'builtin'\nmodel = '{}'\nengine = {engine}\n",
            tiny("qwen2")
        );
        let tacho = Tacho::with_config(&config);
        eventually(|| tacho.upstream("own")["telemetry"]["running"].as_u64());
        let model = tacho.upstream("own")["models"][0].take();
        let body = json!({"model": model, "messages": [{"role": "user", "content": "a b ".repeat(30)}], "max_tokens": 1});
        tacho.chat(&body);
        assert_eq!(tacho.receipt(&tacho.chat(&body))["cache"]["cause"], cause);
    }
}

/// Gives the replies of a stream and of a long prompt that holds it up. The upstream takes one step at a time: a token
/// every 10 ms, or a prefill of 600 ms for a request with a `seed`.
pub fn stall_a_stream(
    upstream: &Upstream,
    streaming: &Client,
    prompting: &Client,
) -> (Reply, Reply) {
    let step = Arc::new(Mutex::new(()));
    upstream.answer_each(move |received, wire| {
        if received.json()["seed"].is_null() {
            for _ in 0..100 {
                drop(step.lock().unwrap());
                wire.event(text("a")).pause(10);
            }
            wire.events([finish(), usage(5, 100)]).done();
        } else {
            let prefill = step.lock().unwrap();
            wire.pause(600).event(text("a"));
            drop(prefill);
            wire.events([finish(), usage(9_000, 1)]).done();
        }
    });
    let mut call = streaming.send("POST", CHAT, request(true));
    call.head();
    sleep_ms(100);
    let cold = prompting.post(CHAT, turn("", 1, 0));
    (call.finish(), cold)
}

#[test]
fn a_tenant_sees_how_long_it_stalled_and_only_the_operator_whose_prefill_it_was() {
    let issuer = Issuer::start();
    let (upstream, tacho) =
        rig("llama.cpp", &format!("hourly_cost = 2\n{}", issuer.admin_settings()));
    let acme = tacho.client_of(json!({"name": "acme"}), json!({})).header("x-tacho-user", "ann");
    let rival = tacho.client_of(json!({"name": "rival-marker"}), json!({}));
    let (victim, cold) = stall_a_stream(&upstream, &acme, &rival);

    let receipt = |id: &str| tacho.admin.get(&format!("/admin/v1/requests/{id}")).json();
    assert_between(&receipt(victim.id())["stalls"]["ms"], 500.0, 1_200.0);
    assert_between(&receipt(cold.id())["stalls"]["caused_ms"], 500.0, 1_200.0);
    assert!(tacho.metric("tacho_stall_seconds_total", &[]) >= 0.5);
    let for_operator = explanation(&tacho.admin, victim.id()).json();
    assert_has(
        &for_operator["stalled_by"][0],
        json!({"request": cold.id(), "tenant": "rival-marker", "computed_tokens": 9_000}),
    );
    let sentences = run(&tacho, &format!("explain {}", victim.id()));
    assert!(
        sentences.contains("of tenant 'rival-marker'")
            && sentences.contains("Inferred: Its share of the hourly cost of 'engine' is 0.0"),
        "{sentences}"
    );

    let ranking = tacho.admin.get("/admin/v1/stalls").json();
    assert_has(&ranking, json!({"timed_requests": 2, "stalled_requests": 1}));
    assert_eq!(ranking["stalled_ms"], receipt(victim.id())["stalls"]["ms"]);
    let first_ids = ["stalled", "causes"].map(|list| ranking[list][0]["id"].as_str().unwrap());
    assert_eq!(first_ids, [victim.id(), cold.id()]);

    let own_receipt = acme.get(&format!("/v1/receipts/{}", victim.id()));
    let mut seen = vec![victim.text(), own_receipt.text()];
    assert!(own_receipt.json()["stalls"]["ms"].is_number());
    for role in ["tenant_admin", "member"] {
        let person = tacho.admin.bearer(&issuer.token(json!({"sub": "ann", "groups": [role]})));
        let own = explanation(&person, victim.id());
        assert!(
            own.text().contains("during other requests' prefills")
                && !own.text().contains("hourly"),
            "{}",
            own.text()
        );
        seen.push(own.text());
        for path in [
            "requests",
            &format!("requests/{}", victim.id()),
            "feed",
            "cache-misses",
            "stalls",
            "usage?group_by=session",
        ] {
            let reply = person.get(&format!("/admin/v1/{path}"));
            assert_eq!(reply.status, 200);
            seen.push(reply.text());
        }
        assert_eq!(explanation(&person, cold.id()).status, 404);
        assert_eq!(
            ["costs", "capacity"].map(|path| person.get(&format!("/admin/v1/{path}")).status),
            [403; 2]
        );
    }
    for text in seen {
        assert!(!text.contains(cold.id()) && !text.contains("rival-marker"), "{text}");
    }
}

#[test]
fn a_hosted_upstream_has_no_stalls() {
    let (upstream, tacho) = rig("openai", "");
    upstream.answer(hello);
    let reply = tacho.chat(request(true));
    assert_eq!(tacho.receipt(&reply)["stalls"], Value::Null);
    assert!(explanation(&tacho.admin, reply.id()).text().contains("Stalls are unknown"));
}

#[test]
fn nobody_is_told_of_a_turn_that_another_tenant_key_or_person_sent() {
    let (upstream, tacho) = rig("llama.cpp", "");
    count_by_request(&upstream);
    let in_session = |client: &Client| client.header("x-tacho-session", "shared");
    let ann = in_session(&tacho.client).header("x-tacho-user", "ann");
    let bob = in_session(&tacho.client).header("x-tacho-user", "bob");
    let other_ann = in_session(&tacho.client_of(json!({"name": "rival"}), json!({})))
        .header("x-tacho-user", "ann");
    let key = tacho.new_key("default")["key"].take();
    let claiming_ann = ann.bearer(key.as_str().unwrap());
    let causes = [&ann, &bob, &other_ann, &claiming_ann, &ann]
        .map(|client| cause(&tacho, client, turn("", 2, 0)));
    assert_eq!(causes, ["first_turn", "first_turn", "first_turn", "first_turn", "evicted"]);
}

#[test]
fn a_running_a_waiting_and_a_refused_request_are_explained() {
    let (upstream, tacho) = rig("llama.cpp", "concurrency = 1\nqueue = 1");
    let gate = Gate::within_output(&upstream);
    let mut running = tacho.client.send("POST", CHAT, request(true));
    let id = running.head().id().to_owned();
    let waiting = tacho.client.send("POST", CHAT, request(false));
    tacho.wait_until_upstream("engine", "queued", 1);
    let refused = tacho.chat(request(false));

    assert_eq!(explanation(&tacho.admin, &id).json()["state"], "running");
    let sentences = run(&tacho, &format!("explain {id}"));
    for part in [
        "has been running for",
        "Attempt 1 has been at 'engine'",
        "Its first token came after",
        "Inferred: So far",
    ] {
        assert!(sentences.contains(part), "{part}: {sentences}");
    }
    let waiting_id = tacho.admin.get("/admin/v1/active").json()["data"][1]["id"].take();
    assert!(
        explanation(&tacho.admin, waiting_id.as_str().unwrap())
            .text()
            .contains("waiting for a slot")
    );
    assert_eq!(explanation(&tacho.admin, refused.id()).json()["state"], "refused");
    let sentences = run(&tacho, &format!("explain {}", refused.id()));
    assert!(
        sentences.contains("for 'chat' was refused") && sentences.contains("429 queue_full"),
        "{sentences}"
    );

    drop(gate);
    running.finish();
    assert!(
        explanation(&tacho.admin, waiting.finish().id())
            .text()
            .contains("for a slot at an upstream")
    );
    assert!(
        failure(&mut tacho.cli(&["explain", "req_0"])).contains("There is no request with that id")
    );
}

#[test]
fn receipts_are_filtered_and_grouped_by_session() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(hello);
    for session in ["a", "b", "b", ""] {
        tacho.client.header("x-tacho-session", session).post(CHAT, request(true));
    }
    assert_eq!(
        tacho.admin.get("/admin/v1/requests?session=b").json()["data"].as_array().unwrap().len(),
        2
    );
    let groups = |client: &Client, path: &str| -> Value {
        let report = client.get(path).json();
        report["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| json!([row["session"], row["requests"]]))
            .collect()
    };
    assert_eq!(
        groups(&tacho.admin, "/admin/v1/usage?group_by=session"),
        json!([[null, 1], ["a", 1], ["b", 2]])
    );
    assert_eq!(groups(&tacho.client, "/v1/usage?group_by=session&session=b"), json!([["b", 2]]));
    assert_eq!(run(&tacho, "requests --session a").lines().count(), 2);
    tacho
        .admin
        .get("/admin/v1/usage?group_by=session&format=focus")
        .assert_error(400, "invalid_value");
}

#[test]
fn a_request_is_known_at_every_moment_of_its_ending() {
    let (upstream, tacho) = rig("llama.cpp", "");
    upstream.answer(|wire| wire.events([role(), text("Hel")]).stall());
    for _ in 0..30 {
        let mut call = tacho.client.send("POST", CHAT, request(true));
        let id = call.head().id().to_owned();
        drop(call);
        // It asks with no pause, since the moment is short.
        let has_ended = |_| {
            let reply = explanation(&tacho.admin, &id);
            assert_eq!(reply.status, 200, "{}", reply.text());
            reply.json()["state"] == "ended"
        };
        assert!((0..100_000).any(has_ended));
    }
}
