//! Which count and which speed a receipt gets, and what happens when there is no valid count.

use crate::support::*;

/// Answers with one token and `ending`, as a stream or as one document, whichever is asked for.
fn answer_ending_with(upstream: &Upstream, ending: Value) {
    upstream.answer_each(move |received, wire| {
        wire.pause(10);
        if received.json()["stream"] == true {
            return wire
                .events([role(), text("a"), finish(), with(json!({"choices": []}), ending.clone())])
                .done();
        }
        let choices = json!({"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]});
        wire.json(200, with(ending.clone(), choices));
    });
}

/// A streaming call, a blocking one that is streamed upstream, and one that stays blocking.
fn three_ways() -> [Value; 3] {
    [request(true), request(false), with(request(false), json!({"echo": true}))]
}

#[test]
fn every_row_of_the_reconciliation_table_holds_on_every_path() {
    let (upstream, tacho) = rig("compatible", "");
    let row = |source: &str, input: u64, output: u64, method: &str, flags: Value| json!({"outcome": "ok", "tokens": {"source": source, "input": input, "output": output}, "speed": {"method": method}, "flags": flags});
    let invalid = json!({"usage": {"prompt_tokens": 5, "completion_tokens": 64.0}});
    let rows = [
        (with(usage(1000, 8), timings(8, 4.0)), row("usage", 1000, 8, "timings", json!([]))),
        (
            with(usage(1000, 9), timings(8, 4.0)),
            row("usage", 1000, 9, "timings", json!(["count_mismatch"])),
        ),
        (usage(5, 8), row("usage", 5, 8, "usage_wall", json!([]))),
        (
            with(usage(5, 8), timings(8, 0.0)),
            row("usage", 5, 8, "usage_wall", json!(["timings_incomplete"])),
        ),
        (timings(8, 4.0), row("timings", 1000, 8, "timings", json!([]))),
        (
            with(invalid, timings(8, 4.0)),
            row("timings", 1000, 8, "timings", json!(["usage_invalid"])),
        ),
        (timings(1, 0.001), row("timings", 1000, 1, "usage_wall", json!([]))),
        (timings(8, 60_000.0), row("timings", 1000, 8, "timings", json!(["timings_exceed_wall"]))),
    ];
    for (ending, expected) in rows {
        answer_ending_with(&upstream, ending);
        for request in three_ways() {
            assert_has(&tacho.receipt(&tacho.chat(request)), expected.clone());
        }
    }
}

#[test]
fn a_blocking_reply_with_no_valid_count_is_rejected_and_free() {
    let (upstream, tacho) = rig("compatible", "");
    let counts = [
        json!(true),
        json!(64.0),
        json!("64"),
        json!(-1),
        json!(null),
        json!(0),
        json!(1u64 << 32),
    ];
    let endings =
        counts.map(|count| json!({"usage": {"prompt_tokens": 5, "completion_tokens": count}}));
    for ending in endings.into_iter().chain([json!({}), json!({"timings": {"predicted_n": 8}})]) {
        answer_ending_with(&upstream, ending);
        for request in &three_ways()[1..] {
            let reply = tacho.chat(request);
            reply.assert_error(502, "invalid_token_count");
            assert_eq!(
                (reply.header("x-should-retry"), reply.header("x-tacho-ttft-ms")),
                (Some("false"), None)
            );
            let expected = json!({
                "outcome": "rejected", "status": 502, "error": {"code": "invalid_token_count", "upstream_status": 200},
                "tokens": {"input": null, "output": null, "source": null}, "cost": "0.00",
                "speed": {"method": null}, "latency": {"ttft_ms": null}, "attempts": [{"status": 200}],
            });
            assert_has(&tacho.receipt(&reply), expected);
        }
    }
    assert_eq!(upstream.posts().len(), 18, "a rejection is not retried");
    assert_has(
        &tacho.cache(),
        json!({"ttft": [], "itl": [], "tokens_out": 0, "error_counts": {"invalid_token_count": 18}}),
    );
}

#[test]
fn a_stream_with_no_valid_count_ends_in_an_error_and_is_charged_for_what_it_gave() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| wire.events([role(), text("a"), text("b"), text("c"), finish()]).done());
    let reply = tacho.chat(request(true));
    assert_eq!(reply.assert_error_event()["code"], "invalid_token_count");
    let expected = json!({"outcome": "rejected", "status": 200, "tokens": {"output": 3, "source": "estimated"}});
    assert_has(&tacho.receipt(&reply), expected);

    upstream.answer(|wire| wire.events([role(), finish()]).done());
    tacho.chat(request(true)).assert_error(502, "invalid_token_count");
    assert_has(&tacho.cache(), json!({"ttft": [], "itl": []}));
}

#[test]
fn an_upstream_may_have_its_counts_estimated_but_then_gives_no_speed() {
    let (upstream, tacho) = rig("compatible", "on_missing_usage = \"estimate\"");
    answer_ending_with(&upstream, json!({}));
    for request in three_ways() {
        let reply = tacho.chat(&request);
        assert_eq!((reply.status, reply.has_done()), (200, request["stream"] == true));
        assert_eq!(reply.header("x-tacho-tokens-per-second"), None);
        let receipt = tacho.receipt(&reply);
        assert_has(
            &receipt,
            json!({"outcome": "ok", "tokens": {"output": 1, "source": "estimated"}, "speed": {"method": null}}),
        );
        assert!(receipt["flags"].as_array().unwrap().contains(&json!("usage_missing")));
    }
    assert_has(&tacho.cache(), json!({"ttft": [], "tokens_out": 0}));
    assert_eq!(tacho.metric("tacho_ttft_seconds_count", &[]), 0.0);
    assert_eq!(
        tacho.metric("tacho_tokens_total", &["type=\"output\"", "source=\"estimated\""]),
        3.0
    );
}

#[test]
fn cached_tokens_have_their_own_price_and_an_unknown_count_has_none() {
    let (upstream, tacho) = rig("vllm", "");
    let counts = json!({"prompt_tokens": 37, "completion_tokens": 8});
    let cached = json!({"prompt_tokens_details": {"cached_tokens": 36}});
    answer_ending_with(&upstream, json!({"usage": with(counts.clone(), cached)}));
    let price = json!({"input": "0.10", "cached_input": "0.01", "output": "0.40"});
    assert_has(
        &tacho.receipt(&tacho.chat(request(false))),
        json!({"price": price, "cost": "0.00000366"}),
    );

    answer_ending_with(&upstream, json!({"usage": counts}));
    for _ in 0..2 {
        let expected = json!({"tokens": {"cached_input": null}, "cost": "0.0000069", "flags": ["cached_unknown"]});
        assert_has(&tacho.receipt(&tacho.chat(request(false))), expected);
    }
    let log =
        eventually(|| Some(tacho.log()).filter(|log| log.matches("\"request\"").count() == 3));
    assert_eq!(log.matches("--enable-prompt-tokens-details").count(), 1);
    let model = json!({"model": "chat", "requests": 3, "input_tokens": 111, "cached_tokens": 36, "hit_rate": 36.0 / 37.0});
    assert_eq!(tacho.cache()["models"], json!([model]));
}

#[test]
fn embeddings_and_rerank_need_an_input_count() {
    let (upstream, tacho) = rig("compatible", "");
    let estimating = Tacho::with_config(&config(
        &upstream.url(),
        "compatible",
        "on_missing_usage = \"estimate\"",
    ));
    let calls = [
        (
            "/v1/embeddings",
            json!({"model": "chat", "input": "a b"}),
            json!({"data": [{"embedding": [0.1]}], "new": "x"}),
        ),
        (
            "/v1/rerank",
            json!({"model": "chat", "query": "a", "documents": ["b"]}),
            json!({"results": [{"index": 0}]}),
        ),
    ];
    for (path, request, results) in calls {
        for usage in [json!({"prompt_tokens": 7, "total_tokens": 7}), json!({"total_tokens": 7})] {
            let body = with(results.clone(), json!({"usage": usage}));
            let sent = body.clone();
            upstream.answer(move |wire| wire.json(200, &sent));
            let reply = tacho.client.post(path, &request);
            assert_eq!((reply.json(), upstream.last_post().target.as_str()), (body, path));
            assert_eq!(
                upstream.last_post().json(),
                with(request.clone(), json!({"model": "smol"}))
            );
            let expected = json!({"route": path, "tokens": {"input": 7, "output": 0}, "latency": {"ttft_ms": null}, "flags": []});
            assert_has(&tacho.receipt(&reply), expected);
        }
        for body in [
            results.clone(),
            with(results, json!({"usage": {"prompt_tokens": 0}})),
            json!([{"score": 1}]),
        ] {
            let sent = body.clone();
            upstream.answer(move |wire| wire.json(200, &sent));
            tacho.client.post(path, &request).assert_error(502, "invalid_token_count");

            let reply = estimating.client.post(path, &request);
            assert_eq!(reply.json(), body);
            assert_has(
                &estimating.receipt(&reply),
                json!({"outcome": "ok", "tokens": {"source": "estimated"}}),
            );
        }
    }
}

#[test]
fn choices_that_the_engine_cannot_count_are_refused_without_a_receipt() {
    let (upstream, tacho) = rig("llama.cpp", "stream_blocking = false");
    let message = tacho
        .chat(with(request(false), json!({"n": 2})))
        .assert_error(400, "unsupported_parameter");
    assert!(message.contains("'n'") && message.contains("llama.cpp"), "{message}");
    assert!(upstream.posts().is_empty() && tacho.receipts().is_empty());
    assert_eq!(tacho.metric("tacho_refusals_total", &["unsupported_parameter"]), 1.0);
}
