//! Messages and Responses, relayed as they are and translated.

use crate::support::*;

const COUNT: &str = "/v1/messages/count_tokens";
const NATIVE: &str = "protocols = [\"chat\", \"messages\", \"responses\"]";

fn asking(path: &str, stream: bool) -> Value {
    match path {
        RESPONSES => json!({"model": "chat", "input": "Hi", "stream": stream}),
        _ => with(request(stream), json!({"max_tokens": 64})),
    }
}

fn named(event: &Value) -> String {
    format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())
}

/// Three tokens for a prompt of 1,000, of which 900 were read from the cache and 90 written to it.
fn script(path: &str) -> Vec<Value> {
    let delta =
        |index: u32, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let start = |index: u32, block| json!({"type": "content_block_start", "index": index, "content_block": block});
    let details = json!({"cached_tokens": 900, "cache_write_tokens": 90});
    match path {
        MESSAGES => vec![
            json!({"type": "message_start", "message": {"id": "m1", "type": "message", "content": [], "usage": {"input_tokens": 10, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 90, "output_tokens": 1}}}),
            start(0, json!({"type": "thinking", "thinking": ""})),
            delta(0, json!({"type": "thinking_delta", "thinking": "Hm"})),
            delta(0, json!({"type": "signature_delta", "signature": "s/g=="})),
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "ping"}),
            start(1, json!({"type": "text", "text": ""})),
            delta(1, json!({"type": "text_delta", "text": "Hel"})),
            delta(1, json!({"type": "citations_delta", "citation": {"n": 1}})),
            delta(1, json!({"type": "text_delta", "text": "lo"})),
            json!({"type": "content_block_stop", "index": 1}),
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": null, "output_tokens": 3}}),
            json!({"type": "message_stop"}),
        ],
        RESPONSES => vec![
            json!({"type": "response.created", "response": {"id": "r1", "error": null}}),
            json!({"type": "response.output_item.added", "item": {"type": "message"}}),
            json!({"type": "response.reasoning_text.delta", "delta": "Hm"}),
            json!({"type": "response.output_text.delta", "delta": "Hel"}),
            json!({"type": "response.output_text.delta", "delta": "lo"}),
            json!({"type": "response.completed", "response": {"id": "r1", "output": ["Hello"], "usage": {"input_tokens": 1_000, "output_tokens": 3, "input_tokens_details": details}}}),
        ],
        _ => vec![
            role(),
            json!({"choices": []}),
            crate::support::delta(json!({"reasoning": "Hm"})),
            text("Hel"),
            text("lo"),
            finish(),
            json!({"choices": [], "usage": {"prompt_tokens": 1_000, "completion_tokens": 3, "prompt_tokens_details": details}}),
        ],
    }
}

/// Plays what `edit` leaves of the script of whichever route is called, with 60 ms before each token.
fn play(upstream: &Upstream, edit: fn(&mut Vec<Value>)) {
    upstream.answer_each(move |received, wire| {
        let mut events = script(&received.target);
        edit(&mut events);
        wire.head(200, "anthropic-ratelimit-requests-limit: 50\r\n");
        for event in events {
            let is_token = ["\"Hm\"", "\"Hel\"", "\"lo\""]
                .iter()
                .any(|token| event.to_string().contains(token));
            wire.pause(if is_token { 60 } else { 0 });
            if event["type"].is_string() {
                wire.chunk(named(&event))
            } else {
                wire.event(event)
            };
        }
        wire.end();
    });
}

/// The client's route, the upstream's kind and its keys: all the ways between two protocols that are new to chat.
fn paths() -> [(&'static str, &'static str, &'static str); 6] {
    [
        (MESSAGES, "compatible", NATIVE),
        (RESPONSES, "compatible", NATIVE),
        (MESSAGES, "compatible", ""),
        (RESPONSES, "compatible", ""),
        (CHAT, "anthropic", ""),
        (RESPONSES, "anthropic", ""),
    ]
}

#[test]
fn every_path_is_timed_counted_and_priced_like_chat() {
    for (path, kind, keys) in paths() {
        let upstream = Upstream::start();
        let tacho = Tacho::with_config(
            &config(&upstream.url(), kind, keys).replace("output =", "cache_write = 1, output ="),
        );
        play(&upstream, |_| {});
        for stream in [true, false] {
            let reply = tacho.client.post(path, asking(path, stream));
            let tokens = json!({"input": 1_000, "cached_input": 900, "cache_write": 90, "output": 3, "source": "usage"});
            let receipt = tacho.receipt(&reply);
            assert_has(
                &receipt,
                json!({"route": path, "outcome": "ok", "tokens": tokens, "cost": "0.0001012", "flags": []}),
            );
            assert_between(&receipt["latency"]["ttft_ms"], 60.0, 5_000.0);
            assert_between(&receipt["latency"]["itl_ms"]["mean"], 10.0, 2_000.0);
            assert_has(&upstream.last_post().json(), json!({"model": "smol", "stream": true}));
            assert!(
                stream
                    || (reply.text().contains("Hello")
                        && reply.header("x-tacho-ttft-ms").is_some()),
                "{}",
                reply.text()
            );
        }
        assert_has(
            &tacho.cache(),
            json!({"ttft": [{"stream": true}, {"stream": false}], "itl": [{}, {}]}),
        );
    }
}

#[test]
fn no_count_a_cut_or_an_error_reaches_each_client_in_its_own_shape_and_leaves_no_sample() {
    type Edit = fn(&mut Vec<Value>);
    let without_count: Edit = |events| {
        for event in events.iter_mut().filter(|event| event["type"] != "message_start") {
            *event =
                serde_json::from_str(&event.to_string().replace("\"usage\"", "\"other\"")).unwrap();
        }
    };
    let failing: Edit = |events| {
        let is_chat = events[0]["type"].is_null();
        events.truncate(4);
        let error = json!({"error": {"type": "overloaded_error", "message": "Busy"}});
        events.push(if is_chat { error } else { with(error, json!({"type": "error"})) });
    };
    let faults = [
        (without_count, "invalid_token_count"),
        (|events| events.truncate(4), "upstream_stream_cut"),
        (failing, "upstream_error"),
    ];
    for (path, kind, keys) in paths() {
        let (upstream, tacho) = rig(kind, &format!("{keys}\n[routing]\nretries = 0"));
        for (stream, (edit, code)) in
            [true, false].into_iter().flat_map(|stream| faults.map(|fault| (stream, fault)))
        {
            play(&upstream, edit);
            let reply = tacho.client.post(path, asking(path, stream));
            let (receipt, told) = (tacho.receipt(&reply), reply.text());
            assert_eq!(
                (receipt["error"]["code"].as_str(), receipt["tokens"]["output"].is_u64()),
                (Some(code), stream)
            );
            let mut events = if stream { reply.events() } else { vec![reply.json()] };
            if stream && path == RESPONSES {
                let failed = events.pop().unwrap();
                let response = json!({"id": events[0]["response"]["id"], "error": {"code": code}});
                assert_has(
                    &failed,
                    json!({"type": "response.failed", "sequence_number": events.len(), "response": response}),
                );
            }
            let error = events.pop().unwrap();
            assert_eq!(reply.status, if stream { 200 } else { 502 });
            assert!(error["error"]["message"].is_string(), "{told}");
            assert_eq!(
                error["type"] == "error",
                path == MESSAGES || (path == RESPONSES && stream),
                "{told}"
            );
            assert_eq!(told.contains("event: error\n"), stream && path != CHAT, "{told}");
            assert!(
                ["message_stop", "response.completed", "[DONE]"]
                    .iter()
                    .all(|end| !told.contains(end)),
                "{told}"
            );
        }
        assert_has(&tacho.cache(), json!({"ttft": [], "itl": []}));
    }
}

#[test]
fn a_native_relay_changes_no_byte_and_a_blocking_reply_is_put_together_whole() {
    let (upstream, tacho) = rig("anthropic", "api_key_env = \"ENGINE_KEY\"");
    play(&upstream, |_| {});
    let client =
        tacho.client.header("anthropic-version", "2026-10-21").header("anthropic-beta", "b");
    let body = r#"{"model":"smol", "max_tokens":64,"stream":true,"x":1.10,"metadata":{"user_id":"u"},
        "system":[{"type":"text","text":"x-anthropic-billing-header: 1"}],
        "messages":[{"role":"assistant","content":[ {"type":"thinking","thinking":"a","signature":"s"} ]}]}"#;
    let reply = client
        .header("x-claude-code-session-id", "s1")
        .post("/v1/messages?beta=true", body.replace("smol", "chat"));
    let received = upstream.last_post();
    assert_eq!(
        (&*received.body, reply.text()),
        (body.as_bytes(), script(MESSAGES).iter().map(named).collect())
    );
    let headers = ["anthropic-version", "anthropic-beta", "x-api-key", "authorization"]
        .map(|name| received.header(name));
    assert_eq!(headers, [Some("2026-10-21"), Some("b"), Some("engine-key-marker"), None]);
    assert_eq!(reply.header("anthropic-ratelimit-requests-limit"), Some("50"));
    assert_has(&tacho.receipt(&reply), json!({"end_user": "u", "session": "s1"}));

    let (thinking, said) = (
        json!({"type": "thinking", "thinking": "a", "signature": ""}),
        json!({"type": "text", "text": "b"}),
    );
    let earlier = json!({"messages": [{"role": "assistant", "content": [thinking, said]}]});
    let whole = tacho.client.post(MESSAGES, with(asking(MESSAGES, false), earlier)).json();
    assert_eq!(upstream.last_post().json()["messages"][0]["content"], json!([said]));
    let content = json!([{"type": "thinking", "thinking": "Hm", "signature": "s/g=="}, {"type": "text", "text": "Hello", "citations": [{"n": 1}]}]);
    let usage = json!({"input_tokens": 10, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 90, "output_tokens": 3});
    assert_eq!(
        whole,
        json!({"id": "m1", "type": "message", "content": content, "usage": usage, "stop_reason": "end_turn"})
    );

    let overloaded =
        json!({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}});
    let told = overloaded.clone();
    upstream.answer(move |wire| wire.json(529, &told));
    let reply = tacho.client.post(MESSAGES, asking(MESSAGES, true));
    assert_eq!((reply.status, reply.json()), (529, overloaded));
    tacho.chat(request(false)).assert_error(529, "upstream_error");
}

#[test]
fn refusals_and_models_take_anthropic_s_shape() {
    let (upstream, tacho) = rig("compatible", "");
    let kind_of = |reply: Reply| {
        let error = reply.json();
        assert!(
            error["type"] == "error" && error["request_id"] == reply.header("request-id").unwrap(),
            "{error}"
        );
        (reply.status, error["error"]["type"].as_str().unwrap().to_owned())
    };
    let post =
        |client: &Client, more| kind_of(client.post(MESSAGES, with(asking(MESSAGES, true), more)));
    assert_eq!(post(&tacho.client.bearer("no"), json!({})), (401, "authentication_error".into()));
    assert_eq!(post(&tacho.client, json!({"model": "other"})), (404, "not_found_error".into()));
    for bad in [json!({"max_tokens": null}), json!({"messages": [7]}), json!({"mcp_servers": [{}]})]
    {
        assert_eq!(post(&tacho.client, bad), (400, "invalid_request_error".into()));
    }
    let spent = tacho.client_of(
        json!({"name": "t", "limits": {"budgets": [{"tokens": 1, "per": "day"}]}}),
        json!({}),
    );
    assert_eq!(post(&spent, json!({})), (429, "rate_limit_error".into()));
    assert_eq!((upstream.posts().len(), tacho.receipts().len()), (0, 0));

    upstream.answer(|wire| {
        wire.json(400, json!({"error": {"code": "context_length_exceeded", "message": "No"}}))
    });
    let reply = tacho.client.post(MESSAGES, asking(MESSAGES, true));
    assert!(reply.text().contains("prompt is too long") && kind_of(reply).0 == 400);

    let anthropic = tacho.client.header("anthropic-version", "2023-06-01");
    let list = json!({"data": [{"type": "model", "id": "chat", "display_name": "chat"}], "has_more": false, "last_id": "chat"});
    assert_has(&anthropic.get("/v1/models").json(), list);
    assert_eq!(kind_of(anthropic.get("/v1/models/other")).0, 404);
}

#[test]
fn what_coding_agents_send_and_listen_for_is_translated() {
    let (upstream, tacho) = rig("llama.cpp", "");
    let found = json!({"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "Grep"}]});
    let thought = json!({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]});
    let user = json!({"device_id": "d1", "account_uuid": "", "session_id": "s"}).to_string();
    let more = json!({"messages": [{"role": "user", "content": [found]}, thought], "metadata": {"user_id": user}});
    let reply = tacho.client.post(MESSAGES, with(asking(MESSAGES, false), more));
    let result =
        json!({"role": "tool", "tool_call_id": "c", "content": "The tool Grep is available."});
    assert_eq!(upstream.last_post().json()["messages"], json!([result]));
    assert_eq!(tacho.receipt(&reply)["end_user"], "d1");

    upstream.answer(|wire| {
        wire.json(
            400,
            json!({"error": {"code": 400, "type": "exceed_context_size_error", "message": "No"}}),
        )
    });
    tacho
        .client
        .post(RESPONSES, asking(RESPONSES, true))
        .assert_error(400, "context_length_exceeded");
}

#[test]
fn a_budget_caps_every_path_and_an_image_is_held_at_its_allowance() {
    for (path, kind, keys) in paths() {
        let (upstream, tacho) = rig(kind, keys);
        play(&upstream, |_| {});
        let client = tacho.client_of(
            json!({"name": "t", "limits": {"budgets": [{"tokens": 2_500, "per": "day"}]}}),
            json!({}),
        );
        let data = "A".repeat(100_000);
        let more = match path {
            RESPONSES => {
                json!({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": data}]}]})
            }
            MESSAGES => {
                json!({"max_tokens": 9_999, "messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": {"type": "base64", "data": data}}]}]}]})
            }
            _ => {
                json!({"max_tokens": 9_999, "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data}}]}]})
            }
        };
        let reply = client.post(path, with(asking(path, false), more));
        let (cap, sent) = (
            reply.header("x-tacho-max-tokens").unwrap().parse::<u64>().unwrap(),
            upstream.last_post(),
        );
        let field = if sent.target == RESPONSES { "max_output_tokens" } else { "max_tokens" };
        assert!((400..500).contains(&cap) && sent.json()[field] == cap, "{path} {kind} {cap}");
    }
}

#[test]
fn state_goes_only_to_an_upstream_that_has_it_and_may_keep_it() {
    let ([_chat, native], tacho) = fleet(["", NATIVE], "");
    play(&native, |_| {});
    let following = with(asking(RESPONSES, false), json!({"previous_response_id": "r1"}));
    assert_eq!(attempts(&tacho, &tacho.client.post(RESPONSES, &following)), ["b only"]);
    assert!(native.last_post().json().get("store").is_none());

    let (upstream, tacho) = rig("openai", "");
    play(&upstream, |_| {});
    let stored =
        with(asking(RESPONSES, false), json!({"input": [{"type": "item_reference", "id": "i"}]}));
    for (body, param) in [(following, "previous_response_id"), (stored, "input")] {
        assert!(
            tacho
                .client
                .post(RESPONSES, body)
                .assert_error(400, "previous_response_not_found")
                .contains(param)
        );
    }
    assert_eq!(tacho.client.post(RESPONSES, asking(RESPONSES, false)).status, 200);
    assert_eq!(upstream.last_post().json()["store"], false);
}

#[test]
fn anthropic_is_a_fallback_for_chat_and_advice_that_is_left_out_is_named() {
    let ([engine, hosted], tacho) = fleet(["", "kind = \"anthropic\""], "");
    engine.answer(|wire| wire.json(500, "{}"));
    play(&hosted, |_| {});
    let reply = tacho.chat(with(request(true), json!({"seed": 1, "store": false})));
    assert_eq!(attempts(&tacho, &reply), ["a least_loaded upstream_error", "b failover"]);
    assert!(
        reply.has_done()
            && !reply.text().contains("usage")
            && reply.header("x-tacho-ignored") == Some("seed")
    );
    assert_eq!(hosted.last_post().header("anthropic-version"), Some("2023-06-01"));
}

#[test]
fn a_reply_that_stays_blocking_is_metered_and_translated_too() {
    let message = json!({"type": "message", "content": [{"type": "text", "text": "Hello"}], "stop_reason": "max_tokens", "usage": {"input_tokens": 5, "output_tokens": 2}});
    let response = json!({"status": "incomplete", "output": [{"content": [{"text": "Hello"}]}], "usage": {"input_tokens": 5, "output_tokens": 2}});
    let chat = with(
        usage(5, 2),
        json!({"choices": [{"message": {"content": "Hello"}, "finish_reason": "length"}]}),
    );
    for (path, kind, keys) in paths() {
        let (upstream, tacho) = rig(kind, &format!("{keys}\nstream_blocking = false"));
        let replies = json!({MESSAGES: message, RESPONSES: response, CHAT: chat});
        upstream.answer_each(move |received, wire| wire.json(200, &replies[&received.target]));
        let reply = tacho.client.post(path, asking(path, false));
        let is_cut = ["\"max_tokens\"", "\"incomplete\"", "\"length\""]
            .iter()
            .any(|word| reply.text().contains(word));
        assert!(is_cut && reply.text().contains("Hello"), "{}", reply.text());
        assert_has(
            &tacho.receipt(&reply),
            json!({"outcome": "ok", "tokens": {"input": 5, "output": 2}, "latency": {"ttft_ms": null}}),
        );
    }
}

#[test]
fn tokens_are_counted_by_whoever_can_and_otherwise_estimated() {
    let counted = |tacho: &Tacho, model: &str| {
        let reply = tacho.client.post(
            COUNT,
            json!({"model": model, "system": "Be brief.", "messages": request(false)["messages"]}),
        );
        (
            reply.json()["input_tokens"].as_u64().unwrap(),
            reply.header("x-tacho-count").unwrap().to_owned(),
        )
    };
    for (kind, target) in [("anthropic", COUNT), ("vllm", "/tokenize")] {
        let (upstream, tacho) = rig(kind, "");
        upstream.answer(move |wire| {
            wire.json(
                200,
                if target == COUNT {
                    json!({"input_tokens": 77})
                } else {
                    json!({"count": 77, "tokens": [1]})
                },
            )
        });
        assert_eq!(
            (counted(&tacho, "chat"), &*upstream.last_post().target),
            ((77, "exact".into()), target)
        );
        upstream.answer(|wire| wire.json(404, "{}"));
        assert_eq!(counted(&tacho, "chat").1, "estimated");
        assert!(tacho.receipts().is_empty());
    }
    let tacho = Tacho::with_flags(&["--model", &tiny("qwen3"), "--engine-threads", "1"]);
    let asked = with(
        asking(MESSAGES, false),
        json!({"model": "qwen3", "system": "Be brief.", "max_tokens": 1}),
    );
    let input =
        tacho.receipt(&tacho.client.post(MESSAGES, asked))["tokens"]["input"].as_u64().unwrap();
    assert_eq!(counted(&tacho, "qwen3"), (input, "exact".into()));
}

#[test]
fn a_client_is_kept_alive_while_a_translation_withholds_what_comes() {
    let (upstream, tacho) = rig("compatible", "[timeouts]\nkeep_alive = \"50ms\"");
    upstream.answer(|wire| {
        let call = |function| {
            delta(json!({"tool_calls": [{"index": 0, "id": "c", "function": function}]}))
        };
        wire.events([text("So"), call(json!({"name": "patch", "arguments": "{\"input\":\""}))]);
        (0..10).for_each(|_| _ = wire.pause(20).event(call(json!({"arguments": "a"}))));
        wire.events([call(json!({"arguments": "\"}"})), finish(), usage(5, 12)]).done();
    });
    let tools = json!({"tools": [{"type": "custom", "name": "patch"}]});
    let reply = tacho.client.post(RESPONSES, with(asking(RESPONSES, true), tools)).text();
    let (_, after_the_text) = reply.split_once("\"So\"").unwrap();
    assert!(after_the_text.contains(": keep-alive") && reply.contains("aaaaaaaaaa"), "{reply}");
}

#[test]
fn an_upstream_cannot_make_a_translation_hold_or_repeat_without_bound() {
    let (upstream, tacho) = rig("anthropic", "[routing]\nretries = 0\n[limits]\nreply = \"1MiB\"");
    let send = |events: Vec<Value>| {
        upstream.answer(move |wire| wire.chunk(events.iter().map(named).collect::<String>()).end());
        tacho.chat(request(true))
    };
    let mut events = script(MESSAGES);
    events[0]["message"]["model"] = "m".repeat(100_000).into();
    let reply = send(events);
    assert!(reply.has_done() && reply.text().len() < 10_000);

    let start = |block| json!({"type": "content_block_start", "index": 0, "content_block": block});
    let waiting = start(json!({"type": "tool_use", "id": "t", "name": "f", "input": {}}));
    let sealed = start(json!({"type": "redacted_thinking", "data": "x".repeat(100_000)}));
    let events = [vec![script(MESSAGES).remove(0), waiting], vec![sealed; 20]].concat();
    assert!(send(events).text().contains("limits.reply"));
}

#[test]
fn a_translated_message_starts_with_the_engine_s_count_of_the_prompt() {
    let (upstream, tacho) = rig("sglang", "");
    let so_far = |chunk, output| with(chunk, json!({"usage": usage(900, output)["usage"]}));
    upstream.answer(move |wire| {
        wire.events([role(), so_far(text("a"), 1), so_far(finish(), 2), usage(900, 2)]).done()
    });
    let events = tacho.client.post(MESSAGES, asking(MESSAGES, true)).events();
    assert_eq!(events[0]["message"]["usage"]["input_tokens"], 900);
}
