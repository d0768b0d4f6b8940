//! Fill-in-the-middle, `/tokenize` and Cohere's rerank, from each client's form to each engine's.

use crate::support::*;

fn completion(text: &str, finish_reason: Value) -> Value {
    json!({"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]})
}

/// Answers "b = " and "2", with a prompt of nine tokens, in the form of the route that was called.
fn fill(received: &Received, wire: &mut Wire) {
    let timings = |tokens| json!({"cache_n": 3, "prompt_n": 6, "prompt_ms": 0.01, "predicted_n": tokens, "predicted_ms": 0.01});
    match received.target.as_str() {
        "/infill" => {
            let event = |text, tokens, stop| json!({"content": text, "stop": stop, "tokens_predicted": tokens, "tokens_evaluated": 9, "timings": timings(tokens)});
            let last =
                with(event("", 2, true), json!({"stop_type": "word", "stopping_word": "\n"}));
            wire.events([event("b = ", 1, false), event("2", 2, false), last]).end()
        }
        "/v1/fim/completions" => {
            wire.events([text("b = "), text("2"), with(usage(9, 2), finish())]).done()
        }
        _ => wire
            .events([completion("b = ", Value::Null), completion("2", "stop".into()), usage(9, 2)])
            .done(),
    }
}

#[test]
fn every_form_of_request_reaches_every_kind_of_engine_and_comes_back_in_its_own() {
    let template = "<|fim_prefix|>a = 1\n<|fim_suffix|>\nc = 3<|fim_middle|>";
    let clients = [
        ("/v1/completions", json!({"prompt": "a = 1\n", "suffix": "\nc = 3"}), "/choices/0/text"),
        (
            "/v1/fim/completions",
            json!({"prompt": "a = 1\n", "suffix": "\nc = 3"}),
            "/choices/0/message/content",
        ),
        ("/infill", json!({"input_prefix": "a = 1\n", "input_suffix": "\nc = 3"}), "/content"),
        ("/api/generate", json!({"prompt": "a = 1\n", "suffix": "\nc = 3"}), "/response"),
    ];
    for (kind, target, sent) in [
        (
            "llama.cpp",
            "/infill",
            json!({"input_prefix": "a = 1\n", "input_suffix": "\nc = 3", "prompt": ""}),
        ),
        ("mistral", "/v1/fim/completions", json!({"prompt": "a = 1\n", "suffix": "\nc = 3"})),
        ("compatible", "/v1/completions", json!({"prompt": "a = 1\n", "suffix": "\nc = 3"})),
        ("vllm", "/v1/completions", json!({"prompt": template})),
    ] {
        let ([upstream], tacho) =
            fleet([&format!("kind = {kind:?}")], "upstream_model = \"Qwen2.5-Coder-7B\"");
        upstream.answer_each(fill);
        for (path, body, place) in &clients {
            let reply = tacho
                .client
                .post(path, with(body.clone(), json!({"model": "chat", "stream": false})));
            assert_eq!(
                reply.json().pointer(place),
                Some(&json!("b = 2")),
                "{kind} {path}: {}",
                reply.text()
            );
            let received = upstream.last_post();
            assert_eq!(received.target, target);
            assert_has(&received.json(), sent.clone());
            assert_eq!(received.json().get("suffix").is_some(), sent.get("suffix").is_some());
            assert_has(
                &tacho.receipt(&reply),
                json!({"route": path, "tokens": {"input": 9, "output": 2}}),
            );

            let streamed = tacho
                .client
                .post(path, with(body.clone(), json!({"model": "chat", "stream": true})))
                .text();
            assert!(
                streamed.contains(":\"b = \"") && streamed.contains(":\"2\""),
                "{kind} {path}: {streamed}"
            );
        }
    }
}

#[test]
fn infill_needs_no_model_and_a_clients_choice_of_fields_hides_no_count() {
    let (upstream, tacho) = rig("llama.cpp", "");
    upstream.answer_each(fill);
    let extra = json!([{"filename": "a.py", "text": "x"}]);
    let asking = json!({"input_prefix": "a", "prompt": "\u{e9}\n", "input_suffix": "", "input_extra": extra, "n_predict": 7, "top_k": 4, "response_fields": ["content", "timings/prompt_n", "stop_type"]});
    let reply = tacho.client.post("/infill", &asking);
    assert_eq!(
        reply.json(),
        json!({"content": "b = 2", "timings/prompt_n": 6, "stop_type": "word"})
    );
    let sent = upstream.last_post().json();
    assert_has(
        &sent,
        json!({"model": "smol", "input_prefix": "a", "prompt": "\u{e9}\n", "max_tokens": 7, "top_k": 4, "input_extra": extra}),
    );
    assert!(sent.get("response_fields").is_none());
    let complete = |more| {
        let asking = json!({"model": "chat", "prompt": "a", "suffix": "c"});
        tacho.client.post("/v1/completions", with(asking, more))
    };
    assert!(complete(json!({"n": 2})).assert_error(400, "unsupported_parameter").contains("'n'"));
    let reply = complete(json!({"logprobs": 0, "echo": false}));
    assert_eq!(reply.header("x-tacho-ignored"), Some("logprobs"));

    let (upstream, tacho) = rig("openai", "");
    upstream.answer_each(fill);
    let reply = tacho.client.post("/infill", &asking);
    assert_eq!(reply.header("x-tacho-ignored"), Some("input_extra,top_k"));
    assert!(upstream.last_post().json().get("top_k").is_none());
    assert_eq!(upstream.last_post().json()["prompt"], "a\u{e9}\n");

    let (_upstream, tacho) = rig("sglang", "");
    let refused = tacho.client.post("/infill", with(asking, json!({"input_suffix": "c"})));
    assert!(refused.assert_error(400, "unsupported_parameter").contains("fim_template"));
}

#[test]
fn tokenising_speaks_each_engines_form_and_costs_nothing() {
    for (kind, sent, answer) in [
        ("llama.cpp", json!({"content": "Hi", "add_special": true}), json!({"tokens": [4, 5]})),
        (
            "vllm",
            json!({"prompt": "Hi", "add_special_tokens": true}),
            json!({"tokens": [4, 5], "count": 2}),
        ),
        (
            "tei",
            json!({"inputs": "Hi", "add_special_tokens": true}),
            json!([[{"id": 4}, {"id": 5}]]),
        ),
    ] {
        let (upstream, tacho) = rig(kind, "");
        upstream.answer(move |wire| wire.json(200, &answer));
        let client = tacho.client_of(
            json!({"name": "spent", "limits": {"budgets": [{"tokens": 1, "per": "day"}]}}),
            json!({}),
        );
        for body in [
            json!({"model": "chat", "prompt": "Hi"}),
            json!({"content": "Hi", "add_special": true}),
        ] {
            assert_eq!(
                client.post("/tokenize", body).json(),
                json!({"tokens": [4, 5], "count": 2}),
                "{kind}"
            );
            let received = upstream.last_post();
            assert_eq!(
                (received.target.as_str(), received.json()),
                ("/tokenize", with(sent.clone(), json!({"model": "smol"})))
            );
        }
        assert_has(
            &tacho.nth_receipt(2),
            json!({"route": "/tokenize", "outcome": "ok", "cost": "0.00", "tokens": {"input": null}}),
        );
    }
    let (_upstream, tacho) = rig("ollama", "");
    assert!(
        tacho
            .client
            .post("/tokenize", json!({"content": "Hi"}))
            .assert_error(400, "unsupported_parameter")
            .contains("/tokenize")
    );
}

#[test]
fn a_rerank_comes_back_sorted_and_cut_as_cohere_has_it() {
    let asking = json!({"model": "chat", "query": "q", "documents": ["a", "b", "c"], "top_n": 2});
    let expected =
        json!([{"index": 2, "relevance_score": 0.9}, {"index": 0, "relevance_score": 0.5}]);
    let ranks = |name: &str| json!([{"index": 0, name: 0.5}, {"index": 1, name: -1.0}, {"index": 2, name: 0.9}]);
    for (kind, target, name, answer) in [
        (
            "llama.cpp",
            "/v1/rerank",
            "documents",
            json!({"results": ranks("relevance_score"), "usage": {"prompt_tokens": 12}}),
        ),
        ("tei", "/rerank", "texts", ranks("score")),
    ] {
        let (upstream, tacho) = rig(kind, "");
        upstream
            .answer(move |wire| wire.whole(200, "x-compute-tokens: 12\r\n", answer.to_string()));
        let reply = tacho.client.post("/v2/rerank", &asking);
        assert_has(
            &reply.json(),
            json!({"id": reply.id(), "results": expected, "meta": {"tokens": {"input_tokens": 12}}}),
        );
        let received = upstream.last_post();
        assert_eq!(
            (received.target.as_str(), &received.json()[name]),
            (target, &asking["documents"])
        );

        upstream.answer(|wire| wire.json(200, json!({"usage": {"prompt_tokens": 12}})));
        tacho.client.post("/v2/rerank", &asking).assert_error(502, "upstream_invalid_response");
    }
}
