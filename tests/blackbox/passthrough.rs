//! That what the gateway does not own passes unchanged, and what it asks for itself stays hidden.

use crate::support::*;

#[test]
fn a_request_reaches_the_upstream_byte_for_byte_but_for_its_model() {
    let (upstream, tacho) = rig("compatible", "");
    let body = r#"{ "zeta":1.50, "model" : "chat", "messages":[{"role":"user","content":"é\u00e9"}],
        "chat_template_kwargs":{"enable_thinking":false}, "made_up":18446744073709551616, "tools":[], "stop":null,
        "response_format":{"schema":{"why":{},"answer":{"required":[]}}},
        "stream":true, "stream_options":{"include_usage":true} }"#;
    assert!(tacho.chat(body).has_done());
    assert_eq!(
        String::from_utf8(upstream.last_post().body).unwrap(),
        body.replace("\"chat\"", "\"smol\"")
    );
}

#[test]
fn a_five_megabyte_image_passes() {
    let (upstream, tacho) = rig("compatible", "");
    let part = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "A".repeat(5_000_000))}});
    let body = with(request(false), json!({"messages": [{"role": "user", "content": [part]}]}));
    assert_eq!(tacho.chat(&body).status, 200);
    assert_eq!(upstream.last_post().json()["messages"], body["messages"]);
}

#[test]
fn the_client_s_key_works_in_any_header_and_never_reaches_an_upstream() {
    let (upstream, tacho) = rig("compatible", "api_key_env = \"ENGINE_KEY\"");
    let anonymous = Client::new(tacho.client.address);
    let key = &tacho.key;
    for (name, value) in [
        ("authorization", format!("bearer {key}")),
        ("x-api-key", key.clone()),
        ("api-key", key.clone()),
    ] {
        let client =
            anonymous.header(name, &value).header("x-goog-api-key", key).header("cookie", "a=b");
        assert_eq!(client.post(&format!("{CHAT}?key={key}"), request(false)).status, 200);
        let received = upstream.last_post();
        assert!(!format!("{received:?}").contains(key.as_str()), "{received:?}");
        assert_eq!(
            (received.header("authorization"), received.header("cookie")),
            (Some("Bearer engine-key-marker"), None)
        );
    }
}

#[test]
fn azure_gets_its_key_in_its_own_header_and_keeps_its_query() {
    let upstream = Upstream::start();
    let url = format!("{}/openai/deployments/d/?api-version=2025-01-01", upstream.url());
    let tacho = Tacho::with_config(&config(&url, "azure", "api_key_env = \"ENGINE_KEY\""));
    assert_eq!(tacho.chat(request(false)).status, 200);
    let received = upstream.last_post();
    assert_eq!(received.target, "/openai/deployments/d/chat/completions?api-version=2025-01-01");
    assert_eq!(
        (received.header("api-key"), received.header("authorization")),
        (Some("engine-key-marker"), None)
    );
}

#[test]
fn only_known_headers_and_those_that_the_operator_lists_reach_an_upstream() {
    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let listed = "forward_headers = [\"X-Custom\"]";
    for (kind, keys, custom) in
        [("vllm", "", None), ("vllm", listed, Some("1")), ("openai", "", None)]
    {
        let (upstream, tacho) = rig(kind, keys);
        upstream.answer(|wire| {
            hello(wire.head(200, "x-request-id: theirs\r\nset-cookie: a=b\r\nx-ratelimit-remaining-tokens: 9\r\nx-tacho-method: lie\r\nanthropic-organization-id: o\r\n"));
        });
        let client = tacho.client.header("x-custom", "1").header("traceparent", traceparent);
        let client = client
            .header("x-tacho-user", "ann")
            .header("openai-organization", "o")
            .header("x-tacho-request-id", "mine");
        let reply = client.post(CHAT, request(true));

        let received = upstream.last_post();
        assert_eq!(
            (received.header("x-custom"), received.header("traceparent")),
            (custom, Some(traceparent))
        );
        assert_eq!(
            (received.header("x-tacho-user"), received.header("openai-organization")),
            (None, None)
        );
        assert_eq!(reply.header("x-request-id"), Some("theirs"));
        assert_eq!(
            [
                "set-cookie",
                "x-ratelimit-remaining-tokens",
                "x-tacho-method",
                "anthropic-organization-id"
            ]
            .map(|name| reply.header(name)),
            [None; 4]
        );
        assert_eq!(tacho.receipt(&reply)["trace_id"], "0af7651916cd43dd8448eb211c80319c");
    }
}

#[test]
fn usage_is_always_metered_and_shown_only_to_a_client_that_asked() {
    let (upstream, tacho) = rig("openai", "");
    let unused = |chunk| with(chunk, json!({"usage": null}));
    let filter_results = json!({"choices": [], "prompt_filter_results": []});
    let sent = [unused(filter_results.clone()), unused(text("a")), unused(finish()), usage(41, 7)];
    let script = sent.clone();
    upstream.answer(move |wire| wire.events(script.clone()).done());

    for options in [json!(null), json!({"include_usage": false}), json!({"include_usage": true})] {
        let reply = tacho.chat(with(request(true), json!({"stream_options": options})));
        assert_eq!(upstream.last_post().json()["stream_options"], json!({"include_usage": true}));
        let unasked = vec![filter_results.clone(), text("a"), finish()];
        assert_eq!(
            reply.events(),
            if options["include_usage"] == true { sent.to_vec() } else { unasked }
        );
        assert_has(
            &tacho.receipt(&reply)["tokens"],
            json!({"input": 41, "output": 7, "source": "usage"}),
        );
    }
}

#[test]
fn an_upstream_that_refuses_stream_options_need_not_be_sent_them() {
    let (upstream, tacho) = rig("compatible", "include_usage = false");
    let reply = tacho.chat(request(true));
    assert_eq!(upstream.last_post().json().get("stream_options"), None);
    assert_eq!(
        reply.events().pop(),
        Some(usage(5, 2)),
        "what comes unasked is the engine's to show"
    );
}

#[test]
fn running_usage_is_hidden_from_a_client_that_did_not_ask_for_it() {
    let (upstream, tacho) = rig("sglang", "");
    let counted = |chunk, output| with(usage(5, output), chunk);
    let sent = [counted(text("a"), 1), counted(finish(), 2), usage(5, 2)];
    let script = sent.clone();
    upstream.answer(move |wire| wire.events(script.clone()).done());
    let seen_with = |options: Value| {
        tacho.chat(with(request(true), json!({"stream_options": options}))).events()
    };
    assert_eq!(seen_with(json!({})), [text("a"), finish()]);
    assert_eq!(seen_with(json!({"include_usage": true})), [text("a"), finish(), usage(5, 2)]);
    assert_eq!(seen_with(json!({"include_usage": true, "continuous_usage_stats": true})), sent);
}

#[test]
fn llama_cpp_s_timings_stand_where_the_client_would_have_found_them() {
    let (upstream, tacho) = rig("llama.cpp", "");
    let (running, last) = (with(text("a"), timings(1, 0.001)), with(usage(5, 2), timings(2, 0.5)));
    let script = [running.clone(), finish(), last.clone()];
    upstream.answer(move |wire| {
        wire.chunk(script.iter().map(|event| format!("data: {event}\n\n")).collect::<String>())
            .done()
    });
    let seen_with = |more: Value| tacho.chat(with(request(true), more)).events();
    assert_eq!(seen_with(json!({})), [text("a"), with(finish(), timings(2, 0.5))]);
    assert_eq!(
        seen_with(json!({"stream_options": {"include_usage": true}})),
        [text("a"), finish(), last]
    );
    assert_eq!(seen_with(json!({"timings_per_token": true}))[0], running);
}

#[test]
fn reasoning_passes_under_either_name_and_is_a_first_token() {
    let (upstream, tacho) = rig("compatible", "");
    for names in [&["reasoning"][..], &["reasoning_content"], &["reasoning", "reasoning_content"]] {
        let thought = Value::Object(names.iter().map(|&name| (name.into(), "hm".into())).collect());
        let sent = delta(thought.clone());
        upstream.answer(move |wire| wire.events([sent.clone(), finish(), usage(5, 1)]).done());
        assert_eq!(tacho.chat(request(true)).events()[0], delta(thought.clone()));
        let reply = tacho.chat(request(false));
        assert_eq!(
            reply.json()["choices"][0]["message"],
            with(thought, json!({"role": "assistant", "content": null}))
        );
        assert!(reply.header("x-tacho-ttft-ms").is_some());
    }
}

#[test]
fn pages_may_call_only_from_the_configured_origins() {
    let (_upstream, closed) = rig("compatible", "");
    let (_upstream, open) = rig("compatible", "[cors]\norigins = [\"https://app.example\"]");
    let preflight = |tacho: &Tacho, origin: &str| {
        let client = Client::new(tacho.client.address)
            .header("origin", origin)
            .header("access-control-request-method", "POST");
        client
            .header("access-control-request-headers", "authorization,x-stainless-os")
            .send("OPTIONS", CHAT, "")
            .finish()
    };
    let allowed = preflight(&open, "https://app.example");
    assert_eq!(
        (allowed.status, allowed.header("access-control-allow-origin")),
        (200, Some("https://app.example"))
    );
    assert_eq!(
        allowed.header("access-control-allow-headers"),
        Some("authorization,x-stainless-os")
    );
    for refused in
        [preflight(&open, "https://other.example"), preflight(&closed, "https://app.example")]
    {
        assert_eq!(refused.header("access-control-allow-origin"), None);
    }
    let page = open.client.header("origin", "https://app.example");
    for reply in [page.post(CHAT, request(true)), page.bearer("wrong").post(CHAT, request(true))] {
        assert_eq!(reply.header("access-control-allow-origin"), Some("https://app.example"));
        assert!(
            reply.header("access-control-expose-headers").unwrap().contains("x-tacho-request-id")
        );
    }
}
