//! Clients that leave.

use crate::support::*;

#[test]
fn the_upstream_is_hung_up_on_in_every_phase_and_on_every_route() {
    let (upstream, tacho) = rig("compatible", "");
    type Script = fn(&mut Wire);
    let phases: [Script; 3] =
        [Wire::stall, |wire| wire.event(role()).stall(), |wire| wire.event(text("a")).stall()];
    let completion = json!({"model": "chat", "prompt": "Hi", "stream": true});
    let generating =
        [(CHAT, request(true)), (CHAT, request(false)), ("/v1/completions", completion)];
    let others = [
        ("/v1/embeddings", json!({"model": "chat", "input": "Hi"})),
        ("/v1/rerank", json!({"model": "chat", "query": "Hi"})),
    ];
    let generating = generating.iter().flat_map(|call| phases.map(|phase| (call, phase)));

    for (earlier, ((path, body), phase)) in
        generating.chain(others.iter().map(|call| (call, phases[0]))).enumerate()
    {
        upstream.answer(phase);
        let call = tacho.client.send("POST", path, body);
        upstream.wait_for_posts(earlier + 1);
        sleep_ms(30);
        drop(call);
        upstream.wait_for_hang_ups(earlier + 1);
        let receipt = tacho.nth_receipt(earlier + 1);
        assert_has(
            &receipt,
            json!({"outcome": "cancelled", "route": path, "tokens": {"source": "estimated"}, "speed": {"method": null}}),
        );
        assert!(receipt["tokens"]["input"].as_u64() > Some(0), "{receipt}");
    }
    assert_has(&tacho.cache(), json!({"ttft": [], "itl": []}));
    assert_eq!(tacho.metric("tacho_requests_in_flight", &[]), 0.0);
}

#[test]
fn ten_deltas_of_a_hundred_are_charged_by_the_engine_s_count_or_by_an_estimate() {
    type Counted = fn(Value, u64) -> Value;
    let engines: [(&str, Counted, Value); 3] = [
        (
            "llama.cpp",
            |chunk, n| with(chunk, timings(n, 1.0)),
            json!({"input": 1000, "cached_input": 996, "output": 20, "source": "timings"}),
        ),
        (
            "vllm",
            |chunk, n| with(usage(41, n), chunk),
            json!({"input": 41, "output": 20, "source": "usage"}),
        ),
        ("ollama", |chunk, _| chunk, json!({"output": 25, "source": "estimated"})),
    ];
    for (kind, counted, tokens) in engines {
        let (upstream, tacho) = rig(kind, "");
        upstream.answer(move |wire| {
            wire.events((0..10).map(|n| counted(text(&format!("sample{n}")), 2 * n + 2))).stall()
        });
        tacho.client.send("POST", CHAT, request(true)).read_until("sample9");
        let receipt = tacho.nth_receipt(1);
        assert_has(&receipt, json!({"outcome": "cancelled", "status": 200, "tokens": tokens}));
        assert_ne!(receipt["cost"], "0.00");
    }
}

#[test]
fn a_client_that_leaves_after_the_finish_reason_is_served_to_the_end() {
    for kind in ["compatible", "llama.cpp"] {
        let (upstream, tacho) = rig(kind, "");
        upstream.answer(|wire| {
            wire.events([text("a"), finish()]).pause(500).event(usage(41, 7)).done()
        });
        tacho.client.send("POST", CHAT, request(true)).read_until("\"stop\"");
        assert_has(
            &tacho.nth_receipt(1),
            json!({"outcome": "ok", "tokens": {"input": 41, "output": 7, "source": "usage"}}),
        );
    }
}

#[test]
fn a_request_that_never_went_upstream_costs_nothing() {
    // It accepts the connection and never answers the TLS handshake.
    let (socket, address) = reserved_port();
    socket.listen(8).unwrap();
    let tacho =
        crate::connections::trusting_nobody_in_particular(&format!("https://{address}"), "");
    let call = tacho.client.send("POST", CHAT, request(true));
    eventually(|| tacho.every("active?limit=1").pop());
    drop(call);
    assert_has(
        &tacho.nth_receipt(1),
        json!({"outcome": "cancelled", "status": 499, "tokens": {"input": null}, "cost": "0.00"}),
    );
}

#[test]
fn a_client_that_stops_reading_is_given_up_on() {
    let (upstream, tacho) = rig("compatible", "[timeouts]\nclient = \"500ms\"");
    upstream.answer(|wire| {
        let event = text(&"a".repeat(100_000)).to_string();
        (0..1_000).take_while(|_| wire.event(&event).is_open()).count();
    });
    let _never_read = tacho.client.send("POST", CHAT, request(true));
    assert_has(
        &tacho.nth_receipt(1),
        json!({"outcome": "cancelled", "tokens": {"source": "estimated"}}),
    );
}

#[test]
fn a_hang_up_is_noticed_behind_stray_bytes() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(Wire::stall);
    let bytes =
        [tacho.client.bytes("POST", CHAT, &request(false).to_string()), b"\r\n".to_vec()].concat();
    let call = tacho.client.try_raw(&bytes).unwrap();
    upstream.wait_for_posts(1);
    drop(call);
    upstream.wait_for_hang_ups(1);
    assert_eq!(tacho.nth_receipt(1)["outcome"], "cancelled");
}

#[test]
fn leaving_during_an_upstream_s_refusal_costs_nothing() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| wire.head(429, "").stall());
    let call = tacho.client.send("POST", CHAT, request(false));
    upstream.wait_for_posts(1);
    sleep_ms(300);
    drop(call);
    assert_has(
        &tacho.nth_receipt(1),
        json!({"outcome": "failed", "error": {"upstream_status": 429}, "cost": "0.00"}),
    );
}
