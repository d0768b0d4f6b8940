//! Usage is charged wherever an upstream puts it, and also where it shows none.

use crate::support::*;

fn reasoning_request(stream: bool) -> Value {
    with(request(stream), json!({"reasoning_effort": "high"}))
}

#[test]
fn every_iteration_of_a_message_is_charged() {
    let (upstream, tacho) = rig("anthropic", "");
    let iterations = json!([
        {"type": "compaction", "input_tokens": 90_000, "cache_read_input_tokens": 500, "output_tokens": 2_000},
        {"type": "message", "input_tokens": 3_000, "output_tokens": 100},
    ]);
    let usage = json!({"input_tokens": 3_000, "output_tokens": 100, "iterations": iterations});
    upstream.answer(move |wire| message_stream(wire, usage.clone()));
    for (path, stream) in [(MESSAGES, true), (MESSAGES, false), (CHAT, false)] {
        let reply = tacho.client.post(path, with(request(stream), json!({"max_tokens": 200})));
        let tokens = json!({"input": 93_500, "cached_input": 500, "output": 2_100});
        assert_has(&tacho.receipt(&reply)["tokens"], tokens);
    }
}

#[test]
fn a_chat_s_counts_are_found_where_each_provider_puts_them() {
    let counts = json!({"prompt_tokens": 9, "completion_tokens": 4});
    let stop = json!({"index": 0, "delta": {}, "finish_reason": "stop"});
    let endings = [
        json!({"choices": [with(stop.clone(), json!({"usage": counts}))]}),
        json!({"choices": [stop], "x_groq": {"usage": counts}}),
        json!({"choices": [stop], "usage": {"input_tokens": 9, "output_tokens": 4}}),
    ];
    let (upstream, tacho) = rig("compatible", "");
    for ending in endings {
        upstream.answer(move |wire| wire.events([text("a"), ending.clone()]).done());
        let receipt = tacho.receipt(&tacho.chat(request(false)));
        assert_has(&receipt, json!({"outcome": "ok", "tokens": {"input": 9, "output": 4}}));
    }
}

#[test]
fn the_counts_of_embeddings_and_rankings_are_found_too() {
    let rank = |index| json!({"index": index, "score": 0.5, "meta_info": {"prompt_tokens": 12}});
    let replies = [
        ("sglang", "/v1/rerank", "", json!([rank(0), rank(1)])),
        ("tei", "/v1/rerank", "x-compute-tokens: 24\r\n", json!([{"index": 0, "score": 0.5}])),
        (
            "compatible",
            "/v1/rerank",
            "",
            json!({"results": [{"index": 0}], "meta": {"tokens": {"input_tokens": 24}}}),
        ),
        (
            "compatible",
            "/v1/embeddings",
            "",
            json!({"data": [{"embedding": [0.5]}], "usage": {"total_tokens": 24}}),
        ),
    ];
    for (kind, path, headers, body) in replies {
        let (upstream, tacho) = rig(kind, "");
        let json = body.to_string();
        upstream.answer(move |wire| wire.whole(200, headers, &json));
        let reply = tacho.client.post(path, json!({"model": "chat", "input": "a", "query": "a"}));
        assert_eq!((reply.status, reply.json()), (200, body));
        assert_has(&tacho.receipt(&reply)["tokens"], json!({"input": 24, "source": "usage"}));
        assert_eq!(upstream.last_post().target == "/rerank", kind == "tei");
    }
}

#[test]
fn after_a_hang_up_the_reply_is_read_on_for_its_usage() {
    let (upstream, tacho) = rig("openai", "");
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 6_002, "completion_tokens_details": {"reasoning_tokens": 6_000}});
    upstream.answer(move |wire| {
        wire.event(text("42."))
            .pause(300)
            .events([finish(), json!({"choices": [], "usage": usage})])
            .done()
    });
    tacho.client.send("POST", CHAT, reasoning_request(true)).read_until("42.");
    let tokens = json!({"output": 6_002, "reasoning": 6_000, "source": "usage"});
    assert_has(&tacho.nth_receipt(1), json!({"outcome": "cancelled", "tokens": tokens}));
}

#[test]
fn a_call_that_is_left_with_nothing_to_show_is_charged_for_its_time() {
    for (keys, body) in [("", reasoning_request(true)), ("stream_blocking = false", request(false))]
    {
        let (upstream, tacho) = rig("openai", keys);
        // A reply that needed no reasoning says nothing of the next.
        upstream.answer_each(hello_either_way);
        tacho.chat(&body);
        upstream.answer(Wire::stall);
        let call = tacho.client.send("POST", CHAT, body);
        upstream.wait_for_posts(2);
        sleep_ms(400);
        drop(call);
        let receipt = tacho.nth_receipt(2);
        assert_has(&receipt, json!({"outcome": "cancelled", "tokens": {"source": "estimated"}}));
        assert!(
            receipt["flags"].as_array().unwrap().contains(&json!("output_from_time")),
            "{receipt}"
        );
        // It assumes 50 tokens a second.
        assert_between(
            &receipt["tokens"]["output"],
            20.0,
            receipt["latency"]["total_ms"].as_f64().unwrap() / 20.0,
        );
    }
}

#[test]
fn thinking_that_is_not_shown_is_not_silence() {
    let (upstream, tacho) = rig("anthropic", "[timeouts]\nidle = \"100ms\"");
    let start = |index, block| json!({"type": "content_block_start", "index": index, "content_block": block});
    let words = |index| json!({"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": "So"}});
    for (second, outcome) in [("thinking", "ok"), ("text", "failed")] {
        upstream.answer(move |wire| {
            wire.event(json!({"type": "message_start", "message": {"usage": {"input_tokens": 5}}}))
                .events([start(0, json!({"type": "text"})), words(0), start(1, json!({"type": second}))])
                .pause(700)
                .event(json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 900}}))
                .event(json!({"type": "message_stop"}))
                .end()
        });
        let reply = tacho.client.post(MESSAGES, with(request(true), json!({"max_tokens": 1_000})));
        assert_eq!(tacho.receipt(&reply)["outcome"], outcome);
    }
}
