//! Retries, and fallback to other models.

use std::time::{Duration, Instant};

use crate::support::*;

type Script = fn(&mut Wire);

fn broken(wire: &mut Wire) {
    wire.whole(500, "x-from: broken\r\n", "{}");
}

#[test]
fn a_failure_before_any_output_goes_to_another_upstream_under_one_receipt() {
    let faults: [(Script, &str); 6] = [
        (broken, "upstream_error"),
        (|wire| wire.json(429, "{}"), "upstream_refused"),
        (|wire| wire.json(200, json!({"error": {"message": "busy"}})), "upstream_error"),
        (
            |wire| wire.events([role(), json!({"error": {"message": "busy"}})]).done(),
            "upstream_error",
        ),
        (|wire| wire.event(role()).cut(), "upstream_stream_cut"),
        (|wire| wire.whole(200, "", "<html>"), "upstream_invalid_response"),
    ];
    for (stream, (fault, code)) in
        [true, false].into_iter().flat_map(|stream| faults.map(|fault| (stream, fault)))
    {
        let ([a, b], tacho) = fleet(["", ""], "");
        a.answer(fault);
        let reply = tacho.chat(request(stream));
        assert_eq!(
            attempts(&tacho, &reply),
            [format!("a least_loaded {code}"), "b failover".into()]
        );
        assert_eq!((reply.text().matches("assistant").count(), reply.header("x-from")), (1, None));
        assert_eq!(a.last_post().body, b.last_post().body);
        let receipt =
            json!({"outcome": "ok", "upstream": "b", "tokens": {"input": 5, "output": 2}});
        assert_has(&tacho.nth_receipt(1), receipt);
    }
}

#[test]
fn output_that_has_reached_the_client_is_never_repeated() {
    for stream in [true, false] {
        let ([a, b], tacho) = fleet(["", ""], "");
        a.answer(|wire| wire.event(text("Lost")).pause(50).cut());
        let reply = tacho.chat(request(stream));
        if stream {
            assert_eq!(
                (reply.assert_error_event()["code"].as_str(), b.posts().len()),
                (Some("upstream_stream_cut"), 0)
            );
        } else {
            assert_eq!(reply.json()["choices"][0]["message"]["content"], "Hello");
        }
    }
}

#[test]
fn a_request_that_one_upstream_has_had_gets_a_receipt_even_if_the_next_cannot_take_it() {
    let ([a, b], tacho) = fleet(["", "kind = 'llama.cpp'\nstream_blocking = false"], "");
    a.answer(broken);
    let reply = tacho.chat(with(request(false), json!({"n": 2})));
    reply.assert_error(400, "unsupported_parameter");
    assert_eq!((a.posts().len(), b.posts().len()), (1, 0));
    assert_has(&tacho.receipt(&reply), json!({"outcome": "failed", "status": 400}));
}

#[test]
fn a_stream_that_has_had_only_keep_alives_is_still_retried() {
    let ([a, _b], tacho) = fleet(["", ""], "[timeouts]\nkeep_alive = \"30ms\"");
    a.answer(|wire| wire.event(role()).pause(200).cut());
    let reply = tacho.chat(request(true));
    assert!(reply.text().starts_with(": keep-alive") && reply.has_done(), "{}", reply.text());
    assert_eq!(reply.text().matches("assistant").count(), 1);
}

#[test]
fn a_client_s_own_fault_and_a_missing_count_are_not_retried() {
    let scripts: [(Script, &str); 2] = [
        (|wire| wire.json(400, "{}"), "up"),
        (|wire| wire.events([text("a"), finish()]).done(), "ejected"),
    ];
    for (script, state) in scripts {
        let (upstreams, tacho) = fleet(["", ""], "[routing]\neject_after = 1");
        for upstream in upstreams.iter() {
            upstream.answer(script);
        }
        assert_eq!(attempts(&tacho, &tacho.chat(request(false))).len(), 1);
        assert_eq!(tacho.upstream("a")["state"], state);
    }
}

#[test]
fn retry_after_is_honoured_by_this_request_and_by_others() {
    let ([a], tacho) = fleet([""], "");
    let posts = std::sync::atomic::AtomicBool::new(false);
    a.answer(move |wire| {
        if !posts.swap(true, std::sync::atomic::Ordering::SeqCst) {
            wire.whole(429, "retry-after: 1\r\n", "{}")
        } else {
            hello(wire)
        }
    });
    let began = Instant::now();
    assert_eq!(
        attempts(&tacho, &tacho.chat(request(true))),
        ["a only upstream_refused", "a retry"]
    );
    assert!(began.elapsed() >= Duration::from_secs(1));

    a.answer(|wire| wire.whole(429, "retry-after: 30\r\n", "{}"));
    let reply = tacho.chat(request(true));
    assert_eq!((reply.status, reply.header("retry-after"), a.posts().len()), (429, Some("30"), 3));

    let ([a, _b], tacho) = fleet(["", ""], "");
    a.answer(|wire| wire.whole(429, "retry-after: Fri, 01 Jan 2100 00:00:00 GMT\r\n", "{}"));
    assert!((0..6).all(|_| tacho.chat(request(true)).has_done()));
    assert_eq!((a.posts().len(), &tacho.upstream("a")["state"]), (1, &json!("rate_limited")));
}

#[test]
fn retries_are_few_for_a_request_and_a_small_share_of_many() {
    let ([a], tacho) = fleet([""], "");
    a.answer(broken);
    let reply = tacho.chat(request(false));
    assert_eq!((reply.status, reply.header("x-from")), (502, Some("broken")));
    assert_eq!(
        attempts(&tacho, &reply),
        ["a only upstream_error", "a retry upstream_error", "a retry upstream_error"]
    );
    assert_has(
        &tacho.receipt(&reply),
        json!({"error": {"upstream_status": 500}, "tokens": {"input": null}}),
    );

    let began = Instant::now();
    let calls =
        (0..100).map(|_| tacho.client.send("POST", CHAT, request(false))).collect::<Vec<_>>();
    assert!(calls.into_iter().all(|call| call.finish().status == 502));
    let most = 103 + 10 + 25 + began.elapsed().as_secs() as usize;
    assert!(a.posts().len() <= most, "{}", a.posts().len());
}

/// `chat` on `a`, falling back to `hosted` on `b`, which is external, and then to `small` on `c`.
fn with_fallbacks(triggers: &str) -> ([Upstream; 3], Tacho) {
    let upstreams = [(); 3].map(|()| Upstream::start());
    let [a, b, c] = upstreams.each_ref().map(Upstream::url);
    let tacho = Tacho::with_config(&format!(
        r#"
        upstreams = [
            {{ name = "a", url = "{a}", concurrency = 1, queue = 0, timeouts = {{ first_token = "2s" }} }},
            {{ name = "b", url = "{b}", external = true }},
            {{ name = "c", url = "{c}" }},
        ]
        models = [
            {{ name = "chat", upstreams = ["a"], price = {{ input = 1, output = 1 }}, fallbacks = ["hosted", "small"]{triggers} }},
            {{ name = "hosted", upstreams = ["b"], upstream_model = "big", price = {{ input = 10, output = 100 }} }},
            {{ name = "small", upstreams = ["c"] }},
        ]"#
    ));
    (upstreams, tacho)
}

#[test]
fn a_fallback_serves_in_order_at_its_own_price() {
    let ([a, b, _c], tacho) = with_fallbacks("");
    a.answer(broken);
    let reply = tacho.chat(request(false));
    assert_eq!(attempts(&tacho, &reply), ["a only upstream_error", "b fallback_error"]);
    let receipt =
        json!({"model": "chat", "served_model": "hosted", "upstream": "b", "cost": "0.00025"});
    assert_has(&tacho.receipt(&reply), receipt);
    assert_eq!(b.last_post().json()["model"], "big");

    b.answer(|wire| wire.json(429, "{}"));
    let reply = tacho.chat(request(true));
    assert_eq!(
        attempts(&tacho, &reply)[1..],
        ["b fallback_error upstream_refused", "c fallback_rate_limited"]
    );
    assert_has(&tacho.receipt(&reply), json!({"served_model": "small", "cost": null}));
}

#[test]
fn a_fallback_keeps_within_the_caller_s_rights_and_budget() {
    let ([_a, b, _c], tacho) = with_fallbacks("");
    tacho.admin.post("/admin/v1/upstreams/a/drain", "");
    let budget = |cost: &str| json!({"budgets": [{"cost": cost, "per": "total"}]});
    let callers = [
        (json!({"name": "inside", "allow_external": false}), json!({}), Some("c")),
        (json!({"name": "listed"}), json!({"models": ["chat", "small"]}), Some("c")),
        (json!({"name": "narrow", "models": ["chat"]}), json!({}), None),
        (
            json!({"name": "paying", "allow_external": false, "limits": budget("1")}),
            json!({}),
            None,
        ),
    ];
    for (tenant, key, expected) in callers {
        let reply = tacho.client_of(tenant, key).post(CHAT, request(false));
        match expected {
            Some(name) => {
                assert_eq!(attempts(&tacho, &reply), [format!("{name} fallback_unavailable")])
            }
            None => _ = reply.assert_error(503, "no_upstream_available"),
        }
    }
    assert!(b.posts().is_empty());

    // At the first model's price this would buy 2,000 tokens.
    let client = tacho.client_of(json!({"name": "poor", "limits": budget("0.002")}), json!({}));
    assert_eq!(client.post(CHAT, request(false)).status, 200);
    assert_between(&b.last_post().json()["max_tokens"], 15.0, 20.0);
}

#[test]
fn only_the_triggers_that_are_named_lead_to_a_fallback() {
    let overflow: Script =
        |wire| wire.json(400, json!({"error": {"code": "context_length_exceeded"}}));
    let ([a, _b, _c], tacho) = with_fallbacks("");
    a.answer(overflow);
    assert_eq!(tacho.chat(request(false)).status, 400);

    let ([a, _b, _c], tacho) =
        with_fallbacks(r#", fallback_on = ["context_overflow", "timeout", "queue_full"]"#);
    a.answer(overflow);
    assert_eq!(attempts(&tacho, &tacho.chat(request(false)))[1], "b fallback_context_overflow");
    a.answer(broken);
    assert_eq!(tacho.chat(request(false)).status, 502);
    a.answer(Wire::stall);
    let stalled = tacho.client.send("POST", CHAT, request(true));
    tacho.wait_until_upstream("a", "in_flight", 1);
    assert_eq!(attempts(&tacho, &tacho.chat(request(false))), ["b fallback_queue_full"]);
    assert_eq!(
        attempts(&tacho, &stalled.finish()),
        ["a only first_token_timeout", "b fallback_timeout"]
    );
}

#[test]
fn a_fallback_that_is_out_of_service_changes_nothing() {
    let ([a, _b, _c], tacho) = with_fallbacks("");
    for name in ["b", "c"] {
        tacho.admin.post(&format!("/admin/v1/upstreams/{name}/drain"), "");
    }
    a.answer(broken);
    for _ in 0..2 {
        assert_eq!(attempts(&tacho, &tacho.chat(request(false)))[1], "a retry upstream_error");
    }
    assert_eq!(tacho.upstream("a")["state"], "up", "a request's retries count as one failure");
}

#[test]
fn under_a_budget_a_fallback_is_held_to_its_own_cap() {
    let more = "fallbacks = [\"small\"]\n[[models]]\nname = \"small\"\nupstreams = [\"b\"]\nmax_output_tokens = 99";
    let ([a, b], tacho) = fleet(["", ""], more);
    let config =
        fleet_config([a.url(), b.url()], [""; 2], more).replace(r#"["a", "b"]"#, r#"["a"]"#);
    assert_eq!(tacho.reload(&config).status, 200);
    a.answer(broken);
    let limits = json!({"budgets": [{"tokens": 1_000_000, "per": "day"}]});
    tacho.client_of(json!({"name": "t", "limits": limits}), json!({})).post(CHAT, request(false));
    assert_eq!(
        [a, b].map(|upstream| upstream.last_post().json()["max_tokens"].take()),
        [32_768, 99]
    );
}

#[test]
fn each_attempt_has_its_start_and_its_own_wait_and_the_last_its_long_gaps() {
    let ([a, b], tacho) = fleet(["", "concurrency = 1"], "");
    tacho.admin.post("/admin/v1/upstreams/a/drain", "");
    let gate = Gate::before_output(&b);
    let occupant = tacho.client.send("POST", CHAT, request(true));
    b.wait_for_posts(1);
    tacho.admin.post("/admin/v1/upstreams/a/resume", "");
    a.answer(|wire| broken(wire.pause(100)));
    b.answer(|wire| {
        wire.events(["a", "b", "c"].map(text)).pause(400);
        wire.events([text("d"), finish(), usage(5, 4)]).done();
    });
    let call = tacho.client.send("POST", CHAT, request(true));
    tacho.wait_until_upstream("b", "queued", 1);
    sleep_ms(200);
    drop(gate);
    occupant.finish();

    let receipt = tacho.receipt(&call.finish());
    let ms = |pointer: &str| receipt.pointer(pointer).and_then(Value::as_f64).unwrap();
    let [first_ended, queue] =
        [ms("/attempts/0/start_ms") + ms("/attempts/0/ms"), ms("/attempts/1/queue_ms")];
    assert!(first_ended >= 100.0 && queue >= 200.0, "{receipt}");
    assert!(ms("/attempts/1/start_ms") >= first_ended + queue - 0.01, "{receipt}");
    assert!(
        (ms("/attempts/0/queue_ms") + queue - ms("/latency/queue_ms")).abs() < 0.01,
        "{receipt}"
    );
    assert_eq!(ms("/attempts/1/long_gaps/0/ms"), ms("/latency/itl_ms/max"), "{receipt}");
    assert!(ms("/attempts/1/long_gaps/0/start_ms") >= ms("/latency/ttft_ms"), "{receipt}");
}
