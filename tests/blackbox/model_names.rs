//! Patterns in models' names, and each model's `defaults`, `overrides` and `drop`.

use crate::support::*;

const MODELS: &str = r#"
defaults = { temperature = 0.6, max_tokens = 500 }
overrides = { chat_template_kwargs = { enable_thinking = true } }
drop = ["seed", "stop"]
fallbacks = ["fast"]
[[models]]
name = "fast"
upstreams = ["b"]
overrides = { chat_template_kwargs = { enable_thinking = false } }
[[models]]
name = "claude-*"
upstreams = ["a"]
upstream_model = "big"
[[models]]
name = "claude-haiku-*"
upstreams = ["a"]
upstream_model = "small"
[[models]]
name = "claude-haiku-exact"
upstreams = ["a"]
[[models]]
name = "hosted/*"
upstreams = ["a"]
upstream_model = "*"
"#;

fn chat_with(client: &Client, model: &str) -> Reply {
    client.post(CHAT, with(request(true), json!({"model": model})))
}

#[test]
fn the_closest_pattern_serves_a_name_and_labels_keep_the_pattern() {
    let ([upstream, _], tacho) = fleet(["", ""], MODELS);
    for (asked, sent, label) in [
        ("claude-opus-5", "big", "claude-*"),
        ("claude-haiku-5", "small", "claude-haiku-*"),
        ("claude-haiku-exact", "claude-haiku-exact", "claude-haiku-exact"),
        ("hosted/org/new", "org/new", "hosted/*"),
    ] {
        assert_has(
            &tacho.receipt(&chat_with(&tacho.client, asked)),
            json!({"model": label, "served_model": label}),
        );
        assert_eq!(upstream.last_post().json()["model"], sent);
    }
    assert!(!tacho.admin.get("/metrics").text().contains("opus"));
    assert_has(
        &tacho.client.get("/v1/models").json()["data"],
        json!([{"id": "chat"}, {"id": "claude-haiku-exact"}, {"id": "fast"}]),
    );
    assert_eq!(tacho.client.get("/v1/models/claude-opus-5").json()["id"], "claude-opus-5");

    let limited = tacho
        .client_of(json!({"name": "acme"}), json!({"models": ["claude-haiku-*", "hosted/one"]}));
    let statuses = ["claude-haiku-5", "hosted/one", "hosted/two", "claude-opus-5"]
        .map(|name| chat_with(&limited, name).status);
    assert_eq!(statuses, [200, 200, 403, 403]);
}

#[test]
fn a_name_that_the_upstream_lacks_is_the_clients_mistake() {
    let ([upstream, _], tacho) = fleet(["", ""], MODELS);
    upstream.answer(|wire| refuse(wire, 404, "The model does not exist"));
    for _ in 0..10 {
        chat_with(&tacho.client, "hosted/typo").assert_error(404, "model_not_found");
    }
    assert_has(&tacho.upstream("a"), json!({"state": "up", "last_error": null}));
}

#[test]
fn a_name_is_served_by_whichever_upstream_has_it() {
    let pattern = "[[models]]\nname = \"any/*\"\nupstreams = [\"a\", \"b\"]\nupstream_model = \"*\"\nfallbacks = [\"chat\"]\nfallback_on = [\"error\"]";
    let ([a, b], tacho) = fleet(["", ""], pattern);
    for (upstream, name) in [(&a, "first"), (&b, "second")] {
        upstream.answer_each(move |received, wire| {
            if received.json()["model"] == name {
                hello(wire)
            } else {
                refuse(wire, 404, "The model does not exist")
            }
        });
    }
    for name in ["any/first", "any/second"].repeat(3) {
        assert!(chat_with(&tacho.client, name).has_done(), "{name}");
    }
    let missing = chat_with(&tacho.client, "any/typo");
    missing.assert_error(404, "model_not_found");
    assert_eq!(attempts(&tacho, &missing).len(), 2);

    // The name may be right if an upstream could not be asked.
    tacho.admin.post("/admin/v1/upstreams/b/drain", "");
    chat_with(&tacho.client, "any/second").assert_error(503, "no_upstream_available");
}

#[test]
fn each_model_has_its_own_presets_as_a_fallback_too() {
    let ([a, b], tacho) =
        fleet(["", ""], &MODELS.replace("fallbacks", "policy = \"least_loaded\"\nfallbacks"));
    let asking = with(
        request(true),
        json!({"seed": 1, "chat_template_kwargs": {"enable_thinking": false, "mine": 1}}),
    );
    tacho.chat(&asking);
    let sent = a.last_post().json();
    assert_has(
        &sent,
        json!({"temperature": 0.6, "max_tokens": 500, "chat_template_kwargs": {"enable_thinking": true, "mine": 1}}),
    );
    assert!(sent.get("seed").is_none());

    let messages = json!({"model": "chat", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}], "stop_sequences": ["x"]});
    assert_eq!(tacho.client.post(MESSAGES, messages).status, 200);
    let sent = b.last_post().json();
    assert_has(&sent, json!({"max_tokens": 9, "chat_template_kwargs": {"enable_thinking": true}}));
    assert!(sent.get("stop").is_none());

    for upstream in [&a, &b] {
        upstream.answer_each(|received, wire| {
            if received.json()["model"] == "fast" { hello(wire) } else { refuse(wire, 500, "down") }
        });
    }
    assert_eq!(tacho.chat(&asking).header("x-tacho-served-model"), Some("fast"));
    let sent = b.last_post().json();
    assert_has(&sent, json!({"seed": 1, "chat_template_kwargs": {"enable_thinking": false}}));
    assert!(sent.get("temperature").is_none());
}

#[test]
fn no_preset_gets_round_a_budgets_cap_or_allow() {
    let ([upstream], tacho) = fleet([""], "overrides = { max_tokens = 5000 }");
    let client = tacho.client_of(
        json!({"name": "acme", "limits": {"budgets": [{"tokens": 300, "per": "day"}]}}),
        json!({}),
    );
    client.post(CHAT, with(request(true), json!({"max_tokens": 10})));
    assert_between(&upstream.last_post().json()["max_tokens"], 200.0, 300.0);

    let ([upstream], tacho) =
        fleet(["kind = \"openai\""], "defaults = { service_tier = \"priority\" }");
    tacho.chat(request(true)).assert_error(400, "unsupported_parameter");
    assert!(upstream.posts().is_empty());
}

#[test]
fn a_wrong_pattern_or_preset_is_refused_with_its_cause() {
    let ([upstream], tacho) = fleet([""], "");
    for (more, cause) in [
        ("overrides = { model = \"other\" }", "`model` is the client's to choose"),
        ("drop = [\"Stream\"]", "`Stream` is the client's to choose"),
        ("defaults = { max_tokens = -1 }", "above zero"),
        ("defaults = { temperature = nan }", "not finite"),
        ("fim_template = \"{prefix}\"", "{suffix}"),
        ("capabilities = [\"visoin\"]", "did you mean `vision`"),
        ("[[models]]\nname = \"*-*\"\nupstreams = [\"a\"]", "only one `*`"),
        ("fallbacks = [\"x*\"]\n[[models]]\nname = \"x*\"\nupstreams = [\"a\"]", "is a pattern"),
    ] {
        let message = tacho
            .reload(&fleet_config([upstream.url()], [""], more))
            .assert_error(409, "invalid_configuration");
        assert!(message.contains(cause), "{message}");
    }
}
