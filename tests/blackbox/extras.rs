//! What cannot be priced, or kept apart between tenants, on a provider's account.

use crate::support::*;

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
