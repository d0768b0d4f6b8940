//! An upstream's limit on concurrency, and the queue in front of it.

use crate::support::*;

fn named(name: &str) -> Value {
    with(request(true), json!({"user": name}))
}

#[test]
fn the_limit_is_llama_cpp_s_slot_count_unless_it_is_set() {
    let upstream = Upstream::on_with(reserved_port().0, |upstream| {
        upstream.answer_gets(|_, wire| wire.json(200, json!({"data": [], "total_slots": 2})));
    });
    let start = |keys| Tacho::with_config(&fleet_config([upstream.url()], [keys], ""));
    for (keys, limit) in
        [("kind = \"llama.cpp\"\nconcurrency = 0", json!(null)), ("kind = \"vllm\"", json!(null))]
    {
        assert_eq!(start(keys).upstream("a")["concurrency"], limit);
    }
    let (tacho, gate) = (start("kind = \"llama.cpp\""), Gate::within_output(&upstream));
    let calls = (0..5).map(|_| tacho.client.send("POST", CHAT, request(true))).collect::<Vec<_>>();
    tacho.wait_until_upstream("a", "queued", 3);
    upstream.wait_for_posts(2);
    sleep_ms(200);
    assert_eq!((upstream.posts().len(), tacho.metric("tacho_upstream_queued", &[])), (2, 3.0));
    drop(gate);
    let latencies = calls.into_iter().map(|call| tacho.receipt(&call.finish())["latency"].take());
    let waited =
        latencies.filter(|latency| latency["queue_ms"].as_f64() >= Some(200.0)).collect::<Vec<_>>();
    assert!(
        waited.len() == 3
            && waited
                .iter()
                .all(|latency| latency["ttft_ms"].as_f64() >= latency["queue_ms"].as_f64())
    );
}

#[test]
fn a_flood_delays_another_tenant_by_one_request_and_interactive_keys_go_first() {
    let ([upstream], tacho) = fleet(["concurrency = 1"], "");
    let gate = Gate::before_output(&upstream);
    let batch = tacho.client_of(json!({"name": "flood"}), json!({"priority": "batch"}));
    let interactive = tacho.client_of(json!({"name": "flood"}), json!({}));
    let mut calls = (0..30).map(|_| batch.send("POST", CHAT, named("batch"))).collect::<Vec<_>>();
    tacho.wait_until_upstream("a", "queued", 29);
    calls.push(interactive.send("POST", CHAT, named("interactive")));
    calls.push(tacho.client.send("POST", CHAT, named("other")));
    tacho.wait_until_upstream("a", "queued", 31);
    for expected in ["other", "interactive", "batch"] {
        let posts = upstream.posts().len();
        gate.pass_one();
        upstream.wait_for_posts(posts + 1);
        assert_eq!(upstream.last_post().json()["user"], expected);
    }
    drop(gate);
    assert!(calls.into_iter().all(|call| call.finish().has_done()));
}

#[test]
fn past_the_bound_or_the_time_out_it_is_429_and_the_flood_that_gets_it() {
    let ([upstream], tacho) =
        fleet(["concurrency = 1\nqueue = 2\ntimeouts = { queue = \"3s\" }"], "");
    let gate = Gate::before_output(&upstream);
    let [running, first, second] = [0, 1, 2].map(|queued| {
        let call = tacho.client.send("POST", CHAT, request(true));
        upstream.wait_for_posts(1);
        tacho.wait_until_upstream("a", "queued", queued);
        call
    });
    let other = tacho.client_of(json!({"name": "other"}), json!({}));
    let refused = tacho.chat(request(true));
    let patient = other.send("POST", CHAT, request(true));
    for reply in [refused, second.finish()] {
        reply.assert_error(429, "queue_full");
        assert_eq!(reply.header("retry-after"), Some("1"));
    }
    gate.pass_one();
    assert!(running.finish().has_done());
    first.finish().assert_error(429, "queue_full");
    drop(gate);
    assert!(patient.finish().has_done());
    assert_eq!(
        (tacho.receipts().len(), tacho.metric("tacho_refusals_total", &["queue_full"])),
        (2, 3.0)
    );
}

#[test]
fn one_that_waits_can_leave_lose_its_key_or_move_to_an_upstream_that_comes_back() {
    let ([a, _b], tacho) = fleet(["concurrency = 1", ""], "price = { input = 1 }");
    tacho.admin.post("/admin/v1/upstreams/b/drain", "");
    let gate = Gate::before_output(&a);
    let running = tacho.client.send("POST", CHAT, request(true));
    a.wait_for_posts(1);
    let key = tacho.new_key("other");
    let [leaving, moving] = [(); 2].map(|()| tacho.client.send("POST", CHAT, request(true)));
    let revoked =
        tacho.client.bearer(key["key"].as_str().unwrap()).send("POST", CHAT, request(true));
    tacho.wait_until_upstream("a", "queued", 3);

    drop(leaving);
    assert_has(
        &tacho.nth_receipt(1),
        json!({"outcome": "cancelled", "attempts": [], "cost": "0.00"}),
    );
    tacho.admin.delete(&format!("/admin/v1/keys/{}", key["id"].as_str().unwrap()));
    tacho.admin.post("/admin/v1/upstreams/b/resume", "");
    assert_eq!(attempts(&tacho, &moving.finish()), ["b least_loaded"]);
    revoked.finish().assert_error(401, "invalid_api_key");
    drop(gate);
    running.finish();
    assert!(
        tacho
            .every("upstreams?limit=9")
            .iter()
            .all(|upstream| upstream["in_flight"] == 0 && upstream["queued"] == 0)
    );
}
