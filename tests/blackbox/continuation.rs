//! Responses that continue on a stateless upstream, and compaction.

use crate::support::*;

fn ask(client: &Client, input: Value, more: Value) -> Reply {
    client.post(RESPONSES, with(json!({"model": "chat", "input": input}), more))
}

fn following(response: &Value) -> Value {
    json!({"previous_response_id": response["id"]})
}

fn conversation(upstream: &Upstream) -> Vec<String> {
    let turn = |message: &Value| {
        format!("{}: {}", message["role"].as_str().unwrap(), message["content"].as_str().unwrap())
    };
    upstream.last_post().json()["messages"].as_array().unwrap().iter().map(turn).collect()
}

#[test]
fn a_conversation_goes_on_by_a_responses_id_or_by_its_items() {
    let (upstream, tacho) = rig("compatible", "");
    let first = ask(&tacho.client, json!("One"), json!({"instructions": "Only now"})).json();
    let streamed = ask(
        &tacho.client,
        json!([{"role": "user", "content": "Two"}]),
        with(following(&first), json!({"stream": true})),
    );
    let second = streamed.events().pop().unwrap()["response"].clone();
    assert_has(&second, json!({"store": true, "previous_response_id": first["id"]}));
    ask(&tacho.client, json!("Three"), following(&second));
    assert_eq!(
        conversation(&upstream),
        ["user: One", "assistant: Hello", "user: Two", "assistant: Hello", "user: Three"]
    );

    let reference = json!({"type": "item_reference", "id": first["output"][0]["id"]});
    ask(
        &tacho.client,
        json!([{"role": "user", "content": "A"}, reference, {"role": "user", "content": "B"}]),
        json!({}),
    );
    assert_eq!(conversation(&upstream), ["user: A", "assistant: Hello", "user: B"]);

    let path = format!("{RESPONSES}/{}", first["id"].as_str().unwrap());
    assert_eq!(tacho.client.get(&path).json(), first);
    assert_eq!(tacho.client.delete(&path).json()["deleted"], true);
    tacho.client.get(&path).assert_error(404, "not_found");
    ask(&tacho.client, json!([reference]), json!({}))
        .assert_error(400, "previous_response_not_found");
}

#[test]
fn a_response_is_private_to_its_key_and_is_never_written_down() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let response = ask(&tacho.client, json!("prompt-marker"), json!({})).json();
    let colleague = tacho.client.bearer(tacho.new_key("default")["key"].as_str().unwrap());
    let path = format!("{RESPONSES}/{}", response["id"].as_str().unwrap());
    colleague.delete(&path).assert_error(404, "not_found");
    let message = ask(&colleague, json!("More"), following(&response))
        .assert_error(400, "previous_response_not_found");
    assert!(message.contains("store: false"), "{message}");

    let unstored = ask(&tacho.client, json!("One"), json!({"store": false})).json();
    assert_eq!(unstored["store"], false);
    ask(&tacho.client, json!("Two"), following(&unstored))
        .assert_error(400, "previous_response_not_found");
    assert_eq!(ask(&tacho.client, json!("Two"), following(&response)).status, 200);
    tacho.restart();
    ask(&tacho.client, json!("Two"), following(&response))
        .assert_error(400, "previous_response_not_found");
    assert!(memchr::memmem::find(&tacho.stored_bytes(), b"prompt-marker").is_none());
}

#[test]
fn what_is_kept_is_bounded_in_size_and_in_time() {
    let (_upstream, tacho) =
        rig("compatible", "[responses]\nmemory = \"64KiB\"\n[limits]\nrequest_body = \"100KiB\"");
    let long = json!("word ".repeat(4_000));
    let responses: Vec<Value> =
        (0..5).map(|_| ask(&tacho.client, long.clone(), json!({})).json()).collect();
    ask(&tacho.client, json!("More"), following(&responses[0]))
        .assert_error(400, "previous_response_not_found");
    assert_eq!(ask(&tacho.client, json!("More"), following(&responses[4])).status, 200);
    let repeated = vec![json!({"id": responses[4]["output"][0]["id"]}); 1_000];
    ask(&tacho.client, json!(repeated), json!({})).assert_error(413, "request_too_large");

    let (_upstream, tacho) = rig("compatible", "[responses]\nkeep_for = \"10ms\"");
    let path = format!(
        "{RESPONSES}/{}",
        ask(&tacho.client, json!("One"), json!({})).json()["id"].as_str().unwrap()
    );
    eventually(|| {
        sleep_ms(50);
        (tacho.client.get(&path).status == 404).then_some(())
    });
}

#[test]
fn a_provider_that_may_not_store_is_sent_the_whole_conversation() {
    let (upstream, tacho) = rig("openai", "stream_blocking = false");
    let message = json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]});
    let output = json!([{"type": "reasoning", "id": "rs_1", "summary": []}, with(message.clone(), json!({"id": "msg_1"}))]);
    upstream.answer(move |wire| wire.json(200, json!({"id": "resp_1", "status": "completed", "output": output, "usage": {"input_tokens": 5, "output_tokens": 2}})));
    let first = ask(&tacho.client, json!("One"), json!({"store": true})).json();
    assert_eq!(upstream.last_post().json()["store"], false);
    assert_eq!(ask(&tacho.client, json!("Two"), following(&first)).status, 200);
    let user = |text| json!({"type": "message", "role": "user", "content": text});
    assert_eq!(
        upstream.last_post().json(),
        json!({"model": "smol", "store": false, "input": [user("One"), message, user("Two")]})
    );
}

#[test]
fn a_conversation_goes_on_after_a_turn_on_a_fallback_that_stores() {
    let hosted = "kind = \"openai\"\nallow = [\"store\"]\nstream_blocking = false";
    let ([engine, provider], tacho) = fleet(
        ["", hosted],
        "[[models]]\nname = \"own\"\nupstreams = [\"a\"]\nfallbacks = [\"spare\"]\n[[models]]\nname = \"spare\"\nupstreams = [\"b\"]",
    );
    engine.answer(|wire| refuse(wire, 401, "no"));
    let output = json!([{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]}]);
    provider.answer(move |wire| wire.json(200, json!({"id": "resp_1", "status": "completed", "output": output, "usage": {"input_tokens": 5, "output_tokens": 2}})));
    let first = ask(&tacho.client, json!("One"), json!({"model": "own"})).json();
    assert_eq!(first["id"], "resp_1");

    engine.answer(hello);
    let next = ask(&tacho.client, json!("Two"), with(following(&first), json!({"model": "own"})));
    assert_eq!(next.status, 200);
    assert_eq!(conversation(&engine), ["user: One", "assistant: Hello", "user: Two"]);
}

#[test]
fn a_compaction_is_charged_in_its_tier_and_falls_back_only_with_room_for_all_of_it() {
    let path = "/v1/responses/compact";
    let hosted = "kind = \"openai\"\nallow = [\"service_tier\"]";
    let ([first, second], tacho) = fleet(
        [hosted, hosted],
        r#"[[models]]
        name = "short"
        upstreams = ["a"]
        max_output_tokens = 100
        price = { input = 1, output = 1, service_tiers = { priority = { input = 2, output = 2 } } }
        fallbacks = ["long"]
        [[models]]
        name = "long"
        upstreams = ["b"]
        max_output_tokens = 50000
        price = { input = 1, output = 1 }"#,
    );
    let counted = json!({"output": [], "usage": {"input_tokens": 900, "output_tokens": 100}});
    first.answer(move |wire| wire.json(200, &counted));
    let asking = json!({"model": "short", "input": "Long", "service_tier": "priority"});
    assert_has(
        &tacho.receipt(&tacho.client.post(path, &asking)),
        json!({"cost": "0.002", "service_tier": "priority"}),
    );

    first.answer(|wire| refuse(wire, 401, "no"));
    let client = tacho.client_of(
        json!({"name": "acme", "limits": {"budgets": [{"tokens": 10_000, "per": "day"}]}}),
        json!({}),
    );
    let refused = client.post(path, json!({"model": "short", "input": "Long"}));
    refused.assert_error(502, "upstream_account_error");
    assert!(second.posts().is_empty());
}

#[test]
fn a_compaction_is_relayed_and_needs_its_count() {
    let path = "/v1/responses/compact";
    let asking = json!({"model": "chat", "input": [{"role": "user", "content": "Long"}]});
    let (upstream, tacho) = rig("openai", "");
    let compacted = json!({"object": "response.compaction", "output": [{"type": "compaction"}]});
    let counted = with(
        compacted.clone(),
        json!({"usage": {"input_tokens": 1_000, "output_tokens": 100, "input_tokens_details": {"cached_tokens": 600}}}),
    );
    let answer = counted.clone();
    upstream.answer(move |wire| wire.json(200, &answer));
    let reply = tacho.client.post(path, &asking);
    assert_eq!(
        (reply.json(), upstream.last_post().json()),
        (counted, with(asking.clone(), json!({"model": "smol"})))
    );
    assert_has(&tacho.receipt(&reply), json!({"route": path, "cost": "0.000086"}));
    upstream.answer(move |wire| wire.json(200, &compacted));
    tacho.client.post(path, &asking).assert_error(502, "invalid_token_count");

    let (_upstream, tacho) = rig("llama.cpp", "");
    tacho.client.post(path, &asking).assert_error(400, "unsupported_parameter");
    let upgrading = tacho.client.header("connection", "Upgrade").header("upgrade", "websocket");
    upgrading.get(RESPONSES).assert_error(426, "websocket_not_supported");
}
