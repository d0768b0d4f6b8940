//! What the gateway adds to a request never breaks it.

use crate::support::*;

/// A client whose tenant may spend so many tokens.
fn with_budget(tacho: &Tacho, tokens: u64) -> Client {
    let limits = json!({"budgets": [{"tokens": tokens, "per": "day"}]});
    tacho.client_of(json!({"name": "acme", "limits": limits}), json!({}))
}

/// The upstream refuses each request for which `objection` has a message.
fn objecting(upstream: &Upstream, objection: fn(&Value) -> Option<&'static str>) {
    upstream.answer_each(move |received, wire| match objection(&received.json()) {
        Some(message) => refuse(wire, 400, message),
        None => hello_either_way(received, wire),
    });
}

#[test]
fn a_refused_edit_is_left_out_inside_one_hold_and_not_made_again() {
    type Objection = fn(&Value) -> Option<&'static str>;
    let cases: [(&str, Value, Objection); 7] = [
        ("openai", json!({}), |body| {
            (body["stream"] == true).then_some("You must be verified to stream.")
        }),
        ("gemini", json!({}), |body| (body["stream"] == true).then_some("Invalid argument.")),
        ("compatible", json!({"stream": true}), |body| {
            body.get("stream_options").map(|_| "stream_options: Extra inputs are not permitted")
        }),
        ("openai", json!({}), |body| {
            body.get("max_completion_tokens").map(|_| "max_tokens is too large: 32768. This model supports at most 16384 completion tokens")
        }),
        ("compatible", json!({}), |body| {
            body.get("max_tokens")
                .map(|_| "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
        }),
        ("compatible", json!({"max_completion_tokens": 50}), |body| {
            body.get("max_tokens")
                .map(|_| "max_tokens and max_completion_tokens cannot both be set")
        }),
        ("vllm", json!({}), |body| body.get("cache_salt").map(|_| "'cache_salt' is not supported")),
    ];
    for (kind, more, objection) in cases {
        let (upstream, tacho) = rig(kind, "");
        objecting(&upstream, objection);
        let (client, body) = (with_budget(&tacho, 1_000_000), with(request(false), more));
        let first = attempts(&tacho, &client.post(CHAT, &body));
        assert_eq!(first, ["engine only upstream_refused", "engine edit_refused"], "{kind} {body}");
        assert_eq!(attempts(&tacho, &client.post(CHAT, &body)), ["engine only"], "{kind} {body}");
        let budget = &client.get("/v1/quota").json()["tenant"]["budgets"][0];
        assert_has(budget, json!({"spent": 14, "held": 0}));
        assert_has(&tacho.upstream("engine"), json!({"state": "up", "last_error": null}));
    }
}

#[test]
fn a_cap_that_leaves_the_prompt_no_room_is_left_to_the_context() {
    let wordings: [fn(&Value) -> Option<&'static str>; 2] = [
        |body| {
            body.get("max_tokens").map(|_| "This model's maximum context length is 40000 tokens.")
        },
        |body| {
            body.get("max_tokens").map(|_| "Requested token count exceeds the model's maximum context length of 40000 tokens. \
                You requested 9000 tokens from the input messages and 32768 tokens for the completion.")
        },
    ];
    for objection in wordings {
        let (upstream, tacho) = rig("sglang", "");
        objecting(&upstream, objection);
        let client = with_budget(&tacho, 1_000_000);
        assert_eq!(client.post(CHAT, request(false)).status, 200);
        // The client's own cap is its own to answer for.
        let capped = client.post(CHAT, with(request(false), json!({"max_tokens": 32_000})));
        assert_eq!((capped.status, attempts(&tacho, &capped).len()), (400, 1));
    }
}

#[test]
fn a_refusal_of_the_client_s_own_field_is_not_sent_again() {
    let (upstream, tacho) = rig("openai", "");
    objecting(&upstream, |_| Some("temperature must be at most 2"));
    let reply = with_budget(&tacho, 1_000_000).post(CHAT, request(false));
    assert_eq!((reply.status, upstream.posts().len()), (400, 1));
}

#[test]
fn a_budget_lifts_no_lower_default() {
    let (upstream, tacho) = rig("vllm", "");
    with_budget(&tacho, 1_000_000)
        .post("/v1/completions", json!({"model": "chat", "prompt": "Hi"}));
    assert_eq!(upstream.last_post().json().get("max_tokens"), None);
    let tight = tacho.client_of(
        json!({"name": "poor", "limits": {"budgets": [{"tokens": 10, "per": "day"}]}}),
        json!({}),
    );
    tight.post("/v1/completions", json!({"model": "chat", "prompt": "Hi"}));
    assert_between(&upstream.last_post().json()["max_tokens"], 1.0, 9.0);
}

#[test]
fn a_lowered_cap_stays_above_the_thinking_budget() {
    let thinking =
        json!({"max_tokens": 32_000, "thinking": {"type": "enabled", "budget_tokens": 31_999}});
    let (upstream, tacho) = rig("anthropic", "");
    upstream.answer(|wire| message_stream(wire, json!({"output_tokens": 19_500})));
    let (client, body) = (with_budget(&tacho, 20_000), with(request(false), thinking));
    assert_eq!(client.post(MESSAGES, &body).status, 200);
    let sent = upstream.last_post().json();
    let cap = sent["max_tokens"].as_f64().unwrap();
    assert_between(&sent["max_tokens"], 19_900.0, 20_000.0);
    assert_between(&sent["thinking"]["budget_tokens"], 1_024.0, cap - 1.0);

    // What is left is less than Anthropic's least budget for thinking.
    assert_eq!(client.post(MESSAGES, &body).status, 429);
    assert_eq!(upstream.posts().len(), 1);
}

#[test]
fn a_request_that_only_warms_the_cache_is_sent_as_it_came() {
    let (upstream, tacho) = rig("anthropic", "");
    let usage =
        json!({"input_tokens": 9, "cache_creation_input_tokens": 5_000, "output_tokens": 0});
    upstream.answer(move |wire| {
        wire.json(
            200,
            json!({"type": "message", "content": [], "stop_reason": "max_tokens", "usage": usage}),
        )
    });
    let body = with(request(false), json!({"max_tokens": 0}));
    let reply = with_budget(&tacho, 1_000_000).post(MESSAGES, body);
    assert_eq!(reply.status, 200, "{}", reply.text());
    assert_has(&upstream.last_post().json(), json!({"max_tokens": 0, "stream": false}));
    assert_has(&tacho.nth_receipt(1)["tokens"], json!({"input": 5_009, "cache_write": 5_000}));
}

#[test]
fn a_translated_request_tries_each_way_to_switch_reasoning() {
    let (upstream, tacho) = rig("anthropic", "");
    upstream.answer_each(|received, wire| match received.json()["thinking"]["type"].as_str() {
        Some("adaptive") => refuse(wire, 400, "adaptive thinking is not supported on this model"),
        _ => message_stream(wire, json!({"output_tokens": 2})),
    });
    for expected_attempts in [2, 1] {
        let reply = tacho.chat(with(request(false), json!({"reasoning_effort": "low"})));
        assert_eq!((reply.status, attempts(&tacho, &reply).len()), (200, expected_attempts));
        assert_eq!(
            upstream.last_post().json()["thinking"],
            json!({"type": "enabled", "budget_tokens": 1_024})
        );
    }
}

#[test]
fn openai_is_reached_by_responses_where_its_chat_refuses() {
    let (upstream, tacho) = rig("openai", "");
    upstream.answer_each(|received, wire| match &*received.target {
        RESPONSES => response_stream(wire),
        _ => refuse(wire, 400, "Tools with reasoning are not supported here. Use /v1/responses."),
    });
    let tools = json!([{"name": "clock", "input_schema": {"type": "object"}}]);
    let body = with(request(false), json!({"max_tokens": 64, "tools": tools}));
    for _ in 0..2 {
        assert_eq!(tacho.client.post(MESSAGES, &body).json()["content"][0]["text"], "Hello");
    }
    assert!(upstream.posts().iter().filter(|post| post.target == CHAT).count() <= 1);
}

#[test]
fn an_added_cap_leaves_room_for_thinking_or_lowers_it() {
    let (upstream, tacho) = rig("compatible", "");
    let body =
        with(request(false), json!({"thinking": {"type": "enabled", "budget_tokens": 40_000}}));
    with_budget(&tacho, 1_000_000).post(CHAT, &body);
    assert_has(
        &upstream.last_post().json(),
        json!({"max_tokens": 72_768, "thinking": {"budget_tokens": 40_000}}),
    );

    let limits = json!({"budgets": [{"tokens": 3_000, "per": "day"}]});
    tacho.client_of(json!({"name": "poor", "limits": limits}), json!({})).post(CHAT, &body);
    let sent = upstream.last_post().json();
    assert_between(
        &sent["thinking"]["budget_tokens"],
        1_024.0,
        sent["max_tokens"].as_f64().unwrap() - 1.0,
    );
}

#[test]
fn a_cap_is_sent_wherever_nothing_else_would_keep_the_reply_within_its_hold() {
    let (upstream, tacho) = rig("compatible", "external = true");
    let client = with_budget(&tacho, 1_000_000);
    upstream.answer_each(|received, wire| match received.json()["max_tokens"].as_u64() {
        Some(16_385..) => refuse(wire, 400, "Provider returned error"),
        _ => hello_either_way(received, wire),
    });
    for (path, body) in [
        (CHAT, request(true)),
        (CHAT, with(request(false), json!({"max_completion_tokens": 50}))),
        ("/v1/completions", json!({"model": "chat", "prompt": "Hi", "echo": true})),
    ] {
        assert_eq!(client.post(path, body).status, 200);
    }
    assert!(upstream.posts().iter().all(|post| post.json()["max_tokens"].is_u64()));
}

#[test]
fn one_refused_effort_costs_no_other_its_reasoning() {
    let (upstream, tacho) = rig("groq", "");
    objecting(&upstream, |body| {
        (body["reasoning_effort"] == "max").then_some("Bad reasoning_effort")
    });
    for (effort, sent) in [("max", Value::Null), ("high", json!("high"))] {
        let thinking = json!({"max_tokens": 9, "thinking": {"type": "adaptive"}, "output_config": {"effort": effort}});
        let reply = tacho.client.post(MESSAGES, with(request(false), thinking));
        assert_eq!((reply.status, &upstream.last_post().json()["reasoning_effort"]), (200, &sent));
        assert_eq!(reply.header("x-tacho-ignored"), sent.is_null().then_some("thinking"));
    }
}

#[test]
fn a_server_that_shows_no_default_cap_is_given_one_from_then_on() {
    let (upstream, tacho) = rig("compatible", "");
    let client = with_budget(&tacho, 1_000_000);
    for (output, cap) in [(16, Value::Null), (17, Value::Null), (17, json!(32_768))] {
        upstream.answer(move |wire| wire.events([text("a"), finish(), usage(5, output)]).done());
        client.post("/v1/completions", json!({"model": "chat", "prompt": "Hi"}));
        assert_eq!(upstream.last_post().json()["max_tokens"], cap);
    }
}
