//! What cannot be priced, or kept apart between tenants, on a provider's account.

use crate::support::*;

const EXTERNAL_AND_NATIVE: &str =
    "external = true\nprotocols = [\"chat\", \"messages\", \"responses\"]";

fn extras() -> [(&'static str, Value); 7] {
    [
        ("store", json!({"store": true})),
        ("store", json!({"conversation": "conv_1"})),
        ("store", json!({"previous_response_id": "resp_1"})),
        ("hosted_tools", json!({"tools": [{"type": "function"}, {"type": "web_search"}]})),
        ("hosted_tools", json!({"web_search_options": {}})),
        ("background", json!({"background": true})),
        ("service_tier", json!({"service_tier": "priority"})),
    ]
}

/// Some extras keep a blocking call from being sent as a stream, so these are streams.
fn asking(extra: Value) -> Value {
    with(request(true), extra)
}

#[test]
fn a_provider_is_asked_only_for_what_it_is_allowed() {
    let (upstream, tacho) = rig("openai", "allow = [\"background\"]");
    upstream.answer(hello);
    for (name, extra) in extras() {
        let reply = tacho.chat(asking(extra.clone()));
        if name == "background" {
            assert_eq!(reply.status, 200);
        } else {
            assert!(
                reply.assert_error(400, "unsupported_parameter").contains(&format!("\"{name}\""))
            );
            assert!(extra.get(reply.json()["error"]["param"].as_str().unwrap()).is_some());
        }
    }
    let harmless = json!({"store": false, "service_tier": "flex", "web_search_options": null, "tools": [{"type": "custom"}]});
    assert_eq!(tacho.chat(asking(harmless)).status, 200);
    tacho.chat(asking(json!({"Store": true}))).assert_error(400, "duplicate_field");
    assert_eq!(tacho.receipts().len(), 2);
}

#[test]
fn a_request_for_one_goes_to_an_upstream_that_allows_it() {
    let (hosted, own) = (Upstream::start(), Upstream::start());
    let tacho = Tacho::with_config(&format!(
        "[[upstreams]]\nname = \"hosted\"\nurl = \"{}\"\nkind = \"openai\"\n\
         [[upstreams]]\nname = \"own\"\nurl = \"{}\"\nkind = \"compatible\"\n\
         [[models]]\nname = \"chat\"\nupstreams = [\"hosted\", \"own\"]",
        hosted.url(),
        own.url()
    ));
    own.answer(hello);
    for (_, extra) in extras() {
        assert_has(
            &tacho.receipt(&tacho.chat(asking(extra))),
            json!({"upstream": "own", "outcome": "ok"}),
        );
    }
}

#[test]
fn a_translation_is_no_way_round_what_is_allowed() {
    let (upstream, tacho) = rig("anthropic", "");
    let extras = [
        json!({"mcp_servers": [{"type": "url"}]}),
        json!({"container": "c"}),
        json!({"speed": "fast"}),
        json!({"inference_geo": "us"}),
    ];
    for extra in extras {
        let responses = json!({"model": "chat", "input": "Hi"});
        for (path, body) in [(CHAT, request(false)), ("/v1/responses", responses)] {
            let reply = tacho.client.post(path, with(body, extra.clone()));
            assert!(reply.assert_error(400, "unsupported_parameter").contains("'allow'"));
            assert!(extra.get(reply.json()["error"]["param"].as_str().unwrap()).is_some());
        }
    }
    assert!(upstream.posts().is_empty() && tacho.receipts().is_empty());
}

#[test]
fn an_extra_is_found_at_any_depth_and_in_any_provider_s_spelling() {
    let search = json!({"type": "web_search_20260318", "name": "web_search"});
    let addition =
        json!({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": search}});
    let user = |part| json!({"messages": [{"role": "user", "content": [part]}]});
    let cases = [
        (CHAT, "other_models", json!({"models": ["dearest"]})),
        (CHAT, "hosted_tools", json!({"plugins": [{"id": "web"}]})),
        (CHAT, "hosted_tools", json!({"search_parameters": {}})),
        (CHAT, "store", user(json!({"type": "file", "file": {"file_id": "file-1"}}))),
        (MESSAGES, "other_models", json!({"fallbacks": [{"model": "dearest"}]})),
        (MESSAGES, "store", json!({"thread": {"type": "continue", "previous_message_id": "m1"}})),
        (
            MESSAGES,
            "store",
            user(json!({"type": "document", "source": {"type": "file", "file_id": "f"}})),
        ),
        (
            MESSAGES,
            "store",
            user(
                json!({"type": "document", "source": {"type": "content", "content": [{"source": {"file_id": "f"}}]}}),
            ),
        ),
        (
            RESPONSES,
            "store",
            json!({"input": [{"type": "computer_call_output", "output": {"file_id": "f"}}]}),
        ),
        (MESSAGES, "hosted_tools", user(addition)),
        (
            RESPONSES,
            "hosted_tools",
            json!({"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}),
        ),
        (
            RESPONSES,
            "hosted_tools",
            json!({"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]}),
        ),
        (
            RESPONSES,
            "hosted_tools",
            json!({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
        ),
        (RESPONSES, "hosted_tools", json!({"tools": [{"type": "tool_search"}]})),
    ];
    let (upstream, tacho) = rig("compatible", EXTERNAL_AND_NATIVE);
    for (path, name, extra) in cases {
        let body = with(asking(json!({"max_tokens": 9, "input": "Hi"})), extra);
        let reply = tacho.client.post(path, &body);
        assert!(reply.status == 400 && reply.text().contains(name), "{body}: {}", reply.text());
    }
    assert!(upstream.posts().is_empty());
}

#[test]
fn a_tool_that_the_client_runs_needs_no_permission() {
    let (upstream, tacho) = rig("compatible", EXTERNAL_AND_NATIVE);
    upstream.answer(response_stream);
    let tools = json!([
        {"type": "tool_search", "execution": "client"}, {"type": "shell", "environment": {"type": "local"}},
        {"type": "apply_patch"}, {"type": "namespace", "tools": [{"type": "custom"}]},
    ]);
    let reply =
        tacho.client.post(RESPONSES, json!({"model": "chat", "input": "Hi", "tools": tools}));
    assert_eq!((reply.status, &upstream.last_post().json()["tools"]), (200, &tools));
}

#[test]
fn a_translation_leaves_out_a_hosted_tool_that_is_only_offered_and_names_it() {
    let (upstream, tacho) = rig("groq", "");
    let tools = json!([{"type": "function", "name": "ls"}, {"type": "web_search"}]);
    let body = json!({"model": "chat", "input": "Hi", "tools": tools});
    let reply = tacho.client.post(RESPONSES, &body);
    assert_eq!((reply.status, reply.header("x-tacho-ignored")), (200, Some("web_search")));
    assert_has(&upstream.last_post().json(), json!({"tools": [{"function": {"name": "ls"}}]}));

    let forced =
        tacho.client.post(RESPONSES, with(body, json!({"tool_choice": {"type": "web_search"}})));
    assert!(!forced.assert_error(400, "unsupported_parameter").contains("'allow'"));
}

#[test]
fn an_account_s_headers_cross_in_neither_direction() {
    let (upstream, tacho) = rig("anthropic", "");
    upstream.answer(|wire| {
        message_stream(
            wire.head(200, "anthropic-workspace-id: ours\r\n"),
            json!({"output_tokens": 2}),
        )
    });
    let client =
        tacho.client.header("anthropic-workspace-id", "other").header("anthropic-beta", "b");
    let reply = client.post(MESSAGES, asking(json!({"max_tokens": 9})));
    let received = upstream.last_post();
    assert_eq!((reply.status, received.header("anthropic-beta")), (200, Some("b")));
    assert_eq!(
        [received.header("anthropic-workspace-id"), reply.header("anthropic-workspace-id")],
        [None; 2]
    );
}

#[test]
fn no_salt_that_a_tenant_sends_reaches_another_s_cache() {
    let (upstream, tacho) = rig("vllm", "");
    let salt_of = |tenant: &str, own: Value| {
        let client = tacho.client_of(json!({"name": tenant}), json!({}));
        client.post(CHAT, asking(own));
        upstream.last_post().json()["cache_salt"].as_str().unwrap().to_owned()
    };
    let first = salt_of("a", json!({}));
    assert_eq!(salt_of("a", json!({})), first);
    for (tenant, own) in
        [("b", json!({})), ("b", json!({"cache_salt": first})), ("a", json!({"cache_salt": "x"}))]
    {
        assert_ne!(salt_of(tenant, own), first);
    }
}
