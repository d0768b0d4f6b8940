//! Ollama's API for clients, in front of other upstreams.

use crate::support::*;

fn lines(reply: &Reply) -> Vec<Value> {
    reply.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn asking(more: Value) -> Value {
    with(json!({"model": "chat:latest", "messages": [{"role": "user", "content": "Hi"}]}), more)
}

#[test]
fn a_chat_streams_by_default_and_ends_with_the_receipts_counts() {
    let (upstream, tacho) = rig("llama.cpp", "");
    upstream.answer(|wire| {
        let thought = delta(json!({"reasoning_content": "Hm"}));
        let call = |piece| delta(json!({"tool_calls": [with(json!({"index": 0}), piece)]}));
        let begun =
            call(json!({"id": "c7", "function": {"name": "look", "arguments": "{\"at\":"}}));
        let rest = call(json!({"function": {"arguments": "\"it\"}"}}));
        wire.events([
            role(),
            thought,
            text("Hel"),
            begun,
            rest,
            finish(),
            with(usage(1_000, 5), timings(5, 0.25)),
        ])
        .done()
    });
    let options = json!({"num_predict": 9, "top_k": 3, "num_ctx": 4_096, "temperature": 0});
    let reply = tacho
        .client
        .post("/api/chat", asking(json!({"options": options, "think": false, "format": "json"})));
    assert_eq!(
        (reply.header("content-type"), reply.header("x-tacho-ignored")),
        (Some("application/x-ndjson"), Some("num_ctx"))
    );
    let call = json!({"id": "c7", "function": {"name": "look", "arguments": {"at": "it"}}});
    let last = json!({"done": true, "done_reason": "stop", "prompt_eval_count": 1_000, "eval_count": 5, "prompt_eval_duration": 10_000, "eval_duration": 250_000, "load_duration": 0});
    assert_has(
        &json!(lines(&reply)),
        json!([{"model": "chat:latest", "done": false, "message": {"thinking": "Hm"}}, {"message": {"content": "Hel"}}, {"message": {"tool_calls": [call]}}, last]),
    );
    assert_has(
        &upstream.last_post().json(),
        json!({"model": "smol", "max_tokens": 9, "top_k": 3, "temperature": 0, "chat_template_kwargs": {"enable_thinking": false}, "response_format": {"type": "json_object"}}),
    );
    assert_has(
        &tacho.receipt(&reply),
        json!({"route": "/api/chat", "model": "chat", "stream": true}),
    );

    let whole = tacho.client.post("/api/chat", asking(json!({"stream": false}))).json();
    assert_has(
        &whole,
        with(last, json!({"message": {"content": "Hel", "thinking": "Hm", "tool_calls": [call]}})),
    );
}

#[test]
fn calls_results_and_images_are_written_as_a_provider_needs_them() {
    let (upstream, tacho) = rig("anthropic", "");
    upstream.answer(|wire| message_stream(wire, json!({"output_tokens": 2})));
    let call = |name| json!({"function": {"name": name, "arguments": {"x": 1}}});
    let messages = json!([
        {"role": "user", "content": "Look", "images": ["iVBORw0KGgo="]},
        {"role": "assistant", "tool_calls": [call("first"), call("second")]},
        {"role": "tool", "tool_name": "second", "content": "2"},
        {"role": "tool", "content": "1"},
    ]);
    let reply = tacho.client.post(
        "/api/chat",
        asking(json!({"messages": messages, "stream": false, "options": {"repeat_penalty": 1.1}})),
    );
    assert_has(
        &reply.json(),
        json!({"message": {"content": "Hello"}, "prompt_eval_count": 5, "eval_count": 2}),
    );
    assert_eq!(reply.header("x-tacho-ignored"), Some("repeat_penalty"));
    assert_has(
        &upstream.last_post().json()["messages"],
        json!([
            {"content": [{"source": {"media_type": "image/png"}}, {"text": "Look"}]},
            {"content": [{"id": "call00001", "name": "first", "input": {"x": 1}}, {"id": "call00002"}]},
            {"content": [{"tool_use_id": "call00002"}, {"tool_use_id": "call00001"}]},
        ]),
    );
}

#[test]
fn ollama_itself_is_called_on_its_own_routes_within_the_budget() {
    let (upstream, tacho) = rig("ollama", "");
    upstream.answer(|wire| {
        let call = json!({"function": {"name": "look", "arguments": {"at": "it"}}});
        let first = json!({"message": {"content": "Hel", "tool_calls": [call]}, "response": "Hel", "done": false});
        let last = json!({"done": true, "done_reason": "length", "prompt_eval_count": 7, "eval_count": 3, "eval_duration": 250_000});
        let lines = format!("{first}\n{last}\n");
        wire.head(200, "content-type: application/x-ndjson\r\n").piece(&lines[..20]).chunk(&lines[20..]).end()
    });
    let client = tacho.client_of(
        json!({"name": "acme", "limits": {"budgets": [{"tokens": 900, "per": "day"}]}}),
        json!({}),
    );
    let call = json!({"function": {"name": "look", "arguments": {"at": "that"}}});
    let messages = json!([
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Seen", "tool_name": "look"},
    ]);
    let options = json!({"top_k": 1, "num_predict": 5_000});
    let reply = client.post("/api/chat", asking(json!({"messages": messages, "options": options, "think": true, "stream": false, "Model": "other"})));
    let made = json!([{"function": {"name": "look", "arguments": {"at": "it"}}}]);
    assert_has(
        &reply.json(),
        json!({"message": {"content": "Hel", "tool_calls": made}, "done_reason": "length", "eval_count": 3, "eval_duration": 250_000}),
    );
    let received = upstream.last_post();
    assert_eq!((received.target.as_str(), received.json().get("Model")), ("/api/chat", None));
    assert_has(
        &received.json(),
        json!({"model": "smol", "messages": messages, "think": true, "options": {"top_k": 1}}),
    );
    assert_between(&received.json()["options"]["num_predict"], 500.0, 900.0);

    let raw = client.post("/api/generate", json!({"model": "chat", "prompt": "1, 2", "raw": true}));
    assert_has(
        &json!(lines(&raw)),
        json!([{"response": "Hel"}, {"done": true, "prompt_eval_count": 7}]),
    );
    assert_has(&upstream.last_post().json(), json!({"prompt": "1, 2", "raw": true}));

    upstream.answer(|wire| wire.head(200, "").chunk("{\"error\":\"the runner stopped\"}\n").end());
    assert!(
        client.post("/api/chat", asking(json!({}))).json()["error"]
            .as_str()
            .unwrap()
            .contains("the runner stopped")
    );
}

#[test]
fn errors_have_ollamas_form_before_and_within_a_stream() {
    let (upstream, tacho) = rig("compatible", "[timeouts]\nkeep_alive = \"20ms\"");
    let error = |reply: Reply| (reply.status, reply.json()["error"].as_str().unwrap().to_owned());
    assert_eq!(
        error(Client::new(tacho.client.address).post("/api/chat", asking(json!({})))).0,
        401
    );
    assert_eq!(error(tacho.client.post("/api/chat", asking(json!({"model": "other"})))).0, 404);
    assert_eq!(
        error(tacho.client.post("/api/chat", asking(json!({"stream": "yes"})))),
        (400, "'stream' must be a boolean.".into())
    );
    assert_eq!(
        error(
            tacho
                .client
                .post("/api/generate", json!({"model": "chat", "prompt": "a", "context": [1]}))
        )
        .0,
        400
    );
    for path in ["/api/pull", "/api/create", "/api/copy", "/api/push"] {
        assert_eq!(error(tacho.client.post(path, json!({"model": "chat"}))).0, 403);
    }
    assert_eq!(error(tacho.client.delete("/api/delete")).0, 403);
    assert!(upstream.posts().is_empty());

    upstream.answer(|wire| refuse(wire, 400, "no such role"));
    let (status, message) = error(tacho.client.post("/api/chat", asking(json!({"stream": false}))));
    assert!(status == 400 && message.contains("no such role"), "{message}");

    upstream.answer(|wire| wire.pause(200).event(text("Hel")).pause(50).cut());
    let lines = lines(&tacho.client.post("/api/chat", asking(json!({}))));
    assert_has(&lines[0], json!({"message": {"content": ""}, "done": false}));
    assert_eq!(lines[lines.len() - 2]["message"]["content"], "Hel");
    assert!(lines[lines.len() - 1]["error"].is_string());
}

#[test]
fn models_are_listed_shown_embedded_with_and_loaded_without_a_request() {
    let ([upstream], tacho) = fleet([""], "context_window = 8192\ncapabilities = [\"embeddings\"]");
    assert!(Client::new(tacho.client.address).get("/api/version").json()["version"].is_string());
    assert_has(
        &tacho.client.get("/api/tags").json(),
        json!({"models": [{"name": "chat", "capabilities": ["embedding"]}]}),
    );
    let shown = tacho.client.post("/api/show", json!({"name": "chat"})).json();
    let architecture = shown["model_info"]["general.architecture"].as_str().unwrap();
    assert_eq!(shown["model_info"][format!("{architecture}.context_length")], 8_192);
    assert_has(
        &tacho.client.post("/api/generate", json!({"model": "chat", "keep_alive": 0})).json(),
        json!({"done": true, "done_reason": "unload"}),
    );
    assert!(upstream.posts().is_empty() && tacho.receipts().is_empty());

    let data = json!([{"index": 1, "embedding": [0.5]}, {"index": 0, "embedding": [0.25]}]);
    upstream
        .answer(move |wire| wire.json(200, json!({"data": data, "usage": {"prompt_tokens": 4}})));
    let embedded =
        tacho.client.post("/api/embed", json!({"model": "chat", "input": ["a", "b"]})).json();
    assert_has(
        &embedded,
        json!({"model": "chat", "embeddings": [[0.25], [0.5]], "prompt_eval_count": 4}),
    );
    assert_eq!(
        tacho.client.post("/api/embeddings", json!({"model": "chat", "prompt": "a"})).json(),
        json!({"embedding": [0.25]})
    );
}
